// The agent reports the monitoring addresses to PipeOps only while its auto-install is on, but auto-install exposes and
// replaces components. Auto-install first creates the monitoring namespace, and stops if that request is denied. This
// admission policy denies that request.

import { AGENT_NAMESPACES } from '../addons/addon.ts';
import { explained, pollUntil } from '../engine/async.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import { applyAll, readAll, removeAll } from '../kube/apply.ts';
import { type Kube, unlessForbidden } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { hasStatus } from '../kube/connection.ts';
import {
  ADMISSION_POLICIES,
  ADMISSION_POLICY_BINDINGS,
  type KubeObject,
  NAMESPACES,
  named,
  OURS,
  PODS,
} from '../kube/objects.ts';
import { waitFor } from '../kube/watch.ts';
import { AGENT, type AgentSpec, REPORTS_MONITORING } from './manifests.ts';

export const GUARD = `${AGENT}-no-auto-install`;
const GUARD_NAMES = [named(ADMISSION_POLICY_BINDINGS, GUARD), named(ADMISSION_POLICIES, GUARD)];
/** A dry run with this label is also denied, which shows that the policy is enforced. */
const PROBE = 'slipway/policy-check';
const { monitoring } = AGENT_NAMESPACES;

export function guardObjects({ namespace, reportsMonitoring }: AgentSpec): KubeObject[] {
  if (!reportsMonitoring) return [];
  const metadata = { name: GUARD, labels: OURS };
  const creating = (group: string, resource: string): object => ({
    apiGroups: [group],
    apiVersions: ['*'],
    operations: ['CREATE'],
    resources: [resource],
  });
  const isAgent = `request.userInfo.username == 'system:serviceaccount:${namespace}:${AGENT}'`;
  const isProbe = `has(object.metadata.labels) && '${PROBE}' in object.metadata.labels`;
  const policy = {
    failurePolicy: 'Fail',
    // Ingresses are also denied, in case a later agent version creates its objects in another order.
    matchConstraints: { resourceRules: [creating('', 'namespaces'), creating('networking.k8s.io', 'ingresses')] },
    matchConditions: [{ name: 'agent', expression: `${isAgent} || ${isProbe}` }],
    validations: [
      {
        expression: `(request.kind.kind == 'Namespace' ? request.name : request.namespace) != '${monitoring}'`,
        message: 'Slipway installs monitoring in this cluster, and the agent only reports it',
        reason: 'Forbidden',
      },
    ],
  };
  return [
    { ...ADMISSION_POLICIES, metadata, spec: policy },
    { ...ADMISSION_POLICY_BINDINGS, metadata, spec: { policyName: GUARD, validationActions: ['Deny'] } },
  ];
}

/** ValidatingAdmissionPolicy is available from Kubernetes 1.30. */
export async function canGuard(kube: Kube): Promise<boolean> {
  return Bun.semver.order((await kube.version()).replace(/[-+].*/, ''), '1.30.0') >= 0;
}

/** Returns only when the API server enforces the policy, which is shortly after the policy is stored. */
export async function enforceGuard(kube: Kube, spec: AgentSpec, signal: AbortSignal): Promise<void> {
  if (!spec.reportsMonitoring) return;
  await applyAll(kube, guardObjects(spec));
  const body = { ...NAMESPACES, metadata: { name: monitoring, labels: { [PROBE]: 'true' } } };
  const isDenied = (): Promise<boolean> =>
    kube.request({ method: 'POST', path: '/api/v1/namespaces', query: { dryRun: 'All' }, body }).then(
      () => false,
      (error) => {
        if (hasStatus(error, 409)) return false;
        if (hasStatus(error, 403) && error.detail.includes(GUARD)) return true;
        throw error;
      },
    );
  await explained(
    pollUntil(isDenied, signal),
    signal,
    () => `The API server does not enforce the admission policy ${GUARD}`,
  );
}

/** Removes the policy when the agent no longer reports monitoring, after the last pod that it restricts has stopped. */
export function removeGuardStep(cluster: Cluster, namespace: string): Step {
  return {
    id: 'agent.policy',
    title: `Remove the admission policy ${GUARD}`,
    inspect: async ({ signal }) => doneIf((await guardInForce(await cluster.kube(signal))).length === 0),
    async apply({ signal }) {
      const kube = await cluster.kube(signal);
      await waitFor(
        kube,
        PODS,
        { namespace },
        (pods) => !pods.some((pod) => pod.metadata.annotations?.[REPORTS_MONITORING]),
      );
      await removeAll(kube, GUARD_NAMES);
    },
  };
}

/** A user without RBAC permission to read policies cannot have created one. */
export async function guardInForce(kube: Kube): Promise<KubeObject[]> {
  return (await unlessForbidden(readAll(kube, GUARD_NAMES))) ?? [];
}
