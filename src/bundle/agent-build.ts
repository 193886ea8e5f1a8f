import { readAgent } from '../agent/live.ts';
import { awaitRegistration, currentPod, findAgentPod } from '../agent/registration.ts';
import { SlipwayError } from '../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../engine/plan.ts';
import { nameOnNode } from '../host/image-name.ts';
import { removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { type Deployment, NODES, PODS, type Pod } from '../kube/objects.ts';
import { troubleWatcher } from '../kube/pod-trouble.ts';
import { podSelection } from '../kube/rollout.ts';
import { waitFor } from '../kube/watch.ts';
import type { Settings } from '../settings/table.ts';
import { type Bundle, filesOf } from './open.ts';

const imageIdOf = (pod: Pod | undefined): string | undefined =>
  /sha256:\w+$/.exec(pod?.status?.containerStatuses?.[0]?.imageID ?? '')?.[0];

/** Without a registry, a tag means whatever build the pod's node last got. So the pod is asked which it runs. */
export function agentBuildSteps(bundle: Bundle, cluster: Cluster, settings: Settings): Step[] {
  const { agent, agentImage, namespace } = settings;
  const held = filesOf(bundle, 'image').find(({ image }) => image === nameOnNode(agentImage));
  if (!agent || !held || agentImage.includes('@')) return [];
  const runsIt = (pod: Pod | undefined): boolean => [held.digest, ...held.aliases].includes(imageIdOf(pod) ?? '');

  const step: Step = {
    id: 'agent.build',
    title: "See that the agent runs the bundle's build",
    async inspect({ signal }) {
      const kube = await cluster.kube(signal);
      const { deployment } = await readAgent(kube, namespace);
      return doneIf(!!deployment && runsIt(await findAgentPod(kube, deployment)));
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      const { deployment } = await readAgent(kube, namespace);
      if (!deployment) throw new Error("The agent's Deployment has gone");
      const first = await startedPod(kube, deployment, context);
      if (runsIt(first)) return;
      if (held.aliases.length === 0)
        return context.warn("This bundle does not list its images' IDs, so the agent's build was not verified.");
      const arch = (await kube.get(NODES, first.spec?.nodeName ?? ''))?.status?.nodeInfo?.architecture;
      if (arch && arch !== bundle.arch)
        return context.warn(`The agent runs on ${arch}, so a bundle for ${bundle.arch} cannot tell which build it is.`);

      context.progress('Restarting the agent, whose node may have got the build since');
      await removeAll(kube, [first]);
      const second = await startedPod(kube, deployment, context);
      if (settings.verify) await awaitRegistration(kube, deployment, context);
      if (runsIt(second)) return;
      const node = second.spec?.nodeName;
      throw new SlipwayError('bundle-not-on-node', `The agent runs another build of ${agentImage} than the bundle's.`, {
        evidence: `On the node ${node} it is ${imageIdOf(second)}; the bundle's is ${held.digest}.`,
        fix: `Copy the bundle to ${node} and run \`slipway upgrade --bundle FILE\` there, then run the same command here.`,
      });
    },
  };
  return [step];
}

function startedPod(kube: Kube, deployment: Deployment, { progress }: Activity): Promise<Pod> {
  const troubleWith = troubleWatcher(kube);
  const started = async (pods: Pod[]): Promise<Pod | undefined> => {
    const pod = currentPod(deployment, pods);
    if (imageIdOf(pod)) return pod;
    progress((pod && (await troubleWith(pod))) ?? "The agent's pod is starting");
    return undefined;
  };
  return waitFor(kube, PODS, podSelection(deployment), started, { recheckMs: 1_000 });
}
