import { type Finding, fail, pass, skip, turnedOff, warn } from '../engine/findings.ts';
import type { Kube } from '../kube/client.ts';
import type { Capabilities } from '../kube/cluster.ts';
import { findDrift } from '../kube/helm/manifest.ts';
import { type InstalledRelease, manifestOf, recordOf } from '../kube/helm/release.ts';
import { INGRESSES } from '../kube/objects.ts';
import { unreadyWorkloads } from '../kube/rollout.ts';
import { nameOf } from '../settings/setting.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';
import { type Addon, findExistingInstall, isAskedFor, REPAIR } from './addon.ts';
import { alertFindings } from './alerts/alertmanager.ts';
import { issuerFindings } from './issuer.ts';
import { operatorWorkloads } from './monitoring/health.ts';
import { checkSize, readCapacity } from './monitoring/sizes.ts';
import { ADDONS, listAddonReleases } from './plan.ts';

/** Returns at least one finding for monitoring and for each essential add-on. */
export async function addonFindings(kube: Kube, capabilities: Capabilities, settings: Settings): Promise<Finding[]> {
  const ours = (await listAddonReleases(kube)).filter(({ scope }) => scope);
  const findings = ADDONS.map(async (addon) => {
    const release = ours.find(({ name }) => name === addon.name);
    if (!release) return [await absence(kube, addon, capabilities, settings)];
    const found = await releaseFindings(kube, addon, release);
    return isAskedFor(addon, settings, capabilities) ? found : found.map((each) => withAddonFlag(each, addon));
  });
  const more = [alertFindings(kube, settings.monitoringNamespace), issuerFindings(kube, capabilities, settings)];
  return (await Promise.all([...findings, ...more])).flat();
}

/** Prometheus and Loki have no authentication, so an Ingress to either one exposes metrics or logs. */
export async function exposureFindings(kube: Kube, namespace: string): Promise<Finding[]> {
  return (await kube.list(INGRESSES, { namespace })).flatMap(({ metadata: { name }, spec }) => {
    const paths = (spec?.rules ?? []).flatMap(({ http }) => http?.paths ?? []);
    const open = [spec?.defaultBackend, ...paths.map(({ backend }) => backend)]
      .map((backend) => backend?.service?.name ?? '')
      .find((service) => /prometheus|loki/.test(service) && !/grafana/.test(service));
    if (!open) return [];
    return warn(
      `exposed.${name}`,
      `Ingress ${namespace}/${name} exposes ${open}, which has no authentication, to anyone who can reach the ingress controller.`,
      `Add authentication to the Ingress. Or run \`slipway install --no-auto-install\`, then \`kubectl -n ${namespace} delete ingress ${name}\`.`,
    );
  });
}

/** A plain install leaves an add-on alone unless it is turned on, even if Slipway installed it earlier. */
function withAddonFlag(finding: Finding, { setting }: Addon): Finding {
  const command = `\`slipway install --${nameOf(setting, SETTINGS[setting])}\``;
  return { ...finding, fix: finding.fix?.replace('`slipway install`', command) };
}

async function absence(kube: Kube, addon: Addon, capabilities: Capabilities, settings: Settings): Promise<Finding> {
  const { name, setting } = addon;
  const id = `component.${name}`;
  if (!isAskedFor(addon, settings, capabilities)) return turnedOff(id, `${name} is off.`);
  const provided = addon.providedBy?.(settings, capabilities);
  if (provided) return skip(id, `${name} is not checked, since ${provided}.`);
  const existing = await findExistingInstall(kube, addon, settings);
  if (existing) return skip(id, `${name} is not checked, since ${existing.description} was not installed by Slipway.`);
  if (setting === 'monitoring' && !checkSize(settings, await readCapacity(kube), false).go) {
    return skip(id, `${name} is off, since the cluster is too small for it.`);
  }
  return fail(id, `${name} is not installed.`, 'Run `slipway install`.');
}

async function releaseFindings(kube: Kube, addon: Addon, release: InstalledRelease): Promise<Finding[]> {
  const { name, chart } = addon;
  const id = `component.${name}`;
  const record = recordOf(release);
  if (release.status !== 'deployed') {
    return [fail(id, `The Helm release ${name} is ${release.status}: ${record.info.description}`, REPAIR)];
  }
  const objects = manifestOf(release);
  const lasting = [...objects.filter(({ kind }) => kind !== 'Job'), ...operatorWorkloads(objects)];
  const [drift, unready] = await Promise.all([findDrift(kube, objects), unreadyWorkloads(kube, lasting)]);
  const { version } = record.chart.metadata;
  const findings: Finding[] = [];
  if (unready.length > 0) findings.push(fail(id, `${name} is not ready. ${firstOf(unready, 1)}`, REPAIR));
  if (drift.length > 0) findings.push(fail(`drift.${name}`, `${name} has drifted: ${firstOf(drift, 3)}.`, REPAIR));
  if (findings.length === 0) findings.push(pass(id, `${name} ${version} is ready in ${release.namespace}.`));
  if (release.changedByHand) {
    const fix = `The next \`slipway install\` reverts that change. To keep it, pass --component-values ${name}=FILE.`;
    findings.push(warn(`revision.${name}`, `${name} was changed with Helm, outside Slipway.`, fix));
  } else if (version !== chart.version) {
    findings.push(
      warn(`revision.${name}`, `This version of Slipway installs ${name} ${chart.version}.`, 'Run `slipway install`.'),
    );
  }
  return [...findings, ...((await addon.findings?.(kube, objects)) ?? [])];
}

function firstOf(lines: string[], most: number): string {
  return [...lines.slice(0, most), ...(lines.length > most ? [`and ${lines.length - most} more`] : [])].join('; ');
}
