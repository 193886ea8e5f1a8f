import { SlipwayError } from '../../engine/errors.ts';
import type { StepContext } from '../../engine/step.ts';
import { withTimeout } from '../../engine/wait.ts';
import { mapConcurrent, removeAll } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import { removeReleaseStep } from '../../kube/helm/remove.ts';
import { describe, type KubeObject } from '../../kube/objects.ts';
import { CRDS, NAMESPACES } from '../../kube/resources.ts';
import type { AppInstallation } from './app.ts';
import { entryOf, isOwned, isRelease, objectOf } from './inventory.ts';
import { trackReleaseData } from './parts/helm.ts';
import { recorded } from './record.ts';
import type { InventoryEntry } from './record-format.ts';
import { type Neighbour, residentsOf, resourceOfCrd, userOfCrd } from './sharing.ts';

const NAMED_TENANTS = 3;

/** Deletes those of the entries that are still the app's, waits until they are gone, and strikes them all out. */
export async function removeEntries(
  entries: InventoryEntry[],
  installation: AppInstallation,
  context: StepContext,
): Promise<void> {
  const { cluster, settings, record } = installation;
  const kube = await cluster.kube(context.signal);
  const objects = entries.filter((entry) => !isRelease(entry));
  await removeObjects(kube, await ownedAmong(kube, objects, record.owner), context);
  for (const { part, name, namespace = '' } of entries.filter(isRelease)) {
    await trackReleaseData(part, { name, namespace }, { kube, record });
    const removal = removeReleaseStep({ name, namespace }, { id: part, title: part }, cluster, settings);
    if ((await removal.inspect(context)) === 'needed') await removal.apply(context);
  }
  await record.untrack(entries);
}

/** Every object of the app's own CRDs. They go first, since only a running operator lifts their finalizers. */
export async function removeCustomResources(installation: AppInstallation, context: StepContext): Promise<void> {
  const { cluster, record } = installation;
  const kube = await cluster.kube(context.signal);
  for (const { part, name, namespace = '' } of record.details.inventory.filter(isRelease)) {
    await trackReleaseData(part, { name, namespace }, { kube, record });
  }
  const others = await neighboursOf(installation);
  const lists = await mapConcurrent(await ownCrds(kube, installation), async (crd) =>
    (await userOfCrd(kube, crd, record, others)) ? [] : kube.list<KubeObject>(resourceOfCrd(crd)),
  );
  if (record.details.state === 'removed') {
    // The operator is gone, so nothing else ever would.
    const held = lists.flat().filter(({ metadata }) => metadata.finalizers?.length);
    await mapConcurrent(held, (object) => kube.patch(object, { metadata: { finalizers: null } }));
  }
  await removeObjects(kube, lists.flat(), context);
}

/** Deletes what an uninstall keeps. A namespace or CRD that something else uses stays. */
export async function removeData(installation: AppInstallation, context: StepContext): Promise<void> {
  const { cluster, record } = installation;
  const kube = await cluster.kube(context.signal);
  const others = await neighboursOf(installation);
  for (const crd of await ownCrds(kube, installation)) {
    const user = await userOfCrd(kube, crd, record, others);
    if (!user) continue;
    context.warn(`The CRD ${crd.metadata.name} stays with its objects, since ${user} uses it.`);
    await record.untrack([entryOf('', crd)]);
  }
  const isNamespace = ({ kind }: InventoryEntry): boolean => kind === NAMESPACES.kind;
  const { inventory } = record.details;
  await removeEntries(
    inventory.filter((entry) => !isNamespace(entry)),
    installation,
    context,
  );

  for (const entry of inventory.filter(isNamespace)) {
    const app = others.find((other) => other.inventory.some(({ namespace }) => namespace === entry.name));
    const isOurs = (await ownedAmong(kube, [entry], record.owner)).length > 0;
    const { own = [], foreign = [] } = isOurs ? await residentsOf(kube, entry.name, record.owner) : {};
    const tenants = app ? [`the app ${app.name}`] : foreign.map(describe);
    if (!isOurs || tenants.length === 0) {
      await removeEntries([entry], installation, context);
      continue;
    }
    const more = tenants.length > NAMED_TENANTS ? ` and ${tenants.length - NAMED_TENANTS} more` : '';
    context.warn(
      `The namespace ${entry.name} stays, since it holds what is not known to be ${record.name}'s: ` +
        `${tenants.slice(0, NAMED_TENANTS).join(', ')}${more}. \`kubectl delete namespace ${entry.name}\` deletes all in it.`,
    );
    await removeObjects(kube, own, context);
    await record.untrack([entry]);
  }
}

/** The live objects, among those entered, that still bear the app's mark. */
export async function ownedAmong(kube: Kube, entries: InventoryEntry[], owner: string): Promise<KubeObject[]> {
  const live = await mapConcurrent(entries, async (entry) => {
    const object = await kube.read(objectOf(entry));
    return object && isOwned(object, owner, entry.release) ? [object] : [];
  });
  return live.flat();
}

function ownCrds(kube: Kube, { record }: AppInstallation): Promise<KubeObject[]> {
  const entries = record.details.inventory.filter(({ kind }) => kind === CRDS.kind);
  return ownedAmong(kube, entries, record.owner);
}

async function neighboursOf({ cluster, record }: AppInstallation): Promise<Neighbour[]> {
  const receipt = await cluster.receipt();
  return [...recorded(receipt, 'app').filter(({ name }) => name !== record.name), ...recorded(receipt, 'prerequisite')];
}

async function removeObjects(kube: Kube, objects: KubeObject[], context: StepContext): Promise<void> {
  if (objects[0]) context.progress(`Deleting ${describe(objects[0])}${objects[1] ? ' and more' : ''}`);
  try {
    await removeAll(
      kube,
      objects.map((object) => objectOf(entryOf('', object))),
    );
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
