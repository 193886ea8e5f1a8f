import { type Finding, fail, isWaived, pass, warn } from '../../engine/findings.ts';
import type { Kube } from '../../kube/client.ts';
import { MEBIBYTE, NODES, quantity } from '../../kube/objects.ts';
import { count } from '../../preflight/check.ts';
import type { Settings } from '../../settings/table.ts';

export const SIZE_NAMES = ['small', 'medium', 'large'] as const;
export type MonitoringSize = (typeof SIZE_NAMES)[number];

export interface Capacity {
  cpus: number;
  memoryMb: number;
}

export type Volumes = Record<'prometheus' | 'alertmanager' | 'grafana' | 'loki', string>;

/** Millicores and MiB. */
type ResourceRequest = readonly [number, number];

interface Sizing {
  /** The smallest cluster that gets this size by default. Kernels report slightly less memory than the round figure. */
  from: Capacity;
  retentionDays: number;
  scrapeInterval: string;
  volumes: Volumes;
}

export const SIZES: Record<MonitoringSize, Sizing> = {
  small: {
    from: { cpus: 0, memoryMb: 0 },
    retentionDays: 3,
    scrapeInterval: '60s',
    volumes: { prometheus: '5Gi', alertmanager: '1Gi', grafana: '1Gi', loki: '5Gi' },
  },
  medium: {
    from: { cpus: 4, memoryMb: 7_300 },
    retentionDays: 7,
    scrapeInterval: '30s',
    volumes: { prometheus: '20Gi', alertmanager: '2Gi', grafana: '5Gi', loki: '10Gi' },
  },
  large: {
    from: { cpus: 8, memoryMb: 15_000 },
    retentionDays: 15,
    scrapeInterval: '30s',
    volumes: { prometheus: '50Gi', alertmanager: '2Gi', grafana: '5Gi', loki: '30Gi' },
  },
};

export const REQUESTS = {
  prometheus: { small: [100, 512], medium: [250, 1024], large: [500, 3072] },
  alertmanager: { small: [10, 32], medium: [10, 48], large: [25, 64] },
  operator: { small: [10, 48], medium: [25, 64], large: [50, 128] },
  grafana: { small: [50, 192], medium: [100, 256], large: [200, 512] },
  stateMetrics: { small: [10, 32], medium: [20, 64], large: [50, 128] },
  nodeExporter: { small: [10, 24], medium: [20, 32], large: [20, 32] },
  loki: { small: [50, 192], medium: [100, 512], large: [250, 1024] },
  alloy: { small: [20, 96], medium: [50, 128], large: [100, 256] },
} satisfies Record<string, Record<MonitoringSize, ResourceRequest>>;

/** Prometheus, Alertmanager and Alloy each have one config reloader sidecar. */
export const RELOADER: ResourceRequest = [5, 24];
/** Grafana has two sidecars: one loads dashboards, and the other loads data sources. */
export const GRAFANA_SIDECAR: ResourceRequest = [10, 80];

/** Reserved for Kubernetes itself, the essential add-ons and the agent. */
const RESERVE: Capacity = { cpus: 0.6, memoryMb: 1_536 };
const BY_ENVIRONMENT = { dev: 'small', staging: 'medium', production: 'large' } as const;

/** The total resource requests of monitoring, on one node. */
export function totalRequests(size: MonitoringSize): { millicores: number; mebibytes: number } {
  const main = Object.values(REQUESTS).map((bySize) => bySize[size]);
  const all = [...main, RELOADER, RELOADER, RELOADER, GRAFANA_SIDECAR, GRAFANA_SIDECAR];
  return {
    millicores: all.reduce((sum, [cpu]) => sum + cpu, 0),
    mebibytes: all.reduce((sum, [, memory]) => sum + memory, 0),
  };
}

export function neededFor(size: MonitoringSize): Capacity {
  const { millicores, mebibytes } = totalRequests(size);
  return { cpus: Math.ceil(RESERVE.cpus + millicores / 1000), memoryMb: RESERVE.memoryMb + mebibytes };
}

function fits(size: MonitoringSize, capacity: Capacity): boolean {
  return isAtLeast(capacity, neededFor(size));
}

export function askedSize({ environment }: Pick<Settings, 'environment'>): MonitoringSize | undefined {
  return environment && BY_ENVIRONMENT[environment];
}

/** Returns the environment's size, or the largest smaller size that fits. Without an environment, capacity decides. */
export function chooseSize(settings: Pick<Settings, 'environment'>, capacity: Capacity): MonitoringSize {
  const asked = askedSize(settings);
  const suits = (size: MonitoringSize): boolean =>
    asked
      ? SIZE_NAMES.indexOf(size) <= SIZE_NAMES.indexOf(asked) && fits(size, capacity)
      : isAtLeast(capacity, SIZES[size].from);
  return SIZE_NAMES.findLast(suits) ?? 'small';
}

/**
 * A node that is a container reports the capacity of its whole machine, so nodes that share a kernel are counted once.
 */
export async function readCapacity(kube: Kube): Promise<Capacity> {
  const nodes = await kube.list(NODES);
  const machines = new Map(nodes.map(({ metadata, status }) => [status?.nodeInfo?.bootID || metadata.name, status]));
  const total = (resource: string): number =>
    [...machines.values()].reduce((sum, status) => sum + quantity(status?.capacity?.[resource]), 0);
  return { cpus: total('cpu'), memoryMb: Math.round(total('memory') / MEBIBYTE) };
}

function isAtLeast(capacity: Capacity, least: Capacity): boolean {
  return capacity.cpus >= least.cpus && capacity.memoryMb >= least.memoryMb;
}

const SIZE_CHECK = 'monitoring.size';

const shown = ({ cpus, memoryMb }: Capacity): string => `${count(cpus, 'CPU')} and ${Math.round(memoryMb)} MiB`;

/** Decides whether monitoring is installed at this capacity, and returns the finding to show. */
export function checkSize(
  settings: Settings,
  capacity: Capacity,
  installed: boolean,
): { go: boolean; finding: Finding } {
  const size = chooseSize(settings, capacity);
  const shortOf = (wanted: typeof size): string =>
    `needs ${shown(neededFor(wanted))}, but the cluster has ${shown(capacity)}`;
  if (!fits(size, capacity)) {
    const tooSmall = `The cluster is too small for monitoring. Together with Kubernetes, monitoring ${shortOf(size)}.`;
    const anyway = `--monitoring --skip-check ${SIZE_CHECK}`;
    if (installed || isWaived(SIZE_CHECK, settings)) return { go: true, finding: warn(SIZE_CHECK, tooSmall) };
    if (settings.monitoring || settings.autoInstall) {
      const fix = `Use a larger machine, pass --no-monitoring, or try anyway with ${anyway}.`;
      return { go: true, finding: fail(SIZE_CHECK, tooSmall, fix) };
    }
    const fix = `Rerun on a larger machine or with more workers, or try anyway with ${anyway}.`;
    return { go: false, finding: warn(SIZE_CHECK, `${tooSmall} Continuing without monitoring.`, fix) };
  }
  const asked = askedSize(settings) ?? size;
  const finding =
    asked === size
      ? pass(SIZE_CHECK, `Monitoring is sized ${size}, and keeps ${SIZES[size].retentionDays} days of data.`)
      : warn(SIZE_CHECK, `Monitoring is sized ${size}, since ${settings.environment} ${shortOf(asked)}.`);
  return { go: true, finding };
}
