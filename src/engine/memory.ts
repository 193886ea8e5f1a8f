import { readFileSync } from 'node:fs';
import { totalmem } from 'node:os';
import { join } from 'node:path';

const CGROUPS = '/sys/fs/cgroup';
/** `used` excludes the page cache, since the kernel frees that before it kills a process. */
const VERSIONS = [
  { controller: '', limit: 'memory.max', used: ['anon', 'shmem'] },
  { controller: 'memory', limit: 'memory.limit_in_bytes', used: ['total_rss', 'total_shmem'] },
];

function readOrEmpty(path: string): string {
  try {
    return readFileSync(path, 'utf8');
  } catch {
    return '';
  }
}

function sumOf(names: string[], text: string): number {
  return names.reduce((sum, name) => sum + Number(new RegExp(`^${name}:? +(\\d+)`, 'm').exec(text)?.[1] ?? 0), 0);
}

/** The bytes that this process can still allocate before the kernel kills it, on the host and in each cgroup above it. */
export function freeMemory(read = readOrEmpty): number {
  const onHost = sumOf(['MemAvailable', 'SwapFree'], read('/proc/meminfo')) * 1024 || totalmem();
  const membership = read('/proc/self/cgroup');
  const inCgroups = VERSIONS.flatMap(({ controller, limit, used }) => {
    const own = new RegExp(`^\\d+:${controller}:(.*)`, 'm').exec(membership)?.[1]?.split('/') ?? [];
    return own.flatMap((_, depth) => {
      const group = join(CGROUPS, controller, ...own.slice(0, depth + 1));
      const most = Number(read(join(group, limit)));
      return most > 0 ? most - sumOf(used, read(join(group, 'memory.stat'))) : [];
    });
  });
  return Math.max(0, Math.min(onHost, ...inCgroups));
}
