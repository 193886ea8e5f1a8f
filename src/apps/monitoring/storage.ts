import { type Finding, fail } from '../../engine/findings.ts';
import type { Kube } from '../../kube/client.ts';
import { type Values, valueAt } from '../../kube/helm/release.ts';
import { CLAIMS, STATEFUL_SETS, STORAGE_CLASSES } from '../../kube/resources.ts';
import { waitUntilGone } from '../../kube/watch.ts';
import type { Settings } from '../../settings/table.ts';
import type { Profile } from '../components/component.ts';
import { CLAIM_NAMES } from './names.ts';
import { askedSize, SIZES, type Size, type Volumes } from './sizes.ts';

const CHECK = 'monitoring.storage';
const PROMETHEUS_VOLUME = 'prometheus.prometheusSpec.storageSpec.volumeClaimTemplate.spec.resources.requests.storage';

/** Volumes keep the size that they were made with, and a cluster that shrinks does not shorten their retention. */
export async function storageProfile(
  kube: Kube,
  settings: Settings,
  size: Size,
  usersValues: Values,
): Promise<Pick<Profile, 'volumes' | 'retentionDays'>> {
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
      // The template is immutable even when its claim has been enlarged.
      loki: loki?.spec?.volumeClaimTemplates?.[0]?.spec?.resources?.requests?.storage ?? sizeOf('loki'),
    },
  };
}

/** Kubernetes cannot add a volume to a StatefulSet or take one away. Its claim outlives it. */
export async function makeWayForLoki(kube: Kube, namespace: string, persistent: boolean): Promise<void> {
  const set = await kube.get(STATEFUL_SETS, 'loki', namespace);
  if (!set || !!set.spec?.volumeClaimTemplates?.length === persistent) return;
  if (set.spec?.persistentVolumeClaimRetentionPolicy?.whenDeleted === 'Delete') return;
  await kube.remove(set);
  await waitUntilGone(kube, set);
}

/** A failure, if monitoring needs a new volume that nothing would provide. */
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
  if (claims.length > 0 && claims.every(({ status }) => status?.phase === 'Bound')) return [];

  const classes = (await kube.list(STORAGE_CLASSES)).map(({ metadata }) => metadata);
  const usable = classes.some(({ name, annotations }) =>
    wanted ? name === wanted : annotations?.['storageclass.kubernetes.io/is-default-class'] === 'true',
  );
  if (usable) return [];
  const choice =
    classes.length > 0
      ? `Choose one with --monitoring-storage-class (${classes.map(({ name }) => name).join(', ')})`
      : 'Install a volume provisioner';
  return [
    fail(
      CHECK,
      `Monitoring needs volumes, and the cluster has no ${wanted ? `storage class ${wanted}` : 'default storage class'}.`,
      `${choice}, or go without volumes with --no-monitoring-persistence.`,
    ),
  ];
}
