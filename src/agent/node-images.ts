// The agent's pod takes its images from the node where it can, so they are seen to before it is deployed.
import { SlipwayError, withEvidence } from '../engine/errors.ts';
import type { Activity } from '../engine/step.ts';
import type { Kube } from '../kube/client.ts';
import { hasStatus } from '../kube/connection.ts';
import { DEPLOYMENTS, NODES, type Node, type Pod, SERVICE_ACCOUNTS } from '../kube/resources.ts';
import { waitForObject } from '../kube/watch.ts';
import type { Settings } from '../settings/table.ts';
import { deploymentIn } from './fallback.ts';
import { digestRunBy, imageOf, isLatest, withTag } from './image.ts';
import { type ImageCheck, pullOnNode } from './image-check.ts';
import { AGENT, type AgentSpec, agentObjects, busyboxOf } from './manifests.ts';
import { NOT_SUPERVISED } from './supervisor.ts';

const holds = ({ status }: Node, image: string): boolean =>
  !!status?.images?.some(({ names }) => names?.some((name) => name.endsWith(image)));

/** The same agent, on what `latest` now is, and without its supervisor where the nodes cannot get BusyBox. */
export async function runnableSpec(
  kube: Kube,
  wanted: AgentSpec,
  { offline }: Settings,
  activity: Activity,
): Promise<AgentSpec> {
  const spec = { ...wanted };
  const { agentImage, busyboxImage } = spec;
  const [live, nodes] = await Promise.all([
    kube.get(DEPLOYMENTS, AGENT, spec.namespace),
    // Undefined for a user who may not list them.
    kube.list(NODES).catch((error) => (hasStatus(error, 403) ? undefined : Promise.reject(error))),
  ]);

  // A node may still hold an earlier `latest`, even one that was rolled back.
  const isNewToLatest = isLatest(agentImage) && !offline && !spec.build && imageOf(live).image !== agentImage;
  if (isNewToLatest && (nodes?.some((node) => holds(node, withTag(agentImage, 'latest'))) ?? true)) {
    const pulled = await tryPull(
      kube,
      spec,
      { image: agentImage, imagePullPolicy: 'Always', args: ['--help'] },
      activity,
    );
    const digest = pulled instanceof SlipwayError ? undefined : digestRunBy(pulled);
    // The pod may land on another node than the one that pulled.
    if (digest && nodes?.length !== 1) spec.build = { digest, pinned: true };
  }

  if (!busyboxImage || busyboxOf(live) === busyboxImage) return spec;
  if (nodes?.length && nodes.every((node) => holds(node, busyboxImage))) return spec;
  const pulled = await tryPull(
    kube,
    spec,
    { image: busyboxImage, imagePullPolicy: 'IfNotPresent', args: ['true'] },
    activity,
  );
  // Any other trouble is not the image's, and the agent's own pod will show it.
  if (!(pulled instanceof SlipwayError) || !/^(image-|pod-refused)/.test(pulled.code)) return spec;
  activity.warn(`${NOT_SUPERVISED.message} ${withEvidence(pulled)} ${NOT_SUPERVISED.fix}`);
  return { ...spec, busyboxImage: undefined };
}

/** The pod that pulled the image, or why none could. */
async function tryPull(
  kube: Kube,
  spec: AgentSpec,
  check: ImageCheck,
  activity: Activity,
): Promise<Pod | SlipwayError> {
  const deployment = deploymentIn(agentObjects(spec));
  Object.assign(deployment.spec?.template.spec ?? {}, { serviceAccountName: await accountIn(kube, spec.namespace) });
  return pullOnNode(kube, deployment, check, activity).catch((error) => {
    if (error instanceof SlipwayError && /^(image|pod)-/.test(error.code)) return error;
    throw error;
  });
}

/** The agent's own account may not be there yet, and neither may the default one of a new namespace. */
async function accountIn(kube: Kube, namespace: string): Promise<string> {
  if (await kube.get(SERVICE_ACCOUNTS, AGENT, namespace)) return AGENT;
  await waitForObject(kube, SERVICE_ACCOUNTS, { name: 'default', namespace }, (account) => account);
  return 'default';
}
