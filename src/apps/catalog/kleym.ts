import { lt, valid } from 'semver';
import { PINNED_APPS } from '../../download/versions.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { type Finding, fail, pass, skip, warn } from '../../engine/findings.ts';
import { doneIf } from '../../engine/plan.ts';
import { valueAt } from '../../engine/values.ts';
import { lastLines } from '../../host/exec.ts';
import { removeAll } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import {
  CLUSTER_ROLE_BINDINGS,
  CONFIG_MAPS,
  CRDS,
  DEPLOYMENTS,
  isTrue,
  type KubeObject,
  named,
  type Pod,
  SERVICE_ACCOUNTS,
} from '../../kube/objects.ts';
import { waitForWorkloads } from '../../kube/rollout.ts';
import { dnsName, InvalidValue, imageName, lowerCase, matching, type Parser, url } from '../../settings/parsers.ts';
import { offByDefault, type ValuesOf } from '../../settings/setting.ts';
import { type AppStep, defineApp } from '../framework/app.ts';
import { gitRef, type Inputs } from '../framework/inputs.ts';
import { apply, kustomize } from '../framework/parts/apply.ts';
import { check, checkClusterAdmin } from '../framework/parts/check.ts';
import { lastErrorIn, livePods, readLogs } from '../framework/parts/wait.ts';
import { kindOfRef } from '../framework/sources.ts';
import { inferencePool, spire } from '../prerequisites.ts';

/** The first release in which the trust domain can be set. */
const OLDEST = 'v0.7.2';

const isOlderThan = (ref: string, version: string): boolean => !!valid(ref) && lt(ref, version);

const ref: Parser<string> = (value) => {
  const written = gitRef(value).replace(/^v?(?=\d+\.\d+\.\d+)/i, 'v');
  if (isOlderThan(written, OLDEST))
    throw new InvalidValue(`must be ${OLDEST} or later: earlier ones have a fixed trust domain`);
  return written;
};

const trustDomain: Parser<string> = lowerCase(
  matching(/^[a-z0-9._-]{1,255}$/, 'a bare name such as example.org, with no spiffe:// and no slash'),
);

const INPUTS = {
  trustDomain: { help: "SPIRE's trust domain; detected if SPIRE is running", parser: trustDomain, required: true },
  className: { help: "The class of SPIRE's controller manager, if it has one", parser: dnsName },
  ref: { help: 'The branch, tag or commit', parser: ref, default: PINNED_APPS.kleym },
  image: { help: "The operator's image, instead of the one that matches the ref", parser: imageName },
  repository: { help: 'The Git repository', parser: url, default: 'https://github.com/sonda-red/kleym' },
  serviceMonitor: offByDefault('Create a ServiceMonitor, so that Prometheus scrapes the operator'),
  prometheusAccount: {
    help: "Prometheus's ServiceAccount, as NAMESPACE/NAME; detected from the cluster, otherwise monitoring/prometheus",
    parser: matching(/^[a-z0-9-]+\/[a-z0-9.-]+$/, 'NAMESPACE/NAME'),
  },
} as const satisfies Inputs;

type Kleym = ValuesOf<typeof INPUTS>;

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
    const source = { git: { repository: values.repository, ref: values.ref }, namespace: NAMESPACE };
    const metrics = [
      check(({ kube }) => checkMetrics(values, kube)),
      kustomize({ id: 'monitor', title: 'Create the ServiceMonitor', ...source, path: 'config/prometheus' }),
      apply({ id: 'reader', title: 'Let Prometheus read the metrics', objects: [readerBinding(values)] }),
    ];
    return [
      checkClusterAdmin,
      check(async ({ kube }) => [checkImage(values), await checkTrustDomain(values.trustDomain, kube)]),
      retryWithNewApis,
      kustomize({
        id: 'operator',
        title: 'Install the kleym operator',
        ...source,
        path: 'deployment',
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
          'Add an admission policy that allows only your platform to set the pod label identity.kleym.sonda.red/variant, and allows nobody to change it.',
        ],
});

/** Images are published only for releases. */
function imageOf({ image, ref }: Kleym): string {
  return image ?? `${IMAGE}:${kindOfRef(ref) === 'tag' ? ref : 'latest'}`;
}

function checkImage(values: Kleym): Finding {
  if (values.image || kindOfRef(values.ref) === 'tag') return pass('image', `The image is ${imageOf(values)}.`);
  const message = `The image is ${imageOf(values)}, which may not match ${values.ref}.`;
  return warn('image', message, 'Use a tag as the ref, or pass --set image=IMAGE.');
}

/**
 * The flag takes precedence over the variable, and kleym's CLI reads only its first occurrence, so the argument is
 * replaced. The `test` operation fails for a ref in which the argument has moved.
 */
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
  const log = await readLogs(kube, await livePods(kube, NAMESPACE, PODS));
  const exit = (code: string, cause: string, fix: string): SlipwayError =>
    new SlipwayError(code, `The kleym operator exits at startup: ${cause}.`, {
      evidence: lastErrorIn(log) ?? lastLines(log, 3),
      fix,
    });
  if (log.includes('no supported GAIE InferencePool')) {
    const fix = 'Install the InferencePool CRD of inference.networking.k8s.io/v1, or pass --with-prerequisites.';
    return exit('kleym-no-inference-pool', 'the cluster serves no InferencePool API that the operator supports', fix);
  }
  return log.includes('trustDomain must')
    ? exit(
        'kleym-bad-trust-domain',
        'it rejects the trust domain',
        "Pass SPIRE's trust domain with --set trust-domain=NAME.",
      )
    : undefined;
}

async function podsOlderThanApis(kube: Kube): Promise<Pod[]> {
  const crds = await Promise.all(DISCOVERED_AT_START.map((name) => kube.get(CRDS, name)));
  const createdAt = (object?: KubeObject): string => object?.metadata.creationTimestamp ?? '';
  return (await livePods(kube, NAMESPACE, PODS)).filter((pod) => crds.some((crd) => createdAt(pod) < createdAt(crd)));
}

const failedBeforeApis = async (kube: Kube): Promise<Pod[]> =>
  (await podsOlderThanApis(kube)).filter((pod) => !isTrue(pod, 'Ready'));

/** The kubelet would back off for up to five minutes, and during that time the old error would be reported. */
const retryWithNewApis: AppStep = {
  id: 'retry',
  title: 'Replace an operator pod that failed before the CRDs were installed',
  source: 'nothing',
  inspect: async ({ kube }) => doneIf((await failedBeforeApis(kube)).length === 0),
  apply: async ({ kube }) => removeAll(kube, await failedBeforeApis(kube)),
};

/** Until the operator is restarted, its bindings report ClusterSPIFFEIDCRDMissing. */
const restartForNewApis: AppStep = {
  id: 'restart',
  title: 'Restart the operator if it started before the CRDs that it needs',
  source: 'nothing',
  inspect: async ({ kube }) => doneIf((await podsOlderThanApis(kube)).length === 0),
  async apply(context) {
    await removeAll(context.kube, await podsOlderThanApis(context.kube));
    await waitForWorkloads(context.kube, [named(DEPLOYMENTS, OPERATOR, NAMESPACE)], context);
  },
};

/** Reads SPIRE's configuration from the ConfigMap that its chart and its examples use. */
async function spireTrustDomains(kube: Kube): Promise<string[]> {
  const configs = await kube.list(CONFIG_MAPS, { fields: 'metadata.name=spire-server' });
  const domains = configs.flatMap(
    ({ data }) => /^\s*"?trust_domain"?\s*[:=]\s*"([^"]+)"/m.exec(data?.['server.conf'] ?? '')?.[1] ?? [],
  );
  return [...new Set(domains)];
}

async function checkTrustDomain(wanted: string, kube: Kube): Promise<Finding> {
  const id = 'trust-domain';
  const domains = await spireTrustDomains(kube);
  if (domains.length === 0)
    return skip(id, "SPIRE's configuration was not found, so the trust domain is not compared.");
  if (domains.includes(wanted)) return pass(id, `SPIRE's trust domain is ${wanted} too.`);
  const message = `SPIRE's trust domain is ${domains.join(' or ')}, not ${wanted}.`;
  return fail(id, message, `Pass --set trust-domain=${domains[0]}.`);
}

const MONITORING = 'monitoring.coreos.com/v1';

function accountOf({ prometheusAccount = 'monitoring/prometheus' }: Kleym): { namespace: string; name: string } {
  const [namespace = '', name = ''] = prometheusAccount.split('/');
  return { namespace, name };
}

/** The ServiceAccount of the cluster's Prometheus, if there is exactly one Prometheus. */
async function detectAccount(kube: Kube): Promise<string | undefined> {
  const [only, second] = await kube.list<KubeObject>({ apiVersion: MONITORING, kind: 'Prometheus' });
  if (!only || second) return undefined;
  return `${only.metadata.namespace}/${valueAt(only, 'spec', 'serviceAccountName') ?? 'default'}`;
}

/** The metrics endpoint rejects clients that do not have this role. */
function readerBinding(values: Kleym): KubeObject {
  return {
    ...named(CLUSTER_ROLE_BINDINGS, 'prometheus-kleym-metrics-reader'),
    roleRef: { apiGroup: 'rbac.authorization.k8s.io', kind: 'ClusterRole', name: 'kleym-metrics-reader' },
    subjects: [{ kind: 'ServiceAccount', ...accountOf(values) }],
  };
}

async function checkMetrics(values: Kleym, kube: Kube): Promise<Finding> {
  const id = 'metrics';
  if (!(await kube.endpoint({ apiVersion: MONITORING, kind: 'ServiceMonitor' }))) {
    const fix =
      'Install the Prometheus operator, for example with `slipway install --monitoring`, or pass --set service-monitor=false.';
    return fail(id, 'The cluster has no ServiceMonitor CRD.', fix);
  }
  const { namespace, name } = accountOf(values);
  if (await kube.get(SERVICE_ACCOUNTS, name, namespace)) return pass(id, `${namespace}/${name} may read the metrics.`);
  const fix = "Pass Prometheus's ServiceAccount with --set prometheus-account=NAMESPACE/NAME.";
  return warn(id, `There is no ServiceAccount ${namespace}/${name}, so scrapes will be refused.`, fix);
}
