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
import { findingsOf, stepId, toStep } from './steps.ts';
import { labelOwnClaims, labelOwnObjects } from './unlabelled-objects.ts';

type OtherApp = AppDetails & { name: string };

/** A chart may bundle these, and its CRDs then serve whichever installation comes later. */
const CONTROLLERS = [
  { group: /^argoproj\.io$/, deployment: /argo-?cd/ },
  { group: /(^|\.)cert-manager\.io$/, deployment: /cert-?manager/ },
];

/** Built from the cluster's record, so `app` is unknown for a recipe whose file is not on this machine. */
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
    ...step('mark', `Mark what ${record.name} itself has made`, async ({ cluster }, context) =>
      labelOwnObjects(await cluster.kube(context.signal), record, app?.leaves?.(values) ?? []),
    ),
    inspect: async () => doneIf(record.details.state === 'removed' && !purge),
  };
  const own = describeRemoval(record.details.inventory, purge);
  const { going = [], staying = [] } = Object.groupBy(await sharedRemovals(installation, signal), ({ staysBecause }) =>
    staysBecause ? 'staying' : 'going',
  );
  return {
    findings: await findingsOf(parts, installation, signal),
    removes: [...own.removes, ...going.map(({ name }) => `The prerequisite ${name}`)],
    keeps: [
      ...own.keeps,
      ...staying.map(({ name, staysBecause }) => `The prerequisite ${name}, since ${staysBecause}`),
    ],
    plan: [
      // These are skipped. A dry run would call them planned if they followed a change.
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

/** The steps work from the same inventory. */
function describeRemoval(inventory: InventoryEntry[], purge: boolean): Omit<Removal, 'plan'> {
  const listed = (kept: boolean): string[] =>
    inventory.filter(({ keep }) => (!!keep && !purge) === kept).map(describeEntry);
  if (!purge) return { removes: listed(false), keeps: listed(true) };
  return {
    removes: [
      ...listed(false),
      'All that its releases and its operator left, and every object of those CRDs',
      'Its inputs',
    ],
    keeps: ["Any of those namespaces that holds something of someone else's"],
  };
}

/** Part by part, last first: a resource must go while its operator is still there. */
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

/** The prerequisites that Slipway installed, last first. Their CRDs stay, even in a purge. */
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

/** Deletes those of the entries that are still the app's, waits until they are gone, and strikes them all out. */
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

/** Every object of the app's own CRDs. They go first, since only a running operator lifts their finalizers. */
async function removeCustomResources(installation: AppInstallation, context: StepContext): Promise<void> {
  const { cluster, record } = installation;
  const kube = await cluster.kube(context.signal);
  for (const { part, name, namespace = '' } of record.details.inventory.filter(isRelease)) {
    await trackReleaseData(part, { name, namespace }, { kube, record });
  }
  const unshared = (await readOwnCrds(kube, installation)).filter(({ user }) => !user);
  const objects = (await mapConcurrent(unshared, ({ crd }) => kube.list(resourceOfCrd(crd)))).flat();
  if (record.details.state === 'removed') {
    // The operator is gone, so nothing else ever would.
    const held = objects.filter(({ metadata }) => metadata.finalizers?.length);
    await mapConcurrent(held, (object) => kube.patch(object, { metadata: { finalizers: null } }));
  }
  await removeObjects(kube, objects, context);
}

/** Deletes what an uninstall keeps. A namespace or CRD that something else uses stays. */
async function removeData(installation: AppInstallation, context: StepContext): Promise<void> {
  const { cluster, record } = installation;
  const kube = await cluster.kube(context.signal);
  for (const { crd, user } of await readOwnCrds(kube, installation)) {
    if (!user) continue;
    context.warn('uninstall.stays', `The CRD ${crd.metadata.name} stays with its objects, since ${user} uses it.`);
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
        `The namespace ${name} stays, since it holds what is not known to be ${record.name}'s: ` +
          `${tenants}. \`kubectl delete namespace ${name}\` deletes all in it.`,
      );
    }
    const own = holder.contents.filter(
      (each) => isOurs(each) && !foreign.includes(each) && !each.metadata.deletionTimestamp,
    );
    await removeObjects(kube, tenants ? own : [namespace], context);
  }
  await record.untrack(namespaces);
}

/** The live objects, among those entered, that still bear the app's mark. */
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

/** Another app, or a controller that is not the app's, that would lose its objects with the CRD. */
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
    throw new SlipwayError('app-removal-blocked', `${describe(held)} does not go away.`, {
      evidence: `It waits for the finalizer ${held.metadata.finalizers?.join(', ')}.`,
      fix: 'Get the controller that owns that finalizer running, or take the finalizer off, then run the same command.',
    });
  }
}
