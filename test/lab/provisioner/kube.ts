// A minimal Kubernetes client for the stand-ins.
import { readFileSync } from 'node:fs';
import { Agent, request } from 'node:https';
import { createInterface } from 'node:readline';
import { text } from 'node:stream/consumers';
import { setTimeout as delay } from 'node:timers/promises';
import { parse } from 'yaml';

export function connect(kubeconfigPath) {
  const config = parse(readFileSync(kubeconfigPath, 'utf8'));
  const { context } = config.contexts.find(({ name }) => name === config['current-context']) ?? config.contexts[0];
  const { cluster } = config.clusters.find(({ name }) => name === context.cluster);
  const { user } = config.users.find(({ name }) => name === context.user);
  const pem = (entry, key) => (entry[key] ? readFileSync(entry[key]) : Buffer.from(entry[`${key}-data`], 'base64'));
  const agent = new Agent({
    keepAlive: true,
    servername: cluster['tls-server-name'],
    ca: pem(cluster, 'certificate-authority'),
    cert: pem(user, 'client-certificate'),
    key: pem(user, 'client-key'),
  });

  const open = (method, path, body, type = 'application/json') =>
    new Promise((resolve, reject) => {
      const outgoing = request(cluster.server + path, { method, agent, headers: { 'content-type': type } }, resolve);
      outgoing.setTimeout(70_000, () => outgoing.destroy(new Error(`${method} ${path} timed out`)));
      outgoing.on('error', reject).end(body && JSON.stringify(body));
    });

  async function send(method, path, body, type) {
    const response = await open(method, path, body, type);
    const content = await text(response);
    const reply = response.headers['content-type']?.includes('json') ? JSON.parse(content) : content;
    if (response.statusCode < 300) return reply;
    throw Object.assign(new Error(reply.message ?? content), { status: response.statusCode });
  }

  async function follow(path, objects, changed) {
    const list = await send('GET', path);
    const listed = new Map(list.items.map((item) => [item.metadata.uid, item]));
    const record = (type, object) => {
      if (type === 'DELETED') objects.delete(object.metadata.uid);
      else objects.set(object.metadata.uid, object);
    };
    const events = [...objects].filter(([uid]) => !listed.has(uid)).map(([, object]) => ['DELETED', object]);
    events.push(...list.items.map((item) => ['MODIFIED', item]));
    for (const [type, object] of events) record(type, object);
    for (const [type, object] of events) changed(object, type);
    const query = `watch=1&timeoutSeconds=60&resourceVersion=${list.metadata.resourceVersion}`;
    const stream = await open('GET', `${path}${path.includes('?') ? '&' : '?'}${query}`);
    for await (const line of createInterface({ input: stream })) {
      const { type, object } = JSON.parse(line);
      if (!object || type === 'ERROR') break;
      record(type, object);
      changed(object, type);
    }
    stream.destroy();
  }

  /** Calls `changed` for every object and for each later change. Returns a function that lists the objects. */
  function watch(path, changed) {
    const objects = new Map();
    (async () => {
      for (;;) {
        await follow(path, objects, changed).catch(() => {});
        await delay(500);
      }
    })();
    return () => [...objects.values()];
  }

  return {
    watch,
    get: (path) => send('GET', path),
    find: (path) => send('GET', path).catch(unless(404)),
    create: (path, object) => send('POST', path, object),
    remove: (path) => send('DELETE', path).catch(unless(404)),
    patch: (path, patch) => send('PATCH', path, patch, 'application/merge-patch+json'),
    apply: (path, object) =>
      send('PATCH', `${path}?fieldManager=deploy&force=true`, object, 'application/apply-patch+yaml'),
  };
}

export const unless = (status) => (error) => {
  if (error.status !== status) throw error;
};

/** Returns a trigger for `work`. Runs never overlap, and a failed run is retried. */
export function reconciler(work) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    while (wanted) {
      wanted = false;
      try {
        await work();
      } catch (error) {
        console.error(error.message);
        wanted = true;
        await delay(1000);
      }
    }
    running = false;
  };
}
