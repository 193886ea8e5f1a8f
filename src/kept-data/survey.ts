// Finds everything that an uninstall would keep, from the API or from the disk, and merges it with the data already
// kept.

import { readdir } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { CLAIM_NAMES, KEEP, STACK } from '../addons/monitoring/names.ts';
import { identityObject, readIdentity, recordedIdentity } from '../agent/identity.ts';
import { optionText, sourcedOptions } from '../distros/k3s/in-force.ts';
import { VERSION } from '../engine/version.ts';
import { pathsIn } from '../host/files.ts';
import { volumeDirectory } from '../host/paths.ts';
import type { Kube } from '../kube/client.ts';
import {
  CLAIMS,
  describe,
  HELM_NAMESPACE,
  HELM_RELEASE,
  type KubeObject,
  MANAGED_BY,
  NAMESPACES,
  named,
  SECRETS,
  selector,
  VOLUMES,
  type Volume,
} from '../kube/objects.ts';
import { toRemember } from '../settings/resolve.ts';
import { KEPT_FORMAT, type KeptVolume, type Move } from './kept-format.ts';
import { type KeptSet, listKept, ownedEntries, readKept, topEntry, unlistedEntries } from './kept-store.ts';
import {
  type ClusterToDelete,
  type Placement,
  PROVISIONED,
  placeVolumes,
  storagePathsToDelete,
  storageRoot,
  type VolumeOwner,
} from './placement.ts';
import {
  type ClaimedVolume,
  FORMER_POLICY,
  LOCAL_PATH,
  listVolumes,
  PROVISIONED_BY,
  pinnedTo,
  portable,
} from './volumes.ts';

/** The requested size cannot be derived from a directory, and local volumes do not enforce a size. */
const UNKNOWN_SIZE = '1Gi';

export interface Survey extends Pick<Placement, 'unkeepable'> {
  /** The set has an open `keep` transaction. */
  set: KeptSet;
}

/**
 * Changes nothing. If there is no API, as on a worker or a dead cluster, the PVCs are derived from the directory names.
 */
export async function survey(place: ClusterToDelete, kube: Kube | undefined): Promise<Survey> {
  const { distro, site } = place;
  const earlier = await readKept(site.key);
  const open = earlier?.transaction;
  const waiting = open?.kind === 'keep' ? open.waiting : waitingIn(earlier);
  // A worker's PVs still have their old paths in the cluster.
  const begun = open?.kind === 'keep' || site.receipt.cluster.role === 'worker' ? earlier?.moves : undefined;
  const found = await (kube ? readFromCluster(kube, place) : readFromDisk(place, begun ?? []));
  const { volumes, moves, unkeepable } = await placeVolumes(place, found.volumes, begun ?? []);

  /** The API takes precedence over the list of an interrupted run, and that list takes precedence over the disk. */
  const merge = <T>(before: T[] = [], now: T[], objectOf: (item: T) => KubeObject): T[] => {
    const carried = before.filter((item) => !kube || !waiting || waiting.includes(describe(objectOf(item))));
    const all = kube ? [...carried, ...now] : [...now, ...carried];
    return [...new Map(all.map((item) => [describe(objectOf(item)), item])).values()];
  };
  /**
   * An install may have been interrupted after it created a PV but before its PVC. A PV that was bound has the PVC's
   * UID.
   */
  const withWaitingClaim = (each: KeptVolume): KeptVolume => {
    if (each.claim || (each.volume as Volume).spec?.claimRef?.uid) return each;
    const { claim } = earlier?.volumes.find(({ volume }) => volume.metadata.name === each.volume.metadata.name) ?? {};
    return { ...each, claim };
  };
  const aside = (await listKept(site.key)).filter(({ reattach }) => !reattach).flatMap(ownedEntries);
  const inUse = [...volumes.map(({ folder }) => folder), ...moves.map(({ to }) => to)]
    .flatMap((folder) => (folder ? topEntry(folder) : []))
    .filter((entry) => !aside.includes(entry));
  const set: KeptSet = {
    name: site.key,
    format: KEPT_FORMAT,
    slipway: VERSION,
    keptAt: new Date().toISOString(),
    cluster: { type: distro.type, name: site.name, role: site.receipt.cluster.role },
    reattach: true,
    settings: earlier && open?.kind === 'keep' && !kube ? earlier.settings : toRemember(site.settings, 'host'),
    entries: [...new Set([...(earlier?.entries ?? []), ...(await unlistedEntries(site.key)), ...inUse])],
    volumes: merge(earlier?.volumes, volumes.map(withWaitingClaim), ({ volume }) => volume),
    objects: merge(earlier?.objects, found.objects, (object) => object),
    moves,
    fingerprints: waiting?.length ? earlier?.fingerprints : undefined,
    transaction: { kind: 'keep', uid: found.uid ?? site.receipt.cluster.uid, waiting },
  };
  return { set, unkeepable };
}

function waitingIn(earlier: KeptSet | undefined): string[] {
  if (!earlier || isReattached(earlier)) return [];
  return [...earlier.volumes.map(({ volume }) => volume), ...earlier.objects].map(describe);
}

export function isReattached({ transaction }: KeptSet): boolean {
  return transaction?.kind === 'reattach' && !!transaction.boundIn;
}

interface Found {
  volumes: ClaimedVolume[];
  objects: KubeObject[];
  uid?: string;
}

async function readFromCluster(kube: Kube, { site }: VolumeOwner): Promise<Found> {
  const [{ volumes, pending }, secrets, identity, namespaces] = await Promise.all([
    listVolumes(kube),
    kube.list(SECRETS, { labels: selector(KEEP) }),
    readIdentity(kube, site.settings.namespace),
    kube.list(NAMESPACES),
  ]);
  const objects = [...secrets, ...pending, ...(identity ? [identityObject(identity)] : [])];
  const used = new Set(
    [...objects, ...volumes.flatMap(({ claim }) => claim ?? [])].map(({ metadata }) => metadata.namespace),
  );
  return {
    volumes,
    objects: [...namespaces.filter(({ metadata }) => used.has(metadata.name)), ...objects].map(portable),
    uid: namespaces.find(({ metadata }) => metadata.name === 'kube-system')?.metadata.uid,
  };
}

async function readFromDisk(place: ClusterToDelete, begun: Move[]): Promise<Found> {
  const { distro, site } = place;
  const entries = await unlistedEntries(site.key);
  const inStorage = (await storagePathsToDelete(place)).filter((path) => !begun.some(({ from }) => from === path));
  const paths = [
    ...entries.map((entry) => join(storageRoot(place), entry)),
    ...inStorage,
    ...(await inUsersDirectory(place)),
  ];
  const volumes =
    distro.type === 'minikube' ? await byNamespace(place, entries) : paths.flatMap((path) => byName(place, path) ?? []);
  const identity = recordedIdentity(site.receipt);
  return { volumes, objects: identity ? [identityObject(identity)] : [] };
}

/** The volumes under the user's own `default-local-storage-path`, which an uninstall never deletes. */
async function inUsersDirectory({ distro, erases }: ClusterToDelete): Promise<string[]> {
  const directory = distro.type === 'k3s' && optionText(sourcedOptions(), 'default-local-storage-path');
  return directory ? (await pathsIn(directory)).filter((path) => !erases(path)) : [];
}

function byName(place: VolumeOwner, path: string): ClaimedVolume | undefined {
  const [, name, namespace, claim] = PROVISIONED.exec(basename(path)) ?? [];
  return name && namespace && claim ? reconstruct(place, path, name, named(CLAIMS, claim, namespace)) : undefined;
}

/** minikube stores a volume in the directory NAMESPACE/PVC. */
async function byNamespace(place: VolumeOwner, namespaces: string[]): Promise<ClaimedVolume[]> {
  const claimsIn = async (namespace: string): Promise<ClaimedVolume[]> =>
    (await readdir(join(volumeDirectory(place.site.key), namespace)).catch(() => [])).map((claim) =>
      reconstruct(
        place,
        join(storageRoot(place), namespace, claim),
        `${namespace}.${claim}`,
        named(CLAIMS, claim, namespace),
      ),
    );
  return (await Promise.all(namespaces.map(claimsIn))).flat();
}

function reconstruct(
  { distro, site }: VolumeOwner,
  path: string,
  name: string,
  { metadata }: KubeObject,
): ClaimedVolume {
  const isK3s = distro.type.startsWith('k3');
  const shared = {
    accessModes: ['ReadWriteOnce'],
    storageClassName: isK3s ? 'local-path' : 'standard',
  };
  const provisioner = distro.type === 'minikube' ? 'k8s.io/minikube-hostpath' : LOCAL_PATH;
  const helmOwned = metadata.name === CLAIM_NAMES.grafana && {
    labels: { [MANAGED_BY]: 'Helm' },
    annotations: { [HELM_RELEASE]: STACK, [HELM_NAMESPACE]: metadata.namespace ?? '' },
  };
  return {
    volume: {
      ...VOLUMES,
      metadata: { name, annotations: { [PROVISIONED_BY]: provisioner, [FORMER_POLICY]: 'Delete' } },
      spec: {
        ...shared,
        capacity: { storage: UNKNOWN_SIZE },
        persistentVolumeReclaimPolicy: 'Retain',
        // The type must match the provisioner's, because only a `local` volume gets its pod's fsGroup and SELinux
        // label.
        ...(isK3s ? { local: { path } } : { hostPath: { path, type: 'DirectoryOrCreate' } }),
        nodeAffinity: distro.type === 'minikube' ? undefined : pinnedTo(site.settings.nodeName ?? site.name),
      },
    },
    claim: {
      ...CLAIMS,
      metadata: { ...metadata, ...helmOwned },
      spec: { ...shared, volumeName: name, resources: { requests: { storage: UNKNOWN_SIZE } } },
    },
  };
}
