import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/step.ts';
import { removeAll } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import { hasStatus } from '../../kube/connection.ts';
import { named, OURS } from '../../kube/objects.ts';
import { troubleWatcher } from '../../kube/pod-trouble.ts';
import { type Deployment, PODS } from '../../kube/resources.ts';
import { waitForObject } from '../../kube/watch.ts';
import { digestRunBy } from './image.ts';
import { AGENT } from './manifests.ts';

export const PROBE_POD = `${AGENT}-image-check`;

/**
 * The digest that the agent's tag has now, from a pod that pulls it and prints its help. Only a node has the
 * mirrors and logins that the agent's own pull will use, and that pull is then quick.
 */
export async function newestDigest(
  kube: Kube,
  deployment: Deployment,
  image: string,
  { progress }: Activity,
): Promise<string | undefined> {
  const probe = named(PODS, PROBE_POD, deployment.metadata.namespace);
  const { containers, volumes: _volumes, ...placement } = deployment.spec?.template.spec ?? { containers: [] };
  const { resources, securityContext } = containers[0] ?? {};
  const spec = {
    ...placement,
    restartPolicy: 'Never',
    terminationGracePeriodSeconds: 1,
    automountServiceAccountToken: false,
    containers: [
      {
        name: 'check',
        image,
        imagePullPolicy: 'Always',
        args: ['--help'],
        // A full node must still take it.
        resources: { requests: { cpu: '1m', memory: '16Mi' }, limits: resources?.limits },
        securityContext,
      },
    ],
  };
  await removeAll(kube, [probe]);
  await kube.create({ ...probe, metadata: { ...probe.metadata, labels: OURS }, spec }).catch((error) => {
    if (!hasStatus(error, 403)) throw error;
    throw new SlipwayError('pod-refused', 'The cluster does not allow the pod that checks the image.', {
      evidence: error.message,
      fix: 'Mend the quota or policy that it names, then run the same command.',
    });
  });
  const troubleWith = troubleWatcher(kube);
  try {
    const pulled = await waitForObject(
      kube,
      PODS,
      probe.metadata,
      async (pod) => {
        if (!pod) return undefined;
        if (pod.status?.containerStatuses?.[0]?.imageID || pod.status?.phase === 'Failed') return pod;
        progress((await troubleWith(pod)) ?? `Pulling ${image}`);
        return undefined;
      },
      { recheckMs: 1_000 },
    );
    return digestRunBy(pulled);
  } finally {
    await kube.remove(probe).catch(() => {});
  }
}
