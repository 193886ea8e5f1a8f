import { readdir } from 'node:fs/promises';
import { basename, join, relative } from 'node:path';
import { CLAIM_NAMES, KEEP, STACK } from '../addons/monitoring/names.ts';
import { identityObject, notedIdentity, readIdentity } from '../agent/identity.ts';
import type { ClusterDeletion, Distro, LocalCluster } from '../distros/distro.ts';
import { isWithin } from '../host/facts/disks.ts';
import { pathsIn } from '../host/files.ts';
import { volumeFolder } from '../host/paths.ts';
import { mapConcurrent } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import {
  CLAIMS,
  HELM_NAMESPACE,
  HELM_RELEASE,
  type KubeObject,
  MANAGED_BY,
  NAMESPACES,
  named,
  SECRETS,
  selector,
  VOLUMES,
} from '../kube/objects.ts';
import { type Kept, type KeptVolume, unlistedEntries } from './kept-store.ts';
import {
  type ClaimedVolume,
  FORMER_POLICY,
  LOCAL_PATH,
  nodeOf,
  PROVISIONED_BY,
  pathOf,
  pinnedTo,
  portable,
} from './volumes.ts';

export interface VolumeOwner {
  distro: Distro;
  site: LocalCluster;
}

/** A cluster that is about to be deleted. */
export type Doomed = VolumeOwner & Pick<ClusterDeletion, 'erases' | 'hasVolumesOnHost'>;

export type VolumeInventory = Pick<Kept, 'volumes' | 'objects'>;

/** How local-path names a volume's folder. Neither a namespace nor a claim can have an underscore. */
const PROVISIONED = /^(pvc-[0-9a-f-]{36})_([^_]+)_([^_]+)$/;
/** A folder does not tell what size was asked for, and local volumes do not enforce one. */
const UNKNOWN_SIZE = '1Gi';

/** The volume folder as the nodes see it. */
export function storageRoot({ distro, site }: VolumeOwner): string {
  return distro.volumePathInNodes ?? volumeFolder(site.key);
}

/** What a cluster that answers holds. */
export async function readInventory(kube: Kube, place: Doomed, found: ClaimedVolume[]): Promise<VolumeInventory> {
  const [secrets, identity] = await Promise.all([
    kube.list(SECRETS, { labels: selector(KEEP) }),
    readIdentity(kube, place.site.settings.namespace),
  ]);
  const objects = [...secrets, ...(identity ? [identityObject(identity)] : [])];
  const used = [...objects, ...found.flatMap(({ claim }) => claim ?? [])].map(
    ({ metadata }) => metadata.namespace ?? '',
  );
  const namespaces = await mapConcurrent([...new Set(used)], (name) => kube.get(NAMESPACES, name));
  return {
    volumes: found.map((each) => keptVolume(place, each)),
    objects: [...namespaces.flatMap((namespace) => namespace ?? []), ...objects].map(portable),
  };
}

/** What can be told with no API to ask, on a worker or from a dead cluster: claims from their folders' names. */
export async function readInventoryFromDisk(place: Doomed): Promise<VolumeInventory> {
  const { distro, site } = place;
  const entries = await unlistedEntries(site.key);
  const found =
    distro.type === 'minikube'
      ? await byNamespace(place, entries)
      : entries.map((entry) => byName(place, join(storageRoot(place), entry)));
  const inDataFolder = distro.type === 'k3s' ? await pathsIn(join(site.settings.dataDir, 'storage')) : [];
  const identity = notedIdentity(site.receipt);
  return {
    volumes: [...found, ...inDataFolder.filter(place.erases).map((path) => byName(place, path))].flatMap((each) =>
      each ? keptVolume(place, each) : [],
    ),
    objects: identity ? [identityObject(identity)] : [],
  };
}

export function keptVolume(place: Doomed, { volume, claim }: ClaimedVolume): KeptVolume {
  const { distro, site } = place;
  const [path, node] = [pathOf(volume), nodeOf(volume)];
  const saved = { volume: portable(volume), claim: claim && portable(claim), node };
  const isOnWorker = distro.type === 'k3s' && !!node && node !== site.settings.nodeName;
  if (!path || isOnWorker) return saved;
  if (isWithin(path, storageRoot(place))) return { ...saved, folder: relative(storageRoot(place), path) };
  if (!place.erases(path)) return saved;
  return {
    ...saved,
    folder: PROVISIONED.test(basename(path)) ? basename(path) : volume.metadata.name,
    movedFrom: path,
  };
}

function byName(place: VolumeOwner, path: string): ClaimedVolume | undefined {
  const [, name, namespace, claim] = PROVISIONED.exec(basename(path)) ?? [];
  return name && namespace && claim ? reconstruct(place, path, name, named(CLAIMS, claim, namespace)) : undefined;
}

/** minikube keeps a volume in NAMESPACE/CLAIM. */
async function byNamespace(place: VolumeOwner, namespaces: string[]): Promise<ClaimedVolume[]> {
  const claimsIn = async (namespace: string): Promise<ClaimedVolume[]> =>
    (await readdir(join(volumeFolder(place.site.key), namespace)).catch(() => [])).map((claim) =>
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
        // As the provisioner made it: only a `local` volume gets its pod's fsGroup and SELinux label.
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
