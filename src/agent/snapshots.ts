import { isLatest } from '../host/image-name.ts';
import type { Kube } from '../kube/client.ts';
import { type Deployment, decodeSecret, encodeSecret, type KubeObject, named, OURS, SECRETS } from '../kube/objects.ts';
import type { AgentSpec } from './manifests.ts';

// The agent to roll back to. It is kept in the cluster, so that a killed run loses nothing.

export type PreviousSettings = AgentSpec & {
  /** The digest of the image that worked, which its tag may no longer lead to. */
  ranAs?: string;
  /** The chart's, for an agent that Helm installed. */
  release?: string;
};

export interface Replaced {
  deployment: Deployment;
  sources: KubeObject[];
  /** The other objects whose names Slipway's agent takes. */
  displaced: KubeObject[];
  /** The digest of the image that it ran. */
  ranAs?: string;
}

class SnapshotSecret<T> {
  constructor(
    readonly name: string,
    private readonly key: string,
  ) {}

  async read(kube: Kube, namespace: string): Promise<T | undefined> {
    const text = decodeSecret(await kube.get(SECRETS, this.name, namespace))[this.key];
    return text ? JSON.parse(text) : undefined;
  }

  async save(kube: Kube, namespace: string, snapshot: T): Promise<void> {
    const data = encodeSecret({ [this.key]: JSON.stringify(snapshot) });
    await kube.apply({ ...SECRETS, metadata: { name: this.name, namespace, labels: OURS }, data });
  }

  drop(kube: Kube, namespace: string): Promise<void> {
    return kube.remove(named(SECRETS, this.name, namespace));
  }
}

/** The settings that worked, until new ones have registered. */
export const PREVIOUS = new SnapshotSecret<PreviousSettings>('pipeops-agent-previous', 'settings');
/** The objects of an agent that is adopted or changes its runtime, from before the first change to the end. */
export const REPLACED = new SnapshotSecret<Replaced>('pipeops-agent-replaced', 'objects');

/** If the pod that failed ran another build of `latest`, that may be just what failed, so the old one is pinned. */
export function specToRestore({ ranAs, release: _, ...spec }: PreviousSettings, failedAs?: string): AgentSpec {
  const mayHaveMoved = !!ranAs && isLatest(spec.agentImage) && failedAs !== ranAs;
  return mayHaveMoved ? { ...spec, build: { digest: ranAs, pinned: true } } : spec;
}
