import { SlipwayError } from '../../../engine/errors.ts';
import { type Finding, pass, warn } from '../../../engine/findings.ts';
import { doneIf } from '../../../engine/step.ts';
import { lastLines } from '../../../host/exec.ts';
import { removeAll } from '../../../kube/apply.ts';
import type { Kube } from '../../../kube/client.ts';
import { isTrue, named } from '../../../kube/objects.ts';
import { CRDS, DEPLOYMENTS, type Pod } from '../../../kube/resources.ts';
import { waitForWorkloads } from '../../../kube/rollout.ts';
import {
  type AppStep,
  apply,
  check,
  checkClusterAdmin,
  defineApp,
  kustomize,
  lastErrorIn,
  livePods,
  logsOf,
} from '../../framework/index.ts';
import { kindOfRef } from '../../framework/kustomization.ts';
import { inferencePool, spire } from '../../prerequisites.ts';
import { INPUTS, isOlderThan, type Kleym } from './inputs.ts';
import { checkMetrics, detectAccount, readerBinding } from './metrics.ts';
import { checkTrustDomain, spireTrustDomains } from './spire.ts';

const NAMESPACE = 'kleym-system';
const OPERATOR = 'kleym-operator';
const IMAGE = 'ghcr.io/sonda-red/kleym-operator';
const PODS = 'app.kubernetes.io/name=kleym,app.kubernetes.io/component=operator';
const DISCOVERED_AT_START = ['inferencepools.inference.networking.k8s.io', 'clusterspiffeids.spire.spiffe.io'];

export const KLEYM = defineApp({
  name: 'kleym',
  summary: 'The kleym operator, which gives inference workloads SPIFFE identities',
  inputs: INPUTS,

  async detect({ serviceMonitor }, kube) {
    const [trustDomain, second] = await spireTrustDomains(kube);
    return {
      trustDomain: second ? undefined : trustDomain,
      prometheusAccount: serviceMonitor ? await detectAccount(kube) : undefined,
    };
  },

  prerequisites: ({ ref, trustDomain, className }) => [
    inferencePool(isOlderThan(ref, 'v0.10.0')),
    spire(trustDomain, className),
  ],

  parts(values) {
    const git = { repository: values.repository, ref: values.ref };
    const metrics = [
      check(({ kube }) => checkMetrics(values, kube)),
      kustomize({
        id: 'monitor',
        title: 'Create the ServiceMonitor',
        git,
        path: 'config/prometheus',
        namespace: NAMESPACE,
      }),
      apply({ id: 'reader', title: 'Let Prometheus read the metrics', objects: [readerBinding(values)] }),
    ];
    return [
      checkClusterAdmin,
      check(async ({ kube }) => [checkImage(values), await checkTrustDomain(values.trustDomain, kube)]),
      retryWithNewApis,
      kustomize({
        id: 'operator',
        title: 'Install the kleym operator',
        git,
        path: 'deployment',
        namespace: NAMESPACE,
        images: { [IMAGE]: imageOf(values) },
        patches: [{ target: { kind: 'Deployment', name: OPERATOR }, patch: argumentPatch(values) }],
        explain: explainExit,
      }),
      restartForNewApis,
      ...(values.serviceMonitor ? metrics : []),
    ];
  },

  nextSteps: ({ ref }) =>
    isOlderThan(ref, 'v0.12.0')
      ? []
      : [
          'Add an admission policy by which only your platform may set the pod label identity.kleym.sonda.red/variant, and nobody may change it.',
        ],
});

/** Images are published for releases alone. */
function imageOf({ image, ref }: Kleym): string {
  return image ?? `${IMAGE}:${kindOfRef(ref) === 'tag' ? ref : 'latest'}`;
}

function checkImage(values: Kleym): Finding {
  if (values.image || kindOfRef(values.ref) === 'tag') return pass('image', `The image is ${imageOf(values)}.`);
  const message = `The image is ${imageOf(values)}, which may not match ${values.ref}.`;
  return warn('image', message, 'Use a tag as the ref, or give --set image=IMAGE.');
}

/** The flag wins over the variable, and kleym's CLI reads only its first use. The test stops a ref where it has moved. */
function argumentPatch({ trustDomain, className }: Kleym): object[] {
  const args = '/spec/template/spec/containers/0/args';
  return [
    { op: 'test', path: `${args}/3`, value: '--trust-domain=kleym.sonda.red' },
    { op: 'replace', path: `${args}/3`, value: `--trust-domain=${trustDomain}` },
    ...(className ? [{ op: 'add', path: `${args}/-`, value: `--clusterspiffeid-class-name=${className}` }] : []),
  ];
}

async function explainExit(error: SlipwayError, kube: Kube): Promise<SlipwayError | undefined> {
  if (!['pod-crashing', 'timed-out'].includes(error.code)) return undefined;
  const log = await logsOf(kube, await livePods(kube, NAMESPACE, PODS));
  const exit = (code: string, cause: string, fix: string): SlipwayError =>
    new SlipwayError(code, `The kleym operator exits at its start: ${cause}.`, {
      evidence: lastErrorIn(log) ?? lastLines(log, 3),
      fix,
    });
  if (log.includes('no supported GAIE InferencePool')) {
    const fix = 'Install the InferencePool CRD of inference.networking.k8s.io/v1, or give --with-prerequisites.';
    return exit('kleym-no-inference-pool', 'the cluster serves no InferencePool API that it knows', fix);
  }
  return log.includes('trustDomain must')
    ? exit('kleym-bad-trust-domain', 'it refuses the trust domain', "Give SPIRE's with --set trust-domain=NAME.")
    : undefined;
}

async function podsOlderThanApis(kube: Kube): Promise<Pod[]> {
  const crds = await Promise.all(DISCOVERED_AT_START.map((name) => kube.get(CRDS, name)));
  const newest =
    crds
      .map((crd) => crd?.metadata.creationTimestamp ?? '')
      .sort()
      .at(-1) ?? '';
  return (await livePods(kube, NAMESPACE, PODS)).filter(({ metadata }) => (metadata.creationTimestamp ?? '') < newest);
}

const failedBeforeApis = async (kube: Kube): Promise<Pod[]> =>
  (await podsOlderThanApis(kube)).filter((pod) => !isTrue(pod, 'Ready'));

/** The kubelet would wait up to five minutes before its next try, and meanwhile the old error would be reported. */
const retryWithNewApis: AppStep = {
  id: 'retry',
  title: 'Replace an operator pod that failed before the CRDs were installed',
  source: 'nothing',
  inspect: async ({ kube }) => doneIf((await failedBeforeApis(kube)).length === 0),
  apply: async ({ kube }) => removeAll(kube, await failedBeforeApis(kube)),
};

/** Until it is restarted, its bindings report ClusterSPIFFEIDCRDMissing. */
const restartForNewApis: AppStep = {
  id: 'restart',
  title: 'Restart the operator if it began before the CRDs that it needs',
  source: 'nothing',
  inspect: async ({ kube }) => doneIf((await podsOlderThanApis(kube)).length === 0),
  async apply(context) {
    await removeAll(context.kube, await podsOlderThanApis(context.kube));
    await waitForWorkloads(context.kube, [named(DEPLOYMENTS, OPERATOR, NAMESPACE)], context);
  },
};
