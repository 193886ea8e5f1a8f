// The agent's pod prefers images that are already on the node, so the images are checked before it is deployed.

import { messageOf, SlipwayError, withEvidence } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { isLatest, withTag } from '../host/image-name.ts';
import { removeAll } from '../kube/apply.ts';
import { type Kube, unlessForbidden } from '../kube/client.ts';
import { hasStatus } from '../kube/connection.ts';
import {
  DEPLOYMENTS,
  type Deployment,
  NODES,
  type Node,
  named,
  OURS,
  PODS,
  type Pod,
  SERVICE_ACCOUNTS,
} from '../kube/objects.ts';
import { troubleWatcher } from '../kube/pod-trouble.ts';
import { waitForObject } from '../kube/watch.ts';
import { AGENT, type AgentSpec, agentObjects, imageOf } from './manifests.ts';
import { busyboxOf, NOT_SUPERVISED } from './supervisor.ts';

const hasImage = ({ status }: Node, image: string): boolean =>
  !!status?.images?.some(({ names }) => names?.some((name) => name.endsWith(image)));

/** Returns the spec with the current build of `latest`, and without the supervisor if the nodes cannot pull BusyBox. */
export async function runnableSpec(
  kube: Kube,
  wanted: AgentSpec,
  refreshesLatest: boolean,
  activity: Activity,
): Promise<AgentSpec> {
  const spec = { ...wanted };
  const { agentImage, busyboxImage } = spec;
  const [live, nodes] = await Promise.all([
    kube.get(DEPLOYMENTS, AGENT, spec.namespace),
    unlessForbidden(kube.list(NODES)),
  ]);

  // A node may still have an earlier build of `latest`, even one that was rolled back.
  const isNewToLatest = isLatest(agentImage) && refreshesLatest && !spec.build && imageOf(live).image !== agentImage;
  if (isNewToLatest && (nodes?.some((node) => hasImage(node, withTag(agentImage, 'latest'))) ?? true)) {
    const pulled = await pullOnNode(kube, await placement(kube, spec), alwaysPull(agentImage), activity);
    const digest = pulled instanceof SlipwayError ? undefined : digestRunBy(pulled);
    // The pod may be scheduled on a different node from the one that pulled the image.
    if (digest && nodes?.length !== 1) spec.build = { digest, pinned: true };
  }

  if (!busyboxImage || busyboxOf(live?.spec?.template) === busyboxImage) return spec;
  if (nodes?.length && nodes.every((node) => hasImage(node, busyboxImage))) return spec;
  const check: ImageCheck = { image: busyboxImage, imagePullPolicy: 'IfNotPresent', args: ['true'] };
  const pulled = await pullOnNode(kube, await placement(kube, spec), check, activity);
  // Any other error is not caused by the image, and the agent's own pod will report it.
  if (!(pulled instanceof SlipwayError) || !/^(image-|pod-refused)/.test(pulled.code)) return spec;
  activity.warn('agent.supervisor', `${NOT_SUPERVISED.message} ${withEvidence(pulled)} ${NOT_SUPERVISED.fix}`);
  return { ...spec, busyboxImage: undefined };
}

/** The agent's ServiceAccount may not exist yet, and a new namespace may not have its default ServiceAccount yet. */
async function placement(kube: Kube, spec: AgentSpec): Promise<Deployment> {
  const { namespace } = spec;
  const deployment = agentObjects(spec).find(({ kind }) => kind === DEPLOYMENTS.kind) as Deployment;
  if (await kube.get(SERVICE_ACCOUNTS, AGENT, namespace)) return deployment;
  await waitForObject(kube, SERVICE_ACCOUNTS, { name: 'default', namespace }, (account) => account);
  Object.assign(deployment.spec?.template.spec ?? {}, { serviceAccountName: 'default' });
  return deployment;
}

/** Only a node has the mirrors and credentials that the agent's pod will use, so a short-lived pod pulls the image. */
export const PROBE_POD = `${AGENT}-image-check`;

interface ImageCheck {
  image: string;
  imagePullPolicy: 'Always' | 'IfNotPresent';
  args: string[];
}

export const alwaysPull = (image: string): ImageCheck => ({ image, imagePullPolicy: 'Always', args: ['--help'] });

/** Runs a pod with the agent's scheduling rules until its node has the image. Returns the pod, or the error. */
export async function pullOnNode(
  kube: Kube,
  deployment: Deployment,
  check: ImageCheck,
  { progress }: Activity,
): Promise<Pod | SlipwayError> {
  const probe = named(PODS, PROBE_POD, deployment.metadata.namespace);
  const { containers, ...placement } = deployment.spec?.template.spec ?? { containers: [] };
  const { resources, securityContext } = containers[0] ?? {};
  const spec = {
    ...placement,
    initContainers: undefined,
    volumes: undefined,
    restartPolicy: 'Never',
    terminationGracePeriodSeconds: 1,
    automountServiceAccountToken: false,
    containers: [
      {
        name: 'check',
        ...check,
        // The requests are small, so that the pod also fits on a full node.
        resources: { requests: { cpu: '1m', memory: '16Mi' }, limits: resources?.limits },
        securityContext,
      },
    ],
  };
  await removeAll(kube, [probe]);
  try {
    await kube.create({ ...probe, metadata: { ...probe.metadata, labels: OURS }, spec });
  } catch (error) {
    if (!hasStatus(error, 400, 403, 422)) throw error;
    return new SlipwayError('pod-refused', 'The cluster does not allow the pod that checks the image.', {
      evidence: messageOf(error),
      fix: 'Fix the quota or policy named above, then run the same command.',
    });
  }
  const troubleWith = troubleWatcher(kube);
  const isPulled = async (pod: Pod | undefined): Promise<Pod | undefined> => {
    if (!pod || pod.status?.containerStatuses?.[0]?.imageID || pod.status?.phase === 'Failed') return pod;
    progress((await troubleWith(pod)) ?? `Pulling ${check.image}`);
    return undefined;
  };
  try {
    return await waitForObject(kube, PODS, probe.metadata, isPulled, { recheckMs: 1_000 });
  } catch (error) {
    if (error instanceof SlipwayError && /^(image|pod)-/.test(error.code)) return error;
    throw error;
  } finally {
    await kube.remove(probe).catch(() => {});
  }
}

/** The registry's digest of what a pod runs. An image that was loaded from an archive has none. */
export function digestRunBy(pod: Pod | undefined): string | undefined {
  return /@(sha256:\w+)$/.exec(pod?.status?.containerStatuses?.[0]?.imageID ?? '')?.[1];
}
