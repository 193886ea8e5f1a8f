import { RELEASE_LABEL, type ReleaseName } from '../../kube/helm/release.ts';
import { describe, HELM_RELEASE, type KubeObject, named } from '../../kube/objects.ts';
import { holdsData } from '../../kube/prune.ts';
import type { AppDetails, InventoryEntry } from './record-format.ts';

/**
 * Labels every object that an app created. An object without this label is never deleted, even if it is in the
 * inventory.
 */
export const APP_LABEL = 'slipway/app';

/** How a Helm release is written in the inventory. */
const RELEASES = { apiVersion: 'helm', kind: 'Release' };

export function entryOf(part: string, object: KubeObject): InventoryEntry {
  const { apiVersion, kind, metadata } = object;
  const keep = holdsData(object) || undefined;
  return { part, apiVersion, kind, name: metadata.name, namespace: metadata.namespace, keep };
}

export function releaseEntry(part: string, { name, namespace }: ReleaseName): InventoryEntry {
  return { part, ...RELEASES, name, namespace };
}

export const isRelease = (entry: InventoryEntry): boolean => entry.apiVersion === RELEASES.apiVersion;

export const objectOf = (entry: InventoryEntry): KubeObject => named(entry, entry.name, entry.namespace);

export function describeEntry(entry: InventoryEntry): string {
  return `${isRelease(entry) ? 'Helm ' : ''}${describe(objectOf(entry))}`;
}

/** The key omits the API version, since one object is served under several versions. */
export function keyOf({ apiVersion, kind, namespace = '', name }: InventoryEntry): string {
  return [apiVersion.includes('/') ? apiVersion.split('/')[0] : '', kind, namespace, name].join('/');
}

export function isOwned({ metadata }: KubeObject, owner: string, release?: string): boolean {
  if (metadata.labels?.[APP_LABEL] === owner) return true;
  return !!release && [metadata.annotations?.[HELM_RELEASE], metadata.labels?.[RELEASE_LABEL]].includes(release);
}

/** The facts that identify an app's objects. */
export interface AppOwnership {
  owner: string;
  details: AppDetails;
}

/** Whether the object has the app's label, or belongs to one of the app's releases. */
export function belongsTo(object: KubeObject, { owner, details }: AppOwnership): boolean {
  const releases = details.inventory.filter(
    (entry) => isRelease(entry) && entry.namespace === object.metadata.namespace,
  );
  return isOwned(object, owner) || releases.some(({ name }) => isOwned(object, owner, name));
}

export function labelled(object: KubeObject, owner: string): KubeObject {
  return { ...object, metadata: { ...object.metadata, labels: { ...object.metadata.labels, [APP_LABEL]: owner } } };
}
