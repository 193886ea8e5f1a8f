import { type Finding, fail, pass, warn } from '../engine/findings.ts';
import type { Kube } from '../kube/client.ts';
import { hasStatus } from '../kube/connection.ts';
import { isDefaultClass, STORAGE_CLASSES } from '../kube/resources.ts';
import type { Settings } from '../settings/table.ts';
import { monitoringClaims } from './monitoring/claims.ts';

const CHECK = 'cluster.storage';

/** Whether the monitoring that is about to be installed will get its volumes. */
export async function checkStorage(kube: Kube, settings: Settings): Promise<Finding[]> {
  if (!settings.monitoringPersistence) return [];
  const { monitoringNamespace: namespace, monitoringStorageClass: wanted } = settings;
  const claims = await monitoringClaims(kube, namespace);
  const other = wanted && claims.find(({ spec }) => spec?.storageClassName && spec.storageClassName !== wanted);
  if (other) {
    const message = `Claim ${other.metadata.name} is of class ${other.spec?.storageClassName}, and cannot become ${wanted}.`;
    return [fail(CHECK, message, 'Keep that class, or turn monitoring off and delete its claims first.')];
  }
  if (claims.length > 0 && claims.every(({ status }) => status?.phase === 'Bound'))
    return [pass(CHECK, 'Monitoring has its volumes.')];
  return [await checkClass(kube, wanted)];
}

async function checkClass(kube: Kube, wanted: string | undefined): Promise<Finding> {
  const what = wanted ? `storage class ${wanted}` : 'default storage class';
  const listed = await kube.list(STORAGE_CLASSES).catch((error) => {
    if (!hasStatus(error, 403)) throw error;
  });
  if (!listed) return warn(CHECK, 'This user may not list storage classes.', `Make sure that there is a ${what}.`);
  const usable = listed.find((each) => (wanted ? each.metadata.name === wanted : isDefaultClass(each)));
  if (usable) return pass(CHECK, `Monitoring's volumes come from the storage class ${usable.metadata.name}.`);
  const choice =
    listed.length > 0
      ? `Choose one with --monitoring-storage-class (${listed.map(({ metadata }) => metadata.name).join(', ')})`
      : 'Install a volume provisioner';
  return fail(
    CHECK,
    `Monitoring needs volumes, and the cluster has no ${what}.`,
    `${choice}, or go without volumes with --no-monitoring-persistence.`,
  );
}
