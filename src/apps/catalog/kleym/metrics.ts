import { type Finding, fail, pass, warn } from '../../../engine/findings.ts';
import { valueAt } from '../../../engine/values.ts';
import type { Kube } from '../../../kube/client.ts';
import { type KubeObject, named } from '../../../kube/objects.ts';
import { CLUSTER_ROLE_BINDINGS, SERVICE_ACCOUNTS } from '../../../kube/resources.ts';
import type { Kleym } from './inputs.ts';

const MONITORING = 'monitoring.coreos.com/v1';

function accountOf({ prometheusAccount = 'monitoring/prometheus' }: Kleym): { namespace: string; name: string } {
  const [namespace = '', name = ''] = prometheusAccount.split('/');
  return { namespace, name };
}

/** That of the cluster's Prometheus, if there is just one. */
export async function detectAccount(kube: Kube): Promise<string | undefined> {
  const [only, second] = await kube.list<KubeObject>({ apiVersion: MONITORING, kind: 'Prometheus' });
  if (!only || second) return undefined;
  return `${only.metadata.namespace}/${valueAt(only, 'spec', 'serviceAccountName') ?? 'default'}`;
}

/** The metrics endpoint refuses whoever lacks this role. */
export function readerBinding(values: Kleym): KubeObject {
  return {
    ...named(CLUSTER_ROLE_BINDINGS, 'prometheus-kleym-metrics-reader'),
    roleRef: { apiGroup: 'rbac.authorization.k8s.io', kind: 'ClusterRole', name: 'kleym-metrics-reader' },
    subjects: [{ kind: 'ServiceAccount', ...accountOf(values) }],
  };
}

export async function checkMetrics(values: Kleym, kube: Kube): Promise<Finding> {
  const id = 'metrics';
  if (!(await kube.endpoint({ apiVersion: MONITORING, kind: 'ServiceMonitor' }))) {
    const fix =
      'Install the Prometheus operator, as `slipway install --monitoring` does, or give --set service-monitor=false.';
    return fail(id, 'The cluster has no ServiceMonitor CRD.', fix);
  }
  const { namespace, name } = accountOf(values);
  if (await kube.get(SERVICE_ACCOUNTS, name, namespace)) return pass(id, `${namespace}/${name} may read the metrics.`);
  const fix = "Give Prometheus's own with --set prometheus-account=NAMESPACE/NAME.";
  return warn(id, `There is no ServiceAccount ${namespace}/${name}, so scrapes will be refused.`, fix);
}
