import { type Values, valueAt } from '../../engine/values.ts';
import type { Kube } from '../../kube/client.ts';
import { CLAIMS, STATEFUL_SETS } from '../../kube/resources.ts';
import { waitUntilGone } from '../../kube/watch.ts';
import type { Settings } from '../../settings/table.ts';
import type { Profile } from '../component.ts';
import { CLAIM_NAMES } from './names.ts';
import { askedSize, SIZES, type Size, type Volumes } from './sizes.ts';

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
