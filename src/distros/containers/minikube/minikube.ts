import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { usageError } from '../../../engine/errors.ts';
import type { Activity } from '../../../engine/plan.ts';
import { inScratchFolder, readText } from '../../../host/files.ts';
import type { Distro, LocalCluster } from '../../distro.ts';
import { containerDistro } from '../container-distro.ts';
import { nodeProxy, saveProxy } from '../proxy.ts';
import { kubeconfigPath } from '../tool.ts';
import {
  createArguments,
  driverOf,
  mountOf,
  nodeSize,
  type Size,
  startArguments,
  usesContainers,
  VOLUME_PATH,
} from './arguments.ts';
import { configureNodes, hasProfile, nodeNames, readProfile, runMinikube } from './profile.ts';

const RUNNING = ['OK', 'Running', 'HAppy', 'Degraded'];
/** minikube's own default, which the PipeOps script used. */
const DEFAULT_PROFILE = 'minikube';
/** What a virtual machine leaves to the host, as with minikube's own `--memory=max`. */
const HOST_RESERVE_MB = 1024;

/** On macOS the runtime's virtual machine is smaller than the host. */
function availableSize(site: LocalCluster): Size {
  const { cpus, memoryMb, runtime } = site.facts;
  if (!usesContainers(driverOf(site))) return { cpus, memoryMb: memoryMb - HOST_RESERVE_MB };
  return { cpus: Math.min(cpus, runtime?.cpus ?? cpus), memoryMb: Math.min(memoryMb, runtime?.memoryMb ?? memoryMb) };
}

/** minikube cannot print a kubeconfig, but it can bring a copy of ours up to date, or fill an empty one. */
function kubeconfig(site: LocalCluster, activity: Activity): Promise<string> {
  return inScratchFolder(async (folder) => {
    const copy = join(folder, 'kubeconfig');
    await writeFile(copy, (await readText(kubeconfigPath(site.key))) ?? '', { mode: 0o600 });
    await runMinikube(site, ['update-context'], activity, { quiet: true, env: { KUBECONFIG: copy } });
    return readFile(copy, 'utf8');
  });
}

export const minikube: Distro = containerDistro({
  type: 'minikube',
  capabilities: { ingress: false, metricsServer: false, loadBalancer: false },
  volumePathInNodes: VOLUME_PATH,
  workers: ({ settings }) => settings.workers,
  configureNodes,
  kubeconfig,

  shape(site) {
    const { distroConfig, minikubeCpus, minikubeMemory, environment } = site.settings;
    if (distroConfig) {
      throw usageError(
        'bad-setting',
        '--distro-config does not apply to minikube, which has no configuration file.',
        'Leave it out. minikube takes any of its flags from a variable, such as MINIKUBE_DISK_SIZE.',
      );
    }
    return {
      MINIKUBE_DRIVER: driverOf(site),
      MINIKUBE_CPUS: minikubeCpus,
      MINIKUBE_MEMORY: minikubeMemory,
      '--environment': environment,
    };
  },

  async cautions(site) {
    const cautions: string[] = [];
    if (!site.settings.minikubeProfile && site.name !== DEFAULT_PROFILE && (await hasProfile(DEFAULT_PROFILE))) {
      cautions.push(
        `The profile ${DEFAULT_PROFILE} is left alone, and ${site.name} is made beside it. To use that one, where the PipeOps script would have put its agent, set MINIKUBE_PROFILE=${DEFAULT_PROFILE}.`,
      );
    }
    if (!usesContainers(driverOf(site))) {
      cautions.push(
        `With the ${driverOf(site)} driver, volumes live inside the virtual machine and go when it is deleted, even with --keep-data.`,
      );
    }
    return cautions;
  },

  async find(site, signal) {
    const profile = await readProfile(site, signal);
    if (!profile) return undefined;
    const { Driver = '', MountString, Nodes = [] } = profile.Config ?? {};
    const running = RUNNING.includes(profile.Status ?? '');
    return {
      state: running ? 'running' : 'stopped',
      workers: Nodes.filter(({ ControlPlane }) => !ControlPlane).length,
      marked: usesContainers(Driver) ? MountString === mountOf(site.key) : undefined,
      containers: running && usesContainers(Driver) ? nodeNames(profile) : [],
    };
  },

  async make(site, activity) {
    await saveProxy(site.key, await nodeProxy(site, activity.signal));
    const size = nodeSize(site.settings, site.facts, availableSize(site));
    await runMinikube(site, createArguments(site, size), activity);
    return undefined;
  },

  start: async (site, activity) => void (await runMinikube(site, startArguments(site), activity)),
  addWorker: async (site, activity) => void (await runMinikube(site, ['node', 'add'], activity)),
  importImage: async (site, archive, activity) => void (await runMinikube(site, ['image', 'load', archive], activity)),
  delete: async (site, activity) => void (await runMinikube(site, ['delete'], activity)),
});
