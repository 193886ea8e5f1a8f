import { join } from 'node:path';
import { SlipwayError } from '../engine/errors.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import { draftOf, exists, readText } from '../host/files.ts';
import { NOT_THE_USERS } from '../host/users-files.ts';
import { kubeconfigFiles } from '../kube/kubeconfig.ts';
import { entryFrom, KubeconfigFile } from '../kube/kubeconfig-entry.ts';
import type { LocalCluster } from './distro.ts';

const ENTRY = 'kubeconfig-entry';

interface UserEntry {
  file: string;
  context: string;
}

/** The entries that Slipway added for this cluster, the newest last. */
export function userEntries(receipt: Receipt): UserEntry[] {
  return receipt.made(ENTRY).map(({ id, details }) => ({ file: id, context: String(details?.context) }));
}

/** Gives the invoking user a private way in, under a name that nothing of theirs has. */
export function addEntryStep(site: LocalCluster, adminFile: string): Step {
  const plan = async () => {
    const { files, file } = await userFiles(site, adminFile);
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
    const { file, name, entry, makeCurrent } = await plan();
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
    bookkeeping: true,
    async inspect() {
      const planned = await plan().catch(unlessForbidden(() => {}));
      return doneIf(!!planned?.file.holds(planned.entry) && !!site.receipt.find(ENTRY, planned.file.path));
    },
    apply: ({ warn }) => add().catch(unlessForbidden(warn)),
  };
}

/** With the receipt lost, an entry is still known for ours by its name and by the cluster's CA. */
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
      const file = await open(entry.file).catch(unlessForbidden(() => {}));
      return doneIf(file?.uses(entry.context) === false && !(await exists(draftOf(entry.file))));
    },
    apply: ({ warn }) => drop(entry).catch(unlessForbidden(warn)),
  }));
}

/** The files that the user's kubectl reads, and the one to which it would write. */
async function userFiles(
  { settings, facts }: LocalCluster,
  adminFile: string,
): Promise<{ files: KubeconfigFile[]; file: KubeconfigFile }> {
  const listed = (settings.kubeconfig ? [settings.kubeconfig] : kubeconfigFiles(facts.user.home)).filter(
    (path) => path !== adminFile,
  );
  const [first = join(facts.user.home, '.kube/config'), ...others] = listed;
  const fallback = await KubeconfigFile.open(first, facts.user);
  const files = [fallback, ...(await Promise.all(others.map((path) => KubeconfigFile.open(path, facts.user))))];
  return { files, file: files.find((each) => each.exists) ?? fallback };
}

/** A kubeconfig that its user cannot change is no reason to leave a cluster half made, or half removed. */
function unlessForbidden(warn: (text: string) => void): (error: unknown) => undefined {
  return (error) => {
    if (!(error instanceof SlipwayError) || error.code !== NOT_THE_USERS) throw error;
    warn([error.message, error.evidence, error.fix].filter(Boolean).join(' '));
  };
}
