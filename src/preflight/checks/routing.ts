import { fail, pass, warn } from '../../engine/findings.ts';
import * as addresses from '../../host/facts/addresses.ts';
import { bootService } from '../boot-service.ts';
import { type Check, isFirstServer, mendable, type Situation, type Verdict } from '../check.ts';

export const defaultRoute: Check = ({ type, facts }) => {
  const id = 'network.default-route';
  if (type !== 'k3s' || facts.os !== 'linux') return undefined;
  const route = addresses.defaultRoute(facts);
  if (route) return pass(id, `The default route is through ${route.interface}.`);
  if (facts.network.hasIpv6DefaultRoute && !facts.network.addresses.some(({ address }) => addresses.isIpv4(address))) {
    return pass(id, 'The default route is over IPv6.');
  }
  const message = 'There is no default route, without which k3s does not start and Services cannot be reached.';
  return mendable('fail', id, message, bootService('slipway-default-route', facts));
};

function rangeVerdict(what: 'pod' | 'service', range: string, situation: Situation): Verdict {
  const { facts, present } = situation;
  const id = `network.${what}-range`;
  const isClusters = (used: addresses.UsedRange): boolean => addresses.CLUSTER_INTERFACE.test(used.interface ?? '');
  // host-gw routes the other nodes' pods through an ordinary interface.
  const isOwn = (used: addresses.UsedRange): boolean =>
    isClusters(used) || (used.what.startsWith('the route') && addresses.contains(range, used.range));
  const clashes = addresses
    .usedRanges(facts)
    .filter((used) => addresses.overlap(range, used.range) && !(present && isOwn(used)));
  const clash = clashes.find((used) => !isClusters(used)) ?? clashes[0];
  if (!clash) return pass(id, `The ${what} range ${range} is free.`);

  const message = `The ${what} range ${range} overlaps ${clash.what}, which this host would lose touch with.`;
  if (present) return warn(id, message, "Move that network: a cluster's ranges cannot be changed.");
  if (isClusters(clash)) {
    return fail(id, message, `If an earlier cluster left it, run \`sudo ip link delete ${clash.interface}\`.`);
  }
  return fail(
    id,
    message,
    !isFirstServer(situation)
      ? `The range is the server's. Move this host to another network, or make the cluster with another --${what}-cidr.`
      : `Give another --${what}-cidr, or leave it out (with --unset ${what}-cidr, if it is remembered) to get a free one.`,
  );
}

export const ranges: Check = (situation) => {
  const { podCidr, serviceCidr } = situation.settings;
  if (!podCidr || !serviceCidr) return undefined;
  const message = `The service range ${serviceCidr} overlaps the pod range ${podCidr}.`;
  return [
    rangeVerdict('pod', podCidr, situation),
    addresses.overlap(podCidr, serviceCidr)
      ? fail('network.service-range', message, 'Give another --service-cidr, or leave it out to get a free one.')
      : rangeVerdict('service', serviceCidr, situation),
  ];
};

export const nameServers: Check = ({ type, facts }) => {
  if (type !== 'k3s' || facts.os !== 'linux') return undefined;
  const file = addresses.podResolverFile(facts);
  if (file) return pass('network.dns', `Pods resolve outside names through the servers in ${file}.`);
  return warn(
    'network.dns',
    '/etc/resolv.conf names no server that a pod can reach, so k3s falls back to public DNS.',
    'To resolve private names, list their servers in a file, and name it as resolv-conf in --distro-config.',
  );
};
