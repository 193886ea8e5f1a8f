import { fullImageName } from '../host/image-archive.ts';

/** A mirror's path is a prefix of the repositories, as in `docker pull HOST/PATH/library/busybox`. */
export function mirrorEndpoint(mirror: string): string {
  const { origin, pathname } = new URL(mirror);
  return /^\/v2(\/|$)/.test(pathname) ? mirror : `${origin}/v2${pathname.replace(/\/$/, '')}`;
}

/** The name under which a registry that mirrors all others has an image. */
export function imageInMirror(image: string, mirror: string): string {
  const prefix = mirrorEndpoint(mirror).replace(/^https?:\/\/([^/]+)\/v2/, '$1');
  return fullImageName(image).replace(/^[^/]+/, () => prefix);
}
