import { type Finding, fail, pass, warn } from '../../engine/findings.ts';
import type { Kube } from '../../kube/client.ts';
import { hasStatus } from '../../kube/connection.ts';
import { CLAIMS, STORAGE_CLASSES } from '../../kube/resources.ts';
import type { Settings } from '../../settings/table.ts';
import { CLAIM_NAMES } from '../monitoring/names.ts';

const CHECK = 'cluster.storage';
const DEFAULT_CLASS = [
  'storageclass.kubernetes.io/is-default-class',
  'storageclass.beta.kubernetes.io/is-default-class',
];

/** Whether the monitoring that is about to be installed will get its volumes. */
export async function checkStorage(kube: Kube, settings: Settings): Promise<Finding[]> {
  if (!settings.monitoringPersistence) return [];
  const { monitoringNamespace: namespace, monitoringStorageClass: wanted } = settings;
  const names = Object.values(CLAIM_NAMES);
  const claims = (await kube.list(CLAIMS, { namespace })).filter(({ metadata }) => names.includes(metadata.name));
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
  const classes = listed.map(({ metadata }) => metadata);
  const usable = classes.find(({ name, annotations }) =>
    wanted ? name === wanted : DEFAULT_CLASS.some((key) => annotations?.[key] === 'true'),
  );
  if (usable) return pass(CHECK, `Monitoring's volumes come from the storage class ${usable.name}.`);
  const choice =
    classes.length > 0
      ? `Choose one with --monitoring-storage-class (${classes.map(({ name }) => name).join(', ')})`
      : 'Install a volume provisioner';
  return fail(
    CHECK,
    `Monitoring needs volumes, and the cluster has no ${what}.`,
    `${choice}, or go without volumes with --no-monitoring-persistence.`,
  );
}
