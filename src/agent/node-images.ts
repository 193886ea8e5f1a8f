// The agent's pod takes its images from the node where it can, so they are seen to before it is deployed.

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
import type { Settings } from '../settings/table.ts';
import { AGENT, type AgentSpec, agentObjects, imageOf } from './manifests.ts';
import { busyboxOf, NOT_SUPERVISED } from './supervisor.ts';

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
    unlessForbidden(kube.list(NODES)),
  ]);

  // A node may still hold an earlier `latest`, even one that was rolled back.
  const isNewToLatest = isLatest(agentImage) && !offline && !spec.build && imageOf(live).image !== agentImage;
  if (isNewToLatest && (nodes?.some((node) => holds(node, withTag(agentImage, 'latest'))) ?? true)) {
    const pulled = await pullOnNode(kube, await placement(kube, spec), pullAnew(agentImage), activity);
    const digest = pulled instanceof SlipwayError ? undefined : digestRunBy(pulled);
    // The pod may land on another node than the one that pulled.
    if (digest && nodes?.length !== 1) spec.build = { digest, pinned: true };
  }

  if (!busyboxImage || busyboxOf(live?.spec?.template) === busyboxImage) return spec;
  if (nodes?.length && nodes.every((node) => holds(node, busyboxImage))) return spec;
  const check: ImageCheck = { image: busyboxImage, imagePullPolicy: 'IfNotPresent', args: ['true'] };
  const pulled = await pullOnNode(kube, await placement(kube, spec), check, activity);
  // Any other trouble is not the image's, and the agent's own pod will show it.
  if (!(pulled instanceof SlipwayError) || !/^(image-|pod-refused)/.test(pulled.code)) return spec;
  activity.warn('agent.supervisor', `${NOT_SUPERVISED.message} ${withEvidence(pulled)} ${NOT_SUPERVISED.fix}`);
  return { ...spec, busyboxImage: undefined };
}

/** The agent's own account may not be there yet, and neither may the default one of a new namespace. */
async function placement(kube: Kube, spec: AgentSpec): Promise<Deployment> {
  const { namespace } = spec;
  const deployment = agentObjects(spec).find(({ kind }) => kind === DEPLOYMENTS.kind) as Deployment;
  if (await kube.get(SERVICE_ACCOUNTS, AGENT, namespace)) return deployment;
  await waitForObject(kube, SERVICE_ACCOUNTS, { name: 'default', namespace }, (account) => account);
  Object.assign(deployment.spec?.template.spec ?? {}, { serviceAccountName: 'default' });
  return deployment;
}

/** Only a node has the mirrors and logins that the agent's pod will use, so a short-lived pod asks the registry. */
export const PROBE_POD = `${AGENT}-image-check`;

interface ImageCheck {
  image: string;
  imagePullPolicy: 'Always' | 'IfNotPresent';
  args: string[];
}

export const pullAnew = (image: string): ImageCheck => ({ image, imagePullPolicy: 'Always', args: ['--help'] });

/** Runs a pod of that image, placed like the agent's, until its node has the image. Returns it, or why it could not. */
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
        // A full node must still take it.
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
      fix: 'Fix the quota or policy that it names, then run the same command.',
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
