// Data that an uninstall kept inside a cluster that was not deleted.

import { monitoringClaims } from '../addons/monitoring/storage.ts';
import { identityMaps } from '../agent/identity.ts';
import { type Activity, doneIf, type Step } from '../engine/plan.ts';
import { removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { VOLUMES } from '../kube/objects.ts';
import type { Settings } from '../settings/table.ts';
import { portable, retain } from './volumes.ts';

/** This entry is in the cluster's receipt from an uninstall that kept data there until the next install. */
export const KEPT_IN_CLUSTER = { kind: 'kept-data', id: 'app', scope: 'app' } as const;

export async function hasKeptData(cluster: Cluster): Promise<boolean> {
  return !!(await cluster.receipt()).find(KEPT_IN_CLUSTER.kind, KEPT_IN_CLUSTER.id);
}

/** Workloads find the kept objects by name. With --fresh those names are freed, but no data is deleted. */
export function resumeInClusterStep(cluster: Cluster, settings: Settings): Step {
  return {
    id: 'data.resume',
    title: settings.fresh ? 'Move aside the kept volumes and identity' : 'Reuse the kept volumes and identity',
    inspect: async () => doneIf(!(await hasKeptData(cluster))),
    async apply({ signal, warn }) {
      if (settings.fresh) await setAside(await cluster.kube(signal), settings, warn);
      await (await cluster.receipt()).forget(KEPT_IN_CLUSTER.kind, KEPT_IN_CLUSTER.id);
    },
  };
}

async function setAside(kube: Kube, settings: Settings, warn: Activity['warn']): Promise<void> {
  const claims = await monitoringClaims(kube, settings.monitoringNamespace);
  for (const { metadata, spec } of claims) {
    const volume = spec?.volumeName && (await kube.get(VOLUMES, spec.volumeName));
    if (!volume) continue;
    await retain(kube, volume);
    warn('volumes.released', `The data of ${metadata.name} is kept in the released PV ${volume.metadata.name}.`);
  }
  const identities = await identityMaps(kube, settings.namespace);
  for (const identity of identities) {
    const { name, namespace } = identity.metadata;
    await kube.apply({ ...portable(identity), metadata: { name: `${name}-set-aside`, namespace } });
  }
  await removeAll(kube, [...claims, ...identities]);
}
