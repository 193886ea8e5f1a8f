import { SlipwayError } from '../../engine/errors.ts';
import type { Activity, Step } from '../../engine/step.ts';
import { Kube } from '../../kube/client.ts';
import { condition, isTrue } from '../../kube/objects.ts';
import { NODES } from '../../kube/resources.ts';
import { waitFor } from '../../kube/watch.ts';
import type { Site } from '../distro.ts';
import { SLOW_STEP_MS } from './create.ts';
import { isOurs } from './record.ts';
import { type ClusterTool, type Found, kubeconfigPath } from './tool.ts';

export async function runningCluster(tool: ClusterTool, site: Site, { signal }: Activity): Promise<Found> {
  const found = await tool.find(site, signal);
  if (found?.state === 'running') return found;
  const state = found ? 'is stopped' : 'does not exist';
  throw new SlipwayError('cluster-not-running', `The ${tool.type} cluster ${site.name} ${state}.`, {
    fix: `Run \`slipway install\` to ${found ? 'start' : 'make'} it, then the same command.`,
  });
}

export function addWorkerStep(tool: ClusterTool, site: Site): Step {
  return {
    id: 'cluster.add-worker',
    title: `Add a worker to the ${tool.type} cluster ${site.name}`,
    timeoutMs: SLOW_STEP_MS,
    async inspect(context) {
      await runningCluster(tool, site, context);
      return 'needed';
    },
    async apply(context) {
      const found = await runningCluster(tool, site, context);
      const kube = (await Kube.connect({ files: [kubeconfigPath(site.key)] })).until(context.signal);
      const before = new Set((await kube.list(NODES)).map(({ metadata }) => metadata.uid));
      await tool.addWorker?.(site, context);
      if (isOurs(site, found)) await tool.configureNodes?.(site, context);
      await waitFor(kube, NODES, {}, (nodes) => {
        const added = nodes.find(({ metadata }) => !before.has(metadata.uid));
        const why = condition(added, 'Ready')?.message ?? 'it has not registered';
        context.progress(`Waiting for ${added?.metadata.name ?? 'the new node'} to be Ready: ${why}`);
        return isTrue(added, 'Ready');
      });
    },
  };
}
