import { fullImageName } from '../host/image-name.ts';

/** The path in a mirror's URL is a prefix for repository names, as in `docker pull HOST/PATH/library/busybox`. */
export function mirrorEndpoint(mirror: string): string {
  const { origin, pathname } = new URL(mirror);
  return /^\/v2(\/|$)/.test(pathname) ? mirror : `${origin}/v2${pathname.replace(/\/$/, '')}`;
}

/** Returns the name of an image in a registry that mirrors all other registries. */
export function imageInMirror(image: string, mirror: string): string {
  const prefix = mirrorEndpoint(mirror).replace(/^https?:\/\/([^/]+)\/v2/, '$1');
  return fullImageName(image).replace(/^[^/]+/, () => prefix);
}

export const AGENT_TAGS = 'latest, main or main-SHA7';

/** The registry host is ignored, because a mirror keeps the repository path. */
export function isVendorsAgent(image: string): boolean {
  return /\/pipeopshq\/pipeops-k8-agent([:@]|$)/.test(image);
}

/**
 * Returns advice for a failed pull. The agent's release notes show version numbers, which users mistake for image tags.
 */
export function pullFix(image: string, otherwise: string): string {
  const isUnpublished = isVendorsAgent(image) && !/:(latest|main|main-[0-9a-f]{7})$|@/.test(fullImageName(image));
  return isUnpublished
    ? `PipeOps tags the agent's image only as ${AGENT_TAGS}, where SHA7 is the start of a commit hash, and never with a release version. Use one of those tags.`
    : otherwise;
}
