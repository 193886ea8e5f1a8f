import { fail, pass, warn } from '../../engine/findings.ts';
import { addressEntry, defaultRoute, nodeAddresses } from '../../host/facts/addresses.ts';
import {
  type Family,
  familiesOf,
  familyOf,
  IP_FAMILIES,
  inFamily,
  listOf,
  prefixOf,
} from '../../host/facts/families.ts';
import { bootService } from '../boot-service.ts';
import { type Check, isFirstServer, listed, mendable, type Situation } from '../check.ts';
import { raiseSysctls } from './kernel.ts';

type Fault = [message: string, fix: string];

const describe = (families: Family[]): string => (families.length > 1 ? listed(families) : `${families[0]} only`);

/** k3s exits if the IP families do not match, and systemd then restarts it forever. */
export const ipFamilies: Check = (situation) => {
  const id = 'network.families';
  const { podCidr, serviceCidr, ipFamily = 'ipv4' } = situation.settings;
  if (situation.type !== 'k3s') {
    if (ipFamily === 'ipv4' && !inFamily(`${podCidr},${serviceCidr}`, 'IPv6')) return undefined;
    const fix = 'Use --cluster-type k3s, or remove --ip-family and the IPv6 ranges.';
    return fail(id, `Slipway creates ${situation.type} clusters with IPv4 only.`, fix);
  }
  const fault = rangesFault(situation) ?? addressesFault(situation);
  if (fault) return fail(id, ...fault);
  return inFamily(podCidr, 'IPv6') ? pass(id, `The cluster has ${describe(familiesOf(podCidr))}.`) : undefined;
};

function rangesFault(situation: Situation): Fault | undefined {
  const { podCidr, serviceCidr, ipFamily } = situation.settings;
  const pods = familiesOf(podCidr);
  const isNew = isFirstServer(situation) && !situation.present;
  if (new Set(pods).size < pods.length || pods.join() !== familiesOf(serviceCidr).join()) {
    return [
      `The pod range ${podCidr} and the service range ${serviceCidr} must have the same IP families, once each and in the same order.`,
      'Use the same families in both, or pass only one range and Slipway chooses the other.',
    ];
  }
  if (ipFamily && IP_FAMILIES[ipFamily].join() !== pods.toSorted().join()) {
    return [
      `--ip-family is ${ipFamily}, but the pod range ${podCidr} is ${describe(pods)}.`,
      isNew
        ? 'Remove one of the two settings.'
        : "Remove --ip-family: a cluster's IP families cannot change after it is created.",
    ];
  }
  const [pods6, services6] = [inFamily(podCidr, 'IPv6'), inFamily(serviceCidr, 'IPv6')];
  if (!isNew || !pods6 || !services6) return undefined;
  const mask = nodeMaskSize(situation);
  if (prefixOf(pods6) < mask - 16 || prefixOf(pods6) > mask) {
    return [
      `Each node gets a /${mask} of the pod range, so Kubernetes accepts only a range from /${mask - 16} to /${mask}, but the range is ${pods6}.`,
      `Use a /${mask - 8}, or set node-cidr-mask-size-ipv6 in kube-controller-manager-arg to suit the range.`,
    ];
  }
  if (prefixOf(services6) >= 108) return undefined;
  return [`The service range ${services6} is larger than k3s supports.`, 'Use a /112.'];
}

function nodeMaskSize({ usersOptions }: Situation): number {
  const sizes = usersOptions?.['kube-controller-manager-arg']?.flatMap(
    (argument) => /^(?:--)?node-cidr-mask-size(?:-ipv6)?=(\d+)$/.exec(argument)?.[1] ?? [],
  );
  return Number(sizes?.at(-1) ?? 64);
}

export const hasOwnPlugin = ({ usersOptions }: Situation): boolean =>
  usersOptions?.['flannel-backend']?.at(-1) === 'none';

function addressesFault(situation: Situation): Fault | undefined {
  const {
    facts,
    settings: { podCidr, nodeIp },
  } = situation;
  const cluster = `The cluster has ${describe(familiesOf(podCidr))}`;
  const usable = nodeAddresses(facts);
  const own = addressEntry(listOf(nodeIp)[0], facts)?.interface;
  for (const family of usable.length > 0 ? familiesOf(podCidr) : []) {
    const offers = usable.filter(({ address }) => familyOf(address) === family);
    const beside = offers.find((each) => each.interface === own);
    const isDual = familiesOf(podCidr).length > 1;
    if (offers.length === 0 && !inFamily(nodeIp, family)) {
      const fix = `Give ${own ?? 'one of its interfaces'} an ${family} address, or create the cluster without ${family}.`;
      return [`${cluster}, but this host has no ${family} address that other nodes could reach.`, fix];
    }
    if (isDual && own && offers.length > 0 && !beside && !hasOwnPlugin(situation)) {
      const fix = `Give ${own} an ${family} address, or set --node-ip to the two addresses of another interface.`;
      return [`${cluster}, and flannel needs both on one interface, but ${own} has no ${family} address.`, fix];
    }
    if (!inFamily(nodeIp, family)) {
      const whole = familiesOf(podCidr).map((each) => inFamily(nodeIp, each) ?? (beside ?? offers[0])?.address);
      const fix = `Set --node-ip, or node-ip in your k3s configuration, to ${whole.join()}.`;
      return [`${cluster}, but the node's address, ${nodeIp}, has no ${family}.`, fix];
    }
  }
  return undefined;
}

/** k3s enables IPv6 forwarding, and the kernel then drops routes from router advertisements unless accept_ra is 2. */
export const routerAdvertisements: Check = ({ type, facts, settings: { podCidr } }) => {
  const id = 'network.accept-ra';
  if (type !== 'k3s' || !inFamily(podCidr, 'IPv6')) return undefined;
  const names = [...new Set(facts.network.routes.filter((route) => route.advertised).map((route) => route.interface))];
  if (names.length === 0) return undefined;
  const message = `A router advertises the IPv6 default route on ${listed(names)}, and the host would lose it when k3s turns forwarding on.`;
  const wanted = names.map((name) => [`net.ipv6.conf.${name.replaceAll('.', '/')}.accept_ra`, 2]);
  return mendable('fail', id, message, raiseSysctls(Object.fromEntries(wanted), facts.kernel?.sysctls ?? {}));
};

export const hasDefaultRoute: Check = ({ type, facts, settings: { serviceCidr } }) => {
  const id = 'network.default-route';
  if (type !== 'k3s' || facts.os !== 'linux') return undefined;
  const [family = 'IPv4'] = familiesOf(serviceCidr);
  const route = defaultRoute(facts, family);
  if (route) return pass(id, `The default route is through ${route.interface}.`);
  if (defaultRoute(facts, 'IPv4')) {
    const message = 'There is no IPv6 default route, so the host and pods on its network cannot reach IPv6 Services.';
    return warn(id, message, "Add one, or a route to the service range through the node's interface.");
  }
  const message = 'There is no default route, without which k3s does not start and Services cannot be reached.';
  return mendable('fail', id, message, bootService('slipway-default-route', facts));
};
