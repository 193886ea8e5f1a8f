import { isDeepStrictEqual } from 'node:util';
import { withTimeout } from '../engine/async.ts';
import { usageError } from '../engine/errors.ts';
import { type Finding, warn } from '../engine/findings.ts';
import { inspectStep, type Plan, parallel, type Step, type StepContext } from '../engine/plan.ts';
import type { Values } from '../engine/values.ts';
import { exists } from '../host/files.ts';
import { ensureNamespace, removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Capabilities, Cluster } from '../kube/cluster.ts';
import { releaseStep } from '../kube/helm/install.ts';
import { type InstalledRelease, listReleases, type Release } from '../kube/helm/release.ts';
import { removeReleaseStep } from '../kube/helm/remove.ts';
import { NAMESPACES } from '../kube/objects.ts';
import { waive } from '../preflight/check.ts';
import type { Overrides } from '../settings/resolve.ts';
import { nameOf } from '../settings/setting.ts';
import { NO_WEBHOOK } from '../settings/table/alerts.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';
import {
  type Addon,
  AGENT_NAMESPACES,
  addonRelease,
  findExistingInstall,
  isAskedFor,
  whyStillNeeded,
} from './addon.ts';
import { alertSummary, planAlerts } from './alerts/plan.ts';
import { formatOf } from './alerts/webhook.ts';
import { CERT_MANAGER, METRICS_SERVER, TRAEFIK, VPA } from './essentials.ts';
import { issuerSummary, planIssuer } from './issuer.ts';
import { monitoringSummary } from './monitoring/health.ts';
import { ALLOY, LOKI } from './monitoring/logs.ts';
import { EXISTING_CHECK, PROMETHEUS_STACK } from './monitoring/prometheus.ts';
import { type Capacity, checkSize, chooseSize, type MonitoringSize, readCapacity } from './monitoring/sizes.ts';
import { checkStorage, requireStorage } from './monitoring/storage.ts';
import { givenValues, rememberedValues, rememberValues } from './users-values.ts';

export const ADDONS: Addon[] = [PROMETHEUS_STACK, LOKI, ALLOY, METRICS_SERVER, VPA, TRAEFIK, CERT_MANAGER];

const SUMMARY_TIMEOUT_MS = 30_000;

export interface AddonPlan {
  findings: Finding[];
  /** The removals, and then the installs. They must run after the cluster is ready. */
  plan: Plan[];
  /** The add-ons that it installs. */
  names: string[];
  /** Whether monitoring is among them. */
  monitors: boolean;
  /** Call it after the steps have run. */
  summary(): Promise<string[]>;
}

export function wantsMonitoring(settings: Settings, capabilities: Capabilities): boolean {
  return isAskedFor(PROMETHEUS_STACK, settings, capabilities);
}

/** The releases that a new cluster would get, with the values passed in this run. This makes no network request. */
export function releasesFor(settings: Settings, capabilities: Capabilities, size: MonitoringSize): Release[] {
  const given = givenValues(settings);
  const { alertWebhook: address = NO_WEBHOOK, caFile } = settings;
  const hasCa = !!caFile && address.startsWith('https:');
  const webhook = address === NO_WEBHOOK ? undefined : { format: formatOf(address), revision: 'first', hasCa };
  const context = { settings, capabilities, size, webhook, readsHostMetrics: capabilities.ours };
  return toInstall(settings, capabilities).map((each) => addonRelease(each, context, given.get(each.name)));
}

/** `hostCapacity` is set for a cluster that is not running yet. Otherwise the capacity is read from the cluster. */
export async function planAddons(
  cluster: Cluster,
  asked: Settings,
  hostCapacity: Capacity | undefined,
  signal: AbortSignal,
  previous: Overrides = {},
): Promise<AddonPlan> {
  // Only a webhook that was read from the cluster, and then unset, is removed.
  const settings = { ...asked, alertWebhook: asked.alertWebhook ?? (previous.alertWebhook && NO_WEBHOOK) };
  const findings = checkAutoInstall(settings);
  const given = givenValues(settings);
  const kube = hostCapacity ? undefined : await cluster.kube(signal);
  const ours = kube ? (await listAddonReleases(kube)).filter(({ scope }) => scope) : [];

  let wanted = toInstall(settings, cluster.capabilities);
  let whyNoMonitoring = wanted.includes(PROMETHEUS_STACK) ? undefined : 'monitoring is off';
  if (!whyNoMonitoring) {
    const installed = ours.some(({ name }) => name === PROMETHEUS_STACK.name);
    const check = await checkMonitoring(kube ?? (hostCapacity as Capacity), settings, installed);
    findings.push(...check.findings);
    whyNoMonitoring = check.obstacle;
    if (whyNoMonitoring) wanted = wanted.filter(({ setting }) => setting !== 'monitoring');
  }
  for (const name of given.keys()) {
    if (wanted.some((addon) => addon.name === name)) continue;
    findings.push(warn(`values.${name}`, `The values for ${name} are not used, since this run does not install it.`));
  }

  const stack = { name: PROMETHEUS_STACK.name, namespace: settings.monitoringNamespace };
  // The release's own step reports values that cannot be read.
  const remembered = kube && settings.alertWebhook ? await rememberedValues(kube, stack).catch(() => ({})) : {};
  const alerts = planAlerts(cluster, settings, previous, whyNoMonitoring ?? given.get(stack.name) ?? remembered);
  const issuer = await planIssuer(cluster, kube, settings, previous);
  findings.push(...alerts.findings, ...issuer.findings);

  // A stopped cluster, which still has its kubeconfig, cannot be read yet and may contain any add-on that was not off.
  const isStopped = !kube && (await exists(cluster.access.files[0] ?? ''));
  const removals = ADDONS.flatMap((addon) => {
    const home = addon.namespace(settings);
    const mayBeInstalled = isStopped && previous[addon.setting] !== false;
    const found = mayBeInstalled
      ? [home]
      : ours.filter(({ name }) => name === addon.name).map((each) => each.namespace);
    // Only an explicit "off" removes an add-on, since the default differs between this host and another machine.
    const unwanted = (namespace: string): boolean =>
      settings[addon.setting] === false || (wanted.includes(addon) && namespace !== home);
    return found.filter(unwanted).map((namespace) => ({
      id: `component.remove.${addon.name}.${namespace}`,
      title: `Remove ${addon.title} from ${namespace}${addon.readStorage ? ', keeping any volumes' : ''}`,
      ...removeAddonStep(addon, namespace, cluster, settings),
    }));
  });
  // Slipway labels only a namespace that it creates.
  const isLabelling = wanted.includes(PROMETHEUS_STACK) && !(await kube?.get(NAMESPACES, settings.monitoringNamespace));
  const label = ', in a namespace labelled privileged for Pod Security';
  const installs = wanted.map((addon) => [
    {
      ...installAddonStep(addon, cluster, settings, given.get(addon.name)),
      ...(ours.some(({ name, namespace }) => name === addon.name && namespace === addon.namespace(settings))
        ? { title: `Update ${addon.title}`, restarts: 'pods' as const }
        : { title: `Install ${addon.title}${isLabelling && addon === PROMETHEUS_STACK ? label : ''}` }),
    },
    addon.verifyStep?.(cluster, addon.namespace(settings)),
  ]);
  return {
    findings,
    monitors: wanted.includes(PROMETHEUS_STACK),
    names: wanted.map(({ name }) => name),
    plan: [parallel(...removals), [alerts.before, parallel(...installs), parallel(alerts.after, issuer.step)]],
    async summary() {
      const live = await cluster.kube(withTimeout(SUMMARY_TIMEOUT_MS));
      const parts = await Promise.all([
        monitoringSummary(live, settings),
        alertSummary(live, settings),
        issuerSummary(live, cluster.capabilities, settings),
      ]);
      return parts.flat();
    },
  };
}

/** Lists every release in the cluster that has an add-on's name, regardless of who installed it. */
export function listAddonReleases(kube: Kube): Promise<InstalledRelease[]> {
  const names = ADDONS.map(({ name }) => name);
  return listReleases(kube, undefined, names);
}

function toInstall(settings: Settings, capabilities: Capabilities): Addon[] {
  return ADDONS.filter(
    (each) => isAskedFor(each, settings, capabilities) && !each.providedBy?.(settings, capabilities),
  );
}

async function checkMonitoring(
  target: Kube | Capacity,
  settings: Settings,
  installed: boolean,
): Promise<{ obstacle?: string; findings: Finding[] }> {
  const kube = 'cpus' in target ? undefined : target;
  const existing = kube && (await findExistingInstall(kube, PROMETHEUS_STACK, settings));
  if (existing) {
    const message = `The cluster already has monitoring (${existing.description}). Slipway does not change it, and does not install its own.`;
    const fix = existing.isRelease
      ? undefined
      : `To install Slipway's monitoring as well, pass --skip-check ${EXISTING_CHECK}.`;
    return {
      obstacle: "the cluster's monitoring was not installed by Slipway",
      findings: [warn(EXISTING_CHECK, message, fix)],
    };
  }
  const { go, finding } = checkSize(settings, 'cpus' in target ? target : await readCapacity(target), installed);
  if (!go) return { obstacle: 'the cluster is too small for monitoring', findings: [finding] };
  return { findings: [finding, ...(kube ? waive(await checkStorage(kube, settings), settings) : [])] };
}

/** Throws for settings that auto-install would override, and warns about what auto-install does. */
function checkAutoInstall(settings: Settings): Finding[] {
  if (!settings.autoInstall) return [];
  const off = ADDONS.find(({ setting }) => settings[setting] === false)?.setting;
  if (off) {
    const flag = nameOf(off, SETTINGS[off]);
    throw usageError(
      'auto-install-conflict',
      `Auto-install is on and ${flag} is off, but the agent's auto-install cannot skip a component: it would install ${flag} anyway.`,
      `Pass --no-auto-install, or --${flag}.`,
    );
  }
  if (settings.monitoringNamespace !== AGENT_NAMESPACES.monitoring) {
    throw usageError(
      'auto-install-conflict',
      `The agent's auto-install checks only the namespace ${AGENT_NAMESPACES.monitoring}, and would install monitoring a second time.`,
      `Pass --no-auto-install, or --monitoring-namespace ${AGENT_NAMESPACES.monitoring}.`,
    );
  }
  return [
    warn(
      'auto-install',
      'With auto-install on, the agent creates Ingresses for Prometheus and Loki with no authentication, and one for Grafana. ' +
        'It uninstalls ingress-nginx and any other Traefik release, moves nginx Ingresses to its own Traefik, ' +
        'and may edit CoreDNS. The bundled Traefik is disabled if Slipway installed k3s, or is creating a k3d cluster.',
      'Pass --no-auto-install --monitoring. Slipway then installs the monitoring itself, and exposes nothing.',
    ),
  ];
}

/** Installs one add-on, unless the cluster already has an equivalent. `given` replaces the user's stored values. */
function installAddonStep(addon: Addon, cluster: Cluster, settings: Settings, given?: Values): Omit<Step, 'title'> {
  const { name } = addon;
  const namespace = addon.namespace(settings);

  // The size is derived from the nodes and not from this host, so that it is the same from every machine.
  const wanted = async ({ signal }: StepContext): Promise<Release> => {
    const kube = await cluster.kube(signal);
    const usersValues = given ?? (await rememberedValues(kube, { name, namespace }));
    const size = chooseSize(settings, await readCapacity(kube));
    const context = { settings, capabilities: cluster.capabilities, size };
    const [storage, alerting] = await Promise.all([
      addon.readStorage?.(kube, context, usersValues),
      addon.readAlertContext?.(kube, cluster, settings),
    ]);
    return addonRelease(addon, { ...context, ...storage, ...alerting }, usersValues);
  };
  const helm = releaseStep(wanted, cluster, settings);
  const isPrepared = async (kube: Kube): Promise<boolean> => {
    if ((await addon.isPrepared?.(kube, namespace)) === false) return false;
    return !given || isDeepStrictEqual(given, await rememberedValues(kube, { name, namespace }).catch(() => undefined));
  };

  return {
    ...helm,
    id: `component.${name}`,
    async inspect(context) {
      const kube = await cluster.kube(context.signal);
      const existing = await findExistingInstall(kube, addon, settings);
      if (existing) return { skip: `${existing.description} already exists` };
      return (await isPrepared(kube)) ? inspectStep(helm, context) : 'needed';
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      if (addon.setting === 'monitoring' && cluster.capabilities.lacksStorage) await requireStorage(kube, settings);
      await ensureNamespace(kube, namespace, addon.namespaceLabels);
      await addon.prepare?.(kube, await wanted(context));
      await helm.apply(context);
      // Values are stored only after they worked, so that a rerun without them returns to the last working values.
      if (given) await rememberValues(kube, { name, namespace }, given);
    },
  };
}

/** Removes an add-on's release from one namespace, unless it is still needed. Its PVCs, Secrets and CRDs are kept. */
export function removeAddonStep(
  addon: Addon,
  namespace: string,
  cluster: Cluster,
  settings: Settings,
  adopted = false,
): Omit<Step, 'id' | 'title'> {
  const helm = removeReleaseStep({ name: addon.name, namespace }, cluster, settings, adopted);
  return {
    async inspect(context) {
      const state = await inspectStep(helm, context);
      const reason = state === 'needed' && addon.usedBy && (await whyStillNeeded(addon, cluster, context.signal));
      return reason ? { skip: reason } : state;
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      if (settings.keepData) await addon.saveData?.(kube, namespace);
      await helm.apply(context);
      await removeAll(kube, addon.leftBehind ?? []);
    },
  };
}
