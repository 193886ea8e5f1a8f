// Who this node is, and the host conditions under which k3s gives up.
import { randomBytes } from 'node:crypto';
import { mkdirSync, statfsSync } from 'node:fs';
import { isIP } from 'node:net';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { run } from './children.ts';
import { commaList } from './config.ts';
import { readIfThere, readOrCreate } from './files.ts';

const ip = (...args) => JSON.parse(run('ip', ['-j', '-4', ...args]));

function interfaceAddress(name) {
  const address = ip('addr').find(({ ifname }) => ifname === name)?.addr_info[0]?.local;
  if (!address) throw new Error(`unable to find interface ${name}, or it has no global unicast address`);
  return address;
}

export function identify({ flags }) {
  const device = flags['flannel-iface'] || ip('route', 'show', 'default')[0]?.dev;
  if (!device) throw new Error('no default routes found in "/proc/net/route" or "/proc/net/ipv6_route"');
  const [given] = commaList(flags['node-ip']);
  if (given && !isIP(given)) throw new Error(`invalid node-ip: invalid ip format '${given}'`);
  const deviceAddress = interfaceAddress(device);
  const random = (file, bytes) => readOrCreate(`/etc/rancher/node/${file}`, () => randomBytes(bytes).toString('hex'));
  const suffix = flags['with-node-id'] ? `-${random('id', 4)}` : '';
  return {
    name: (flags['node-name'] || hostname()).toLowerCase() + suffix,
    password: random('password', 16),
    ip: given || deviceAddress,
    externalIp: commaList(flags['node-external-ip'])[0],
    device,
    deviceAddress,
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
