// The transaction of --fresh. The directories are renamed, because minikube would reuse the old directory for a new PVC
// with the same name.

import { rename } from 'node:fs/promises';
import { join } from 'node:path';
import { keyOf } from '../distros/records.ts';
import type { Step } from '../engine/plan.ts';
import { exists, ifPresent } from '../host/files.ts';
import type { Settings } from '../settings/table.ts';
import { verifyKeptData } from './fingerprint.ts';
import { flushVolumes } from './keep.ts';
import { asideName, asideSuffix, directoryOf, forgetKept, type KeptSet, readKept, writeKept } from './kept-store.ts';

export function setAsideStep(kept: KeptSet, settings: Settings): Step {
  const aside = (path: string): string => path.replace(/^[^/]+/, (entry) => `${entry}${asideSuffix(kept)}`);
  return {
    id: 'data.set-aside',
    title: `Move aside the data kept on ${kept.keptAt.slice(0, 10)}`,
    timeoutMs: 3_600_000,
    async inspect({ warn }) {
      // Data on a disk that is not mounted would not be renamed, and the new cluster would later use it as its own.
      // Changed content does not matter here.
      const volumes = kept.volumes.filter(({ onHost }) => !onHost);
      await verifyKeptData({ ...kept, volumes, transaction: { kind: 'set-aside' } }, settings, warn);
      return 'needed';
    },
    async apply({ signal }) {
      const set: KeptSet = {
        ...kept,
        name: asideName(kept),
        reattach: false,
        entries: kept.entries.map(aside),
        volumes: kept.volumes.map((each) => ({ ...each, folder: each.folder && aside(each.folder) })),
        moves: [],
        fingerprints: undefined,
        transaction: { kind: 'set-aside' },
      };
      await writeKept(set);
      await finishSetAside(set, signal);
    },
  };
}

/** `set` is the list under its new name. */
export async function finishSetAside(set: KeptSet, signal: AbortSignal): Promise<void> {
  const key = keyOf(set.cluster);
  await writeKept(set);
  if (!(await readKept(key))) await forgetKept(key);
  for (const entry of set.entries) {
    const [from, to] = [join(directoryOf(set), entry.replace(asideSuffix(set), '')), join(directoryOf(set), entry)];
    if (!(await exists(to))) await ifPresent(rename(from, to));
  }
  await flushVolumes(key, signal);
  await writeKept({ ...set, transaction: undefined });
}
