import { mergeValues } from '../../engine/values.ts';
import { parseImage } from '../../host/image-name.ts';
import type { KubeObject } from '../../kube/objects.ts';
import { overlayOf } from '../framework/kustomization.ts';
import { partValues } from './references.ts';
import type { GitOpsTool } from './tool.ts';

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
    const { open, secrets } = partValues(mergeValues(values));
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
