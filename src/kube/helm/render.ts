import { PINNED } from '../../download/versions.ts';
import type { Activity } from '../../engine/step.ts';
import type { Settings } from '../../settings/table.ts';
import type { KubeObject } from '../objects.ts';
import { fetchChart } from './chart.ts';
import { openHelm } from './helm.ts';
import { parseManifest } from './manifest.ts';
import type { Release } from './release.ts';

/** What a chart is told of the cluster. */
export interface Capabilities {
  kubeVersion?: string;
  apiVersions?: string[];
}

/** Every object of a release, with its CRDs and hooks but not its tests. It needs no cluster. */
export async function renderChart(
  release: Release,
  settings: Settings,
  activity: Activity,
  capabilities?: Capabilities,
): Promise<KubeObject[]> {
  return parseManifest((await templateOf(release, settings, activity, capabilities)).rendered);
}

export async function templateOf(
  { name, namespace, chart, values }: Release,
  settings: Settings,
  activity: Activity,
  { kubeVersion = PINNED.k3s, apiVersions = [] }: Capabilities = {},
): Promise<{ chartPath: string; rendered: string }> {
  const helm = await openHelm(settings, activity);
  const chartPath = await fetchChart(chart, settings, activity);
  const argv = [
    'template',
    name,
    chartPath,
    `--namespace=${namespace}`,
    '--values=-',
    '--include-crds',
    '--skip-tests',
  ];
  const told = [`--kube-version=${kubeVersion}`, ...apiVersions.map((version) => `--api-versions=${version}`)];
  return { chartPath, rendered: await helm.run([...argv, ...told], { values }) };
}
