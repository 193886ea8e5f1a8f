import { isIP } from 'node:net';
import { API_PORT } from '../../distros/k3s/layout.ts';
import { bareHost } from '../../download/proxy.ts';
import { fail, pass, warn } from '../../engine/findings.ts';
import type { StepContext } from '../../engine/plan.ts';
import { commandFailed, commandLine, exec, run, which } from '../../host/exec.ts';
import { addressEntry, contains, isPublic, networkOf } from '../../host/facts/addresses.ts';
import {
  ANYWHERE,
  asRange,
  type Family,
  familiesOf,
  familyOf,
  inFamily,
  isAnywhere,
  listOf,
} from '../../host/facts/families.ts';
import { ETCD_PORTS, VXLAN_PORT, WIREGUARD_PORTS } from '../../host/facts/ports.ts';
import type { Firewall, Opening } from '../../host/facts/types.ts';
import { type Check, type Fix, listed, mendable, runsEtcd, type Situation, type Undo } from '../check.ts';

/** Returns the ranges of the other nodes. A public subnet is never included, because other people's hosts share it. */
function peers({ facts, settings: { nodeIp, server } }: Situation, family: Family): string[] {
  const own = addressEntry(inFamily(nodeIp, family), facts);
  const ranges: string[] = [];
  if (own && !isPublic(own.address)) {
    // Some clouds assign a single address without a subnet, and add a route for the private network.
    const alone = asRange(own.address);
    const routed = facts.network.routes.find(
      ({ to, interface: name }) =>
        name === own.interface && to !== alone && !isPublic(to.replace(/\/.*/, '')) && contains(to, own.address),
    );
    ranges.push(alone.endsWith(`/${own.prefix}`) && routed ? routed.to : networkOf(`${own.address}/${own.prefix}`));
  }
  const serverHost = server && bareHost(new URL(server).hostname);
  if (
    serverHost &&
    isIP(serverHost) &&
    familyOf(serverHost) === family &&
    !ranges.some((range) => contains(range, serverHost))
  ) {
    ranges.push(asRange(serverHost));
  }
  return ranges;
}

function neededOpenings(situation: Situation, family: Family): Opening[] {
  const { podCidr, serviceCidr, wireguard, publicAddress, nodeIp, nodeExternalIp } = situation.settings;
  const nodes = peers(situation, family);
  const open = (port: number, protocol: Opening['protocol'], sources: string[]): Opening[] =>
    sources.map((from) => ({ from, port, protocol }));
  const isRemote =
    nodes.length === 0 ||
    !!inFamily(nodeExternalIp, family) ||
    (!!publicAddress && !listOf(nodeIp).includes(publicAddress));
  const anywhere = [ANYWHERE[family]];
  // The API and WireGuard authenticate whoever connects. VXLAN does not, so it is never opened to all.
  const api = isRemote && (publicAddress || wireguard) ? anywhere : nodes;
  return [
    ...[podCidr, serviceCidr]
      .flatMap((ranges) => inFamily(ranges, family) ?? [])
      .map((range) => ({ from: networkOf(range) })),
    ...(situation.role === 'server' ? open(situation.apiPort ?? API_PORT, 'tcp', api) : []),
    ...(runsEtcd(situation) ? ETCD_PORTS : []).flatMap((port) => open(port, 'tcp', nodes)),
    ...open(10250, 'tcp', nodes),
    ...(wireguard ? open(WIREGUARD_PORTS[family], 'udp', isRemote ? anywhere : nodes) : open(VXLAN_PORT, 'udp', nodes)),
  ];
}

function covers(rule: Opening, needed: Opening): boolean {
  const fits = <T>(given: T | undefined, wanted: T | undefined): boolean => given === undefined || given === wanted;
  return contains(rule.from, needed.from) && fits(rule.port, needed.port) && fits(rule.protocol, needed.protocol);
}

export const firewall: Check = (situation) => {
  const id = 'network.firewall';
  const { type, facts, settings } = situation;
  if (type !== 'k3s' || facts.os !== 'linux') return undefined;
  if (facts.closingRule) {
    return warn(
      id,
      `iptables blocks traffic by default (${facts.closingRule}), and has no rule for k3s's ports. Other nodes, and pods, may not reach this host.`,
      `Accept all traffic from the pod range in INPUT and FORWARD, and from other nodes ${situation.apiPort ?? API_PORT}/tcp, 10250/tcp and ${settings.wireguard ? WIREGUARD_PORTS.IPv4 : VXLAN_PORT}/udp. Save the rules for the next boot.`,
    );
  }
  if (!facts.firewall) return pass(id, 'Neither ufw nor firewalld blocks traffic.');
  const { program, rules } = facts.firewall;
  const families = familiesOf(settings.podCidr);
  const needed = families.flatMap((family) => neededOpenings(situation, family));
  const remedy = (openings: Opening[]) =>
    openFirewall(program, openings, addressEntry(listOf(settings.nodeIp)[0], facts)?.interface);
  if (!rules) return warn(id, `${program} is active, and only root can read its rules.`, 'Run `sudo slipway check`.');

  // The first rule that matches decides.
  const ruleFor = (opening: Opening) => rules.find((rule) => covers(rule, opening));
  const denied = needed.filter((opening) => ruleFor(opening)?.allows === false);
  if (denied.length > 0) {
    const message = `One of your ${program} rules denies ${listed(denied.map(describeOpening))}, which k3s needs.`;
    return fail(id, message, 'Remove or narrow that rule. Slipway does not override it.');
  }
  const closed = needed.filter((opening) => !ruleFor(opening));
  if (closed.length > 0) {
    const message = `${program} is active and blocks traffic that k3s needs, so pods would not reach the API or DNS.`;
    return mendable('fail', id, message, remedy(closed));
  }
  if (families.every((family) => peers(situation, family).length > 0) || settings.wireguard)
    return pass(id, `${program} allows the cluster's traffic.`);
  return warn(
    id,
    `${program} allows traffic from this node's pods, but not from other nodes, since their addresses are not known.`,
    `Before a node joins, allow ${situation.apiPort ?? API_PORT}/tcp, 10250/tcp and 8472/udp from its address.`,
  );
};

function describeOpening({ from, port, protocol }: Opening): string {
  return `${port ? `${port}/${protocol}` : 'all traffic'} from ${isAnywhere(from) ? `anywhere${familyOf(from) === 'IPv6' ? ' over IPv6' : ''}` : from}`;
}

function openFirewall(program: Firewall['program'], openings: Opening[], nodeInterface = ''): Fix {
  const commands =
    program === 'ufw'
      ? openings.map((opening) => ['ufw', ...ufwRule(opening)])
      : [
          ...openings.map((each) => ['firewall-cmd', '--permanent', ...firewalldArgs('add', firewalldRule(each))]),
          ['firewall-cmd', '--reload'],
        ];
  return {
    does: `Allow in ${program}: ${listed(openings.map(describeOpening))}`,
    command: commands.map(commandLine).join(' && '),
    async apply(context) {
      for (const opening of openings) {
        await (program === 'ufw' ? addToUfw(opening, context) : addToFirewalld(opening, nodeInterface, context));
      }
    },
  };
}

function ufwRule({ from, port, protocol = 'tcp' }: Opening): string[] {
  return ['allow', 'from', from, 'to', 'any', ...(port ? ['port', String(port), 'proto', protocol] : [])];
}

async function addToUfw(opening: Opening, { receipt, signal }: StepContext): Promise<void> {
  const rule = ufwRule(opening);
  await receipt.record({ kind: 'ufw-rule', id: describeOpening(opening), scope: 'host', details: { rule } });
  await run(['ufw', ...rule, 'comment', 'slipway'], { signal });
}

export const undoUfwRule: Undo = {
  kind: 'ufw-rule',
  title: (rules) => `Remove from ufw: ${listed(rules)}`,
  async undo({ details = {} }, { signal }) {
    if (which('ufw')) await run(['ufw', 'delete', ...(details.rule as string[])], { signal });
  },
};

type FirewalldRule = { zone?: string; type: string; value: string };

function firewalldRule({ from, port, protocol }: Opening, zone?: string): FirewalldRule {
  if (!port) return { zone: 'trusted', type: 'source', value: from };
  const value = `rule family="${familyOf(from).toLowerCase()}" source address="${from}" port port="${port}" protocol="${protocol}" accept`;
  return { zone, type: 'rich-rule', value };
}

function firewalldArgs(verb: 'add' | 'remove', { zone, type, value }: FirewalldRule): string[] {
  return [...(zone ? [`--zone=${zone}`] : []), `--${verb}-${type}=${value}`];
}

/**
 * Adds the rule to both the permanent and the runtime configuration, because a reload would drop other runtime rules.
 */
async function addToFirewalld(opening: Opening, nodeInterface: string, context: StepContext): Promise<void> {
  const { receipt, signal } = context;
  const bound = await exec(['firewall-cmd', `--get-zone-of-interface=${nodeInterface}`], { signal });
  const zone = bound.code === 0 ? bound.stdout : await run(['firewall-cmd', '--get-default-zone'], { signal });
  const rule = firewalldRule(opening, zone.trim());
  await receipt.record({ kind: 'firewalld-rule', id: describeOpening(opening), scope: 'host', details: { rule } });
  // The permanent rule is added last, because the check reads the permanent rules.
  await run(['firewall-cmd', ...firewalldArgs('add', rule)], { signal });
  await run(['firewall-cmd', '--permanent', ...firewalldArgs('add', rule)], { signal });
}

const FIREWALLD_NOT_RUNNING = 252;

export const undoFirewalldRule: Undo = {
  kind: 'firewalld-rule',
  title: (rules) => `Remove from firewalld: ${listed(rules)}`,
  async undo({ details = {} }, { signal }) {
    if (!which('firewall-cmd')) return;
    const removal = firewalldArgs('remove', details.rule as FirewalldRule);
    const running = ['firewall-cmd', ...removal];
    const result = await exec(running, { signal });
    if (result.code !== 0 && result.code !== FIREWALLD_NOT_RUNNING) throw commandFailed(running, result);
    const saved = result.code === 0 ? ['firewall-cmd', '--permanent'] : ['firewall-offline-cmd'];
    await run([...saved, ...removal], { signal });
  },
};
