import { once } from '../../engine/once.ts';
import { type Activity, doneIf, type Inspection, type Step, type StepContext } from '../../engine/step.ts';
import { pollUntil } from '../../engine/wait.ts';
import { isTrue } from '../../kube/objects.ts';
import { CLUSTER_STARTED, type Site } from '../distro.ts';
import { installedVersion } from './in-force.ts';
import { ownNode } from './join/membership.ts';
import type { Role } from './layout.ts';
import { DOWNLOAD_TIMEOUT_MS, downloadK3s, K3S_CONFIGURED, placeBinary } from './node-steps.ts';

export const K3S_FETCHED = 'k3s.fetch';
export const K3S_REPLACED = 'k3s.replace';
export const NODE_UPGRADED = 'k3s.upgraded';

/**
 * Puts the version that the settings name in place of the installed one. Like a change of configuration, it leaves
 * a start owed, which the plan's own start step makes. `running` is the version that runs, where that is known.
 */
export function replaceK3sSteps(site: Site, running?: string): Step[] {
  const wanted = site.settings.kubernetesVersion;
  const files = once((activity: Activity) => downloadK3s(site, activity));
  const inspect = async ({ signal }: StepContext): Promise<Inspection> =>
    doneIf((await installedVersion(signal)) === wanted && (running ?? wanted) === wanted);
  return [
    {
      id: K3S_FETCHED,
      title: `Download k3s ${wanted}`,
      timeoutMs: DOWNLOAD_TIMEOUT_MS,
      inspect,
      apply: async (context) => void (await files(context)),
    },
    {
      id: K3S_REPLACED,
      title: `Put k3s ${wanted} in place`,
      needs: [K3S_FETCHED],
      inspect,
      async apply(context) {
        const { binary } = await files(context);
        await site.receipt.begin(CLUSTER_STARTED);
        await placeBinary(binary);
      },
    },
  ];
}

/** Until then the Node still shows what the old kubelet reported. */
export function upgradedStep({ settings }: Site, role: Role): Step {
  const isBack = async (signal: AbortSignal): Promise<boolean> => {
    const node = await ownNode(role, settings, signal);
    if (typeof node !== 'object') return false;
    return node.status?.nodeInfo?.kubeletVersion === settings.kubernetesVersion && isTrue(node, 'Ready');
  };
  return {
    id: NODE_UPGRADED,
    title: `Wait for ${settings.nodeName} to be Ready on ${settings.kubernetesVersion}`,
    needs: [CLUSTER_STARTED, K3S_CONFIGURED],
    inspect: async ({ signal }) => doneIf(await isBack(signal)),
    apply: async ({ signal }) => void (await pollUntil(() => isBack(signal), signal, 500)),
  };
}
