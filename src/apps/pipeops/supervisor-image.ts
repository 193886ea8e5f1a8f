// Whether the nodes can get the image that the agent's supervisor needs.
import { SlipwayError, withEvidence } from '../../engine/errors.ts';
import type { Activity } from '../../engine/step.ts';
import type { Kube } from '../../kube/client.ts';
import { hasStatus } from '../../kube/connection.ts';
import { DEPLOYMENTS, type Deployment, NODES, SERVICE_ACCOUNTS } from '../../kube/resources.ts';
import { waitForObject } from '../../kube/watch.ts';
import { deploymentIn } from './fallback.ts';
import { pullOnNode } from './image-check.ts';
import { AGENT, type AgentSpec, agentObjects, busyboxOf } from './manifests.ts';
import { NOT_SUPERVISED } from './supervisor.ts';

/** The same agent, but without its supervisor where the nodes cannot get BusyBox: it would otherwise never start. */
export async function runnableSpec(kube: Kube, spec: AgentSpec, activity: Activity): Promise<AgentSpec> {
  const { busyboxImage: image, namespace } = spec;
  if (!image || (await isAtHand(kube, image, await kube.get(DEPLOYMENTS, AGENT, namespace)))) return spec;
  const deployment = deploymentIn(agentObjects(spec));
  // The agent's own account may not be there yet, and neither may the default one of a new namespace.
  const account = (await kube.get(SERVICE_ACCOUNTS, AGENT, namespace)) ? AGENT : await defaultAccount(kube, namespace);
  Object.assign(deployment.spec?.template.spec ?? {}, { serviceAccountName: account });
  try {
    await pullOnNode(kube, deployment, { image, imagePullPolicy: 'IfNotPresent', args: ['true'] }, activity);
  } catch (error) {
    if (!(error instanceof SlipwayError) || !/^(image|pod)-/.test(error.code)) throw error;
    // Any other trouble is not the image's, and the agent's own pod will show it.
    if (error.code !== 'pod-refused' && !error.code.startsWith('image-')) return spec;
    activity.warn(`${NOT_SUPERVISED.message} ${withEvidence(error)} ${NOT_SUPERVISED.fix}`);
    return { ...spec, busyboxImage: undefined };
  }
  return spec;
}

async function isAtHand(kube: Kube, image: string, live: Deployment | undefined): Promise<boolean> {
  if (busyboxOf(live) === image) return true;
  const nodes = await kube.list(NODES).catch((error) => (hasStatus(error, 403) ? [] : Promise.reject(error)));
  return nodes.length > 0 && nodes.every(({ status }) => status?.images?.some(({ names }) => names?.includes(image)));
}

async function defaultAccount(kube: Kube, namespace: string): Promise<string> {
  await waitForObject(kube, SERVICE_ACCOUNTS, { name: 'default', namespace }, (account) => account);
  return 'default';
}
