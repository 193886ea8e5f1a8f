import { ADDONS, releasesFor } from '../addons/plan.ts';
import { vendorsChart } from '../agent/runtimes/chart.ts';
import { wantedRelease } from '../agent/spec.ts';
import type { App } from '../apps/framework/app.ts';
import { type Artifacts, artifacts } from '../apps/framework/artifacts.ts';
import { type ObjectSource, remoteOf } from '../apps/framework/sources.ts';
import { findApp } from '../apps/list.ts';
import { valuesToRender } from '../apps/render/references.ts';
import { k3s } from '../distros/k3s/k3s.ts';
import { cachePath, isIntact } from '../download/cache.ts';
import { usageError } from '../engine/errors.ts';
import type { Values } from '../engine/values.ts';
import { VERSION } from '../engine/version.ts';
import { nameOnNode } from '../host/image-name.ts';
import { chartAddress } from '../kube/helm/helm.ts';
import type { Chart, Release } from '../kube/helm/release.ts';
import type { Overrides } from '../settings/resolve.ts';
import { nameOf } from '../settings/setting.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';
import { type Bundle, filesOf, lacking, versionOf } from './open.ts';

/**
 * The Helm releases of monitoring and the essential add-ons on k3s. Their charts and images are the same for every
 * size.
 */
export function componentsFor(settings: Settings, ours = true): Release[] {
  return releasesFor(settings, { ...k3s.capabilities, ours }, 'small');
}

export function agentChartFor(settings: Settings): Chart | undefined {
  return settings.agent && settings.agentVia === 'helm' ? vendorsChart(wantedRelease(settings)) : undefined;
}

/**
 * Lists everything except k3s that an install with these settings and apps would download. This does not use the
 * network.
 */
export async function contentsFor(settings: Settings, apps: { app: App; given: Values }[]): Promise<Artifacts> {
  const releases = componentsFor(settings);
  const own: Artifacts = {
    manifests: [],
    charts: [...releases.map(({ chart }) => chart), ...[agentChartFor(settings) ?? []].flat()],
    tools: ['helm', 'restic'],
    sources: releases.map((release): ObjectSource => ({ kind: 'helm', release })),
  };
  const all = [own];
  for (const { app, given } of apps) {
    if (app.name === 'nvke') {
      const message = "A bundle cannot contain nvke, because its vendor's scripts download files while they run.";
      throw usageError('bundle-unsuitable', message, 'Remove that --app flag.');
    }
    // An app's downloads do not depend on its secret inputs.
    const found = artifacts(app, await valuesToRender(app, given), settings);
    for (const source of found.sources) requireArchive(app, source);
    all.push(found);
  }
  return {
    manifests: all.flatMap(({ manifests }) => manifests),
    charts: all.flatMap(({ charts }) => charts),
    tools: [...new Set(all.flatMap(({ tools }) => tools))],
    sources: all.flatMap(({ sources }) => sources),
  };
}

function requireArchive({ name }: App, source: ObjectSource): void {
  if (source.kind !== 'kustomize' || !source.git || remoteOf(source)) return;
  throw usageError(
    'bundle-unsuitable',
    `${name} builds from ${source.git.repository}, which only git can fetch, so a bundle cannot contain it.`,
    'Clone that repository next to the recipe, and use its directory in the recipe.',
  );
}

export function requireK3s({ clusterType, kubeconfig, context, agentVia }: Settings): void {
  const other =
    (!['auto', 'k3s'].includes(clusterType) && `the cluster type is ${clusterType}`) ||
    (clusterType === 'auto' && (kubeconfig || context) && 'a kubeconfig or a context selects another cluster') ||
    (['docker', 'binary'].includes(agentVia) && `--agent-via ${agentVia} creates no cluster`);
  if (!other) return;
  throw usageError(
    'bundle-unsuitable',
    `A bundle is for k3s, and ${other}.`,
    'Remove that setting. Without internet access, other clusters need --mirror and --registry-mirror.',
  );
}

/** Adds the versions that the bundle contains to the user's overrides. */
export function withBundleVersions(bundle: Bundle, given: Overrides): Overrides {
  const { agent, helm, kubectl } = bundle;
  return {
    offline: true,
    ...(agent && { agentImage: agent.image }),
    ...(agent?.release && { agentVia: 'helm', agentRelease: agent.release }),
    ...given,
    ...versionOf(bundle, given),
    clusterType: 'k3s',
    helmVersion: helm,
    ...(kubectl && { kubectlVersion: kubectl }),
  };
}

/**
 * For a new cluster, disables the components that the bundle was created without. Anything else that is missing is an
 * error.
 */
export async function fitCluster(
  bundle: Bundle,
  settings: Settings,
  { isNew, ours }: { isNew: boolean; ours: boolean },
): Promise<Overrides> {
  const leftOut: Record<string, false> = {};
  const addresses = filesOf(bundle, 'download').map(({ address }) => address);
  // Charts from an earlier bundle are still in the cache.
  const isChartAvailable = async (chart: Chart): Promise<boolean> =>
    addresses.includes(chartAddress(chart)) || (!isNew && isIntact(cachePath(chartAddress(chart))));
  const wanted = componentsFor(settings, ours).map(({ name }) => name);
  for (const { name, chart, setting } of ADDONS) {
    if (!wanted.includes(name) || settings[setting] === false || setting in leftOut || (await isChartAvailable(chart)))
      continue;
    const what = `the chart ${name} ${chart.version}`;
    if (bundle.components.includes(name)) {
      throw lacking(`${what}, which Slipway ${VERSION} installs`, `Use the bundle's own Slipway ${bundle.slipway}`);
    }
    if (!isNew || settings[setting]) {
      throw lacking(what, `Pass --no-${nameOf(setting, SETTINGS[setting])} if the cluster does not need it`);
    }
    leftOut[setting] = false;
  }
  for (const given of settings.app) {
    const { name } = await findApp(given);
    if (!bundle.apps.includes(name)) throw lacking(`the app ${name}`, 'Remove that --app flag');
  }
  if (!settings.agent) return leftOut;

  const chart = agentChartFor(settings);
  if (chart && !(await isChartAvailable(chart))) throw lacking("the agent's chart", 'Pass --agent-via manifest');
  const held = filesOf(bundle, 'image').find(({ image }) => image === nameOnNode(settings.agentImage));
  if (!held) {
    const otherwise = bundle.agent ? `Omit the image and its tag to use ${bundle.agent.image}` : 'Pass --no-agent';
    throw lacking(`the agent's image ${settings.agentImage}`, otherwise);
  }
  // With the digest set, a new build under the same tag causes a rollout. An image that is referenced by digest cannot
  // change.
  return settings.agentImage.includes('@') ? leftOut : { ...leftOut, agentDigest: held.digest };
}
