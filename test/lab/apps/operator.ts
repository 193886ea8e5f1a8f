// A stand-in for the operators of Jumpstarter, kleym and kubenest. The name that it is started with selects one.
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { request } from 'node:https';
import { basename } from 'node:path';
import { text } from 'node:stream/consumers';
import { setTimeout as pause } from 'node:timers/promises';

const account = (file: string) => readFileSync(`/var/run/secrets/kubernetes.io/serviceaccount/${file}`, 'utf8');

/** Returns the response, or undefined if the request is refused. */
function kube(path: string, method = 'GET', body?: object) {
  const type = method === 'PATCH' ? 'application/merge-patch+json' : 'application/json';
  const headers = { authorization: `Bearer ${account('token')}`, 'content-type': type };
  return new Promise((resolve, reject) => {
    request(
      `https://${process.env.KUBERNETES_SERVICE_HOST}${path}`,
      { method, headers, ca: account('ca.crt') },
      async (response) => {
        const answer = await text(response);
        resolve(Number(response.statusCode) < 300 ? JSON.parse(answer) : undefined);
      },
    )
      .on('error', reject)
      .end(body && JSON.stringify(body));
  });
}

/** Logs as controller-runtime does: the error, then a stack trace. */
function logError(error: string) {
  const stack = ['main.main', '\t/workspace/main.go:184', 'runtime.main', '\t/usr/local/go/src/runtime/proc.go:290'];
  console.error(
    [`${new Date().toISOString()}\tERROR\tfailed\t{"error": ${JSON.stringify(error)}}`, ...stack].join('\n'),
  );
}

function exit(message: string): never {
  logError(message);
  process.exit(1);
}

async function serve(reconcile: () => Promise<unknown>) {
  createServer((_, response) => response.end('ok')).listen(8081);
  for (;;) {
    await reconcile().catch(console.error);
    await pause(400);
  }
}

/** Returns whether the controller is Available, which is still true while its old pod is running. */
async function deployController(owner, namespace: string, image: string) {
  const [path, name] = [`/apis/apps/v1/namespaces/${namespace}/deployments`, `${owner.name}-controller`];
  const labels = { app: 'jumpstarter-controller' };
  const pod = { terminationGracePeriodSeconds: 1, containers: [{ name: 'manager', image }] };
  const wanted = {
    metadata: { name, ownerReferences: [owner] },
    spec: { selector: { matchLabels: labels }, template: { metadata: { labels }, spec: pod } },
  };
  const live = (await kube(`${path}/${name}`)) ?? (await kube(path, 'POST', wanted));
  if (live?.spec.template.spec.containers[0].image !== image) await kube(`${path}/${name}`, 'PATCH', wanted);
  return !!live?.status.conditions?.some(({ type, status }) => type === 'Available' && status === 'True');
}

async function jumpstarter() {
  const api = '/apis/operator.jumpstarter.dev/v1alpha1';
  const certificates = '/apis/cert-manager.io/v1';
  for (const { apiVersion, kind, metadata, spec } of (await kube(`${api}/jumpstarters`))?.items ?? []) {
    const { name, namespace, uid, generation } = metadata;
    const owner = { apiVersion, kind, name, uid };
    // These are not deleted with the resource, and neither are the real ones.
    await kube(`/api/v1/namespaces/${namespace}/serviceaccounts`, 'POST', {
      metadata: { name: `${name}-controller-manager` },
    });
    await kube(`/api/v1/namespaces/${namespace}/secrets`, 'POST', {
      metadata: { name: 'jumpstarter-controller-secret' },
    });
    const found = {};
    if (spec.certManager?.enabled) {
      // The real operator fails before it writes any condition.
      if (!(await kube(certificates))) return logError('no matches for kind "Issuer" in version "cert-manager.io/v1"');
      found.CertManagerAvailable = true;
      const ref = spec.certManager.server?.issuerRef;
      const issuers = ref?.kind === 'ClusterIssuer' ? 'clusterissuers' : `namespaces/${namespace}/issuers`;
      const issuer = ref && (await kube(`${certificates}/${issuers}/${ref.name}`));
      found.IssuerReady = !ref || !!issuer?.status?.conditions?.some(({ status }) => status === 'True');
      await kube(`${certificates}/namespaces/${namespace}/certificates`, 'POST', {
        apiVersion: 'cert-manager.io/v1',
        kind: 'Certificate',
        metadata: { name: `${name}-controller-tls`, ownerReferences: [owner] },
        spec: { secretName: `${name}-controller-tls`, issuerRef: { name: ref?.name ?? `${name}-ca-issuer` } },
      });
    }
    found.ControllerDeploymentReady = await deployController(owner, namespace, spec.controller.image);
    found.Ready = Object.values(found).every(Boolean);
    const conditions = Object.entries(found).map(([type, holds]) => ({
      type,
      status: holds ? 'True' : 'False',
      reason: holds ? 'Ready' : 'NotReady',
      message: `${type} is ${holds}`,
      observedGeneration: generation,
      lastTransitionTime: metadata.creationTimestamp,
    }));
    await kube(`${api}/namespaces/${namespace}/jumpstarters/${name}/status`, 'PATCH', { status: { conditions } });
  }
}

async function kleym() {
  const known =
    /^--(metrics-bind-address|leader-elect|health-probe-bind-address|trust-domain|clusterspiffeid-class-name)(=|$)/;
  for (const flag of process.argv.slice(2)) if (!known.test(flag)) exit(`flag provided but not defined: ${flag}`);
  if (process.argv.some((flag) => /^--trust-domain=.*\//.test(flag))) exit('trustDomain must not contain /');
  if (!(await kube('/apis/inference.networking.k8s.io/v1'))) exit('no supported GAIE InferencePool GVKs are available');
  const api = '/apis/kleym.sonda.red/v1alpha1';
  await serve(async () => {
    for (const { metadata } of (await kube(`${api}/inferenceidentitybindings`))?.items ?? []) {
      const finalizers = metadata.deletionTimestamp ? null : ['kleym.sonda.red/finalizer'];
      await kube(`${api}/namespaces/${metadata.namespace}/inferenceidentitybindings/${metadata.name}`, 'PATCH', {
        metadata: { finalizers },
      });
    }
  });
}

async function kubenest() {
  const { KUBENEST_JWT_TOKEN: token = '', KUBENEST_BACKEND_URL: hub = '' } = process.env;
  if (!JSON.parse(Buffer.from(token.split('.')[1], 'base64url').toString()).sub) exit('invalid token: no subject');
  let isConnected = false;
  await serve(async () => {
    if (isConnected) return;
    const headers = { authorization: `Bearer ${token}`, connection: 'Upgrade', upgrade: 'websocket' };
    const outcome = await new Promise((resolve) => {
      request(hub.replace(/^ws/, 'http'), { headers, ca: readFileSync('/opt/lab/ca.crt') })
        .on('upgrade', () => resolve(undefined))
        .on('response', ({ statusCode }) => resolve(`bad handshake: ${statusCode}`))
        .on('error', ({ message }) => resolve(message))
        .end();
    });
    isConnected = !outcome;
    // The vendor's guide names one of these log lines, and its other documentation names the other.
    const success = process.env.CHART_VERSION === '2.3.5' ? 'connected to hub' : 'WebSocket connection established';
    console.log(outcome ? `not connected to hub: ${outcome}` : success);
  });
}

process.on('SIGTERM', () => process.exit(0));
({ manager: () => serve(jumpstarter), 'kleym-operator': kleym, 'kubenest-operator': kubenest })[
  basename(process.argv[1])
]();
