import { chmod } from 'node:fs/promises';
import { dirname } from 'node:path';
import { messageOf } from '../engine/errors.ts';
import type { Activity, Step } from '../engine/plan.ts';
import { exists, makeFolder } from '../host/files.ts';
import type { Volume } from '../kube/objects.ts';
import { LOCAL_PATH, PROVISIONED_BY } from './volumes.ts';

/** How a node finds the volumes that the cluster expects on it. */
export interface NodeVolumes {
  list(signal: AbortSignal): Promise<Volume[]>;
  /** Whether the list may be about to grow. */
  isUnsettled?(signal: AbortSignal): Promise<boolean>;
  settle?(activity: Activity): Promise<void>;
}

interface Missing {
  claim: string;
  path: string;
  isProvisioned: boolean;
}

/**
 * The kubelet never creates the path of a `local` volume, so its pods would wait for ever. An install leaves this
 * step out: on a host that has lost nothing, a missing directory is more likely a disk that is not mounted.
 */
export function missingVolumesStep(volumes: NodeVolumes): Step {
  const look = async ({ signal, warn }: Activity): Promise<Missing[]> => {
    try {
      return await missingAmong(await volumes.list(signal));
    } catch (error) {
      signal.throwIfAborted();
      warn(`This node's volumes could not be checked for missing directories: ${messageOf(error)}`);
      return [];
    }
  };
  return {
    id: 'data.missing',
    title: 'Create the directories of volumes that have no data here',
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
      for (const { path } of missing.filter(({ isProvisioned }) => isProvisioned)) {
        // As k3s's provisioner does it: any user of a pod may write, and the parent keeps the host's users out.
        await makeFolder(dirname(dirname(path)));
        await makeFolder(path, { mode: 0o700 });
        await chmod(path, 0o777);
      }
      report(missing, context);
    },
  };
}

async function missingAmong(volumes: Volume[]): Promise<Missing[]> {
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

/** The path of a volume that was made by hand may be meant for a disk, so only its owner can supply it. */
function report(missing: Missing[], { warn }: Activity): void {
  const emptied = missing.filter(({ isProvisioned }) => isProvisioned).map(({ claim }) => claim);
  if (emptied.length > 0)
    warn(`These claims start empty, since their data is not on this host: ${emptied.join(', ')}.`);
  for (const { claim, path } of missing.filter(({ isProvisioned }) => !isProvisioned))
    warn(`Pods that use the claim ${claim} cannot start until you create or mount ${path}.`);
}
