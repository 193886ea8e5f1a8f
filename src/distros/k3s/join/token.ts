import { createHash, randomInt, type X509Certificate } from 'node:crypto';
import { isIPv6 } from 'node:net';
import { certificatesIn } from '../../../download/trust.ts';
import { usageError } from '../../../engine/errors.ts';
import { secret } from '../../../engine/redact.ts';
import { commandLine, shellQuote } from '../../../host/exec.ts';
import { listOf } from '../../../host/facts/families.ts';
import type { Kube } from '../../../kube/client.ts';
import { type ClusterAccess, loadKubeconfig } from '../../../kube/kubeconfig.ts';
import { decodeSecret, encodeSecret, type KubeObject, named, OURS, SECRETS } from '../../../kube/objects.ts';
import { unwrap } from '../../../settings/input.ts';
import type { Settings } from '../../../settings/table.ts';
import { API_PORT, K3S_RANGES } from '../layout.ts';

const BOOTSTRAP_TOKEN = /^([a-z0-9]{6})\.([a-z0-9]{16})$/;
export const NEW_JOIN_COMMAND = 'Get a new join command with `slipway cluster-info` on the server.';

export interface JoinToken {
  /** The token in the form that k3s accepts. */
  text: string;
  /** A bootstrap token expires and can only join workers. A password never expires. */
  kind: 'bootstrap' | 'password';
  secret: string;
  /** The role that a password is for: `server` or `node`. */
  user?: string;
  caHash?: string;
}

/** Parses a pasted token in any form that k3s accepts. Throws for damage that can be detected without the server. */
export function parseJoinToken(pasted: string): JoinToken {
  const text = unwrap(pasted);
  if (!/^[\x21-\x7e]+$/.test(text)) throw damaged(text ? 'it has a space or line break inside' : 'it is empty');
  if (/^(10)?[0-9a-f]{62,65}::/.test(text)) throw damaged('its beginning, K10, is missing');
  if (!text.startsWith('K10')) {
    return { text, kind: BOOTSTRAP_TOKEN.test(text) ? 'bootstrap' : 'password', secret: secret(text) };
  }

  const [, hash, credentials = ''] = /^K10(?:(.*?)::)?(.*)$/.exec(text) ?? [];
  if (hash && !/^[0-9a-f]{64}$/.test(hash)) {
    throw damaged(`the part before "::" should be K10 and 64 hexadecimal digits, and has ${hash.length} characters`);
  }
  if (hash === undefined && /^[0-9a-f]{60}/.test(credentials)) throw damaged('it has no "::" with a secret after it');
  const caHash = hash || undefined;
  if (BOOTSTRAP_TOKEN.test(credentials)) return { text, kind: 'bootstrap', secret: secret(credentials), caHash };
  const [, user, password] = /^([^:]*):(.+)$/.exec(credentials) ?? [];
  if (password) return { text, kind: 'password', secret: secret(password), user, caHash };
  throw damaged(credentials.length > 23 && hash ? 'it has extra characters at its end' : 'its end is cut off');
}

export function authorization(token: JoinToken, user: 'node' | 'server'): string {
  if (token.kind === 'bootstrap') return `Bearer ${token.secret}`;
  return `Basic ${secret(Buffer.from(`${user}:${token.secret}`).toString('base64'))}`;
}

export interface ClusterCa {
  /** The hash in the form that a token contains. */
  hash: string;
  /** The certificates that this hash authenticates. */
  pem: string;
}

/**
 * A single certificate is hashed exactly as it was served. For a bundle, only the root of the first certificate's chain
 * is hashed. That hash does not authenticate certificates outside the chain, so they are dropped.
 */
export function clusterCa(bundle: string): ClusterCa | undefined {
  const certificates = certificatesIn(bundle);
  if (certificates.length === 0) return undefined;
  const chain = certificates.length > 1 ? chainToRoot(certificates) : undefined;
  const root = chain?.at(-1);
  return {
    hash: createHash('sha256')
      .update(root?.raw ?? bundle)
      .digest('hex'),
    pem: chain?.map(String).join('') ?? bundle,
  };
}

function chainToRoot(certificates: X509Certificate[]): X509Certificate[] | undefined {
  const signs = (issuer: X509Certificate, subject: X509Certificate): boolean =>
    issuer.ca && issuer.subject === subject.issuer && subject.verify(issuer.publicKey);
  const chain = certificates.slice(0, 1);
  for (const link of chain) {
    if (signs(link, link)) return chain;
    const issuer = certificates.find((each) => !chain.includes(each) && signs(each, link));
    if (issuer) chain.push(issuer);
  }
  return undefined;
}

function damaged(how: string): Error {
  return usageError(
    'join-token-damaged',
    `The join token is damaged: ${how}.`,
    `Copy the complete token again. ${NEW_JOIN_COMMAND}`,
  );
}

const TYPE = 'bootstrap.kubernetes.io/token';
const NAMESPACE = 'kube-system';

/** A token without its secret. These are standard bootstrap tokens, so `k3s token` lists and creates the same ones. */
export interface TokenEntry {
  id: string;
  /** This is not set for a token that never expires. */
  expires?: string;
  description?: string;
}

/** Creates a token with which workers can join until it expires. It contains the hash of the cluster's CA. */
export async function issueToken(
  kube: Kube,
  access: ClusterAccess,
  { ttlMs, description }: { ttlMs: number; description: string },
): Promise<{ id: string; token: string; expires: string }> {
  const ca = clusterCa((await loadKubeconfig(access)).ca ?? '');
  if (!ca) throw new Error("k3s's kubeconfig contains no CA certificate");
  const [id, password] = [randomWord(6), secret(randomWord(16))];
  const expires = new Date(Math.ceil((Date.now() + ttlMs) / 1000) * 1000).toISOString().replace('.000', '');
  const object = secretOf(id);
  await kube.create({
    ...object,
    metadata: { ...object.metadata, labels: OURS },
    type: TYPE,
    data: encodeSecret({
      'token-id': id,
      'token-secret': password,
      expiration: expires,
      description,
      'usage-bootstrap-authentication': 'true',
      'usage-bootstrap-signing': 'true',
      'auth-extra-groups': 'system:bootstrappers:k3s:default-node-token',
    }),
  });
  return { id, expires, token: `K10${ca.hash}::${id}.${password}` };
}

/** Lists the tokens that have not expired. */
export async function listTokens(kube: Kube): Promise<TokenEntry[]> {
  const stored = await kube.list(SECRETS, { namespace: NAMESPACE, fields: `type=${TYPE}` });
  return stored
    .map(decodeSecret)
    .map((fields) => ({ id: fields['token-id'] ?? '', expires: fields.expiration, description: fields.description }))
    .filter(({ expires }) => !expires || Date.parse(expires) > Date.now());
}

export function revokeToken(kube: Kube, id: string): Promise<void> {
  return kube.remove(secretOf(id));
}

function secretOf(id: string): KubeObject {
  return named(SECRETS, `bootstrap-token-${id}`, NAMESPACE);
}

function randomWord(length: number): string {
  return Array.from({ length }, () => randomInt(36).toString(36)).join('');
}

type LineSettings = Pick<
  Settings,
  'kubernetesVersion' | 'releaseUrl' | 'mirror' | 'registryMirror' | 'caFile' | 'podCidr' | 'serviceCidr'
>;

export function serverUrl(address: string, port: number | string = API_PORT): string {
  return `https://${isIPv6(address) ? `[${address}]` : address}:${port}`;
}

/** Returns the server's most widely reachable address. */
export function outerAddress({ publicAddress, nodeExternalIp, nodeIp }: Settings): string {
  return String(listOf(publicAddress ?? nodeExternalIp ?? nodeIp)[0]);
}

/** Builds the join command for a worker. The token is in a variable, so that it appears in no process's arguments. */
export function joinLine(server: string, token: string, settings: LineSettings): string {
  const { releaseUrl, caFile } = settings;
  const variables = Object.entries({
    K3S_URL: server,
    K3S_TOKEN: token,
    K3S_VERSION: settings.kubernetesVersion,
    SLIPWAY_RELEASE_URL: releaseUrl,
    SLIPWAY_MIRROR: settings.mirror,
    SLIPWAY_REGISTRY_MIRROR: settings.registryMirror,
    SLIPWAY_CA_FILE: caFile,
  }).flatMap(([name, value]) => (value ? `${name}=${shellQuote(value)}` : []));
  const unusual = (flag: string, range: string | undefined, usual: string): string[] =>
    range && range !== usual ? [flag, range] : [];
  const ranges = [
    ...unusual('--pod-cidr', settings.podCidr, K3S_RANGES.pods),
    ...unusual('--service-cidr', settings.serviceCidr, K3S_RANGES.services),
  ];
  const run = (...program: string[]): string =>
    [...variables, commandLine([...program, 'join-worker', ...ranges])].join(' ');
  if (!releaseUrl) return run('slipway');
  const trust = caFile && releaseUrl.startsWith('https:') ? ['--cacert', caFile] : [];
  return `${commandLine(['curl', '-fsSL', ...trust, `${releaseUrl}/install.sh`])} | ${run('bash', '-s', '--')}`;
}
