// Checks whether a cluster will accept this host, and with which settings. Nothing in this file changes anything.

import { chooseNodeIp, completeSettings } from '../distros/complete.ts';
import { expiredCertificate } from '../distros/k3s/certificates/dates.ts';
import { optionText } from '../distros/k3s/in-force.ts';
import { isEnrolled, ownCaHash, ownNode } from '../distros/k3s/join/membership.ts';
import { judgePodNetwork, judgeServers } from '../distros/k3s/join/pod-network.ts';
import { type Probed, probeServer, settingsOfCluster, sharedServerOptions } from '../distros/k3s/join/probe.ts';
import { reach, serverOrigin } from '../distros/k3s/join/reach.ts';
import type { Admission } from '../distros/k3s/join/steps.ts';
import { parseJoinToken } from '../distros/k3s/join/token.ts';
import { DROP_IN, installedRole, JOIN_TOKEN_FILE, type Role } from '../distros/k3s/layout.ts';
import { isSameNetwork } from '../distros/k3s/network-options.ts';
import { decidedOptions } from '../distros/k3s/own-settings.ts';
import { versionSkew } from '../distros/k3s/version-skew.ts';
import { isVersionOf } from '../download/versions.ts';
import type { Caller } from '../engine/caller.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import { withoutUnset } from '../engine/values.ts';
import { addressEntry, isIpv4, nodeAddresses, SHARED_NAT_ADDRESS } from '../host/facts/addresses.ts';
import { familiesOf, familyOf } from '../host/facts/families.ts';
import { gatherFacts } from '../host/facts/gather.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { exists, readText } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';
import { describeEnd } from '../kube/expiry.ts';
import { waive } from '../preflight/check.ts';
import { type Overrides, parseSetting } from '../settings/resolve.ts';
import { nameOf } from '../settings/setting.ts';
import { keysOf, SETTINGS, type Settings } from '../settings/table.ts';
import { type HostSettings, layerSettings } from '../target/host-settings.ts';
import { LOST_TO_SUDO } from './install-checks.ts';

const NO_SERVER = 'server to join (K3S_URL or --server)';

interface Admitted extends Probed {
  server: string;
  /** Not set for a host that is already a member of the cluster. */
  admission?: Admission;
}

interface Joining {
  role: Role;
  /** The overrides, merged over the settings that are saved on this host. */
  settings: Settings;
  facts: HostFacts;
  admitted: Admitted;
}

/** Runs the checks that need neither root nor the network. */
export function requireJoinable(caller: Caller, role: Role): void {
  const { server, joinToken } = caller.overrides;
  const installed = installedRole();
  if (installed && installed !== role) {
    const message = `This host is already a k3s ${installed}, so it cannot join as a ${role}.`;
    throw new SlipwayError('join-role-taken', message, {
      fix: 'Run this command on the machine that you want to join. To change the role of this host, run `slipway uninstall --uninstall-k3s` first.',
    });
  }
  if (server) serverOrigin(server);
  else if (!installed) throw missing(caller, NO_SERVER);
  if (joinToken) parseJoinToken(joinToken);
}

/**
 * Queries the cluster, and returns this node's settings, including those derived from the cluster and the route to it.
 */
export async function resolveJoin(caller: Caller, role: Role, onHost: HostSettings): Promise<Joining> {
  const settings = layerSettings(onHost);
  const [admitted, facts] = await Promise.all([
    checkJoin(caller, role, settings, onHost.previous),
    gatherFacts(settings),
  ]);
  const joining = { role, settings, facts, admitted };
  const ofCluster = decidedByCluster(caller, joining);
  const decided = withoutUnset({
    ...ofCluster,
    server: admitted.server,
    kubernetesVersion: (installedRole() && onHost.previous.kubernetesVersion) ?? chooseVersion(caller, joining),
    nodeIp: settings.nodeIp ?? (await addressOnRoute(caller, joining, ofCluster.podCidr ?? settings.podCidr)),
  });
  const final = completeSettings('k3s', { ...settings, ...decided, clusterType: 'k3s' }, facts);
  const findings = [
    ...admitted.findings,
    ...judgeServers(admitted.server, admitted.servers ?? [], role),
    // Servers share a network, even where they advertise external addresses.
    ...(role === 'worker' ? judgePodNetwork({ settings: final, facts }, admitted) : []),
  ];
  const judged = findings.flatMap((finding) => (finding.level === 'skip' ? finding : waive([finding], final)));
  return { ...joining, settings: final, admitted: { ...admitted, findings: judged } };
}

/** A host that is already a member of the cluster needs no token. */
async function checkJoin(caller: Caller, role: Role, settings: Settings, previous: Overrides): Promise<Admitted> {
  const { signal } = caller;
  if (!settings.server) throw missing(caller, NO_SERVER);
  const server = serverOrigin(settings.server);
  const isMember = !!installedRole() && (await isEnrolled(role, settings));
  if (isMember) await requireSameCluster(caller, settings, previous);
  const again = isMember && role === 'worker' && (await isKubeletRejected(caller, settings));
  if (isMember && !again) return { server: previous.server ?? server, findings: [] };

  // An interrupted join continues with the token that it saved.
  const known = settings.joinToken ?? (isRoot() ? await readText(JOIN_TOKEN_FILE) : undefined);
  const text = known || (await caller.prompts?.secret('Join token'));
  if (!text) throw missing(caller, 'join token (K3S_TOKEN or --join-token-file)');
  const token = parseJoinToken(text);
  const agentToken = role === 'server' ? await ownAgentToken(settings) : undefined;
  const probed = await probeServer({ server, token, role, agentToken, waived: settings.skipCheck }, signal);
  const options = role === 'server' && probed.config ? sharedServerOptions(probed.config) : {};
  return { ...probed, server, admission: { token: token.text, options, again } };
}

/** The cluster rejects a kubelet's certificate after it has expired or its Node has been deleted. */
async function isKubeletRejected({ signal, warn }: Caller, settings: Settings): Promise<boolean> {
  // A worker that Slipway did not install has its own token, which `slipway renew` uses to recover it.
  const expired = (await exists(DROP_IN)) && (await expiredCertificate('worker', settings));
  if (!expired) return (await ownNode('worker', settings, signal)) === 'absent';
  warn('certificates', `${expired.path} ${describeEnd(expired.end)}, so this worker needs a valid join token.`);
  return true;
}

async function ownAgentToken(settings: Settings): Promise<string | undefined> {
  const decided = decidedOptions(settings);
  const file = optionText(decided, 'agent-token-file');
  return (file ? await readText(file) : optionText(decided, 'agent-token'))?.trim() || undefined;
}

async function requireSameCluster(
  { overrides, signal }: Caller,
  settings: Settings,
  previous: Overrides,
): Promise<void> {
  const { joinToken, server } = overrides;
  const own = await ownCaHash(settings);
  const named =
    (joinToken && parseJoinToken(joinToken).caHash) ||
    (server && server !== previous.server && (await reach(serverOrigin(server), signal)).ca.hash);
  if (!own || !named || named === own) return;
  const message = 'This host already belongs to another cluster, or the cluster was rebuilt after this host joined.';
  throw new SlipwayError('join-other-cluster', message, {
    evidence: previous.server && `It joined ${previous.server}`,
    fix: 'To leave the old cluster, run `slipway uninstall --uninstall-k3s` on this host. Then run the same command.',
  });
}

function missing({ startedUnderSudo }: Caller, what: string): SlipwayError {
  const fix = 'Run `slipway cluster-info` on the server, and paste the join command that it prints.';
  return startedUnderSudo
    ? usageError('join-incomplete', `There is no ${what}: ${LOST_TO_SUDO}.`, `${fix} Run it without sudo.`)
    : usageError('join-incomplete', `There is no ${what}.`, fix);
}

function decidedByCluster({ overrides, warn }: Caller, { role, admitted }: Joining): Overrides {
  const decided = admitted.config ? settingsOfCluster(admitted.config) : {};
  for (const key of keysOf(decided as Record<string, never>)) {
    if (overrides[key] === undefined || isSameNetwork(String(overrides[key]), String(decided[key]))) continue;
    const message = `--${nameOf(key, SETTINGS[key])} is ${overrides[key]}, but the cluster has ${decided[key]}.`;
    if (role === 'server')
      throw usageError('join-settings-differ', message, 'Omit that setting. Its value is copied from the cluster.');
    warn('join.cluster-value', `${message} Using the cluster's value.`);
  }
  return decided;
}

function chooseVersion({ overrides, warn }: Caller, { role, settings, facts, admitted }: Joining): string | undefined {
  const { version: onServer } = admitted;
  const { kubernetesVersion: insisted, k3sVersion: carried } = overrides;
  const asked = insisted ?? carried;
  if (!onServer) {
    const version = completeSettings('k3s', settings, facts).kubernetesVersion;
    const outcome = `so this ${role} gets k3s ${version}. If the server has a different version, set K3S_VERSION.`;
    if (!asked) warn('join.version', `With this token the server's version cannot be read, ${outcome}`);
    return version;
  }
  if (insisted && !/^(stable|latest|v\d+\.\d+)$/.test(insisted)) {
    const skew = versionSkew(insisted, onServer);
    if (!skew) return insisted;
    throw new SlipwayError('join-version-mismatch', skew, {
      fix: "Omit --kubernetes-version to use the server's version.",
    });
  }
  if (asked && !isVersionOf(onServer, asked))
    warn('join.version', `The server runs k3s ${onServer}, so this ${role} gets that version instead of ${asked}.`);
  return onServer;
}

/**
 * Uses the source address that the kernel chose for the route, unless it is the default NAT address that many VMs
 * share.
 */
async function addressOnRoute(
  { prompts, note }: Caller,
  { facts, admitted }: Joining,
  podCidr: string | undefined,
): Promise<string | undefined> {
  const own = addressEntry(admitted.localAddress, facts);
  if (!own) return undefined;
  const { address } = own;
  const others = nodeAddresses(facts).filter((each) => isIpv4(each.address) && each.address !== address);
  if (address !== SHARED_NAT_ADDRESS || others.length === 0) {
    const families = podCidr ? familiesOf(podCidr) : [familyOf(address)];
    return families.join() === 'IPv4' && isIpv4(address) ? address : chooseNodeIp(families, facts, own);
  }
  const choices = others.map((each) => `${each.address} on ${each.interface}`).join(', or ');
  const message = `This host connects to the server from ${address}, but other nodes cannot reach it at that address. It also has ${choices}.`;
  if (!prompts)
    throw usageError('join-address-ambiguous', message, 'Set --node-ip to the address that the other nodes can reach.');
  note(message);
  return parseSetting('nodeIp', await prompts.text('Which address should the node use?'), 'The address');
}
