import { dirname, join } from 'node:path';
import { type Plan, parallel } from '../../../engine/plan.ts';
import type { Step } from '../../../engine/step.ts';
import { removeTree } from '../../../host/delete.ts';
import { exists, removeFile, removeIfEmpty } from '../../../host/files.ts';
import { cacheFolder, logFolder, stateFolder, volumeFolder } from '../../../host/paths.ts';
import { holdsFiles } from '../../../preflight/occupied.ts';
import { undoFixes } from '../../../preflight/undo.ts';
import { MADE_CLUSTER, type Site } from '../../distro.ts';
import { NODE_IDENTITY_FOLDER, serviceFile } from '../layout.ts';
import { removalSteps } from '../removal.ts';

/** What k3s and its kubelet make, and k3s's own uninstall leaves. */
const LEFT_BY_K3S = ['/var/lib/cni', '/var/log/pods', '/var/log/containers', '/usr/libexec/kubernetes'];

export interface Rollback {
  /** False where the data folder holds something from before, which removing k3s would erase. */
  isSafe: boolean;
  steps(): Plan;
  /** Removes Slipway's own traces, after the steps. A download that broke off can be kept, to be resumed. */
  finish(options: { keepDownloads: boolean }): Promise<void>;
}

/** Looks at the host before a join, so that one which fails can be taken back. */
export async function prepareRollback(site: Site): Promise<Rollback> {
  const { receipt, key, settings } = site;
  const traces = [NODE_IDENTITY_FOLDER, logFolder(), cacheFolder(), ...LEFT_BY_K3S];
  const present = await Promise.all(traces.map(exists));
  const inUse = await Promise.all(
    ['agent', 'server', 'storage'].map((name) => holdsFiles(join(settings.dataDir, name))),
  );
  const removeFiles: Step = {
    id: 'undo.files',
    title: 'Remove the files that the join wrote',
    inspect: async () => 'needed',
    async apply() {
      for (const { id } of receipt.made('file')) await removeFile(id);
      await removeIfEmpty(`${serviceFile(receipt.cluster.role ?? 'worker')}.d`);
    },
  };
  return {
    isSafe: !!receipt.find(MADE_CLUSTER, key) || !inUse.includes(true),
    steps() {
      const k3s = receipt.find(MADE_CLUSTER, key) && removalSteps(site);
      return [k3s?.stop, k3s?.delete, parallel(...undoFixes(receipt)), removeFiles];
    },
    async finish({ keepDownloads }) {
      await receipt.discard();
      for (const path of traces.filter((_, index) => !present[index])) {
        if (path !== cacheFolder() || !keepDownloads) await removeTree(path, { recorded: traces });
      }
      const volumes = volumeFolder(key);
      for (const folder of [volumes, dirname(volumes), stateFolder(), dirname(NODE_IDENTITY_FOLDER)]) {
        await removeIfEmpty(folder);
      }
    },
  };
}
