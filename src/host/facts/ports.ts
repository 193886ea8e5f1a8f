import { type Machine, rows } from './machine.ts';
import type { Listener } from './types.ts';

/** The state of a listening socket in /proc/net. */
const LISTENING = { tcp: '0A', udp: '07' } as const;

/** What listens on these ports, over IPv4 or IPv6. */
export function readListeners(machine: Machine, ports: number[]): Listener[] {
  const sockets = (['tcp', 'udp'] as const).flatMap((protocol) =>
    [protocol, `${protocol}6`]
      .flatMap((table) => rows(machine.read(`/proc/net/${table}`)))
      .filter(([, , , state]) => state === LISTENING[protocol])
      .map((row) => ({ protocol, port: Number.parseInt(row[1]?.split(':')[1] ?? '', 16), link: `socket:[${row[9]}]` }))
      .filter(({ port }) => ports.includes(port)),
  );
  const holders = findSocketOwners(machine, new Set(sockets.map(({ link }) => link)));
  return sockets.map(({ link, ...listener }) => {
    const pid = holders.get(link);
    return pid ? { ...listener, owner: describeProcess(machine, pid) } : listener;
  });
}

function findSocketOwners(machine: Machine, links: Set<string>): Map<string, number> {
  const holders = new Map<string, number>();
  const pids = links.size > 0 ? machine.list('/proc').map(Number).filter(Boolean) : [];
  for (const pid of pids.sort((a, b) => a - b)) {
    for (const descriptor of machine.list(`/proc/${pid}/fd`)) {
      const link = machine.linkTarget(`/proc/${pid}/fd/${descriptor}`) ?? '';
      if (links.has(link) && !holders.has(link)) holders.set(link, pid);
      if (holders.size === links.size) return holders;
    }
  }
  return holders;
}

function describeProcess(machine: Machine, pid: number): Listener['owner'] {
  return {
    pid,
    name: machine.read(`/proc/${pid}/comm`)?.trim() ?? 'a process',
    unit: /\/system\.slice\/(?:.*\/)?([^/\n]+\.service)$/m.exec(machine.read(`/proc/${pid}/cgroup`) ?? '')?.[1],
  };
}

/** The TCP ports that k3s listens on. */
export const WORKER_PORTS = [6444, 10010, 10248, 10249, 10250, 10256];
export const SERVER_PORTS = [6443, ...WORKER_PORTS, 10257, 10258, 10259];
export const ETCD_PORTS = [2379, 2380];
export const ETCD_LOCAL_PORTS = [2381, 2382];
/** The ingress uses these ports through NAT rules, so a process that already listens on them gets no error. */
export const INGRESS_PORTS = [80, 443];
/** Traefik's node ports in a cluster without a load balancer. The search for free host ports also starts here. */
export const INGRESS_NODE_PORTS = { http: 30080, https: 30443 } as const;
export const VXLAN_PORT = 8472;
export const WIREGUARD_PORTS = { IPv4: 51820, IPv6: 51821 } as const;
