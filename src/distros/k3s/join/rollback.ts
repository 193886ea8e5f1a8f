import { dirname } from 'node:path';
import { type Plan, parallel, type Step } from '../../../engine/plan.ts';
import { removeTree } from '../../../host/delete.ts';
import { removeFile, removeIfEmpty } from '../../../host/files.ts';
import { cacheFolder, logFolder, stateFolder, volumeFolder } from '../../../host/paths.ts';
import { undoFixes } from '../../../preflight/undo.ts';
import { type LocalCluster, MADE_CLUSTER } from '../../distro.ts';
import { NODE_IDENTITY_FOLDER, serviceFile } from '../layout.ts';
import { present } from '../ownership.ts';
import { readDeletionSet, removalSteps } from '../removal.ts';

/** What k3s and its kubelet make, and k3s's own uninstall leaves. */
const LEFT_BY_K3S = ['/var/log/pods', '/var/log/containers', '/usr/libexec/kubernetes'];

interface Rollback {
  steps(): Plan;
  /** Removes Slipway's own traces, after the steps. A download that broke off can be kept, to be resumed. */
  finish(options: { keepDownloads: boolean }): Promise<void>;
}

/** Looks at the host before a join, so that one which fails can be taken back. */
export async function prepareRollback(site: LocalCluster): Promise<Rollback> {
  const { receipt, key } = site;
  const traces = [NODE_IDENTITY_FOLDER, logFolder(), cacheFolder(), ...LEFT_BY_K3S];
  const before = await present(traces);
  const removeFiles: Step = {
    id: 'undo.files',
    title: 'Remove the files that the join wrote',
    async apply() {
      for (const { id } of receipt.made('file')) await removeFile(id);
      await removeIfEmpty(`${serviceFile(receipt.cluster.role ?? 'worker')}.d`);
    },
  };
  return {
    steps() {
      const k3s = receipt.find(MADE_CLUSTER, key) && removalSteps(site, () => readDeletionSet(site));
      return [k3s?.stop, k3s?.delete, parallel(...undoFixes(receipt)), removeFiles];
    },
    async finish({ keepDownloads }) {
      await receipt.discard();
      const recorded = traces.filter((path) => !before.includes(path) && (path !== cacheFolder() || !keepDownloads));
      for (const path of recorded) await removeTree(path, { recorded });
      const volumes = volumeFolder(key);
      for (const folder of [volumes, dirname(volumes), stateFolder(), dirname(NODE_IDENTITY_FOLDER)]) {
        await removeIfEmpty(folder);
      }
    },
  };
}
