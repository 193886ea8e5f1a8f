// Checks that this host's pods can work in the cluster. That needs more than reaching the join command's address.

import { once } from 'node:events';
import { connect } from 'node:net';
import { networkInterfaces } from 'node:os';
import { bareHost } from '../../../download/proxy.ts';
import { pollUntil, withTimeout } from '../../../engine/async.ts';
import { codeOf, SlipwayError } from '../../../engine/errors.ts';
import { type Finding, fail, isWaived, pass, warn } from '../../../engine/findings.ts';
import type { Step } from '../../../engine/plan.ts';
import { isOnLink, isPublic } from '../../../host/facts/addresses.ts';
import { familyOf, inFamily } from '../../../host/facts/families.ts';
import { listed } from '../../../preflight/check.ts';
import type { Settings } from '../../../settings/table.ts';
import type { LocalCluster } from '../../distro.ts';
import type { Role } from '../layout.ts';
import { dnsAddresses } from '../network-options.ts';
import type { Probed, ServerAddress } from './probe.ts';

const NETWORK = 'join.network';
const DNS_STEP = 'node.network';
/** This is longer than the 25 s between WireGuard's keepalive packets. */
const DNS_PATIENCE_MS = 45_000;

export function tunnelPorts(isWireguard: boolean, hasIpv6: boolean): string {
  return `UDP ${isWireguard ? `51820${hasIpv6 ? ' and 51821' : ''}` : '8472'}`;
}

/** A node uses the addresses that the servers advertise, both for the API and for its tunnel for logs. */
export function judgeServers(server: string, servers: ServerAddress[], role: Role): Finding[] {
  const id = 'join.servers';
  const lost = servers.filter(({ localAddress }) => !localAddress).map(({ address }) => address);
  if (servers.length === 0) return [];
  if (lost.length === 0)
    return [pass(id, `The servers are reachable at ${listed(servers.map(({ address }) => address))}.`)];
  const message = `The cluster tells its nodes to use ${listed(lost)}, but this host cannot reach the cluster there.`;
  if (lost.length < servers.length) return [warn(id, message, 'Start that server, or open its port to this host.')];
  const host = bareHost(new URL(server).hostname);
  const address = /^[\d.]+$|:/.test(host) ? host : 'ADDRESS';
  const fix =
    role === 'server'
      ? 'Servers must share one network. Open that port to this host, or join this host as a worker.'
      : `If this host is in another network, run \`slipway install --node-external-ip ${address} --wireguard\` on the server, and use the new join command. Otherwise open that port to this host.`;
  return [fail(id, `${message} Pods here would not reach the API, and their logs could not be read.`, fix)];
}

/** Checks whether the flannel backend can carry pod traffic over the route to the servers. */
export function judgePodNetwork(
  { settings, facts }: Pick<LocalCluster, 'settings' | 'facts'>,
  { podPeer: server, config }: Probed,
): Finding[] {
  const { FlannelBackend: backend, FlannelExternalIP: usesExternal } = config ?? {};
  if (!server || isOnLink(server, facts)) return [];
  const useWireguard =
    'Run `slipway install --wireguard` on each server and restart the nodes that have already joined, or join over a VPN.';
  if (backend === 'host-gw') {
    const message = `The cluster's host-gw backend needs all nodes in one subnet, but ${server} is in a different subnet than this host.`;
    return [fail(NETWORK, message, useWireguard)];
  }
  if (settings.nodeExternalIp && !usesExternal && backend === 'wireguard-native') {
    const message = 'Pod traffic will not use --node-external-ip, since the first server has none.';
    return [warn(NETWORK, message, 'Set one on the first server with `slipway install --node-external-ip`.')];
  }
  const own = inFamily(settings.nodeIp, familyOf(server));
  if (!own || isPublic(own) || !isPublic(server) || (settings.nodeExternalIp && usesExternal)) return [];
  const behindNat = `This host has the private address ${own}, so it probably reaches ${server} through NAT`;
  if (backend === 'vxlan') {
    const message = `${behindNat}, which the cluster's VXLAN cannot cross: pods here would have no DNS.`;
    return [fail(NETWORK, message, `${useWireguard} If there is no NAT between them, pass --skip-check ${NETWORK}.`)];
  }
  if (backend !== 'wireguard-native') return [];
  const message = `${behindNat}. Its pods will reach the servers' pods, but not those behind another NAT, and its metrics cannot be collected from outside.`;
  const ports = tunnelPorts(true, !!inFamily(settings.podCidr, 'IPv6'));
  const fix = `If you need those, forward ${ports} and TCP 10250 to this host, and pass --node-external-ip here and on the servers.`;
  return [warn(NETWORK, message, fix)];
}

/**
 * NAT between private networks and a provider's firewall cannot be detected in advance, so this connects to cluster
 * DNS.
 */
export function podNetworkStep({ settings, facts, receipt }: LocalCluster, probed: Probed): Step | undefined {
  const { podPeer: server, config } = probed;
  const isElsewhere =
    server && !isOnLink(server, facts) && config?.FlannelBackend !== 'none' && !config?.Disables?.coredns;
  const dns = config?.ClusterDNSs?.[0] ?? dnsAddresses(settings.serviceCidr)[0];
  if (!dns || isWaived(NETWORK, settings) || !(isElsewhere || receipt.isUnfinished(DNS_STEP))) return undefined;
  return {
    id: DNS_STEP,
    title: 'Reach cluster DNS over the pod network',
    bookkeeping: true,
    async apply({ signal, progress, warn }) {
      progress(`No response from ${dns} yet`);
      let outcome = '';
      const answers = async (): Promise<boolean> => {
        outcome = await dial(dns, signal);
        return outcome === 'connected';
      };
      await pollUntil(answers, withTimeout(DNS_PATIENCE_MS, signal), 500).catch(() => signal.throwIfAborted());
      // kube-proxy immediately rejects connections to a Service that has no pods.
      if (outcome === 'ECONNREFUSED') warn(NETWORK, 'Cluster DNS has no ready pod, so the pod network was not tested.');
      else if (outcome !== 'connected') throw noPodNetwork(settings, dns);
    },
  };
}

async function dial(host: string, signal: AbortSignal): Promise<string> {
  const socket = connect({ host, port: 53 });
  try {
    await once(socket, 'connect', { signal: withTimeout(2_000, signal) });
    return 'connected';
  } catch (error) {
    return String(codeOf(error));
  } finally {
    socket.on('error', () => {}).destroy();
  }
}

function noPodNetwork({ podCidr, nodeName, ...settings }: Settings, dns: string): SlipwayError {
  // The servers may have switched to WireGuard since this node saved its settings.
  const wireguard =
    settings.wireguard || Object.keys(networkInterfaces()).some((name) => name.startsWith('flannel-wg'));
  const open = `Open ${tunnelPorts(wireguard, !!inFamily(podCidr, 'IPv6'))} between the nodes.`;
  const nat = wireguard
    ? 'A server behind NAT needs --node-external-ip, and that port forwarded to it.'
    : 'If there is NAT between them, run `slipway install --wireguard` on each server, then restart k3s on the other nodes.';
  return new SlipwayError('join-no-pod-network', `${nodeName} has joined, but its pods cannot reach cluster DNS.`, {
    evidence: `No response from ${dns} on port 53 within ${DNS_PATIENCE_MS / 1000} s`,
    fix: `${open} ${nat} Then run the same command.`,
  });
}
