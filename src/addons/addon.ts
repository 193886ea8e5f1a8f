import { recorded } from '../apps/framework/record.ts';
import { PINNED_CHARTS } from '../download/versions.ts';
import type { Finding } from '../engine/findings.ts';
import type { Step } from '../engine/plan.ts';
import type { Values } from '../engine/values.ts';
import type { Kube } from '../kube/client.ts';
import type { Capabilities, Cluster } from '../kube/cluster.ts';
import { type Chart, findRelease, type Release } from '../kube/helm/release.ts';
import {
  DEPLOYMENTS,
  type Deployment,
  describe,
  HELM_NAMESPACE,
  HELM_RELEASE,
  type KubeObject,
  type Resource,
  releaseOwning,
  STATEFUL_SETS,
} from '../kube/objects.ts';
import { type OwnershipTest, readOwners, willBeDeleted } from '../kube/prune.ts';
import type { ComponentName } from '../settings/table/monitoring.ts';
import type { Settings } from '../settings/table.ts';
import type { WebhookWiring } from './alerts/webhook.ts';
import type { MonitoringSize, Volumes } from './monitoring/sizes.ts';

/** The namespaces that the agent's auto-install uses, regardless of Slipway's settings. */
export const AGENT_NAMESPACES = { system: 'pipeops-system', monitoring: 'pipeops-monitoring' } as const;

/** Everything that Slipway's Helm values for a release depend on. */
export interface AddonContext {
  settings: Settings;
  capabilities: Capabilities;
  size: MonitoringSize;
  /** The sizes of existing volumes, which cannot be changed. */
  volumes?: Partial<Volumes>;
  /** Overrides the default retention of the monitoring size. */
  retentionDays?: number;
  webhook?: WebhookWiring;
  /** The nodes are hosts on which Slipway may write metrics. */
  readsHostMetrics?: boolean;
}

/** One Helm release that belongs to monitoring or to the essential add-ons. */
export interface Addon {
  name: ComponentName;
  /** The name that is shown to users. */
  title: string;
  /** The setting that turns it on and off. */
  setting: 'monitoring' | 'ingress' | 'metricsServer' | 'vpa' | 'certManager';
  scope: Release['scope'];
  chart: Chart;
  namespace(settings: Settings): string;
  /** The namespace in which the agent's auto-install creates a release of the same name. */
  agentNamespace?: string;
  values(profile: AddonContext): object;
  /** Merged after the user's values, to add entries to lists that the user's values would otherwise replace. */
  lastValues?(context: AddonContext, usersValues: Values): Values;
  /** The reason why Slipway does not need to install the add-on although it is enabled. */
  providedBy?(settings: Settings, capabilities: Capabilities): string | undefined;
  /** Finds an object which shows that the cluster already has an equivalent component. */
  findExisting(kube: Kube, settings: Settings): Promise<KubeObject | undefined>;
  /** The add-on is not installed if one of these releases is in its namespace and was not installed by Slipway. */
  companions?: string[];
  /** Objects of this kind need the add-on. It is never removed while such an object, or an app, still needs it. */
  usedBy?: Resource;
  namespaceLabels?: Record<string, string>;
  readStorage?(kube: Kube, context: AddonContext, usersValues: Values): Promise<Partial<AddonContext>>;
  readAlertContext?(kube: Kube, cluster: Cluster, settings: Settings): Promise<Partial<AddonContext>>;
  isPrepared?(kube: Kube, namespace: string): Promise<boolean>;
  /** Runs before Helm installs or upgrades it. */
  prepare?(kube: Kube, release: Release): Promise<void>;
  verifyStep?(cluster: Cluster, namespace: string): Step;
  /** Returns additional findings for `status`, based on the objects of the release. */
  findings?(kube: Kube, objects: KubeObject[]): Promise<Finding[]>;
  /** Runs before a removal that keeps the data. */
  saveData?(kube: Kube, namespace: string): Promise<void>;
  /** Objects that `helm uninstall` does not remove. */
  leftBehind?: KubeObject[];
}

export function pinnedChart(name: ComponentName, repository: string): Chart {
  return { repository, name, version: PINNED_CHARTS[name] };
}

export function isAskedFor({ setting }: Addon, settings: Settings, capabilities: Capabilities): boolean {
  const isNeeded = settings.autoInstall || (setting === 'certManager' && !!settings.acmeEmail);
  return settings[setting] ?? ((capabilities.ours && !capabilities.declined?.includes(setting)) || isNeeded);
}

export function addonRelease(addon: Addon, context: AddonContext, usersValues: Values = {}): Release {
  const { name, chart, scope } = addon;
  const namespace = addon.namespace(context.settings);
  const values = [addon.values(context), usersValues, addon.lastValues?.(context, usersValues) ?? {}];
  return { name, namespace, chart, scope, values };
}

/** Sets no limits: a CPU limit causes throttling alerts, and a memory limit kills pods that grow with the cluster. */
export function requesting([millicores, mebibytes]: readonly [number, number]): { resources: object } {
  return { resources: { requests: { cpu: `${millicores}m`, memory: `${mebibytes}Mi` } } };
}

/** Finds an equivalent of the add-on that Slipway did not install. Returns undefined if there is none. */
export async function findExistingInstall(
  kube: Kube,
  addon: Addon,
  settings: Settings,
): Promise<{ description: string; isRelease?: true } | undefined> {
  const namespace = addon.namespace(settings);
  for (const name of [addon.name, ...(addon.companions ?? [])]) {
    const release = await findRelease(kube, { name, namespace });
    if (release && !release.scope) return { description: `Helm release ${namespace}/${name}`, isRelease: true };
    if (release && name === addon.name) return undefined;
  }
  const object = await addon.findExisting(kube, settings);
  return object && !(await isFromOurRelease(kube, object)) ? { description: describe(object) } : undefined;
}

/** Slipway's release may be in another namespace, from which it is about to be moved. */
async function isFromOurRelease(kube: Kube, { metadata }: KubeObject): Promise<boolean> {
  const { [HELM_RELEASE]: name, [HELM_NAMESPACE]: namespace } = metadata.annotations ?? {};
  return !!name && !!namespace && !!(await findRelease(kube, { name, namespace }))?.scope;
}

export async function findWorkload(kube: Kube, image: RegExp, name?: RegExp): Promise<KubeObject | undefined> {
  const workloads = [...(await kube.list(DEPLOYMENTS)), ...(await kube.list(STATEFUL_SETS))] as Deployment[];
  return workloads.find(
    ({ metadata, spec }) =>
      !metadata.deletionTimestamp &&
      (name?.test(metadata.name) || spec?.template.spec?.containers.some((each) => image.test(each.image ?? ''))),
  );
}

/** Returns why an add-on or an app's prerequisite must not be removed. Every removal path calls this function. */
export async function whyStillNeeded(
  { name, usedBy }: { name: string; usedBy?: Resource },
  cluster: Cluster,
  signal: AbortSignal,
  leaving?: { app: string; isRemoved: OwnershipTest },
): Promise<string | undefined> {
  const app = recorded(await cluster.receipt(), 'app').find(
    (each) => each.name !== leaving?.app && each.state !== 'removed' && each.prerequisites.includes(name),
  );
  if (app) return `${app.name} needs it`;
  const kube = await cluster.kube(signal);
  const isRemovedAnyway: OwnershipTest = (object) =>
    leaving?.isRemoved(object) || releaseOwning(object) === name || !!object.metadata.deletionTimestamp;
  const users = usedBy ? await kube.list(usedBy) : [];
  // Objects that an app's resource owned still exist for a moment after that resource is deleted.
  const owners = await readOwners(kube, users);
  const user = users.find((object) => !willBeDeleted(object, owners, isRemovedAnyway));
  return user && `${describe(user)} uses it`;
}

export const REPAIR = 'Run `slipway install`, which repairs it or shows why it cannot.';
