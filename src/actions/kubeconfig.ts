// `kubeconfig`: writes one file that contains everything that another machine needs to reach the cluster.

import { lstat, stat } from 'node:fs/promises';
import { hostname } from 'node:os';
import { dirname, resolve } from 'node:path';
import { stringify } from 'yaml';
import { outerAddress, serverUrl } from '../distros/k3s/join/token.ts';
import { bareHost } from '../download/proxy.ts';
import { withTimeout } from '../engine/async.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { codeOf, messageOf, SlipwayError } from '../engine/errors.ts';
import { doneIf } from '../engine/plan.ts';
import { commandLine } from '../host/exec.ts';
import { draftOf } from '../host/files.ts';
import { userBehindRoot } from '../host/user.ts';
import { readAsUser, writeAsUser } from '../host/users-files.ts';
import { badOutput, requireWritable } from '../host/writable.ts';
import { type Context, readNamedFile } from '../kube/context.ts';
import { describeEnd, endOf } from '../kube/expiry.ts';
import { loadKubeconfig } from '../kube/kubeconfig.ts';
import { proxyFromEnvironment } from '../kube/proxy.ts';
import { ServerRoute } from '../kube/route.ts';
import { notAServer } from '../target/aim.ts';
import { givenNames } from '../target/known.ts';
import { findTarget } from '../target/open.ts';
import { commandOn, describeTarget, requireRunning, type Target } from '../target/target.ts';
import type { Action, Report } from './action.ts';

const ANSWER_WITHIN_MS = 10_000;

export async function run(caller: Caller): Promise<Action | Report> {
  const target = await findTarget(withoutLocks(caller));
  const { cluster, local, settings, apiError } = target;
  if (local && target.receipt.cluster.role === 'worker') throw notAServer();
  if (local) requireRunning(local);
  if (apiError) throw apiError;

  const source = await loadKubeconfig(cluster.access);
  const server = serverFor(target, source);
  if (server !== source.server) await requireCovered(target, source, server, caller.signal);
  const name = await contextName(target, source);
  const text = flatten(source, name, server);
  const end = endOf(source.cert);
  const path = settings.kubeconfigOutput === '-' ? undefined : settings.kubeconfigOutput;
  const json = { kubeconfig: { path, context: name, server, expires: end?.toISOString() ?? null } };
  const facts = [
    `The context ${name} points to ${server}${local ? ', with administrator permissions' : ''}. Keep it private.`,
    end
      ? `Its client certificate ${describeEnd(end)}. Run this command again before then to get a new one.`
      : 'It has no client certificate, and is valid for as long as the credentials that it was copied from.',
    local && local.distro.type !== 'k3s' && howToReach(server),
  ].filter(Boolean);

  if (!path) {
    if (settings.json)
      caller.warn(
        'kubeconfig.omitted',
        'The JSON output never includes a private key. Pass -o FILE to get the kubeconfig.',
      );
    else caller.note(facts.join('\n'));
    return { settings, json, text: [!settings.dryRun && { unredacted: text.trimEnd() }] };
  }
  const isWritten = await checkOutput(path, text, settings.force);
  return {
    target: describeTarget(target),
    settings,
    json,
    plan: {
      id: 'kubeconfig.write',
      title: `Write the kubeconfig to ${path}`,
      inspect: async () => doneIf(isWritten),
      async apply() {
        await writeAsUser(path, text);
      },
    },
    report: async () => ({
      text: [...facts, `Use it:\n  ${commandLine(['kubectl', '--kubeconfig', path, 'get', 'nodes'])}`] as string[],
    }),
  };
}

function serverFor({ cluster, settings }: Target, source: Context): string {
  const url = new URL(source.server);
  // k3s's own file has the loopback address.
  const address = settings.address ?? (cluster.type === 'k3s' && new URL(serverUrl(outerAddress(settings))).hostname);
  if (!address) return source.server;
  const port = /:\d+$/.test(address) || !url.port ? '' : `:${url.port}`;
  return `${url.protocol}//${address}${port}${url.pathname.replace(/\/$/, '')}`;
}

/**
 * Connects to the API at the address that works from this host, and verifies its certificate against the new host name.
 */
async function requireCovered(target: Target, source: Context, server: string, signal: AbortSignal): Promise<void> {
  const { local, cluster } = target;
  const { fields } = source.cluster;
  const [url, host] = [new URL(`${source.server}/version`), bareHost(new URL(server).hostname)];
  const proxy = fields['proxy-url'] ? new URL(fields['proxy-url']) : local ? undefined : proxyFromEnvironment(url)?.url;
  const trust = {
    ca: source.ca,
    serverName: fields['tls-server-name'] ?? host,
    insecure: fields['insecure-skip-tls-verify'],
  };
  try {
    const route = new ServerRoute(url, trust, proxy);
    await (await route.request(url, { method: 'GET', signal: withTimeout(ANSWER_WITHIN_MS, signal) })).body.text();
  } catch (error) {
    // Any other error does not show whether the certificate covers the name.
    if (codeOf(error) !== 'ERR_TLS_CERT_ALTNAME_INVALID') {
      throw new SlipwayError('cluster-unreachable', `The certificate of ${source.server} could not be read.`, {
        evidence: messageOf(error),
        fix: 'Run `slipway status`, then run the same command again.',
      });
    }
    const fix =
      local && cluster.type !== 'k3s'
        ? `Omit --address. ${howToReach(source.server)}`
        : local && cluster.capabilities.ours
          ? `Run \`${commandOn(local, 'install', '--public-address', host)}\`, which adds the address to the certificate and the join command, and restarts k3s. Then run the same command again. Or pass an --address that the certificate covers.`
          : `Add ${host} to the API server's certificate (on k3s, with \`tls-san\` in /etc/rancher/k3s/config.yaml), and restart the server. Or pass an --address that the certificate covers.`;
    const message = `The API server's certificate does not cover ${host}, so kubectl would refuse it.`;
    throw new SlipwayError('address-not-covered', message, { evidence: messageOf(error), fix });
  }
}

function howToReach(server: string): string {
  const { hostname: address, port } = new URL(server);
  const tunnel =
    address === '127.0.0.1'
      ? ` From another machine, first run \`ssh -L ${port}:${address}:${port} -N ${hostname()}\`.`
      : '';
  return `This API can be reached only from this machine.${tunnel}`;
}

/**
 * Two hosts often have the same host name, so the start of the cluster's UID is appended if the cluster has no name.
 */
async function contextName({ cluster, local, previous }: Target, source: Context): Promise<string> {
  const [given] = givenNames(previous);
  if (given) return given.replace(/\s+/g, '-');
  if (!local && source.name !== 'default') return source.name;
  const place = !local ? new URL(source.server).hostname : cluster.type === 'k3s' ? hostname() : local.site.key;
  return `${place}-${(await cluster.uid()).slice(0, 6)}`;
}

/** The cluster and the user get the context's name too, because kubectl merges all three kinds of entry by name. */
function flatten({ cluster, user, namespace, ca, cert, key }: Context, name: string, server: string): string {
  const embedded = (field: string, pem?: string): object => ({
    [field]: undefined,
    [`${field}-data`]: pem && btoa(pem),
  });
  const { tokenFile, exec } = user.fields;
  const credentials = {
    ...user.fields,
    ...embedded('client-certificate', cert),
    ...embedded('client-key', key),
    ...(tokenFile && { tokenFile: undefined, token: readNamedFile(user, tokenFile).toString().trim() }),
    ...(exec?.command.includes('/') && { exec: { ...exec, command: resolve(dirname(user.file), exec.command) } }),
  };
  const config = {
    apiVersion: 'v1',
    kind: 'Config',
    clusters: [{ name, cluster: { ...cluster.fields, ...embedded('certificate-authority', ca), server } }],
    users: [{ name, user: credentials }],
    contexts: [{ name, context: { cluster: name, user: name, namespace } }],
    'current-context': name,
  };
  // kubectl reads YAML 1.1, in which a cluster named `no` would be false.
  return stringify(config, { lineWidth: 0, indentSeq: false, version: '1.1' });
}

/** Throws if the file must not be written. Returns true if it already has the right content and permissions. */
async function checkOutput(path: string, text: string, force: boolean): Promise<boolean> {
  await requireWritable(path, draftOf(path), { owner: userBehindRoot(), mayBecomeRoot: false });
  if (!(await lstat(path).catch(() => undefined))) return false;
  const there = await stat(path).catch(() => undefined);
  if (there && !there.isFile())
    throw badOutput(`${path} is not a regular file.`, 'Pass the path of a regular file to -o.');
  const isSame = (await readAsUser(path).catch(() => undefined)) === text;
  if (!isSame && !force)
    throw badOutput(
      `${path} already exists.`,
      'Pass a different path to -o, or pass --force to overwrite the whole file.',
    );
  return isSame && !!there && (there.mode & 0o077) === 0;
}
