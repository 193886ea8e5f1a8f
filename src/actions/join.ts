// `join-worker` and `join-server`.

import { takeBundle } from '../bundle/take.ts';
import type { LocalCluster } from '../distros/distro.ts';
import { expiryStep, renewalTimerStep } from '../distros/k3s/certificates/upkeep.ts';
import { etcdMembers, isEnrolled, quorumWarning, serverVersion } from '../distros/k3s/join/membership.ts';
import { podNetworkStep } from '../distros/k3s/join/pod-network.ts';
import { joinSteps, prepareRollback } from '../distros/k3s/join/steps.ts';
import { K3S_DOWNLOADED } from '../distros/k3s/k3s.ts';
import { ADMIN_KUBECONFIG, installedRole, type Role } from '../distros/k3s/layout.ts';
import { isOurK3s } from '../distros/k3s/ownership.ts';
import { versionSkew } from '../distros/k3s/version-skew.ts';
import { openRecord } from '../distros/records.ts';
import { addEntryStep } from '../distros/user-kubeconfig.ts';
import type { Caller } from '../engine/caller.ts';
import { withIntent } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import { background, certain, following, independent, type Plan, parallel, type Step } from '../engine/plan.ts';
import { installCommandStep } from '../host/own-command.ts';
import { verifyKeptData } from '../kept-data/fingerprint.ts';
import type { KeptSet } from '../kept-data/kept-store.ts';
import { missingVolumesStep, serverVolumes, workerVolumes } from '../kept-data/missing.ts';
import { putBackStep, returnToWorkerStep } from '../kept-data/reattach.ts';
import { setAsideStep } from '../kept-data/set-aside.ts';
import { Kube } from '../kube/client.ts';
import { NODES } from '../kube/objects.ts';
import { checkHost } from '../preflight/host.ts';
import { JOINING, type Settings } from '../settings/table.ts';
import { readHostSettings } from '../target/host-settings.ts';
import { dataPassedBy } from '../target/known.ts';
import { K3S } from '../target/select.ts';
import { describeHost } from '../target/target.ts';
import { admitTransactions } from '../target/transactions.ts';
import { type Action, CHECK_HEALTH, type Report } from './action.ts';
import { requireJoinable, resolveJoin } from './join-checks.ts';
import { recoveryOf } from './recovery.ts';
import { reviewReset } from './reset-settings.ts';

export const joinWorker = (caller: Caller): Promise<Action> => joinCluster(caller, 'worker');
export const joinServer = (caller: Caller): Promise<Action> => joinCluster(caller, 'server');

async function joinCluster(given: Caller, role: Role): Promise<Action> {
  requireJoinable(given, role);
  const present = !!installedRole();
  if (process.platform === 'linux' && (present || !given.settings.dryRun)) await given.requireRoot('k3s needs root');
  const { caller, bundle } = await takeBundle(withIntent(given, 'install'), { changes: true });
  await caller.lock();
  const receipt = await openRecord({ ...K3S, role });
  const transactions = await admitTransactions(caller, receipt, present);
  const onHost = await readHostSettings(caller, 'k3s', receipt);
  const { settings, facts, admitted } = await resolveJoin(caller, role, onHost);
  const { admission } = admitted;
  const site: LocalCluster = { name: 'k3s', key: 'k3s', settings, facts, receipt };
  const isOurs = !present || (await isOurK3s(site));
  if (admission && !isOurs) {
    const message = `This host has a k3s ${role} that Slipway did not set up, and it has not joined a cluster.`;
    throw new SlipwayError('join-role-taken', message, {
      fix: 'Remove it with `slipway uninstall --uninstall-k3s`, then run the same command.',
    });
  }

  const subject = { ...site, settings: { ...settings, agent: false }, role, present, monitoring: false };
  const { findings, fixes } = await checkHost({ ...subject, type: 'k3s' }, caller.signal);
  const { nodeName, nodeIp, server, kubernetesVersion, dryRun, fresh } = settings;
  const node = joinSteps(site, role, admission);
  const own = (await node.check?.({ online: !dryRun, monitoring: false }, caller.signal)) ?? [];
  const offline = bundle?.steps(site);
  // If k3s is already installed, its pods may be using the kept directories, so they must not be moved.
  const kept = onHost.kept ? keptSteps(onHost.kept, { ...settings, fresh: fresh && !present }) : {};
  if (onHost.kept && kept.putBack) await verifyKeptData(onHost.kept, settings, caller.warn);
  for (const text of await dataPassedBy('k3s')) caller.warn('kept-data.unused', text);
  const volumes = role === 'server' ? serverVolumes(settings) : workerVolumes(settings, { hasJustJoined: !!admission });
  const separately = (plan: Plan): Plan => (present ? independent(plan) : plan);
  const target = `${describeHost()}, as a ${role} of ${server}`;
  const reset = reviewReset(caller, { settings, previous: onHost.previous }, [...JOINING, 'publicAddress']);
  return {
    target,
    settings,
    json: reset.json,
    receipt,
    dataDir: settings.dataDir,
    recovery: recoveryOf(receipt, transactions),
    findings: [...admitted.findings, ...findings, ...own],
    fixes,
    overview: [
      admission && `Joining ${server} as the ${role} ${nodeName} at ${nodeIp}, with k3s ${kubernetesVersion}.`,
      reset.overview,
    ],
    isAllNeeded: !present,
    nextCommands: [CHECK_HEALTH],
    consent: reset.consent ?? (present ? undefined : {}),
    plan: [
      offline?.unpack,
      kept.setAside,
      node.download,
      node.configure,
      parallel([separately(node.install), background(node.kubectl), node.forget], kept.putBack, offline?.images),
      following(node.configure),
      certain(node.start),
      background(kept.handBack),
      background(separately(renewalTimerStep(site, role, isOurs))),
      node.ready,
      background(expiryStep(site, role, isOurs)),
      node.marks,
      parallel(node.remember, missingVolumesStep(volumes), installCommandStep(facts.user)),
      role === 'worker' && podNetworkStep(site, admitted),
    ],
    onFailure: dryRun ? undefined : await rollBackOnFailure(caller, site, role),
    report: () => joinReport(caller, site, role),
    // This runs after the join, so that an error in the user's kubeconfig does not roll back the join.
    next: async () =>
      role === 'server' && !dryRun ? { target, receipt, plan: addEntryStep(site, ADMIN_KUBECONFIG) } : undefined,
  };
}

/**
 * The kept data of a first server describes a whole cluster. Only an install can restore it, so a join moves it aside.
 */
function keptSteps(kept: KeptSet, settings: Settings): { setAside?: Step; putBack?: Step; handBack?: Step } {
  const hadJoined = kept.cluster.role === 'worker' || !!kept.settings.server;
  return hadJoined && !settings.fresh
    ? { putBack: putBackStep(kept), handBack: returnToWorkerStep(kept) }
    : { setAside: setAsideStep(kept, settings) };
}

/** A host that the cluster has already accepted is not rolled back, so that the same command can continue the join. */
async function rollBackOnFailure({ note, warn }: Caller, site: LocalCluster, role: Role): Promise<Action['onFailure']> {
  const { receipt, settings } = site;
  const rollback = await prepareRollback(site);
  const wasMember = Object.keys(receipt.settings).length > 0;
  return async (error, { failures }, run) => {
    const continues = wasMember || ['interrupted', 'reboot-needed'].includes(error.code);
    if (continues || (await isEnrolled(role, settings))) return error;
    note('The join failed, so its changes are being rolled back.');
    const [undoFailure] = (await run(rollback.steps())).failures;
    if (undoFailure) {
      warn(
        'join.rollback',
        `${undoFailure.error.message} Run \`slipway uninstall --uninstall-k3s\` to remove the rest.`,
      );
      return error;
    }
    await rollback.finish({ keepDownloads: failures[0]?.id === K3S_DOWNLOADED });
    const { code, message, evidence, fix, exitCode } = error;
    const details = { evidence, exitCode, fix: fix.replace('node NAME', `node ${settings.nodeName}`) };
    return new SlipwayError(code, `${message} The join was rolled back.`, details);
  };
}

async function joinReport({ signal, warn }: Caller, { settings }: LocalCluster, role: Role): Promise<Report> {
  const { nodeName: name, nodeIp: address, server, kubernetesVersion: version } = settings;
  const skew = versionSkew(String(version), (await serverVersion(role, settings, signal)) ?? '');
  if (skew) warn('join.version-skew', `${skew} Run \`slipway upgrade\` on the node with the older version.`);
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
  if (warning) warn('join.quorum', warning);
  return { json: { node, servers }, text: [outcome] };
}
