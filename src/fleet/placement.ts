// Whether the workloads will have a node once the file's taints are set.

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
/** Kubernetes, a cloud controller or a driver sets these, and lifts them again. */
const PASSING = /^node\.(cloudprovider\.)?kubernetes\.io\/|\/agent-not-ready$/;
const ON_SERVERS: V1Toleration[] = ['control-plane', 'master'].map((role) => ({
  key: `node-role.kubernetes.io/${role}`,
  operator: 'Exists',
  effect: 'NoSchedule',
}));

/** The cluster as it is. Both are empty for one that is not running. */
export interface LiveCluster {
  nodes: Map<string, Node>;
  record: FleetRecord;
}

/** What tells one taint from another: its key and its effect. */
export const taintId = (taint: string): string => taint.replace(/=[^:]*:/, ':');

export const taintsOn = (node: Node): string[] =>
  (node.spec?.taints ?? []).map(({ key, value, effect }) => `${key}${value ? `=${value}` : ''}:${effect}`);

function keepsOff(text: string, tolerations: V1Toleration[] = []): boolean {
  const [, key = '', value, effect = ''] = /^([^=:]+)(?:=([^:]*))?:(.*)$/.exec(text) ?? [];
  const taint: V1Taint = { key, value, effect };
  return /^No/.test(effect) && !PASSING.test(key) && !tolerations.some((each) => tolerates(each, taint));
}

/** The file's taints that keep pods off, and that the node lacks. */
export function newTaints({ host }: PlannedHost, node: Node | undefined): string[] {
  const there = node ? taintsOn(node) : [];
  return host.taints.filter((taint) => keepsOff(taint) && !there.includes(taint.replace('=:', ':')));
}

/** The file's, and those that come from elsewhere: a new node takes them from its own k3s configuration. */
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

/** The workloads that no node will take, of `hosts` and of the nodes that are no host of the plan. */
export function withoutNode(plan: FleetPlan, hosts: PlannedHost[], live: LiveCluster): PlacedWorkload[] {
  const planned = new Set(plan.hosts.map(({ name }) => name));
  const others = [...live.nodes].flatMap(([name, node]) => (planned.has(name) ? [] : [taintsOn(node)]));
  const all = [...hosts.map((each) => taintsAfterRun(each, live)), ...others];
  return workloadsOf(plan.primary.settings).filter(({ tolerations }) =>
    all.every((taints) => taints.some((taint) => keepsOff(taint, tolerations))),
  );
}

/** Pure. Taints that are there already are only warned of, since they are no reason to keep other changes out. */
export function checkTaints(plan: FleetPlan, live: LiveCluster): Finding[] {
  const { hosts, primary } = plan;
  const findings: Finding[] = [];
  if (primary.report.hasKept && !primary.settings.fresh && newTaints(primary, live.nodes.get(primary.name))[0]) {
    const message = `The volumes kept on ${primary.host.id} stay tied to it, so only pods that tolerate its taints can use them.`;
    findings.push(warn(VOLUMES_CHECK, message, 'Leave its taints out, or give --fresh to start without that data.'));
  }
  const left = withoutNode(plan, hosts, live);
  if (left.length === 0) return findings;
  const isOurDoing =
    !primary.isMember ||
    hosts.some((each) => live.nodes.has(each.name) && newTaints(each, live.nodes.get(each.name))[0]);
  const mayTolerate = primary.settings.componentValues.length > 0 && left.every(({ takesValues }) => takesValues);
  const taints = new Set(hosts.flatMap((each) => taintsAfterRun(each, live)).filter((taint) => keepsOff(taint)));
  const message = `No node can take ${listed(left.map(({ title }) => title))}: every host that answers has a taint that keeps it off (${[...taints].join(', ')}).`;
  const fix = 'List a worker without such a taint, take a taint out, or turn off what has no node.';
  return [...findings, (isOurDoing && !mayTolerate ? fail : warn)(TAINTS_CHECK, message, fix)];
}

/** For a taint that is new to a running node. A pod can follow its volume to no other. */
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
  const message = `${planned.host.id} holds the volumes of ${listed(stranded)}. Under the taint ${listed(taints)}, their pods could run neither there nor on another node.`;
  const fix = `Leave the taint out, or first give those pods a toleration or move their data. For monitoring, apply with --no-monitoring and delete its claims, which erases its history.`;
  return [fail(VOLUMES_CHECK, message, fix)];
}

export function strandedClaims({ metadata }: Node, taints: string[], volumes: Volume[], pods: Pod[]): string[] {
  const tied = volumes
    .filter((volume) => nodeOf(volume) === (metadata.labels?.[HOSTNAME] ?? metadata.name))
    .map(({ spec }) => `${spec?.claimRef?.namespace}/${spec?.claimRef?.name}`);
  const barred = pods
    .filter(({ status }) => status?.phase !== 'Succeeded' && status?.phase !== 'Failed')
    .filter(({ spec }) => taints.some((taint) => keepsOff(taint, spec?.tolerations)))
    .flatMap(({ metadata: { namespace }, spec }) =>
      (spec?.volumes ?? []).map(({ persistentVolumeClaim }) => `${namespace}/${persistentVolumeClaim?.claimName}`),
    );
  return tied.filter((claim) => barred.includes(claim));
}
