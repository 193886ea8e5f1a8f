import { dirname } from 'node:path';
import { ensureTool, findTool } from '../../download/tools.ts';
import { messageOf, SlipwayError, usageError } from '../../engine/errors.ts';
import { log } from '../../engine/log.ts';
import { type Activity, doneIf, parallel, type Step } from '../../engine/plan.ts';
import { removeTree } from '../../host/delete.ts';
import { exists, makeDirectory, readText, removeIfEmpty, writeAtomically } from '../../host/files.ts';
import { readImageArchive } from '../../host/image-archive.ts';
import { clusterDirectory, volumeDirectory } from '../../host/paths.ts';
import { Kube } from '../../kube/client.ts';
import { condition, isTrue, NODES } from '../../kube/objects.ts';
import { waitFor } from '../../kube/watch.ts';
import {
  CLUSTER_DELETED,
  CLUSTER_STARTED,
  CLUSTER_STOPPED,
  type CreateSteps,
  type Distro,
  type LocalCluster,
  MADE_CLUSTER,
  type Nodes,
} from '../distro.ts';
import { isFailedCreation } from '../records.ts';
import { daemonToRecord, findOnItsDaemon } from './its-daemon.ts';
import { nodeProxy } from './proxy.ts';
import { compareWithMade, ingressPorts, isOurs, isPartlyCreated, record, recorded, shapeOf } from './record.ts';
import { registryFilesAreCurrent, writeRegistryFiles } from './registries.ts';
import { hasImage, pullNodeImage, runtime, runtimeOf } from './runtime.ts';
import { type ClusterTool, type FoundCluster, kubeconfigPath, type Shape, silently } from './tool.ts';

/** Each of the slow steps may download a gigabyte. */
const SLOW_STEP_MS = 20 * 60_000;
const ABANDON_WITHIN_MS = 60_000;
const NOT_OURS =
  'was not created by Slipway. It is used as it is, and never deleted: its nodes keep their own registries and proxy, and its volumes stay where they are.';

/** Implements the cluster lifecycle that is the same for kind, k3d and minikube. */
export function containerDistro(tool: ClusterTool): Distro {
  const { type, capabilities, volumePathInNodes, imagePuller } = tool;
  return {
    type,
    capabilities,

    volumePathInNodes,
    imagePuller,
    kubeconfigPath,
    ingressPorts,
    async state(site, signal) {
      const found = await findOnItsDaemon(tool, site, signal);
      // A partly created cluster may respond, but nothing must start to rely on it.
      return found && isPartlyCreated(site, found) ? 'stopped' : (found?.state ?? 'absent');
    },
    async isOurs(site, signal) {
      const found = await tool.find(site, signal);
      return !found || isOurs(site, found);
    },
    create: (site) => createSteps(tool, site),
    stop: (site) => stopStep(tool, site),
    start: (site) => resumeStep(tool, site),
    abandon: (site, wasStopped) => abandon(tool, site, wasStopped).catch((error) => log(messageOf(error))),
    async compareWithMade(site, given, signal) {
      const found = await tool.find(site, signal);
      return found && isOurs(site, found) && !isPartlyCreated(site, found)
        ? compareWithMade(tool, site, found, given)
        : undefined;
    },
    addWorker: tool.addWorker && ((site) => [addWorkerStep(tool, site)]),
    removeWorker: (site, node) => ({
      id: 'cluster.remove-worker',
      title: `Delete ${node} from the ${type} cluster ${site.name}`,
      apply: async (context) => void (await tool.removeWorker(site, node, context)),
    }),
    nodes: async (site, signal) => nodesOf(site, await tool.find(site, signal), signal),
    importImage: (site, archive, activity) => importImage(tool, site, archive, activity),
    async remove(site, signal) {
      const found = await tool.find(site, signal);
      const hasVolumesOnHost = !found || !!found.marked;
      return {
        removes: [],
        keeps: [],
        erases: () => true,
        hasVolumesOnHost,
        nodes: nodesOf(site, found, signal),
        delete: deleteStep(tool, site),
      };
    },
  };
}

const LOOK = 'if [ -d "$1" ] && [ -z "$(ls -A "$1")" ]; then printf empty; elif [ -e "$1" ]; then printf files; fi';

function nodesOf({ facts }: LocalCluster, found: FoundCluster | undefined, signal: AbortSignal): Nodes {
  return {
    exist: !!found,
    running: found?.containers ?? [],
    binds: found?.binds ?? [],
    look: (node, path) =>
      runtime(facts, ['exec', node, 'sh', '-c', LOOK, 'sh', path], { signal }) as ReturnType<Nodes['look']>,
  };
}

function deleteStep(tool: ClusterTool, site: LocalCluster): Step {
  const cluster = `${tool.type} cluster ${site.name}`;
  return {
    id: CLUSTER_DELETED,
    title: `Delete the ${cluster}`,
    async inspect({ signal }) {
      const found = await tool.find(site, signal);
      if (found && !isOurs(site, found)) return { skip: `Slipway did not create the ${cluster}` };
      return found || (await exists(clusterDirectory(site.key))) ? 'needed' : 'done';
    },
    async apply(context) {
      if (await tool.find(site, context.signal)) {
        // Each tool locks and rewrites its kubeconfig as it deletes.
        await makeDirectory(clusterDirectory(site.key), { mode: 0o700 });
        await tool.delete(site, context);
      }
      if (await tool.find(site, context.signal)) {
        throw new SlipwayError(
          'cluster-not-deleted',
          `${tool.type} reported success, but the ${cluster} still exists.`,
          {
            fix: `Restart ${runtimeOf(site.facts)}, then run the same command.`,
          },
        );
      }
      await removeTree(clusterDirectory(site.key), 'own');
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

/** minikube exits with 0 even if a node rejects an image, so the nodes are checked if their runtime is known. */
async function importImage(tool: ClusterTool, site: LocalCluster, archive: string, activity: Activity): Promise<void> {
  const { signal } = activity;
  await tool.importImage(site, archive, activity);
  const [found, { images }] = await Promise.all([tool.find(site, signal), readImageArchive(archive)]);
  for (const node of found?.marked ? found.containers : []) {
    const list = ['exec', node, 'ctr', '--namespace=k8s.io', 'images', 'list', '--quiet'];
    const present = (await runtime(site.facts, list, { signal })).split('\n');
    const missing = images.find(({ name }) => !present.includes(name))?.name;
    if (!missing) continue;
    throw new SlipwayError(
      'image-not-imported',
      `${tool.type} reported success, but ${node} does not have ${missing}.`,
      {
        fix: "Check that the image is built for this CPU and that the runtime's disk has free space, then run the same command.",
      },
    );
  }
}

function createSteps(tool: ClusterTool, site: LocalCluster): CreateSteps {
  // This is computed now, so that an invalid setting is rejected before any step runs.
  const shape = shapeOf(tool, site);
  if (volumeDirectory(site.key).includes(':')) {
    throw usageError(
      'bad-setting',
      `${volumeDirectory(site.key)} cannot be mounted into the nodes, since its path has a colon.`,
      'Set XDG_STATE_HOME to a directory without one.',
    );
  }
  const image = tool.nodeImage?.(site);
  const download = parallel(toolStep(tool, site), !!image && imageStep(tool, site, image));
  return { download, start: startStep(tool, site, shape) };
}

function toolStep({ type }: ClusterTool, { settings }: LocalCluster): Step {
  return {
    id: 'cluster.tool',
    kind: 'download',
    title: `Download ${type}`,
    timeoutMs: SLOW_STEP_MS,
    inspect: async () => doneIf((await findTool(type, settings)) !== undefined),
    apply: async (context) => void (await ensureTool(type, settings, context)),
  };
}

function imageStep(tool: ClusterTool, site: LocalCluster, image: string): Step {
  return {
    id: 'cluster.image',
    kind: 'download',
    title: `Pull the node image ${image}`,
    timeoutMs: SLOW_STEP_MS,
    async inspect({ signal }) {
      if ((await hasImage(site, image, signal)) || (await tool.find(site, signal))) return 'done';
      // A proxy that the nodes cannot use is reported before the long download, not after it.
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
      if (!found || isPartlyCreated(site, found)) {
        await nodeProxy(site, context.signal);
        for (const caution of (await tool.cautions?.(site)) ?? []) context.warn('cluster.caution', caution);
        return 'needed';
      }
      const ours = isOurs(site, found);
      if (!ours) context.warn('cluster.not-ours', `The ${tool.type} cluster ${site.name} ${NOT_OURS}`);
      if (found.state !== 'running' || ours !== isNoted() || site.receipt.isUnfinished(CLUSTER_STARTED))
        return 'needed';
      if (ours && tool.followsRegistryFiles && !(await registryFilesAreCurrent(site))) return 'needed';
      const saved = await readText(kubeconfigPath(site.key));
      return doneIf(saved !== undefined && accessOf(saved) === accessOf(await tool.kubeconfig(site, context)));
    },
    async apply(context) {
      await makeDirectory(clusterDirectory(site.key), { mode: 0o700 });
      const found = await tool.find(site, context.signal);
      const reuses = found && !isPartlyCreated(site, found);
      await (reuses ? reuse(tool, site, found, context) : make(tool, site, shape, context));
      if (!reuses && tool.makeWritesKubeconfig) return;
      await writeAtomically(kubeconfigPath(site.key), await tool.kubeconfig(site, context));
    },
  };
}

function stopStep(tool: ClusterTool, site: LocalCluster): Step {
  return {
    id: CLUSTER_STOPPED,
    title: `Stop the ${tool.type} cluster ${site.name}`,
    inspect: async ({ signal }) => doneIf((await tool.find(site, signal))?.isIdle !== false),
    apply: async (context) => void (await tool.stop(site, context)),
  };
}

/** Unlike the start step of an install, this never recreates the cluster and does not change its mirror or CA. */
function resumeStep(tool: ClusterTool, site: LocalCluster): Step {
  const cluster = `${tool.type} cluster ${site.name}`;
  return {
    id: CLUSTER_STARTED,
    title: `Start the ${cluster}`,
    timeoutMs: SLOW_STEP_MS,
    async inspect({ signal }) {
      const found = await tool.find(site, signal);
      if (found && isPartlyCreated(site, found)) {
        throw new SlipwayError(
          'cluster-not-running',
          `The ${cluster} was only partly created, so it cannot be started.`,
          {
            fix: `Run \`slipway install --cluster-type ${tool.type} --name ${site.name}\`, which recreates it.`,
          },
        );
      }
      const isCutShort = site.receipt.isUnfinished(CLUSTER_STARTED) || !(await exists(kubeconfigPath(site.key)));
      return doneIf(found?.state === 'running' && !isCutShort);
    },
    async apply(context) {
      await makeDirectory(clusterDirectory(site.key), { mode: 0o700 });
      const found = await tool.find(site, context.signal);
      if (found?.state !== 'running') await tool.start(site, context);
      if (found && isOurs(site, found)) await tool.configureNodes?.(site, context);
      await writeAtomically(kubeconfigPath(site.key), await tool.kubeconfig(site, context));
    },
  };
}

/** Returns the lines of a kubeconfig that change when its cluster gets a new address or is recreated. */
function accessOf(kubeconfig: string): string | undefined {
  return kubeconfig.match(/(server|certificate-authority(-data)?): .*/g)?.join();
}

async function make(tool: ClusterTool, site: LocalCluster, shape: Shape, activity: Activity): Promise<void> {
  if (await removePartlyCreated(tool, site, activity)) activity.progress('Removed what an interrupted run left');
  const daemon = daemonToRecord(tool, site);
  await record(site, { finished: false, daemon });
  // Provisioners make each volume world-writable, so the parent directory must block other users.
  await makeDirectory(dirname(volumeDirectory(site.key)), { mode: 0o700 });
  await makeDirectory(volumeDirectory(site.key));
  await writeRegistryFiles(site);
  try {
    const ingressPorts = await tool.make(site, activity);
    await tool.configureNodes?.(site, activity);
    await record(site, { finished: true, daemon, shape, ingressPorts });
  } catch (error) {
    // If the cluster were kept, someone might fix and use it, and the next install would then delete it.
    await removePartlyCreated(tool, site, { ...activity, progress: log }).catch((failure) => log(messageOf(failure)));
    throw error;
  }
}

async function removePartlyCreated(tool: ClusterTool, site: LocalCluster, activity: Activity): Promise<boolean> {
  const found = await tool.find(site, activity.signal);
  if (!found || !isPartlyCreated(site, found)) return false;
  await tool.delete(site, activity);
  return true;
}

async function abandon(tool: ClusterTool, site: LocalCluster, wasStopped: boolean): Promise<void> {
  const { receipt, key } = site;
  if (!isFailedCreation(receipt)) return;
  // The run's own signal may already be aborted.
  const activity = silently(AbortSignal.timeout(ABANDON_WITHIN_MS));
  await removePartlyCreated(tool, site, activity);
  // The daemon still creates a container after its client was killed, and only the receipt shows that the cluster is
  // incomplete.
  if ((wasStopped && recorded(site)) || (await tool.find(site, activity.signal))) return;
  if (receipt.cluster.uid || receipt.made().some(({ kind }) => kind !== MADE_CLUSTER)) return;
  await removeTree(clusterDirectory(key), 'own');
  await removeIfEmpty(volumeDirectory(key));
  await receipt.discard();
}

async function reuse(tool: ClusterTool, site: LocalCluster, found: FoundCluster, activity: Activity): Promise<void> {
  const ours = isOurs(site, found);
  if (!ours) await site.receipt.forget(MADE_CLUSTER, site.key);
  else if (!site.receipt.find(MADE_CLUSTER, site.key))
    await record(site, { finished: true, daemon: daemonToRecord(tool, site) });
  if (ours && tool.followsRegistryFiles) await writeRegistryFiles(site);
  if (found.state !== 'running') await tool.start(site, activity);
  if (ours) await tool.configureNodes?.(site, activity);
}
