import { findTool } from '../../download/tools.ts';
import type { Activity } from '../../engine/step.ts';
import { renderChart } from '../../kube/helm/chart.ts';
import type { Release } from '../../kube/helm/release.ts';
import type { KubeObject } from '../../kube/objects.ts';
import { LIMITS, readUserFile } from '../../settings/input.ts';
import type { Settings } from '../../settings/table.ts';
import { fetchRemote, isCached, type PublishedFile } from './fetch.ts';
import { archiveOf, buildKustomization, type Kustomization } from './kustomization.ts';
import { type ImageOverrides, readManifest, withImages } from './manifest.ts';

export interface ManifestSource {
  kind: 'manifest';
  /** Where it is published, or a path on this machine. */
  from: PublishedFile | string;
  images?: ImageOverrides;
  /** For objects that name none. */
  namespace?: string;
  /** The same objects in a Git repository, for Flux and Argo CD to follow. */
  inGit?: Kustomization;
}

/** Where a part's objects come from. */
export type ObjectSource =
  | { kind: 'objects'; objects: KubeObject[]; namespace?: string }
  | ManifestSource
  | ({ kind: 'kustomize' } & Kustomization)
  | { kind: 'helm'; release: Release };

/** The objects, with no cluster needed. */
export async function objectsOf(source: ObjectSource, settings: Settings, activity: Activity): Promise<KubeObject[]> {
  switch (source.kind) {
    case 'objects':
      return source.objects;
    case 'kustomize':
      return buildKustomization(source, settings, activity);
    case 'helm':
      return renderChart(source.release, settings, activity);
    case 'manifest': {
      const { from, images } = source;
      const file = typeof from === 'string' ? from : await fetchRemote(from, settings, activity);
      const text = readUserFile(file, 'manifest', LIMITS.manifestBytes);
      return withImages(readManifest(text, typeof from === 'string' ? from : from.url), images);
    }
  }
}

/** The namespace of the objects that name none. */
export function namespaceOf(source: ObjectSource): string | undefined {
  return source.kind === 'helm' ? source.release.namespace : source.namespace;
}

/** The file that has to be downloaded for it, other than a chart. */
export function remoteOf(source: ObjectSource): PublishedFile | undefined {
  if (source.kind === 'kustomize') return archiveOf(source);
  return source.kind === 'manifest' && typeof source.from !== 'string' ? source.from : undefined;
}

export async function needsNetwork(source: ObjectSource, settings: Settings): Promise<boolean> {
  const remote = remoteOf(source);
  if (remote && !(await isCached(remote))) return true;
  return source.kind === 'kustomize' && ((!!source.git && !remote) || !(await findTool('kubectl', settings)));
}
