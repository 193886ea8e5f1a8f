import { dirname } from 'node:path';
import { ensureTool, findTool } from '../../download/tools.ts';
import { messageOf, usageError } from '../../engine/errors.ts';
import { log } from '../../engine/log.ts';
import { type Activity, doneIf, parallel, type Step } from '../../engine/plan.ts';
import { makeFolder, readText, writeAtomically } from '../../host/files.ts';
import { clusterFolder, volumeFolder } from '../../host/paths.ts';
import { CLUSTER_STARTED, type CreateSteps, type LocalCluster, MADE_CLUSTER } from '../distro.ts';
import { nodeProxy } from './proxy.ts';
import { isHalfMade, isOurs, mismatches, record, shapeOf } from './record.ts';
import { registryFilesAreCurrent, writeRegistryFiles } from './registries.ts';
import { hasImage, pullNodeImage } from './runtime.ts';
import { type ClusterTool, type FoundCluster, kubeconfigPath, type Shape } from './tool.ts';

/** Each of these may download a gigabyte. */
export const SLOW_STEP_MS = 20 * 60_000;

export function createSteps(tool: ClusterTool, site: LocalCluster): CreateSteps {
  // Worked out now, so that a bad setting is refused before any step runs.
  const shape = shapeOf(tool, site);
  if (volumeFolder(site.key).includes(':')) {
    throw usageError(
      'bad-setting',
      `${volumeFolder(site.key)} cannot be mounted into the nodes, since its path has a colon.`,
      'Set XDG_STATE_HOME to a folder without one.',
    );
  }
  const image = tool.nodeImage?.(site);
  const download = parallel(toolStep(tool, site), !!image && imageStep(tool, site, image));
  return { download, start: startStep(tool, site, shape) };
}

function toolStep({ type }: ClusterTool, { settings }: LocalCluster): Step {
  return {
    id: 'cluster.tool',
    title: `Download ${type}`,
    timeoutMs: SLOW_STEP_MS,
    inspect: async () => doneIf((await findTool(type, settings)) !== undefined),
    apply: async (context) => void (await ensureTool(type, settings, context)),
  };
}

function imageStep(tool: ClusterTool, site: LocalCluster, image: string): Step {
  return {
    id: 'cluster.image',
    title: `Pull the node image ${image}`,
    timeoutMs: SLOW_STEP_MS,
    async inspect({ signal }) {
      if ((await hasImage(site, image, signal)) || (await tool.find(site, signal))) return 'done';
      // A proxy that the nodes cannot use is better refused before a long download than after it.
      await nodeProxy(site, signal);
      return 'needed';
    },
    apply: (context) => pullNodeImage(site, image, context),
  };
}

function startStep(tool: ClusterTool, site: LocalCluster, shape: Shape): Step {
  const isNoted = (): boolean => site.receipt.find(MADE_CLUSTER, site.key) !== undefined;
  return {
    id: CLUSTER_STARTED,
    title: `Start the ${tool.type} cluster ${site.name}`,
    timeoutMs: SLOW_STEP_MS,
    async inspect(context) {
      const found = await tool.find(site, context.signal);
      if (!found || isHalfMade(site, found)) {
        await nodeProxy(site, context.signal);
        for (const caution of (await tool.cautions?.(site)) ?? []) context.warn(caution);
        return 'needed';
      }
      for (const mismatch of mismatches(tool, site, found)) context.warn(mismatch);
      const ours = isOurs(site, found);
      if (found.state !== 'running' || ours !== isNoted() || site.receipt.isUnfinished(CLUSTER_STARTED))
        return 'needed';
      if (ours && tool.followsRegistryFiles && !(await registryFilesAreCurrent(site))) return 'needed';
      const saved = await readText(kubeconfigPath(site.key));
      return doneIf(saved !== undefined && accessOf(saved) === accessOf(await tool.kubeconfig(site, context)));
    },
    async apply(context) {
      await makeFolder(clusterFolder(site.key), { mode: 0o700 });
      const found = await tool.find(site, context.signal);
      const reuses = found && !isHalfMade(site, found);
      await (reuses ? reuse(tool, site, found, context) : make(tool, site, shape, context));
      if (!reuses && tool.makeWritesKubeconfig) return;
      await writeAtomically(kubeconfigPath(site.key), await tool.kubeconfig(site, context));
    },
  };
}

/** The lines of a kubeconfig that change when its cluster moves or is made anew. */
function accessOf(kubeconfig: string): string | undefined {
  return kubeconfig.match(/(server|certificate-authority(-data)?): .*/g)?.join();
}

async function make(tool: ClusterTool, site: LocalCluster, shape: Shape, activity: Activity): Promise<void> {
  if (await removeHalfMade(tool, site, activity)) activity.progress('Removed what an interrupted run left');
  await record(site, { finished: false });
  // Provisioners make each volume writable for all, so the folder above keeps other users out.
  await makeFolder(dirname(volumeFolder(site.key)), { mode: 0o700 });
  await makeFolder(volumeFolder(site.key));
  await writeRegistryFiles(site);
  try {
    const ingressPorts = await tool.make(site, activity);
    await tool.configureNodes?.(site, activity);
    await record(site, { finished: true, shape, ingressPorts });
  } catch (error) {
    // If it stayed, it might be fixed by hand and put to use, only for the next install to delete it.
    await removeHalfMade(tool, site, { ...activity, progress: log }).catch((failure) => log(messageOf(failure)));
    throw error;
  }
}

async function removeHalfMade(tool: ClusterTool, site: LocalCluster, activity: Activity): Promise<boolean> {
  const found = await tool.find(site, activity.signal);
  if (!found || !isHalfMade(site, found)) return false;
  await tool.delete(site, activity);
  return true;
}

async function reuse(tool: ClusterTool, site: LocalCluster, found: FoundCluster, activity: Activity): Promise<void> {
  const ours = isOurs(site, found);
  if (!ours) await site.receipt.forget(MADE_CLUSTER, site.key);
  else if (!site.receipt.find(MADE_CLUSTER, site.key)) await record(site, { finished: true });
  if (ours && tool.followsRegistryFiles) await writeRegistryFiles(site);
  if (found.state !== 'running') await tool.start(site, activity);
  if (ours) await tool.configureNodes?.(site, activity);
}
