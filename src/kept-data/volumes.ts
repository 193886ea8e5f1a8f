import { mergeConfig } from '../engine/values.ts';
import type { Kube } from '../kube/client.ts';
import { orAbsent } from '../kube/client.ts';
import { CLAIMS, type Claim, type KubeObject, VOLUMES, type Volume } from '../kube/objects.ts';

export const HOSTNAME = 'kubernetes.io/hostname';
export const PROVISIONED_BY = 'pv.kubernetes.io/provisioned-by';
export const LOCAL_PATH = 'rancher.io/local-path';
/**
 * The annotation that records a PV's reclaim policy while Slipway sets it to Retain. Reattaching restores the policy.
 */
export const FORMER_POLICY = 'slipway/reclaim-policy';
/** Annotations of the binding in one cluster. Another cluster would refuse a PVC that has them. */
const BINDING_MARKS =
  /^(pv\.kubernetes\.io\/(bind-completed|bound-by-controller)|volume\.kubernetes\.io\/selected-node)$/;

export interface ClaimedVolume {
  volume: Volume;
  claim?: Claim;
}

/** `pending` are the PVCs that are not bound. A PVC that is being deleted is ignored. */
export async function listVolumes(kube: Kube): Promise<{ volumes: ClaimedVolume[]; pending: Claim[] }> {
  const [all, listed] = await Promise.all([kube.list(VOLUMES), kube.list(CLAIMS)]);
  const claims = listed.filter(({ metadata }) => !metadata.deletionTimestamp);
  const byVolume = Map.groupBy(claims, ({ spec }) => spec?.volumeName);
  const volumes = all.map((volume) => {
    // A PVC can refer to a PV that is bound to another PVC.
    const { uid } = volume.spec?.claimRef ?? {};
    return { volume, claim: byVolume.get(volume.metadata.name)?.find(({ metadata }) => !uid || metadata.uid === uid) };
  });
  const bound = new Set(volumes.map(({ claim }) => claim));
  return { volumes, pending: claims.filter((claim) => !bound.has(claim) && !claim.metadata.ownerReferences) };
}

export function withPath(volume: Volume, path: string): Volume {
  const { local, hostPath } = volume.spec ?? {};
  return {
    ...volume,
    spec: { ...volume.spec, ...(local ? { local: { ...local, path } } : { hostPath: { ...hostPath, path } }) },
  };
}

/** The path of a volume on its node, if it is a hostPath or local volume. */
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
    : `volume ${volume.metadata.name} (no PVC)`;
}

/** A provisioner deletes the data of a released PV wherever it is stored, so call this before anything is deleted. */
export async function retain(kube: Kube, volume: Volume): Promise<void> {
  const patch = retention(volume);
  if (patch) await orAbsent(kube.patch(volume, patch));
}

/** The volume as it is after `retain`. */
export function retained(volume: Volume): Volume {
  return mergeConfig(volume, retention(volume) ?? {}) as Volume;
}

function retention({ spec }: Volume): object | undefined {
  const policy = spec?.persistentVolumeReclaimPolicy;
  if (policy === 'Retain') return undefined;
  return { metadata: { annotations: { [FORMER_POLICY]: policy } }, spec: { persistentVolumeReclaimPolicy: 'Retain' } };
}

/** Removes the fields that would prevent the object from being created in another cluster. */
export function portable({ status: _status, metadata, ...fields }: KubeObject): KubeObject {
  const { name, namespace, labels } = metadata;
  const annotations = Object.entries(metadata.annotations ?? {}).filter(([key]) => !BINDING_MARKS.test(key));
  return { ...fields, metadata: { name, namespace, labels, annotations: Object.fromEntries(annotations) } };
}
