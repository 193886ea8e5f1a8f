import type { Host } from '../../lab/host/host.ts';

/**
 * Lists the files, links, rules and units of a host. It includes logs and downloads, but not what the system itself
 * writes.
 */
export function footprint(host: Host) {
  // systemd may list a removed unit for some time.
  return host.must(`find /etc /usr/local /usr/libexec /var/lib /var/cache /var/log /root \\
      \\( -path /var/log/journal -o -path '/var/log/wtmp*' -o -path '/var/lib/wtmpdb*' -o -path '/var/lib/sudo*' -o -path /var/lib/systemd \\) -prune -o -print | sort
    ip -brief link | cut -d' ' -f1; iptables-save | grep '^-' || true
    systemctl list-units --all --plain --no-legend 'k3s*' | sed '/not-found *inactive/d'`);
}

export async function nodesOf(server: Host) {
  const { items } = JSON.parse(await server.kubectl(['get', 'nodes', '-o', 'json']));
  const describe = ({ metadata, spec, status }) => ({
    ready: status.conditions.some(({ type, status }) => type === 'Ready' && status === 'True'),
    version: status.nodeInfo.kubeletVersion,
    address: status.addresses.find(({ type }) => type === 'InternalIP').address,
    labels: metadata.labels,
    annotations: metadata.annotations,
    taints: spec.taints ?? [],
    cordoned: Boolean(spec.unschedulable),
  });
  return Object.fromEntries(items.map((node) => [node.metadata.name, describe(node)]));
}
