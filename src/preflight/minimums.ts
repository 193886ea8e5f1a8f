import type { DistroType } from '../settings/table/cluster.ts';

/** The least that each is started with. Memory is a little under the round figure, since the kernel keeps some. */
export const MINIMUM: Record<DistroType, { cpus: number; memoryMb: number; diskMb: number }> = {
  k3s: { cpus: 1, memoryMb: 440, diskMb: 2048 },
  k3d: { cpus: 1, memoryMb: 900, diskMb: 4096 },
  kind: { cpus: 2, memoryMb: 1800, diskMb: 5120 },
  minikube: { cpus: 2, memoryMb: 1800, diskMb: 8192 },
};

/** What k3s advises for a server. */
export const SERVER_MEMORY_MB = 1800;

/** Set aside for monitoring, on top of the cluster's own. */
export const MONITORING = { memoryMb: 1024, diskMb: 4096 };
