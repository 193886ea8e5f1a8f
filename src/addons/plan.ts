import { usageError } from '../engine/errors.ts';
import { type Finding, warn } from '../engine/findings.ts';
import { type Plan, parallel } from '../engine/plan.ts';
import type { Step } from '../engine/step.ts';
import { withTimeout } from '../engine/wait.ts';
import { exists } from '../host/files.ts';
import type { Kube } from '../kube/client.ts';
import type { Capabilities, Cluster } from '../kube/cluster.ts';
import { type InstalledRelease, listReleases, type Release } from '../kube/helm/release.ts';
import { waive } from '../preflight/check.ts';
import { nameOf } from '../settings/setting.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';
import { type Addon, AGENT_NAMESPACES, releaseOf } from './addon.ts';
import { CERT_MANAGER, METRICS_SERVER, TRAEFIK, VPA } from './essentials.ts';
import { ALLOY, LOKI } from './monitoring/logs.ts';
import { PROMETHEUS_STACK } from './monitoring/prometheus.ts';
import { type Capacity, capacityOf, checkSize, type MonitoringSize } from './monitoring/sizes.ts';
import { checkStorage } from './monitoring/storage.ts';
import { monitoringSummary } from './monitoring/summary.ts';
import { verifyStep } from './monitoring/verify.ts';
import { componentStep, removalStep, turnOffStep } from './steps.ts';
import { EXISTING_CHECK, rivalOf } from './survey.ts';
import { givenValues } from './users-values.ts';

const SUMMARY_TIMEOUT_MS = 30_000;

export interface AddonPlan {
  findings: Finding[];
  /** To be run once the cluster is ready. */
  plan: Plan;
  /** The add-ons that it installs. */
  names: string[];
  /** Whether monitoring is among them. */
  monitors: boolean;
  /** For after the steps have run. `kubectl` is the command with which the user reaches this cluster. */
  summary(kubectl: string): Promise<string[]>;
}

export function wantsMonitoring(settings: Settings, offers: Capabilities): boolean {
  return isAskedFor(PROMETHEUS_STACK, settings, offers);
}

/** The releases that a new cluster would get, with the values given in this run. It contacts nothing. */
export function releasesFor(settings: Settings, offers: Capabilities, size: MonitoringSize): Release[] {
  const given = givenValues(settings);
  return toInstall(settings, offers).map((each) => releaseOf(each, { settings, offers, size }, given.get(each.name)));
}

/** `hostCapacity` is for a cluster that is not up yet. Without it the cluster is read. */
export async function planAddons(
  cluster: Cluster,
  settings: Settings,
  hostCapacity: Capacity | undefined,
  signal: AbortSignal,
): Promise<AddonPlan> {
  const findings = checkAutoInstall(settings);
  const given = givenValues(settings);
  const kube = hostCapacity ? undefined : await cluster.kube(signal);
  const ours = kube ? (await componentReleases(kube)).filter(({ scope }) => scope) : [];

  let wanted = toInstall(settings, cluster.capabilities);
  if (wanted.includes(PROMETHEUS_STACK)) {
    const installed = ours.some(({ name }) => name === PROMETHEUS_STACK.name);
    const check = await checkMonitoring(kube ?? (hostCapacity as Capacity), settings, installed);
    findings.push(...check.findings);
    if (!check.go) wanted = wanted.filter(({ setting }) => setting !== 'monitoring');
  }
  for (const name of given.keys()) {
    if (wanted.some((component) => component.name === name)) continue;
    findings.push(warn(`values.${name}`, `The values for ${name} are not used, since this run does not install it.`));
  }

  // A stopped cluster, which has left its kubeconfig, cannot be read yet and may hold any of them.
  const isStopped = !kube && (await exists(cluster.access.files[0] ?? ''));
  const removals = ADDONS.flatMap((component) => {
    const home = component.namespace(settings);
    const found = isStopped ? [home] : ours.filter(({ name }) => name === component.name).map((each) => each.namespace);
    // Only an explicit "off" removes anything: a default differs between this host and another machine.
    const unwanted = (namespace: string): boolean =>
      settings[component.setting] === false || (wanted.includes(component) && namespace !== home);
    return found.filter(unwanted).map((namespace) => turnOffStep(component, namespace, cluster, settings));
  });
  return {
    findings,
    monitors: wanted.includes(PROMETHEUS_STACK),
    names: wanted.map(({ name }) => name),
    plan: [
      parallel(...removals),
      parallel(
        ...wanted.map((component) => [
          componentStep(component, cluster, settings, given.get(component.name)),
          component === PROMETHEUS_STACK && verifyStep(cluster, settings.monitoringNamespace),
        ]),
      ),
    ],
    summary: async (kubectl) =>
      monitoringSummary(await cluster.kube(withTimeout(SUMMARY_TIMEOUT_MS)), kubectl, settings),
  };
}

/**
 * Slipway's releases among those installed, each with the step that removes it: monitoring for `app`, and the essentials
 * too for `cluster`. `adopted` adds those that the agent's auto-install made. No claim, Secret or CRD is deleted.
 */
export function componentRemovals(
  installed: InstalledRelease[],
  cluster: Cluster,
  settings: Settings,
  scope: Release['scope'],
  adopted: boolean,
): { release: InstalledRelease; step: Step }[] {
  return ADDONS.filter((component) => scope === 'cluster' || component.scope === 'app').flatMap((component) =>
    installed
      .filter(({ name }) => name === component.name)
      .filter((release) => release.scope || (adopted && release.namespace === component.agentNamespace))
      .map((release, index) => {
        const { name, namespace } = release;
        const step = {
          id: `remove.component.${name}${index > 0 ? `.${namespace}` : ''}`,
          title: `Remove ${component.title}`,
        };
        return { release, step: removalStep(component, namespace, step, cluster, settings, adopted) };
      }),
  );
}

/** Every release in the cluster that has a component's name, whoever made it. */
export function componentReleases(kube: Kube): Promise<InstalledRelease[]> {
  return listReleases(
    kube,
    undefined,
    ADDONS.map(({ name }) => name),
  );
}

export function isAskedFor({ setting }: Addon, settings: Settings, offers: Capabilities): boolean {
  return settings[setting] ?? (offers.ours || settings.autoInstall);
}

function toInstall(settings: Settings, offers: Capabilities): Addon[] {
  return ADDONS.filter((each) => isAskedFor(each, settings, offers) && !each.providedBy?.(settings, offers));
}

async function checkMonitoring(
  target: Kube | Capacity,
  settings: Settings,
  installed: boolean,
): Promise<{ go: boolean; findings: Finding[] }> {
  const kube = 'cpus' in target ? undefined : target;
  const rival = kube && (await rivalOf(kube, PROMETHEUS_STACK, settings));
  if (rival) {
    const message = `The cluster has monitoring already (${rival}). It is left alone, and no other is installed.`;
    const fix = rival.startsWith('Helm') ? undefined : `To install beside it, give --skip-check ${EXISTING_CHECK}.`;
    return { go: false, findings: [warn(EXISTING_CHECK, message, fix)] };
  }
  const { go, finding } = checkSize(settings, 'cpus' in target ? target : await capacityOf(target), installed);
  return { go, findings: [finding, ...(go && kube ? waive(await checkStorage(kube, settings), settings) : [])] };
}

/** Throws for settings that auto-install would overrule, and warns of what it does. */
function checkAutoInstall(settings: Settings): Finding[] {
  if (!settings.autoInstall) return [];
  const off = ADDONS.find(({ setting }) => settings[setting] === false)?.setting;
  if (off) {
    const flag = nameOf(off, SETTINGS[off]);
    throw usageError(
      'auto-install-conflict',
      `Auto-install is on and ${flag} is off, but the agent's auto-install is all or nothing: it would install ${flag} anyway.`,
      `Give --no-auto-install, or --${flag}.`,
    );
  }
  if (settings.monitoringNamespace !== AGENT_NAMESPACES.monitoring) {
    throw usageError(
      'auto-install-conflict',
      `The agent's auto-install looks only in ${AGENT_NAMESPACES.monitoring}, and would install monitoring a second time.`,
      `Give --no-auto-install, or --monitoring-namespace ${AGENT_NAMESPACES.monitoring}.`,
    );
  }
  return [
    warn(
      'auto-install',
      'With auto-install on, the agent opens Ingresses to Prometheus and Loki with no login, and one to Grafana. ' +
        'It uninstalls ingress-nginx and any other Traefik release, moves nginx Ingresses to its own Traefik, ' +
        'and may edit CoreDNS. A k3s that Slipway set up, or a new k3d, runs without its bundled Traefik.',
      'Give --no-auto-install to have the same components with nothing exposed or replaced.',
    ),
  ];
}

export const ADDONS: Addon[] = [PROMETHEUS_STACK, LOKI, ALLOY, METRICS_SERVER, VPA, TRAEFIK, CERT_MANAGER];
