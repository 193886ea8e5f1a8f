import { randomUUID } from 'node:crypto';
import { existsSync, mkdirSync, readdirSync } from 'node:fs';
import { readFile, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { hostLayers } from '../build/layers.ts';
import { dockerLayer } from '../build/system.ts';
import { slipwayBinary } from '../paths.ts';
import { quote } from '../process.ts';
import { checkName, type Sandbox } from '../sandbox.ts';
import { Host, type HostRecord } from './host.ts';
import { type HostOptions, realDirectories, runtimeSpec } from './spec.ts';

/** Returns the next unused last byte of an address. Creating a directory reserves it, also against other processes. */
export function claimNumber(sandbox: Sandbox) {
  for (let number = 11; number < 255; number++) {
    if (mkdirSync(join(sandbox.directory, 'addresses', String(number)), { recursive: true })) return number;
  }
  throw new Error('This lab has used up its addresses');
}

/**
 * Returns the script that mounts `layers` at ./rootfs. Since util-linux 2.39, mount prefers a system call that
 * truncates an option at 256 bytes. "volatile" prevents an unmount, or an fsync in a host, from flushing this machine's
 * whole disk.
 */
export function mountRoot(layers: string[]) {
  const options = `lowerdir=${layers.join(':')},upperdir=upper,workdir=work,volatile`;
  return `mkdir upper work rootfs
    LIBMOUNT_FORCE_MOUNT2=always mount -t overlay overlay -o ${quote(options)} rootfs`;
}

/** Creates a host's disk. The host is still powered off. */
export async function createHost(sandbox: Sandbox, name: string, options: HostOptions, settings = {}) {
  const record: HostRecord = { name: checkName(name), number: claimNumber(sandbox), options };
  const host = new Host(sandbox, record, settings);
  if (!mkdirSync(host.directory, { recursive: true })) throw new Error(`The lab already has a host named "${name}"`);
  mkdirSync(dirname(slipwayBinary), { recursive: true });

  const layers = [...(options.docker ? [await dockerLayer()] : []), ...(await hostLayers())];
  const hostname = options.hostname ?? name;
  await writeFile(join(host.directory, 'host.json'), JSON.stringify(record));
  await writeFile(
    join(host.directory, 'config.json'),
    JSON.stringify(runtimeSpec(sandbox.name, name, host.directory, options)),
  );
  await sandbox.must(`cd ${quote(host.directory)}
    ${mountRoot(layers)}
    mkdir disk
    cd rootfs
    cp -a ${realDirectories.join(' ')} ../disk/
    echo ${quote(hostname)} >etc/hostname
    printf '127.0.0.1 localhost\\n%s %s\\n' ${host.address} ${quote(hostname)} >etc/hosts
    echo ${randomUUID().replaceAll('-', '')} >etc/machine-id`);
  return host;
}

export async function findHosts(sandbox: Sandbox, settings: Record<string, string>) {
  const directory = join(sandbox.directory, 'hosts');
  const load = async (name: string) =>
    new Host(sandbox, JSON.parse(await readFile(join(directory, name, 'host.json'), 'utf8')), settings);
  return Promise.all((existsSync(directory) ? readdirSync(directory) : []).map(load));
}
