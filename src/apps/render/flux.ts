import { mergeValues } from '../../engine/values.ts';
import type { KubeObject } from '../../kube/objects.ts';
import { kindOfRef, overlayOf } from '../framework/kustomization.ts';
import { partValues, secretNote } from './references.ts';
import { type GitOpsTool, notRenderable } from './tool.ts';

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
    const { open, secrets } = partValues(mergeValues(values));
    const mixed = secrets.find(({ isWhole }) => !isWhole);
    if (mixed) {
      throw notRenderable(
        `The Helm value ${mixed.path.join('.')} holds ${mixed.input} within a text or list, which Flux cannot refer to.`,
        'Make the secret the whole of a value.',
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
