import { SlipwayError } from '../../../engine/errors.ts';
import type { Kube } from '../../../kube/client.ts';
import { isTrue } from '../../../kube/objects.ts';
import { troubleOf } from '../../../kube/pod-trouble.ts';
import { CLAIMS, PODS, type Pod } from '../../../kube/resources.ts';
import { logsOf } from '../../framework/parts/wait.ts';
import type { NvkeSite } from './site.ts';
import { imagesToStage } from './stack-config.ts';

/** The pods of NVKE's releases that are neither ready nor finished. */
export async function ailingPods(kube: Kube, { checkout }: NvkeSite): Promise<Pod[]> {
  const namespaces = [...new Set(checkout.releases.map(({ namespace }) => namespace))];
  const pods = (await Promise.all(namespaces.map((namespace) => kube.list(PODS, { namespace })))).flat();
  return pods.filter(
    (pod) => !pod.metadata.deletionTimestamp && pod.status?.phase !== 'Succeeded' && !isTrue(pod, 'Ready'),
  );
}

/** A fault among these pods that no waiting mends. */
export async function faultIn(kube: Kube, site: NvkeSite, pods: Pod[]): Promise<SlipwayError | undefined> {
  for (const pod of pods) {
    const fault = unstagedImage(site, pod) ?? faultInLog(pod, await logOf(kube, pod));
    if (fault) return fault;
  }
  return undefined;
}

function unstagedImage({ stack, values }: NvkeSite, pod: Pod): SlipwayError | undefined {
  const trouble = troubleOf(pod)?.error;
  const image = Object.values(imagesToStage(stack, values)).find((name) => trouble?.message.includes(name));
  if (trouble?.code !== 'image-pull-failed' || !image) return undefined;
  return new SlipwayError('nvke-image-not-staged', `The node ${pod.spec?.nodeName} does not have ${image}.`, {
    evidence: trouble.evidence,
    fix: "It must be in the k8s.io namespace of every node's containerd. List every node in --set nodes, or leave that out, and run the same command.",
  });
}

/** Temporal's schema job does its work in init containers. */
function logOf(kube: Kube, pod: Pod): Promise<string> {
  const containers = [...(pod.spec?.initContainers ?? []), ...(pod.spec?.containers ?? [])];
  return logsOf(kube, [{ ...pod, spec: { containers } }]);
}

function faultInLog({ metadata }: Pod, log: string): SlipwayError | undefined {
  const lineWith = (shape: RegExp): string | undefined => log.split('\n').find((line) => shape.test(line));
  const refused = lineWith(/password authentication failed/);
  if (refused) {
    return new SlipwayError('nvke-database-password', `The database refuses the password of ${metadata.name}.`, {
      evidence: refused,
      fix: 'Give the password that the database was made with, and --skip-check nvke.database-password.',
    });
  }
  const mismatch = metadata.name.includes('spire') ? lineWith(/checksums? (mismatch|did not match)/i) : undefined;
  if (!mismatch) return undefined;
  return new SlipwayError(
    'nvke-architecture',
    `${metadata.name} refuses its attestor, built for another architecture.`,
    {
      evidence: mismatch,
      fix: 'Use nodes of one architecture, each labelled with its own, then run the same command.',
    },
  );
}

/** Why the deploy script failed, where its output or the cluster shows it. */
export async function explainDeploy(
  kube: Kube,
  site: NvkeSite,
  error: SlipwayError,
): Promise<SlipwayError | undefined> {
  const { evidence = '' } = error;
  if (site.values.release && /render failed/.test(evidence) && /linux\/(amd64|arm64)/.test(evidence)) {
    return new SlipwayError('nvke-release-refused', "The release lacks an artifact for the nodes' architecture.", {
      evidence,
      fix: 'Give another release, or stage the images instead: --set release= forgets the file.',
    });
  }
  const fault = await faultIn(kube, site, await ailingPods(kube, site));
  if (fault) return fault;
  const namespaces = site.checkout.releases.map(({ namespace }) => namespace);
  const claim = (await kube.list(CLAIMS)).find(
    ({ metadata, status }) => status?.phase === 'Pending' && namespaces.includes(metadata.namespace ?? ''),
  );
  return (
    claim &&
    new SlipwayError(
      'nvke-claim-pending',
      `The claim ${claim.metadata.namespace}/${claim.metadata.name} has no volume.`,
      {
        evidence,
        fix: 'Make one StorageClass the default, and see that its provisioner runs. Then run the same command.',
      },
    )
  );
}
