// This node's identity, and the host conditions under which k3s refuses to start.
import { randomBytes } from 'node:crypto';
import { mkdirSync, statfsSync } from 'node:fs';
import { isIP } from 'node:net';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { run } from './children.ts';
import { commaList } from './config.ts';
import { readIfThere, readOrCreate } from './files.ts';

const ip = (family, ...args) => JSON.parse(run('ip', ['-j', `-${family}`, ...args]));

export const interfaceAddress = (name, family) =>
  ip(family, 'addr')
    .find(({ ifname }) => ifname === name)
    ?.addr_info.find(({ scope }) => family === 4 || scope === 'global')?.local;

export function identify({ flags }) {
  const routed = [4, 6].map((family) => ip(family, 'route', 'show', 'default')[0]?.dev);
  const device = flags['flannel-iface'] || routed[0] || routed[1];
  if (!device) throw new Error('no default routes found in "/proc/net/route" or "/proc/net/ipv6_route"');
  const given = commaList(flags['node-ip']).filter(Boolean);
  const invalid = given.find((address) => !isIP(address));
  if (invalid) throw new Error(`invalid node-ip: invalid ip format '${invalid}'`);
  const found = [4, 6].flatMap((family) => interfaceAddress(device, family) ?? []);
  if (!found.length) throw new Error(`unable to find interface ${device}, or it has no global unicast address`);
  const ips = given.length ? given : found;
  const random = (file, bytes) => readOrCreate(`/etc/rancher/node/${file}`, () => randomBytes(bytes).toString('hex'));
  const suffix = flags['with-node-id'] ? `-${random('id', 4)}` : '';
  return {
    name: (flags['node-name'] || hostname()).toLowerCase() + suffix,
    password: random('password', 16),
    ip: ips[0],
    ips,
    externalIps: commaList(flags['node-external-ip']).filter(Boolean),
    device,
  };
}

const NO_OVERLAY_ON = { overlayfs: 0x794c7630, nfs: 0x6969 };

export function checkHost({ data, flags }) {
  const controllers = readIfThere('/sys/fs/cgroup/cgroup.controllers')?.trim().split(' ');
  for (const name of ['cpu', 'cpuset', 'memory']) {
    if (controllers && !controllers.includes(name)) throw new Error(`failed to find ${name} cgroup (v2)`);
  }
  const root = join(data, 'agent/containerd');
  mkdirSync(root, { recursive: true });
  const snapshotter = flags.snapshotter ?? 'overlayfs';
  if (snapshotter === 'overlayfs' && Object.values(NO_OVERLAY_ON).includes(statfsSync(root).type)) {
    throw new Error(`"overlayfs" snapshotter cannot be enabled for "${root}", try using "fuse-overlayfs" or "native"`);
  }
}
