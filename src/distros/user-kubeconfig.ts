import { dirname, join } from 'node:path';
import type { Receipt } from '../engine/receipt.ts';
import { doneIf, type Step } from '../engine/step.ts';
import { readText, removeFile, removeIfEmpty } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';
import { CLUSTER_UP } from '../kube/cluster.ts';
import { kubeconfigFiles } from '../kube/kubeconfig.ts';
import { entryFrom, KubeconfigFile } from '../kube/kubeconfig-entry.ts';
import type { Site } from './distro.ts';

const ENTRY = 'kubeconfig-entry';

export interface UserEntry {
  file: string;
  context: string;
}

/** The entries that Slipway added for this cluster, the newest last. */
export function userEntries(receipt: Receipt): UserEntry[] {
  return receipt.made(ENTRY).map(({ id, details }) => ({ file: id, context: String(details?.context) }));
}

/** Gives the invoking user a private way in, under a name that nothing of theirs has. */
export function addEntryStep(site: Site, adminFile: string): Step {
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
  return {
    id: 'cluster.kubeconfig',
    title: `Add the cluster to ${site.facts.user.name}'s kubeconfig`,
    needs: [CLUSTER_UP],
    async inspect() {
      const { file, entry } = await plan();
      return doneIf(file.holds(entry) && !!site.receipt.find(ENTRY, file.path));
    },
    async apply({ receipt }) {
      const { file, name, entry, makeCurrent } = await plan();
      const madeFile = receipt.find(ENTRY, file.path)?.details?.madeFile ?? !file.exists;
      await receipt.record({ kind: ENTRY, id: file.path, scope: 'host', details: { context: name, madeFile } });
      const backUp = !file.uses(name);
      file.put(entry, makeCurrent);
      await file.save(ownerOf(site), { backUp });
    },
  };
}

/** With the receipt lost, an entry is still known for ours by its name and by the cluster's CA. */
export async function removeEntrySteps(site: Site, adminFile: string): Promise<Step[]> {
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
  return entries.map(({ file: path, context }, index) => ({
    id: `undo.kubeconfig${index > 0 ? `-${index + 1}` : ''}`,
    title: `Remove context ${context} from ${path}`,
    inspect: async () => doneIf(!(await KubeconfigFile.open(path)).uses(context)),
    async apply({ receipt }) {
      const file = await KubeconfigFile.open(path);
      file.drop(context);
      if (file.isEmpty && receipt.find(ENTRY, path)?.details?.madeFile) {
        await removeFile(path);
        await removeIfEmpty(dirname(path));
      } else {
        await file.save(ownerOf(site), { backUp: false });
      }
      await receipt.forget(ENTRY, path);
    },
  }));
}

/** The files that the user's kubectl reads, and the one to which it would write. */
async function userFiles(
  { settings, facts }: Site,
  adminFile: string,
): Promise<{ files: KubeconfigFile[]; file: KubeconfigFile }> {
  const listed = (settings.kubeconfig ? [settings.kubeconfig] : kubeconfigFiles(facts.user.home)).filter(
    (path) => path !== adminFile,
  );
  const [first = join(facts.user.home, '.kube/config'), ...others] = listed;
  const fallback = await KubeconfigFile.open(first);
  const files = [fallback, ...(await Promise.all(others.map(KubeconfigFile.open)))];
  return { files, file: files.find((each) => each.exists) ?? fallback };
}

function ownerOf({ facts: { user } }: Site): { uid: number; gid: number } | undefined {
  return isRoot() ? { uid: user.uid, gid: user.gid } : undefined;
}
