// Deleting a CRD or a namespace deletes all that it holds, so that is done only when none of it is someone else's.

import { mapConcurrent, removeAll } from './apply.ts';
import { groupPath, type Kube, listApiVersions, unlessStatus } from './client.ts';
import { CLAIMS, CRDS, describe, type KubeObject, NAMESPACES, named, type Resource, VOLUMES } from './objects.ts';

const NAMED_IN_A_LIST = 3;
const HOLD_DATA = [CRDS.kind, NAMESPACES.kind, CLAIMS.kind, VOLUMES.kind];

/** Kubernetes makes these by itself. */
const DERIVED = ['Event', 'Endpoints', 'EndpointSlice', 'Lease', 'ControllerRevision'];
const IN_EVERY_NAMESPACE = [
  'ServiceAccount/default',
  'ConfigMap/kube-root-ca.crt',
  'ConfigMap/openshift-service-ca.crt',
];

/** Whether an object is part of what is being removed. */
export type OwnershipTest = (object: KubeObject) => boolean;

/** By UID. An owner that no longer exists is undefined. */
export type Owners = Map<string | undefined, KubeObject | undefined>;

/** A CRD or a namespace, with all that deleting it would take along. */
export interface Holder {
  object: KubeObject;
  contents: KubeObject[];
  owners: Owners;
}

/** Removing a release or an app leaves these, until the user asks for the data to go too. */
export function holdsData({ kind, metadata: { annotations = {} } }: KubeObject): boolean {
  return (
    HOLD_DATA.includes(kind) ||
    annotations['slipway/keep'] === 'true' ||
    annotations['helm.sh/resource-policy'] === 'keep'
  );
}

/** An object with owners goes when all of them do, whatever its own labels say. One that owns itself never does. */
export function isGoing(object: KubeObject, owners: Owners, isOurs: OwnershipTest, seen: KubeObject[] = []): boolean {
  const references = object.metadata.ownerReferences ?? [];
  if (references.length === 0) return isOurs(object);
  if (seen.includes(object)) return false;
  return references.every(({ uid }) => {
    const owner = owners.get(uid);
    return !owner || !!owner.metadata.deletionTimestamp || isGoing(owner, owners, isOurs, [...seen, object]);
  });
}

/** What keeps a CRD or a namespace from being deleted. Owners come before what they own. */
export function foreignIn({ object, contents, owners }: Holder, isOurs: OwnershipTest): KubeObject[] {
  const goesAlong: OwnershipTest = (each) => isOurs(each) || (object.kind === NAMESPACES.kind && isDisposable(each));
  const hasOwner = ({ metadata }: KubeObject): number => Number(!!metadata.ownerReferences?.length);
  return contents.filter((each) => !isGoing(each, owners, goesAlong)).sort((a, b) => hasOwner(a) - hasOwner(b));
}

function isDisposable({ kind, metadata: { name, labels, deletionTimestamp } }: KubeObject): boolean {
  // OLM copies a cluster-wide operator's description into every namespace.
  return IN_EVERY_NAMESPACE.includes(`${kind}/${name}`) || !!labels?.['olm.copiedFrom'] || !!deletionTimestamp;
}

/** Deletes a CRD or a namespace, unless it now holds objects of someone else's. It returns those. */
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

/** The owners of these objects, and theirs in turn. */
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

/** Every kind that can be deleted. All versions of a group are asked, since the preferred one may lack some kinds. */
async function discover(kube: Kube): Promise<Map<string, Resource & { namespaced: boolean }>> {
  type Served = { resources: { name: string; kind: string; namespaced: boolean; verbs: string[] }[] };
  const kinds = await mapConcurrent(['v1', ...(await listApiVersions(kube))], async (apiVersion) => {
    // An aggregated API that is down, such as metrics, stores nothing here.
    const served = await unlessStatus(503, kube.request<Served>({ path: groupPath(apiVersion), noRetry: true }));
    return (served?.resources ?? [])
      .filter(({ name, verbs }) => !name.includes('/') && verbs.includes('delete'))
      .map(({ kind, namespaced }) => ({ apiVersion, kind, namespaced }));
  });
  // The preferred version is listed first, and the last entry for a key stays.
  const preferredLast = kinds.flat().reverse();
  return new Map(preferredLast.map((resource) => [groupKind(resource), resource]));
}
