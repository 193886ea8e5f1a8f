import type { V1PodTemplateSpec } from '@kubernetes/client-node';
import { withTimeout } from '../engine/async.ts';
import { FIELD_MANAGER, type Kube, unlessForbidden } from './client.ts';
import { ApiError } from './connection.ts';
import { isTrue, type KubeObject, PODS, SERVICES, selector } from './objects.ts';
import { troubleOf } from './pod-trouble.ts';

/** The API server waits 10 s for a webhook that does not respond, unless the webhook sets a longer timeout. */
const ANSWER_MS = 12_000;

export interface Refusal {
  /** `limit` is Pod Security, a quota or a LimitRange. `policy` is a denial by a webhook or an admission policy. */
  by: 'limit' | 'policy' | 'dead-webhook' | 'starting-webhook' | 'silence';
  message: string;
}

const REFUSERS: [Refusal['by'], RegExp][] = [
  ['dead-webhook', /failed calling webhook/],
  ['policy', /denied the request|ValidatingAdmissionPolicy/],
  ['limit', /violates PodSecurity|(exceeded|failed) quota|m(ax|in)imum \S+ usage per|limit to request ratio/],
];

export const refuserIn = (message: string): Refusal['by'] | undefined =>
  REFUSERS.find(([, pattern]) => pattern.test(message))?.[0];

/** Whether the webhook that is named in an error message has a pod that is still starting. */
async function isStarting(kube: Kube, message: string): Promise<boolean> {
  const [, name, namespace] = /https:\/\/([\w-]+)\.([\w-]+)\.svc\b/.exec(message) ?? [];
  const labels = name && (await kube.get(SERVICES, name, namespace))?.spec?.selector;
  const pods = labels ? await kube.list(PODS, { namespace, labels: selector(labels) }) : [];
  return pods.some((pod) => !isTrue(pod, 'Ready') && !pod.metadata.deletionTimestamp && !troubleOf(pod));
}

/**
 * Applies an object as a server-side dry run, and returns the admission error if there is one. Other API errors, such
 * as missing RBAC permissions, are ignored.
 */
export async function dryRunAdmission(kube: Kube, object: KubeObject): Promise<Refusal | undefined> {
  const { namespace, name } = object.metadata;
  const signal = withTimeout(ANSWER_MS, kube.signal);
  try {
    await kube.request({
      method: 'PATCH',
      path: (await kube.pathOf(object, namespace, name)) ?? '',
      query: { dryRun: 'All', fieldManager: FIELD_MANAGER, force: 'true' },
      contentType: 'application/apply-patch+yaml',
      body: object,
      noRetry: true,
      signal,
    });
    return undefined;
  } catch (error) {
    kube.signal?.throwIfAborted();
    if (signal.aborted) return { by: 'silence', message: `There was no response within ${ANSWER_MS / 1000} s.` };
    if (!(error instanceof ApiError)) throw error;
    const by = refuserIn(error.detail);
    const isLate = by === 'dead-webhook' && (await unlessForbidden(isStarting(kube, error.detail)));
    return by && { by: isLate ? 'starting-webhook' : by, message: error.detail };
  }
}

/** Builds the pod that a workload would create, for use in a dry run. */
export function podOf(workload: KubeObject): KubeObject {
  const { template, volumeClaimTemplates = [] } = workload.spec as {
    template: V1PodTemplateSpec;
    volumeClaimTemplates?: KubeObject[];
  };
  const claims = volumeClaimTemplates.map(({ metadata: { name } }) => ({
    name,
    persistentVolumeClaim: { claimName: name },
  }));
  const { name, namespace } = workload.metadata;
  const { labels, annotations } = template.metadata ?? {};
  return {
    ...PODS,
    metadata: { name: `${name}-dry-run`, namespace, labels, annotations },
    spec: { ...template.spec, volumes: [...(template.spec?.volumes ?? []), ...claims] },
  };
}
