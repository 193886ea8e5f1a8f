// Only a node has the mirrors and logins that the agent's pod will use, so a short-lived pod is what asks a registry.
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/step.ts';
import { removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import { hasStatus } from '../kube/connection.ts';
import { named, OURS } from '../kube/objects.ts';
import { troubleWatcher } from '../kube/pod-trouble.ts';
import { type Deployment, PODS, type Pod } from '../kube/resources.ts';
import { waitForObject } from '../kube/watch.ts';
import { AGENT } from './manifests.ts';

export const PROBE_POD = `${AGENT}-image-check`;

export interface ImageCheck {
  image: string;
  imagePullPolicy: 'Always' | 'IfNotPresent';
  args: string[];
}

/** Runs a pod of that image, placed like the agent's, until its node has the image. */
export async function pullOnNode(
  kube: Kube,
  deployment: Deployment,
  check: ImageCheck,
  { progress }: Activity,
): Promise<Pod> {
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
  await kube.create({ ...probe, metadata: { ...probe.metadata, labels: OURS }, spec }).catch((error) => {
    if (!hasStatus(error, 400, 403, 422)) throw error;
    throw new SlipwayError('pod-refused', 'The cluster does not allow the pod that checks the image.', {
      evidence: error.message,
      fix: 'Fix the quota or policy that it names, then run the same command.',
    });
  });
  const troubleWith = troubleWatcher(kube);
  const isPulled = async (pod: Pod | undefined): Promise<Pod | undefined> => {
    if (!pod || pod.status?.containerStatuses?.[0]?.imageID || pod.status?.phase === 'Failed') return pod;
    progress((await troubleWith(pod)) ?? `Pulling ${check.image}`);
    return undefined;
  };
  try {
    return await waitForObject(kube, PODS, probe.metadata, isPulled, { recheckMs: 1_000 });
  } finally {
    await kube.remove(probe).catch(() => {});
  }
}
