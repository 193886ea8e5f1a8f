import { minorOf } from '../download/versions.ts';
import { withTimeout } from '../engine/async.ts';
import { codeOf, toSlipwayError, withEvidence } from '../engine/errors.ts';
import { type Finding, fail, pass } from '../engine/findings.ts';
import { isAllowed, type Kube, type Right, USE_ADMIN } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { hasStatus } from '../kube/connection.ts';
import type { Settings } from '../settings/table.ts';
import { waive } from './check.ts';

const ANSWER_MS = 15_000;
/** Server-side apply with strict field validation is enabled by default from this minor version. */
const OLDEST_MINOR = 25;
const RBAC = 'rbac.authorization.k8s.io';

/** Checks a cluster that Slipway did not create, with one round of parallel requests. */
export async function checkCluster(cluster: Cluster, settings: Settings, signal: AbortSignal): Promise<Finding[]> {
  const deadline = withTimeout(ANSWER_MS, signal);
  try {
    const kube = await cluster.kubeWithoutUid(deadline);
    const findings = await Promise.all([version(kube), rights(kube, settings)]);
    const { server, context } = kube.connection;
    return waive([pass('cluster.reachable', `Context ${context} is reachable at ${server}.`), ...findings], settings);
  } catch (error) {
    signal.throwIfAborted();
    if (deadline.aborted) {
      const fix = 'Check that the cluster is running and can be reached from here.';
      return [fail('cluster.reachable', `The Kubernetes API did not respond within ${ANSWER_MS / 1000} s.`, fix)];
    }
    return [failureOf('cluster.reachable', error)];
  }
}

/** Returns a finding if the error means that a cluster cannot be reached or read, and undefined for any other error. */
export function accessFailure(error: unknown): Finding | undefined {
  if (hasStatus(error, 403)) return { ...failureOf('cluster.rights', error), fix: USE_ADMIN };
  const isOutOfReach = ['cluster-unreachable', 'cluster-unauthorized'].includes(codeOf(error) ?? '');
  return isOutOfReach ? failureOf('cluster.reachable', error) : undefined;
}

function failureOf(id: string, error: unknown): Finding {
  const failure = toSlipwayError(error);
  return fail(id, withEvidence(failure), failure.fix);
}

async function version(kube: Kube): Promise<Finding> {
  const found = await kube.version();
  return minorOf(found) < OLDEST_MINOR
    ? fail('cluster.version', `Kubernetes ${found} is older than 1.${OLDEST_MINOR}.`, 'Upgrade the cluster.')
    : pass('cluster.version', `Kubernetes ${found}.`);
}

function neededPermissions({ agent, namespace }: Settings): Right[] {
  // Server-side apply is a patch, which also needs the permission to create.
  const apply = (resource: string, where: Partial<Right> = {}): Right[] =>
    ['create', 'patch'].map((verb) => ({ verb, resource, ...where }));
  const forRecords = [
    { verb: 'get', resource: 'namespaces', namespace: 'kube-system' },
    { verb: 'create', resource: 'leases', group: 'coordination.k8s.io', namespace: 'kube-system' },
    ...apply('configmaps', { namespace: 'kube-system' }),
    ...apply('namespaces'),
  ];
  const forAgent = [
    ...['secrets', 'configmaps', 'serviceaccounts'].flatMap((resource) => apply(resource, { namespace })),
    ...apply('deployments', { group: 'apps', namespace }),
    ...['clusterroles', 'clusterrolebindings'].flatMap((resource) => apply(resource, { group: RBAC })),
    ...['bind', 'escalate'].map((verb) => ({ verb, resource: 'clusterroles', group: RBAC })),
  ];
  return agent ? [...forRecords, ...forAgent] : forRecords;
}

async function rights(kube: Kube, settings: Settings): Promise<Finding> {
  // For a cluster admin, a single access review is enough.
  const needed = (await isAllowed(kube, { verb: '*', resource: '*', group: '*' })) ? [] : neededPermissions(settings);
  const answers = await Promise.all(needed.map((right) => isAllowed(kube, right)));
  const denied = Map.groupBy(
    needed.filter((_, index) => !answers[index]),
    ({ resource, namespace }) => (namespace ? `${resource} in ${namespace}` : resource),
  );
  if (denied.size === 0) return pass('cluster.rights', 'This user has the RBAC permissions that the install needs.');
  const lacks = [...denied].map(([what, each]) => `${each.map(({ verb }) => verb).join(', ')} on ${what}`);
  return fail('cluster.rights', `This user does not have these RBAC permissions: ${lacks.join('; ')}.`, USE_ADMIN);
}
