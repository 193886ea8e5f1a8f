import { type Addon, whyStillNeeded } from '../addons/addon.ts';
import { issuerRemoval } from '../addons/issuer.ts';
import { ADDONS, listAddonReleases, removeAddonStep } from '../addons/plan.ts';
import { ADOPTED, type AgentParts, findAgentParts } from '../agent/handover.ts';
import { recordIdentity } from '../agent/identity.ts';
import { hasInternalNames, removeInternalNames } from '../agent/internal-names.ts';
import { isForeign } from '../agent/manifests.ts';
import { MADE_CLUSTER } from '../distros/distro.ts';
import { combine, doneIf, independent, type Plan, parallel, type Removal, type Step } from '../engine/plan.ts';
import { exists, namesIn, removeIfEmpty } from '../host/files.ts';
import { METRICS_DIRECTORY } from '../host/metrics.ts';
import { KEPT_IN_CLUSTER } from '../kept-data/in-cluster.ts';
import { removeAll } from '../kube/apply.ts';
import { removeReleaseStep } from '../kube/helm/remove.ts';
import { PODS } from '../kube/objects.ts';
import { podSelection } from '../kube/rollout.ts';
import { waitFor } from '../kube/watch.ts';
import { AGENT_SETTINGS } from '../settings/table/agent.ts';
import type { Target } from '../target/target.ts';
import { leftoverRemoval } from './cleanup.ts';

const INTERNAL_NAMES = "CoreDNS's rules for *.pipeops.internal";

/** Removes the agent and monitoring from a cluster that is kept. Scope `cluster` also removes the essential add-ons. */
export async function workloadRemoval(target: Target, scope: 'app' | 'cluster', signal: AbortSignal): Promise<Removal> {
  const { cluster, settings } = target;
  const kube = await cluster.kube(signal);
  const [agent, record, hasNames] = await Promise.all([
    findAgentParts(kube, settings),
    cluster.receipt(),
    hasInternalNames(kube),
  ]);
  const adopted = agent.deployments.some(isForeign) || !!record.find(ADOPTED.kind, ADOPTED.id);
  const addons = await findAddons(target, scope, adopted, signal);
  const going = addons.filter(({ neededBecause }) => !neededBecause);
  const addonSteps = going.map(({ addon, namespace, id }) => ({
    id,
    title: `Remove ${addon.title}`,
    ...removeAddonStep(addon, namespace, cluster, settings, adopted),
  }));
  const hasAgent = agent.deployments.length + agent.others.length > 0;
  const workloads = {
    removes: [
      ...(hasAgent ? [`the PipeOps agent in ${settings.namespace}, with its token`] : []),
      ...going.map(({ addon }) => addon.title),
      ...(hasNames ? [INTERNAL_NAMES] : []),
    ],
    keeps: addons.flatMap(({ addon, neededBecause }) =>
      neededBecause ? `${addon.title}, since ${neededBecause}` : [],
    ),
    plan: parallel(agentSteps(target, agent, adopted), ...addonSteps, hasNames && namesStep(target)),
  };
  const releases = going.map(({ addon, namespace }) => ({ name: addon.name, namespace }));
  const [issuer, leftovers] = await Promise.all([
    issuerRemoval(cluster, kube),
    leftoverRemoval(target, kube, { agent, adopted, releases }),
  ]);
  return combine(issuer, workloads, leftovers, { plan: await metricsDirectoryStep(target) });
}

/**
 * The kubelet created this directory for node-exporter. On a k3s that Slipway installed, it is removed with the
 * cluster.
 */
async function metricsDirectoryStep({ cluster }: Target): Promise<Step | undefined> {
  if (cluster.type !== 'k3s' || cluster.capabilities.ours || !(await exists(METRICS_DIRECTORY))) return undefined;
  return {
    id: 'remove.metrics-directory',
    title: `Remove ${METRICS_DIRECTORY}, if it is empty`,
    inspect: async () => doneIf((await namesIn(METRICS_DIRECTORY)).length > 0),
    apply: () => removeIfEmpty(METRICS_DIRECTORY),
  };
}

/** Finds Slipway's releases. With `adopted`, also finds the releases that the agent's auto-install created. */
async function findAddons(
  { cluster }: Target,
  scope: 'app' | 'cluster',
  adopted: boolean,
  signal: AbortSignal,
): Promise<{ addon: Addon; namespace: string; id: string; neededBecause?: string }[]> {
  const installed = await listAddonReleases(await cluster.kube(signal));
  const found = ADDONS.filter((addon) => scope === 'cluster' || addon.scope === 'app').flatMap((addon) =>
    installed
      .filter(({ name }) => name === addon.name)
      .filter((release) => release.scope || (adopted && release.namespace === addon.agentNamespace))
      .map(async ({ namespace }, index) => ({
        addon,
        namespace,
        id: `remove.component.${addon.name}${index > 0 ? `.${namespace}` : ''}`,
        neededBecause: addon.usedBy && (await whyStillNeeded(addon, cluster, signal)),
      })),
  );
  return Promise.all(found);
}

function agentSteps({ cluster, settings }: Target, agent: AgentParts, adopted: boolean): Plan {
  const note: Step = {
    id: 'remove.note',
    kind: 'record',
    title: 'Record that the PipeOps installer set up this agent',
    apply: async () => (await cluster.receipt()).record(ADOPTED),
  };
  const release = !!agent.release && {
    id: 'remove.agent-release',
    title: `Remove the Helm release ${agent.release}`,
    ...removeReleaseStep({ name: agent.release, namespace: settings.namespace }, cluster, settings, adopted),
  };
  const objects: Step = {
    id: 'remove.agent',
    title: 'Remove the PipeOps agent',
    inspect: async () => doneIf(agent.deployments.length + agent.others.length === 0),
    async apply({ signal, progress }) {
      const kube = await cluster.kube(signal);
      await removeAll(kube, [...agent.deployments, ...agent.others]);
      progress("Waiting for the agent's pod to stop");
      for (const deployment of agent.deployments)
        await waitFor(kube, PODS, podSelection(deployment), (pods) => pods.length === 0);
    },
  };
  return [adopted && note, release, independent(objects)];
}

function namesStep({ cluster }: Target): Step {
  return {
    id: 'remove.agent-names',
    title: `Remove ${INTERNAL_NAMES}`,
    apply: async ({ signal }) => removeInternalNames(await cluster.kube(signal)),
  };
}

/** Runs last, so that an interrupted run leaves the records that the next run needs to continue. */
export function updateRecordsStep({ cluster, receipt, settings, local }: Target): Step {
  const withoutAgent = (remembered: typeof receipt.settings): typeof receipt.settings =>
    Object.fromEntries(Object.entries(remembered).filter(([key]) => !(key in AGENT_SETTINGS) && key !== 'monitoring'));
  return {
    id: 'records.update',
    kind: 'record',
    title: "Update Slipway's records",
    bookkeeping: true,
    async inspect() {
      const record = await cluster.receipt();
      // An earlier step of this run may have created either record.
      const hasRecord = record.state !== 'new' || record.made().length > 0 || (await exists(receipt.where));
      return doneIf(!hasRecord && !settings.keepData && !local);
    },
    async apply() {
      const record = await cluster.receipt();
      if (settings.keepData) return record.record(KEPT_IN_CLUSTER);
      const others = record.made().filter(({ kind }) => !['agent', ADOPTED.kind, KEPT_IN_CLUSTER.kind].includes(kind));
      if (others.length === 0) await record.discard();
      for (const { kind, id } of record.made())
        if (!others.some((other) => other.kind === kind)) await record.forget(kind, id);
      await record.remember(withoutAgent(record.settings));
      await recordIdentity(receipt, undefined);
      await (receipt.made().length > 0 || record.made(MADE_CLUSTER).length > 0
        ? receipt.remember(withoutAgent(receipt.settings))
        : receipt.discard());
    },
  };
}
