import { digestRunBy } from '../../agent/image.ts';
import { readAgent } from '../../agent/live.ts';
import { pullOnNode } from '../../agent/node-images.ts';
import { findAgentPod } from '../../agent/registration.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Step } from '../../engine/step.ts';
import { isLatest } from '../../host/image-name.ts';
import type { Target } from '../../target/target.ts';
import type { Session } from '../session.ts';

const shortened = (digest: string | undefined): string => digest?.slice(0, 'sha256:'.length + 12) ?? 'unknown';

/** The build to roll out, if `latest` has moved since the agent started, with that change in words. */
export async function movedBuild(
  session: Session,
  { cluster, settings, apiReachable }: Target,
): Promise<{ digest: string; change: string } | undefined> {
  const image = settings.agentImage;
  if (!settings.agent || settings.offline || !apiReachable || !isLatest(image)) return undefined;
  const kube = await cluster.kube(session.signal);
  const { deployment } = await readAgent(kube, settings.namespace);
  const pod = deployment && (await findAgentPod(kube, deployment));
  if (!deployment || !pod) return undefined;

  let newest: string | undefined;
  const check: Step = {
    id: 'agent.image',
    title: `See whether ${image} has moved`,
    inspect: async () => 'needed',
    async apply(context) {
      const pulling = pullOnNode(
        kube.until(context.signal),
        deployment,
        { image, imagePullPolicy: 'Always', args: ['--help'] },
        context,
      );
      newest = await pulling.then(digestRunBy, (error) => {
        // The other upgrades need no registry, and a restart now would leave the agent without an image.
        if (!(error instanceof SlipwayError) || !/^(image|pod)-/.test(error.code)) throw error;
        context.warn(`The agent stays on its present build. ${error.message} ${error.evidence ?? ''}`);
        session.result.agentUnchecked = true;
        return undefined;
      });
    },
  };
  await session.run([check], { cluster });
  const running = digestRunBy(pod);
  if (!newest || newest === running) return undefined;
  return { digest: newest, change: `${shortened(running)} -> ${shortened(newest)}` };
}
