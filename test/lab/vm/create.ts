import { randomUUID } from 'node:crypto';
import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { hostLayers } from '../build/layers.ts';
import { dockerLayer } from '../build/system.ts';
import { claimNumber, mountRoot } from '../host/create.ts';
import type { Lab } from '../lab.ts';
import { slipwayBinary } from '../paths.ts';
import { quote } from '../process.ts';
import { checkName } from '../sandbox.ts';
import { vmLayers } from './layers.ts';
import { Vm, type VmOptions } from './vm.ts';

/** Boots a new VM on the lab's bridge. Like a host, it has the DNS name NAME.hosts.lab.test. */
export async function startVm(lab: Lab, name: string, options: VmOptions = {}) {
  const vm = new Vm(lab.bridge, checkName(name), claimNumber(lab.bridge), options, lab.settings);
  if (!mkdirSync(vm.directory, { recursive: true })) throw new Error(`The lab already has a VM named "${name}"`);

  const layers = [
    ...(options.docker ? [await dockerLayer()] : []),
    ...(await hostLayers()).slice(0, -1),
    ...(await vmLayers(options.packages)),
  ];
  const copies = Object.entries({ [vm.slipwayPath]: slipwayBinary, ...options.copies }).map(([path, from]) => {
    const target = quote(join('rootfs', path));
    return `if [ -d ${quote(from)} ]; then mkdir -p ${target}; else install -D /dev/null ${target}; fi
      mount --bind -o ro ${quote(from)} ${target}`;
  });
  const script = `cd ${quote(vm.directory)}
    ${mountRoot(layers)}
    echo ${name} >rootfs/etc/hostname
    printf '127.0.0.1 localhost\\n%s %s\\n' ${vm.address} ${name} >rootfs/etc/hosts
    echo ${randomUUID().replaceAll('-', '')} >rootfs/etc/machine-id
    printf '[Match]\\nName=eth0\\n[Network]\\nAddress=%s/24\\nGateway=10.77.0.1\\nLinkLocalAddressing=no\\n' ${vm.address} \\
      >rootfs/etc/systemd/network/eth0.network
    ssh-keygen -q -t ed25519 -N '' -f key
    install -D -m 600 key.pub rootfs/root/.ssh/authorized_keys
    cp rootfs/boot/vmlinuz-* vmlinuz
    cp rootfs/boot/initrd.img-* initrd
    ${copies.join('\n')}
    mkfs.ext4 -q -E lazy_journal_init=1 -d rootfs disk.raw 30G`;
  await lab.bridge.must(['unshare', '--mount', 'bash', '-ec', script]);
  await lab.dns.set(`${name}.hosts.lab.test`, vm.address);
  await vm.start();
  return vm;
}
