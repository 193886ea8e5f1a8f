import { agentImage } from '../agent/publish.ts';
import { once } from '../build/cache.ts';
import { hostFile } from '../build/layers.ts';
import { alertmanagerImage, nodeExporterImage } from '../charts/alerting.ts';
import { prometheusImage } from '../charts/publish.ts';
import { IMAGES } from '../k3s/system-image.ts';
import { must } from '../process.ts';
import { archiveOf, buildImage, type Image, treeLayer } from './build.ts';

const busybox = () => buildImage({ name: 'busybox' });
/** Like the published image, with the loader and the C library directly in /lib. */
async function busyboxWithLibraries() {
  const libraries = ['ld-linux-x86-64.so.2', 'libc.so.6'];
  const originals = await Promise.all(libraries.map((name) => hostFile(`/usr/lib/x86_64-linux-gnu/${name}`)));
  const lib = await treeLayer('lib', originals, (tree) => must(['install', '-D', '-t', `${tree}/lib`, ...originals]));
  return buildImage({ name: 'busybox', layers: [lib] });
}
/** The stand-in mounts CoreDNS from the host, so its image needs only the C library. */
export async function corednsImage() {
  const names = ['ld-linux-x86-64.so.2', 'libc.so.6', 'libdl.so.2', 'libpthread.so.0', 'libresolv.so.2'];
  const [loader, ...libraries] = await Promise.all(names.map((name) => hostFile(`/usr/lib/x86_64-linux-gnu/${name}`)));
  const layer = await treeLayer('libc', [loader, libraries], async (tree) => {
    await must(['install', '-D', '-t', `${tree}/lib64`, loader]);
    await must(['install', '-D', '-t', `${tree}/lib/x86_64-linux-gnu`, ...libraries]);
  });
  return buildImage({ name: 'coredns', layers: [layer] });
}
export const pause = () => buildImage({ name: 'pause', user: '65535:65535' });

/** The images in every lab's registry, by upstream name. */
const images: [ref: string, build: () => Promise<Image>][] = [
  ['docker.io/library/busybox:latest', busybox],
  ['docker.io/library/busybox:1.37', busybox],
  ['docker.io/rancher/mirrored-library-busybox:1.37.0', busyboxWithLibraries],
  ['registry.k8s.io/pause:3.10.1', pause],
  ['docker.io/rancher/mirrored-pause:3.6', pause],
  [IMAGES.coredns, corednsImage],
  ['quay.io/prometheus/prometheus:debian', prometheusImage],
  ['quay.io/prometheus/alertmanager:debian', alertmanagerImage],
  ['quay.io/prometheus/node-exporter:debian', nodeExporterImage],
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
  // Only that image is built, so that the build of another image can call this function.
  const build = images.find(([listed]) => listed === ref)?.[1];
  if (!build) throw new Error(`The lab has no image ${ref}`);
  return archiveOf(ref, await build());
}
