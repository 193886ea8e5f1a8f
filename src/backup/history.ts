// The results of this host's last backups, for `status` and for Prometheus.

import { join } from 'node:path';
import * as z from 'zod/mini';
import { parseJson } from '../engine/values.ts';
import { readText, writeAtomically } from '../host/files.ts';
import { writeMetrics } from '../host/metrics.ts';
import { ROOT_STATE } from '../host/paths.ts';

export const HISTORY_FILE = join(ROOT_STATE, 'last-backup.json');

/** In milliseconds, and within the range of a Date. */
const time = z.number().check(z.minimum(0), z.maximum(8e15));

const history = z.object({
  /** `to` is a file, or the address of a repository. */
  success: z.optional(z.object({ at: time, to: z.string(), tookMs: time })),
  /** `run` is systemd's ID of the timer's run. */
  failure: z.optional(z.object({ at: time, message: z.string(), run: z.optional(z.string()) })),
  /** The PVCs that are not in the last backup of volumes to a repository, because their directories were missing. */
  lacking: z.optional(z.array(z.string())),
  /** Set only if there is a schedule. Only a backup to the schedule's repository updates it. */
  overdueAt: z.optional(time),
});

export type BackupHistory = z.infer<typeof history>;

/** A damaged history is treated as empty, and the next backup rewrites it. */
export function parseHistory(text: string | undefined): BackupHistory {
  return history.safeParse(parseJson(text)).data ?? {};
}

export const readHistory = async (): Promise<BackupHistory> => parseHistory(await readText(HISTORY_FILE));

export async function updateHistory(change: BackupHistory): Promise<void> {
  const updated = { ...(await readHistory()), ...change };
  const gauge = (name: string, help: string, ms?: number) => ({
    name: `slipway_backup_${name}_timestamp_seconds`,
    help,
    value: ms === undefined ? undefined : ms / 1000,
  });
  await writeAtomically(HISTORY_FILE, `${JSON.stringify({ format: 1, ...updated }, null, 2)}\n`);
  await writeMetrics('backup', [
    gauge('last_success', 'When the last successful backup of this host ended.', updated.success?.at),
    gauge('last_failure', 'When a backup of this host last failed.', updated.failure?.at),
    gauge('overdue', 'When the next scheduled backup counts as overdue.', updated.overdueAt),
    {
      name: 'slipway_backup_missing_volumes',
      help: 'How many PVCs are not in the last backup of the volumes, because their directories were missing.',
      value: updated.lacking?.length,
    },
  ]);
}
