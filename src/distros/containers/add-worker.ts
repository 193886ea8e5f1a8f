import type { Step } from '../../engine/step.ts';
import { Kube } from '../../kube/client.ts';
import { condition, isTrue } from '../../kube/objects.ts';
import { NODES } from '../../kube/resources.ts';
import { waitFor } from '../../kube/watch.ts';
import type { Site } from '../distro.ts';
import { SLOW_STEP_MS } from './create.ts';
import { isOurs } from './record.ts';
import { type ClusterTool, kubeconfigPath } from './tool.ts';

export function addWorkerStep(tool: ClusterTool, site: Site): Step {
  return {
    id: 'cluster.add-worker',
    title: `Add a worker to the ${tool.type} cluster ${site.name}`,
    timeoutMs: SLOW_STEP_MS,
    inspect: async () => 'needed',
    async apply(context) {
      const found = await tool.find(site, context.signal);
      const kube = (await Kube.connect({ files: [kubeconfigPath(site.key)] })).until(context.signal);
      const before = new Set((await kube.list(NODES)).map(({ metadata }) => metadata.uid));
      await tool.addWorker?.(site, context);
      if (found && isOurs(site, found)) await tool.configureNodes?.(site, context, found.containers);
      await waitFor(kube, NODES, {}, (nodes) => {
        const added = nodes.find(({ metadata }) => !before.has(metadata.uid));
        const why = condition(added, 'Ready')?.message ?? 'it has not registered';
        context.progress(`Waiting for ${added?.metadata.name ?? 'the new node'} to be Ready: ${why}`);
        return isTrue(added, 'Ready');
      });
    },
  };
}
