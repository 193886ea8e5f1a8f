import { chmod } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { ADMIN_KUBECONFIG } from '../distros/k3s/layout.ts';
import { withTimeout } from '../engine/async.ts';
import { messageOf } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import type { Activity, Step } from '../engine/plan.ts';
import { exists, makeDirectory } from '../host/files.ts';
import { mapConcurrent } from '../kube/apply.ts';
import { Kube } from '../kube/client.ts';
import { CLAIMS, PODS, type Pod, VOLUMES, type Volume } from '../kube/objects.ts';
import { waitFor } from '../kube/watch.ts';
import type { Settings } from '../settings/table.ts';
import { LOCAL_PATH, nodeOf, PROVISIONED_BY } from './volumes.ts';

/** How a node finds the volumes that the cluster expects on it. */
interface NodeVolumes {
  list(signal: AbortSignal): Promise<Volume[]>;
  /** Whether more volumes may be added to the list soon. */
  isUnsettled?(signal: AbortSignal): Promise<boolean>;
  settle?(activity: Activity): Promise<void>;
}

interface Missing {
  claim: string;
  path: string;
  isProvisioned: boolean;
}

/**
 * The kubelet never creates the path of a `local` volume, so its pods would wait for ever. An install omits this step:
 * on a host that has lost no data, a missing directory usually means that a disk is not mounted.
 */
export function missingVolumesStep(volumes: NodeVolumes): Step {
  const look = async ({ signal, warn }: Activity): Promise<Missing[]> => {
    try {
      return await missingAmong(await volumes.list(signal));
    } catch (error) {
      signal.throwIfAborted();
      warn(
        'volumes.unchecked',
        `This node's volumes could not be checked for missing directories: ${messageOf(error)}`,
      );
      return [];
    }
  };
  return {
    id: 'data.missing',
    title: 'Create the directories of volumes that have no data here',
    isContingent: true,
    async inspect(context) {
      if (await volumes.isUnsettled?.(context.signal)) return 'needed';
      const missing = await look(context);
      if (missing.some(({ isProvisioned }) => isProvisioned)) return 'needed';
      report(missing, context);
      return 'done';
    },
    async apply(context) {
      await volumes.settle?.(context);
      const missing = await look(context);
      for (const { path } of missing.filter(({ isProvisioned }) => isProvisioned)) await makeEmptyVolume(path);
      report(missing, context);
    },
  };
}

/**
 * Uses the same modes as k3s's provisioner: any user in a pod can write, and the parent directory blocks the host's
 * users.
 */
export async function makeEmptyVolume(path: string): Promise<void> {
  await makeDirectory(dirname(dirname(path)));
  await makeDirectory(path, { mode: 0o700 });
  await chmod(path, 0o777);
}

export async function missingAmong(volumes: Volume[]): Promise<Missing[]> {
  const missing: Missing[] = [];
  for (const { metadata, spec, status } of volumes) {
    if (!spec?.local || !spec.claimRef || status?.phase === 'Released' || (await exists(spec.local.path))) continue;
    missing.push({
      claim: `${spec.claimRef.namespace}/${spec.claimRef.name}`,
      path: spec.local.path,
      isProvisioned: metadata.annotations?.[PROVISIONED_BY] === LOCAL_PATH,
    });
  }
  return missing;
}

/** The path of a manually created volume may be meant as a mount point, so the user must create it. */
function report(missing: Missing[], { warn }: Activity): void {
  const emptied = missing.filter(({ isProvisioned }) => isProvisioned).map(({ claim }) => claim);
  if (emptied.length > 0)
    warn('volumes.empty', `These PVCs start empty, since their data is not on this host: ${emptied.join(', ')}.`);
  for (const { claim, path } of missing.filter(({ isProvisioned }) => !isProvisioned))
    warn('volumes.missing', `Pods that use the PVC ${claim} cannot start until you create or mount ${path}.`);
}

/** A new node's taints are removed within 5 s after it is Ready, and the scheduler backs off for at most 10 s. */
const SCHEDULED_WITHIN_MS = 20_000;
const UNSCHEDULED = { fields: 'spec.nodeName=,status.phase=Pending' };

type NodeSettings = Pick<Settings, 'dataDir' | 'nodeName'>;

const connect = async (kubeconfig: string, signal: AbortSignal): Promise<Kube> =>
  (await Kube.connect({ files: [kubeconfig] })).until(signal);

export function serverVolumes({ nodeName }: NodeSettings): NodeVolumes {
  return {
    list: async (signal) =>
      (await (await connect(ADMIN_KUBECONFIG, signal)).list(VOLUMES)).filter((volume) => nodeOf(volume) === nodeName),
  };
}

/**
 * A kubelet can read only the volumes of its own pods, so pods that were waiting for this node must be scheduled first.
 */
export function workerVolumes(
  { dataDir, nodeName }: NodeSettings,
  { hasJustJoined }: { hasJustJoined: boolean },
): NodeVolumes {
  // k3s's controller may list every pod, which it needs for network policies.
  const asController = (signal: AbortSignal): Promise<Kube> =>
    connect(join(dataDir, 'agent/k3scontroller.kubeconfig'), signal);
  const haveClaims = (pods: Pod[]): boolean => pods.some((pod) => claimsOf(pod).length > 0);
  return {
    async list(signal) {
      const kube = await connect(join(dataDir, 'agent/kubelet.kubeconfig'), signal);
      const claims = (await kube.list(PODS, { fields: `spec.nodeName=${nodeName}` })).flatMap(claimsOf);
      const volumes = await mapConcurrent([...new Set(claims)], async (claim) => {
        const [namespace, name = ''] = claim.split('/');
        const volume = (await kube.get(CLAIMS, name, namespace))?.spec?.volumeName;
        return volume ? kube.get(VOLUMES, volume) : undefined;
      });
      return volumes.flatMap((volume) => volume ?? []);
    },
    async isUnsettled(signal) {
      if (!hasJustJoined) return false;
      return asController(signal)
        .then((kube) => kube.list(PODS, UNSCHEDULED))
        .then(haveClaims, (error) => ignoreError(error, signal));
    },
    async settle({ signal, progress }) {
      if (!hasJustJoined) return;
      progress('Waiting for pods with PVCs to be scheduled');
      await asController(withTimeout(SCHEDULED_WITHIN_MS, signal))
        .then((kube) => waitFor(kube, PODS, UNSCHEDULED, (pods) => !haveClaims(pods)))
        .catch((error) => ignoreError(error, signal));
    },
  };
}

/** Returns the pod's PVCs as NAMESPACE/NAME. The PVC of an ephemeral volume is named after its pod. */
function claimsOf({ metadata, spec }: Pod): string[] {
  return (spec?.volumes ?? [])
    .flatMap(({ name, persistentVolumeClaim, ephemeral }) =>
      ephemeral ? `${metadata.name}-${name}` : (persistentVolumeClaim?.claimName ?? []),
    )
    .map((claim) => `${metadata.namespace}/${claim}`);
}

/** The error is ignored, because a pod may be unscheduled for reasons that are unrelated to this node. */
function ignoreError(error: unknown, signal: AbortSignal): false {
  signal.throwIfAborted();
  log(`looking for unscheduled pods: ${messageOf(error)}`);
  return false;
}
