import { dirname, resolve } from 'node:path';
import { type Machine, MB, rows, words } from './machine.ts';

const ROOT = '/sys/fs/cgroup';

export interface Cgroups {
  version?: 1 | 2;
  controllers: string[];
  delegated?: string[];
  /** The tightest limits on this process, or Infinity. */
  cpus: number;
  memoryMb: number;
}

export function readCgroups(machine: Machine): Cgroups {
  const unified = machine.read(`${ROOT}/cgroup.controllers`);
  const membership = rows(machine.read('/proc/self/cgroup')).map(([line = '']) => line.split(':'));

  /** A parent's limit binds too. */
  const tightest = (controller: string, limitIn: (folder: string) => number): number => {
    const own = membership.find(([, names = '']) => names.split(',').includes(controller))?.[2] ?? '/';
    const limits = lineage(own).map((group) => limitIn(resolve(ROOT, controller, `.${group}`)));
    return Math.min(...limits.filter((limit) => limit > 0));
  };
  const number = (path: string): number => Number(machine.read(path));

  if (unified !== undefined) {
    const { uid } = machine.user;
    const delegated = machine.read(`${ROOT}/user.slice/user-${uid}.slice/user@${uid}.service/cgroup.controllers`);
    return {
      version: 2,
      controllers: words(unified),
      delegated: delegated === undefined ? undefined : words(delegated),
      cpus: tightest('', (folder) => {
        const [quota, period] = words(machine.read(`${folder}/cpu.max`));
        return Number(quota) / Number(period);
      }),
      memoryMb: tightest('', (folder) => number(`${folder}/memory.max`) / MB),
    };
  }
  const controllers = rows(machine.read('/proc/cgroups')).flatMap(([name = '', , , on]) => (on === '1' ? [name] : []));
  return {
    version: machine.list(ROOT).length > 0 ? 1 : undefined,
    controllers,
    cpus: tightest('cpu', (folder) => number(`${folder}/cpu.cfs_quota_us`) / number(`${folder}/cpu.cfs_period_us`)),
    memoryMb: tightest('memory', (folder) => number(`${folder}/memory.limit_in_bytes`) / MB),
  };
}

/** A path and each of its parents, nearest first. */
export function lineage(path: string): string[] {
  return dirname(path) === path ? [path] : [path, ...lineage(dirname(path))];
}
