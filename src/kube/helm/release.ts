import { gunzipSync, gzipSync } from 'node:zlib';
import { type Values, valueAt } from '../../engine/values.ts';
import { readKubeYaml } from '../../engine/yaml.ts';
import { mapConcurrent } from '../apply.ts';
import type { Kube } from '../client.ts';
import { decodeSecret, describe, encodeSecret, type KubeObject, SECRETS, type Secret } from '../objects.ts';
import { isWorkload } from '../rollout.ts';

export interface Chart {
  /** An `https://` repository or an `oci://` registry path. Without one, `name` is a local archive or folder. */
  repository?: string;
  name: string;
  /** The newest, when left out. */
  version?: string;
}

export interface ReleaseName {
  name: string;
  namespace: string;
}

export interface Release extends ReleaseName {
  chart: Chart;
  /** Merged in order. They reach Helm on standard input. */
  values: object[];
  scope: 'app' | 'cluster';
  /** Its pods are not waited for, since a later step judges them. */
  noWait?: boolean;
}

/** Helm release labels. The first marks a release as Slipway's; it is also on the CRDs that Slipway made for one. */
export const SCOPE_LABEL = 'slipway/scope';
export const INPUTS_LABEL = 'slipway/inputs';
/** Helm copies labels to later revisions, so this one tells when someone else has upgraded or rolled back. */
export const REVISION_LABEL = 'slipway/revision';
/** On the CRDs that Slipway made for a release. */
export const RELEASE_LABEL = 'slipway/release';

/** The newest revision of a release, as Helm keeps it in a Secret. */
export interface InstalledRelease extends ReleaseName {
  revision: number;
  /** Helm's word: `deployed`, `failed`, `pending-install` and so on. */
  status: string;
  /** Set only on a release that Slipway made. */
  scope?: Release['scope'];
  /** Slipway made it, but its newest revision is someone else's work. */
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

export function manifestOf(release: InstalledRelease): KubeObject[] {
  return inNamespace(parseManifest(recordOf(release).manifest ?? ''), release.namespace);
}

/** The values that it was given, without the chart's defaults. They may hold passwords. */
export function valuesOf(release: InstalledRelease): Values {
  return recordOf(release).config ?? {};
}

/** Changes what Helm remembers of a revision, and nothing that runs. */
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

/** The objects in what Helm rendered. */
export function parseManifest(text: string): KubeObject[] {
  return (readKubeYaml(text) as (KubeObject | null)[])
    .flatMap((object) => (object?.kind === 'List' ? ((object.items ?? []) as KubeObject[]) : [object]))
    .filter((object): object is KubeObject => !!object?.kind && !!object.metadata?.name);
}

/** The objects from a chart's `crds` folders, which Helm itself installs once and never upgrades. */
export function crdsIn(rendered: string): KubeObject[] {
  return rendered
    .split(/^(?=# Source: )/m)
    .filter((file) => /^# Source: (?!.*\/templates\/)(.*\/)?crds\//.test(file))
    .flatMap(parseManifest);
}

/** Puts the objects that name no namespace into this one. The API ignores it for kinds that have none. */
export function inNamespace(objects: KubeObject[], namespace: string): KubeObject[] {
  return objects.map((object) => ({
    ...object,
    metadata: { ...object.metadata, namespace: object.metadata.namespace || namespace },
  }));
}

/**
 * How the cluster departs from a release's objects: one is gone, or a workload was stopped or given another image.
 * Other fields are not compared, since controllers and autoscalers rightly change them.
 */
export async function findDrift(kube: Kube, objects: KubeObject[]): Promise<string[]> {
  // A finished Job may delete itself.
  const lasting = objects.filter(({ kind }) => kind !== 'Job');
  return (await mapConcurrent(lasting, async (object) => departures(object, await kube.read(object)))).flat();
}

function departures(wanted: KubeObject, live: KubeObject | undefined): string[] {
  if (!live) return [`${describe(wanted)} was deleted`];
  if (!isWorkload(wanted)) return [];
  const isStopped = valueAt(live, 'spec', 'replicas') === 0 && Number(valueAt(wanted, 'spec', 'replicas')) > 0;
  const changed = containersOf(live).filter(({ name, image }) =>
    containersOf(wanted).some((each) => each.name === name && each.image !== image),
  );
  return [
    ...(isStopped ? [`${describe(live)} was scaled to 0`] : []),
    ...changed.map(({ image }) => `${describe(live)} was given the image ${image}`),
  ];
}

function containersOf(workload: KubeObject): { name: string; image?: string }[] {
  return (valueAt(workload, 'spec', 'template', 'spec', 'containers') ?? []) as { name: string; image?: string }[];
}
