import { constants } from 'node:fs';
import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { wantedBusybox } from '../../agent/supervisor.ts';
import { type Finding, fail, pass, warn } from '../../engine/findings.ts';
import { readDirectory } from '../../host/facts/directories.ts';
import { lineage } from '../../host/facts/kernel.ts';
import { type Machine, thisMachine } from '../../host/facts/machine.ts';
import type { Directory } from '../../host/facts/types.ts';
import { cacheDirectory, ROOT_CACHE } from '../../host/paths.ts';
import { type Check, isFirstServer, listed, type Situation } from '../check.ts';
import { otherSnapshotter } from './resources.ts';

const withoutOption = ({ path, mount }: Pick<Directory, 'path' | 'mount'>, option: string): string =>
  `Run \`sudo mount -o remount,${option} ${mount}\` and change /etc/fstab to match, or put ${path} on a separate mount`;

/** Returns the mount option that breaks something in this directory, the reason, and whether the failure is certain. */
function mountProblem(
  { use, options }: Directory,
  situation: Situation,
): [option: string, string, boolean] | undefined {
  const { present, settings, facts } = situation;
  if (options.includes('ro')) return ['ro', 'it must be writable', !present || !['binary', 'setup'].includes(use)];
  // An overlay mount has its own mount options. With the native snapshotter, containers get the options of the disk.
  const holdsRoots =
    use === 'images' && (situation.usersOptions?.snapshotter?.at(-1) ?? otherSnapshotter(facts)) === 'native';
  if (options.includes('noexec')) {
    if (use === 'binary') return ['noexec', 'k3s is run from there', true];
    if (use === 'programs') return ['noexec', 'k3s unpacks its binaries there', true];
    if (holdsRoots) return ['noexec', 'containers are run from there', true];
    if (use === 'volumes') return ['noexec', "no binary in a volume can run, such as Grafana's plugins", false];
    const isSupervised = settings.agent && !!wantedBusybox(settings) && isFirstServer(situation) && !present;
    if (use === 'pods') return ['noexec', "the agent's supervisor is run from an emptyDir volume there", isSupervised];
  }
  return holdsRoots && options.includes('nosuid') ? ['nosuid', 'setuid binaries in containers fail', false] : undefined;
}

const OPPOSITE: Record<string, string> = { ro: 'rw', noexec: 'exec', nosuid: 'suid' };

export const mountOptions: Check = (situation) => {
  const id = 'disk.mounts';
  const { type, facts, settings } = situation;
  if (type !== 'k3s' || !facts.directories) return undefined;
  const harmed = facts.directories.flatMap((directory) => {
    const harm = mountProblem(directory, situation);
    return harm ? { directory, option: harm[0], reason: harm[1], isSure: harm[2] } : [];
  });
  if (harmed.length === 0) return pass(id, 'No mount option conflicts with k3s.');
  return [...Map.groupBy(harmed, ({ directory, option }) => `${option} ${directory.mount}`).values()].map((group) => {
    const worst = group.find(({ isSure }) => isSure) ?? (group[0] as (typeof group)[number]);
    const { directory, option, reason, isSure } = worst;
    const others = group.filter((each) => each !== worst).map((each) => each.directory.path);
    const mounted = `which is mounted ${option === 'ro' ? 'read-only' : option}`;
    const also = others.length > 0 ? ` The same mount contains ${listed(others)}.` : '';
    const orMove = directory.path.startsWith(`${settings.dataDir}/`) ? ', or choose another --data-dir' : '';
    return (isSure ? fail : warn)(
      id,
      `${directory.path} is on ${directory.mount}, ${mounted}, and ${reason}.${also}`,
      `${withoutOption(directory, OPPOSITE[option] ?? '')}${orMove}.`,
    );
  });
};

export const permissions: Check = ({ type, facts, present }) => {
  const id = 'disk.permissions';
  if (type !== 'k3s' || !facts.directories) return undefined;
  // Only a check that runs as root sees the permissions that the install will have.
  const seen = facts.privilege === 'root' ? facts.directories : [];
  const blocked = seen.find(({ obstacle }) => obstacle);
  if (blocked)
    return fail(id, `${blocked.path} cannot be created: ${blocked.obstacle}.`, 'Replace that path with a directory.');
  const locked = seen.find(({ unwritable, options }) => unwritable && !options.includes('ro'))?.unwritable;
  if (locked) {
    const fix = `If \`lsattr -d ${locked}\` shows that it is immutable, run \`sudo chattr -i ${locked}\`.`;
    return (present ? warn : fail)(id, `Not even root may write to ${locked}.`, fix);
  }
  const open = facts.directories.find(({ use, openToOthers }) => openToOthers && ['binary', 'programs'].includes(use));
  if (!open) return undefined;
  return warn(
    id,
    `Root runs binaries from ${open.path}, and another user can replace them through ${open.openToOthers}.`,
    `Let only root write to ${open.openToOthers}${open.use === 'programs' ? ', or choose another --data-dir' : ''}.`,
  );
};

/**
 * Slipway runs Helm and the cluster tools from its download cache, unless they are on PATH. `needed` lists the tools
 * for this run.
 */
export function checkCache(needed: string[], asRoot: boolean, machine: Machine = thisMachine()): Finding[] {
  const id = 'disk.cache';
  const cache = readDirectory(machine, join(asRoot ? ROOT_CACHE : cacheDirectory(), 'downloads'));
  const lacking = needed.filter((tool) => !machine.has(tool));
  const orMove = asRoot || machine.isRoot ? '' : ', or set XDG_CACHE_HOME to another directory';
  if (cache.options.includes('noexec') && (lacking.length > 0 || !machine.has('helm'))) {
    const tools = listed(lacking.length > 0 ? lacking : ['helm']);
    const runs = lacking.length > 0 ? `Slipway runs ${tools} from there` : 'monitoring and apps run helm from there';
    const message = `${cache.path} is on ${cache.mount}, which is mounted noexec, and ${runs}.`;
    const fix = `${withoutOption(cache, 'exec')}, or install ${tools} on PATH${orMove}.`;
    return [(lacking.length > 0 ? fail : warn)(id, message, fix)];
  }
  // Root's cache is checked with k3s's directories. An unwritable cache may already contain everything that is needed.
  if (asRoot || lacking.length === 0 || !(cache.unwritable || cache.obstacle)) return [];
  const why = cache.options.includes('ro') ? `${cache.mount} is read-only` : `${cache.unwritable} is not writable`;
  const message = `Nothing can be downloaded to ${cache.path}: ${cache.obstacle ?? why}.`;
  return [(machine.list(cache.path).length > 0 ? warn : fail)(id, message, `Make it writable${orMove}.`)];
}

/**
 * etcd requires nearly every write to be synced within 10 ms. One slow write may be an outlier, so the median is used.
 */
const ETCD_SYNC_MS = 10;

export const syncLatency: Check = ({ probes: { syncMs }, settings }) => {
  const id = 'disk.latency';
  if (syncMs === undefined) return undefined;
  const takes = `A write to the disk of ${settings.dataDir} takes ${syncMs.toFixed(1)} ms to sync`;
  if (syncMs <= ETCD_SYNC_MS) return pass(id, `${takes}.`);
  const message = `${takes}. Above ${ETCD_SYNC_MS} ms, etcd may lose its leader and k3s restart.`;
  return warn(id, message, 'Choose a --data-dir on an SSD, and not on an SD card or a busy disk.');
};

/** Linux's O_TMPFILE creates a file without a name, so no file remains even if the run is killed. */
const UNNAMED = 0o20_000_000 | constants.O_DIRECTORY | constants.O_WRONLY;
/** About the size of one of etcd's log entries. */
const ENTRY_BYTES = 2_300;
const SAMPLES = 25;
const SAMPLE_FOR_MS = 500;

/** Returns undefined if this user or this file system cannot create an unnamed file. */
export async function measureSync(directory: string, machine: Machine = thisMachine()): Promise<number | undefined> {
  const file = await open(lineage(directory).find(machine.resolve) ?? '/', UNNAMED, 0o600).catch(() => undefined);
  if (!file) return undefined;
  try {
    const times: number[] = [];
    const end = performance.now() + SAMPLE_FOR_MS;
    do {
      await file.write(Buffer.alloc(ENTRY_BYTES));
      const started = performance.now();
      await file.datasync();
      times.push(performance.now() - started);
    } while (times.length < SAMPLES && performance.now() < end);
    return times.sort((a, b) => a - b)[Math.floor(times.length / 2)];
  } catch {
    // A separate check reports a full disk.
    return undefined;
  } finally {
    await file.close();
  }
}
