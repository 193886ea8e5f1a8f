import { type Finding, fail, pass, skip, warn } from '../engine/findings.ts';
import type { Kube } from '../kube/client.ts';
import type { Capabilities } from '../kube/cluster.ts';
import { driftOf } from '../kube/helm/manifest.ts';
import { type InstalledRelease, manifestOf, recordOf } from '../kube/helm/release.ts';
import type { KubeObject } from '../kube/objects.ts';
import { INGRESSES } from '../kube/resources.ts';
import { unreadyWorkloads } from '../kube/rollout.ts';
import type { Settings } from '../settings/table.ts';
import type { Addon } from './addon.ts';
import { STACK } from './monitoring/names.ts';
import { capacityOf, checkSize } from './monitoring/sizes.ts';
import { operatorWorkloads, queryTargets } from './monitoring/verify.ts';
import { ADDONS, componentReleases, isAskedFor } from './plan.ts';
import { rivalOf } from './survey.ts';

const REPAIR = 'Run `slipway install`, which puts it right or shows what blocks it.';

/** At least one line for monitoring and for each of the essentials. */
export async function addonFindings(kube: Kube, offers: Capabilities, settings: Settings): Promise<Finding[]> {
  const ours = (await componentReleases(kube)).filter(({ scope }) => scope);
  const findings = ADDONS.map(async (component) => {
    const release = ours.find(({ name }) => name === component.name);
    return release ? releaseFindings(kube, component, release) : [await absence(kube, component, offers, settings)];
  });
  return (await Promise.all(findings)).flat();
}

/** Prometheus and Loki have no login of their own, so an Ingress to either gives away metrics or logs. */
export async function exposureFindings(kube: Kube, namespace: string): Promise<Finding[]> {
  return (await kube.list(INGRESSES, { namespace })).flatMap(({ metadata: { name }, spec }) => {
    const paths = (spec?.rules ?? []).flatMap(({ http }) => http?.paths ?? []);
    const open = [spec?.defaultBackend, ...paths.map(({ backend }) => backend)]
      .map((backend) => backend?.service?.name ?? '')
      .find((service) => /prometheus|loki/.test(service) && !/grafana/.test(service));
    if (!open) return [];
    return warn(
      `exposed.${name}`,
      `Ingress ${namespace}/${name} opens ${open}, which has no login, to anyone who reaches the ingress controller.`,
      `Put a login in front of it; or run \`slipway install --no-auto-install\`, then \`kubectl -n ${namespace} delete ingress ${name}\`.`,
    );
  });
}

async function absence(kube: Kube, component: Addon, offers: Capabilities, settings: Settings): Promise<Finding> {
  const { name, setting } = component;
  const id = `component.${name}`;
  if (!isAskedFor(component, settings, offers)) return skip(id, `${name} is off.`);
  const provided = component.providedBy?.(settings, offers);
  if (provided) return skip(id, `${name} is not checked, since ${provided}.`);
  const rival = await rivalOf(kube, component, settings);
  if (rival) return skip(id, `${name} is not checked, since ${rival} is someone else's.`);
  if (setting === 'monitoring' && !checkSize(settings, await capacityOf(kube), false).go) {
    return skip(id, `${name} is off, since the cluster is too small for it.`);
  }
  return fail(id, `${name} is not installed.`, 'Run `slipway install`.');
}

async function releaseFindings(kube: Kube, { name, chart }: Addon, release: InstalledRelease): Promise<Finding[]> {
  const id = `component.${name}`;
  const record = recordOf(release);
  if (release.status !== 'deployed') {
    return [fail(id, `The Helm release ${name} is ${release.status}: ${record.info.description}`, REPAIR)];
  }
  const objects = manifestOf(release);
  const lasting = [...objects.filter(({ kind }) => kind !== 'Job'), ...operatorWorkloads(objects)];
  const [drift, unready] = await Promise.all([driftOf(kube, objects), unreadyWorkloads(kube, lasting)]);
  const { version } = record.chart.metadata;
  const findings: Finding[] = [];
  if (unready.length > 0) findings.push(fail(id, `${name} is not ready. ${firstOf(unready, 1)}`, REPAIR));
  if (drift.length > 0) findings.push(fail(`drift.${name}`, `${name} has drifted: ${firstOf(drift, 3)}.`, REPAIR));
  if (findings.length === 0) findings.push(pass(id, `${name} ${version} is ready in ${release.namespace}.`));
  if (release.changedByHand) {
    const fix = `The next \`slipway install\` undoes that; to keep it, give --component-values ${name}=FILE.`;
    findings.push(warn(`revision.${name}`, `${name} was changed with Helm, outside Slipway.`, fix));
  } else if (version !== chart.version) {
    findings.push(warn(`revision.${name}`, `This Slipway has ${name} ${chart.version}.`, 'Run `slipway install`.'));
  }
  return name === STACK ? [...findings, ...(await targetFindings(kube, objects))] : findings;
}

async function targetFindings(kube: Kube, objects: KubeObject[]): Promise<Finding[]> {
  const id = 'monitoring.targets';
  const targets = await queryTargets(kube, objects);
  if (!targets) return [];
  if ('problem' in targets) return [fail(id, `${targets.problem}.`, REPAIR)];
  if (targets.down.length === 0) return [pass(id, `Every Prometheus target is up (${targets.live}).`)];
  return [warn(id, `Prometheus cannot scrape ${targets.down.join(', ')}.`, 'See the Targets page of Prometheus.')];
}

function firstOf(lines: string[], most: number): string {
  return [...lines.slice(0, most), ...(lines.length > most ? [`and ${lines.length - most} more`] : [])].join('; ');
}
