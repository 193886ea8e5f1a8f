import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { fetchText } from '../../download/download.ts';
import { k3sImageList, resolveK3sVersion } from '../../download/k3s.ts';
import { pullThroughCri } from '../../host/cri.ts';
import { parseImage } from '../../host/image-name.ts';
import type { ImagePuller, LocalCluster } from '../distro.ts';
import { isDisabled, isOn, type SourcedOptions } from './in-force.ts';
import { decidedOptions } from './own-settings.ts';

const CONTAINERD_SOCKET = '/run/k3s/containerd/containerd.sock';

export function k3sPuller({ settings }: LocalCluster): ImagePuller | undefined {
  const options = decidedOptions(settings);
  if (!usesOwnContainerd(options) || hasPreloadedImages(settings.dataDir)) return undefined;
  return {
    pull: (image, { signal }) => pullThroughCri(CONTAINERD_SOCKET, image, signal),
    takesAllImages: true,
    async systemImages({ signal }) {
      const version = await resolveK3sVersion(settings.kubernetesVersion ?? 'stable', settings, signal);
      return awaitedSystemImages(await fetchText(k3sImageList(version), settings, signal), options);
    },
  };
}

export function usesOwnContainerd(options: SourcedOptions): boolean {
  const hasEndpoint = options.has('container-runtime-endpoint') || options.has('image-service-endpoint');
  return !hasEndpoint && !isOn(options, 'docker') && !isOn(options, 'disable-agent');
}

/** k3s imports these after containerd starts. A pull would be needless, and could replace the user's own build. */
function hasPreloadedImages(dataDir: string): boolean {
  const directory = join(dataDir, 'agent/images');
  try {
    return existsSync(directory) && readdirSync(directory).length > 0;
  } catch {
    return true;
  }
}

/**
 * Selects from a release's k3s-images.txt the images that other pods wait for. The kubelet pulls the others, such as
 * Traefik, while the install continues.
 */
export function awaitedSystemImages(list: string, options: SourcedOptions): string[] {
  if (options.has('system-default-registry')) return [];
  const endings = [
    !options.has('pause-image') && '-pause',
    !isDisabled(options, 'coredns') && '-coredns',
    !isDisabled(options, 'local-storage') && '/local-path-provisioner',
  ];
  const images = list.split(/\s+/);
  return endings.flatMap((ending) => images.filter((image) => ending && parseImage(image).name.endsWith(ending)));
}
