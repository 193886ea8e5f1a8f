// Removes the systemd timers that Slipway installed on a k3s host, and the files that their runs created.

import { HISTORY_FILE } from '../backup/history.ts';
import { readSchedule } from '../backup/schedule/saved.ts';
import { combine, type Removal, type Step } from '../engine/plan.ts';
import { exists, removeFile, removeIfEmpty } from '../host/files.ts';
import { METRICS_DIRECTORY, ownMetricsFiles } from '../host/metrics.ts';
import { listTimers, removeTimerStep, savedFiles } from '../host/timer.ts';
import type { Target } from '../target/target.ts';

/**
 * A k3s that Slipway installed keeps its timers until the cluster is deleted. On any other k3s, every uninstall removes
 * them. `plan` runs before the cluster is deleted, so that no timer starts on a partly deleted cluster. `last` runs
 * afterwards, when no pod has the metrics directory mounted.
 */
export async function timerRemoval({ local, cluster, receipt, settings }: Target): Promise<Removal & { last?: Step }> {
  if (!local || cluster.type !== 'k3s') return combine();
  const names = await listTimers(receipt);
  const { uninstallCluster } = settings;
  if (!uninstallCluster && (cluster.capabilities.ours || names.length === 0))
    return combine({ keeps: names.map((name) => `the timer ${name}, which is removed only with the cluster`) });

  const removes: string[] = [];
  for (const name of names) {
    const saved = await savedFiles(name);
    removes.push(`the timer ${name}${saved.length > 0 ? `, and its credentials in ${saved.join(', ')}` : ''}`);
  }
  const address = (await readSchedule().catch(() => undefined))?.address;
  const records = async (): Promise<string[]> => [
    ...(await ownMetricsFiles()),
    ...((await exists(HISTORY_FILE)) ? [HISTORY_FILE] : []),
  ];
  const last: Step = {
    id: 'metrics.remove',
    title: `Remove Slipway's metrics from ${METRICS_DIRECTORY}`,
    async apply() {
      for (const file of await records()) await removeFile(file);
      await removeIfEmpty(METRICS_DIRECTORY);
    },
  };
  const hasMetrics = names.length > 0 || (await exists(METRICS_DIRECTORY)) || (await exists(HISTORY_FILE));
  return {
    removes: [...removes, ...(await records())],
    keeps: address
      ? [`the backups in ${address}, which you can then read only with your own copy of the password`]
      : [],
    // A plain uninstall may delete the receipt at its end, and any later step would recreate it. So `last` runs
    // earlier.
    plan: [names.map((name) => removeTimerStep(name, `Remove the timer ${name}`)), !uninstallCluster && last],
    last: uninstallCluster && hasMetrics ? last : undefined,
  };
}
