import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { sha256OfFile } from '../download/cache.ts';
import { ensureTool } from '../download/tools.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { Made } from '../engine/receipt-format.ts';
import { which } from '../host/exec.ts';
import { draftOf, exists, ifPresent, placeProgram, removeFile, removeIfEmpty } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';
import { invokingUser } from '../host/user.ts';
import type { Settings } from '../settings/table.ts';
import { BIN_FOLDERS } from './k3s/layout.ts';
import { listRecords } from './records.ts';

const KUBECTL = 'kubectl';
const DOWNLOAD_TIMEOUT_MS = 120_000;

/** The kubectl that the invoking user has, also where sudo's PATH or their own leaves it out. */
export function usersKubectl(): string | undefined {
  const { home } = invokingUser();
  const usual = [...BIN_FOLDERS, join(home, '.local/bin'), join(home, 'bin')].map((folder) => join(folder, KUBECTL));
  return which(KUBECTL) ?? usual.find((path) => existsSync(path));
}

/** With its digest, so that a kubectl which the user later puts in its place is not removed. */
export async function noteKubectl(receipt: Receipt, path: string, copy: string): Promise<void> {
  const madeFolders = [dirname(path), dirname(dirname(path))].filter((folder) => !existsSync(folder));
  const details = { sha256: await sha256OfFile(copy), madeFolders };
  await receipt.record({ kind: KUBECTL, id: path, scope: 'host', details });
}

/** Gives a machine that has no kubectl one. The cluster is sound without it, so a failed download stops nothing. */
export function kubectlSteps(settings: Settings): Step[] {
  // Root never writes in a user's home.
  const path = join(isRoot() ? '/usr/local/bin' : join(invokingUser().home, '.local/bin'), KUBECTL);
  if (settings.bundle || (usersKubectl() ?? path) !== path) return [];
  const step: Step = {
    id: 'kubectl.install',
    title: `Put kubectl in ${dirname(path)}`,
    bookkeeping: true,
    optional: true,
    timeoutMs: DOWNLOAD_TIMEOUT_MS,
    async inspect({ receipt }) {
      if (!(await exists(path))) return 'needed';
      return doneIf(!!receipt.find(KUBECTL, path) || !(await notedByAnother(receipt, path)));
    },
    async apply(context) {
      // One that came with another cluster stays until the last of them goes.
      const shared = (await exists(path)) && (await notedByAnother(context.receipt, path));
      if (shared) return context.receipt.record(shared);
      const downloaded = await ensureTool(KUBECTL, settings, context);
      if (await exists(path)) return;
      await noteKubectl(context.receipt, path, downloaded);
      await placeProgram(downloaded, path);
    },
  };
  return [step];
}

export async function removeKubectlSteps(receipt: Receipt): Promise<Step[]> {
  const steps = receipt.made(KUBECTL).map(async ({ id: path, details }, index): Promise<Step> => {
    const isOursAlone = async (): Promise<boolean> =>
      !(await notedByAnother(receipt, path)) && (await ifPresent(sha256OfFile(path))) === details?.sha256;
    return {
      id: `undo.kubectl${index > 0 ? `-${index + 1}` : ''}`,
      title: (await isOursAlone()) ? `Remove ${path}` : `Remove the record of ${path}, but not the file`,
      async apply() {
        if (await isOursAlone()) await removeFile(path);
        await removeFile(draftOf(path));
        for (const folder of (details?.madeFolders ?? []) as string[]) await removeIfEmpty(folder);
        await receipt.forget(KUBECTL, path);
      },
    };
  });
  return Promise.all(steps);
}

async function notedByAnother(receipt: Receipt, path: string): Promise<Made | undefined> {
  const others = (await listRecords()).filter(({ where }) => where !== receipt.where);
  return others.flatMap((other) => other.find(KUBECTL, path) ?? [])[0];
}
