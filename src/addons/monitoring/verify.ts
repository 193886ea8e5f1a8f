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
import { REPAIR } from '../addon.ts';
import { ENDPOINTS, STACK } from './names.ts';

const QUERY_TIMEOUT_MS = 10_000;
const ASK_EVERY_MS = 1_000;

type Targets = { live: number; down: string[] } | { problem: string };

/** The StatefulSets that the operator makes for a release's objects, of which Helm knows nothing. */
export function operatorWorkloads(objects: KubeObject[]): KubeObject[] {
  return objects
    .filter(({ kind }) => kind === 'Prometheus' || kind === 'Alertmanager')
    .map(({ kind, metadata }) => named(STATEFUL_SETS, `${kind.toLowerCase()}-${metadata.name}`, metadata.namespace));
}

export function findService(objects: KubeObject[], name: string): (Metadata & { port: unknown }) | undefined {
  const service = objects.find(({ kind, metadata }) => kind === 'Service' && metadata.name === name) as
    | Service
    | undefined;
  return service && { ...service.metadata, port: service.spec?.ports?.[0]?.port };
}

/** Asks Prometheus, through the API server's proxy, which targets are up. Undefined if the release has no Prometheus. */
export async function queryTargets(kube: Kube, objects: KubeObject[]): Promise<Targets | undefined> {
  const service = findService(objects, ENDPOINTS.prometheus.service);
  if (!service) return undefined;
  const server = objects.find(({ kind }) => kind === 'Prometheus');
  const prefix = String(valueAt(server, 'spec', 'routePrefix') ?? '').replace(/\/$/, '');
  const { namespace, name, port } = service;
  const signal = withTimeout(QUERY_TIMEOUT_MS, kube.signal);
  try {
    const { data } = await kube.request<{ data: { result: { metric: { job?: string }; value: [number, string] }[] } }>({
      path: `/api/v1/namespaces/${namespace}/services/${name}:${port}/proxy${prefix}/api/v1/query`,
      query: { query: 'up' },
      noRetry: true,
      signal,
    });
    const down = data.result.filter(({ value }) => value[1] !== '1');
    const live = data.result.length - down.length;
    if (live === 0) return { problem: 'Prometheus has no live target' };
    return { live, down: [...new Set(down.map(({ metric }) => metric.job ?? 'unnamed'))] };
  } catch (error) {
    kube.signal?.throwIfAborted();
    return { problem: `Prometheus does not answer: ${error instanceof ApiError ? error.detail : messageOf(error)}` };
  }
}

export function verifyStep(cluster: Cluster, namespace: string): Step {
  const look = async (signal: AbortSignal) => {
    const kube = await cluster.kube(signal);
    const release = await findRelease(kube, { name: STACK, namespace });
    return { kube, objects: release?.scope ? manifestOf(release) : [] };
  };
  return {
    id: 'component.verify',
    title: 'Check that Prometheus collects metrics',
    timeoutMs: RELEASE_TIMEOUT_MS,
    async inspect({ signal }) {
      const { kube, objects } = await look(signal);
      const targets = await queryTargets(kube, objects);
      if (!targets) return { skip: 'Slipway installed no Prometheus' };
      return doneIf('live' in targets && (await unreadyWorkloads(kube, operatorWorkloads(objects))).length === 0);
    },
    async apply(context) {
      const { kube, objects } = await look(context.signal);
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
