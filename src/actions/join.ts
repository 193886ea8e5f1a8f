// `join-worker` and `join-server`.

import { takeBundle } from '../bundle/take.ts';
import { completeSettings } from '../distros/complete.ts';
import type { LocalCluster } from '../distros/distro.ts';
import { settingsOfCluster, sharedServerOptions } from '../distros/k3s/join/cluster-config.ts';
import {
  etcdMembers,
  isEnrolled,
  ownCaHash,
  ownNode,
  quorumWarning,
  serverVersion,
} from '../distros/k3s/join/membership.ts';
import { type Probed, probeServer } from '../distros/k3s/join/probe.ts';
import { reach, serverOrigin } from '../distros/k3s/join/reach.ts';
import { prepareRollback } from '../distros/k3s/join/rollback.ts';
import { type Admission, joinSteps } from '../distros/k3s/join/steps.ts';
import { parseJoinToken } from '../distros/k3s/join/token.ts';
import { ADMIN_KUBECONFIG, installedRole, JOIN_TOKEN_FILE, type Role } from '../distros/k3s/layout.ts';
import { K3S_DOWNLOADED } from '../distros/k3s/node-steps.ts';
import { isOurK3s } from '../distros/k3s/ownership.ts';
import { versionSkew } from '../distros/k3s/version-skew.ts';
import { openRecord } from '../distros/records.ts';
import { addEntryStep } from '../distros/user-kubeconfig.ts';
import { isVersionOf } from '../download/versions.ts';
import type { Caller } from '../engine/caller.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import { background, parallel, type Step } from '../engine/plan.ts';
import { withoutUnset } from '../engine/values.ts';
import { addressEntry, isIpv4, nodeAddresses, SHARED_NAT_ADDRESS } from '../host/facts/addresses.ts';
import { gatherFacts } from '../host/facts/gather.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { readText } from '../host/files.ts';
import { installCommandStep } from '../host/own-command.ts';
import { isRoot } from '../host/paths.ts';
import type { KeptSet } from '../kept-data/kept-store.ts';
import { missingVolumesStep } from '../kept-data/missing.ts';
import { serverVolumes, workerVolumes } from '../kept-data/node-volumes.ts';
import { putBackStep, returnToWorkerStep, setAsideStep } from '../kept-data/reattach.ts';
import { Kube } from '../kube/client.ts';
import { NODES } from '../kube/objects.ts';
import { checkHost } from '../preflight/host.ts';
import { type Overrides, parseSetting } from '../settings/resolve.ts';
import { nameOf } from '../settings/setting.ts';
import { keysOf, SETTINGS, type Settings } from '../settings/table.ts';
import { type HostSettings, layerSettings, readHostSettings } from '../target/known.ts';
import { K3S } from '../target/select.ts';
import { describeHost } from '../target/target.ts';
import type { Action, Report } from './action.ts';
import { LOST_TO_SUDO } from './install-checks.ts';

const NO_SERVER = 'server to join (K3S_URL or --server)';

interface Admitted extends Probed {
  server: string;
  /** Left out for a host that the cluster already has. */
  admission?: Admission;
}

interface Joining {
  role: Role;
  /** The overrides, over what this host holds. */
  settings: Settings;
  facts: HostFacts;
  admitted: Admitted;
}

export const joinWorker = (caller: Caller): Promise<Action> => joinCluster(caller, 'worker');
export const joinServer = (caller: Caller): Promise<Action> => joinCluster(caller, 'server');

async function joinCluster(given: Caller, role: Role): Promise<Action> {
  requireJoinable(given, role);
  const present = !!installedRole();
  if (process.platform === 'linux' && (present || !given.settings.dryRun)) await given.requireRoot('k3s needs root');
  const { caller, bundle } = await takeBundle(given, { changes: true });
  await caller.lock();
  const receipt = await openRecord({ ...K3S, role });
  const onHost = await readHostSettings(caller, 'k3s', receipt);
  const { settings, facts, admitted } = await settleJoin(caller, role, onHost);
  const { admission } = admitted;
  const site: LocalCluster = { name: 'k3s', key: 'k3s', settings, facts, receipt };
  if (present && admission && !(await isOurK3s(site))) {
    const message = `This host has a k3s ${role} that Slipway did not set up, and it has not joined.`;
    throw new SlipwayError('join-role-taken', message, {
      fix: 'Remove it with `slipway uninstall --uninstall-k3s`, then run the same command.',
    });
  }

  const subject = { ...site, settings: { ...settings, agent: false }, role, present, monitoring: false };
  const { findings, fixes } = await checkHost({ ...subject, type: 'k3s' }, caller.signal);
  const { nodeName, nodeIp, server, kubernetesVersion, dryRun, fresh } = settings;
  const node = joinSteps(site, role, admission);
  const offline = bundle?.steps(site);
  const kept = onHost.kept && !(present && fresh) ? keptSteps(onHost.kept, fresh) : {};
  const volumes = role === 'server' ? serverVolumes(settings) : workerVolumes(settings, { hasJustJoined: !!admission });
  const target = `${describeHost()}, as a ${role} of ${server}`;
  return {
    target,
    settings,
    receipt,
    findings: [...admitted.findings, ...findings],
    fixes,
    overview: [
      admission && `Joining ${server} as the ${role} ${nodeName} at ${nodeIp}, with k3s ${kubernetesVersion}.`,
    ],
    consent: present ? undefined : {},
    plan: [
      offline?.unpack,
      kept.setAside,
      node.download,
      node.configure,
      parallel([node.install, background(node.kubectl), node.forget], kept.putBack, offline?.images),
      node.start,
      background(kept.handBack),
      node.ready,
      parallel(node.remember, missingVolumesStep(volumes), installCommandStep(facts.user)),
    ],
    onFailure: dryRun ? undefined : await rollBackOnFailure(caller, site, role),
    report: () => joinReport(caller, site, role),
    // After the join, so that a fault in the user's kubeconfig takes nothing back.
    next: async () =>
      role === 'server' && !dryRun ? { target, receipt, plan: addEntryStep(site, ADMIN_KUBECONFIG) } : undefined,
  };
}

/** What a first server kept describes a whole cluster, which only an install can bring back. */
function keptSteps(kept: KeptSet, fresh: boolean): { setAside?: Step; putBack?: Step; handBack?: Step } {
  const hadJoined = kept.cluster.role === 'worker' || !!kept.settings.server;
  return hadJoined && !fresh
    ? { putBack: putBackStep(kept), handBack: returnToWorkerStep(kept) }
    : { setAside: setAsideStep(kept) };
}

/** A host that the cluster has taken in is left as it is, for the same command to continue. */
async function rollBackOnFailure({ note, warn }: Caller, site: LocalCluster, role: Role): Promise<Action['onFailure']> {
  const { receipt, settings } = site;
  const rollback = await prepareRollback(site);
  const wasMember = Object.keys(receipt.settings).length > 0;
  return async (error, { failures }, run) => {
    const continues = wasMember || ['interrupted', 'reboot-needed'].includes(error.code);
    if (continues || (await isEnrolled(role, settings))) return error;
    note('The join failed, so what it did is being taken back.');
    const [undoFailure] = (await run(rollback.steps())).failures;
    if (undoFailure) {
      warn(`${undoFailure.error.message} Run \`slipway uninstall --uninstall-k3s\` to remove the rest.`);
      return error;
    }
    await rollback.finish({ keepDownloads: failures[0]?.id === K3S_DOWNLOADED });
    const { code, message, evidence, fix, exitCode } = error;
    const details = { evidence, exitCode, fix: fix.replace('node NAME', `node ${settings.nodeName}`) };
    return new SlipwayError(code, `${message} The join was taken back.`, details);
  };
}

async function joinReport({ signal, warn }: Caller, { settings }: LocalCluster, role: Role): Promise<Report> {
  const { nodeName: name, nodeIp: address, server, kubernetesVersion: version } = settings;
  const skew = versionSkew(String(version), (await serverVersion(role, settings, signal)) ?? '');
  if (skew) warn(`${skew} Run \`slipway upgrade\` on whichever is older.`);
  const node = { name, address, role, server, version };
  const outcome = `\n${name} is a Ready ${role} of ${server}.`;
  if (role === 'worker')
    return {
      json: { node },
      text: [outcome, `To test its pod network, run \`slipway verify-node ${name}\` on a server.`],
    };

  const kube = (await Kube.connect({ files: [ADMIN_KUBECONFIG] })).until(signal);
  // k3s labels a server a moment after it is Ready.
  const servers = new Set([...etcdMembers(await kube.list(NODES)).map(({ metadata }) => metadata.name), name]).size;
  const warning = quorumWarning(servers);
  if (warning) warn(warning);
  return { json: { node, servers }, text: [outcome] };
}

// Whether the cluster will take this host, and with which settings. Nothing below changes anything.

/** Refuses what can be refused without root and without the network. */
function requireJoinable(caller: Caller, role: Role): void {
  const { server, joinToken } = caller.overrides;
  const installed = installedRole();
  if (installed && installed !== role) {
    const message = `This host is already a k3s ${installed}, so it cannot join as a ${role}.`;
    throw new SlipwayError('join-role-taken', message, {
      fix: 'Run this on the machine that is to join. To change this one, run `slipway uninstall --uninstall-k3s` first.',
    });
  }
  if (server) serverOrigin(server);
  else if (!installed) throw missing(caller, NO_SERVER);
  if (joinToken) parseJoinToken(joinToken);
}

/** Asks the cluster, and gives this node's settings with what the cluster and the route to it decide. */
async function settleJoin(caller: Caller, role: Role, onHost: HostSettings): Promise<Joining> {
  const settings = layerSettings(onHost);
  const [admitted, facts] = await Promise.all([
    seekAdmission(caller, role, settings, onHost.previous),
    gatherFacts(settings),
  ]);
  const joining = { role, settings, facts, admitted };
  const decided = withoutUnset({
    ...decidedByCluster(caller, joining),
    server: admitted.server,
    kubernetesVersion: (installedRole() && onHost.previous.kubernetesVersion) ?? chooseVersion(caller, joining),
    nodeIp: settings.nodeIp ?? (await addressOnRoute(caller, joining)),
  });
  return { ...joining, settings: completeSettings('k3s', { ...settings, ...decided, clusterType: 'k3s' }, facts) };
}

/** A host that the cluster already has needs no token. */
async function seekAdmission(caller: Caller, role: Role, settings: Settings, previous: Overrides): Promise<Admitted> {
  const { signal } = caller;
  if (!settings.server) throw missing(caller, NO_SERVER);
  const server = serverOrigin(settings.server);
  const isMember = !!installedRole() && (await isEnrolled(role, settings));
  if (isMember) await requireSameCluster(caller, settings, previous);
  const again = isMember && role === 'worker' && (await ownNode(role, settings, signal)) === 'absent';
  if (isMember && !again) return { server: previous.server ?? server, findings: [] };

  // A join that was cut short continues with the token that it had.
  const known = settings.joinToken ?? (isRoot() ? await readText(JOIN_TOKEN_FILE) : undefined);
  const text = known || (await caller.prompts?.secret('Join token'));
  if (!text) throw missing(caller, 'join token (K3S_TOKEN or --join-token-file)');
  const token = parseJoinToken(text);
  const probed = await probeServer({ server, token, role, waived: settings.skipCheck }, signal);
  const options = role === 'server' && probed.config ? sharedServerOptions(probed.config) : {};
  return { ...probed, server, admission: { token: token.text, options, again } };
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
  const message = 'This host already belongs to another cluster, or to one since rebuilt.';
  throw new SlipwayError('join-other-cluster', message, {
    evidence: previous.server && `It joined ${previous.server}`,
    fix: 'Leave that one first, with `slipway uninstall --uninstall-k3s` here, then run the same command.',
  });
}

function missing({ startedUnderSudo }: Caller, what: string): SlipwayError {
  const fix = 'Run `slipway cluster-info` on the server, and paste the line that it prints.';
  return startedUnderSudo
    ? usageError('join-incomplete', `There is no ${what}: ${LOST_TO_SUDO}.`, `${fix} Leave sudo out.`)
    : usageError('join-incomplete', `There is no ${what}.`, fix);
}

function decidedByCluster({ overrides, warn }: Caller, { role, admitted }: Joining): Overrides {
  const decided = admitted.config ? settingsOfCluster(admitted.config) : {};
  for (const key of keysOf(decided as Record<string, never>)) {
    if (overrides[key] === undefined || overrides[key] === decided[key]) continue;
    const message = `--${nameOf(key, SETTINGS[key])} is ${overrides[key]}, but the cluster has ${decided[key]}.`;
    if (role === 'server')
      throw usageError('join-settings-differ', message, 'Leave it out: it is copied from the cluster.');
    warn(`${message} Using the cluster's value.`);
  }
  return decided;
}

function chooseVersion({ overrides, warn }: Caller, { role, settings, facts, admitted }: Joining): string | undefined {
  const { version: onServer } = admitted;
  const { kubernetesVersion: insisted, k3sVersion: carried } = overrides;
  const asked = insisted ?? carried;
  if (!onServer) {
    const version = completeSettings('k3s', settings, facts).kubernetesVersion;
    const outcome = `so this ${role} gets k3s ${version}. If the server has another, set K3S_VERSION.`;
    if (!asked) warn(`With this token the server's version cannot be read, ${outcome}`);
    return version;
  }
  if (insisted && !/^(stable|latest|v\d+\.\d+)$/.test(insisted)) {
    const skew = versionSkew(insisted, onServer);
    if (!skew) return insisted;
    throw new SlipwayError('join-version-mismatch', skew, {
      fix: "Leave --kubernetes-version out, to get the server's.",
    });
  }
  if (asked && !isVersionOf(onServer, asked))
    warn(`The server runs k3s ${onServer}, so this worker gets that, and not ${asked}.`);
  return onServer;
}

/** The kernel's own choice of source address, unless it is the one that every VM behind the same kind of NAT has. */
async function addressOnRoute({ prompts, note }: Caller, { facts, admitted }: Joining): Promise<string | undefined> {
  const address = addressEntry(admitted.localAddress, facts)?.address;
  const others = nodeAddresses(facts).filter((each) => isIpv4(each.address) && each.address !== address);
  if (address !== SHARED_NAT_ADDRESS || others.length === 0) return address;
  const choices = others.map((each) => `${each.address} on ${each.interface}`).join(', or ');
  const message = `The server is reached from ${address}, at which no other node can reach this one. It also has ${choices}.`;
  if (!prompts)
    throw usageError('join-address-ambiguous', message, 'Give --node-ip the address that the other nodes can reach.');
  note(message);
  return parseSetting('nodeIp', await prompts.text('Which address should the node use?'), 'The address');
}
