import { fullImageName } from '../host/image-name.ts';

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

export const AGENT_TAGS = 'latest, main or main-SHA7';

/** Under any registry's name, since a mirror keeps the path. */
export function isVendorsAgent(image: string): boolean {
  return /\/pipeopshq\/pipeops-k8-agent([:@]|$)/.test(image);
}

/** What to do about a failed pull. The agent's release notes show versions, which users take for tags. */
export function pullFix(image: string, otherwise: string): string {
  const isUnpublished = isVendorsAgent(image) && !/:(latest|main|main-[0-9a-f]{7})$|@/.test(fullImageName(image));
  return isUnpublished
    ? `PipeOps tags the agent's image only as ${AGENT_TAGS}, where SHA7 starts a commit's hash, and never with a release's version. Give one of those.`
    : otherwise;
}
