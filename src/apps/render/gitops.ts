import { usageError } from '../../engine/errors.ts';
import { mergeValues } from '../../engine/values.ts';
import { parseImage } from '../../host/image-name.ts';
import type { Release } from '../../kube/helm/release.ts';
import type { KubeObject } from '../../kube/objects.ts';
import { type Kustomization, kindOfRef, overlayOf } from '../framework/sources.ts';
import { secretNote, splitValues } from './references.ts';

type InGit = Kustomization & Required<Pick<Kustomization, 'git'>>;

export interface Rendered {
  objects: KubeObject[];
  /** What the user must do in addition to applying the objects. */
  notes: string[];
}

/**
 * How one GitOps tool is configured to sync a source. Pruning is always off, since it would delete CRDs and their data.
 */
export interface GitOpsTool {
  kustomization(name: string, source: InGit): Rendered;
  release(name: string, release: Release, repository: string): Rendered;
  /** For objects that are committed as they are. */
  annotations: Record<string, string>;
}

export function notRenderable(message: string, fix: string): Error {
  return usageError('app-not-renderable', message, fix);
}

const NAMESPACE = 'flux-system';
const SOURCE = 'source.toolkit.fluxcd.io/v1';

function fluxObject(apiVersion: string, kind: string, name: string, spec: object): KubeObject {
  return { apiVersion, kind, metadata: { name, namespace: NAMESPACE }, spec: { interval: '1h', ...spec } };
}

export const FLUX: GitOpsTool = {
  annotations: { 'kustomize.toolkit.fluxcd.io/prune': 'disabled' },

  kustomization(name, source) {
    const { git, path, namespace } = source;
    const objects = [
      fluxObject(SOURCE, 'GitRepository', name, { url: git.repository, ref: { [kindOfRef(git.ref)]: git.ref } }),
      fluxObject('kustomize.toolkit.fluxcd.io/v1', 'Kustomization', name, {
        sourceRef: { kind: 'GitRepository', name },
        path: `./${path}`,
        targetNamespace: namespace,
        prune: false,
        wait: true,
        ...overlayOf(source),
      }),
    ];
    return { objects, notes: [] };
  },

  release(name, { name: releaseName, namespace, chart, values }, url) {
    const { open, secrets } = splitValues(mergeValues(values));
    const mixed = secrets.find(({ isWhole }) => !isWhole);
    if (mixed) {
      throw notRenderable(
        `The Helm value ${mixed.path.join('.')} contains ${mixed.input} inside a string or list, which Flux cannot refer to.`,
        'Use the secret as the entire value.',
      );
    }
    const secretName = `${name}-values`;
    const valuesFrom = secrets.map(({ path, input }) => ({
      kind: 'Secret',
      name: secretName,
      valuesKey: input,
      targetPath: path.map((key) => key.replaceAll('.', '\\.')).join('.'),
    }));
    const objects = [
      fluxObject(SOURCE, 'HelmRepository', name, { url, type: url.startsWith('oci://') ? 'oci' : undefined }),
      fluxObject('helm.toolkit.fluxcd.io/v2', 'HelmRelease', name, {
        chart: { spec: { chart: chart.name, version: chart.version, sourceRef: { kind: 'HelmRepository', name } } },
        releaseName,
        targetNamespace: namespace,
        storageNamespace: namespace,
        install: { createNamespace: true },
        upgrade: { crds: 'CreateReplace' },
        values: open,
        valuesFrom: secrets.length > 0 ? valuesFrom : undefined,
      }),
    ];
    const keys = [...new Set(secrets.map(({ input }) => input))];
    return { objects, notes: keys.length > 0 ? [secretNote(secretName, NAMESPACE, keys)] : [] };
  },
};

function application(name: string, namespace: string | undefined, source: object): KubeObject {
  return {
    apiVersion: 'argoproj.io/v1alpha1',
    kind: 'Application',
    metadata: { name, namespace: 'argocd' },
    spec: {
      project: 'default',
      source,
      destination: { server: 'https://kubernetes.default.svc', namespace },
      syncPolicy: {
        automated: { prune: false, selfHeal: true },
        syncOptions: ['CreateNamespace=true', 'ServerSideApply=true'],
      },
    },
  };
}

export const ARGO_CD: GitOpsTool = {
  annotations: {
    'argocd.argoproj.io/sync-options': 'Prune=false,ServerSideApply=true,SkipDryRunOnMissingResource=true',
  },

  kustomization(name, source) {
    const { git, path, namespace } = source;
    const images =
      source.images &&
      Object.entries(source.images).map(([old, image]) => (parseImage(image).name === old ? image : `${old}=${image}`));
    const repoURL = git.repository.replace(/(\.git)?$/, '.git');
    const kustomize = { namespace, images, patches: overlayOf(source).patches };
    return {
      objects: [application(name, namespace, { repoURL, targetRevision: git.ref, path, kustomize })],
      notes: [],
    };
  },

  release(name, { name: releaseName, namespace, chart, values }, repository) {
    const { open, secrets } = splitValues(mergeValues(values));
    const source = {
      repoURL: repository.replace(/^oci:\/\//, ''),
      chart: chart.name,
      targetRevision: chart.version ?? '*',
      helm: { releaseName, valuesObject: open },
    };
    const notes = secrets.map(
      ({ path, input }) =>
        `Left out: the Helm value ${path.join('.')} (the input ${input}). Argo CD cannot read a value from a Secret.`,
    );
    return { objects: [application(name, namespace, source)], notes };
  },
};
