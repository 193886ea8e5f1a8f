import { AGENT_VERIFIED } from '../../agent/rollout.ts';
import { automaticBackupPath, BACKED_UP, backupStep, UPGRADING } from '../../backup/before-upgrade.ts';
import { CLUSTER_STARTED, type Site } from '../../distros/distro.ts';
import { installedRole, type Role } from '../../distros/k3s/layout.ts';
import { K3S_DOWNLOADED, nodeSteps } from '../../distros/k3s/node-steps.ts';
import { K3S_FETCHED, K3S_REPLACED, NODE_UPGRADED, replaceK3sSteps, upgradedStep } from '../../distros/k3s/upgrade.ts';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import { after, type Step } from '../../engine/step.ts';
import { withTag } from '../../host/image-name.ts';
import { CLUSTER_READY, CLUSTER_UP } from '../../kube/cluster.ts';
import { checkHost } from '../../preflight/host.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import { describeCluster, k3sSite, type Target } from '../../target/target.ts';
import { takeBundle } from '../bundle/take.ts';
import { movedBuild } from '../daytwo/agent-build.ts';
import { settleK3sVersion } from '../daytwo/k3s-version.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import { upgradeOnHost } from '../forms/on-host.ts';
import { passChecks } from '../install/gates.ts';
import { describeChanges, describePlan } from '../install/overview.ts';
import { awaken, type Prepared, prepareInstall } from '../install/prepare.ts';
import { summarize } from '../install/summary.ts';
import type { Session } from '../session.ts';
import { findTarget } from '../target/target.ts';

/** Steps that only wait or take notes are no reason for a backup, or for a question. */
const HARMLESS = [
  'k3s.kubectl',
  'kubectl.install',
  K3S_FETCHED,
  NODE_UPGRADED,
  CLUSTER_UP,
  CLUSTER_READY,
  'cluster.kubeconfig',
  'slipway.command',
  AGENT_VERIFIED,
];

export async function run(session: Session): Promise<void> {
  // The vendor's -f answers the question, but it is no consent to changing the host, as --yes is.
  const asks = session.interactive && !session.settings.yes && !session.settings.force;
  const bundle = await takeBundle(session);
  const isOfCluster = session.settings.k3sOnly || session.settings.bundle;
  if (!isOfCluster && (await upgradeOnHost(session, session.settings.agentVersion))) return;
  const found = await findTarget(session);
  requireInstalled(found);
  const target = await awaken(session, found);
  const { cluster, settings, receipt } = target;
  const site = k3sSite(target);
  const role = installedRole() ?? 'server';
  if (settings.agentVersion) settings.agentImage = withTag(settings.agentImage, settings.agentVersion);
  if (!site) refuseOtherVersion(target);
  const running = site && (await settleK3sVersion(session, target, role));

  const nodeAlone = site && (role === 'worker' || settings.k3sOnly) ? site : undefined;
  const moved = nodeAlone ? undefined : await movedBuild(session, target);
  settings.agentDigest = moved?.digest;
  if (!nodeAlone) await bundle.fit(target);
  const prepared = nodeAlone ? await prepareNode(session, nodeAlone, role) : await prepareInstall(session, target);
  let plan = site ? withK3s(prepared.plan, site, role, running) : prepared.plan;

  const changes = nodeAlone
    ? { settings, previous: { kubernetesVersion: running } }
    : { settings, previous: { ...target.previous, ...(running && { kubernetesVersion: running }) } };
  for (const text of [describeChanges(changes), moved && `${settings.agentImage} has moved: ${moved.change}`])
    if (text) session.note(`\n${text}\n`);
  const preview = await session.preview(bundle.into(plan, site), { receipt });
  const changing = preview.some(({ id, outcome }) => outcome === 'planned' && !HARMLESS.includes(id));
  const backup =
    changing && settings.backup && !(site && role === 'worker') ? automaticBackupPath(receipt, running) : undefined;
  if (backup) plan = withBackup(plan, target, backup);
  if (changing && asks && !settings.dryRun) {
    session.note(`${describePlan(preview)}\n`);
    await session.confirm(backup ? 'Take a backup and go ahead?' : 'Go ahead?');
  }

  Object.assign(session.result, {
    changed: changing,
    backup,
    k3s: site && { from: running, to: settings.kubernetesVersion },
  });
  const isRerun = receipt.isUnfinished(UPGRADING);
  const { steps, failures } = await session.attempt(bundle.into(plan, site), { receipt, cluster });
  if (failures[0]) {
    if (steps.some(({ id, outcome }) => id === K3S_REPLACED && outcome === 'changed') && backup)
      session.warn(`To go back to k3s ${running}, run \`slipway restore ${backup}\`.`);
    throw failures[0].error;
  }
  if (settings.dryRun) return session.say(`\n${DRY_RUN_OVER}`);
  await receipt.finish(UPGRADING);
  if (nodeAlone) session.say(`\nThe node ${settings.nodeName} is Ready on k3s ${settings.kubernetesVersion}.`);
  else await summarize(session, target, prepared.summary);
  if (backup && isRerun)
    session.say(`\nThe state before this run is in ${backup}; the first try's backup is beside it.`);
  else if (backup) session.say(`\nThe state before the upgrade is in ${backup}.`);
  else if (!changing && !session.result.agentUnchecked) session.say('\nThere was nothing to upgrade.');
}

function requireInstalled(target: Target): void {
  const { local, previous } = target;
  if (local ? local.state !== 'absent' : previous.agentImage || previous.agent !== undefined) return;
  throw new SlipwayError(
    'nothing-to-upgrade',
    `Nothing is installed on ${local ? 'this host' : describeCluster(target)}.`,
    {
      fix: 'Run `slipway install`; or name the cluster with --context, or the namespace with --namespace.',
    },
  );
}

function refuseOtherVersion(target: Target): void {
  const { settings, previous, local } = target;
  const wanted = settings.kubernetesVersion;
  if (!settings.k3sOnly && (local ? wanted === (previous.kubernetesVersion ?? wanted) : !wanted)) return;
  throw usageError(
    'upgrade-not-k3s',
    `Slipway upgrades Kubernetes only on a k3s host, and this is ${describeCluster(target)}. Nothing was changed.`,
    local
      ? 'Run `slipway uninstall --keep-data --uninstall-cluster`, then install with that version: the data comes back.'
      : "Leave the version out, and upgrade Kubernetes with the cluster's own tools.",
  );
}

/** k3s alone: its configuration, and all that runs on it, stay as they are. */
async function prepareNode(session: Session, site: Site, role: Role): Promise<Prepared> {
  const subject = { ...site, type: 'k3s' as const, present: true, monitoring: false, role };
  const findings = (await checkHost(subject, session.signal)).findings.filter(({ id }) => id === 'cgroup.version');
  passChecks(session, { findings });
  return {
    plan: nodeSteps(site, { role }).filter(({ id }) => id === CLUSTER_STARTED),
    fixes: [],
    summary: async () => [],
  };
}

function withK3s(plan: Step[], site: Site, role: Role, running: string | undefined): Step[] {
  const waitsFor: Record<string, string> = { [CLUSTER_STARTED]: K3S_REPLACED, [CLUSTER_READY]: NODE_UPGRADED };
  return [
    ...replaceK3sSteps(site, running),
    ...plan
      .filter(({ id }) => id !== K3S_DOWNLOADED)
      .flatMap((step) => after([waitsFor[step.id] ?? []].flat(), [step])),
    upgradedStep(site, role),
  ];
}

function withBackup(plan: Step[], target: Target, path: string): Step[] {
  const { nodeName, nodeIp, podCidr, serviceCidr } = target.settings;
  const inForce = {
    ...target,
    settings: resolveSettings({}, { nodeName, nodeIp, podCidr, serviceCidr, ...target.previous }),
  };
  // A dry run calls every step planned that waits for a planned one.
  if (target.settings.dryRun) return [backupStep(inForce, path), ...plan];
  return [
    backupStep(inForce, path),
    ...plan.flatMap((step) => (step.id === K3S_FETCHED ? step : after([BACKED_UP], [step]))),
  ];
}
