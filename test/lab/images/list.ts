import { agentImage } from '../agent/publish.ts';
import { once } from '../build/cache.ts';
import { prometheusImage } from '../charts/publish.ts';
import { archiveOf, buildImage, type Image } from './build.ts';

const busybox = () => buildImage({ name: 'busybox' });
export const pause = () => buildImage({ name: 'pause', user: '65535:65535' });

/** What every lab's registry holds, by upstream name. */
const images: [ref: string, build: () => Promise<Image>][] = [
  ['docker.io/library/busybox:latest', busybox],
  ['docker.io/library/busybox:1.37', busybox],
  ['registry.k8s.io/pause:3.10.1', pause],
  ['docker.io/rancher/mirrored-pause:3.6', pause],
  ['quay.io/prometheus/prometheus:debian', prometheusImage],
  ['ghcr.io/pipeopshq/pipeops-k8-agent:latest', () => agentImage('latest')],
  ['ghcr.io/pipeopshq/pipeops-k8-agent:main-90d1e8e', () => agentImage('main-90d1e8e')],
];

export const registryImages = once(async () => {
  const built = new Map<string, Image>();
  for (const [ref, build] of images) built.set(ref, await build());
  return built;
});

/** The path on this machine of a listed image's archive, for `ctr images import` or `docker load`. */
export async function imageArchive(ref: string) {
  // Builds that image alone, so that another image's recipe can ask for this.
  const build = images.find(([listed]) => listed === ref)?.[1];
  if (!build) throw new Error(`The lab has no image ${ref}`);
  return archiveOf(ref, await build());
}
