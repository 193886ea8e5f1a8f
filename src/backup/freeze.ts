// Holds still the pods that can write to some paths, by the kernel's cgroup freezer.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { basename, dirname, join, relative } from 'node:path';
import { pollUntil, withTimeout } from '../engine/async.ts';
import { messageOf, SlipwayError } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { signalGroup } from '../host/exec.ts';
import { isWithin, type Mount, mountOf, parseMounts } from '../host/facts/disks.ts';
import { readText, removeFile, resolveLinks } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';

/** The control files that a run has frozen. It is for a run that was killed together with its guard. */
const NOTE = '/run/slipway/frozen';
const FREEZE_WITHIN_MS = 5_000;
const HEARTBEAT_MS = 1_000;
/** A pod's cgroup, as the kubelet names it with either of its drivers, or a container's where their drivers differ. */
const POD_GROUP = /^.*?\/kubepods.*?[/-]pod[0-9a-f_-]{32,36}(\.slice(:[^/]+)?)?(?=\/|$)/;

/** By the name of the control file: cgroup v1's, and v2's. */
const FREEZERS = {
  'freezer.state': { freeze: 'FROZEN', thaw: 'THAWED', stateFile: 'freezer.state', frozen: /^FROZEN/ },
  'cgroup.freeze': { freeze: '1', thaw: '0', stateFile: 'cgroup.events', frozen: /^frozen 1/m },
};
const freezerOf = (file: string) => FREEZERS[basename(file) as keyof typeof FREEZERS];

/**
 * Thaws the pods when Slipway dies, or sends no dot for 10 s. It first kills the reader, which must not go on to read
 * files that change again. It leaves Slipway's cgroup, since systemd kills all of that at once.
 */
const GUARD = `trap '' HUP INT TERM PIPE
for top in /sys/fs/cgroup/init.scope /sys/fs/cgroup /sys/fs/cgroup/systemd /sys/fs/cgroup/unified; do
  [ ! -e $top/cgroup.procs ] || echo $$ >$top/cgroup.procs
done
reader=$1 thaw=$2; shift 2
echo ready
while sign=$(timeout -s KILL 10 head -c 1); [ "$sign" = . ]; do :; done
[ "$sign" = x ] && exit
[ -z "$reader" ] || kill -s KILL -- "-$reader"
for file; do echo "$thaw" >"$file"; done`;

/** The processes of each pod, by the pod's control file. */
type Writers = Map<string, string[]>;

/** Empty for a process or a cgroup that has gone. */
function read(path: string): string {
  try {
    return readFileSync(path, 'utf8');
  } catch {
    return '';
  }
}

const mountsOf = (pid: string): Mount[] => parseMounts(read(`/proc/${pid}/mountinfo`));

/** It asks the kernel and not the API, so it works on a worker, and beside a k3s that is down. */
async function findWriters(paths: string[]): Promise<Writers> {
  const mounts = mountsOf('self');
  const places: Pick<Mount, 'device' | 'root'>[] = [];
  for (const given of paths) {
    const path = join(await resolveLinks(dirname(given)), basename(given));
    const holder = mountOf(path, mounts);
    if (holder) places.push({ device: holder.device, root: join(holder.root, relative(holder.path, path)) });
    places.push(...mounts.filter((mount) => isWithin(mount.path, path)));
  }
  const reaches = ({ device, root, options }: Mount): boolean =>
    options.includes('rw') &&
    places.some((place) => place.device === device && (isWithin(root, place.root) || isWithin(place.root, root)));

  const v1 = mounts.find(({ fsType, path }) => fsType === 'cgroup' && /\bfreezer\b/.test(basename(path)));
  const top = (v1 ?? mounts.find(({ fsType }) => fsType === 'cgroup2'))?.path ?? '/sys/fs/cgroup';
  const groupOf = (pid: string): string =>
    (v1 ? /^\d+:[^:]*freezer[^:]*:(.*)/m : /^0::(.*)/m).exec(read(`/proc/${pid}/cgroup`))?.[1] ?? '';
  const podOf = (group: string): string | undefined => POD_GROUP.exec(group)?.[0];
  const ownPod = podOf(groupOf('self'));
  const pids = readdirSync('/proc').filter((name) => /^\d+$/.test(name));
  const writers: Writers = new Map();
  for (const [group, members] of Map.groupBy(pids, groupOf)) {
    const pod = podOf(group);
    if (!pod || pod === ownPod) continue;
    // A container's processes share its mounts, but one that is ending shows none.
    const seen = members.reduce<Mount[]>((found, pid) => (found[0] ? found : mountsOf(pid)), []);
    if (!seen.some(reaches)) continue;
    const file = join(top, pod, v1 ? 'freezer.state' : 'cgroup.freeze');
    writers.set(file, [...(writers.get(file) ?? []), ...members]);
  }
  return writers;
}

/** The inodes that pods can write through memory. Such a write need not change the file's times. */
export async function findMappedFiles(paths: string[]): Promise<number[]> {
  return mappedBy(await findWriters(paths));
}

function mappedBy(writers: Writers): number[] {
  const inodes = [...writers.values()]
    .flat()
    .flatMap((pid) => [...read(`/proc/${pid}/maps`).matchAll(/^\S+ .w.s \S+ \S+ (\d+)/gm)].map(([, inode]) => inode));
  return [...new Set(inodes)].map(Number);
}

export interface Freeze {
  /** How many pods were frozen. */
  pods: number;
  ms: number;
  /** The time from which they were all still. */
  at: number;
  mapped: number[];
}

interface Freezing {
  paths: string[];
  limitMs?: number;
  /** The process group that reads the paths, which is killed before an early thaw. */
  reader?: number;
  /** A sentence on what takes long to read, for the error at the limit. */
  burden?: string;
  signal: AbortSignal;
}

/** Returns only if no pod could write to the paths while `work` ran. The pods run again however it ends. */
export async function whileFrozen(
  { paths, limitMs, reader, burden, signal }: Freezing,
  work: (signal: AbortSignal, pods: number) => Promise<void>,
): Promise<Freeze> {
  const writers = await findWriters(paths);
  // A pod that someone else has frozen is theirs to thaw.
  const files = [...writers.keys()].filter((file) => !isFrozen(file));
  const release = files.length > 0 ? await startGuard(files, reader) : undefined;
  const deadline = release && limitMs ? withTimeout(limitMs, signal) : signal;
  const started = performance.now();
  try {
    await freeze(files, deadline);
    const at = Date.now();
    // The maps are read beside the work, so that they do not lengthen the freeze.
    const [, mapped] = await Promise.all([work(deadline, files.length), (async () => mappedBy(writers))()]);
    if (![...(await findWriters(paths)).keys()].every(isFrozen)) throw unsteady('A pod was started or thawed');
    return { pods: files.length, ms: release ? Math.round(performance.now() - started) : 0, at, mapped };
  } catch (error) {
    signalGroup(reader, 'SIGKILL');
    throw deadline.aborted && !signal.aborted ? tooLong(limitMs ?? 0, burden) : error;
  } finally {
    await release?.();
  }
}

export function unsteady(what: string): SlipwayError {
  return new SlipwayError('volumes-unsteady', `${what} while the volumes were read, so no backup was made.`, {
    fix: 'Run the same command when fewer pods with volumes are starting.',
  });
}

function tooLong(limitMs: number, burden?: string): SlipwayError {
  const message = `The last changes to the volumes could not be read within ${limitMs / 1000} s. The pods run again, and no backup was made.`;
  return new SlipwayError('freeze-too-long', burden ? `${message} ${burden}` : message, {
    fix: "Allow longer with --max-freeze, or back up when less is written. For a schedule, add --max-freeze to its `slipway backup --schedule` command. A freeze that outlasts a pod's liveness probe restarts it.",
  });
}

function isFrozen(file: string): boolean {
  const { stateFile, frozen } = freezerOf(file);
  return frozen.test(read(join(dirname(file), stateFile)));
}

async function freeze(files: string[], signal: AbortSignal): Promise<void> {
  const deadline = withTimeout(FREEZE_WITHIN_MS, signal);
  let left = files;
  const areFrozen = async (): Promise<boolean> => {
    // cgroup v1 has to be told again while a process forks.
    left = left.filter((file) => control(file, 'freeze') && !isFrozen(file));
    return left.length === 0;
  };
  await pollUntil(areFrozen, deadline, 2).catch((error) => {
    signal.throwIfAborted();
    throw cannotFreeze(
      deadline.aborted ? `A process did not stop in ${left.map(dirname).join(', ')}` : messageOf(error),
    );
  });
  log(`froze ${files.map(dirname).join(', ') || 'no pod'}`);
}

function cannotFreeze(evidence: string): SlipwayError {
  return new SlipwayError(
    'freeze-failed',
    'The pods that write to volumes could not be frozen, so no backup was made.',
    {
      evidence,
      fix: 'Look for a pod that waits for a dead disk or mount. cgroup v2 can freeze from Linux 5.2. --no-with-volumes needs no freeze.',
    },
  );
}

/** False for a pod that has gone. */
function control(file: string, order: 'freeze' | 'thaw'): boolean {
  try {
    writeFileSync(file, freezerOf(file)[order], { flag: 'r+' });
    return true;
  } catch (error) {
    if (order === 'freeze' && existsSync(dirname(file))) throw error;
    log(`${order} ${file}: ${messageOf(error)}`);
    return false;
  }
}

/** Returns the function that thaws the pods and ends the guard. */
async function startGuard(files: string[], reader: number | undefined): Promise<() => Promise<void>> {
  writeFileSync(NOTE, files.join('\n'));
  const words = [`${reader ?? ''}`, freezerOf(files[0] ?? '').thaw, ...files];
  const guard = spawn('/bin/sh', ['-c', GUARD, 'sh', ...words], {
    stdio: ['pipe', 'pipe', 'ignore'],
    detached: true,
    cwd: '/',
    env: { PATH: process.env.PATH },
  });
  guard.stdin.on('error', () => {});
  const ended = once(guard, 'exit').then(
    () => false,
    () => false,
  );
  if (!(await Promise.race([once(guard.stdout, 'data'), ended])))
    throw cannotFreeze('The process that thaws them if Slipway is killed did not start.');
  const heartbeat = setInterval(() => guard.stdin.write('.'), HEARTBEAT_MS);
  return async () => {
    clearInterval(heartbeat);
    for (const file of files) control(file, 'thaw');
    log('thawed the pods');
    guard.stdin.end('x');
    await removeFile(NOTE);
  };
}

export async function thawLeftovers(): Promise<void> {
  const note = isRoot() ? await readText(NOTE) : undefined;
  if (note === undefined) return;
  for (const file of note.split('\n').filter(Boolean)) control(file, 'thaw');
  await removeFile(NOTE);
}
