import { whyStillNeeded } from '../addons/addon.ts';
import { ADDONS, listAddonReleases } from '../addons/plan.ts';
import { removeAddonStep } from '../addons/steps.ts';
import { ADOPTED } from '../agent/adoption.ts';
import { noteIdentity } from '../agent/identity.ts';
import { hasInternalNames, removeInternalNames } from '../agent/internal-names.ts';
import { isForeign } from '../agent/manifests.ts';
import { podSelection } from '../agent/registration.ts';
import { type AgentParts, findAgentParts } from '../agent/remove-agent.ts';
import { MADE_CLUSTER } from '../distros/distro.ts';
import { type Plan, parallel } from '../engine/plan.ts';
import { combine, type Removal } from '../engine/removal.ts';
import { doneIf, type Step } from '../engine/step.ts';
import { KEPT_IN_CLUSTER } from '../kept-data/in-cluster.ts';
import { removeAll } from '../kube/apply.ts';
import type { Release, ReleaseName } from '../kube/helm/release.ts';
import { removeReleaseStep } from '../kube/helm/remove.ts';
import { PODS } from '../kube/resources.ts';
import { waitFor } from '../kube/watch.ts';
import { AGENT_SETTINGS } from '../settings/table/agent.ts';
import type { Target } from '../target/target.ts';
import { leftoverRemoval } from './cleanup.ts';

const INTERNAL_NAMES = "CoreDNS's rules for *.pipeops.internal";

/** Takes the agent and monitoring off a cluster that stays. With scope `cluster`, the essentials go too. */
export async function workloadRemoval(target: Target, scope: 'app' | 'cluster', signal: AbortSignal): Promise<Removal> {
  const { cluster, settings } = target;
  const kube = await cluster.kube(signal);
  const [agent, record, hasNames] = await Promise.all([
    findAgentParts(kube, settings),
    cluster.receipt(),
    hasInternalNames(kube),
  ]);
  const adopted = agent.deployments.some(isForeign) || !!record.find(ADOPTED.kind, ADOPTED.id);
  const { releases, ...addons } = await addonRemoval(target, scope, adopted, signal);
  const hasAgent = agent.deployments.length + agent.others.length > 0;
  const workloads = {
    removes: [
      ...(hasAgent ? [`the PipeOps agent in ${settings.namespace}, with its token`] : []),
      ...addons.removes,
      ...(hasNames ? [INTERNAL_NAMES] : []),
    ],
    keeps: addons.keeps,
    plan: parallel(agentSteps(target, agent, adopted), addons.plan, hasNames && namesStep(target)),
  };
  return combine(workloads, await leftoverRemoval(target, kube, { agent, adopted, releases }));
}

/** Slipway's releases, and with `adopted` those that the agent's auto-install made. */
async function addonRemoval(
  { cluster, settings }: Target,
  scope: Release['scope'],
  adopted: boolean,
  signal: AbortSignal,
): Promise<Removal & { releases: ReleaseName[] }> {
  const installed = await listAddonReleases(await cluster.kube(signal));
  const [removes, keeps, steps, releases]: [string[], string[], Step[], ReleaseName[]] = [[], [], [], []];
  for (const addon of ADDONS.filter((each) => scope === 'cluster' || each.scope === 'app')) {
    const ours = installed.filter(
      (release) =>
        release.name === addon.name && (release.scope || (adopted && release.namespace === addon.agentNamespace)),
    );
    const reason = ours.length > 0 && addon.usedBy && (await whyStillNeeded(addon, cluster, signal));
    if (reason) keeps.push(`${addon.title}, since ${reason}`);
    for (const [index, { name, namespace }] of reason ? [] : ours.entries()) {
      const id = `remove.component.${name}${index > 0 ? `.${namespace}` : ''}`;
      steps.push(removeAddonStep(addon, namespace, { id, title: `Remove ${addon.title}` }, cluster, settings, adopted));
      removes.push(addon.title);
      releases.push({ name, namespace });
    }
  }
  return { removes, keeps, plan: parallel(...steps), releases };
}

function agentSteps({ cluster, settings }: Target, agent: AgentParts, adopted: boolean): Plan {
  const note: Step = {
    id: 'remove.note',
    title: "Note that the vendor's installer set this up",
    inspect: async () => 'needed',
    apply: async () => (await cluster.receipt()).record(ADOPTED),
  };
  const release = agent.release && { name: agent.release, namespace: settings.namespace };
  const releaseName = {
    id: 'remove.agent-release',
    title: `Remove the Helm release ${agent.release}`,
  };
  const objects: Step = {
    id: 'remove.agent',
    title: 'Remove the PipeOps agent',
    inspect: async () => doneIf(agent.deployments.length + agent.others.length === 0),
    async apply({ signal, progress }) {
      const kube = await cluster.kube(signal);
      await removeAll(kube, [...agent.deployments, ...agent.others]);
      progress('Waiting for its pod to stop');
      for (const deployment of agent.deployments)
        await waitFor(kube, PODS, podSelection(deployment), (pods) => pods.length === 0);
    },
  };
  return [
    adopted && note,
    !!release && removeReleaseStep(release, releaseName, cluster, settings, { adopted }),
    objects,
  ];
}

function namesStep({ cluster }: Target): Step {
  return {
    id: 'remove.agent-names',
    title: `Remove ${INTERNAL_NAMES}`,
    inspect: async () => 'needed',
    apply: async ({ signal }) => removeInternalNames(await cluster.kube(signal)),
  };
}

/** Last, so that a run which is cut short leaves the records from which the next one continues. */
export function updateRecordsStep({ cluster, receipt, settings, local }: Target): Step {
  const withoutAgent = (remembered: typeof receipt.settings): typeof receipt.settings =>
    Object.fromEntries(Object.entries(remembered).filter(([key]) => !(key in AGENT_SETTINGS) && key !== 'monitoring'));
  return {
    id: 'records.update',
    title: "Update Slipway's records",
    async inspect() {
      const record = await cluster.receipt();
      // An earlier step of this run may have made the record.
      const hasRecord = record.state !== 'new' || record.made().length > 0;
      return doneIf(!hasRecord && receipt.state === 'new' && !settings.keepData && !local);
    },
    async apply() {
      const record = await cluster.receipt();
      if (settings.keepData) return record.record(KEPT_IN_CLUSTER);
      const others = record.made().filter(({ kind }) => !['agent', ADOPTED.kind, KEPT_IN_CLUSTER.kind].includes(kind));
      if (others.length === 0) await record.discard();
      for (const { kind, id } of record.made())
        if (!others.some((other) => other.kind === kind)) await record.forget(kind, id);
      await record.remember(withoutAgent(record.settings));
      await noteIdentity(receipt, undefined);
      await (receipt.made().length > 0 || record.made(MADE_CLUSTER).length > 0
        ? receipt.remember(withoutAgent(receipt.settings))
        : receipt.discard());
    },
  };
}
