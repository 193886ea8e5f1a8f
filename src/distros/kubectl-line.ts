import { realpath, stat } from 'node:fs/promises';
import { basename, delimiter, dirname, join } from 'node:path';
import { commandLine, shellQuote } from '../host/exec.ts';
import type { User } from '../host/facts/types.ts';
import { isRoot } from '../host/paths.ts';
import { invokingUser } from '../host/user.ts';
import { type ClusterAccess, kubeconfigFiles, mergeKubeconfigs } from '../kube/kubeconfig.ts';
import { isKubectlScript } from './k3s/kubectl-script.ts';
import { ADMIN_KUBECONFIG, BIN_FOLDERS } from './k3s/layout.ts';

/** The line after which the user's plain `kubectl` reaches a context, or undefined where it does already. */
export async function kubectlLine(
  kubectl: string,
  { files, context }: ClusterAccess,
  isLocalK3s: boolean,
): Promise<string | undefined> {
  const user = invokingUser();
  const exports = isOnPath(kubectl, user) ? [] : [`PATH=${shellQuote(dirname(kubectl))}:"$PATH"`];
  const prefersAdmin = await prefersAdminFile(kubectl, user);
  // The variable may be set in this shell alone, or name a file that only root can read.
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

export function isOnPath(kubectl: string, user: User = invokingUser()): boolean {
  // sudo has put its own PATH in place of the user's.
  if (isRoot() && user.uid !== 0 && BIN_FOLDERS.includes(dirname(kubectl))) return true;
  return Bun.which('kubectl') === kubectl;
}

/** Whether this is k3s's kubectl, and turns to the admin kubeconfig when KUBECONFIG is not set. */
async function prefersAdminFile(kubectl: string, { uid }: User): Promise<boolean> {
  const admin = await stat(ADMIN_KUBECONFIG).catch(() => undefined);
  if (!admin) return false;
  if (await isKubectlScript(kubectl)) return uid === 0 || (admin.mode & 0o044) !== 0;
  return basename(await realpath(kubectl)) === 'k3s';
}
