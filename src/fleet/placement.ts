// Checks whether the workloads can still be scheduled after the fleet file's taints are applied.

import type { V1Taint, V1Toleration } from '@kubernetes/client-node';
import { isAskedFor } from '../addons/addon.ts';
import { ADDONS } from '../addons/plan.ts';
import { DISTROS } from '../distros/list.ts';
import { type Finding, fail, warn } from '../engine/findings.ts';
import { HOSTNAME, nodeOf } from '../kept-data/volumes.ts';
import type { Node, Pod, Volume } from '../kube/objects.ts';
import { tolerates } from '../kube/pod-trouble.ts';
import { listed } from '../preflight/check.ts';
import type { Settings } from '../settings/table.ts';
import type { Control, FleetRecord } from './control.ts';
import type { FleetPlan, PlannedHost } from './plan.ts';

export const VOLUMES_CHECK = 'fleet.tainted-volumes';
const TAINTS_CHECK = 'fleet.taints';
/** Kubernetes, a cloud controller or a driver sets these taints temporarily. */
const PASSING = /^node\.(cloudprovider\.)?kubernetes\.io\/|\/agent-not-ready$/;
const ON_SERVERS: V1Toleration[] = ['control-plane', 'master'].map((role) => ({
  key: `node-role.kubernetes.io/${role}`,
  operator: 'Exists',
  effect: 'NoSchedule',
}));

/** The current state of the cluster. Both fields are empty if the cluster is not running. */
export interface LiveCluster {
  nodes: Map<string, Node>;
  record: FleetRecord;
}

/** A taint is identified by its key and its effect. */
export const taintId = (taint: string): string => taint.replace(/=[^:]*:/, ':');

export const taintsOn = (node: Node): string[] =>
  (node.spec?.taints ?? []).map(({ key, value, effect }) => `${key}${value ? `=${value}` : ''}:${effect}`);

function blocksPods(text: string, tolerations: V1Toleration[] = []): boolean {
  const [, key = '', value, effect = ''] = /^([^=:]+)(?:=([^:]*))?:(.*)$/.exec(text) ?? [];
  const taint: V1Taint = { key, value, effect };
  return /^No/.test(effect) && !PASSING.test(key) && !tolerations.some((each) => tolerates(each, taint));
}

/** Returns the taints in the fleet file that block pods and that the node does not have yet. */
export function newTaints({ host }: PlannedHost, node: Node | undefined): string[] {
  const there = node ? taintsOn(node) : [];
  return host.taints.filter((taint) => blocksPods(taint) && !there.includes(taint.replace('=:', ':')));
}

/**
 * Returns the fleet file's taints and those from other sources. A new node gets the others from its own k3s
 * configuration.
 */
function taintsAfterRun({ host, name, report }: PlannedHost, { nodes, record }: LiveCluster): string[] {
  const node = nodes.get(name);
  const ours = [...host.taints.map(taintId), ...(record.get(name)?.taints ?? [])];
  const others = node ? taintsOn(node) : (report.taints ?? []);
  return [...host.taints, ...others.filter((taint) => !ours.includes(taintId(taint)))];
}

interface PlacedWorkload {
  title: string;
  tolerations?: V1Toleration[];
  /** The user's values may give it tolerations. */
  takesValues?: boolean;
}

function workloadsOf(settings: Settings): PlacedWorkload[] {
  const capabilities = { ...DISTROS.k3s.capabilities, ours: true };
  const addons = ADDONS.filter(
    (addon) => isAskedFor(addon, settings, capabilities) && !addon.providedBy?.(settings, capabilities),
  );
  const titles = new Set(addons.map(({ setting, title }) => (setting === 'monitoring' ? setting : title)));
  return [
    { title: 'cluster DNS', tolerations: [...ON_SERVERS, { key: 'CriticalAddonsOnly', operator: 'Exists' }] },
    ...(settings.agent ? [{ title: 'the agent', tolerations: ON_SERVERS }] : []),
    ...[...titles].map((title) => ({ title, takesValues: true })),
  ];
}

/** Returns the workloads that can run neither on `hosts` nor on any node outside the plan. */
export function withoutNode(plan: FleetPlan, hosts: PlannedHost[], live: LiveCluster): PlacedWorkload[] {
  const planned = new Set(plan.hosts.map(({ name }) => name));
  const others = [...live.nodes].flatMap(([name, node]) => (planned.has(name) ? [] : [taintsOn(node)]));
  const all = [...hosts.map((each) => taintsAfterRun(each, live)), ...others];
  return workloadsOf(plan.primary.settings).filter(({ tolerations }) =>
    all.every((taints) => taints.some((taint) => blocksPods(taint, tolerations))),
  );
}

/** This function is pure. Existing taints cause only a warning, because they are no reason to block other changes. */
export function checkTaints(plan: FleetPlan, live: LiveCluster): Finding[] {
  const { hosts, primary } = plan;
  const findings: Finding[] = [];
  if (primary.report.hasKept && !primary.settings.fresh && newTaints(primary, live.nodes.get(primary.name))[0]) {
    const message = `The volumes kept on ${primary.host.id} stay bound to that node, so only pods that tolerate its taints can use them.`;
    findings.push(
      warn(
        VOLUMES_CHECK,
        message,
        'Remove its taints from the fleet file, or pass --fresh to start without that data.',
      ),
    );
  }
  const left = withoutNode(plan, hosts, live);
  if (left.length === 0) return findings;
  const isCausedByThisRun =
    !primary.isMember ||
    hosts.some((each) => live.nodes.has(each.name) && newTaints(each, live.nodes.get(each.name))[0]);
  const mayTolerate = primary.settings.componentValues.length > 0 && left.every(({ takesValues }) => takesValues);
  const taints = new Set(hosts.flatMap((each) => taintsAfterRun(each, live)).filter((taint) => blocksPods(taint)));
  const message = `No node can run ${listed(left.map(({ title }) => title))}: every reachable host has a taint that prevents it (${[...taints].join(', ')}).`;
  const fix = 'Add a worker without such a taint, remove a taint, or disable the components that cannot be scheduled.';
  return [...findings, (isCausedByThisRun && !mayTolerate ? fail : warn)(TAINTS_CHECK, message, fix)];
}

/** Checks a taint that is new on a running node. A pod with a local volume cannot move to another node. */
export async function checkVolumes(
  control: Control,
  planned: PlannedHost,
  node: Node | undefined,
  signal: AbortSignal,
): Promise<Finding[]> {
  const taints = newTaints(planned, node);
  if (!node || taints.length === 0) return [];
  const [volumes, pods] = await Promise.all([
    control.list<Volume>('persistentvolumes', [], signal),
    control.list<Pod>('pods', ['--all-namespaces', `--field-selector=spec.nodeName=${planned.name}`], signal),
  ]);
  const stranded = strandedClaims(node, taints, volumes, pods);
  if (stranded.length === 0) return [];
  const message = `${planned.host.id} has the volumes of ${listed(stranded)}. With the taint ${listed(taints)}, their pods could run neither there nor on another node.`;
  const fix = `Remove the taint from the fleet file, or first give those pods a toleration or move their data. For monitoring, apply with --no-monitoring and delete its PVCs, which deletes its history.`;
  return [fail(VOLUMES_CHECK, message, fix)];
}

export function strandedClaims({ metadata }: Node, taints: string[], volumes: Volume[], pods: Pod[]): string[] {
  const tied = volumes
    .filter((volume) => nodeOf(volume) === (metadata.labels?.[HOSTNAME] ?? metadata.name))
    .map(({ spec }) => `${spec?.claimRef?.namespace}/${spec?.claimRef?.name}`);
  const barred = pods
    .filter(({ status }) => status?.phase !== 'Succeeded' && status?.phase !== 'Failed')
    .filter(({ spec }) => taints.some((taint) => blocksPods(taint, spec?.tolerations)))
    .flatMap(({ metadata: { namespace }, spec }) =>
      (spec?.volumes ?? []).map(({ persistentVolumeClaim }) => `${namespace}/${persistentVolumeClaim?.claimName}`),
    );
  return tied.filter((claim) => barred.includes(claim));
}
