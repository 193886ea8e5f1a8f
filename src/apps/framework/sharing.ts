// Who else lives in a namespace, or uses a CRD, that a purge would delete.

import { valueAt } from '../../engine/values.ts';
import { mapConcurrent } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import { contentsOf } from '../../kube/contents.ts';
import { describe, type KubeObject, type Resource } from '../../kube/objects.ts';
import { CLAIMS, DEPLOYMENTS, STATEFUL_SETS } from '../../kube/resources.ts';
import { APP_LABEL, isOwned, isRelease } from './inventory.ts';
import type { AppRecord } from './record.ts';
import type { AppDetails } from './record-format.ts';

export type Owner = Pick<AppRecord, 'owner' | 'details'>;
export type Neighbour = AppDetails & { name: string };

/** A chart may bundle these, and its CRDs then serve whichever installation comes later. */
const CONTROLLERS = [
  { group: /^argoproj\.io$/, deployment: /argo-?cd/ },
  { group: /(^|\.)cert-manager\.io$/, deployment: /cert-?manager/ },
];

export function isOwn(object: KubeObject, { owner, details }: Owner): boolean {
  const releases = details.inventory.filter(isRelease);
  return (
    isOwned(object, owner) ||
    releases.some(({ name, namespace }) => namespace === object.metadata.namespace && isOwned(object, owner, name))
  );
}

export function resourceOfCrd(crd: KubeObject): Resource {
  const spec = crd.spec as { group: string; names: { kind: string }; versions: { name: string; served: boolean }[] };
  return { apiVersion: `${spec.group}/${spec.versions.find(({ served }) => served)?.name}`, kind: spec.names.kind };
}

/** Another app, or a controller that is not the app's, that would lose its objects with the CRD. */
export async function userOfCrd(
  kube: Kube,
  crd: KubeObject,
  record: Owner,
  others: Neighbour[],
): Promise<string | undefined> {
  const { apiVersion, kind } = resourceOfCrd(crd);
  const [group = ''] = apiVersion.split('/');
  const app = others.find(({ inventory }) =>
    inventory.some((entry) => entry.kind === kind && entry.apiVersion.startsWith(`${group}/`)),
  );
  const controller = CONTROLLERS.find((each) => each.group.test(group));
  if (app || !controller) return app?.name;
  const running = (await kube.list<KubeObject>(DEPLOYMENTS)).find(
    (each) =>
      controller.deployment.test(`${each.metadata.name} ${each.metadata.labels?.['app.kubernetes.io/part-of']}`) &&
      !each.metadata.deletionTimestamp &&
      !isOwn(each, record),
  );
  return running && describe(running);
}

/** All that would go with a namespace: what is the app's, and what is someone else's. */
export async function residentsOf(
  kube: Kube,
  namespace: string,
  owner: string,
): Promise<{ own?: KubeObject[]; foreign?: KubeObject[] }> {
  const contents = (await contentsOf(kube, namespace)).filter(
    // OLM copies a cluster-wide operator's description into every namespace.
    ({ metadata }) => !metadata.labels?.['olm.copiedFrom'],
  );
  return Object.groupBy(contents, (object) => (isOwned(object, owner) ? 'own' : 'foreign'));
}

/** Once a StatefulSet is gone, nothing else tells its claims from someone else's. */
export async function markClaims(kube: Kube, record: Owner): Promise<void> {
  const holders = record.details.inventory.filter((entry) => isRelease(entry) || entry.kind === STATEFUL_SETS.kind);
  for (const namespace of new Set(holders.map((entry) => entry.namespace))) {
    const sets = (await kube.list<KubeObject>(STATEFUL_SETS, { namespace })).filter((set) => isOwn(set, record));
    const stems = sets.flatMap((set) =>
      ((valueAt(set, 'spec', 'volumeClaimTemplates') ?? []) as KubeObject[]).map(
        ({ metadata }) => `${metadata.name}-${set.metadata.name}`,
      ),
    );
    const claims = (await kube.list<KubeObject>(CLAIMS, { namespace })).filter(
      ({ metadata }) => stems.includes(metadata.name.replace(/-\d+$/, '')) && !metadata.labels?.[APP_LABEL],
    );
    await mapConcurrent(claims, (claim) => kube.patch(claim, { metadata: { labels: { [APP_LABEL]: record.owner } } }));
  }
}
