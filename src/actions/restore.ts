import { join } from 'node:path';
import { identityObject, readIdentity } from '../agent/identity.ts';
import { clearRestore } from '../backup/clean-up.ts';
import { findBackup } from '../backup/find.ts';
import type { Backup, K3sBackup } from '../backup/format.ts';
import { shortId } from '../backup/repository/snapshots.ts';
import { dataSteps, type RestoreHost } from '../backup/restore/data-steps.ts';
import { restoredOptionFindings } from '../backup/restore/options.ts';
import { requireFittingHost, settingsToRestore } from '../backup/restore/restore-check.ts';
import { AGENT_BACK, settleSteps } from '../backup/restore/settle-steps.ts';
import { BACKUP_TIMER } from '../backup/schedule/saved.ts';
import type { BackupSource } from '../backup/source.ts';
import type { LocalCluster } from '../distros/distro.ts';
import { findEntry, findOpenRestore } from '../distros/journal.ts';
import { expiryStep, renewalTimerStep } from '../distros/k3s/certificates/upkeep.ts';
import { ADMIN_KUBECONFIG, installedRole } from '../distros/k3s/layout.ts';
import { replaceK3sSteps } from '../distros/k3s/upgrade.ts';
import { DISTROS } from '../distros/list.ts';
import { apiStep, readyStep } from '../distros/readiness.ts';
import { addEntryStep } from '../distros/user-kubeconfig.ts';
import { type Caller, withIntent, withOverrides } from '../engine/caller.ts';
import { usageError } from '../engine/errors.ts';
import { type Finding, warn } from '../engine/findings.ts';
import {
  background,
  certain,
  doneIf,
  independent,
  type Plan,
  parallel,
  type Step,
  type StepResult,
} from '../engine/plan.ts';
import { describeTime } from '../engine/values.ts';
import { exists, writeAtomically } from '../host/files.ts';
import { installCommandStep } from '../host/own-command.ts';
import { clusterDirectory } from '../host/paths.ts';
import { hasTimer } from '../host/timer.ts';
import { missingVolumesStep, serverVolumes } from '../kept-data/missing.ts';
import { ensureNamespace } from '../kube/apply.ts';
import { Cluster } from '../kube/cluster.ts';
import { NODES } from '../kube/objects.ts';
import { resolveSettings, toRemember } from '../settings/resolve.ts';
import type { Settings } from '../settings/table.ts';
import { dataPassedBy } from '../target/known.ts';
import { chooseTarget, openTarget } from '../target/open.ts';
import { K3S } from '../target/select.ts';
import { describeCluster, describeHost, needsStarting, type Target, withSettings } from '../target/target.ts';
import { type Action, CHECK_HEALTH, changing, type Report } from './action.ts';
import { clusterPlan, workloadPlan } from './install.ts';
import { checkTarget, prepareInstall, refuseUnfinishedUninstall } from './install-checks.ts';
import { prefetchSteps } from './install-prefetch.ts';
import { describeChanges, describeSettings, installReport } from './install-report.ts';
import { keptDataSteps, kubectlStep, rememberStep, startFirst } from './install-steps.ts';
import { recoveryOf } from './recovery.ts';
import { restoreWorker } from './restore-worker.ts';

export async function run(asked: Caller, [operand]: string[]): Promise<Action | Report> {
  const { clusterType, context, kubeconfig, joinToken, dryRun } = asked.settings;
  const namesOtherCluster = !!context || (clusterType !== 'auto' && clusterType !== 'k3s');
  // Backups of k3s are taken as root, so the repository accepts root's SSH key.
  const needsRoot = process.platform === 'linux' && !namesOtherCluster && !kubeconfig;
  const { source, caller: given } = await findBackup(asked, operand, { needsRoot, mayBeNew: true });
  const { backup, ca, snapshot } = source;
  const { k3s } = backup;
  if (snapshot?.role === 'worker') return restoreWorker(given, source, snapshot);
  if (!k3s) return restoreAgent(given, backup);
  if (namesOtherCluster)
    throw usageError(
      'bad-setting',
      'This is a backup of k3s, which can be restored only on a host.',
      'Omit --context and --cluster-type.',
    );
  await given.requireRoot('k3s needs root');
  await given.lock();
  await requireFittingHost(source, joinToken);

  const savedCa = backup.settings.caFile as string | undefined;
  const lacksCa = !given.overrides.caFile && !!savedCa && !(await exists(savedCa));
  const restored = { ...settingsToRestore(backup, k3s), caFile: lacksCa ? undefined : savedCa };
  const caller = withIntent(withOverrides(given, { ...restored, ...given.overrides }), 'restore');
  const found = await openTarget(caller, K3S);
  refuseUnfinishedUninstall(found);
  // Nothing that was read from the cluster so far will be valid after its datastore is replaced.
  const cluster = new Cluster('k3s', found.cluster.access, found.cluster.capabilities);
  // The saved settings of this host may also refer to the missing CA file.
  const target = withSettings({ ...found, apiReachable: false, cluster }, lacksCa ? { caFile: undefined } : {});
  const { receipt } = target;
  const interrupted = await findOpenRestore(receipt);
  const replaces =
    !!installedRole() && (interrupted?.stage === 'unpacking' || interrupted?.ontoFreshHost !== backup.createdAt);
  for (const text of await dataPassedBy(K3S.name)) caller.warn('kept-data.unused', text);

  const restore = (wanted: Target): Action => ({
    target: `k3s on ${describeHost()}`,
    settings: wanted.settings,
    receipt,
    recovery: recoveryOf(receipt, target.transactions),
    dataDir: wanted.settings.dataDir,
    isAllNeeded: !installedRole(),
    nextCommands: [CHECK_HEALTH],
    plan: restorePlan(wanted, source, k3s, { replaces, interrupted, version: found.previous.kubernetesVersion }),
    report: (steps) => restoreReport(wanted, source, k3s, steps, caller.signal),
    next: async () => ({ text: [dryRun && '\nThe backup is valid.'] }),
    async cleanUp() {
      // A run that refused to start has reported that nothing was changed, so it must not clean up.
      if (dryRun || !caller.firstChange.aborted) return;
      const volumeFolders = k3s.volumeFolders ?? [];
      await clearRestore(receipt, findEntry(receipt, 'restore') ?? { stage: 'placed', volumeFolders });
    },
  });
  const { findings, fixes } = await checkTarget(caller, target, false);
  const action: Action = {
    ...restore(target),
    findings: [
      ...findings,
      ...(installedRole() ? [] : restoredOptionFindings(k3s, resolveSettings({}, backup.settings))),
      ...(given.overrides.publicAddress ? [] : publicAddressFindings(backup, target.settings)),
      ...externalIpFindings(backup, target.settings),
    ],
    fixes,
    overview: [`${snapshot ? `Snapshot: ${shortId(snapshot)}\n` : ''}${describeBackup(backup, k3s, replaces)}`],
    consent: { question: 'Restore it?', destructive: replaces },
  };
  if (!lacksCa || !ca || dryRun) return action;

  // The plan reads the old host's private CA, so the CA is written first.
  const caFile = join(clusterDirectory(K3S.name), 'ca.crt');
  const writeCa: Step = {
    id: 'restore.ca',
    title: `Write the private CA to ${caFile}`,
    async apply({ receipt }) {
      await receipt.record({ kind: 'file', id: caFile, scope: 'cluster' });
      await writeAtomically(caFile, ca, { mode: 0o644 });
    },
  };
  const next = async (): Promise<Action> => restore(withSettings(target, { caFile }));
  return { ...action, plan: writeCa, outline: action.plan as Plan, report: undefined, next };
}

/** The data is restored before k3s starts. The agent and the add-ons are restored as part of the datastore. */
function restorePlan(target: Target, source: BackupSource, k3s: K3sBackup, host: RestoreHost): Plan {
  const { cluster, settings } = target;
  // On a new host, the backup's options decide whether k3s's Traefik is disabled, because disabling it deletes its
  // CRDs.
  const site = withSettings(target, { autoInstall: settings.autoInstall && !!installedRole() }).local
    ?.site as LocalCluster;
  const { startWatch } = DISTROS.k3s;
  const node = DISTROS.k3s.create(site);
  const binary = installedRole() && replaceK3sSteps(site);
  const data = dataSteps(site, source, k3s, host);
  const kept = keptDataSteps(target);
  const back = settleSteps(cluster, settings);
  return [
    data.note,
    background(installCommandStep(site.facts.user)),
    kept.setAside,
    parallel(node.download, binary?.fetch),
    data.unpack,
    independent(data.stop),
    independent(parallel(binary?.replace, [node.configure, independent(data.configure), node.install])),
    background(node.kubectl),
    data.place,
    // An earlier step stops k3s, so this is no restart even if k3s is running now.
    certain({ ...node.start, describe: undefined }),
    apiStep(site, cluster, startWatch),
    background(addEntryStep(site, ADMIN_KUBECONFIG)),
    background([rememberStep(target), kubectlStep(target)]),
    missingVolumesStep(serverVolumes(settings)),
    back.node,
    background(renewalTimerStep(site, 'server', cluster.capabilities.ours)),
    readyStep(site, cluster, startWatch),
    background(expiryStep(site, 'server', cluster.capabilities.ours)),
    back.agent,
  ];
}

/** Restores a backup that has no datastore, by running an install with the backup's settings and agent identity. */
async function restoreAgent(given: Caller, { settings: saved, identity }: Backup): Promise<Action> {
  const overrides = { ...toRemember(resolveSettings({}, saved), 'cluster'), ...given.overrides };
  const caller = withIntent(withOverrides(given, overrides), 'install');
  const restore = async (found: Target): Promise<Action> => {
    const { cluster, settings, apiReachable } = found;
    const { namespace } = settings;
    const present = apiReachable
      ? (await readIdentity(await cluster.kube(caller.signal), namespace))?.data.cluster_id
      : undefined;
    if (identity && present && present !== identity.data.cluster_id) {
      throw usageError(
        'restore-wrong-host',
        `The agent on ${describeCluster(found)} has a different identity from the backup. Nothing was changed.`,
        'Select another cluster with --context, or first remove that agent with `slipway uninstall`.',
      );
    }
    const restored: Step = {
      id: 'data.restore',
      title: "Restore the agent's identity",
      inspect: async () => doneIf(!identity || !!present),
      async apply({ signal }) {
        const kube = await cluster.kube(signal);
        await ensureNamespace(kube, namespace);
        await kube.apply(identityObject({ namespace, data: identity?.data ?? {} }));
      },
    };
    const { target, checks, addons } = await prepareInstall(caller, found);
    return {
      ...changing(target),
      ...checks,
      overview: [describeSettings(target), describeChanges(target)],
      consent: {},
      plan: [
        clusterPlan(target, undefined, prefetchSteps(target, addons.names)),
        await workloadPlan(caller, target, { addons, restored }),
      ],
      report: () => installReport(target, addons, caller.signal),
    };
  };
  const { dryRun } = caller.settings;
  const found = await chooseTarget(caller, { changes: !dryRun });
  return needsStarting(found) && !dryRun ? startFirst(caller, found, restore) : restore(found);
}

/** A DNS name is kept, because it can be pointed at the new host. An IP address stays with the old host. */
function publicAddressFindings({ settings: saved }: Backup, { nodeIp, publicAddress }: Settings): Finding[] {
  const id = 'restore.public-address';
  const old = saved.publicAddress;
  if (!old || (saved.nodeIp === nodeIp && old === publicAddress)) return [];
  const give = "set --public-address to this host's address, now or in a later `slipway install`.";
  return [
    old === publicAddress
      ? warn(
          id,
          `The join command and cluster-info still use ${old}, which pointed to the old host.`,
          `Point that name at this host, or ${give}`,
        )
      : warn(
          id,
          `The old public address, ${old}, is no longer used, and the join command uses ${publicAddress ?? nodeIp}.`,
          `For machines in other networks, ${give}`,
        ),
  ];
}

function externalIpFindings({ settings: saved }: Backup, { nodeExternalIp }: Settings): Finding[] {
  if (!saved.nodeExternalIp || nodeExternalIp) return [];
  const message = `The old external address, ${saved.nodeExternalIp}, is no longer used, so workers in other networks cannot work.`;
  const fix = "Set --node-external-ip to this host's external address, now or in a later `slipway install`.";
  return [warn('restore.external-ip', message, fix)];
}

function describeBackup({ settings, createdAt }: Backup, k3s: K3sBackup, replaces: boolean): string {
  return [
    `The backup of the node ${settings.nodeName} was taken at ${describeTime(createdAt)}, with k3s ${k3s.version}.`,
    k3s.volumeFolders?.length
      ? `It restores the volumes in ${k3s.volumeFolders.join(' and ')}.`
      : 'It contains no volumes.',
    replaces
      ? "This host's pods stop, and every change to the cluster since then is undone."
      : 'The host that it was taken on must be off, or two agents will use the same identity.',
    replaces && k3s.datastore === 'etcd' && 'Any other servers must be stopped first, and must join again afterwards.',
  ]
    .filter(Boolean)
    .join(' ');
}

async function restoreReport(
  { cluster, settings }: Target,
  { backup, snapshot }: BackupSource,
  k3s: K3sBackup,
  steps: StepResult[],
  signal: AbortSignal,
): Promise<Report> {
  const nodes = await (await cluster.kube(signal)).list(NODES);
  const others = nodes.map(({ metadata }) => metadata.name).filter((name) => name !== settings.nodeName);
  const registered = steps.some(({ id, outcome }) => id === AGENT_BACK && outcome === 'changed');
  const isScheduled = await hasTimer(BACKUP_TIMER);
  const moved =
    backup.settings.nodeIp === settings.nodeIp
      ? ''
      : ' They, and any kubeconfig elsewhere, may still use the old address.';
  return {
    json: {
      restored: {
        createdAt: backup.createdAt,
        snapshot: snapshot?.id,
        k3s: k3s.version,
        volumes: k3s.volumeFolders ?? [],
        registered,
      },
    },
    text: [
      { headline: `Restored: k3s ${k3s.version} runs as the node ${settings.nodeName} at ${settings.nodeIp}.` },
      registered && `The agent is registered with PipeOps as ${settings.clusterName}.`,
      !k3s.volumeFolders && 'The backup contained no volumes, so PVCs have only the data that is already on this host.',
      !!moved &&
        !!settings.publicAddress &&
        `Its public address is ${settings.publicAddress}. Check that it points to this host.`,
      !isScheduled &&
        'No backups are scheduled on this host, because a backup does not include the schedule. Set one with `slipway backup --schedule daily --repository URL`.',
      !isScheduled &&
        `If this is only a test, do not back up to the real server's repository from here. Both hosts have the node name ${settings.nodeName}, so --keep would delete the real server's snapshots.`,
      others.length > 0 && `These nodes were not checked: ${others.join(', ')}.${moved}`,
    ],
  };
}
