// Decides where the data of each volume is kept when its cluster is deleted. Only data that would be deleted is moved.
import { basename, join, relative, resolve } from 'node:path';
import type { ClusterDeletion, Distro, LocalCluster, Nodes } from '../distros/distro.ts';
import { isWithin, type Mount, mountOf, NETWORK_FILE_SYSTEM, readMounts } from '../host/facts/disks.ts';
import { exists, namesIn, pathsIn, resolveLinks } from '../host/files.ts';
import { volumeDirectory } from '../host/paths.ts';
import { mapConcurrent } from '../kube/apply.ts';
import type { Volume } from '../kube/objects.ts';
import { hasFiles } from './fingerprint.ts';
import type { KeptVolume, Move } from './kept-format.ts';
import { listKept, ownedEntries } from './kept-store.ts';
import { type ClaimedVolume, nodeOf, pathOf, portable, retained, withPath } from './volumes.ts';

/** How local-path names a volume's directory. Names of namespaces and PVCs cannot contain an underscore. */
export const PROVISIONED = /^(pvc-[0-9a-f-]{36})_([^_]+)_([^_]+)$/;
/** Any other driver may keep its data in the nodes, as the hostpath driver and Longhorn do. */
const REMOTE_DRIVER = /^(nfs|smb)\.csi\.k8s\.io$/;

export interface VolumeOwner {
  distro: Distro;
  site: LocalCluster;
}

/** A cluster that is about to be deleted. */
export type ClusterToDelete = VolumeOwner & Pick<ClusterDeletion, 'erases' | 'hasVolumesOnHost' | 'nodes'>;

export interface Placement {
  volumes: KeptVolume[];
  moves: Move[];
  /** The reason why a volume cannot be kept, by the name of the volume. */
  unkeepable: Map<string, string>;
}

/** The volume directory as the nodes see it. */
export function storageRoot({ distro, site }: VolumeOwner): string {
  return distro.volumePathInNodes ?? volumeDirectory(site.key);
}

/** The path on this host of a path in a node container, if a bind mount covers it. */
export function pathOnHost(path: string, node: string | undefined, { binds }: Nodes): string | undefined {
  const [bind] = binds
    .filter((each) => isWithin(path, each.destination) && mayBeSameNode(node, each.node))
    .sort((a, b) => b.destination.length - a.destination.length);
  return bind && join(bind.source, relative(bind.destination, path));
}

const mayBeSameNode = (one?: string, other?: string): boolean => !one || !other || one === other;

/** Volumes that share a directory, or are nested, are moved together. `begun` are the moves of an interrupted run. */
export async function placeVolumes(place: ClusterToDelete, found: ClaimedVolume[], begun: Move[]): Promise<Placement> {
  const { site, nodes } = place;
  const root = nodes ? storageRoot(place) : await resolveLinks(storageRoot(place));
  const moves = [...begun];
  const taken = new Set([
    ...(await namesIn(volumeDirectory(site.key))),
    ...(await listKept(site.key)).flatMap(ownedEntries),
  ]);
  const moveOf = (path: string, node?: string): Move | undefined =>
    moves.find((move) => isWithin(path, move.from) && (!nodes || mayBeSameNode(node, move.node)));
  const addMove = (from: string, name: string, node?: string): void => {
    if (moveOf(from, node)) return;
    let to = name;
    for (let count = 2; taken.has(to); count++) to = `${name}-${count}`;
    taken.add(to);
    moves.push({ from, to, node });
  };
  const willBeDeleted = (path: string, node?: string): boolean =>
    !isWithin(path, root) && place.erases(path) && !(nodes && pathOnHost(path, node, nodes));

  const mounts = await readMounts();
  const located = await mapConcurrent(found, async (each) => ({
    ...each,
    ...(await locateVolume(place, each.volume, mounts)),
  }));
  const unkeepable = new Map<string, string>();
  const doomed: Move[] = [];
  for (const from of await storagePathsToDelete(place)) {
    // A symlink that an earlier install restored must be restored again.
    const real = await resolveLinks(from);
    if (!isWithin(real, root)) doomed.push({ from, to: basename(from) });
    else if (!moveOf(from)) moves.push({ from, to: relative(root, real) });
  }
  for (const { volume, path, node } of located) {
    const reason = nodes && (await whyUnkeepable(volume, path && !isWithin(path, root) ? path : undefined, nodes));
    if (reason) unkeepable.set(volume.metadata.name, reason);
    if (reason || !path || !willBeDeleted(path, node)) continue;
    if (PROVISIONED.test(basename(path))) doomed.push({ from: path, to: basename(path), node });
    else if (nodes || (await exists(path))) doomed.push({ from: path, to: volume.metadata.name, node });
  }
  for (const { from, to, node } of doomed.sort((a, b) => a.from.length - b.from.length)) addMove(from, to, node);

  const volumes = await mapConcurrent(located, async ({ volume, claim, path, node }): Promise<KeptVolume> => {
    const saved = { volume: portable(retained(volume)), claim: claim && portable(claim), node };
    if (!path || unkeepable.has(volume.metadata.name)) return saved;
    if (isWithin(path, root)) return { ...saved, folder: relative(root, path) };
    const onHost = nodes ? pathOnHost(path, node, nodes) : path;
    const move = !(nodes && onHost) && moveOf(path, node);
    if (move) return { ...saved, folder: join(move.to, relative(move.from, path)), movedFrom: path };
    // The data is kept, but a symlink in its path may be deleted, so the real path is saved.
    const direct = !nodes && place.erases(pathOf(volume) ?? '') ? withPath(saved.volume as Volume, path) : saved.volume;
    const isSeen = site.settings.keepData && onHost && onHost !== '/' && (await hasFiles(onHost));
    return { ...saved, volume: direct, onHost: isSeen ? onHost : undefined };
  });
  return { volumes, moves, unkeepable };
}

/** Resolves the real path of a volume that is a directory on this host or in its node containers. */
async function locateVolume(
  { site, nodes }: ClusterToDelete,
  volume: Volume,
  mounts: Mount[],
): Promise<{ path?: string; node?: string }> {
  const [named, node] = [pathOf(volume), nodeOf(volume)];
  if (!named || nodes) return { path: named && resolve('/', named), node };
  // The host may have been renamed. A provisioned volume's directory name is unique, so if it exists here it is this
  // host's.
  const isHere =
    mayBeSameNode(node, site.settings.nodeName) || (PROVISIONED.test(basename(named)) && (await exists(named)));
  if (!isHere) return { node };
  // Symlinks are not resolved on a network mount, because any access would hang if its server is down.
  const isRemote = NETWORK_FILE_SYSTEM.test(mountOf(named, mounts)?.fsType ?? '');
  return { path: isRemote ? resolve('/', named) : await resolveLinks(named), node };
}

/** `path` is set only for a volume that is outside the volume directory. */
async function whyUnkeepable(volume: Volume, path: string | undefined, nodes: Nodes): Promise<string | undefined> {
  const driver = volume.spec?.csi?.driver;
  if (driver && !REMOTE_DRIVER.test(driver)) return `its driver ${driver} may store the data inside the nodes`;
  if (!path) return undefined;
  const pinned = nodeOf(volume);
  if (!pathOnHost(path, pinned, nodes)) {
    const inner = nodes.binds.find(({ destination }) => isWithin(destination, path));
    return inner && `a copy of ${path} would lose the mount ${inner.destination}`;
  }
  // A pod may have run on a node that does not have the mount.
  for (const node of pinned ? [] : nodes.running)
    if (!pathOnHost(path, node, nodes) && (await nodes.look(node, path)) === 'files')
      return `it also has files inside ${node}, which does not mount ${path}`;
  return undefined;
}

/** The paths in k3s's own storage directory that would be deleted, whether or not the API lists them as volumes. */
export async function storagePathsToDelete({ site, nodes, erases }: ClusterToDelete): Promise<string[]> {
  const paths = nodes ? [] : await pathsIn(await resolveLinks(join(site.settings.dataDir, 'storage')));
  return paths.filter((path) => erases(path) && !/\/lost\+found$|\.moved$/.test(path));
}
