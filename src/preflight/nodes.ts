import { type Finding, fail, pass, warn } from '../engine/findings.ts';
import type { Kube } from '../kube/client.ts';
import { condition, isTrue, type KubeObject, NAMESPACES, NODES, type Node, type Pod } from '../kube/objects.ts';
import { blockingTaints, hasAutoscaler, temporaryTaint } from '../kube/pod-trouble.ts';
import { count } from './check.ts';

/** The agent's image, and Slipway itself, are built for these. */
const PLATFORMS = ['linux/amd64', 'linux/arm64'];
const NAMED = 3;
/** Many tools return before their cluster's nodes are Ready. */
const STARTING_MS = 5 * 60_000;

/** What is about to be deployed in one namespace. */
export interface Arrival {
  title: string;
  namespace: string;
  /** The labels that Slipway sets on the namespace if it creates it. */
  labels: Record<string, string>;
  objects: KubeObject[];
  pod: KubeObject;
  /** An earlier version is already deployed, and its pod uses part of any quota. */
  isReplacement?: boolean;
  /** The user's Helm values may make the real pods differ from `pod`. */
  isUnsure?: boolean;
}

export async function checkNodes(kube: Kube, { title, pod, isReplacement, isUnsure }: Arrival): Promise<Finding> {
  const id = 'cluster.nodes';
  const nodes = await kube.list(NODES);
  const reasons = nodes.flatMap((node) => {
    const reason = whyNot(node, pod as Pod);
    return reason ? `${node.metadata.name} ${reason}` : [];
  });
  const able = nodes.length - reasons.length;
  if (able > 0) return pass(id, `${count(able, 'node')} can run ${title}.`);

  const more = reasons.length > NAMED ? [`and ${reasons.length - NAMED} more`] : [];
  const message = `No node can run ${title}: ${[...reasons.slice(0, NAMED), ...more].join('; ') || 'the cluster has none'}.`;
  const fix = `Add a node on ${PLATFORMS.join(' or ')}, or make a node Ready and remove its cordon or taint.`;
  const isStarting =
    nodes.length > 0
      ? nodes.some((node) => isNodeStarting(node, pod as Pod))
      : isRecent((await kube.get(NAMESPACES, 'kube-system'))?.metadata.creationTimestamp);
  if (isStarting) return warn(id, `${message} The cluster is still starting, and the install waits for it.`);
  const hasFargate = nodes.some(({ metadata }) => metadata.labels?.['eks.amazonaws.com/compute-type'] === 'fargate');
  if (hasFargate || (await hasAutoscaler(kube)))
    return warn(id, `${message} The cluster's autoscaler may add one.`, fix);
  // A pod that is already running may continue to run on its node.
  return (isReplacement || isUnsure ? warn : fail)(id, message, fix);
}

const isRecent = (time: unknown): boolean => Date.now() - Date.parse(String(time)) < STARTING_MS;

function isNodeStarting(node: Node, pod: Pod): boolean {
  const ready = node.status?.conditions?.find(({ type }) => type === 'Ready');
  return !!temporaryTaint(node, pod) && isRecent(ready?.lastTransitionTime ?? node.metadata.creationTimestamp);
}

function whyNot(node: Node, pod: Pod): string | undefined {
  const { operatingSystem, architecture } = node.status?.nodeInfo ?? {};
  const { labels = {} } = node.metadata;
  const platform = `${labels['kubernetes.io/os'] ?? operatingSystem}/${labels['kubernetes.io/arch'] ?? architecture}`;
  if (architecture && !PLATFORMS.includes(platform)) return `is ${platform}`;
  if (!isTrue(node, 'Ready')) return `is not Ready (${condition(node, 'Ready')?.message ?? 'it has never reported'})`;
  if (node.spec?.unschedulable) return 'is cordoned, and so unschedulable';
  const [taint] = blockingTaints(node, pod);
  if (taint) return `has the taint ${taint.key}${taint.value ? `=${taint.value}` : ''}:${taint.effect}`;
  const lacking = Object.entries(pod.spec?.nodeSelector ?? {}).find(([key, value]) => labels[key] !== value);
  return lacking && `does not have the label ${lacking.join('=')}`;
}
