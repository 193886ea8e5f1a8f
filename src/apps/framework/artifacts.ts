import type { ToolName } from '../../download/tools.ts';
import type { Activity } from '../../engine/plan.ts';
import type { Values } from '../../engine/values.ts';
import { chartAddress, fetchChart } from '../../kube/helm/helm.ts';
import type { Chart } from '../../kube/helm/release.ts';
import type { Settings } from '../../settings/table.ts';
import { type App, isStep } from './app.ts';
import { withDefaults } from './inputs.ts';
import { fetchRemote, type ObjectSource, type PublishedFile, remoteOf } from './sources.ts';

export interface Artifacts {
  /** Manifests, and archives of kustomizations. */
  manifests: PublishedFile[];
  charts: Chart[];
  tools: ToolName[];
  sources: ObjectSource[];
}

/** Lists what an install downloads, including its prerequisites if requested. This makes no network request. */
export function artifacts(app: App, chosen: Values, settings: Pick<Settings, 'withPrerequisites'>): Artifacts {
  const values = withDefaults(app.inputs, chosen);
  const shared = settings.withPrerequisites ? (app.prerequisites?.(values) ?? []).flatMap(({ parts }) => parts) : [];
  const sources = [...shared, ...app.parts(values, 'render').filter(isStep)].flatMap(({ source }) =>
    typeof source === 'object' ? [source] : [],
  );
  const uses = (kind: ObjectSource['kind']): boolean => sources.some((source) => source.kind === kind);
  return {
    sources,
    manifests: [...new Map(sources.flatMap((each) => remoteOf(each) ?? []).map((each) => [each.url, each])).values()],
    charts: sources.flatMap((each) =>
      each.kind === 'helm' && each.release.chart.repository ? each.release.chart : [],
    ),
    tools: [...(uses('helm') ? ['helm' as const] : []), ...(uses('kustomize') ? ['kubectl' as const] : [])],
  };
}

/** Downloads the artifacts. `seedCache(address, …)` with each file lets another machine install offline. */
export function fetchArtifacts(
  { manifests, charts }: Artifacts,
  settings: Settings,
  activity: Activity,
): Promise<{ address: string; path: string }[]> {
  return Promise.all([
    ...manifests.map(async (each) => ({ address: each.url, path: await fetchRemote(each, settings, activity) })),
    ...charts.map(async (each) => ({ address: chartAddress(each), path: await fetchChart(each, settings, activity) })),
  ]);
}
