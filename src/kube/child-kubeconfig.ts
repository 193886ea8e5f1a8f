import { writeFile } from 'node:fs/promises';
import { delimiter, join } from 'node:path';
import { pollUntil } from '../engine/async.ts';
import { messageOf } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { which } from '../host/exec.ts';
import { inScratchDirectory, writeAtomically } from '../host/files.ts';
import { type Context, impersonationOf, PLUGIN_V1BETA1 } from './context.ts';
import type { Credential } from './credential-plugin.ts';
import { CredentialCache } from './credentials.ts';
import { type ClusterAccess, isLocalKubeconfig, isSharedWithChildren, loadKubeconfig } from './kubeconfig.ts';

const RENEWAL_EVERY_MS = 500;

/**
 * Provides Helm or kubectl with a KUBECONFIG for this cluster. A child process has no terminal and may run as root, so
 * it must not run the user's credential plugin or read the user's files. It gets a private kubeconfig with the
 * credentials that Slipway already has.
 */
export async function withKubeconfig<T>(
  access: ClusterAccess,
  run: (env: { KUBECONFIG: string; NO_PROXY?: string }) => Promise<T>,
): Promise<T> {
  const shared = access.files.filter(isSharedWithChildren);
  const areAllShared = shared.length === access.files.length;
  // Some Helm commands need no cluster, and the others report a missing cluster themselves.
  const context = await loadKubeconfig(access).catch((error) => (areAllShared ? undefined : Promise.reject(error)));
  const credentials = context && CredentialCache.of(context);
  const isLocal = context && isLocalKubeconfig(context.cluster.file);
  const work = (files: string[]): Promise<T> =>
    run({
      ...withoutHelmsCluster(),
      KUBECONFIG: files.join(delimiter),
      ...(isLocal && bypassProxyFor(context.server)),
    });
  if (!credentials || (areAllShared && !credentials.origin)) return work(access.files);

  return inScratchDirectory(async (directory) => {
    const [kubeconfig, handover] = [join(directory, 'kubeconfig.json'), join(directory, 'credential.json')];
    let handed = await credentials.current();
    // The child rereads this file when the credential expires or is rejected, so a wait can last longer than one token.
    const exec = { apiVersion: PLUGIN_V1BETA1, command: which('cat'), args: [handover], interactiveMode: 'Never' };
    if (credentials.origin) await writeAtomically(handover, execCredential(handed));
    await writeFile(kubeconfig, flattened(context, credentials.origin ? { exec } : inPlace(context)), { mode: 0o600 });

    const ended = new AbortController();
    const renew = async (): Promise<undefined> => {
      const credential = await credentials.current();
      if (credential !== handed && !ended.signal.aborted) await writeAtomically(handover, execCredential(credential));
      handed = credential;
    };
    pollUntil(renew, ended.signal, RENEWAL_EVERY_MS).catch((error) => ended.signal.aborted || log(messageOf(error)));
    return work([kubeconfig, ...shared]).finally(() => ended.abort());
  });
}

/** Unsets the variables that would point Helm at another cluster than the one that Slipway reads. */
export function withoutHelmsCluster(): Record<string, undefined> {
  const names = Object.keys(process.env).filter((name) => name.startsWith('HELM_KUBE'));
  return Object.fromEntries(names.map((name) => [name, undefined]));
}

/** Slipway bypasses the proxy for a cluster on this host, so the child process must do the same. */
export function bypassProxyFor(server: string): { NO_PROXY?: string } {
  const { HTTPS_PROXY, https_proxy, NO_PROXY, no_proxy } = process.env;
  if (!HTTPS_PROXY && !https_proxy) return {};
  return { NO_PROXY: [NO_PROXY || no_proxy, new URL(server).host].filter(Boolean).join(',') };
}

function execCredential({ token, cert, key, expires }: Credential): string {
  const expirationTimestamp = expires && new Date(expires).toISOString();
  const status = { token, clientCertificateData: cert, clientKeyData: key, expirationTimestamp };
  return JSON.stringify({ apiVersion: PLUGIN_V1BETA1, kind: 'ExecCredential', status });
}

function inPlace({ cert, key, user: { fields } }: Context): object {
  const { token, username, password } = fields;
  return {
    token,
    username,
    password,
    'client-certificate-data': cert && btoa(cert),
    'client-key-data': key && btoa(key),
  };
}

/**
 * The user entry gets a unique name, so that no context in a later file can send these credentials to another cluster.
 */
function flattened({ name, namespace, cluster, user, ca }: Context, credentials: object): string {
  const authority = { 'certificate-authority': undefined, 'certificate-authority-data': ca && btoa(ca) };
  const userName = `${user.name} of ${name}`;
  return JSON.stringify({
    apiVersion: 'v1',
    kind: 'Config',
    clusters: [{ name: cluster.name, cluster: { ...cluster.fields, ...authority } }],
    users: [{ name: userName, user: { ...impersonationOf(user.fields), ...credentials } }],
    contexts: [{ name, context: { cluster: cluster.name, user: userName, namespace } }],
    'current-context': name,
  });
}
