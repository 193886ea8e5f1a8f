import { RELEASE_LABEL, type ReleaseName } from '../../kube/helm/release.ts';
import { describe, HELM_RELEASE, type KubeObject, named } from '../../kube/objects.ts';
import { CLAIMS, CRDS, NAMESPACES, VOLUMES } from '../../kube/resources.ts';
import type { InventoryEntry } from './record-format.ts';

/** On every object that an app made. Nothing without it is deleted, whatever the inventory says. */
export const APP_LABEL = 'slipway/app';
/** Set to "true" on an object that only a purge may delete. */
const KEEP_ANNOTATION = 'slipway/keep';

/** How a Helm release is written in the inventory. */
const RELEASES = { apiVersion: 'helm', kind: 'Release' };
const HOLD_DATA = [CRDS.kind, NAMESPACES.kind, CLAIMS.kind, VOLUMES.kind];

export function holdsData({ kind, metadata: { annotations = {} } }: KubeObject): boolean {
  return (
    HOLD_DATA.includes(kind) ||
    annotations[KEEP_ANNOTATION] === 'true' ||
    annotations['helm.sh/resource-policy'] === 'keep'
  );
}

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

/** Without the version, since one object is served under several. */
export function keyOf({ apiVersion, kind, namespace = '', name }: InventoryEntry): string {
  return [apiVersion.includes('/') ? apiVersion.split('/')[0] : '', kind, namespace, name].join('/');
}

export function isOwned({ metadata }: KubeObject, owner: string, release?: string): boolean {
  if (metadata.labels?.[APP_LABEL] === owner) return true;
  return !!release && [metadata.annotations?.[HELM_RELEASE], metadata.labels?.[RELEASE_LABEL]].includes(release);
}

export function labelled(object: KubeObject, owner: string): KubeObject {
  return { ...object, metadata: { ...object.metadata, labels: { ...object.metadata.labels, [APP_LABEL]: owner } } };
}
