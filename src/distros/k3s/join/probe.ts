import { isIPv6 } from 'node:net';
import { bareHost } from '../../../download/proxy.ts';
import { pollUntil, withTimeout } from '../../../engine/async.ts';
import { codeOf, messageOf, SlipwayError, usageError } from '../../../engine/errors.ts';
import { type Finding, fail, isWaived, pass, skip, warn } from '../../../engine/findings.ts';
import { withoutUnset } from '../../../engine/values.ts';
import { clockGap, SET_EITHER_CLOCK } from '../../../preflight/checks/online.ts';
import type { Overrides } from '../../../settings/resolve.ts';
import type { K3sConfig } from '../drop-in.ts';
import type { Role } from '../layout.ts';
import { type Answer, ask, jsonOf, type Reached, reach } from './reach.ts';
import { authorization, type JoinToken, NEW_JOIN_COMMAND, parseJoinToken } from './token.ts';

const STARTING_PATIENCE_MS = 30_000;
/** How many times a token is retried after an API server has started, while the server loads its tokens. */
const TRIES_AFTER_START = 5;
const SERVER_TOKEN = 'It is in /var/lib/rancher/k3s/server/token on a server.';

interface Question {
  server: string;
  token: JoinToken;
  role: Role;
  /** The ids passed to --skip-check. */
  waived: string[];
  /** For a joining server: the token that it is configured to accept from workers. */
  agentToken?: string;
}

/** An address that a server advertises to the nodes. */
export interface ServerAddress {
  address: string;
  /** This host's source address for that server. It is set only if this cluster responds there. */
  localAddress?: string;
}

export interface Probed {
  findings: Finding[];
  localAddress?: string;
  /** Kubernetes returns the version for a bootstrap token, but not for a password. */
  version?: string;
  /** If workers have a separate token, the server returns this only for that token, and not for the server token. */
  config?: ClusterConfig;
  servers?: ServerAddress[];
  /** The server's address to which pod traffic from this host would go. */
  podPeer?: string;
}

/**
 * Tests everything that a join depends on, and throws at the first failure. The secret is sent only to a server whose
 * CA matches the token.
 */
export async function probeServer(
  { server, token, role, waived, agentToken }: Question,
  signal: AbortSignal,
): Promise<Probed> {
  if (role === 'server' && token.kind === 'bootstrap') {
    const fix = `Use the server token. ${SERVER_TOKEN}`;
    throw usageError('join-token-workers-only', 'This token can only join workers.', fix);
  }
  const reached = await reach(server, signal);
  // The clock is checked before the certificate, because a wrong clock makes the certificate appear invalid.
  const findings = [
    pass('join.reach', `${server} responds over TLS.`),
    judgeCa(server, token, reached),
    judgeClock(reached, waived),
  ];
  const askAs = (user: 'node' | 'server', path: string, as = token): Promise<Answer> =>
    ask(server, path, { ca: reached.ca.pem, authorization: authorization(as, user) }, signal).catch((error) => {
      throw untrusted(server, error);
    });
  const isServerToken = async (): Promise<boolean> =>
    token.kind === 'password' && ![401, 403].includes((await askAs('server', '/v1-k3s/encrypt/status')).status);

  if (role === 'server' && !(await isServerToken())) {
    throw new SlipwayError('join-token-refused', `${server} does not accept this as its server token.`, {
      fix: `Copy the complete token again. ${SERVER_TOKEN}`,
    });
  }
  const ofNodes = role === 'server' && agentToken ? parseJoinToken(agentToken) : token;
  const askAsNode = (path: string): Promise<Answer> => askAs('node', path, ofNodes);
  const config = await configOnceStarted(server, askAsNode, token, signal);
  if (role === 'worker' && config.status !== 200) throw refusal(server, token, config, await isServerToken());
  const version = token.kind === 'bootstrap' ? await askAs('node', '/version') : undefined;
  const advertised = jsonOf<string[] | null>(await askAsNode('/v1-k3s/apiservers')) ?? [];
  const tryServer = async (address: string): Promise<ServerAddress> => {
    const url = `https://${address}`;
    // Another machine of this network may have the same private address.
    const there = url === server ? reached : await reach(url, signal).catch(() => signal.throwIfAborted());
    return { address, localAddress: there && there.ca.hash === reached.ca.hash ? there.localAddress : undefined };
  };
  const cluster = jsonOf<ClusterConfig>(config);
  const addresses = advertised.toSorted();
  const tried = await Promise.all([...new Set([...flannelAddress(cluster, addresses), ...addresses])].map(tryServer));
  const peer = tried.find(({ localAddress }) => localAddress);
  return {
    findings: [...findings, judgeToken(token, role), ...(config.status === 200 ? [] : [optionsWithheld(agentToken)])],
    servers: tried.filter(({ address }) => addresses.includes(address)),
    podPeer: peer && bareHost(new URL(`https://${peer.address}`).hostname),
    // Pod traffic goes to the servers' own addresses, which may differ from the address in the join command.
    localAddress: peer?.localAddress ?? reached.localAddress,
    version: jsonOf<{ gitVersion?: string }>(version)?.gitVersion?.match(/^v[\d.]+(-rc\d+)?\+k3s\d+$/)?.[0],
    config: cluster,
  };
}

/** A server advertises its external address, but flannel uses the node address unless flannel-external-ip is set. */
function flannelAddress({ PrivateIP: own, FlannelExternalIP }: ClusterConfig = {}, [advertised]: string[]): string[] {
  if (!own || !advertised || FlannelExternalIP) return [];
  return [advertised.replace(/.*(?=:)/, isIPv6(own) ? `[${own}]` : own)];
}

function judgeCa(server: string, { caHash }: JoinToken, { ca }: Reached): Finding {
  if (caHash === ca.hash) return pass('join.ca', "The server's CA matches the CA hash in the token.");
  if (!caHash) {
    const message = 'The token contains no CA hash, so the identity of the server cannot be verified.';
    return warn(
      'join.ca',
      message,
      'Prefer a token that begins with K10, as in the join command from `slipway cluster-info`.',
    );
  }
  throw new SlipwayError(
    'join-ca-mismatch',
    `The token belongs to another cluster than ${server}, or that cluster has been rebuilt. The secret was not sent.`,
    {
      evidence: `The token has the CA hash ${caHash}; the server has ${ca.hash}`,
      fix: `Check the address. ${NEW_JOIN_COMMAND}`,
    },
  );
}

function judgeClock({ clockAheadMs }: Reached, waived: string[]): Finding {
  const id = 'join.clock';
  if (clockAheadMs === undefined) return skip(id, 'The server did not report its time.');
  const gap = clockGap(clockAheadMs);
  if (!gap) return pass(id, "The clock agrees with the server's.");
  const message = `This host's clock is ${gap.words} the server's.`;
  if (isWaived(id, { skipCheck: waived })) return skip(id, `Skipped with --skip-check. ${message}`);
  if (!gap.isTooWide) return warn(id, message, SET_EITHER_CLOCK);
  throw new SlipwayError('join-clock-wrong', `${message} The two hosts would reject each other's certificates.`, {
    fix: SET_EITHER_CLOCK,
  });
}

function judgeToken({ kind, user }: JoinToken, role: Role): Finding {
  if (role === 'server' || kind === 'bootstrap' || user === 'node') return pass('join.token', 'The token is accepted.');
  const message = 'This token never expires, and may give full control of the cluster. It stays on this host.';
  return warn('join.token', message, 'Prefer the expiring token in the join command from `slipway cluster-info`.');
}

function optionsWithheld(agentToken: string | undefined): Finding {
  const why = agentToken ? "the agent-token of this host is not the cluster's" : 'this host has no agent-token';
  return fail(
    'join.options',
    `Only the workers' token can read the options that all servers must share, but ${why}.`,
    "Set the other servers' agent-token on this host, in /etc/rancher/k3s/config.yaml or with --distro-config.",
  );
}

/** Only the API server knows bootstrap tokens, so k3s rejects even a valid token until the API server is running. */
async function configOnceStarted(
  server: string,
  askFor: (path: string) => Promise<Answer>,
  { kind }: JoinToken,
  signal: AbortSignal,
): Promise<Answer> {
  const patience = withTimeout(STARTING_PATIENCE_MS, signal);
  let triesLeft = 0;
  const unlessStarting = async (): Promise<Answer | false> => {
    if (kind === 'bootstrap' && (await askFor('/version')).status >= 500) {
      triesLeft = TRIES_AFTER_START;
      return false;
    }
    const answer = await askFor('/v1-k3s/config');
    return answer.status < 500 && (answer.status === 200 || triesLeft-- === 0) && answer;
  };
  return pollUntil(unlessStarting, patience, 1_000).catch((error) => {
    if (error instanceof SlipwayError) throw error;
    throw new SlipwayError('join-server-starting', `${server} responds, but its Kubernetes API is not ready.`, {
      fix: 'See `slipway status` on the server, then run the same command.',
    });
  });
}

function untrusted(server: string, error: unknown): SlipwayError {
  const { hostname } = new URL(server);
  const evidence = messageOf(error);
  if (codeOf(error) === 'ERR_TLS_CERT_ALTNAME_INVALID') {
    return new SlipwayError(
      'join-address-not-in-certificate',
      `The server's certificate is not valid for ${hostname}.`,
      {
        evidence,
        fix: `Use an address that is in the certificate, or run \`slipway install --public-address ${hostname}\` on the server.`,
      },
    );
  }
  return new SlipwayError('join-tls-failed', `No trusted connection to ${server} could be established.`, {
    evidence,
    fix: 'Check both clocks, and that nothing between the hosts decrypts TLS or drops large packets.',
  });
}

function refusal(server: string, token: JoinToken, { status }: Answer, isServerToken: boolean): SlipwayError {
  const evidence = `/v1-k3s/config returned ${status}`;
  if (token.kind === 'bootstrap') {
    const message = `The join token ${token.secret.slice(0, 6)} has expired or been revoked, or is mistyped.`;
    return new SlipwayError('join-token-expired', message, { evidence, fix: NEW_JOIN_COMMAND });
  }
  const why = isServerToken ? 'its workers have a token of their own' : 'it is wrong or incomplete';
  return new SlipwayError('join-token-refused', `${server} refused the token: ${why}.`, {
    evidence,
    fix: NEW_JOIN_COMMAND,
  });
}

/** A network as Go serialises it, with the mask's bytes in base64. */
interface Range {
  IP: string;
  Mask: string;
}

/** The cluster configuration that a server returns at /v1-k3s/config. */
interface ClusterConfig {
  ClusterIPRanges?: Range[];
  ServiceIPRanges?: Range[];
  ClusterDNSs?: string[];
  Disables?: Record<string, boolean>;
  /** The first node-ip of the server that responds. */
  PrivateIP?: string;
  [field: string]: unknown;
}

/** The fields that must be the same on every server, by k3s's flag. */
const SHARED_FIELDS = {
  'cluster-domain': 'ClusterDomain',
  'disable-cloud-controller': 'DisableCCM',
  'disable-helm-controller': 'DisableHelmController',
  'disable-kube-proxy': 'DisableKubeProxy',
  'disable-network-policy': 'DisableNPC',
  'egress-selector-mode': 'EgressSelectorMode',
  'embedded-registry': 'EmbeddedRegistry',
  'flannel-backend': 'FlannelBackend',
  'flannel-external-ip': 'FlannelExternalIP',
  'flannel-ipv6-masq': 'FlannelIPv6Masq',
  'secrets-encryption': 'EncryptSecrets',
  'secrets-encryption-provider': 'EncryptProvider',
  'supervisor-metrics': 'SupervisorMetrics',
};

/** The settings that the cluster has already decided for every node. */
export function settingsOfCluster(config: ClusterConfig): Overrides {
  return withoutUnset({
    podCidr: cidrsOf(config.ClusterIPRanges).join() || undefined,
    serviceCidr: cidrsOf(config.ServiceIPRanges).join() || undefined,
    wireguard: config.FlannelBackend === 'wireguard-native',
    ingress: config.Disables?.traefik ? false : undefined,
    metricsServer: config.Disables?.['metrics-server'] ? false : undefined,
  });
}

/**
 * Returns the options that a joining server must copy. Without them, k3s rejects it, or it undoes the others' settings.
 */
export function sharedServerOptions(config: ClusterConfig): K3sConfig {
  const disabled = Object.keys(config.Disables ?? {}).filter((name) => config.Disables?.[name]);
  const options = {
    ...Object.fromEntries(Object.entries(SHARED_FIELDS).map(([flag, field]) => [flag, config[field]])),
    'cluster-cidr': cidrsOf(config.ClusterIPRanges).join(),
    'service-cidr': cidrsOf(config.ServiceIPRanges).join(),
    'cluster-dns': config.ClusterDNSs?.join() ?? config.ClusterDNS,
    // k3s lists `ccm` by itself when the cloud controller is off.
    'disable+': disabled.some((name) => name !== 'ccm') && disabled.filter((name) => name !== 'ccm'),
  };
  return Object.fromEntries(Object.entries(options).filter(([, value]) => value));
}

function cidrsOf(ranges: Range[] | undefined): string[] {
  const ones = (mask: string): number =>
    Buffer.from(mask, 'base64').reduce((sum, byte) => sum + byte.toString(2).replaceAll('0', '').length, 0);
  return (ranges ?? []).map(({ IP, Mask }) => `${IP}/${ones(Mask)}`);
}
