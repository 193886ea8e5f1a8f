import type { AddonPlan } from '../addons/plan.ts';
import { recordedIdentity } from '../agent/identity.ts';
import { type OpenBundle, takeBundle } from '../bundle/take.ts';
import { closeRestore, findEntry } from '../distros/journal.ts';
import { expiryStep, renewalTimerStep } from '../distros/k3s/certificates/upkeep.ts';
import { apiStep, readyStep } from '../distros/readiness.ts';
import { addEntryStep } from '../distros/user-kubeconfig.ts';
import type { Caller } from '../engine/caller.ts';
import { withIntent } from '../engine/caller.ts';
import { background, certain, following, independent, type Plan, parallel, type Step } from '../engine/plan.ts';
import { installCommandStep } from '../host/own-command.ts';
import { missingVolumesStep, serverVolumes } from '../kept-data/missing.ts';
import { type HostAgentHandover, takeOverHostAgent } from '../target/host-agent.ts';
import { isAboutHostAgent } from '../target/known.ts';
import { chooseTarget } from '../target/open.ts';
import { describeCluster, needsStarting, type Target } from '../target/target.ts';
import { type Action, changing, type Report } from './action.ts';
import { isK3sServer, joinCommandReport } from './cluster-info.ts';
import { checkTarget, fitToHost, obtainToken, prepareInstall } from './install-checks.ts';
import { type Prefetch, prefetchSteps } from './install-prefetch.ts';
import { describeChanges, describeSettings, installReport } from './install-report.ts';
import {
  agentPlan,
  keptDataSteps,
  kubectlStep,
  rememberStep,
  requireKeptData,
  resumeStep,
  startFirst,
} from './install-steps.ts';
import { reviewReset, withResetAddons } from './reset-settings.ts';

/**
 * Creates or reuses a cluster and deploys the workloads. A rerun, a resumed run and a dry run all use the same plan.
 */
export async function run(started: Caller): Promise<Action | Report> {
  const given = withIntent(started, 'install');
  if (given.settings.nodeType === 'agent') return (await import('./join.ts')).joinWorker(given);
  // Apps are read first, because invalid input must stop the run before it becomes root.
  const { app, set, values } = given.settings;
  const apps = [...app, ...set, ...values][0] ? await (await import('./app.ts')).readApps(given) : undefined;
  const { caller: withBundle, bundle } = await takeBundle(given, { changes: true });
  if (!apps && !bundle && (await isAboutHostAgent(given))) return (await import('./host-agent.ts')).install(given);
  const { caller, hostAgent } = await takeOverHostAgent(withBundle);
  const { dryRun } = caller.settings;

  const install = async (found: Target): Promise<Action> => {
    const chosen = await fitToHost(caller, await withResetAddons(caller, found), bundle);
    const reset = reviewReset(caller, chosen);
    const isFirst = chosen.previous.agent === undefined;
    if (needsStarting(chosen) && !dryRun) {
      await requireKeptData(chosen, caller.warn);
      // A first install that was interrupted early has not stored a token in the cluster.
      const isOwnFirstTry = isFirst && chosen.cluster.capabilities.ours && chosen.receipt.state === 'read';
      if (isOwnFirstTry && !caller.prompts) await obtainToken(caller, chosen, async () => undefined);
      // Some settings are stored in the cluster. A plan that was built before they are read would overwrite them.
      const checks = await checkTarget(caller, chosen, chosen.settings.online);
      const start = {
        ...checks,
        consent: reset.consent ?? (isFirst ? {} : undefined),
        plan: clusterPlan(chosen, bundle),
      };
      return {
        ...startFirst(caller, chosen, install),
        ...start,
        overview: [describeChanges(chosen), reset.overview],
        onFailure: abandoning(chosen),
      };
    }

    const { target, checks, addons } = await prepareInstall(caller, chosen);
    const { settings, receipt } = target;
    const appChecks = await apps?.check(target, addons.names);
    // A first run that failed at the agent has not shown the join command yet.
    const showsJoin = isFirst || (settings.agent && settings.verify && !recordedIdentity(receipt));
    return {
      ...changing(target),
      findings: [...checks.findings, ...(appChecks?.findings ?? [])],
      fixes: checks.fixes,
      json: reset.json,
      overview: [
        (isFirst || dryRun) && describeSettings(target),
        describeChanges(target),
        reset.overview,
        ...(appChecks?.overview ?? []),
      ],
      consent: appChecks?.consent ?? reset.consent ?? (isFirst ? {} : undefined),
      plan: [
        clusterPlan(target, bundle, prefetchSteps(target, addons.names)),
        await workloadPlan(caller, target, { addons, bundle, hostAgent }),
      ],
      outline: appChecks?.outline,
      onFailure: abandoning(target),
      report: () => installReport(target, addons, caller.signal),
      next: async () => ({
        ...(showsJoin && !dryRun && isK3sServer(target) && (await joinCommandReport(caller, target, 'install'))),
        next: async (steps) => apps?.install(target, steps),
      }),
    };
  };
  return install(await chooseTarget(caller, { changes: !dryRun }));
}

/** If the cluster could not be created, it must be removed from the list of clusters on this host. */
function abandoning({ local, settings }: Target): Action['onFailure'] {
  return async (error) => {
    if (!settings.dryRun) await local?.distro.abandon?.(local.site, ['interrupted', 'timed-out'].includes(error.code));
    return error;
  };
}

/** If the API is reachable, a dry run can inspect each step independently, and so plans only what would change. */
const independentIf =
  (isLive: boolean) =>
  (plan: Plan): Plan =>
    isLive ? independent(plan) : plan;

/** The steps from the current state of this host to a reachable API. A remote cluster needs none of them. */
export function clusterPlan(target: Target, bundle?: OpenBundle, prefetch: Prefetch = {}): Plan {
  const { local, cluster } = target;
  if (!local) return [];
  const node = local.distro.create(local.site);
  const offline = bundle?.steps(local.site);
  const kept = keptDataSteps(target);
  // Only k3s is installed by a step of its own before it starts.
  const isNew = local.state === 'absent' && cluster.type !== 'k3s';
  const separately = independentIf(target.apiReachable);
  return [
    offline?.unpack,
    background(installCommandStep(local.site.facts.user)),
    kept.setAside,
    node.download,
    background(prefetch.charts),
    node.configure,
    parallel(separately(node.install), kept.putBack, offline?.images),
    background(separately(node.kubectl)),
    background(prefetch.images),
    following(node.configure),
    certain(isNew ? { ...node.start, title: `Create ${describeCluster(target)}` } : node.start),
    apiStep(local.site, cluster, local.distro.startWatch),
    separately(node.marks),
  ];
}

/** Completes a restore that was interrupted after all its data had been restored. */
function endRestoreSteps({ receipt, settings }: Target): Plan {
  if (findEntry(receipt, 'restore')?.stage !== 'placed') return [];
  const close: Step = {
    id: 'restore.close',
    title: 'Finish the interrupted restore',
    apply: () => closeRestore(receipt),
  };
  return [missingVolumesStep(serverVolumes(settings)), close];
}

interface Workloads {
  addons: AddonPlan;
  bundle?: OpenBundle;
  /** An agent on this host that the agent in the cluster replaces. */
  hostAgent?: HostAgentHandover;
  /** Restores data from a backup. It must finish before the workloads start. */
  restored?: Step;
}

/** The steps from a reachable API to a registered agent. */
export async function workloadPlan(caller: Caller, target: Target, workloads: Workloads): Promise<Plan> {
  const { local, cluster, settings, previous, apiReachable } = target;
  const { addons, bundle, hostAgent, restored } = workloads;
  const remember = rememberStep(target);
  const k3s = cluster.type === 'k3s' && local?.site;
  const { ours } = cluster.capabilities;
  const resume = await resumeStep(target);
  // The steps depend on each other if data is restored, which changes what the workloads find, or if auto-install
  // changes, because it removes k3s's bundled Traefik.
  const separately = independentIf(
    apiReachable && !resume && !restored && !local?.kept && settings.autoInstall === !!previous.autoInstall,
  );
  return [
    background(separately(local && addEntryStep(local.site, local.distro.kubeconfigPath(local.site.key)))),
    background([remember, kubectlStep(target)].map(separately)),
    background(separately(k3s && renewalTimerStep(k3s, 'server', ours))),
    separately(local && readyStep(local.site, cluster, local.distro.startWatch)),
    background(k3s && expiryStep(k3s, 'server', ours)),
    parallel(resume, keptDataSteps(target).reattach, restored, endRestoreSteps(target)),
    background(addons.plan.map(separately)),
    following(remember),
    // With auto-install on, the agent replaces any release that it does not find deployed.
    settings.autoInstall && following(addons.plan),
    hostAgent?.stop,
    separately(await agentPlan(caller, target, addons, hostAgent?.forget)),
    bundle?.verifyAgent(target),
  ];
}
