import { isDeepStrictEqual } from 'node:util';
import { SlipwayError } from '../../../engine/errors.ts';
import { doneIf, inspectStep } from '../../../engine/plan.ts';
import { applyAll, isCurrent, mapConcurrent, readAll } from '../../../kube/apply.ts';
import { FIELD_MANAGER } from '../../../kube/client.ts';
import { RELEASE_TIMEOUT_MS, releaseStep } from '../../../kube/helm/install.ts';
import { findRelease, manifestOf, RELEASE_LABEL, type Release, type ReleaseName } from '../../../kube/helm/release.ts';
import { CRDS, describe, type KubeObject, NAMESPACES, releaseOwning } from '../../../kube/objects.ts';
import { holdsData } from '../../../kube/prune.ts';
import { withoutPulls } from '../../../kube/pull-policy.ts';
import { replaceStuckPods, unreadyWorkloads, waitForWorkloads } from '../../../kube/rollout.ts';
import { waitUntilGone } from '../../../kube/watch.ts';
import { type AppStep, type AppStepContext, entriesOfSteps, isOffline, nameOfStep, type StepName } from '../app.ts';
import { APP_LABEL, entryOf, isOwned, keyOf, labelled, releaseEntry } from '../inventory.ts';
import type { InventoryEntry } from '../record-format.ts';
import {
  impliedNamespace,
  type Kustomization,
  loadObjects,
  type ManifestSource,
  namespaceOf,
  needsNetwork,
  type ObjectSource,
} from '../sources.ts';

/** These kinds are shared, so an existing object is used but never becomes the app's own. */
const SHARED_KINDS = [NAMESPACES.kind, CRDS.kind];

/** The inventory part of a namespace that was created only because the app has objects in it. */
const IMPLIED = '(namespace)';

type ObjectsSpec = { objects: KubeObject[]; namespace?: string };

/** Applies objects or a manifest server-side, CRDs first, and waits until its workloads run. */
export function apply(spec: StepName & (ObjectsSpec | Omit<ManifestSource, 'kind'>)): AppStep {
  if ('objects' in spec) return applying(spec, { kind: 'objects', objects: spec.objects, namespace: spec.namespace });
  const { from, images, namespace, inGit } = spec;
  return applying(spec, { kind: 'manifest', from, images, namespace, inGit });
}

/** Like `apply`, for the output of `kubectl kustomize`. */
export function kustomize(spec: StepName & Kustomization): AppStep {
  const { git, path, namespace, images, patches } = spec;
  return applying(spec, { kind: 'kustomize', git, path, namespace, images, patches });
}

function applying(name: StepName, source: ObjectSource): AppStep {
  return {
    ...nameOfStep(name),
    source,
    entries: async (context) =>
      (await placedObjects(source, context)).map(({ object, part = name.id }) => entryOf(part, object)),
    async inspect(context) {
      if (isOffline(context.settings) && (await needsNetwork(source, context.settings))) return 'needed';
      const { objects, stale, entries } = await compare(name.id, source, context);
      if (!context.record.tracks(entries) || stale.length > 0) return 'needed';
      return doneIf((await unreadyWorkloads(context.kube, objects)).length === 0);
    },
    async apply(context) {
      const objects = await applyObjects(name.id, source, context);
      await replaceStuckPods(context.kube, objects);
      await waitForWorkloads(context.kube, objects, context);
    },
  };
}

/** Records the objects in the inventory, then applies those that differ. */
async function applyObjects(part: string, source: ObjectSource, context: AppStepContext): Promise<KubeObject[]> {
  const { objects, stale, entries, leaving } = await compare(part, source, context);
  context.record.requireRoom(entries, 'This step did not create any of its objects.');
  await mapConcurrent(leaving, (object) => waitUntilGone(context.kube, object));
  await context.record.track(entries);
  await applyAll(context.kube, stale);
  return objects;
}

/** What these steps will put in the inventory, as far as that can be known before any of them has run. */
export async function entriesAhead(steps: AppStep[], context: AppStepContext): Promise<InventoryEntry[]> {
  const lists: InventoryEntry[][] = [];
  let mayBeRewritten = false;
  for (const { source, entries } of steps) {
    // A command or an HTTP call may create the file, or provide the URL, that a later step reads.
    mayBeRewritten ||= !source;
    if (!entries || typeof source !== 'object' || (mayBeRewritten && source.kind !== 'objects')) continue;
    if (isOffline(context.settings) && (await needsNetwork(source, context.settings))) continue;
    lists.push(await entries(context));
  }
  return lists.flat();
}

interface Comparison {
  objects: KubeObject[];
  stale: KubeObject[];
  leaving: KubeObject[];
  entries: InventoryEntry[];
}

async function compare(id: string, source: ObjectSource, context: AppStepContext): Promise<Comparison> {
  const { kube, record, settings } = context;
  const placed = await placedObjects(source, context);
  const objects = placed.map(({ object }) => object);
  const found: Comparison = { objects, stale: [], leaving: [], entries: [] };
  const lives = await mapConcurrent(objects, (object) => kube.read(object));
  const taken = await sharedByEarlierSteps(context);
  const wanted = placed.flatMap(({ object, part = id }, index) => {
    const live = lives[index];
    const entry = entryOf(part, object);
    // If two steps each applied their own version of one namespace or CRD, they would revert each other on every run.
    if (part === IMPLIED && live && !live.metadata.deletionTimestamp && record.lists(entry)) return [];
    if (taken.has(keyOf(entry))) return [];
    if (live?.metadata.deletionTimestamp) found.leaving.push(live);
    const isForeign = !!live && !live.metadata.deletionTimestamp && !isOwned(live, record.owner);
    if (isForeign && SHARED_KINDS.includes(object.kind)) {
      // A CRD must match the operator that is being installed, unless a Helm release or another app manages it.
      const isManaged = releaseOwning(live) || live.metadata.labels?.[APP_LABEL];
      return object.kind === CRDS.kind && !isManaged ? [{ object, live }] : [];
    }
    if (isForeign && !settings.adopt) throw notOurs(live);
    found.entries.push(entry);
    return [{ object: labelled(object, record.owner), live }];
  });
  const current = await mapConcurrent(wanted, ({ object, live }) => isCurrent(kube, object, live));
  return { ...found, stale: wanted.filter((_, index) => !current[index]).map(({ object }) => object) };
}

// A step loads its objects both to inspect and to apply. This cache avoids running kustomize twice.
const loaded = new Map<string, KubeObject[]>();

async function loadOnce(source: ObjectSource, context: AppStepContext): Promise<KubeObject[]> {
  const key = JSON.stringify(source);
  const objects = loaded.get(key) ?? (await loadObjects(source, context.settings, context));
  loaded.set(key, objects);
  return context.settings.offline ? withoutPulls(objects) : objects;
}

/** The keys of the namespaces and CRDs that the steps before this one list. */
async function sharedByEarlierSteps(context: AppStepContext): Promise<Set<string>> {
  const entries = await entriesOfSteps(context.earlier, context);
  return new Set(entries.filter(({ kind, part }) => SHARED_KINDS.includes(kind) && part !== IMPLIED).map(keyOf));
}

/** Sets a namespace only on namespaced objects, and adds that Namespace first if the source does not list it. */
async function placedObjects(
  source: ObjectSource,
  context: AppStepContext,
): Promise<{ object: KubeObject; part?: string }[]> {
  const [namespace, objects] = [namespaceOf(source), await loadOnce(source, context)];
  const specs = objects.filter(({ kind }) => kind === CRDS.kind).map(({ spec }) => spec as CrdSpec);
  const scopeByCrd = ({ apiVersion, kind }: KubeObject): boolean | undefined => {
    const spec = specs.find(({ group, names }) => names.kind === kind && apiVersion.startsWith(`${group}/`));
    return spec && spec.scope === 'Namespaced';
  };
  const listed = await mapConcurrent(objects, async ({ status: _status, ...object }) => {
    const namespaced = scopeByCrd(object) ?? (await context.kube.endpoint(object))?.namespaced ?? true;
    const within = namespaced ? object.metadata.namespace || namespace || 'default' : undefined;
    return { object: { ...object, metadata: { ...object.metadata, namespace: within, creationTimestamp: undefined } } };
  });
  return [...impliedNamespace(source, objects).map((object) => ({ object, part: IMPLIED })), ...listed];
}

type CrdSpec = { group: string; scope: string; names: { kind: string } };

function notOurs(live: KubeObject): SlipwayError {
  const other = live.metadata.labels?.[APP_LABEL];
  const maker = other ? `belongs to the app ${other}` : 'already exists, and Slipway did not create it';
  return new SlipwayError('app-object-not-ours', `${describe(live)} ${maker}.`, {
    fix: 'Remove that installation first, or pass --adopt to take it over. An uninstall then deletes it.',
  });
}

interface PatchSpec extends StepName {
  target: KubeObject;
  patch: object;
  /** Custom resources support only `merge`. */
  type?: 'strategic' | 'merge';
  /** Skip it, and do not fail, when the target is absent. */
  optional?: boolean;
}

/** Patches an object that the app does not own, and waits for its rollout. An uninstall does not revert the patch. */
export function patch(spec: PatchSpec): AppStep {
  const { target, type = 'strategic' } = spec;
  const essence = ({ metadata: { labels, annotations }, status: _status, ...fields }: KubeObject): unknown => [
    fields,
    labels,
    annotations,
  ];
  return {
    ...nameOfStep(spec),
    async inspect({ kube }) {
      const live = await kube.read(target);
      if (!live && spec.optional) return { skip: `${describe(target)} does not exist` };
      if (!live) {
        throw new SlipwayError('patch-target-missing', `${describe(target)} cannot be patched: it does not exist.`, {
          fix: 'Install what provides it, then run the same command.',
        });
      }
      const wouldBe = await kube.request<KubeObject>({
        method: 'PATCH',
        path: (await kube.pathOf(target, target.metadata.namespace, target.metadata.name)) ?? '',
        query: { dryRun: 'All', fieldManager: FIELD_MANAGER, fieldValidation: 'Strict' },
        contentType: `application/${type === 'strategic' ? 'strategic-merge' : 'merge'}-patch+json`,
        body: spec.patch,
      });
      if (!isDeepStrictEqual(essence(wouldBe), essence(live))) return 'needed';
      return doneIf((await unreadyWorkloads(kube, [live])).length === 0);
    },
    async apply(context) {
      await waitForWorkloads(context.kube, [await context.kube.patch(target, spec.patch, type)], context);
    },
  };
}

/**
 * Installs or upgrades a release with the Helm binary, and waits until it is ready. Values are never on a command line.
 */
export function helm(spec: StepName & { release: Omit<Release, 'scope'> }): AppStep {
  const release: Release = { ...spec.release, scope: 'cluster' };
  const entry = releaseEntry(spec.id, release);
  const stepFor = ({ cluster, settings }: AppStepContext) => releaseStep(async () => release, cluster, settings);
  return {
    ...nameOfStep(spec),
    timeoutMs: spec.timeoutMs ?? RELEASE_TIMEOUT_MS,
    source: { kind: 'helm', release },
    entries: async () => [entry],
    async inspect(context) {
      const { kube, record, settings } = context;
      if (!record.lists(entry) && !settings.adopt && (await findRelease(kube, release))?.scope) {
        const message = `Slipway installed the Helm release ${release.namespace}/${release.name} for another app or add-on.`;
        throw new SlipwayError('app-object-not-ours', message, {
          fix: 'Choose another release name or namespace, or pass --adopt to take over the existing release.',
        });
      }
      const state = await inspectStep(stepFor(context), context);
      return record.tracks([entry]) ? state : 'needed';
    },
    async apply(context) {
      await applyObjects(spec.id, { kind: 'objects', objects: [], namespace: release.namespace }, context);
      await context.record.track([entry]);
      await stepFor(context).apply(context);
    },
  };
}

/**
 * Records the objects that remain after the release is uninstalled, so that a purge can find them without Helm's
 * record.
 */
export async function trackReleaseData(
  part: string,
  release: ReleaseName,
  { kube, record }: Pick<AppStepContext, 'kube' | 'record'>,
): Promise<void> {
  const installed = await findRelease(kube, release);
  if (!installed?.scope) return;
  const crds = await kube.list(CRDS, { labels: `${RELEASE_LABEL}=${release.name}` });
  const data = [...crds, ...(await readAll(kube, manifestOf(installed).filter(holdsData)))];
  await record.track(data.map((object) => ({ ...entryOf(part, object), keep: true, release: release.name })));
}
