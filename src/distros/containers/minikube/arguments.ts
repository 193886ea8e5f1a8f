import { volumeFolder } from '../../../host/paths.ts';
import type { Settings } from '../../../settings/table.ts';
import type { LocalCluster } from '../../distro.ts';
import { runtimeOf } from '../runtime.ts';

export const VOLUME_PATH = '/tmp/hostpath-provisioner';
/** A node binds this folder over VOLUME_PATH as it boots, which would hide a mount made there. */
const VOLUME_MOUNT = '/var/hostpath-provisioner';

export const driverOf = ({ settings, facts }: LocalCluster): string => settings.minikubeDriver ?? runtimeOf(facts);

export const usesContainers = (driver: string): boolean => driver === 'docker' || driver === 'podman';

export const mountOf = (key: string): string => `${volumeFolder(key)}:${VOLUME_MOUNT}`;

/** Enough for a profile that exists, which remembers the rest. */
export function startArguments({ facts }: LocalCluster): string[] {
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

export interface Size {
  cpus: number;
  memoryMb: number;
}

/** Below this minikube refuses to start. */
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
