import { PINNED } from '../download/versions.ts';
import type { Deployment, Pod } from '../kube/resources.ts';
import type { Settings } from '../settings/table.ts';

/** On the pod: which build of a moving tag it was rolled out for. */
export const BUILD = 'slipway/image-digest';

/** One build of `latest`. It is `pinned` wherever a registry serves it, since a node may hold another build under that tag. */
export interface Build {
  digest: string;
  pinned?: boolean;
}

/** The image as the user named it, and the build that the Deployment is on, if it says. */
export function imageOf(deployment: Deployment | undefined): { image?: string; build?: Build } {
  const template = deployment?.spec?.template;
  const [image, digest] = [template?.spec?.containers[0]?.image, template?.metadata?.annotations?.[BUILD]];
  if (!digest) return { image };
  const pinned = !!image?.endsWith(`@${digest}`);
  return { image: image?.replace(`@${digest}`, ''), build: { digest, ...(pinned && { pinned }) } };
}

/** The registry's digest of what a pod runs. An image that was loaded from an archive has none. */
export function digestRunBy(pod: Pod | undefined): string | undefined {
  return /@(sha256:\w+)$/.exec(pod?.status?.containerStatuses?.[0]?.imageID ?? '')?.[1];
}

/** The vendor's release that the chart comes from: `v0.0.238`, or `latest`. */
export function wantedRelease({ agentRelease }: Settings): string {
  return agentRelease ?? PINNED.agent;
}
