import { gunzipSync, gzipSync } from 'node:zlib';
import type { Values } from '../../engine/values.ts';
import type { Kube } from '../client.ts';
import { decodeSecret, encodeSecret, type KubeObject, SECRETS, type Secret } from '../objects.ts';
import { inNamespace, skimManifest } from './manifest.ts';

export interface Chart {
  /** An `https://` repository or an `oci://` registry path. Without one, `name` is a local archive or directory. */
  repository?: string;
  name: string;
  /** The default is the newest version. */
  version?: string;
}

export interface ReleaseName {
  name: string;
  namespace: string;
}

export interface Release extends ReleaseName {
  chart: Chart;
  /** The values are merged in order, and passed to Helm on standard input. */
  values: object[];
  scope: 'app' | 'cluster';
  /** Slipway does not wait for the release's pods, because a later step checks them. */
  noWait?: boolean;
}

/**
 * Helm release labels. The scope label marks a release as installed by Slipway, and is also set on the release's CRDs.
 */
export const SCOPE_LABEL = 'slipway/scope';
export const INPUTS_LABEL = 'slipway/inputs';
/** Helm copies labels to later revisions, so a stale value shows that someone else upgraded or rolled back. */
export const REVISION_LABEL = 'slipway/revision';
/** This label is set on the CRDs that Slipway created for a release. */
export const RELEASE_LABEL = 'slipway/release';

/** The newest revision of a release, as Helm keeps it in a Secret. */
export interface InstalledRelease extends ReleaseName {
  revision: number;
  /** Helm's status, such as `deployed`, `failed` or `pending-install`. */
  status: string;
  /** This is set only if Slipway installed the release. */
  scope?: Release['scope'];
  /** Slipway installed the release, but someone else created its newest revision. */
  changedByHand: boolean;
  secret: Secret;
}

export interface ReleaseRecord {
  info: { status: string; description?: string };
  chart: { metadata: { name: string; version: string; appVersion?: string } };
  config?: Values;
  manifest?: string;
  hooks?: { manifest: string; last_run?: { phase?: string } }[];
}

export function listReleases(kube: Kube, namespace?: string, names?: string[]): Promise<InstalledRelease[]> {
  return newestRevisions(kube, namespace, names ? `owner=helm,name in (${names.join(',')})` : 'owner=helm');
}

export async function findRelease(kube: Kube, { name, namespace }: ReleaseName): Promise<InstalledRelease | undefined> {
  return (await newestRevisions(kube, namespace, `owner=helm,name=${name}`))[0];
}

export function recordOf({ secret }: InstalledRelease): ReleaseRecord {
  return JSON.parse(gunzipSync(Buffer.from(decodeSecret(secret).release ?? '', 'base64')).toString());
}

/** For reading the objects from the cluster. They must not be applied: see `skimManifest`. */
export function manifestOf(release: InstalledRelease): KubeObject[] {
  return inNamespace(skimManifest(recordOf(release).manifest ?? ''), release.namespace);
}

/** The user-supplied values of the release, without the chart's defaults. They may contain passwords. */
export function valuesOf(release: InstalledRelease): Values {
  return recordOf(release).config ?? {};
}

/** Changes only Helm's stored record of a revision. The release's objects are not changed. */
export async function rewriteRecord(kube: Kube, { secret }: InstalledRelease, record: ReleaseRecord): Promise<void> {
  await kube.replace({
    ...secret,
    metadata: { ...secret.metadata, labels: { ...secret.metadata.labels, status: record.info.status } },
    data: encodeSecret({ release: gzipSync(JSON.stringify(record)).toString('base64') }),
  });
}

async function newestRevisions(kube: Kube, namespace: string | undefined, labels: string): Promise<InstalledRelease[]> {
  const secrets = await kube.list(SECRETS, { namespace, labels: `${labels},status!=superseded` });
  const oldestFirst = secrets.map(fromSecret).sort((a, b) => a.revision - b.revision);
  return [...new Map(oldestFirst.map((release) => [`${release.namespace}/${release.name}`, release])).values()];
}

function fromSecret(secret: Secret): InstalledRelease {
  const labels = secret.metadata.labels ?? {};
  const scope = (['app', 'cluster'] as const).find((known) => known === labels[SCOPE_LABEL]);
  return {
    name: labels.name ?? '',
    namespace: secret.metadata.namespace ?? '',
    revision: Number(labels.version),
    status: labels.status ?? 'unknown',
    scope,
    changedByHand: !!scope && labels[REVISION_LABEL] !== labels.version,
    secret,
  };
}
