import { withTimeout } from '../../engine/async.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { type Activity, doneIf, type Step, type StepContext } from '../../engine/plan.ts';
import { mergeValues } from '../../engine/values.ts';
import type { Settings } from '../../settings/table.ts';
import { applyAll, digestOf, ensureNamespace, mapConcurrent, readAll } from '../apply.ts';
import { type Kube, listApiVersions } from '../client.ts';
import type { Cluster } from '../cluster.ts';
import { isOurs, type KubeObject, OURS, releaseOwning, SECRETS } from '../objects.ts';
import { alwaysPulls, pullFilter } from '../pull-policy.ts';
import { replaceStuckPods, unreadyWorkloads, waitForWorkloads } from '../rollout.ts';
import { waitForObject } from '../watch.ts';
import { chartIdentity, openHelm, templateChart } from './helm.ts';
import { watchingHooks } from './hooks.ts';
import { crdsIn, findDrift, parseManifest } from './manifest.ts';
import {
  findRelease,
  INPUTS_LABEL,
  type InstalledRelease,
  manifestOf,
  RELEASE_LABEL,
  REVISION_LABEL,
  type Release,
  type ReleaseName,
  recordOf,
  rewriteRecord,
  SCOPE_LABEL,
} from './release.ts';

export const RELEASE_TIMEOUT_MS = 900_000;
const REVISIONS_KEPT = 5;
/** If an earlier Slipway process was killed, the Helm process that it started may still be running. */
const SETTLE_MS = 10_000;

/**
 * Installs, upgrades or recovers a release, and waits until it is ready. An unchanged release needs neither Helm nor
 * the chart.
 */
export function releaseStep(
  wanted: (context: StepContext) => Promise<Release>,
  cluster: Cluster,
  settings: Settings,
): Omit<Step, 'id' | 'title'> {
  return {
    timeoutMs: RELEASE_TIMEOUT_MS,
    async inspect(context) {
      const kube = await cluster.kube(context.signal);
      const { objects } = await examine(kube, await wanted(context), settings);
      return doneIf(!!objects && (await unreadyWorkloads(kube, objects)).length === 0);
    },
    apply: async (context) => installRelease(await wanted(context), cluster, settings, context),
  };
}

export async function installRelease(
  release: Release,
  cluster: Cluster,
  settings: Settings,
  activity: Activity,
): Promise<void> {
  const kube = await cluster.kube(activity.signal);
  const { installed, objects } = await examine(kube, release, settings);
  if (installed && isInterrupted(installed)) await unlock(kube, installed, activity);
  const deployed = objects ?? (await deploy(release, cluster, settings, activity));
  await replaceStuckPods(kube, deployed);
  if (!release.noWait) await waitForWorkloads(kube, deployed, activity);
}

async function examine(kube: Kube, release: Release, { offline }: Settings) {
  const installed = await findRelease(kube, release);
  if (installed && !installed.scope) throw notOurs(release);
  const intact = await intactObjects(kube, release, installed);
  return { installed, objects: offline && alwaysPulls(intact ?? []) ? undefined : intact };
}

function notOurs({ name, namespace }: ReleaseName): SlipwayError {
  return new SlipwayError('release-not-ours', `The Helm release ${namespace}/${name} was not installed by Slipway.`, {
    fix: `Keep that release and disable this component in Slipway, or remove the release with \`helm -n ${namespace} uninstall ${name}\`.`,
  });
}

async function digestInputs({ chart, values, scope }: Release): Promise<string> {
  return digestOf([await chartIdentity(chart), mergeValues(values), scope]);
}

/** Returns the release's objects if it is deployed with the requested inputs and the objects have not drifted. */
async function intactObjects(
  kube: Kube,
  release: Release,
  installed: InstalledRelease | undefined,
): Promise<KubeObject[] | undefined> {
  if (installed?.status !== 'deployed' || installed.changedByHand) return undefined;
  if (installed.secret.metadata.labels?.[INPUTS_LABEL] !== (await digestInputs(release))) return undefined;
  const objects = manifestOf(installed);
  if ((await findDrift(kube, objects)).length > 0) return undefined;
  const { jobs = [], lasting = [] } = Object.groupBy(objects, ({ kind }) => (kind === 'Job' ? 'jobs' : 'lasting'));
  return [...lasting, ...(await readAll(kube, jobs))];
}

function isInterrupted({ status }: InstalledRelease): boolean {
  return status.startsWith('pending-') || status === 'uninstalling';
}

/** Marks an interrupted revision as failed, so that Helm can upgrade it. No object is deleted, so volumes are safe. */
async function unlock(kube: Kube, stuck: InstalledRelease, activity: Activity): Promise<void> {
  activity.progress(`Recovering ${stuck.name}, which an earlier run left ${stuck.status}`);
  const patience = withTimeout(SETTLE_MS, activity.signal);
  const hasMovedOn = (live: KubeObject | undefined): boolean => live?.metadata.labels?.status !== stuck.status;
  await waitForObject(kube.until(patience), SECRETS, stuck.secret.metadata, hasMovedOn).catch((error) => {
    if (!patience.aborted) throw error;
  });
  const still = await findRelease(kube, stuck);
  if (!still || !isInterrupted(still)) return;
  const record = recordOf(still);
  const info = { ...record.info, status: 'failed', description: 'Interrupted' };
  await rewriteRecord(kube, still, { ...record, info });
}

async function deploy(
  release: Release,
  cluster: Cluster,
  settings: Settings,
  activity: Activity,
): Promise<KubeObject[]> {
  const kube = await cluster.kube(activity.signal);
  const capabilities = { kubeVersion: await kube.version(), apiVersions: await listApiVersions(kube) };
  const { chartPath, rendered } = await templateChart(release, settings, activity, capabilities);
  await ensureNamespace(kube, release.namespace);
  await applyCrds(kube, release, crdsIn(rendered), activity);

  const helm = await openHelm(settings, activity, cluster.access);
  const labels = {
    [SCOPE_LABEL]: release.scope,
    [INPUTS_LABEL]: await digestInputs(release),
    [REVISION_LABEL]: ((await findRelease(kube, release))?.revision ?? 0) + 1,
  };
  const filter = settings.offline && alwaysPulls(parseManifest(rendered)) ? await pullFilter(helm.major) : undefined;
  const argv = [
    ...['upgrade', '--install', release.name, chartPath, `--namespace=${release.namespace}`],
    ...['--values=-', '--reset-values', '--skip-crds', `--history-max=${REVISIONS_KEPT}`],
    `--timeout=${settings.timeout ?? RELEASE_TIMEOUT_MS}ms`,
    ...Object.entries(labels).map(([key, value]) => `--labels=${key}=${value}`),
    ...(helm.major >= 4 ? ['--server-side=true', '--force-conflicts'] : []),
    ...(filter?.argv ?? []),
  ];
  activity.progress(`Helm is installing ${release.name}`);
  await watchingHooks(kube, release, activity, (signal) =>
    helm.run(argv, { values: release.values, signal, env: filter?.env }),
  );
  const installed = await findRelease(kube, release);
  if (!installed) throw new Error(`Helm left no record of ${release.name}`);
  return manifestOf(installed);
}

/**
 * Uses server-side apply, because some CRDs are too large for client-side apply. It skips CRDs that another Helm
 * release owns.
 */
async function applyCrds(kube: Kube, release: Release, crds: KubeObject[], activity: Activity): Promise<void> {
  if (crds.length > 0) activity.progress(`Applying the CRDs of ${release.name}`);
  const wanted = await mapConcurrent(crds, async (crd) => {
    const live = await kube.read(crd);
    if (releaseOwning(live)) return [];
    if (live && !isOurs(live)) return [crd];
    const labels = { ...crd.metadata.labels, ...OURS, [RELEASE_LABEL]: release.name, [SCOPE_LABEL]: release.scope };
    return [{ ...crd, metadata: { ...crd.metadata, labels } }];
  });
  await applyAll(kube, wanted.flat());
}
