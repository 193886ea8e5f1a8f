import { isWaived } from '../engine/findings.ts';
import type { Kube } from '../kube/client.ts';
import { findRelease, type InstalledRelease } from '../kube/helm/release.ts';
import { describe, HELM_NAMESPACE, HELM_RELEASE, type KubeObject } from '../kube/objects.ts';
import { DEPLOYMENTS, type Deployment, INGRESS_CLASSES, STATEFUL_SETS } from '../kube/resources.ts';
import type { ComponentName } from '../settings/table/monitoring.ts';
import type { Settings } from '../settings/table.ts';
import type { Addon } from './addon.ts';
import { STACK } from './monitoring/names.ts';

export const EXISTING_CHECK = 'monitoring.existing';

const API_SERVICES = { apiVersion: 'apiregistration.k8s.io/v1', kind: 'APIService' };

/** How to tell that something else already does a component's job. */
const RIVALS: Partial<Record<ComponentName, (kube: Kube) => Promise<KubeObject | undefined>>> = {
  [STACK]: (kube) => workloadWithImage(kube, /(^|\/)prometheus(-operator)?([:@]|$)/),
  'metrics-server': (kube) => kube.get<KubeObject>(API_SERVICES, 'v1beta1.metrics.k8s.io'),
  vpa: (kube) => workloadWithImage(kube, /vpa-recommender/),
  traefik: async (kube) => (await kube.list(INGRESS_CLASSES))[0],
  'cert-manager': (kube) => workloadWithImage(kube, /cert-manager-controller/),
};

/** What someone else has installed in a component's place, in words; undefined if the place is free or ours. */
export async function rivalOf(kube: Kube, component: Addon, settings: Settings): Promise<string | undefined> {
  const namespace = component.namespace(settings);
  const named = async (name: string): Promise<InstalledRelease | undefined> => findRelease(kube, { name, namespace });
  const installed = await named(component.name);
  if (installed) return installed.scope ? undefined : `Helm release ${namespace}/${component.name}`;

  // Logs are of no use without our Grafana, and someone else's Loki has its own collector.
  if (component.name === 'alloy' && (await named('loki').then((loki) => loki && !loki.scope))) {
    return `Helm release ${namespace}/loki`;
  }
  if (component.setting === 'monitoring') {
    const stack = await named(STACK);
    if (stack) return stack.scope ? undefined : `Helm release ${namespace}/${STACK}`;
    if (isWaived(EXISTING_CHECK, settings)) return undefined;
  }
  const rival = await RIVALS[component.setting === 'monitoring' ? STACK : component.name]?.(kube);
  return rival && !(await isFromOurRelease(kube, rival)) ? describe(rival) : undefined;
}

/** Ours may lie in another namespace, from which it is about to be moved. */
async function isFromOurRelease(kube: Kube, { metadata }: KubeObject): Promise<boolean> {
  const { [HELM_RELEASE]: name, [HELM_NAMESPACE]: namespace } = metadata.annotations ?? {};
  return !!name && !!namespace && !!(await findRelease(kube, { name, namespace }))?.scope;
}

async function workloadWithImage(kube: Kube, image: RegExp): Promise<KubeObject | undefined> {
  const workloads = [...(await kube.list(DEPLOYMENTS)), ...(await kube.list(STATEFUL_SETS))] as Deployment[];
  return workloads.find(
    ({ metadata, spec }) =>
      !metadata.deletionTimestamp && spec?.template.spec?.containers.some((each) => image.test(each.image ?? '')),
  );
}
