import type { Capabilities } from '../kube/cluster.ts';
import type { Chart, Release } from '../kube/helm/release.ts';
import type { ComponentName } from '../settings/table/monitoring.ts';
import type { Settings } from '../settings/table.ts';
import type { MonitoringSize, Volumes } from './monitoring/sizes.ts';

/** Where the agent's auto-install puts things, whatever Slipway's settings say. */
export const AGENT_NAMESPACES = { system: 'pipeops-system', monitoring: 'pipeops-monitoring' } as const;

/** All that Slipway's values for a release depend on. */
export interface AddonContext {
  settings: Settings;
  offers: Capabilities;
  size: MonitoringSize;
  /** The sizes of volumes that exist already, and cannot change. */
  volumes?: Partial<Volumes>;
  /** When it differs from the size's own. */
  retentionDays?: number;
}

/** One Helm release of monitoring or of the essentials. */
export interface Addon {
  name: ComponentName;
  /** What users call it. */
  title: string;
  /** The setting that turns it on and off. */
  setting: 'monitoring' | 'ingress' | 'metricsServer' | 'vpa' | 'certManager';
  scope: Release['scope'];
  chart: Chart;
  namespace(settings: Settings): string;
  /** Where the agent's auto-install puts its release of the same name. */
  agentNamespace?: string;
  values(profile: AddonContext): object;
  /** Why Slipway need not install it though it is wanted. */
  providedBy?(settings: Settings, offers: Capabilities): string | undefined;
}

export function releaseOf(component: Addon, profile: AddonContext, usersValues: object = {}): Release {
  const { name, chart, scope } = component;
  const values = [component.values(profile), usersValues];
  return { name, namespace: component.namespace(profile.settings), chart, scope, values };
}

/** No limits: a CPU limit raises throttling alerts, and a memory limit kills what has merely grown with the cluster. */
export function requesting([millicores, mebibytes]: readonly [number, number]): { resources: object } {
  return { resources: { requests: { cpu: `${millicores}m`, memory: `${mebibytes}Mi` } } };
}
