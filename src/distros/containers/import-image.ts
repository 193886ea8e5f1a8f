import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/step.ts';
import { readImageArchive } from '../../host/image-archive.ts';
import type { Site } from '../distro.ts';
import { runtime } from './runtime.ts';
import type { ClusterTool } from './tool.ts';

/** minikube exits with 0 when a node refuses an image, so the nodes are asked, where their runtime is known. */
export async function importImage(tool: ClusterTool, site: Site, archive: string, activity: Activity): Promise<void> {
  const { signal } = activity;
  await tool.importImage(site, archive, activity);
  const [found, { images }] = await Promise.all([tool.find(site, signal), readImageArchive(archive)]);
  for (const node of found?.marked ? found.containers : []) {
    const list = ['exec', node, 'ctr', '--namespace=k8s.io', 'images', 'list', '--quiet'];
    const present = (await runtime(site.facts, list, { signal })).split('\n');
    const missing = images.find(({ name }) => !present.includes(name))?.name;
    if (!missing) continue;
    throw new SlipwayError('image-not-imported', `${tool.type} reported success, but ${node} lacks ${missing}.`, {
      fix: "Check that the image is built for this CPU and that the runtime's disk has room, then run the same command.",
    });
  }
}
