// Finds what is on a node and cannot simply move to another node. The decisions are pure functions of the listed
// objects.

import type { V1LabelSelectorRequirement, V1PodDisruptionBudget } from '@kubernetes/client-node';
import type { Kube } from './client.ts';
import {
  CLAIMS,
  type Claim,
  isTrue,
  type KubeObject,
  type Live,
  NODES,
  type Node,
  PODS,
  type Pod,
  type Resource,
  STATEFUL_SETS,
  VOLUMES,
  type Volume,
} from './objects.ts';

const BUDGETS: Resource<Live<V1PodDisruptionBudget>> = { apiVersion: 'policy/v1', kind: 'PodDisruptionBudget' };
const HOSTNAME = 'kubernetes.io/hostname';
const NAME_FIELD = 'metadata.name';
export const SELECTED_NODE = 'volume.kubernetes.io/selected-node';

export async function listPlacement(kube: Kube) {
  const [nodes, pods, volumes, claims, budgets, statefulSets] = await Promise.all([
    kube.list(NODES),
    kube.list(PODS),
    kube.list(VOLUMES),
    kube.list(CLAIMS),
    kube.list(BUDGETS),
    kube.list(STATEFUL_SETS),
  ]);
  return { nodes, pods, volumes, claims, budgets, statefulSets };
}

export interface NodeContents {
  pods: Pod[];
  /** Running pods that no controller would create again. */
  unmanaged: Pod[];
  /** The PodDisruptionBudgets that allow no eviction of their pods on this node. */
  budgets: KubeObject[];
  /** The volumes that are directories or disks of this node. */
  volumes: { volume: Volume; claim?: Claim }[];
  /** The PVCs of those volumes that no controller would recreate. */
  lostClaims: Claim[];
  /** PVCs on CSI or zonal storage that no other node can use. */
  stranded: Claim[];
  /** PVCs on hostPath volumes without node affinity that a pod uses on this node. */
  unpinned: Claim[];
  /** PVCs that are waiting for a volume to be provisioned on this node. */
  waiting: Claim[];
}

export const fullName = ({ metadata }: KubeObject): string => `${metadata.namespace}/${metadata.name}`;

export function usesClaim({ metadata, spec }: Pod, claim: Claim): boolean {
  const names = spec?.volumes?.map(({ persistentVolumeClaim }) => persistentVolumeClaim?.claimName) ?? [];
  return metadata.namespace === claim.metadata.namespace && names.includes(claim.metadata.name);
}

function matches(labels: Record<string, string>, requirements: V1LabelSelectorRequirement[] = []): boolean {
  return requirements.every(({ key, operator, values = [] }) => {
    const holds = operator.endsWith('In') ? values.includes(labels[key] as string) : key in labels;
    return holds !== /^(NotIn|DoesNotExist)$/.test(operator);
  });
}

/** Whether the volume's node affinity matches the node. It is undefined for a volume without node affinity. */
function admits({ spec }: Volume, name: string, labels: Record<string, string>): boolean | undefined {
  return spec?.nodeAffinity?.required?.nodeSelectorTerms.some(
    (term) => matches(labels, term.matchExpressions) && matches({ [NAME_FIELD]: name }, term.matchFields),
  );
}

/** The Node object may already be deleted. */
export function contentsOf(name: string, all: Awaited<ReturnType<typeof listPlacement>>): NodeContents {
  const labelsOf = (node?: Node): Record<string, string> => node?.metadata.labels ?? { [HOSTNAME]: name };
  const own = labelsOf(all.nodes.find(({ metadata }) => metadata.name === name));
  const others = all.nodes.filter(({ metadata }) => metadata.name !== name);
  const pods = all.pods.filter(({ spec }) => spec?.nodeName === name);
  const claimed = all.volumes.map((volume) => ({
    volume,
    claim: all.claims.find(({ metadata }) => !!metadata.uid && metadata.uid === volume.spec?.claimRef?.uid),
  }));
  const tied = claimed.filter(
    ({ volume }) =>
      admits(volume, name, own) && !others.some((node) => admits(volume, node.metadata.name, labelsOf(node))),
  );
  // If a node without a name would also match, the volume is selected only by a label, which another node can get.
  const isOfNode = (volume: Volume): boolean =>
    !!(volume.spec?.local ?? volume.spec?.hostPath) && !admits(volume, '', { ...own, [HOSTNAME]: '' });
  const volumes = tied.filter(({ volume }) => isOfNode(volume));
  const comesBack = ({ metadata }: Claim): boolean =>
    !!metadata.ownerReferences?.some(({ kind }) => kind === PODS.kind) ||
    all.statefulSets.some(
      (set) =>
        set.metadata.namespace === metadata.namespace &&
        set.spec?.volumeClaimTemplates?.some(
          (template) => metadata.name.replace(/-\d+$/, '') === `${template.metadata?.name}-${set.metadata.name}`,
        ),
    );
  const evicted = pods.filter(
    (pod) => isTrue(pod, 'Ready') && !pod.metadata.ownerReferences?.some(({ kind }) => /^(DaemonSet|Node)$/.test(kind)),
  );
  return {
    pods,
    unmanaged: pods.filter(
      ({ metadata, status }) => !metadata.ownerReferences?.length && !/^(Succeeded|Failed)$/.test(status?.phase ?? ''),
    ),
    budgets: all.budgets.filter(
      ({ metadata: { namespace }, spec, status }) =>
        status?.disruptionsAllowed === 0 &&
        !!spec?.selector &&
        evicted.some(
          ({ metadata: { labels = {}, namespace: own } }) =>
            own === namespace &&
            matches(labels, spec.selector?.matchExpressions) &&
            Object.entries(spec.selector?.matchLabels ?? {}).every(([key, value]) => labels[key] === value),
        ),
    ),
    volumes,
    lostClaims: volumes.flatMap(({ claim }) => (claim && !comesBack(claim) ? claim : [])),
    stranded: tied.flatMap(({ volume, claim }) => (claim && !isOfNode(volume) ? claim : [])),
    unpinned: claimed.flatMap(({ volume: { spec }, claim }) =>
      claim && spec?.hostPath && !spec.nodeAffinity && pods.some((pod) => usesClaim(pod, claim)) ? claim : [],
    ),
    waiting: all.claims.filter(
      ({ metadata, spec }) => !spec?.volumeName && metadata.annotations?.[SELECTED_NODE] === name,
    ),
  };
}
