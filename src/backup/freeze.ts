// Uses the kernel's cgroup freezer to freeze the pods that can write to given paths.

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

/**
 * Lists the control files that a run has frozen, so that they can be thawed if the run and its guard are both killed.
 */
const NOTE = '/run/slipway/frozen';
const FREEZE_WITHIN_MS = 5_000;
const HEARTBEAT_MS = 1_000;
/**
 * Matches a pod's cgroup under either of the kubelet's cgroup drivers, or a container's cgroup if the kubelet and the
 * runtime use different drivers.
 */
const POD_GROUP = /^.*?\/kubepods.*?[/-]pod[0-9a-f_-]{32,36}(\.slice(:[^/]+)?)?(?=\/|$)/;

/** The freezers of cgroup v1 and v2, by the name of the control file. */
const FREEZERS = {
  'freezer.state': { freeze: 'FROZEN', thaw: 'THAWED', stateFile: 'freezer.state', frozen: /^FROZEN/ },
  'cgroup.freeze': { freeze: '1', thaw: '0', stateFile: 'cgroup.events', frozen: /^frozen 1/m },
};
const freezerOf = (file: string) => FREEZERS[basename(file) as keyof typeof FREEZERS];

/**
 * The guard thaws the pods if Slipway dies or sends no heartbeat (a dot) for 10 s. It first kills the reader, which
 * must not read files that are changing again. It leaves Slipway's cgroup, because systemd kills every process in that
 * cgroup at once.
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

/** Returns an empty string if the process or the cgroup no longer exists. */
function read(path: string): string {
  try {
    return readFileSync(path, 'utf8');
  } catch {
    return '';
  }
}

const mountsOf = (pid: string): Mount[] => parseMounts(read(`/proc/${pid}/mountinfo`));

/** Queries the kernel instead of the API, so it also works on a worker and while k3s is down. */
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
    // A container's processes share its mounts, but a process that is exiting shows none.
    const seen = members.reduce<Mount[]>((found, pid) => (found[0] ? found : mountsOf(pid)), []);
    if (!seen.some(reaches)) continue;
    const file = join(top, pod, v1 ? 'freezer.state' : 'cgroup.freeze');
    writers.set(file, [...(writers.get(file) ?? []), ...members]);
  }
  return writers;
}

/** The inodes that pods have memory-mapped for writing. Such a write may not change the file's timestamps. */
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
  /** The time at which all the pods were frozen. */
  at: number;
  mapped: number[];
}

interface Freezing {
  paths: string[];
  limitMs?: number;
  /** The process group that reads the paths, which is killed before an early thaw. */
  reader?: number;
  /** A sentence about what takes long to read. It is added to the error if the time limit is exceeded. */
  burden?: string;
  signal: AbortSignal;
}

/**
 * Succeeds only if no pod could write to the paths while `work` ran. The pods are thawed whether it succeeds or fails.
 */
export async function whileFrozen(
  { paths, limitMs, reader, burden, signal }: Freezing,
  work: (signal: AbortSignal, pods: number) => Promise<void>,
): Promise<Freeze> {
  const writers = await findWriters(paths);
  // A pod that another process has frozen is not frozen or thawed here.
  const files = [...writers.keys()].filter((file) => !isFrozen(file));
  const release = files.length > 0 ? await startGuard(files, reader) : undefined;
  const deadline = release && limitMs ? withTimeout(limitMs, signal) : signal;
  const started = performance.now();
  try {
    await freeze(files, deadline);
    const at = Date.now();
    // The memory maps are read in parallel with the work, so that they do not make the freeze longer.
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
  return new SlipwayError('volumes-unsteady', `${what} while the volumes were read, so no backup was created.`, {
    fix: 'Run the same command when fewer pods with volumes are starting.',
  });
}

function tooLong(limitMs: number, burden?: string): SlipwayError {
  const message = `The last changes to the volumes could not be read within ${limitMs / 1000} s. The pods are running again, and no backup was created.`;
  return new SlipwayError('freeze-too-long', burden ? `${message} ${burden}` : message, {
    fix: 'Increase --max-freeze, or back up when the pods write less. For a schedule, add --max-freeze to its `slipway backup --schedule` command. A pod is restarted if it is frozen for longer than its liveness probe allows.',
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
    // With cgroup v1, the freeze must be written again if a process is forking.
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
    'The pods that write to volumes could not be frozen, so no backup was created.',
    {
      evidence,
      fix: 'Check for a pod that is blocked on a failed disk or mount. Freezing with cgroup v2 requires Linux 5.2 or later. With --no-with-volumes, no pod is frozen.',
    },
  );
}

/** Returns false if the pod no longer exists. */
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

/** Returns the function that thaws the pods and stops the guard. */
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
    throw cannotFreeze('The process that thaws the pods if Slipway is killed did not start.');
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
