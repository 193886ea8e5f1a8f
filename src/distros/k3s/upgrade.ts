import { download } from '../../download/download.ts';
import { k3sArtifacts } from '../../download/k3s.ts';
import { explained, once, pollUntil } from '../../engine/async.ts';
import { type Activity, doneIf, type Inspection, type Step, type StepContext } from '../../engine/plan.ts';
import { placeProgram } from '../../host/files.ts';
import { nodeState } from '../../kube/blockers.ts';
import { isTrue, type Node } from '../../kube/objects.ts';
import { CLUSTER_STARTED, type LocalCluster } from '../distro.ts';
import { installedVersion } from './in-force.ts';
import { ownNode } from './join/membership.ts';
import { DOWNLOAD_TIMEOUT_MS } from './k3s.ts';
import { binary, type Role } from './layout.ts';

export const K3S_REPLACED = 'k3s.replace';

/**
 * Replaces the installed binary with the version in the settings. Like a configuration change, this records a pending
 * restart, which the plan's start step performs. `running` is the running version, if it is known.
 */
export function replaceK3sSteps(site: LocalCluster, running?: string): { fetch: Step; replace: Step } {
  const wanted = site.settings.kubernetesVersion;
  // The install script is not run again, and releases before v1.28 have no checksum for it.
  const files = once((activity: Activity) =>
    download(k3sArtifacts(String(wanted), site.facts.arch).binary, site.settings, activity),
  );
  const inspect = async ({ signal }: StepContext): Promise<Inspection> =>
    doneIf((await installedVersion(signal)) === wanted && (running ?? wanted) === wanted);
  return {
    fetch: {
      id: 'k3s.fetch',
      kind: 'download',
      bookkeeping: true,
      title: `Download k3s ${wanted}`,
      timeoutMs: DOWNLOAD_TIMEOUT_MS,
      inspect,
      apply: async (context) => void (await files(context)),
    },
    replace: {
      id: K3S_REPLACED,
      title: `Replace the k3s binary with ${wanted}`,
      inspect,
      async apply(context) {
        const downloaded = await files(context);
        await site.receipt.begin(CLUSTER_STARTED);
        await placeProgram(downloaded, binary());
      },
    },
  };
}

/** Waits for the new version too, because the Node still shows the old kubelet's status for a while. */
export function upgradedStep({ settings }: LocalCluster, role: Role): Step {
  let last: Node | undefined;
  const isBack = async (signal: AbortSignal): Promise<boolean> => {
    const node = await ownNode(role, settings, signal);
    if (typeof node !== 'object') return false;
    last = node;
    return node.status?.nodeInfo?.kubeletVersion === settings.kubernetesVersion && isTrue(node, 'Ready');
  };
  return {
    id: 'k3s.upgraded',
    bookkeeping: true,
    title: `Wait for ${settings.nodeName} to be Ready on ${settings.kubernetesVersion}`,
    inspect: async ({ signal }) => doneIf(await isBack(signal)),
    async apply({ signal }) {
      await explained(
        pollUntil(() => isBack(signal), signal, 500),
        signal,
        () => nodeState(last),
      );
    },
  };
}
