import { withTimeout } from '../../engine/async.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Finding } from '../../engine/findings.ts';
import { doneIf, type Removal, type Step, type StepContext } from '../../engine/plan.ts';
import { mapConcurrent, removeAll } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import { findRelease } from '../../kube/helm/release.ts';
import { uninstallRelease } from '../../kube/helm/remove.ts';
import { CRDS, DEPLOYMENTS, describe, type KubeObject, NAMESPACES } from '../../kube/objects.ts';
import { describeSome, foreignIn, type OwnershipTest, readHolder, resourceOfCrd } from '../../kube/prune.ts';
import { type App, type AppInstallation, isStep } from './app.ts';
import { withDefaults } from './inputs.ts';
import { type AppOwnership, belongsTo, describeEntry, entryOf, isOwned, isRelease, objectOf } from './inventory.ts';
import { trackReleaseData } from './parts/apply.ts';
import { removedWith, whyPrerequisiteStays } from './prerequisite-use.ts';
import { AppRecord, recorded } from './record.ts';
import type { AppDetails, InventoryEntry } from './record-format.ts';
import { runChecks, stepId, toStep } from './steps.ts';
import { labelOwnClaims, labelOwnObjects } from './unlabelled-objects.ts';

type OtherApp = AppDetails & { name: string };

/** A chart may bundle these controllers. A later installation of the same controller then uses the chart's CRDs. */
const CONTROLLERS = [
  { group: /^argoproj\.io$/, deployment: /argo-?cd/ },
  { group: /(^|\.)cert-manager\.io$/, deployment: /cert-?manager/ },
];

/** Plans from the cluster's record. `app` is undefined for a recipe whose file is not on this machine. */
export async function planAppRemoval(
  app: App | undefined,
  installation: AppInstallation,
  signal: AbortSignal,
): Promise<Removal & { findings: Finding[] }> {
  const { record, settings } = installation;
  const { purge } = settings;
  const values = app ? withDefaults(app.inputs, record.inputs) : {};
  const parts = app?.beforeRemoval?.(values, { purge }) ?? [];
  const step = (id: string, title: string, work: typeof removeData): Step => ({
    id: stepId(record, id),
    title,
    apply: (context) => work(installation, context),
  });
  const marking: Step = {
    ...step('mark', `Label the objects that ${record.name} created`, async ({ cluster }, context) =>
      labelOwnObjects(await cluster.kube(context.signal), record, app?.leaves?.(values) ?? []),
    ),
    inspect: async () => doneIf(record.details.state === 'removed' && !purge),
  };
  const own = describeRemoval(record.details.inventory, purge);
  const { going = [], staying = [] } = Object.groupBy(await sharedRemovals(installation, signal), ({ staysBecause }) =>
    staysBecause ? 'staying' : 'going',
  );
  return {
    findings: await runChecks(parts, installation, signal),
    removes: [...own.removes, ...going.map(({ name }) => `The prerequisite ${name}`)],
    keeps: [
      ...own.keeps,
      ...staying.map(({ name, staysBecause }) => `The prerequisite ${name}, since ${staysBecause}`),
    ],
    plan: [
      // These steps are skipped. They come first, since a dry run reports every step after a change as planned.
      staying.map(({ step }) => step),
      parts.filter(isStep).map((action) => toStep(action, installation)),
      marking,
      purge && step('purge.resources', `Delete the custom resources of ${record.name}`, removeCustomResources),
      removalStep(installation),
      purge && step('purge.data', `Delete the CRDs, volumes and namespaces of ${record.name}`, removeData),
      going.map(({ step }) => step),
      purge && step('forget', `Forget the inputs of ${record.name}`, () => record.discard()),
    ],
  };
}

/** The removal steps use the same inventory. */
function describeRemoval(inventory: InventoryEntry[], purge: boolean): Omit<Removal, 'plan'> {
  const listed = (kept: boolean): string[] =>
    inventory.filter(({ keep }) => (!!keep && !purge) === kept).map(describeEntry);
  if (!purge) return { removes: listed(false), keeps: listed(true) };
  return {
    removes: [
      ...listed(false),
      'Everything that its releases and its operator left behind, and every object of those CRDs',
      'Its inputs',
    ],
    keeps: ['Any of those namespaces that contains objects that do not belong to the app'],
  };
}

/** Removes the parts in reverse order, since a custom resource must be deleted while its operator is still running. */
function removalStep(installation: AppInstallation): Step {
  const { cluster, record } = installation;
  return {
    id: stepId(record, 'remove'),
    title: `Remove ${record.name}`,
    inspect: async () => doneIf(record.details.state === 'removed'),
    async apply(context) {
      await record.clearMarks();
      await labelOwnClaims(await cluster.kube(context.signal), record);
      const { parts, inventory } = record.details;
      const going = inventory.filter(({ keep }) => !keep);
      const byPart = Map.groupBy(going, ({ part }) => part);
      for (const part of [...new Set([...parts, ...byPart.keys()])].reverse()) {
        await removeEntries(byPart.get(part) ?? [], installation, context);
      }
      await record.update({ state: 'removed' });
    },
  };
}

/** The prerequisites that Slipway installed, in reverse order. Their CRDs are kept, even in a purge. */
async function sharedRemovals(
  installation: AppInstallation,
  signal: AbortSignal,
): Promise<{ name: string; staysBecause?: string; step: Step }[]> {
  const { cluster, settings } = installation;
  const ours = recorded(await cluster.receipt(), 'prerequisite').filter(
    ({ state, inventory }) => state !== 'removed' && inventory.some(({ keep }) => !keep),
  );
  const crds = settings.purge && ours[0] ? await readOwnCrds(await cluster.kube(signal), installation) : [];
  const purgedCrds = crds.flatMap(({ crd, user }) => (user ? [] : crd));
  const isRemoved = removedWith(installation, purgedCrds);
  return mapConcurrent(ours.reverse(), async ({ name }) => {
    const staysBecause = await whyPrerequisiteStays(name, installation, signal, isRemoved);
    const step: Step = {
      ...removalStep({ cluster, settings, record: await AppRecord.open(cluster, 'prerequisite', name, signal) }),
      title: `Remove the prerequisite ${name}`,
      async inspect(context) {
        const reason = staysBecause ?? (await whyPrerequisiteStays(name, installation, context.signal));
        return reason ? { skip: reason } : 'needed';
      },
    };
    return { name, staysBecause, step };
  });
}

/** Deletes the entries that still belong to the app, waits until they are gone, and removes all from the inventory. */
export async function removeEntries(
  entries: InventoryEntry[],
  installation: AppInstallation,
  context: StepContext,
): Promise<void> {
  const { cluster, settings, record } = installation;
  const kube = await cluster.kube(context.signal);
  const objects = entries.filter((entry) => !isRelease(entry));
  await removeObjects(kube, await readOwned(kube, objects, record.owner), context);
  for (const { part, name, namespace = '' } of entries.filter(isRelease)) {
    await trackReleaseData(part, { name, namespace }, { kube, record });
    const release = await findRelease(kube, { name, namespace });
    if (release?.scope) await uninstallRelease(release, cluster, settings, context);
  }
  await record.untrack(entries);
}

/** Deletes every object of the app's CRDs. This comes first, since only a running operator removes their finalizers. */
async function removeCustomResources(installation: AppInstallation, context: StepContext): Promise<void> {
  const { cluster, record } = installation;
  const kube = await cluster.kube(context.signal);
  for (const { part, name, namespace = '' } of record.details.inventory.filter(isRelease)) {
    await trackReleaseData(part, { name, namespace }, { kube, record });
  }
  const unshared = (await readOwnCrds(kube, installation)).filter(({ user }) => !user);
  const objects = (await mapConcurrent(unshared, ({ crd }) => kube.list(resourceOfCrd(crd)))).flat();
  if (record.details.state === 'removed') {
    // The operator has been removed, so nothing else would remove the finalizers.
    const held = objects.filter(({ metadata }) => metadata.finalizers?.length);
    await mapConcurrent(held, (object) => kube.patch(object, { metadata: { finalizers: null } }));
  }
  await removeObjects(kube, objects, context);
}

/** Deletes what an uninstall keeps. A namespace or CRD that something else uses is kept. */
async function removeData(installation: AppInstallation, context: StepContext): Promise<void> {
  const { cluster, record } = installation;
  const kube = await cluster.kube(context.signal);
  for (const { crd, user } of await readOwnCrds(kube, installation)) {
    if (!user) continue;
    context.warn('uninstall.stays', `The CRD ${crd.metadata.name} is kept with its objects, since ${user} uses it.`);
    await record.untrack([entryOf('', crd)]);
  }
  const { namespaces = [], rest = [] } = Object.groupBy(record.details.inventory, ({ kind }) =>
    kind === NAMESPACES.kind ? 'namespaces' : 'rest',
  );
  await removeEntries(rest, installation, context);

  const isOurs: OwnershipTest = (object) => isOwned(object, record.owner);
  const others = await readOtherApps(installation);
  for (const namespace of await readOwned(kube, namespaces, record.owner)) {
    const { name } = namespace.metadata;
    const holder = await readHolder(kube, namespace);
    const foreign = foreignIn(holder, isOurs);
    const app = others.find(({ inventory }) => inventory.some((entry) => entry.namespace === name));
    const tenants = app ? `the app ${app.name}` : describeSome(foreign);
    if (tenants) {
      context.warn(
        'uninstall.stays',
        `The namespace ${name} is kept, since it contains objects that may not belong to ${record.name}: ` +
          `${tenants}. \`kubectl delete namespace ${name}\` deletes everything in it.`,
      );
    }
    const own = holder.contents.filter(
      (each) => isOurs(each) && !foreign.includes(each) && !each.metadata.deletionTimestamp,
    );
    await removeObjects(kube, tenants ? own : [namespace], context);
  }
  await record.untrack(namespaces);
}

/** Reads the objects of these entries, and returns those that still belong to the app. */
export async function readOwned(kube: Kube, entries: InventoryEntry[], owner: string): Promise<KubeObject[]> {
  const live = await mapConcurrent(entries, async (entry) => {
    const object = await kube.read(objectOf(entry));
    return object && isOwned(object, owner, entry.release) ? [object] : [];
  });
  return live.flat();
}

async function readOwnCrds(kube: Kube, installation: AppInstallation): Promise<{ crd: KubeObject; user?: string }[]> {
  const { record } = installation;
  const entries = record.details.inventory.filter(({ kind }) => kind === CRDS.kind);
  const [crds, others, deployments] = await Promise.all([
    readOwned(kube, entries, record.owner),
    readOtherApps(installation),
    entries.length > 0 ? kube.list<KubeObject>(DEPLOYMENTS) : [],
  ]);
  return crds.map((crd) => ({ crd, user: userOfCrd(crd, record, others, deployments) }));
}

/** Finds another app, or a controller outside this app, that would lose its objects if the CRD were deleted. */
export function userOfCrd(
  crd: KubeObject,
  record: AppOwnership,
  others: OtherApp[],
  deployments: KubeObject[],
): string | undefined {
  const { apiVersion, kind } = resourceOfCrd(crd);
  const [group = ''] = apiVersion.split('/');
  const app = others.find(({ inventory }) =>
    inventory.some((entry) => entry.kind === kind && entry.apiVersion.startsWith(`${group}/`)),
  );
  const controller = CONTROLLERS.find((each) => each.group.test(group));
  if (app || !controller) return app?.name;
  const running = deployments.find(
    (each) =>
      controller.deployment.test(`${each.metadata.name} ${each.metadata.labels?.['app.kubernetes.io/part-of']}`) &&
      !each.metadata.deletionTimestamp &&
      !belongsTo(each, record),
  );
  return running && describe(running);
}

async function readOtherApps({ cluster, record }: AppInstallation): Promise<OtherApp[]> {
  const receipt = await cluster.receipt();
  return [...recorded(receipt, 'app').filter(({ name }) => name !== record.name), ...recorded(receipt, 'prerequisite')];
}

async function removeObjects(kube: Kube, objects: KubeObject[], context: StepContext): Promise<void> {
  if (objects[0]) context.progress(`Deleting ${describe(objects[0])}${objects[1] ? ' and more' : ''}`);
  try {
    await removeAll(kube, objects);
  } catch (error) {
    if (!context.signal.aborted) throw error;
    const lingering = await mapConcurrent(objects, (object) => kube.until(withTimeout(3_000)).read(object));
    const held = lingering.find((object) => object?.metadata.finalizers?.length);
    if (!held) throw error;
    throw new SlipwayError('app-removal-blocked', `${describe(held)} is stuck in Terminating.`, {
      evidence: `It waits for the finalizer ${held.metadata.finalizers?.join(', ')}.`,
      fix: 'Start the controller that owns that finalizer, or remove the finalizer, then run the same command.',
    });
  }
}
