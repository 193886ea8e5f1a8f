import { existsSync } from 'node:fs';
import { lstat, realpath, stat } from 'node:fs/promises';
import { basename, delimiter, dirname, join } from 'node:path';
import { sha256OfFile } from '../download/cache.ts';
import { ensureTool } from '../download/tools.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { Made } from '../engine/receipt-format.ts';
import { commandLine, shellQuote, which } from '../host/exec.ts';
import type { User } from '../host/facts/types.ts';
import {
  draftOf,
  exists,
  ifPresent,
  placeFile,
  placeProgram,
  readText,
  removeFile,
  removeIfEmpty,
  writeNew,
} from '../host/files.ts';
import { isRoot } from '../host/paths.ts';
import { invokingUser } from '../host/user.ts';
import { type ClusterAccess, kubeconfigFiles, mergeKubeconfigs } from '../kube/kubeconfig.ts';
import type { Settings } from '../settings/table.ts';
import type { LocalCluster } from './distro.ts';
import { ADMIN_KUBECONFIG, BIN_DIRECTORIES, binary, binDirectory, DROP_IN } from './k3s/layout.ts';
import { isOurK3s, leadsToK3s } from './k3s/ownership.ts';
import { listRecords } from './records.ts';

const KUBECTL = 'kubectl';
const DOWNLOAD_TIMEOUT_MS = 120_000;

/** Finds the invoking user's kubectl, even if it is not on sudo's PATH or on their own. */
export function usersKubectl(): string | undefined {
  const { home } = invokingUser();
  const usual = [...BIN_DIRECTORIES, join(home, '.local/bin'), join(home, 'bin')].map((directory) =>
    join(directory, KUBECTL),
  );
  return which(KUBECTL) ?? usual.find((path) => existsSync(path));
}

/** The digest is recorded so that Slipway does not remove a kubectl that the user later installs at the same path. */
async function recordKubectl(receipt: Receipt, path: string, copy: string): Promise<void> {
  const madeFolders = [dirname(path), dirname(dirname(path))].filter((directory) => !existsSync(directory));
  const details = { sha256: await sha256OfFile(copy), madeFolders };
  await receipt.record({ kind: KUBECTL, id: path, scope: 'host', details });
}

/** Installs kubectl if the machine has none. The cluster works without it, so a failed download is not fatal. */
export function kubectlSteps(settings: Settings): Step[] {
  // Root never writes in a user's home.
  const path = join(isRoot() ? '/usr/local/bin' : join(invokingUser().home, '.local/bin'), KUBECTL);
  if (settings.bundle || (usersKubectl() ?? path) !== path) return [];
  const step: Step = {
    id: 'kubectl.install',
    title: `Install kubectl in ${dirname(path)}`,
    kind: 'change',
    bookkeeping: true,
    optional: true,
    timeoutMs: DOWNLOAD_TIMEOUT_MS,
    async inspect({ receipt }) {
      if (!(await exists(path))) return 'needed';
      return doneIf(!!receipt.find(KUBECTL, path) || !(await findInOtherReceipts(receipt, path)));
    },
    async apply(context) {
      // A kubectl that was installed with another cluster is kept until the last of these clusters is removed.
      const shared = (await exists(path)) && (await findInOtherReceipts(context.receipt, path));
      if (shared) return context.receipt.record(shared);
      const downloaded = await ensureTool(KUBECTL, settings, context);
      if (await exists(path)) return;
      await recordKubectl(context.receipt, path, downloaded);
      await placeProgram(downloaded, path);
    },
  };
  return [step];
}

export async function removeKubectlSteps(receipt: Receipt): Promise<Step[]> {
  const steps = receipt.made(KUBECTL).map(async ({ id: path, details }, index): Promise<Step> => {
    const isOursAlone = async (): Promise<boolean> =>
      !(await findInOtherReceipts(receipt, path)) && (await ifPresent(sha256OfFile(path))) === details?.sha256;
    return {
      id: `undo.kubectl${index > 0 ? `-${index + 1}` : ''}`,
      title: (await isOursAlone()) ? `Remove ${path}` : `Remove the record of ${path}, but not the file`,
      async apply() {
        if (await isOursAlone()) await removeFile(path);
        await removeFile(draftOf(path));
        for (const directory of (details?.madeFolders ?? []) as string[]) await removeIfEmpty(directory);
        await receipt.forget(KUBECTL, path);
      },
    };
  });
  return Promise.all(steps);
}

async function findInOtherReceipts(receipt: Receipt, path: string): Promise<Made | undefined> {
  const others = (await listRecords()).filter(({ where }) => where !== receipt.where);
  return others.flatMap((other) => other.find(KUBECTL, path) ?? [])[0];
}

/** Returns the shell command that makes the user's `kubectl` use a context, or undefined if it already does. */
export async function kubectlLine(
  kubectl: string,
  { files, context }: ClusterAccess,
  isLocalK3s: boolean,
): Promise<string | undefined> {
  const user = invokingUser();
  const exports = isOnPath(kubectl, user) ? [] : [`PATH=${shellQuote(dirname(kubectl))}:"$PATH"`];
  const prefersAdmin = await prefersAdminFile(kubectl, user);
  // KUBECONFIG may be set only in this shell, or may point to a file that only root can read.
  const isListed = !!process.env.KUBECONFIG;
  const isThereAlready = isLocalK3s && prefersAdmin && user.uid === 0 && !isListed;

  const theirs = kubeconfigFiles(user.home).filter((file) => file !== ADMIN_KUBECONFIG);
  const read = files.every((file) => theirs.includes(file)) ? theirs : files;
  const isDefault = read.join() === join(user.home, '.kube/config') && !isListed && !prefersAdmin;
  if (!isThereAlready && !isDefault) exports.push(`KUBECONFIG=${shellQuote(read.join(delimiter))}`);
  const isCurrent = isThereAlready || (await mergeKubeconfigs(read).catch(() => undefined))?.currentContext === context;
  const commands = [
    exports.length > 0 && `export ${exports.join(' ')}`,
    context && !isCurrent && commandLine(['kubectl', 'config', 'use-context', context]),
  ];
  return commands.filter(Boolean).join(' && ') || undefined;
}

function isOnPath(kubectl: string, user: User = invokingUser()): boolean {
  // sudo has replaced the user's PATH with its own.
  if (isRoot() && user.uid !== 0 && BIN_DIRECTORIES.includes(dirname(kubectl))) return true;
  return Bun.which('kubectl') === kubectl;
}

/** Whether this is k3s's kubectl, and uses the admin kubeconfig when KUBECONFIG is not set. */
async function prefersAdminFile(kubectl: string, { uid }: User): Promise<boolean> {
  const admin = await stat(ADMIN_KUBECONFIG).catch(() => undefined);
  if (!admin) return false;
  if (await isKubectlScript(kubectl)) return uid === 0 || (admin.mode & 0o044) !== 0;
  return basename(await realpath(kubectl)) === 'k3s';
}

const HEAD = "#!/bin/sh\n# Written by Slipway in place of k3s's link, and removed with k3s.\n";
const LONGEST_BYTES = 16_384;

export const kubectlPath = (): string => join(binDirectory(), 'kubectl');

/**
 * k3s's own kubectl prefers the admin kubeconfig even if it cannot read it, and warns about each unreadable config
 * file. These files must remain private, so this wrapper makes it behave like a standard kubectl for other users.
 */
function scriptText(dataDir: string): string {
  return `${HEAD}[ -r ${ADMIN_KUBECONFIG} ] || export KUBECONFIG="\${KUBECONFIG:-$HOME/.kube/config}"
if [ ! -r ${DROP_IN} ]; then
  export K3S_CONFIG_FILE=/dev/null
  # Where k3s cannot reach what it has unpacked, it unpacks a copy in the user's home.
  data=${shellQuote(dataDir)}
  if [ -x "$data/data/current" ]; then export K3S_DATA_DIR="$data"; else unset K3S_DATA_DIR; fi
fi
exec ${binary()} kubectl "$@"
`;
}

export async function isKubectlScript(path: string): Promise<boolean> {
  const status = await ifPresent(lstat(path));
  return !!status?.isFile() && status.size < LONGEST_BYTES && !!(await readText(path))?.startsWith(HEAD);
}

/** The wrapper replaces only the symlink that k3s's script created, and only if Slipway installed k3s. */
export function kubectlScriptStep(site: LocalCluster): Step {
  const path = kubectlPath();
  const text = scriptText(site.settings.dataDir);
  return {
    id: 'k3s.kubectl',
    title: `Make ${path} use each user's own kubeconfig`,
    kind: 'change',
    bookkeeping: true,
    async inspect() {
      if (!(await isOurK3s(site))) return { skip: 'k3s was not installed by Slipway' };
      if (await isKubectlScript(path)) return doneIf((await readText(path)) === text);
      const isTaken = (await exists(path)) ? !(await leadsToK3s(path)) : !!which('kubectl');
      return isTaken ? { skip: 'this host has a kubectl of its own' } : 'needed';
    },
    async apply({ receipt }) {
      // Writing to the symlink would overwrite the k3s binary.
      await placeFile(path, async (draft) => {
        await writeNew(draft, text, 0o755);
        await recordKubectl(receipt, path, draft);
      });
    },
  };
}
