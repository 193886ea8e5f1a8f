import { mapConcurrent } from './apply.ts';
import type { Kube } from './client.ts';
import type { KubeObject, Resource } from './objects.ts';

interface Groups {
  groups: { preferredVersion: { groupVersion: string } }[];
}
interface Kinds {
  resources: { name: string; kind: string; namespaced: boolean; verbs: string[] }[];
}

/** Kubernetes makes these by itself. */
const DERIVED = ['Event', 'Endpoints', 'EndpointSlice', 'Lease', 'ControllerRevision'];
const IN_EVERY_NAMESPACE = [
  'ServiceAccount/default',
  'ConfigMap/kube-root-ca.crt',
  'ConfigMap/openshift-service-ca.crt',
];

/** Everything of any kind that someone put in a namespace, and that deleting it would take along. */
export async function contentsOf(kube: Kube, namespace: string): Promise<KubeObject[]> {
  const lists = await mapConcurrent(await deletableKinds(kube), (resource) => kube.list(resource, { namespace }));
  return lists
    .flat()
    .filter(({ kind, metadata }) => !IN_EVERY_NAMESPACE.includes(`${kind}/${metadata.name}`))
    .filter(({ metadata }) => !metadata.ownerReferences?.length && !metadata.deletionTimestamp);
}

async function deletableKinds(kube: Kube): Promise<Resource[]> {
  const { groups } = await kube.request<Groups>({ path: '/apis' });
  const versions = ['v1', ...groups.map(({ preferredVersion }) => preferredVersion.groupVersion)];
  const kinds = await mapConcurrent(versions, async (apiVersion) => {
    const path = apiVersion === 'v1' ? '/api/v1' : `/apis/${apiVersion}`;
    // An aggregated API that is down, such as metrics, stores nothing here.
    const served = await kube.request<Kinds>({ path, noRetry: true }).catch((error) => {
      if (error.status !== 503) throw error;
    });
    return (served?.resources ?? [])
      .filter(
        ({ name, kind, namespaced, verbs }) =>
          namespaced && !name.includes('/') && verbs.includes('delete') && !DERIVED.includes(kind),
      )
      .map(({ kind }) => ({ apiVersion, kind }));
  });
  return kinds.flat();
}
