import { usageError } from '../../engine/errors.ts';
import type { Release } from '../../kube/helm/release.ts';
import type { KubeObject } from '../../kube/objects.ts';
import type { Kustomization } from '../framework/kustomization.ts';

export type InGit = Kustomization & Required<Pick<Kustomization, 'git'>>;

export interface Rendered {
  objects: KubeObject[];
  /** What the user has to do besides. */
  notes: string[];
}

/** How one GitOps tool is told to follow a source. Pruning is always off, since it would delete CRDs and their data. */
export interface GitOpsTool {
  kustomization(name: string, source: InGit): Rendered;
  release(name: string, release: Release, repository: string): Rendered;
  /** For objects that are committed as they are. */
  annotations: Record<string, string>;
}

export function notRenderable(message: string, fix: string): Error {
  return usageError('app-not-renderable', message, fix);
}
