// Decides whether a prerequisite that Slipway installed can be removed together with an app.

import { isAskedFor, whyStillNeeded } from '../../addons/addon.ts';
import { ADDONS } from '../../addons/plan.ts';
import { HELM_NAMESPACE, type KubeObject, releaseOwning } from '../../kube/objects.ts';
import { holdsData, type OwnershipTest, resourceOfCrd } from '../../kube/prune.ts';
import { USED_BY } from '../prerequisites.ts';
import type { AppInstallation } from './app.ts';
import { entryOf, isOwned, isRelease, keyOf } from './inventory.ts';

/** Matches the objects that removing the app deletes. All objects of `purgedCrds` are deleted. */
export function removedWith({ record, settings: { purge } }: AppInstallation, purgedCrds: KubeObject[]): OwnershipTest {
  const going = record.details.inventory.filter(({ keep }) => purge || !keep);
  const keys = new Set(going.map(keyOf));
  const releases = going.filter(isRelease);
  const kindOf = ({ apiVersion, kind }: { apiVersion: string; kind: string }): string =>
    keyOf({ apiVersion, kind, name: '', part: '' });
  const kinds = purgedCrds.map(resourceOfCrd).map(kindOf);
  const isOfRelease: OwnershipTest = (object) =>
    releases.some(
      ({ name, namespace }) =>
        name === releaseOwning(object) && namespace === object.metadata.annotations?.[HELM_NAMESPACE],
    );
  return (object) =>
    kinds.includes(kindOf(object)) ||
    (keys.has(keyOf(entryOf('', object))) && isOwned(object, record.owner)) ||
    (isOfRelease(object) && (purge || !holdsData(object)));
}

/** Returns why the prerequisite is kept after the app is removed. Objects that match `isRemoved` are ignored. */
export async function whyPrerequisiteStays(
  name: string,
  { cluster, settings, record }: AppInstallation,
  signal: AbortSignal,
  isRemoved: OwnershipTest = () => false,
): Promise<string | undefined> {
  const addon = ADDONS.find((each) => each.name === name);
  const usedBy = addon?.usedBy ?? USED_BY[name];
  const reason = await whyStillNeeded({ name, usedBy }, cluster, signal, { app: record.name, isRemoved });
  if (reason) return reason;
  return addon && isAskedFor(addon, settings, cluster.capabilities) ? 'it is turned on for the cluster' : undefined;
}
