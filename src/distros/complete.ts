import { PINNED } from '../download/versions.ts';
import * as addresses from '../host/facts/addresses.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { nodeCgroupVersion } from '../preflight/checks/kernel.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';
import { K3S_RANGES } from './k3s/layout.ts';

const DEFAULT_RANGES: Record<DistroType, { pods: string; services: string }> = {
  k3s: K3S_RANGES,
  k3d: K3S_RANGES,
  kind: { pods: '10.244.0.0/16', services: '10.96.0.0/16' },
  minikube: { pods: '10.244.0.0/16', services: '10.96.0.0/12' },
};

/** Each distribution's own variable for the Kubernetes version. */
export const VERSION_SETTINGS = {
  k3s: 'k3sVersion',
  k3d: 'k3dK3sVersion',
  kind: 'kindKubernetesVersion',
  minikube: 'minikubeKubernetesVersion',
} as const satisfies Record<DistroType, keyof Settings>;

const series = (first: number, count: number, step = 1): number[] =>
  Array.from({ length: count }, (_, index) => first + index * step);

/** 172.16.0.0/12 is tried from its end, since Docker takes its networks from the start. */
const spareRanges = (): string[] => [
  ...series(44, 200).map((second) => `10.${second}.0.0/16`),
  ...series(30, 10, -1).map((second) => `172.${second}.0.0/16`),
  ...series(18, 2).map((second) => `198.${second}.0.0/16`),
];

/** Fills in what depends on the host. Whatever was given or remembered stays. */
export function completeSettings(type: DistroType, settings: Settings, facts: HostFacts): Settings {
  return {
    ...settings,
    kubernetesVersion: settings.kubernetesVersion ?? settings[VERSION_SETTINGS[type]] ?? pinnedVersion(type, facts),
    ...ranges(type, settings, facts),
    ...(type === 'k3s' && {
      nodeName: settings.nodeName ?? nodeNameOf(facts.hostname),
      nodeIp: settings.nodeIp ?? nodeIpOf(settings, facts),
    }),
  };
}

function pinnedVersion(type: DistroType, facts: HostFacts): string | undefined {
  const onV1 = nodeCgroupVersion(type, facts) === 1;
  const k3s = onV1 ? PINNED.k3sOnCgroupV1 : PINNED.k3s;
  if (type === 'k3s' || type === 'k3d') return k3s;
  if (type === 'kind') return /:(v[\d.]+)/.exec(onV1 ? PINNED.kindNodeImageOnCgroupV1 : PINNED.kindNodeImage)?.[1];
  return onV1 ? k3s.replace(/\+.*/, '') : PINNED.minikubeKubernetes;
}

function ranges(type: DistroType, settings: Settings, facts: HostFacts): Pick<Settings, 'podCidr' | 'serviceCidr'> {
  const { pods, services } = DEFAULT_RANGES[type];
  // A worker has no choice, and neither has a k3s that is already here.
  if (type === 'k3s' && (settings.server || facts.k3sRole)) {
    return { podCidr: settings.podCidr ?? pods, serviceCidr: settings.serviceCidr ?? services };
  }
  const used = addresses.usedRanges(facts).map(({ range }) => range);
  const firstFree = (preferred: string, other: string): string =>
    [preferred, ...spareRanges()].find((range) => ![other, ...used].some((each) => addresses.overlap(range, each))) ??
    preferred;
  const podCidr = settings.podCidr ?? firstFree(pods, settings.serviceCidr ?? services);
  return { podCidr, serviceCidr: settings.serviceCidr ?? firstFree(services, podCidr) };
}

function nodeNameOf(hostname: string): string {
  const labels = hostname.toLowerCase().split('.');
  const valid = labels.map((label) => label.replace(/[^a-z0-9]+$|^[^a-z0-9]+/g, '').replace(/[^a-z0-9-]/g, '-'));
  return valid.filter(Boolean).join('.') || 'localhost';
}

function nodeIpOf({ server }: Settings, facts: HostFacts): string | undefined {
  const usable = addresses.nodeAddresses(facts);
  const toServer = server ? addresses.routeTo(new URL(server).hostname, facts) : undefined;
  return (usable.find((each) => each.interface === toServer?.interface) ?? usable[0])?.address;
}
