import { readAgent } from '../agent/live.ts';
import { alwaysPull, digestRunBy, pullOnNode } from '../agent/node-images.ts';
import { findAgentPod } from '../agent/registration.ts';
import { automaticBackupPath, backupStep, UPGRADING } from '../backup/before-upgrade.ts';
import { type OpenBundle, takeBundle } from '../bundle/take.ts';
import type { LocalCluster } from '../distros/distro.ts';
import { CLUSTER_STARTED } from '../distros/distro.ts';
import { closeEntry, writeEntry } from '../distros/journal.ts';
import { expiryStep, renewalTimerStep } from '../distros/k3s/certificates/upkeep.ts';
import { externalDatastore } from '../distros/k3s/external-datastore.ts';
import { ownNode, serverVersion } from '../distros/k3s/join/membership.ts';
import { nodeSteps } from '../distros/k3s/k3s.ts';
import { installedRole, type Role } from '../distros/k3s/layout.ts';
import { K3S_REPLACED, replaceK3sSteps, upgradedStep } from '../distros/k3s/upgrade.ts';
import { requireNextVersion, requireNoneLeftBehind, requireServerFirst } from '../distros/k3s/version-skew.ts';
import { DISTROS } from '../distros/list.ts';
import { apiStep } from '../distros/readiness.ts';
import { resolveK3sVersion } from '../download/k3s.ts';
import type { Caller } from '../engine/caller.ts';
import { withIntent } from '../engine/caller.ts';
import { SlipwayError, usageError, withEvidence } from '../engine/errors.ts';
import { background, certain, following, independent, type Plan, parallel, type Step } from '../engine/plan.ts';
import { wouldChange } from '../engine/runner.ts';
import { isLatest, withTag } from '../host/image-name.ts';
import { installCommandStep } from '../host/own-command.ts';
import { NODES } from '../kube/objects.ts';
import { checkHost } from '../preflight/host.ts';
import { withEffectiveSettings } from '../target/ineffective.ts';
import { isAboutHostAgent } from '../target/known.ts';
import { findTarget } from '../target/open.ts';
import {
  describeCluster,
  describeTarget,
  k3sSite,
  needsStarting,
  type Target,
  withSettings,
} from '../target/target.ts';
import { type Action, changing, mayFixHost, type Report } from './action.ts';
import { clusterPlan, workloadPlan } from './install.ts';
import { prepareInstall } from './install-checks.ts';
import { describeChanges, installReport } from './install-report.ts';
import { startFirst } from './install-steps.ts';

/** Takes a backup, then upgrades k3s, the add-ons and the agent to the versions in the settings. */
export async function run(given: Caller): Promise<Action | Report> {
  const { caller, bundle } = await takeBundle(withIntent(given, 'upgrade'), { changes: true });
  const { k3sOnly, agentVersion, dryRun } = caller.settings;
  if (!k3sOnly && !bundle && (await isAboutHostAgent(caller)))
    return (await import('./host-agent.ts')).install(caller, { version: agentVersion });
  const found = await findTarget(caller);
  requireUpgradable(found);

  const upgrade = async (started: Target): Promise<Action> => {
    const k3s = k3sSite(started) && (await resolveUpgrade(started, caller.signal));
    const versioned = withSettings(started, {
      ...(k3s && { kubernetesVersion: k3s.to }),
      ...(agentVersion && { agentImage: withTag(started.settings.agentImage, agentVersion) }),
    });
    if (k3s && (k3s.role === 'worker' || k3sOnly)) return upgradeNode(caller, versioned, k3s, bundle);

    const effective = await withEffectiveSettings(caller, versioned);
    const { target, checks, addons } = await prepareInstall(caller, (await bundle?.fit(effective)) ?? effective);
    const planFor = async (wanted: Target, backup?: Plan): Promise<Plan> => [
      upgradeClusterPlan(wanted, k3s, bundle, [backup, mayFixHost(caller) && checks.fixes]),
      await workloadPlan(caller, wanted, { addons, bundle }),
    ];
    const report = (): Promise<Report> => installReport(target, addons, caller.signal);
    const action = (wanted: Target): Promise<Action> =>
      withBackup(caller, wanted, k3s, (backup) => planFor(wanted, backup), report);
    const overview = [
      describeChanges({ ...target, previous: { ...target.previous, ...(k3s && { kubernetesVersion: k3s.from }) } }),
    ];

    const latest = await latestBuildCheck(target, caller.signal);
    if (!latest) return { ...(await action(target)), ...checks, overview };
    // A pod must run to detect a new `latest` image. That is already a change, so the user confirms the whole upgrade
    // first.
    return {
      ...upgrading(target, k3s),
      ...checks,
      overview,
      consent: { question: target.settings.backup ? 'Continue, with a backup before any change?' : undefined },
      plan: latest.step,
      outline: await planFor(target),
      async next() {
        const { moved, isUnchecked } = latest.found;
        const rest = await action(moved ? withSettings(target, { agentDigest: moved.digest }) : target);
        const json = { ...rest.json, agentUnchecked: isUnchecked };
        const ending = isUnchecked && !rest.consent ? report : rest.report;
        return { ...rest, json, report: ending, consent: undefined, overview: [moved?.description] };
      },
    };
  };
  return needsStarting(found) && !dryRun ? startFirst(caller, found, upgrade) : upgrade(found);
}

/**
 * The steps up to a reachable API. The download comes first, so that a version that does not exist changes nothing. The
 * backup is taken as late as possible.
 */
function upgradeClusterPlan(target: Target, k3s: K3sUpgrade | undefined, bundle?: OpenBundle, backup?: Plan): Plan {
  const site = k3sSite(target);
  if (!k3s || !site) return [backup, independent(clusterPlan(target))];
  const node = DISTROS.k3s.create(site);
  const binary = replaceK3sSteps(site, k3s.from);
  const offline = bundle?.steps(site);
  return [
    offline?.unpack,
    binary.fetch,
    backup,
    independent([
      background(installCommandStep(site.facts.user)),
      parallel(binary.replace, [node.configure, independent(parallel(node.install, offline?.images))]),
    ]),
    background(independent(node.kubectl)),
    following(node.configure),
    certain(node.start),
    parallel(apiStep(site, target.cluster, DISTROS.k3s.startWatch), upgradedStep(site, k3s.role)),
  ];
}

/** Upgrades only k3s. Its configuration and its workloads are not changed. */
async function upgradeNode(caller: Caller, target: Target, k3s: K3sUpgrade, bundle?: OpenBundle): Promise<Action> {
  const { role, from, to } = k3s;
  const site = k3sSite(target) as LocalCluster;
  const { ours } = target.cluster.capabilities;
  const binary = replaceK3sSteps(site, from);
  const offline = bundle?.steps(site);
  const planFor = async (backup?: Plan): Promise<Plan> => [
    offline?.unpack,
    binary.fetch,
    backup,
    independent(parallel(binary.replace, offline?.images)),
    certain(nodeSteps(site, { role }).start),
    background(independent(renewalTimerStep(site, role, ours))),
    upgradedStep(site, role),
    expiryStep(site, role, ours),
  ];
  const report = async (): Promise<Report> => ({
    text: [`\nThe node ${site.settings.nodeName} is Ready on k3s ${to}.`],
  });
  const { findings } = await checkHost({ ...site, type: 'k3s', present: true, monitoring: false, role }, caller.signal);
  return {
    ...(await withBackup(caller, target, k3s, planFor, report)),
    findings: findings.filter(({ id }) => id === 'cgroup.version'),
    overview: [describeChanges({ settings: site.settings, previous: { kubernetesVersion: from } })],
  };
}

/** The heading names the version that is running now. */
function upgrading(target: Target, k3s: K3sUpgrade | undefined): ReturnType<typeof changing> {
  const running = k3s ? withSettings(target, { kubernetesVersion: k3s.from }) : target;
  return { ...changing(target), target: describeTarget(running) };
}

/** An upgrade asks for confirmation and takes a backup only if it would change something. */
async function withBackup(
  caller: Caller,
  target: Target,
  k3s: K3sUpgrade | undefined,
  planFor: (backup?: Plan) => Promise<Plan>,
  report: () => Promise<Report>,
): Promise<Action> {
  const { settings, receipt } = target;
  const plan = await planFor();
  const changed = await wouldChange(plan, receipt, caller.signal);
  const path =
    changed && settings.backup && k3s?.role !== 'worker' ? automaticBackupPath(receipt, k3s?.from) : undefined;
  const backup = !!path && backupStep(target, path);
  const kubernetesVersion = k3s?.to === k3s?.from ? undefined : k3s?.to;
  const note: Step = {
    id: 'upgrade.note',
    kind: 'record',
    bookkeeping: true,
    title: 'Record that an upgrade has started',
    apply: () => writeEntry(receipt, 'upgrade', { kubernetesVersion }),
  };
  const outcome = receipt.isUnfinished(UPGRADING)
    ? `\nThe backup from before this run is below. The backup from the first attempt is in the same directory.\n${path}`
    : `\nThe backup from before the upgrade is:\n${path}`;
  return {
    ...upgrading(target, k3s),
    json: { backup: path, k3s: k3s && { from: k3s.from, to: k3s.to } },
    consent: changed ? { question: path && 'Take a backup and continue?' } : undefined,
    plan: changed ? await planFor([backup, note]) : plan,
    async onFailure(error, { steps }) {
      // After a reported failure the cluster is consistent, unless k3s has not yet started with its new binary.
      if (!caller.signal.aborted && !receipt.isUnfinished(CLUSTER_STARTED)) await closeEntry(receipt, 'upgrade');
      const isReplaced = steps.some(({ id, outcome }) => id === K3S_REPLACED && outcome === 'changed');
      if (path && isReplaced && !externalDatastore(settings.dataDir))
        caller.warn('upgrade.rollback', `To roll back to k3s ${k3s?.from}, run \`slipway restore ${path}\`.`);
      return error;
    },
    async report() {
      await closeEntry(receipt, 'upgrade');
      await receipt.finish(UPGRADING);
      const { text = [], ...rest } = await report();
      return { ...rest, text: [...text, path ? outcome : !changed && '\nThere was nothing to upgrade.'] };
    },
  };
}

function requireUpgradable(target: Target): void {
  const { settings, previous, local } = target;
  if (local ? local.state === 'absent' : !previous.agentImage && previous.agent === undefined) {
    const message = `Nothing is installed on ${local ? 'this host' : describeCluster(target)}.`;
    throw new SlipwayError('nothing-to-upgrade', message, {
      fix: 'Run `slipway install`. Or select the cluster with --context, or the namespace with --namespace.',
    });
  }
  const wanted = settings.kubernetesVersion;
  const keepsVersion = local ? wanted === (previous.kubernetesVersion ?? wanted) : !wanted;
  if (k3sSite(target) || (keepsVersion && !settings.k3sOnly)) return;
  throw usageError(
    'upgrade-not-k3s',
    `Slipway upgrades Kubernetes only on a k3s host, and this is ${describeCluster(target)}. Nothing was changed.`,
    local
      ? 'Run `slipway uninstall --keep-data --uninstall-cluster`, then install with that version. The install reattaches the data.'
      : "Omit the version, and upgrade Kubernetes with the cluster's own tools.",
  );
}

// The rest of this file chooses the k3s version and the agent image to upgrade to.

interface K3sUpgrade {
  role: Role;
  /** The version that is running. */
  from: string;
  to: string;
}

/** Resolves the full version to upgrade to, and fails if Kubernetes' version skew policy forbids it. */
async function resolveUpgrade(target: Target, signal: AbortSignal): Promise<K3sUpgrade> {
  const { settings, previous, cluster, apiReachable } = target;
  const role = installedRole() ?? 'server';
  const installed = previous.kubernetesVersion;
  if (!installed) {
    throw new SlipwayError('nothing-to-upgrade', 'The k3s service is installed, but the k3s binary is missing.', {
      fix: 'Run `slipway restore` with a backup. It installs the k3s version that the backup records.',
    });
  }
  const requested = settings.kubernetesVersion ?? installed;
  const to = await resolveK3sVersion(requested, settings, signal, installed);
  const [server, node] = await Promise.all([serverVersion(role, settings, signal), ownNode(role, settings, signal)]);
  const kubelet = typeof node === 'object' ? node.status?.nodeInfo?.kubeletVersion : undefined;
  const from = (role === 'server' ? server : kubelet) ?? installed;
  for (const present of [installed, from]) requireNextVersion(present, to);
  if (to === from) return { role, from, to };

  if (role === 'worker' && server) requireServerFirst(server, to);
  if (role === 'worker' && !server && to !== installed) {
    throw new SlipwayError('cluster-unreachable', 'The server is unreachable, so its version cannot be checked.', {
      fix: 'Start the server and k3s on this worker, then run the same command.',
    });
  }
  const nodes = apiReachable ? await (await cluster.kube(signal)).list(NODES) : [];
  const others = nodes.filter(({ metadata }) => metadata.name !== settings.nodeName);
  requireNoneLeftBehind(others, to);
  return { role, from, to };
}

interface LatestBuildCheck {
  step: Step;
  /** What the step found, once it has run. */
  found: { moved?: { digest: string; description: string }; isUnchecked?: true };
}

const shortened = (digest: string | undefined): string => digest?.slice(0, 'sha256:'.length + 12) ?? 'unknown';

/**
 * If the agent uses the `latest` tag, pulls the tag on the agent's node to detect whether it points to a newer image.
 */
async function latestBuildCheck(
  { cluster, settings, apiReachable }: Target,
  signal: AbortSignal,
): Promise<LatestBuildCheck | undefined> {
  const image = settings.agentImage;
  if (!settings.agent || settings.offline || !apiReachable || !isLatest(image)) return undefined;
  const kube = await cluster.kube(signal);
  const { deployment } = await readAgent(kube, settings.namespace);
  const pod = deployment && (await findAgentPod(kube, deployment));
  if (!deployment || !pod) return undefined;

  const running = digestRunBy(pod);
  const found: LatestBuildCheck['found'] = {};
  const step: Step = {
    id: 'agent.image',
    bookkeeping: true,
    title: `Check for a new build of ${image}`,
    // The next stage deploys the build that this step finds.
    restarts: 'pods',
    async apply(context) {
      const pulled = await pullOnNode(kube.until(context.signal), deployment, alwaysPull(image), context);
      if (pulled instanceof SlipwayError) {
        // The other upgrades can continue without the registry. Restarting the agent now would leave it without an
        // image.
        found.isUnchecked = true;
        return context.warn('upgrade.agent-image', `The agent keeps its current build. ${withEvidence(pulled)}`);
      }
      const digest = digestRunBy(pulled);
      if (digest && digest !== running)
        found.moved = {
          digest,
          description: `${image} has a new build: ${shortened(running)} -> ${shortened(digest)}`,
        };
    },
  };
  return { step, found };
}
