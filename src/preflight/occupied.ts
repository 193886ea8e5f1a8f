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
  const contents = await Promise.all(folders.map((folder) => readdir(folder).catch(() => [])));
  const occupied = folders.filter((_, index) => contents[index]?.some((name) => !PREPARED.includes(name)));
  if (occupied.length === 0) return [];
  if (isWaived(id, settings)) return [skip(id, 'Waived by --skip-check.')];
  const message = `There are files in ${occupied.join(' and ')}, which k3s would take over, and erase when it is removed.`;
  return [fail(id, message, 'Remove the Kubernetes that left them, move them away, or choose an empty --data-dir.')];
}
