// Checks that a running cluster will accept the agent and monitoring. Workloads that already run are skipped, so that a
// rerun is not slower.

import { STACK } from '../addons/monitoring/names.ts';
import { MONITORING } from '../addons/monitoring/prometheus.ts';
import { REQUESTS } from '../addons/monitoring/sizes.ts';
import { readAgent } from '../agent/live.ts';
import { agentObjects, imageOf } from '../agent/manifests.ts';
import { wantedSpec } from '../agent/spec.ts';
import { withEvidence } from '../engine/errors.ts';
import { type Finding, fail, pass, warn } from '../engine/findings.ts';
import { dryRunAdmission, podOf, type Refusal } from '../kube/admission.ts';
import { explainBlockers, fixForApis, stuckNamespace, unavailableApis } from '../kube/blockers.ts';
import { type Kube, unlessForbidden } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { findRelease } from '../kube/helm/release.ts';
import { DEPLOYMENTS, type KubeObject, NAMESPACES, named, OURS, PODS, SECRETS } from '../kube/objects.ts';
import type { Settings } from '../settings/table.ts';
import { waive } from './check.ts';
import { type Arrival, checkNodes } from './nodes.ts';

/** `isLocal` means that the cluster is on this host, so the install itself starts its nodes and waits for them. */
export async function checkWorkloads(
  cluster: Cluster,
  settings: Settings,
  { monitors, isLocal }: { monitors: boolean; isLocal: boolean },
  signal: AbortSignal,
): Promise<Finding[]> {
  const kube = await cluster.kube(signal);
  // A separate check reports missing RBAC permissions.
  const [agent, monitoring] = await Promise.all([
    settings.agent ? unlessForbidden(agentArrival(kube, cluster, settings)) : undefined,
    monitors ? unlessForbidden(monitoringArrival(kube, settings)) : undefined,
  ]);
  const first = agent ?? monitoring;
  if (!first) return [];
  const checks = [
    ...[agent, monitoring].flatMap((arrival) => (arrival ? checkArrival(kube, arrival) : [])),
    ...(isLocal ? [] : [checkNodes(kube, first), checkApis(kube)]),
  ];
  const findings = await Promise.all(checks.map(unlessForbidden));
  return waive(
    findings.flatMap((finding) => finding ?? []),
    settings,
  );
}

async function agentArrival(kube: Kube, cluster: Cluster, settings: Settings): Promise<Arrival | undefined> {
  const { namespace, agentImage } = settings;
  const { deployment } = await readAgent(kube, namespace);
  const isLeaving = !!deployment?.metadata.deletionTimestamp;
  if (deployment?.status?.availableReplicas && !isLeaving && imageOf(deployment).image === agentImage) return undefined;
  // The supervisor is omitted, because the install also continues without it if BusyBox is rejected.
  const spec = { ...(await wantedSpec(kube, cluster, settings)), token: '', busyboxImage: undefined };
  const objects = agentObjects(spec);
  const pod = podOf(objects.find(({ kind }) => kind === DEPLOYMENTS.kind) as KubeObject);
  // The agent's own ServiceAccount may not exist yet.
  Object.assign(pod.spec as object, { serviceAccountName: 'default' });
  return { title: 'the agent', namespace, labels: {}, objects, pod, isReplacement: !!deployment?.status?.replicas };
}

/**
 * node-exporter is tested because it needs the most privileges: it reads the host and, like the other pods, has no
 * limits.
 */
async function monitoringArrival(kube: Kube, settings: Settings): Promise<Arrival | undefined> {
  const namespace = settings.monitoringNamespace;
  if (await findRelease(kube, { name: STACK, namespace })) return undefined;
  const [millicores, mebibytes] = REQUESTS.nodeExporter.small;
  const resources = { requests: { cpu: `${millicores}m`, memory: `${mebibytes}Mi` } };
  const spec = {
    hostPID: true,
    containers: [{ name: 'node-exporter', image: 'quay.io/prometheus/node-exporter', resources }],
    volumes: [{ name: 'proc', hostPath: { path: '/proc' } }],
  };
  return {
    title: 'monitoring',
    namespace,
    labels: MONITORING.namespaceLabels,
    objects: [named(SECRETS, `${STACK}-dry-run`, namespace)],
    pod: { ...named(PODS, 'node-exporter-dry-run', namespace), spec },
    isUnsure: settings.componentValues.length > 0,
  };
}

async function checkArrival(kube: Kube, arrival: Arrival): Promise<Finding> {
  const live = await kube.get(NAMESPACES, arrival.namespace);
  return live?.metadata.deletionTimestamp ? checkTerminating(kube, live) : checkAdmission(kube, arrival, !!live);
}

async function checkTerminating(kube: Kube, namespace: KubeObject): Promise<Finding> {
  const id = 'cluster.namespace';
  const { name, deletionTimestamp = '' } = namespace.metadata;
  const waitedMs = Date.now() - Date.parse(deletionTimestamp);
  const stuck = await stuckNamespace(kube, namespace, waitedMs, { orFinalizers: true });
  if (stuck) return fail(id, `${name} is Terminating. ${withEvidence(stuck)}`, stuck.fix);
  return warn(
    id,
    `${name} is Terminating, and the install waits until it is deleted. ${await explainBlockers(kube, namespace)}`,
  );
}

/** A dry run is not possible in a namespace that does not exist yet, so this namespace is used instead. */
const STAND_IN = 'default';

async function checkAdmission(kube: Kube, arrival: Arrival, hasNamespace: boolean): Promise<Finding> {
  const id = 'cluster.admission';
  const { title, namespace, objects, pod, isReplacement, isUnsure } = arrival;
  const labels = { ...arrival.labels, ...OURS, 'kubernetes.io/metadata.name': namespace };

  const judge = async (object: KubeObject): Promise<Finding[]> => {
    const isMoved = !hasNamespace && !!object.metadata.namespace;
    const refusal = await dryRunAdmission(
      kube,
      isMoved ? { ...object, metadata: { ...object.metadata, namespace: STAND_IN } } : object,
    );
    if (!refusal) return [];
    const { by, message } = refusal;
    if (by === 'limit' && (isMoved || (isReplacement && message.includes('exceeded quota')))) return [];
    const applies = !isMoved || (await webhookCovers(kube, message, labels));
    if (applies === false) return [];
    // A policy may treat a pod differently when a controller creates it.
    const isSure =
      by === 'dead-webhook' ? applies : by === 'limit' ? !isUnsure : by === 'policy' && !isMoved && object !== pod;
    const verdict = `The cluster ${isSure ? 'refuses' : 'may refuse'} a ${object.kind} of ${title} in ${namespace}`;
    return [(isSure ? fail : warn)(id, `${verdict}: ${message}`, fixFor(refusal, arrival))];
  };

  const own = hasNamespace ? [] : [{ ...NAMESPACES, metadata: { name: namespace, labels } }];
  const found = (await Promise.all([...own, ...objects, pod].map(judge))).flat();
  const worst = found.find(({ level }) => level === 'fail') ?? found[0];
  return worst ?? pass(id, `The cluster accepted ${title} in a dry run.`);
}

function fixFor({ by, message }: Refusal, { namespace, labels }: Arrival): string {
  if (by === 'starting-webhook')
    return "The webhook's pod is starting. If the install fails, run it again when that pod is Ready.";
  if (by === 'dead-webhook' || by === 'silence') {
    return 'Fix the admission webhook, or delete its configuration if the webhook was uninstalled: see `kubectl get validatingwebhookconfigurations,mutatingwebhookconfigurations`.';
  }
  const [label] = Object.entries(labels).map((pair) => pair.join('='));
  if (label && message.includes('PodSecurity'))
    return `Run \`kubectl label --overwrite namespace ${namespace} ${label}\`, or choose a new namespace.`;
  return `Change the ${by === 'limit' ? 'quota, LimitRange or Pod Security level' : 'policy'} in the error message, or choose another namespace.`;
}

interface LabelSelector {
  matchLabels?: Record<string, string>;
  matchExpressions?: { key: string; operator: string; values?: string[] }[];
}

/**
 * Whether the webhook in an error message applies to a namespace with these labels. Returns undefined if that is
 * unknown.
 */
async function webhookCovers(
  kube: Kube,
  message: string,
  labels: Record<string, string>,
): Promise<boolean | undefined> {
  const name = /webhook "([^"]+)"/.exec(message)?.[1];
  if (!name) return undefined;
  const lists = ['Validating', 'Mutating'].map((type) =>
    kube.list<KubeObject>({ apiVersion: 'admissionregistration.k8s.io/v1', kind: `${type}WebhookConfiguration` }),
  );
  const webhooks = ((await unlessForbidden(Promise.all(lists))) ?? [])
    .flat()
    .flatMap((each) => (each.webhooks ?? []) as { name: string; namespaceSelector?: LabelSelector }[])
    .filter((webhook) => webhook.name === name);
  return webhooks[0] && webhooks.some(({ namespaceSelector = {} }) => selects(namespaceSelector, labels));
}

function selects({ matchLabels = {}, matchExpressions = [] }: LabelSelector, labels: Record<string, string>): boolean {
  return (
    Object.entries(matchLabels).every(([key, value]) => labels[key] === value) &&
    matchExpressions.every(({ key, operator, values }) => {
      const value = labels[key];
      const isMet = value !== undefined && (!values?.length || values.includes(value));
      return isMet === ['In', 'Exists'].includes(operator);
    })
  );
}

async function checkApis(kube: Kube): Promise<Finding | undefined> {
  const orphans = (await unavailableApis(kube)).filter(({ isOrphan }) => isOrphan);
  if (orphans.length === 0) return undefined;
  const message = `${orphans.map(({ text }) => text).join('; ')}. Meanwhile no namespace can be deleted, so an uninstall cannot finish.`;
  return warn('cluster.apis', message, `${fixForApis(orphans)}.`);
}
