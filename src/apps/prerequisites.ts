import { CERT_MANAGER } from '../addons/essentials.ts';
import { PINNED_APPS } from '../download/versions.ts';
import { CRDS, DEPLOYMENTS, type Resource } from '../kube/objects.ts';
import type { Prerequisite } from './framework/app.ts';
import { apply, helm } from './framework/parts/apply.ts';
import { hasCrd } from './framework/parts/check.ts';

const RAW = 'https://raw.githubusercontent.com';
const SPIRE_CHARTS = 'https://spiffe.github.io/helm-charts-hardened';

/** The add-on, as an app installs it. */
export function certManager(): Prerequisite {
  const { name, title, chart, namespace, values, findExisting } = CERT_MANAGER;
  const release = { name, namespace: namespace(), chart, values: [values()] };
  return {
    name,
    title,
    isPresent: async (kube) => !!(await findExisting(kube)) && !!(await kube.get(CRDS, 'certificates.cert-manager.io')),
    parts: [helm({ id: 'release', title: `Install ${title}`, release })],
  };
}

export function argoCd(): Prerequisite {
  const from = { url: `${RAW}/argoproj/argo-cd/${PINNED_APPS.argoCd}/manifests/install.yaml`, pinned: true };
  return {
    name: 'argo-cd',
    title: 'Argo CD',
    // An uninstall leaves CRDs behind, so they alone do not show that a controller runs.
    isPresent: async (kube) =>
      !!(await kube.get(CRDS, 'applications.argoproj.io')) &&
      (await kube.list(DEPLOYMENTS, { labels: 'app.kubernetes.io/part-of=argocd' })).length > 0,
    parts: [apply({ id: 'manifest', title: 'Install Argo CD', from, namespace: 'argocd' })],
  };
}

/** `alsoAlpha` also accepts the older API group of InferencePool. */
export function inferencePool(alsoAlpha = false): Prerequisite {
  const project = 'https://github.com/kubernetes-sigs/gateway-api-inference-extension';
  const from = { url: `${project}/releases/download/${PINNED_APPS.inferenceExtension}/manifests.yaml`, pinned: true };
  const versions = ['inference.networking.k8s.io/v1', ...(alsoAlpha ? ['inference.networking.x-k8s.io/v1alpha2'] : [])];
  return {
    name: 'inference-pool',
    title: 'the InferencePool CRD of the Gateway API Inference Extension',
    isPresent: async (kube) =>
      (await Promise.all(versions.map((apiVersion) => kube.endpoint({ apiVersion, kind: 'InferencePool' })))).some(
        Boolean,
      ),
    parts: [apply({ id: 'crds', title: "Install the Inference Extension's CRDs", from })],
  };
}

export function spire(trustDomain?: string, className?: string): Prerequisite {
  const namespace = 'spire-server';
  const chart = (name: string, version: string) => ({ repository: SPIRE_CHARTS, name, version });
  // By default, SPIRE's controller manager ignores identities that have no class.
  const controllerManager = className ? { className } : { watchClassless: true };
  const values = [{ global: { spire: { trustDomain } }, 'spire-server': { controllerManager } }];
  return {
    name: 'spire',
    title: 'SPIRE with its controller manager (the ClusterSPIFFEID CRD)',
    isPresent: (kube) => hasCrd(kube, 'clusterspiffeids.spire.spiffe.io'),
    parts: [
      helm({
        id: 'crds',
        title: "Install SPIRE's CRDs",
        release: { name: 'spire-crds', namespace, chart: chart('spire-crds', PINNED_APPS.spireCrds), values: [] },
      }),
      helm({
        id: 'release',
        title: 'Install SPIRE',
        release: { name: 'spire', namespace, chart: chart('spire', PINNED_APPS.spire), values },
      }),
    ],
  };
}

/** The prerequisites that a recipe can name. */
export const PREREQUISITES = {
  'cert-manager': certManager,
  'argo-cd': argoCd,
  'inference-pool': inferencePool,
} satisfies Record<string, () => Prerequisite>;

/** Objects of these kinds show that a prerequisite is in use outside any app. */
export const USED_BY: Record<string, Resource> = {
  'argo-cd': { apiVersion: 'argoproj.io/v1alpha1', kind: 'Application' },
  spire: { apiVersion: 'spire.spiffe.io/v1alpha1', kind: 'ClusterSPIFFEID' },
};
