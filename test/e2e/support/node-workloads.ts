import { type Host, waitFor } from '../../lab/index.ts';
import { claimSpec, idlePod, workspace } from './volumes.ts';

/** Creates on a node a StatefulSet with a volume, a pod with its own PVC and no controller, and a DaemonSet. */
export async function populate(server: Host, node: string) {
  const shop = workspace(server, 'shop');
  const workload = (app: string, spec: object, more = {}) => ({
    selector: { matchLabels: { app } },
    template: { metadata: { labels: { app } }, spec: idlePod(spec) },
    ...more,
  });
  // The affinity is only a preference, so that the pod can move when the node is removed.
  const preference = { matchExpressions: [{ key: 'kubernetes.io/hostname', operator: 'In', values: [node] }] };
  const affinity = { nodeAffinity: { preferredDuringSchedulingIgnoredDuringExecution: [{ weight: 100, preference }] } };
  const volumeClaimTemplates = [{ metadata: { name: 'data' }, spec: claimSpec }];
  await shop.apply('v1', 'Namespace', 'shop');
  await shop.apply('apps/v1', 'StatefulSet', 'db', workload('db', { affinity }, { volumeClaimTemplates }));
  await shop.apply('apps/v1', 'DaemonSet', 'logs', workload('logs', { volumes: [{ name: 'data', emptyDir: {} }] }));
  await shop.fill('uploads', { node });
  await shop.inPod('db-0', 'true');
  const nodeOfDatabase = () => shop.kubectl(['get', 'pod/db-0', '-ojsonpath={.spec.nodeName}']);
  await waitFor(async () => (await nodeOfDatabase()) === node);
  return { ...shop, nodeOfDatabase };
}
