import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { type Finding, fail, isWaived, skip } from '../engine/findings.ts';
import type { Subject } from './check.ts';

/** What k3s's manual has people put in its data folder before it is installed. */
const PREPARED = ['images', 'manifests', 'etc', 'lost+found'];

/** k3s takes these folders over, and its removal erases them, so they must hold nothing of anyone else's. */
export async function checkOccupied({ type, present, receipt, settings }: Subject): Promise<Finding[]> {
  const id = 'host.leftovers';
  if (type !== 'k3s' || present || receipt.made('cluster').length > 0) return [];
  const folders = [
    '/var/lib/kubelet',
    ...['agent', 'server', 'data', 'storage'].map((name) => join(settings.dataDir, name)),
  ];
  const inUse = await Promise.all(folders.map((folder) => holdsFiles(folder, PREPARED)));
  const occupied = folders.filter((_, index) => inUse[index]);
  if (occupied.length === 0) return [];
  if (isWaived(id, settings)) return [skip(id, 'Waived by --skip-check.')];
  const message = `There are files in ${occupied.join(' and ')}, which k3s would take over, and erase when it is removed.`;
  return [fail(id, message, 'Remove the Kubernetes that left them, move them away, or choose an empty --data-dir.')];
}

/** Empty directories do not count: k3s's SELinux package makes some, so that it can label them. */
export async function holdsFiles(folder: string, ignored: string[] = []): Promise<boolean> {
  for (const entry of await readdir(folder, { withFileTypes: true }).catch(() => [])) {
    if (ignored.includes(entry.name)) continue;
    if (!entry.isDirectory() || (await holdsFiles(join(folder, entry.name)))) return true;
  }
  return false;
}
