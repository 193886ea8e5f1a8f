import type { Settings } from '../../../settings/table.ts';

export interface Size {
  cpus: number;
  memoryMb: number;
}

/** Below this minikube refuses to start. */
const LEAST: Size = { cpus: 2, memoryMb: 1800 };
const GIB = 1024;

const SHARES: Record<NonNullable<Settings['environment']>, (host: Size) => Size> = {
  dev: ({ cpus, memoryMb }) => ({ cpus: Math.min(cpus / 2, 8), memoryMb: Math.max(memoryMb * 0.45, 6 * GIB) }),
  staging: ({ cpus, memoryMb }) => ({ cpus: Math.max(cpus * 0.65, 4), memoryMb: Math.max(memoryMb * 0.6, 8 * GIB) }),
  production: ({ cpus, memoryMb }) => ({
    cpus: cpus > 4 ? cpus - 1 : cpus,
    memoryMb: Math.max(memoryMb * 0.75, 12 * GIB),
  }),
};

/** The size of each node. The nodes share the CPUs, and divide the memory; `available` caps both. */
export function nodeSize(settings: Settings, host: Size, available: Size): Size {
  const share = settings.environment ? SHARES[settings.environment](host) : host;
  const fit = (part: keyof Size, given: number | 'max' | undefined, nodes: number): number => {
    if (typeof given === 'number') return given;
    const total = given === 'max' ? available[part] : Math.min(share[part], available[part]);
    return Math.max(Math.floor(total / nodes), LEAST[part]);
  };
  return {
    cpus: fit('cpus', settings.minikubeCpus, 1),
    memoryMb: fit('memoryMb', settings.minikubeMemory, 1 + (settings.workers ?? 0)),
  };
}
