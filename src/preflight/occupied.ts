import { join } from 'node:path';
import { DATA_ENTRIES } from '../distros/k3s/layout.ts';
import { holdsFiles, readMark } from '../distros/k3s/ownership.ts';
import { type Finding, fail, isWaived, skip } from '../engine/findings.ts';
import { pathsIn } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';
import type { Subject } from './check.ts';

/** What k3s's manual has people put in its data directory before it is installed. */
const PREPARED = ['agent/images', 'agent/etc', 'server/manifests'];

/** k3s takes these directories over, so they must hold nothing of anyone else's. */
export async function checkOccupied(subject: Subject): Promise<Finding[]> {
  const { type, present, settings } = subject;
  const id = 'host.leftovers';
  if (type !== 'k3s' || present) return [];
  // A user who may not look is only checking: an install checks again as root.
  const found = await findOccupied(subject).catch((error): string[] => {
    if (isRoot()) throw error;
    return [];
  });
  if (found.length === 0) return [];
  if (isWaived(id, settings)) return [skip(id, 'Waived by --skip-check.')];
  const message = `There are files in ${found.join(' and ')}, which k3s would take over.`;
  return [fail(id, message, 'Remove the Kubernetes that left them, move them away, or choose an empty --data-dir.')];
}

async function findOccupied(subject: Subject): Promise<string[]> {
  const inData = (name: string): string => join(subject.settings.dataDir, name);
  const mark = await readMark(subject);
  if (mark === 'removing') return [];
  // A killed install may have filled the data directory, but has started no kubelet.
  const directories = ['/var/lib/kubelet', ...(mark === 'configured' ? [] : DATA_ENTRIES.map(inData))];
  const found = new Set<string>();
  for (const directory of directories) {
    const allowed = [join(directory, 'lost+found'), ...PREPARED.map(inData)];
    for (const path of await pathsIn(directory))
      if (!allowed.includes(path) && (await holdsFiles(path))) found.add(directory);
  }
  return [...found];
}
