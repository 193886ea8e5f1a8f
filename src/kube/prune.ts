// Deleting a CRD or a namespace deletes all its objects, so Slipway does that only if none of them belongs to someone
// else.

import { mapConcurrent, removeAll } from './apply.ts';
import { groupPath, type Kube, listApiVersions, unlessStatus } from './client.ts';
import { CLAIMS, CRDS, describe, type KubeObject, NAMESPACES, named, type Resource, VOLUMES } from './objects.ts';

const NAMED_IN_A_LIST = 3;
const HOLD_DATA = [CRDS.kind, NAMESPACES.kind, CLAIMS.kind, VOLUMES.kind];

/** Kubernetes creates these kinds automatically. */
const DERIVED = ['Event', 'Endpoints', 'EndpointSlice', 'Lease', 'ControllerRevision'];
const IN_EVERY_NAMESPACE = [
  'ServiceAccount/default',
  'ConfigMap/kube-root-ca.crt',
  'ConfigMap/openshift-service-ca.crt',
];

/** Whether an object is part of what is being removed. */
export type OwnershipTest = (object: KubeObject) => boolean;

/** Owners by UID. The value is undefined for an owner that no longer exists. */
export type Owners = Map<string | undefined, KubeObject | undefined>;

/** A CRD or a namespace, with all the objects that would be deleted with it. */
export interface Holder {
  object: KubeObject;
  contents: KubeObject[];
  owners: Owners;
}

/** These objects are kept when a release or an app is removed, unless the user also asks to delete the data. */
export function holdsData({ kind, metadata: { annotations = {} } }: KubeObject): boolean {
  return (
    HOLD_DATA.includes(kind) ||
    annotations['slipway/keep'] === 'true' ||
    annotations['helm.sh/resource-policy'] === 'keep'
  );
}

/**
 * An object with owners is deleted when all its owners are, whatever its labels. An object in an ownership cycle is
 * never deleted.
 */
export function willBeDeleted(
  object: KubeObject,
  owners: Owners,
  isOurs: OwnershipTest,
  seen: KubeObject[] = [],
): boolean {
  const references = object.metadata.ownerReferences ?? [];
  if (references.length === 0) return isOurs(object);
  if (seen.includes(object)) return false;
  return references.every(({ uid }) => {
    const owner = owners.get(uid);
    return !owner || !!owner.metadata.deletionTimestamp || willBeDeleted(owner, owners, isOurs, [...seen, object]);
  });
}

/** Returns the objects that prevent the deletion of a CRD or a namespace. Owners are listed before their dependents. */
export function foreignIn({ object, contents, owners }: Holder, isOurs: OwnershipTest): KubeObject[] {
  const goesAlong: OwnershipTest = (each) => isOurs(each) || (object.kind === NAMESPACES.kind && isDisposable(each));
  const hasOwner = ({ metadata }: KubeObject): number => Number(!!metadata.ownerReferences?.length);
  return contents.filter((each) => !willBeDeleted(each, owners, goesAlong)).sort((a, b) => hasOwner(a) - hasOwner(b));
}

function isDisposable({ kind, metadata: { name, labels, deletionTimestamp } }: KubeObject): boolean {
  // OLM copies the ClusterServiceVersion of a cluster-wide operator into every namespace.
  return IN_EVERY_NAMESPACE.includes(`${kind}/${name}`) || !!labels?.['olm.copiedFrom'] || !!deletionTimestamp;
}

/** Deletes a CRD or a namespace, unless it contains objects that belong to someone else. Returns those objects. */
export async function prune(kube: Kube, object: KubeObject, isOurs: OwnershipTest): Promise<KubeObject[]> {
  const foreign = foreignIn(await readHolder(kube, object), isOurs);
  if (foreign.length === 0) await removeAll(kube, [object]);
  return foreign;
}

export function describeSome(objects: KubeObject[]): string {
  const more = objects.length - NAMED_IN_A_LIST;
  return `${objects.slice(0, NAMED_IN_A_LIST).map(describe).join(', ')}${more > 0 ? ` and ${more} more` : ''}`;
}

export function resourceOfCrd(crd: KubeObject): Resource {
  const spec = crd.spec as { group: string; names: { kind: string }; versions: { name: string; served: boolean }[] };
  return { apiVersion: `${spec.group}/${spec.versions.find(({ served }) => served)?.name}`, kind: spec.names.kind };
}

export async function readHolder(kube: Kube, object: KubeObject): Promise<Holder> {
  const contents =
    object.kind === CRDS.kind
      ? await kube.list(resourceOfCrd(object))
      : await listNamespace(kube, object.metadata.name);
  return { object, contents, owners: await readOwners(kube, contents) };
}

/** Reads the owners of these objects, recursively. */
export async function readOwners(kube: Kube, objects: KubeObject[]): Promise<Owners> {
  const owners: Owners = new Map(objects.map((object) => [object.metadata.uid, object]));
  // This loop also visits what it adds to the map.
  for (const object of owners.values()) {
    for (const reference of object?.metadata.ownerReferences ?? []) {
      if (owners.has(reference.uid)) continue;
      // The reference may name a version that is no longer served.
      const resource = (await kube.endpoint(reference)) ? reference : (await discover(kube)).get(groupKind(reference));
      const live = resource && (await kube.read(named(resource, reference.name, object?.metadata.namespace)));
      owners.set(reference.uid, live?.metadata.uid === reference.uid ? live : undefined);
    }
  }
  return owners;
}

async function listNamespace(kube: Kube, namespace: string): Promise<KubeObject[]> {
  const kinds = [...(await discover(kube)).values()].filter(
    ({ kind, namespaced }) => namespaced && !DERIVED.includes(kind),
  );
  return (await mapConcurrent(kinds, (resource) => kube.list(resource, { namespace }))).flat();
}

const groupKind = ({ apiVersion, kind }: Resource): string => `${apiVersion.replace(/[^/]*$/, '')}${kind}`;

/**
 * Discovers every kind that can be deleted. All versions of a group are queried, because the preferred one may not have
 * every kind.
 */
async function discover(kube: Kube): Promise<Map<string, Resource & { namespaced: boolean }>> {
  type Served = { resources: { name: string; kind: string; namespaced: boolean; verbs: string[] }[] };
  const kinds = await mapConcurrent(['v1', ...(await listApiVersions(kube))], async (apiVersion) => {
    // An unavailable aggregated API, such as the metrics API, is skipped because it stores no objects here.
    const served = await unlessStatus(503, kube.request<Served>({ path: groupPath(apiVersion), noRetry: true }));
    return (served?.resources ?? [])
      .filter(({ name, verbs }) => !name.includes('/') && verbs.includes('delete'))
      .map(({ kind, namespaced }) => ({ apiVersion, kind, namespaced }));
  });
  // The preferred version is listed first, and a Map keeps the last entry for a key, so the list is reversed.
  const preferredLast = kinds.flat().reverse();
  return new Map(preferredLast.map((resource) => [groupKind(resource), resource]));
}
