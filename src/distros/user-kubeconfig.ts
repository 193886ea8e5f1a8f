import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { SlipwayError, withEvidence } from '../engine/errors.ts';
import { type Finding, warn as warning } from '../engine/findings.ts';
import { type Activity, doneIf, type Step } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import { shellQuote } from '../host/exec.ts';
import { draftOf, exists, isSameFile, readText } from '../host/files.ts';
import { NOT_THE_USERS } from '../host/users-files.ts';
import { kubeconfigEnd } from '../kube/expiry.ts';
import { K3S_KUBECONFIG, kubeconfigFiles } from '../kube/kubeconfig.ts';
import { entryFrom, KubeconfigFile } from '../kube/kubeconfig-entry.ts';
import type { LocalCluster } from './distro.ts';

const ENTRY = 'kubeconfig-entry';
const FINDING = 'kubeconfig.entry';

interface UserEntry {
  file: string;
  context: string;
}

/** The entries that Slipway added for this cluster, the newest last. */
export function userEntries(receipt: Receipt): UserEntry[] {
  return receipt.made(ENTRY).map(({ id, details }) => ({ file: id, context: String(details?.context) }));
}

/** Adds the cluster to the invoking user's kubeconfig, under a name that none of their entries uses. */
export function addEntryStep(site: LocalCluster, adminFile: string): Step {
  const plan = async () => {
    const { files, file } = await userFiles(site, adminFile);
    if (!file) return undefined;
    const admin = (await readText(adminFile)) ?? '';
    let name = userEntries(site.receipt).find((entry) => entry.file === file.path)?.context;
    for (let count = 1; !name; count++) {
      const candidate = `slipway-${site.key}${count > 1 ? `-${count}` : ''}`;
      if (!files.some((each) => each.uses(candidate)) || file.isSameCluster(entryFrom(admin, candidate)))
        name = candidate;
    }
    return { file, name, entry: entryFrom(admin, name), makeCurrent: files.every((each) => !each.currentContext) };
  };
  const add = async (): Promise<void> => {
    const { receipt } = site;
    const planned = await plan();
    if (!planned) return;
    const { file, name, entry, makeCurrent } = planned;
    const earlier = receipt.find(ENTRY, file.path);
    const madeFile = earlier?.details?.madeFile ?? !file.exists;
    await receipt.record({ kind: ENTRY, id: file.path, scope: 'host', details: { context: name, madeFile } });
    const backUp = !file.uses(name);
    file.put(entry, makeCurrent);
    await file.save({ backUp }).catch(async (error) => {
      if (!earlier) await receipt.forget(ENTRY, file.path);
      throw error;
    });
  };
  return {
    id: 'cluster.kubeconfig',
    title: `Add the cluster to ${site.facts.user.name}'s kubeconfig`,
    kind: 'change',
    bookkeeping: true,
    async inspect() {
      const end = kubeconfigEnd(await readText(adminFile).catch(() => undefined));
      if (end && end.getTime() < Date.now()) return { skip: `the certificate in ${adminFile} has expired` };
      const planned = await plan().catch((error) =>
        isUneditable(error) ? ('refused' as const) : Promise.reject(error),
      );
      if (!planned) return { skip: "it is the cluster's own file" };
      if (planned === 'refused') return 'needed';
      return doneIf(planned.file.holds(planned.entry) && !!site.receipt.find(ENTRY, planned.file.path));
    },
    apply: ({ warn }) => add().catch(unlessForbidden(warn)),
  };
}

/** Reports what would prevent adding the entry to the user's kubeconfig, or would expose it to other users. */
export async function entryFindings(site: LocalCluster, adminFile: string): Promise<Finding[]> {
  const { name, uid } = site.facts.user;
  try {
    const { file } = await userFiles(site, adminFile);
    const { mode } = (await stat(file?.path ?? K3S_KUBECONFIG).catch(() => undefined)) ?? { mode: undefined };
    const isShared = !!(mode && mode & 0o044);
    if (!file) {
      if (adminFile === K3S_KUBECONFIG && (uid === 0 || isShared || !mode)) return [];
      const message = `${name}'s kubeconfig points to ${K3S_KUBECONFIG}, which is k3s's own file, so no context is added.`;
      return [warning(FINDING, message, 'To get a context, remove the link, then run the same command.')];
    }
    await file.requireEditable();
    if (!isShared || userEntries(site.receipt).some((entry) => entry.file === file.path)) return [];
    const message = `${file.path} will contain the cluster's admin key, and its mode lets other users read it.`;
    return [warning(FINDING, message, `Run \`chmod 600 ${shellQuote(file.path)}\`, unless that is intended.`)];
  } catch (error) {
    if (!isUneditable(error)) throw error;
    return [warning(FINDING, `${name}'s kubeconfig will get no context. ${withEvidence(error)}`, error.fix)];
  }
}

/** If the receipt is lost, Slipway still recognises its entry by the name and by the cluster's CA. */
export async function removeEntrySteps(site: LocalCluster, adminFile: string): Promise<Step[]> {
  const entries = userEntries(site.receipt);
  const admin = await readText(adminFile);
  if (entries.length === 0 && admin) {
    const { files } = await userFiles(site, adminFile).catch(() => ({ files: [] }));
    for (const file of files) {
      const ours = file.contextNames.filter(
        (name) => name.startsWith(`slipway-${site.key}`) && file.isSameCluster(entryFrom(admin, name)),
      );
      entries.push(...ours.map((context) => ({ file: file.path, context })));
    }
  }
  const open = (path: string): Promise<KubeconfigFile> => KubeconfigFile.open(path, site.facts.user);
  const drop = async ({ file: path, context }: UserEntry): Promise<void> => {
    const file = await open(path);
    file.drop(context);
    await (file.isEmpty && site.receipt.find(ENTRY, path)?.details?.madeFile
      ? file.remove()
      : file.save({ backUp: false }));
    await site.receipt.forget(ENTRY, path);
  };
  return entries.map((entry, index) => ({
    id: `undo.kubeconfig${index > 0 ? `-${index + 1}` : ''}`,
    title: `Remove context ${entry.context} from ${entry.file}`,
    async inspect() {
      if (await isAdminFile(entry.file, adminFile)) return { skip: "it is the cluster's own file" };
      const file = await open(entry.file).catch(unlessForbidden(() => {}));
      return doneIf(file?.uses(entry.context) === false && !(await exists(draftOf(entry.file))));
    },
    apply: ({ warn }) => drop(entry).catch(unlessForbidden(warn)),
  }));
}

/** A distribution rewrites its admin kubeconfig at each start, with its own file mode, so no entry is added there. */
async function isAdminFile(path: string, adminFile: string): Promise<boolean> {
  return (await isSameFile(path, adminFile)) || isSameFile(path, K3S_KUBECONFIG);
}

/**
 * Returns the files that the user's kubectl reads, and the one that it would write to. Admin kubeconfigs are excluded.
 */
async function userFiles(
  { settings, facts }: LocalCluster,
  adminFile: string,
): Promise<{ files: KubeconfigFile[]; file?: KubeconfigFile }> {
  const openTheirs = async (paths: string[]): Promise<KubeconfigFile[]> => {
    const opened = paths.map(async (path) =>
      (await isAdminFile(path, adminFile)) ? [] : [await KubeconfigFile.open(path, facts.user)],
    );
    return (await Promise.all(opened)).flat();
  };
  const listed = await openTheirs(settings.kubeconfig ? [settings.kubeconfig] : kubeconfigFiles(facts.user.home));
  const files = listed.length > 0 ? listed : await openTheirs([join(facts.user.home, '.kube/config')]);
  return { files, file: files.find((each) => each.exists) ?? files[0] };
}

/** A kubeconfig that cannot be changed must not stop an install or an uninstall halfway. */
function isUneditable(error: unknown): error is SlipwayError {
  return error instanceof SlipwayError && [NOT_THE_USERS, 'file-invalid', 'file-unreadable'].includes(error.code);
}

function unlessForbidden(warn: Activity['warn']): (error: unknown) => undefined {
  return (error) => {
    if (!isUneditable(error)) throw error;
    warn(FINDING, `${withEvidence(error)} ${error.fix}`);
  };
}
