import { fail, pass, skip, warn } from '../../engine/findings.ts';
import { NETWORK_FILE_SYSTEM } from '../../host/facts/disks.ts';
import type { Disk, HostFacts } from '../../host/facts/types.ts';
import type { DistroType } from '../../settings/table/cluster.ts';
import { type Check, count, nodesVm, type Situation, size } from '../check.ts';
import { usesRuntime } from './platform.ts';

/** Returns the resources for the nodes: those of the runtime's VM if there is one, and otherwise this host's. */
function available({ type, facts }: Situation): { cpus: number; memoryMb: number; holder: string; more: string } {
  const vm = nodesVm(type, facts);
  return {
    cpus: vm?.cpus ?? facts.cpus,
    memoryMb: vm?.memoryMb ?? facts.memoryMb,
    holder: vm ? `${vm.program}'s VM` : 'this host',
    more: vm ? `Give ${vm.program}'s VM more in its settings` : 'Give the host more',
  };
}

export const cpus: Check = (situation) => {
  const { type } = situation;
  const { cpus, holder, more } = available(situation);
  const least = MINIMUM[type].cpus;
  if (cpus >= least) return pass('host.cpus', `${count(cpus, 'CPU')}.`);
  return fail('host.cpus', `${type} needs ${least} CPUs, and ${holder} has ${cpus}.`, `${more}, or use k3s or k3d.`);
};

export const memory: Check = (situation) => {
  const id = 'host.memory';
  const { type, role, monitoring } = situation;
  const { memoryMb, holder, more } = available(situation);
  const least = MINIMUM[type].memoryMb;
  if (memoryMb < least) {
    return fail(id, `${type} needs ${size(least)} of memory, and ${holder} has ${size(memoryMb)}.`, `${more}.`);
  }
  const advised = role === 'worker' ? least : SERVER_MEMORY_MB + (monitoring ? MONITORING.memoryMb : 0);
  if (memoryMb >= advised) return pass(id, `${size(memoryMb)} of memory.`);
  return warn(
    id,
    `${size(memoryMb)} of memory is low: a server${monitoring ? ' with monitoring' : ''} should have ${size(advised)}.`,
    monitoring ? `${more}, or use --no-monitoring.` : `${more}.`,
  );
};

/** The minimum resources for each type. Memory is slightly below the round number, because the kernel reserves some. */
export const MINIMUM: Record<DistroType, { cpus: number; memoryMb: number; diskMb: number }> = {
  k3s: { cpus: 1, memoryMb: 440, diskMb: 2048 },
  k3d: { cpus: 1, memoryMb: 900, diskMb: 4096 },
  kind: { cpus: 2, memoryMb: 1800, diskMb: 5120 },
  minikube: { cpus: 2, memoryMb: 1800, diskMb: 8192 },
};

/** What k3s advises for a server. */
const SERVER_MEMORY_MB = 1800;

/** The resources that monitoring needs in addition to the cluster's own. */
const MONITORING = { memoryMb: 1024, diskMb: 4096 };

/** With less free than this, k3s evicts pods. kind and minikube turn eviction off. */
const EVICTS_BELOW = 0.05;
/** With less free than this, the kubelet starts deleting images. */
const PRUNES_BELOW = 0.15;
const VOLUMES_MB = 2048;

function mainDisk({ type, facts: { disks }, settings }: Situation): Disk | undefined {
  return type === 'k3s' ? disks.data : usesRuntime(type, settings) ? disks.runtime : disks.volumes;
}

export const diskSpace: Check = (situation) => {
  const id = 'disk.space';
  const { type, present, monitoring } = situation;
  const disk = mainDisk(situation);
  if (!disk) return undefined;
  const { freeMb, totalMb } = disk;
  const where = disk.fsType === 'vm' ? "The disk of the runtime's VM" : `The disk of ${disk.path}`;
  if (freeMb === undefined || !totalMb) return skip(id, `${where} cannot be measured from here.`);

  const share = freeMb / totalMb;
  const has = `${where} has ${size(freeMb)} free (${Math.floor(share * 100)}%)`;
  const ways = [
    'Free some space',
    type === 'k3s' ? 'choose another disk with --data-dir' : `run \`${situation.facts.runtime?.program} system prune\``,
    ...(monitoring ? ['use --no-monitoring'] : []),
  ];
  const fix = `${ways.join(', or ')}.`;
  const neededMb = present ? 0 : MINIMUM[type].diskMb + (monitoring ? MONITORING.diskMb : 0);
  if (freeMb < neededMb) {
    return fail(id, `${has}, and ${type}${monitoring ? ' with monitoring' : ''} needs ${size(neededMb)}.`, fix);
  }
  if (['k3s', 'k3d'].includes(type) && (freeMb - neededMb) / totalMb < EVICTS_BELOW) {
    const enough = size(neededMb + totalMb * EVICTS_BELOW);
    return (present ? warn : fail)(id, `${has}. Pods are evicted below 5%, so ${type} needs ${enough}.`, fix);
  }
  return share < PRUNES_BELOW ? warn(id, `${has}, so it is nearly full.`, fix) : pass(id, `${has}.`);
};

/** The images of a bare cluster unpack into tens of thousands of files. */
const INODES = { least: 20_000, ample: 100_000 };

export const inodes: Check = (situation) => {
  const id = 'disk.inodes';
  const { path, inodes } = mainDisk(situation) ?? {};
  if (!inodes || (inodes.free >= INODES.ample && inodes.free / inodes.total >= EVICTS_BELOW)) return undefined;
  return (inodes.free < INODES.least && !situation.present ? fail : warn)(
    id,
    `The disk of ${path} has ${inodes.free} of ${inodes.total} inodes free, and every file of every image uses one.`,
    'Delete files that are not needed (`du --inodes -x` finds them), or use another disk.',
  );
};

export const volumeSpace: Check = (situation) => {
  const { mount, path, freeMb } = situation.facts.disks.volumes;
  // k3s keeps its volumes in root's state directory, which these facts describe only once Slipway is root.
  if (situation.type === 'k3s' && situation.facts.privilege === 'sudo') return undefined;
  if (freeMb === undefined || mount === mainDisk(situation)?.mount) return undefined;
  const has = `The disk of ${path}, where volumes are stored, has ${size(freeMb)} free.`;
  return freeMb < VOLUMES_MB ? warn('disk.volumes', has, 'Free some space there.') : pass('disk.volumes', has);
};

/** Returns the snapshotter for a data directory that does not support overlayfs. ZFS supports it from version 2.2. */
export function otherSnapshotter({ disks, kernel, tools }: HostFacts): string | undefined {
  const { fsType } = disks.data;
  const zfsIsOld = !/^(2\.([2-9]|\d\d)|[3-9]\.)/.test(kernel?.zfsVersion ?? '');
  if (fsType !== 'overlay' && !(fsType === 'zfs' && zfsIsOld)) return undefined;
  return tools.includes('fuse-overlayfs') ? 'fuse-overlayfs' : 'native';
}

export const fileSystem: Check = ({ type, facts, usersOptions, present }) => {
  const id = 'disk.filesystem';
  if (type !== 'k3s' || facts.os !== 'linux') return undefined;
  const { path, fsType, lacksFileTypes } = facts.disks.data;
  const fix = 'Choose a directory on a local ext4 or XFS disk with --data-dir.';
  if (NETWORK_FILE_SYSTEM.test(fsType)) {
    return fail(id, `${path} is on ${fsType}, a network file system, where containers cannot be mounted.`, fix);
  }
  if (/^(vfat|exfat|msdos|ntfs3?|fuseblk)$/.test(fsType)) {
    // An existing cluster may store its images elsewhere.
    return (present ? warn : fail)(
      id,
      `${path} is on ${fsType}, which does not support the links, owners and modes that images need.`,
      fix,
    );
  }
  const own = usersOptions?.snapshotter?.at(-1);
  const needsOverlay = (own ?? 'overlayfs') === 'overlayfs';
  if (lacksFileTypes && needsOverlay) {
    const message = `${path} is on XFS that was formatted with ftype=0, which does not support overlayfs.`;
    return fail(id, message, 'Choose a --data-dir on ext4, or on XFS formatted with `mkfs.xfs -n ftype=1`.');
  }
  if (needsOverlay && /^(ecryptfs|virtiofs|ceph|fuse(\..*)?)$/.test(fsType)) {
    return warn(id, `${path} is on ${fsType}, which may not support overlayfs.`, fix);
  }
  if (fsType === 'tmpfs') return warn(id, `${path} is in memory, so a reboot deletes the cluster.`, fix);
  const snapshotter = otherSnapshotter(facts);
  if (snapshotter && own === 'overlayfs')
    return fail(
      id,
      `${path} is on ${fsType}, which does not support the overlayfs snapshotter that k3s is configured with.`,
      fix,
    );
  if (!snapshotter || own) return pass(id, `${path} is on ${fsType}.`);
  return warn(
    id,
    `${path} is on ${fsType}, which does not support overlayfs, so k3s gets the slower ${snapshotter} snapshotter.`,
    fix,
  );
};
