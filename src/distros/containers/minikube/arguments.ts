import { volumeFolder } from '../../../host/paths.ts';
import type { Site } from '../../distro.ts';
import { runtimeOf } from '../runtime.ts';
import type { Size } from './size.ts';

export const VOLUME_PATH = '/tmp/hostpath-provisioner';
/** A node binds this folder over VOLUME_PATH as it boots, which would hide a mount made there. */
const VOLUME_MOUNT = '/var/hostpath-provisioner';

export const driverOf = ({ settings, facts }: Site): string => settings.minikubeDriver ?? runtimeOf(facts);

export const usesContainers = (driver: string): boolean => driver === 'docker' || driver === 'podman';

export const mountOf = (key: string): string => `${volumeFolder(key)}:${VOLUME_MOUNT}`;

/** Enough for a profile that exists, which remembers the rest. */
export function startArguments({ facts }: Site): string[] {
  // Pods may need the mirror or the proxy, which the nodes get only afterwards, so minikube must not wait for them.
  return ['start', '--interactive=false', '--wait=apiserver', ...(facts.privilege === 'root' ? ['--force'] : [])];
}

export function createArguments(site: Site, { cpus, memoryMb }: Size): string[] {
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
