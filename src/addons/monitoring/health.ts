import { readAgent, reportsMonitoring } from '../../agent/live.ts';
import { pollUntil, withTimeout } from '../../engine/async.ts';
import { messageOf } from '../../engine/errors.ts';
import { type Finding, fail, pass, warn } from '../../engine/findings.ts';
import { doneIf, type Step } from '../../engine/plan.ts';
import { valueAt } from '../../engine/values.ts';
import type { Kube } from '../../kube/client.ts';
import type { Cluster } from '../../kube/cluster.ts';
import { ApiError } from '../../kube/connection.ts';
import { RELEASE_TIMEOUT_MS } from '../../kube/helm/install.ts';
import { findRelease, manifestOf } from '../../kube/helm/release.ts';
import { type KubeObject, type Metadata, named, type Service, STATEFUL_SETS } from '../../kube/objects.ts';
import { unreadyWorkloads, waitForWorkloads } from '../../kube/rollout.ts';
import { count } from '../../preflight/check.ts';
import type { Settings } from '../../settings/table.ts';
import { REPAIR } from '../addon.ts';
import { ENDPOINTS, STACK } from './names.ts';
import { monitoringClaims } from './storage.ts';

const QUERY_TIMEOUT_MS = 10_000;
const ASK_EVERY_MS = 1_000;

type Sample = { metric: { job?: string }; value: [number, string] };
type Targets = { live: number; down: string[] } | { problem: string };

/** The StatefulSets that the operator creates for a release's objects. Helm does not track them. */
export function operatorWorkloads(objects: KubeObject[]): KubeObject[] {
  return objects
    .filter(({ kind }) => kind === 'Prometheus' || kind === 'Alertmanager')
    .map(({ kind, metadata }) => named(STATEFUL_SETS, `${kind.toLowerCase()}-${metadata.name}`, metadata.namespace));
}

function findService(objects: KubeObject[], name: string): (Metadata & { port: unknown }) | undefined {
  const service = objects.find(({ kind, metadata }) => kind === 'Service' && metadata.name === name);
  return service && { ...service.metadata, port: (service as Service).spec?.ports?.[0]?.port };
}

/** Queries through the API server's proxy. Returns undefined if the release has no Prometheus. */
export async function queryPrometheus(kube: Kube, objects: KubeObject[], query: string): Promise<Sample[] | undefined> {
  const service = findService(objects, ENDPOINTS.prometheus.service);
  if (!service) return undefined;
  const server = objects.find(({ kind }) => kind === 'Prometheus');
  const prefix = String(valueAt(server, 'spec', 'routePrefix') ?? '').replace(/\/$/, '');
  const { namespace, name, port } = service;
  const { data } = await kube.request<{ data: { result: Sample[] } }>({
    path: `/api/v1/namespaces/${namespace}/services/${name}:${port}/proxy${prefix}/api/v1/query`,
    query: { query },
    noRetry: true,
    signal: withTimeout(QUERY_TIMEOUT_MS, kube.signal),
  });
  return data.result;
}

/** Which targets are up. Undefined if the release has no Prometheus. */
async function queryTargets(kube: Kube, objects: KubeObject[]): Promise<Targets | undefined> {
  try {
    const samples = await queryPrometheus(kube, objects, 'up');
    if (!samples) return undefined;
    const down = samples.filter(({ value }) => value[1] !== '1');
    const live = samples.length - down.length;
    if (live === 0) return { problem: 'Prometheus has no live target' };
    return { live, down: [...new Set(down.map(({ metric }) => metric.job ?? 'unnamed'))] };
  } catch (error) {
    kube.signal?.throwIfAborted();
    return { problem: `Prometheus does not respond: ${error instanceof ApiError ? error.detail : messageOf(error)}` };
  }
}

export function verifyStep(cluster: Cluster, namespace: string): Step {
  const readRelease = async (signal: AbortSignal) => {
    const kube = await cluster.kube(signal);
    const release = await findRelease(kube, { name: STACK, namespace });
    return { kube, objects: release?.scope ? manifestOf(release) : [] };
  };
  return {
    id: 'component.verify',
    title: 'Check that Prometheus collects metrics',
    bookkeeping: true,
    timeoutMs: RELEASE_TIMEOUT_MS,
    async inspect({ signal }) {
      const { kube, objects } = await readRelease(signal);
      const targets = await queryTargets(kube, objects);
      if (!targets) return { skip: 'Slipway did not install Prometheus' };
      return doneIf('live' in targets && (await unreadyWorkloads(kube, operatorWorkloads(objects))).length === 0);
    },
    async apply(context) {
      const { kube, objects } = await readRelease(context.signal);
      await waitForWorkloads(kube, operatorWorkloads(objects), context);
      const isLive = async (): Promise<boolean> => {
        const targets = await queryTargets(kube, objects);
        if (!targets || 'live' in targets) return true;
        context.progress(targets.problem);
        return false;
      };
      await pollUntil(isLive, context.signal, ASK_EVERY_MS);
    },
  };
}

export async function targetFindings(kube: Kube, objects: KubeObject[]): Promise<Finding[]> {
  const id = 'monitoring.targets';
  const targets = await queryTargets(kube, objects);
  if (!targets) return [];
  if ('problem' in targets) return [fail(id, `${targets.problem}.`, REPAIR)];
  if (targets.down.length === 0) return [pass(id, `Every Prometheus target is up (${targets.live}).`)];
  return [warn(id, `Prometheus cannot scrape ${targets.down.join(', ')}.`, 'See the Targets page of Prometheus.')];
}

/** The final lines of an install: the state of monitoring, or that it is off and its volumes were kept. */
export async function monitoringSummary(kube: Kube, settings: Settings): Promise<string[]> {
  const namespace = settings.monitoringNamespace;
  const [release, claims] = await Promise.all([
    findRelease(kube, { name: STACK, namespace }),
    monitoringClaims(kube, namespace),
  ]);
  if (!release) {
    if (claims.length === 0) return [];
    return [`Monitoring is off. Its volumes are kept as PVCs in ${namespace}, and --monitoring reuses them.`];
  }
  if (!release.scope) return [];

  const targets = await queryTargets(kube, manifestOf(release));
  const lines = [];
  if (targets) {
    const state = 'live' in targets ? `Prometheus has ${count(targets.live, 'live target')}` : targets.problem;
    lines.push(`Monitoring is in ${namespace}. ${state}.`);
  }
  if (settings.agent && !settings.autoInstall) lines.push(await whatPipeOpsGets(kube, settings));
  return lines;
}

async function whatPipeOpsGets(kube: Kube, { namespace }: Settings): Promise<string> {
  return reportsMonitoring(await readAgent(kube, namespace))
    ? "The agent sends PipeOps the monitoring addresses, but not Grafana's password."
    : 'This monitoring is not reported to PipeOps, so the PipeOps dashboard shows no metrics or logs from it. --report-monitoring turns that on.';
}
