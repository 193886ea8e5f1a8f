import { lstat, rename } from 'node:fs/promises';
import { join } from 'node:path';
import { doneIf, type Step } from '../../engine/plan.ts';
import { shellQuote, which } from '../../host/exec.ts';
import { draftOf, exists, ifPresent, readText, removeFile, writeAtomically } from '../../host/files.ts';
import type { LocalCluster } from '../distro.ts';
import { noteKubectl } from '../user-kubectl.ts';
import { ADMIN_KUBECONFIG, binary, binFolder, DROP_IN } from './layout.ts';
import { isOurK3s, leadsToK3s } from './ownership.ts';

const HEAD = "#!/bin/sh\n# Written by Slipway in place of k3s's link, and removed with k3s.\n";
const LONGEST_BYTES = 16_384;

export const kubectlPath = (): string => join(binFolder(), 'kubectl');

/**
 * k3s's own kubectl prefers the admin kubeconfig even when it cannot read it, and warns of each config file that it
 * cannot read. Those stay private, so other users get what a plain kubectl would do.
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

/** Only in place of the link that k3s's script made for a k3s of ours. */
export function kubectlScriptStep(site: LocalCluster): Step {
  const path = kubectlPath();
  const text = scriptText(site.settings.dataDir);
  return {
    id: 'k3s.kubectl',
    title: `Make ${path} use each user's own kubeconfig`,
    bookkeeping: true,
    async inspect() {
      if (!(await isOurK3s(site))) return { skip: 'k3s was there before' };
      if (await isKubectlScript(path)) return doneIf((await readText(path)) === text);
      const isTaken = (await exists(path)) ? !(await leadsToK3s(path)) : !!which('kubectl');
      return isTaken ? { skip: 'this host has a kubectl of its own' } : 'needed';
    },
    async apply({ receipt }) {
      const draft = draftOf(path);
      await removeFile(draft);
      await writeAtomically(draft, text, { mode: 0o755 });
      await noteKubectl(receipt, path, draft);
      // A write to the link would go through it, into k3s.
      await rename(draft, path);
    },
  };
}
