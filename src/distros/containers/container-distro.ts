import { SlipwayError } from '../../engine/errors.ts';
import type { Activity, Step } from '../../engine/step.ts';
import { exec } from '../../host/exec.ts';
import { exists, makeFolder } from '../../host/files.ts';
import { mountsBelow, removeTree, stillMounted } from '../../host/mounted.ts';
import { clusterFolder, volumeFolder } from '../../host/paths.ts';
import { CLUSTER_DELETED, type Distro, type Site } from '../distro.ts';
import { addWorkerStep } from './add-worker.ts';
import { createSteps } from './create.ts';
import { emptying } from './erase.ts';
import { importImage } from './import-image.ts';
import { ingressPorts, isHalfMade, isOurs } from './record.ts';
import { runtimeOf } from './runtime.ts';
import { type ClusterTool, kubeconfigPath } from './tool.ts';

/** The life of a cluster, which is the same whichever tool makes its nodes. */
export function containerDistro(tool: ClusterTool): Distro {
  const { type, offers, requestedName, volumePathInNodes, pullImage } = tool;
  return {
    type,
    offers,
    requestedName,
    volumePathInNodes,
    pullImage,
    kubeconfigPath,
    ingressPorts,
    async state(site, signal) {
      const found = await tool.find(site, signal);
      // A half-made cluster may answer, but nothing may come to rely on it.
      return found && isHalfMade(site, found) ? 'stopped' : (found?.state ?? 'absent');
    },
    create: (site) => createSteps(tool, site),
    addWorker: tool.addWorker && ((site) => [addWorkerStep(tool, site)]),
    importImage: (site, archive, activity) => importImage(tool, site, archive, activity),
    eraseVolumes: (site, activity) => eraseVolumes(tool, site, activity),
    remove: (site) => [deleteStep(tool, site)],
  };
}

async function eraseVolumes(tool: ClusterTool, site: Site, { signal }: Activity): Promise<void> {
  const found = await tool.find(site, signal);
  const [node] = found?.marked ? found.containers : [];
  if (!node || !(await exists(volumeFolder(site.key)))) return;
  const mounts = await mountsBelow([volumeFolder(site.key)]);
  if (mounts.length > 0) throw stillMounted(mounts);
  // Pods may still be writing, so whatever is left is for `removeAsRoot`.
  await exec([runtimeOf(site.facts), 'exec', node, 'find', ...emptying(tool.volumePathInNodes)], { signal });
}

function deleteStep(tool: ClusterTool, site: Site): Step {
  const cluster = `${tool.type} cluster ${site.name}`;
  return {
    id: CLUSTER_DELETED,
    title: `Delete the ${cluster}`,
    async inspect({ signal }) {
      const found = await tool.find(site, signal);
      if (found && !isOurs(site, found)) return { skip: `Slipway did not make the ${cluster}` };
      return found || (await exists(clusterFolder(site.key))) ? 'needed' : 'done';
    },
    async apply(context) {
      if (await tool.find(site, context.signal)) {
        // Each tool locks and rewrites its kubeconfig as it deletes.
        await makeFolder(clusterFolder(site.key), { mode: 0o700 });
        await tool.delete(site, context);
      }
      if (await tool.find(site, context.signal)) {
        throw new SlipwayError(
          'cluster-not-deleted',
          `${tool.type} reported success, but the ${cluster} is still there.`,
          {
            fix: `Restart ${runtimeOf(site.facts)}, then run the same command.`,
          },
        );
      }
      await removeTree(clusterFolder(site.key));
    },
  };
}
