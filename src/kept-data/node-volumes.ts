import { join } from 'node:path';
import { ADMIN_KUBECONFIG } from '../distros/k3s/layout.ts';
import { withTimeout } from '../engine/async.ts';
import { messageOf } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { mapConcurrent } from '../kube/apply.ts';
import { Kube } from '../kube/client.ts';
import { CLAIMS, PODS, type Pod, VOLUMES } from '../kube/objects.ts';
import { waitFor } from '../kube/watch.ts';
import type { Settings } from '../settings/table.ts';
import type { NodeVolumes } from './missing.ts';
import { nodeOf } from './volumes.ts';

/** A new node's taints go within 5 s of its being Ready, and the scheduler backs off for 10 s at most. */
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

/** A kubelet may read only the volumes of its own pods, so pods that were waiting for this node must arrive first. */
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
        .then(haveClaims, (error) => passOver(error, signal));
    },
    async settle({ signal, progress }) {
      if (!hasJustJoined) return;
      progress('Waiting for pods with claims to be scheduled');
      await asController(withTimeout(SCHEDULED_WITHIN_MS, signal))
        .then((kube) => waitFor(kube, PODS, UNSCHEDULED, (pods) => !haveClaims(pods)))
        .catch((error) => passOver(error, signal));
    },
  };
}

/** As NAMESPACE/NAME. An ephemeral volume's claim is named after its pod. */
function claimsOf({ metadata, spec }: Pod): string[] {
  return (spec?.volumes ?? [])
    .flatMap(({ name, persistentVolumeClaim, ephemeral }) =>
      ephemeral ? `${metadata.name}-${name}` : (persistentVolumeClaim?.claimName ?? []),
    )
    .map((claim) => `${metadata.namespace}/${claim}`);
}

/** A pod may be unscheduled for reasons that have nothing to do with this node. */
function passOver(error: unknown, signal: AbortSignal): false {
  signal.throwIfAborted();
  log(`looking for unscheduled pods: ${messageOf(error)}`);
  return false;
}
