import { SlipwayError } from '../../engine/errors.ts';
import { type Finding, fail, isWaived, pass, warn } from '../../engine/findings.ts';
import { type Values, valueAt } from '../../engine/values.ts';
import { type Kube, unlessForbidden } from '../../kube/client.ts';
import { CLAIMS, type Claim, isDefaultClass, STATEFUL_SETS, STORAGE_CLASSES } from '../../kube/objects.ts';
import type { Settings } from '../../settings/table.ts';
import type { AddonContext } from '../addon.ts';
import { CLAIM_NAMES } from './names.ts';
import { askedSize, SIZES, type Volumes } from './sizes.ts';

const PROMETHEUS_VOLUME = 'prometheus.prometheusSpec.storageSpec.volumeClaimTemplate.spec.resources.requests.storage';

/** Volumes keep the size that they were created with, and retention is not shortened when the cluster shrinks. */
export async function readStorage(
  kube: Kube,
  { settings, size }: AddonContext,
  usersValues: Values,
): Promise<Partial<AddonContext>> {
  const namespace = settings.monitoringNamespace;
  const [claims, loki] = await Promise.all([
    kube.list(CLAIMS, { namespace }),
    kube.get(STATEFUL_SETS, 'loki', namespace),
  ]);
  const sizeOf = (volume: keyof Volumes): string | undefined =>
    claims.find(({ metadata }) => metadata.name === CLAIM_NAMES[volume])?.spec?.resources?.requests?.storage;
  const madeFor = askedSize(settings)
    ? undefined
    : Object.values(SIZES).find(({ volumes }) => volumes.prometheus === sizeOf('prometheus'));
  return {
    retentionDays: Math.max(SIZES[size].retentionDays, madeFor?.retentionDays ?? 0),
    volumes: {
      prometheus: valueAt(usersValues, ...PROMETHEUS_VOLUME.split('.'))?.toString() ?? sizeOf('prometheus'),
      alertmanager: sizeOf('alertmanager'),
      grafana: sizeOf('grafana'),
      // The template is immutable, even after its PVC has been expanded.
      loki: loki?.spec?.volumeClaimTemplates?.[0]?.spec?.resources?.requests?.storage ?? sizeOf('loki'),
    },
  };
}

export async function monitoringClaims(kube: Kube, namespace: string): Promise<Claim[]> {
  const names = Object.values(CLAIM_NAMES);
  return (await kube.list(CLAIMS, { namespace })).filter(({ metadata }) => names.includes(metadata.name));
}

const CHECK = 'cluster.storage';

/** Whether the monitoring that is about to be installed will get its volumes. */
export async function checkStorage(kube: Kube, settings: Settings): Promise<Finding[]> {
  if (!settings.monitoringPersistence) return [];
  const { monitoringNamespace: namespace, monitoringStorageClass: wanted } = settings;
  const claims = await monitoringClaims(kube, namespace);
  const other = wanted && claims.find(({ spec }) => spec?.storageClassName && spec.storageClassName !== wanted);
  if (other) {
    const message = `PVC ${other.metadata.name} has the storage class ${other.spec?.storageClassName}, which cannot be changed to ${wanted}.`;
    return [fail(CHECK, message, 'Keep that class, or turn monitoring off and delete its PVCs first.')];
  }
  if (claims.length > 0 && claims.every(({ status }) => status?.phase === 'Bound'))
    return [pass(CHECK, 'The PVCs of monitoring are bound.')];
  return [await checkClass(kube, wanted)];
}

/**
 * This checks a cluster that could not be checked before it was created. Without storage, its PVCs would stay Pending.
 */
export async function requireStorage(kube: Kube, settings: Settings): Promise<void> {
  const failure = (await checkStorage(kube, settings)).find(({ level }) => level === 'fail');
  if (failure && !isWaived(CHECK, settings))
    throw new SlipwayError('preflight-failed', failure.message, { fix: `${failure.fix} Then run the same command.` });
}

async function checkClass(kube: Kube, wanted: string | undefined): Promise<Finding> {
  const what = wanted ? `storage class ${wanted}` : 'default storage class';
  const listed = await unlessForbidden(kube.list(STORAGE_CLASSES));
  if (!listed)
    return warn(
      CHECK,
      'This user has no RBAC permission to list storage classes.',
      `Make sure that there is a ${what}.`,
    );
  const usable = listed.find((each) => (wanted ? each.metadata.name === wanted : isDefaultClass(each)));
  if (usable) return pass(CHECK, `Monitoring's volumes come from the storage class ${usable.metadata.name}.`);
  const choice =
    listed.length > 0
      ? `Choose one with --monitoring-storage-class (${listed.map(({ metadata }) => metadata.name).join(', ')})`
      : 'Install a volume provisioner';
  const fix = `${choice}, or pass --no-monitoring-persistence to run without volumes.`;
  return fail(CHECK, `Monitoring needs volumes, and the cluster has no ${what}.`, fix);
}
