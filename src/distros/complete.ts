import { bareHost } from '../download/proxy.ts';
import { PINNED } from '../download/versions.ts';
import * as addresses from '../host/facts/addresses.ts';
import { type Family, familiesOf, familyOf, IP_FAMILIES, inFamily } from '../host/facts/families.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { nodeCgroupVersion } from '../preflight/checks/kernel.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';
import { K3S_RANGES } from './k3s/layout.ts';
import { K3S_IPV6_RANGES } from './k3s/network-options.ts';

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

/** 172.16.0.0/12 is tried from its end, because Docker allocates its networks from the start. */
function spareRanges(like: string): string[] {
  if (familyOf(like) === 'IPv6') {
    return ['fd00', 'fd10'].flatMap((first) =>
      series(44, 100).map((second) => like.replace(/^\w+:\w+/, `${first}:${second}`)),
    );
  }
  return [
    ...series(44, 200).map((second) => `10.${second}.0.0/16`),
    ...series(30, 10, -1).map((second) => `172.${second}.0.0/16`),
    ...series(18, 2).map((second) => `198.${second}.0.0/16`),
  ];
}

/** Fills in the settings that depend on the host. Values that were passed or saved are kept. */
export function completeSettings(type: DistroType, settings: Settings, facts: HostFacts): Settings {
  const families = familiesFor(type, settings, facts);
  return {
    ...settings,
    kubernetesVersion: settings.kubernetesVersion ?? settings[VERSION_SETTINGS[type]] ?? pinnedVersion(type, facts),
    ...ranges(type, settings, facts, families),
    ...(type === 'k3s' && {
      nodeName: settings.nodeName ?? nodeNameOf(facts.hostname),
      nodeIp: settings.nodeIp ?? chooseNodeIp(families, facts, interfaceToServer(settings, facts)),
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

/** The ranges are already fixed for a joining node, and for a k3s that is already installed. */
function isSettled(type: DistroType, { server }: Settings, { k3sRole }: HostFacts): boolean {
  return type === 'k3s' && !!(server || k3sRole);
}

/** Returns the cluster's IP families, the primary one first. The preflight checks report any conflicting setting. */
function familiesFor(type: DistroType, settings: Settings, facts: HostFacts): Family[] {
  const { podCidr, serviceCidr, ipFamily, nodeIp } = settings;
  if (type !== 'k3s') return IP_FAMILIES.ipv4;
  if (podCidr || serviceCidr) return familiesOf(podCidr || serviceCidr);
  const ofNode = nodeIp ? familiesOf(nodeIp) : [familyOfHost(facts)];
  // By default, k3s uses the IP family of the node's first address.
  if (isSettled(type, settings, facts)) return ofNode.slice(0, 1);
  return !ipFamily || (ipFamily === 'dual' && ofNode.length > 1) ? ofNode : IP_FAMILIES[ipFamily];
}

/** An IPv4 address without a default route, such as a VPN's, is ignored: pods would have no outbound connectivity. */
function familyOfHost(facts: HostFacts): Family {
  const has = addresses.nodeAddresses(facts).map(({ address }) => familyOf(address));
  const leadsOut = (family: Family): boolean =>
    has.includes(family) &&
    ![undefined, addresses.PLACEHOLDER_INTERFACE].includes(addresses.defaultRoute(facts, family)?.interface);
  return IP_FAMILIES.dual.find(leadsOut) ?? has[0] ?? 'IPv4';
}

function ranges(
  type: DistroType,
  settings: Settings,
  facts: HostFacts,
  families: Family[],
): Pick<Settings, 'podCidr' | 'serviceCidr'> {
  const used = addresses.usedRanges(facts).map(({ range }) => range);
  const firstFree = (preferred: string, other: string): string =>
    isSettled(type, settings, facts)
      ? preferred
      : ([preferred, ...spareRanges(preferred)].find(
          (range) => ![other, ...used].some((each) => addresses.overlap(range, each)),
        ) ?? preferred);
  const chosen = families.map((family) => {
    const usual = family === 'IPv4' ? DEFAULT_RANGES[type] : K3S_IPV6_RANGES;
    const pods =
      inFamily(settings.podCidr, family) ??
      firstFree(usual.pods, inFamily(settings.serviceCidr, family) ?? usual.services);
    return { pods, services: firstFree(usual.services, pods) };
  });
  return {
    podCidr: settings.podCidr ?? chosen.map(({ pods }) => pods).join(),
    serviceCidr: settings.serviceCidr ?? chosen.map(({ services }) => services).join(),
  };
}

function nodeNameOf(hostname: string): string {
  const labels = hostname.toLowerCase().split('.');
  const valid = labels.map((label) => label.replace(/[^a-z0-9]+$|^[^a-z0-9]+/g, '').replace(/[^a-z0-9-]/g, '-'));
  return valid.filter(Boolean).join('.') || 'localhost';
}

function interfaceToServer({ server }: Settings, facts: HostFacts): { interface?: string } {
  return (server && addresses.routeTo(bareHost(new URL(server).hostname), facts)) || {};
}

/** Chooses an address in each IP family. All are on one interface, because flannel uses only one. */
export function chooseNodeIp(
  families: Family[],
  facts: HostFacts,
  preferred: { interface?: string; address?: string },
): string | undefined {
  const usable = addresses.nodeAddresses(facts).filter(({ address }) => families.includes(familyOf(address)));
  const addressesOn = (name: string | undefined): string[] =>
    families.flatMap((family) => {
      const own = usable.filter((each) => each.interface === name && familyOf(each.address) === family);
      return (own.find((each) => each.address === preferred.address && !each.temporary) ?? own[0])?.address ?? [];
    });
  const onRoute = addressesOn(preferred.interface);
  const others = usable.map((each) => addressesOn(each.interface));
  const best = onRoute.length > 0 ? onRoute : (others.find(({ length }) => length === families.length) ?? others[0]);
  return best?.join();
}
