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
import { isGoing, type OwnershipTest, readOwners } from '../kube/prune.ts';
import type { ComponentName } from '../settings/table/monitoring.ts';
import type { Settings } from '../settings/table.ts';
import type { WebhookWiring } from './alerts/webhook.ts';
import type { MonitoringSize, Volumes } from './monitoring/sizes.ts';

/** Where the agent's auto-install puts things, whatever Slipway's settings say. */
export const AGENT_NAMESPACES = { system: 'pipeops-system', monitoring: 'pipeops-monitoring' } as const;

/** All that Slipway's values for a release depend on. */
export interface AddonContext {
  settings: Settings;
  capabilities: Capabilities;
  size: MonitoringSize;
  /** The sizes of volumes that exist already, and cannot change. */
  volumes?: Partial<Volumes>;
  /** When it differs from the size's own. */
  retentionDays?: number;
  webhook?: WebhookWiring;
  /** The nodes are hosts on which Slipway may write metrics. */
  readsHostMetrics?: boolean;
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
  /** Laid over the user's values, to add to lists that theirs would otherwise replace. */
  lastValues?(context: AddonContext, usersValues: Values): Values;
  /** Why Slipway need not install it though it is wanted. */
  providedBy?(settings: Settings, capabilities: Capabilities): string | undefined;
  /** An object that shows that its job is being done already. */
  findExisting(kube: Kube, settings: Settings): Promise<KubeObject | undefined>;
  /** Releases in its namespace beside which it is of no use, if they are someone else's. */
  companions?: string[];
  /** Objects of this kind need it, and so may apps. It is never removed from under either. */
  usedBy?: Resource;
  namespaceLabels?: Record<string, string>;
  readStorage?(kube: Kube, context: AddonContext, usersValues: Values): Promise<Partial<AddonContext>>;
  readAlertContext?(kube: Kube, cluster: Cluster, settings: Settings): Promise<Partial<AddonContext>>;
  isPrepared?(kube: Kube, namespace: string): Promise<boolean>;
  /** Runs before Helm installs or upgrades it. */
  prepare?(kube: Kube, release: Release): Promise<void>;
  verifyStep?(cluster: Cluster, namespace: string): Step;
  /** More lines for `status`, given its release's objects. */
  findings?(kube: Kube, objects: KubeObject[]): Promise<Finding[]>;
  /** Runs before a removal that keeps the data. */
  saveData?(kube: Kube, namespace: string): Promise<void>;
  /** What Helm does not remove with it. */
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

/** No limits: a CPU limit raises throttling alerts, and a memory limit kills what has merely grown with the cluster. */
export function requesting([millicores, mebibytes]: readonly [number, number]): { resources: object } {
  return { resources: { requests: { cpu: `${millicores}m`, memory: `${mebibytes}Mi` } } };
}

/** What someone else has installed in an add-on's place; undefined if the place is free or ours. */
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

/** Ours may lie in another namespace, from which it is about to be moved. */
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

/** Why an add-on or an app's prerequisite may not be removed. Every way of removing one asks here. */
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
  const goesAnyway: OwnershipTest = (object) =>
    leaving?.isRemoved(object) || releaseOwning(object) === name || !!object.metadata.deletionTimestamp;
  const users = usedBy ? await kube.list(usedBy) : [];
  // What an app's resource owned outlives it for a moment.
  const owners = await readOwners(kube, users);
  const user = users.find((object) => !isGoing(object, owners, goesAnyway));
  return user && `${describe(user)} uses it`;
}

export const REPAIR = 'Run `slipway install`, which puts it right or shows what blocks it.';
