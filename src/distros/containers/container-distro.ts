import { SlipwayError } from '../../engine/errors.ts';
import type { Step } from '../../engine/step.ts';
import { removeTree } from '../../host/delete.ts';
import { exists, makeFolder } from '../../host/files.ts';
import { clusterFolder } from '../../host/paths.ts';
import { CLUSTER_DELETED, type Distro, type Site } from '../distro.ts';
import { addWorkerStep } from './add-worker.ts';
import { createSteps } from './create.ts';
import { importImage } from './import-image.ts';
import { ingressPorts, isHalfMade, isOurs } from './record.ts';
import { runtimeOf } from './runtime.ts';
import { type ClusterTool, kubeconfigPath } from './tool.ts';

/** The life of a cluster, which is the same whichever tool makes its nodes. */
export function containerDistro(tool: ClusterTool): Distro {
  const { type, capabilities, volumePathInNodes, pullImage } = tool;
  return {
    type,
    capabilities,

    volumePathInNodes,
    pullImage,
    kubeconfigPath,
    ingressPorts,
    async state(site, signal) {
      const found = await tool.find(site, signal);
      // A half-made cluster may answer, but nothing may come to rely on it.
      return found && isHalfMade(site, found) ? 'stopped' : (found?.state ?? 'absent');
    },
    async isOurs(site, signal) {
      const found = await tool.find(site, signal);
      return !found || isOurs(site, found);
    },
    create: (site) => createSteps(tool, site),
    addWorker: tool.addWorker && ((site) => [addWorkerStep(tool, site)]),
    importImage: (site, archive, activity) => importImage(tool, site, archive, activity),
    async remove(site, signal) {
      const found = await tool.find(site, signal);
      const hasVolumesOnHost = !found || !!found.marked;
      return { removes: [], keeps: [], erases: () => true, hasVolumesOnHost, delete: deleteStep(tool, site) };
    },
  };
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
      await removeTree(clusterFolder(site.key), 'own');
    },
  };
}
