import { SlipwayError } from '../../engine/errors.ts';
import type { Activity, Step } from '../../engine/plan.ts';
import { removeTree } from '../../host/delete.ts';
import { exists, makeFolder } from '../../host/files.ts';
import { readImageArchive } from '../../host/image-archive.ts';
import { clusterFolder } from '../../host/paths.ts';
import { Kube } from '../../kube/client.ts';
import { condition, isTrue, NODES } from '../../kube/objects.ts';
import { waitFor } from '../../kube/watch.ts';
import { CLUSTER_DELETED, type Distro, type LocalCluster } from '../distro.ts';
import { createSteps, SLOW_STEP_MS } from './create.ts';
import { ingressPorts, isHalfMade, isOurs } from './record.ts';
import { runtime, runtimeOf } from './runtime.ts';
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

function deleteStep(tool: ClusterTool, site: LocalCluster): Step {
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

function addWorkerStep(tool: ClusterTool, site: LocalCluster): Step {
  return {
    id: 'cluster.add-worker',
    title: `Add a worker to the ${tool.type} cluster ${site.name}`,
    timeoutMs: SLOW_STEP_MS,
    async apply(context) {
      const found = await tool.find(site, context.signal);
      const kube = (await Kube.connect({ files: [kubeconfigPath(site.key)] })).until(context.signal);
      const before = new Set((await kube.list(NODES)).map(({ metadata }) => metadata.uid));
      await tool.addWorker?.(site, context);
      if (found && isOurs(site, found)) await tool.configureNodes?.(site, context, found.containers);
      await waitFor(kube, NODES, {}, (nodes) => {
        const added = nodes.find(({ metadata }) => !before.has(metadata.uid));
        const why = condition(added, 'Ready')?.message ?? 'it has not registered';
        context.progress(`Waiting for ${added?.metadata.name ?? 'the new node'} to be Ready: ${why}`);
        return isTrue(added, 'Ready');
      });
    },
  };
}

/** minikube exits with 0 when a node refuses an image, so the nodes are asked, where their runtime is known. */
async function importImage(tool: ClusterTool, site: LocalCluster, archive: string, activity: Activity): Promise<void> {
  const { signal } = activity;
  await tool.importImage(site, archive, activity);
  const [found, { images }] = await Promise.all([tool.find(site, signal), readImageArchive(archive)]);
  for (const node of found?.marked ? found.containers : []) {
    const list = ['exec', node, 'ctr', '--namespace=k8s.io', 'images', 'list', '--quiet'];
    const present = (await runtime(site.facts, list, { signal })).split('\n');
    const missing = images.find(({ name }) => !present.includes(name))?.name;
    if (!missing) continue;
    throw new SlipwayError('image-not-imported', `${tool.type} reported success, but ${node} lacks ${missing}.`, {
      fix: "Check that the image is built for this CPU and that the runtime's disk has room, then run the same command.",
    });
  }
}
