import { readFile, writeFile } from 'node:fs/promises';
import { homedir } from 'node:os';
import { basename, join } from 'node:path';
import { findTool } from '../../download/tools.ts';
import { usageError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { exists, inScratchDirectory, readText } from '../../host/files.ts';
import { volumeDirectory } from '../../host/paths.ts';
import type { Settings } from '../../settings/table.ts';
import type { Distro, LocalCluster } from '../distro.ts';
import { containerDistro } from './container-distro.ts';
import { nodeProxy, PROXY_DROP_IN, proxyFile, saveProxy } from './proxy.ts';
import { CA_FILE, DEFAULT_HOSTS_IN_NODES, HOSTS_FILE, registryDirectory } from './registries.ts';
import { runtimeOf } from './runtime.ts';
import { kubeconfigPath, runTool, silently, type ToolOptions } from './tool.ts';

const VOLUME_PATH = '/tmp/hostpath-provisioner';
/** At boot, a node bind-mounts this directory over VOLUME_PATH, which would hide a mount at VOLUME_PATH. */
const VOLUME_MOUNT = '/var/hostpath-provisioner';
const RUNNING = ['OK', 'Running', 'HAppy', 'Degraded'];
/** minikube's own default, which the PipeOps script used. */
const DEFAULT_PROFILE = 'minikube';
/** What a virtual machine leaves to the host, as with minikube's own `--memory=max`. */
const HOST_RESERVE_MB = 1024;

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
        'Remove --distro-config. You can set any minikube flag with an environment variable, such as MINIKUBE_DISK_SIZE.',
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
        `The profile ${DEFAULT_PROFILE} is not changed, and ${site.name} is created next to it. To use the existing profile, where the PipeOps script would have installed its agent, set MINIKUBE_PROFILE=${DEFAULT_PROFILE}.`,
      );
    }
    if (!usesContainers(driverOf(site))) {
      cautions.push(
        `With the ${driverOf(site)} driver, volumes are stored inside the virtual machine and are deleted with it, even with --keep-data.`,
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
      isIdle: profile.Status === 'Stopped',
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

  start: (site, activity) => runMinikube(site, startArguments(site), activity),
  // Without this flag, minikube would remove the context from its kubeconfig.
  stop: (site, activity) => runMinikube(site, ['stop', '--keep-context-active'], activity),
  addWorker: (site, activity) => runMinikube(site, ['node', 'add'], activity),
  async removeWorker(site, node, activity) {
    const profile = await readProfile(site, activity.signal);
    if (profile && nodeNames(profile).includes(node)) await runMinikube(site, ['node', 'delete', node], activity);
  },
  importImage: (site, archive, activity) => runMinikube(site, ['image', 'load', archive], activity),
  delete: (site, activity) => runMinikube(site, ['delete'], activity),
});

/** On macOS the runtime's virtual machine is smaller than the host. */
function availableSize(site: LocalCluster): Size {
  const { cpus, memoryMb, runtime } = site.facts;
  if (!usesContainers(driverOf(site))) return { cpus, memoryMb: memoryMb - HOST_RESERVE_MB };
  return { cpus: Math.min(cpus, runtime?.cpus ?? cpus), memoryMb: Math.min(memoryMb, runtime?.memoryMb ?? memoryMb) };
}

/** minikube cannot print a kubeconfig, but it can update a copy of Slipway's file, or fill an empty file. */
function kubeconfig(site: LocalCluster, activity: Activity): Promise<string> {
  return inScratchDirectory(async (directory) => {
    const copy = join(directory, 'kubeconfig');
    await writeFile(copy, (await readText(kubeconfigPath(site.key))) ?? '', { mode: 0o600 });
    await runMinikube(site, ['update-context'], activity, { quiet: true, env: { KUBECONFIG: copy } });
    return readFile(copy, 'utf8');
  });
}

const driverOf = ({ settings, facts }: LocalCluster): string => settings.minikubeDriver ?? runtimeOf(facts);

const usesContainers = (driver: string): boolean => driver === 'docker' || driver === 'podman';

const mountOf = (key: string): string => `${volumeDirectory(key)}:${VOLUME_MOUNT}`;

/** These arguments are enough for an existing profile, which stores the other options. */
function startArguments({ facts }: LocalCluster): string[] {
  // Pods may need the mirror or the proxy, which the nodes get only afterwards, so minikube must not wait for them.
  return ['start', '--interactive=false', '--wait=apiserver', ...(facts.privilege === 'root' ? ['--force'] : [])];
}

export function createArguments(site: LocalCluster, { cpus, memoryMb }: Size): string[] {
  const { kubernetesVersion, workers = 0, nodeImage, podCidr, serviceCidr } = site.settings;
  const driver = driverOf(site);
  const flags = {
    driver,
    'container-runtime': 'containerd',
    'kubernetes-version': kubernetesVersion?.replace(/\+.*/, ''),
    nodes: 1 + workers,
    cpus,
    memory: `${memoryMb}mb`,
    'embed-certs': true,
    'service-cluster-ip-range': serviceCidr,
    'extra-config': podCidr && `kubeadm.pod-network-cidr=${podCidr}`,
    ...(usesContainers(driver) && { 'base-image': nodeImage, 'mount-string': mountOf(site.key) }),
  };
  const given = Object.entries(flags).filter(([, value]) => value !== undefined);
  return [...startArguments(site), ...given.map(([flag, value]) => `--${flag}=${value}`)];
}

interface Size {
  cpus: number;
  memoryMb: number;
}

/** minikube refuses to start with fewer resources than these. */
const LEAST: Size = { cpus: 2, memoryMb: 1800 };
const GIB = 1024;

const SHARES: Record<NonNullable<Settings['environment']>, (host: Size) => Size> = {
  dev: ({ cpus, memoryMb }) => ({ cpus: Math.min(cpus / 2, 8), memoryMb: Math.max(memoryMb * 0.45, 6 * GIB) }),
  staging: ({ cpus, memoryMb }) => ({ cpus: Math.max(cpus * 0.65, 4), memoryMb: Math.max(memoryMb * 0.6, 8 * GIB) }),
  production: ({ cpus, memoryMb }) => ({
    cpus: cpus > 4 ? cpus - 1 : cpus,
    memoryMb: Math.max(memoryMb * 0.75, 12 * GIB),
  }),
};

/** The size of each node. The nodes share the CPUs, and divide the memory; `available` caps both. */
export function nodeSize(settings: Settings, host: Size, available: Size): Size {
  const share = settings.environment ? SHARES[settings.environment](host) : host;
  const fit = (part: keyof Size, given: number | 'max' | undefined, nodes: number): number => {
    if (typeof given === 'number') return given;
    const total = given === 'max' ? available[part] : Math.min(share[part], available[part]);
    return Math.max(Math.floor(total / nodes), LEAST[part]);
  };
  return {
    cpus: fit('cpus', settings.minikubeCpus, 1),
    memoryMb: fit('memoryMb', settings.minikubeMemory, 1 + (settings.workers ?? 0)),
  };
}

interface Profile {
  Name: string;
  Status?: string;
  Config?: { Driver?: string; MountString?: string; Nodes?: { Name: string; ControlPlane: boolean }[] } | null;
}

function runMinikube(
  site: LocalCluster,
  args: string[],
  activity: Activity,
  options: ToolOptions = {},
): Promise<string> {
  const { runtime } = site.facts;
  const env = {
    // minikube would read these variables itself, unparsed. Slipway passes their parsed values as flags.
    MINIKUBE_DRIVER: undefined,
    MINIKUBE_CPUS: undefined,
    MINIKUBE_MEMORY: undefined,
    MINIKUBE_PROFILE: undefined,
    MINIKUBE_WANTUPDATENOTIFICATION: 'false',
    ...(runtime?.program === 'podman' && runtime.rootless && { MINIKUBE_ROOTLESS: 'true' }),
    ...options.env,
  };
  const end = args.includes('--') ? args.indexOf('--') : args.length;
  return runTool('minikube', site, args.toSpliced(end, 0, '-p', site.name), activity, { ...options, env });
}

function hasProfile(name: string): Promise<boolean> {
  const home = process.env.MINIKUBE_HOME || homedir();
  return exists(join(home, basename(home) === '.minikube' ? '' : '.minikube', 'profiles', name));
}

/** minikube is run only if the profile has a directory, because every minikube command writes to the user's home. */
async function readProfile(site: LocalCluster, signal: AbortSignal): Promise<Profile | undefined> {
  if (!(await hasProfile(site.name))) return undefined;
  if (!(await findTool('minikube', site.settings))) return { Name: site.name };
  const listed = await runMinikube(site, ['profile', 'list', '-o', 'json'], silently(signal), { quiet: true });
  const { valid, invalid } = JSON.parse(listed) as Record<'valid' | 'invalid', Profile[] | null>;
  return [...(valid ?? []), ...(invalid ?? [])].find(({ Name }) => Name === site.name);
}

/** Returns the profile's machine names, which are also the names of its containers and its Kubernetes nodes. */
function nodeNames({ Name: profile, Config }: Profile): string[] {
  return (Config?.Nodes ?? []).map(({ Name }) => (Name ? `${profile}-${Name}` : profile));
}

/** minikube's image has its own hosts file for Docker Hub, which would take precedence over the default one. */
const DOCKER_HUB_IN_NODES = '/etc/containerd/certs.d/docker.io';

/**
 * Configures the mirror, the CA and the proxy in containerd. minikube's own options affect only a node's Docker daemon,
 * and its directories for files and certificates would also affect all other profiles of this user.
 */
async function configureNodes(site: LocalCluster, activity: Activity, except: string[] = []): Promise<void> {
  const [ca, hosts] = [join(registryDirectory(site.key), CA_FILE), join(registryDirectory(site.key), HOSTS_FILE)];
  const candidates: [source: string, target: string][] = [
    [ca, `${DEFAULT_HOSTS_IN_NODES}/${CA_FILE}`],
    [hosts, `${DEFAULT_HOSTS_IN_NODES}/${HOSTS_FILE}`],
    [hosts, `${DOCKER_HUB_IN_NODES}/${HOSTS_FILE}`],
    [proxyFile(site.key), PROXY_DROP_IN],
  ];
  const present = await Promise.all(candidates.map(([source]) => exists(source)));
  const copies = candidates.filter((_, index) => present[index]);
  const profile = copies.length > 0 ? await readProfile(site, activity.signal) : undefined;

  for (const node of (profile ? nodeNames(profile) : []).filter((name) => !except.includes(name))) {
    activity.progress(`Configuring the container runtime of ${node}`);
    for (const [source, target] of copies) await runMinikube(site, ['cp', source, `${node}:${target}`], activity);
    if (copies.some(([, target]) => target === PROXY_DROP_IN)) {
      const restart = 'sudo systemctl daemon-reload && sudo systemctl restart containerd';
      await runMinikube(site, ['ssh', '-n', node, '--', restart], activity);
    }
  }
}
