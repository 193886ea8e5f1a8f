import { releasesFor } from '../addons/plan.ts';
import { vendorsChart } from '../agent/runtimes/chart.ts';
import { wantedRelease } from '../agent/spec.ts';
import type { App } from '../apps/framework/app.ts';
import { type Artifacts, artifacts } from '../apps/framework/artifacts.ts';
import { imagesIn, type ObjectSource, remoteOf } from '../apps/framework/sources.ts';
import { valuesToRender } from '../apps/render/references.ts';
import { k3s } from '../distros/k3s/k3s.ts';
import { usageError } from '../engine/errors.ts';
import { isMap, type Values } from '../engine/values.ts';
import { nameOnNode } from '../host/image-name.ts';
import type { Chart, Release } from '../kube/helm/release.ts';
import { CRDS, type KubeObject } from '../kube/objects.ts';
import type { Settings } from '../settings/table.ts';

/** The releases of monitoring and the essentials on k3s. The size changes none of their charts or images. */
export function componentsFor(settings: Settings, ours = true): Release[] {
  return releasesFor(settings, { ...k3s.capabilities, ours }, 'small');
}

export function agentChartFor(settings: Settings): Chart | undefined {
  return settings.agent && settings.agentVia === 'helm' ? vendorsChart(wantedRelease(settings)) : undefined;
}

/** All that an install with these settings and apps would download, beside k3s. It contacts nothing. */
export async function contentsFor(settings: Settings, apps: { app: App; given: Values }[]): Promise<Artifacts> {
  const releases = componentsFor(settings);
  const own: Artifacts = {
    manifests: [],
    charts: [...releases.map(({ chart }) => chart), ...[agentChartFor(settings) ?? []].flat()],
    tools: ['helm'],
    sources: releases.map((release): ObjectSource => ({ kind: 'helm', release })),
  };
  const all = [own];
  for (const { app, given } of apps) {
    if (app.name === 'nvke') {
      const message = "A bundle cannot hold nvke, whose vendor's scripts download as they run.";
      throw usageError('bundle-unsuitable', message, 'Leave that --app out.');
    }
    // No secret is needed to tell what an app downloads.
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
    `${name} builds from ${source.git.repository}, which only git can fetch, so a bundle cannot hold it.`,
    'Check that repository out beside the recipe, and name the folder.',
  );
}

const NAMES_AN_IMAGE = /image|reloader/i;
/** Prometheus' operator is told of Thanos, which runs only where a resource asks for it. */
const ONLY_A_DEFAULT = /default-base-image/;
const WITH_TAG_OR_DIGEST = /^[a-z0-9][\w.-]*(:\d+)?(\/[\w.-]+)+(:[\w.-]+|(:[\w.-]+)?@sha256:[0-9a-f]{64})$/;

/** Those of pods and custom resources, and those that an operator is told to start by a flag or a variable. */
export function imagesNeededBy(objects: KubeObject[]): string[] {
  const told = optionsIn(objects.filter(({ kind }) => kind !== CRDS.kind).map(({ spec }) => spec))
    .filter(
      ([name, value]) => NAMES_AN_IMAGE.test(name) && !ONLY_A_DEFAULT.test(name) && WITH_TAG_OR_DIGEST.test(value),
    )
    .map(([, value]) => value);
  return [...new Set([...imagesIn(objects), ...told].filter(Boolean).map(nameOnNode))].sort();
}

function optionsIn(value: unknown): [name: string, value: string][] {
  if (Array.isArray(value)) return value.flatMap(optionsIn);
  if (!isMap(value)) return [];
  const words = [value.command, value.args].flat().flatMap((word) => (typeof word === 'string' ? word.split('=') : []));
  const flags = words.flatMap((word, index): [string, string][] =>
    word.startsWith('-') ? [[word, words[index + 1] ?? '']] : [],
  );
  const variables = [value.env].flat().filter(isMap);
  return [
    ...flags,
    ...variables.map((each): [string, string] => [String(each.name), String(each.value)]),
    ...optionsIn(Object.values(value)),
  ];
}
