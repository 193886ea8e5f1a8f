import { readIdentity, recordIdentity } from '../../agent/identity.ts';
import { readAgent } from '../../agent/live.ts';
import { awaitRegistration } from '../../agent/registration.ts';
import { registrationStep } from '../../agent/rollout.ts';
import { closeRestore } from '../../distros/journal.ts';
import { serverWatch } from '../../distros/k3s/start.ts';
import { watched } from '../../distros/readiness.ts';
import type { Step } from '../../engine/plan.ts';
import { removeAll } from '../../kube/apply.ts';
import type { Cluster } from '../../kube/cluster.ts';
import { isTrue, LEASES, PODS, type Pod } from '../../kube/objects.ts';
import { podSelection } from '../../kube/rollout.ts';
import { waitFor, waitForObject } from '../../kube/watch.ts';
import type { Settings } from '../../settings/table.ts';

export const AGENT_BACK = 'restore.agent';

/**
 * A restored datastore shows everything as Ready, as it was at the backup. So only status that is reported from now on
 * is used.
 */
export function settleSteps(cluster: Cluster, settings: Settings): { node: Step; agent: Step } {
  const began = Math.floor(Date.now() / 1000) * 1000;
  const isFresh = (time: unknown): boolean => Date.parse(String(time)) >= began;
  const runsAgain = (pod: Pod): boolean =>
    isTrue(pod, 'Ready') && !!pod.status?.containerStatuses?.every(({ state }) => isFresh(state?.running?.startedAt));
  const node: Step = {
    id: 'restore.node',
    title: `Wait for the node ${settings.nodeName} to report its status`,
    apply: watched(serverWatch, async ({ signal, progress, receipt }) => {
      // The cluster is running from now on, so repeating the restore would undo new changes.
      await closeRestore(receipt);
      const kube = await cluster.kube(signal);
      progress('The kubelet has not renewed its lease');
      const lease = { name: settings.nodeName ?? '', namespace: 'kube-node-lease' };
      await waitForObject(kube, LEASES, lease, (live) => isFresh((live?.spec as { renewTime?: string })?.renewTime));
      progress('Cluster DNS is starting');
      const dns = {
        namespace: 'kube-system',
        labels: 'k8s-app=kube-dns',
        fields: `spec.nodeName=${settings.nodeName}`,
      };
      await waitFor(kube, PODS, dns, (pods) => pods.length === 0 || pods.some(runsAgain));
    }),
  };
  const agent = registrationStep(settings, {
    id: AGENT_BACK,
    async inspect({ signal }) {
      const { deployment } = await readAgent(await cluster.kube(signal), settings.namespace);
      return deployment ? 'needed' : { skip: 'the backup has no agent' };
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      const { deployment } = await readAgent(kube, settings.namespace);
      if (!deployment) return;
      // The agent is restarted because it connects only once, and may have tried before DNS was ready.
      await removeAll(
        kube,
        await kube.list(PODS, { ...podSelection(deployment), fields: `spec.nodeName=${settings.nodeName}` }),
      );
      await awaitRegistration(kube, deployment, context);
      await recordIdentity(context.receipt, await readIdentity(kube, settings.namespace));
    },
  });
  return { node, agent };
}
