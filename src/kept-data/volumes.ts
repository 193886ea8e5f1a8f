import type { Kube } from '../kube/client.ts';
import { CLAIMS, type Claim, type KubeObject, VOLUMES, type Volume } from '../kube/objects.ts';

export const HOSTNAME = 'kubernetes.io/hostname';
export const PROVISIONED_BY = 'pv.kubernetes.io/provisioned-by';
export const LOCAL_PATH = 'rancher.io/local-path';
/** On a volume that Slipway has set to Retain: the policy that it had, and gets back when it is reattached. */
export const FORMER_POLICY = 'slipway/reclaim-policy';
/** Marks of one cluster's binding, which would make another refuse the claim. */
const BINDING_MARKS =
  /^(pv\.kubernetes\.io\/(bind-completed|bound-by-controller)|volume\.kubernetes\.io\/selected-node)$/;

export interface ClaimedVolume {
  volume: Volume;
  claim?: Claim;
}

export async function claimedVolumes(kube: Kube): Promise<ClaimedVolume[]> {
  const [volumes, claims] = await Promise.all([kube.list(VOLUMES), kube.list(CLAIMS)]);
  return volumes.map((volume) => ({
    volume,
    claim: claims.find(({ spec }) => spec?.volumeName === volume.metadata.name),
  }));
}

/** Its path as its node sees it, if it is a folder of that node. */
export function pathOf({ spec }: Volume): string | undefined {
  return spec?.hostPath?.path ?? spec?.local?.path;
}

export function nodeOf({ spec }: Volume): string | undefined {
  const terms = spec?.nodeAffinity?.required?.nodeSelectorTerms ?? [];
  return terms.flatMap((term) => term.matchExpressions ?? []).find(({ key }) => key === HOSTNAME)?.values?.[0];
}

export function pinnedTo(node: string): object {
  return {
    required: { nodeSelectorTerms: [{ matchExpressions: [{ key: HOSTNAME, operator: 'In', values: [node] }] }] },
  };
}

export function describeVolume({ volume, claim }: { volume: KubeObject; claim?: KubeObject }): string {
  return claim
    ? `volume ${claim.metadata.namespace}/${claim.metadata.name}`
    : `volume ${volume.metadata.name} (unclaimed)`;
}

/** A provisioner erases a released volume wherever it lies, so this comes before anything is deleted. */
export async function retain(kube: Kube, volume: Volume): Promise<Volume> {
  const policy = volume.spec?.persistentVolumeReclaimPolicy;
  if (policy === 'Retain') return volume;
  const patch = {
    metadata: { annotations: { [FORMER_POLICY]: policy } },
    spec: { persistentVolumeReclaimPolicy: 'Retain' },
  };
  return (await kube.patch(volume, patch)) as Volume;
}

/** The object as it can be made in another cluster. */
export function portable({ status: _status, metadata, ...fields }: KubeObject): KubeObject {
  const { name, namespace, labels } = metadata;
  const annotations = Object.entries(metadata.annotations ?? {}).filter(([key]) => !BINDING_MARKS.test(key));
  return { ...fields, metadata: { name, namespace, labels, annotations: Object.fromEntries(annotations) } };
}
