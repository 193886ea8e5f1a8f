// Cleans up what remains in a cluster after the workloads are removed: data, CRDs and namespaces.

import { KEEP } from '../addons/monitoring/names.ts';
import { monitoringClaims } from '../addons/monitoring/storage.ts';
import type { AgentParts } from '../agent/handover.ts';
import { combine, doneIf, independent, parallel, type Removal, type Step } from '../engine/plan.ts';
import { hasKeptData } from '../kept-data/in-cluster.ts';
import { mapConcurrent, removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import { listReleases, type ReleaseName, SCOPE_LABEL } from '../kube/helm/release.ts';
import {
  CLAIMS,
  CRDS,
  describe,
  HELM_NAMESPACE,
  HELM_RELEASE,
  isOurs,
  type KubeObject,
  NAMESPACES,
  SECRETS,
  selector,
  VOLUMES,
} from '../kube/objects.ts';
import {
  describeSome,
  foreignIn,
  type Holder,
  type Owners,
  type OwnershipTest,
  prune,
  readHolder,
  readOwners,
  willBeDeleted,
} from '../kube/prune.ts';
import { waitUntilGone } from '../kube/watch.ts';
import { listed } from '../preflight/check.ts';
import type { Target } from '../target/target.ts';

const DATA_NAMES: Record<string, string> = {
  [CLAIMS.kind]: "monitoring's volumes",
  [SECRETS.kind]: "Grafana's password",
};
const SYSTEM_NAMESPACE = /^(default|kube-.*)$/;

/** The workloads that are being removed. They determine which of the remaining objects belong to Slipway. */
interface RemovalSet {
  agent: AgentParts;
  /** The PipeOps installer set up the agent, so its objects have none of Slipway's labels. */
  adopted: boolean;
  releases: ReleaseName[];
}

interface Leftovers {
  /**
   * From the monitoring namespace: the PVCs with monitoring's names, their owners, their Secrets, and all Helm
   * releases.
   */
  claims: KubeObject[];
  owners: Owners;
  secrets: KubeObject[];
  releases: ReleaseName[];
  /** An earlier uninstall kept the data. */
  wasKept: boolean;
  /** The CRDs and namespaces that Slipway or the PipeOps installer created. */
  holders: Holder[];
}

/** Both the lists that the user sees and the steps are built from this value, so they cannot disagree. */
interface Cleanup {
  data: KubeObject[];
  /** A CRD or namespace is deleted only if it has no foreign objects. */
  holders: { object: KubeObject; foreign: KubeObject[] }[];
  goes: OwnershipTest;
}

export async function leftoverRemoval({ cluster, settings }: Target, kube: Kube, set: RemovalSet): Promise<Removal> {
  const namespace = settings.monitoringNamespace;
  const names = settings.keepData ? [] : [...new Set([settings.namespace, namespace])];
  const [claims, secrets, releases, wasKept, crds, namespaces] = await Promise.all([
    monitoringClaims(kube, namespace),
    kube.list(SECRETS, { namespace, labels: selector(KEEP) }),
    listReleases(kube, namespace),
    hasKeptData(cluster),
    kube.list<KubeObject>(CRDS, { labels: `${SCOPE_LABEL}=app` }),
    mapConcurrent(names, async (name) => (!SYSTEM_NAMESPACE.test(name) && (await kube.get(NAMESPACES, name))) || []),
  ]);
  const { ours = [], theirs = [] } = Object.groupBy(namespaces.flat(), (each) =>
    isOurs(each) || (set.adopted && each.metadata.name.startsWith('pipeops-')) ? 'ours' : 'theirs',
  );
  const holders = await mapConcurrent([...crds, ...ours], (object) => readHolder(kube, object));
  const found = { claims, owners: await readOwners(kube, claims), secrets, releases, wasKept, holders };
  return combine(cleanupRemoval(decideCleanup(found, set, settings.namespace), kube, settings.keepData), {
    keeps: theirs.map(({ metadata }) => `namespace ${metadata.name}, which Slipway did not create`),
  });
}

function decideCleanup(found: Leftovers, { agent, adopted, releases }: RemovalSet, agentNamespace: string): Cleanup {
  const going = [...releases, ...(agent.release ? [{ name: agent.release, namespace: agentNamespace }] : [])];
  const isAmong =
    (objects: KubeObject[]): OwnershipTest =>
    (object) =>
      objects.some(({ metadata }) => metadata.uid === object.metadata.uid) ||
      going.some((each) => isOfRelease(object, each));

  // PVCs with these names belong to whoever installed the releases, which may not be Slipway.
  const { leaving = [], staying = [] } = Object.groupBy(found.releases, ({ name, namespace }) =>
    releases.some((each) => each.name === name && each.namespace === namespace) ? 'leaving' : 'staying',
  );
  const hasEvidence = adopted || found.wasKept || leaving.length > 0 || found.secrets.length > 0;
  const claims = (hasEvidence ? found.claims : [])
    .filter(({ metadata }) => !staying.some(({ name }) => metadata.name.includes(name)))
    .filter((claim) => willBeDeleted(claim, found.owners, isAmong([claim])));

  const data = [...agent.identity, ...claims, ...found.secrets];
  const goes = isAmong([...agent.deployments, ...agent.others, ...data]);
  return { data, goes, holders: found.holders.map((each) => ({ ...each, foreign: foreignIn(each, goes) })) };
}

/** A PVC never counts as part of a release, because removing a release does not delete its PVCs. */
function isOfRelease({ kind, metadata }: KubeObject, { name, namespace }: ReleaseName): boolean {
  const { annotations = {}, labels = {} } = metadata;
  if (kind === CLAIMS.kind) return false;
  if (annotations[HELM_RELEASE]) return annotations[HELM_RELEASE] === name && annotations[HELM_NAMESPACE] === namespace;
  if (kind !== SECRETS.kind || metadata.namespace !== namespace) return false;
  // A chart's hooks leave Secrets that can be identified only by their name.
  return labels.owner === 'helm' ? labels.name === name : metadata.name === `${name}-admission`;
}

function cleanupRemoval({ data, holders, goes }: Cleanup, kube: Kube, keepData: boolean): Removal {
  const dataLines = [...new Set(data.map(describeData))];
  const dataNames = new Set(data.map(({ kind }) => DATA_NAMES[kind] ?? "the agent's identity"));
  const dataStep: Step = {
    id: 'remove.data',
    title: `Delete ${listed([...dataNames]) || 'the data'}`,
    inspect: async () => doneIf(data.length === 0),
    apply: ({ signal }) => eraseData(kube.until(signal), data),
  };
  const pruneStep = (id: string, title: string, objects: KubeObject[]): Step => ({
    id,
    title,
    async apply({ signal, warn, progress }) {
      progress('Kubernetes is deleting the remaining objects');
      await mapConcurrent(objects, async (object) => {
        // The object is checked again, because the user may have taken a long time to confirm.
        const late = await prune(kube.until(signal), object, goes);
        if (late.length > 0)
          warn(
            'uninstall.stays',
            `The ${describeHolder(object)} is kept, because it now contains ${describeSome(late)}.`,
          );
      });
    },
  });
  const unused = (kind: string): KubeObject[] =>
    holders.flatMap(({ object, foreign }) => (object.kind === kind && foreign.length === 0 ? object : []));
  const [crds, namespaces] = [unused(CRDS.kind), unused(NAMESPACES.kind)];
  const namespaceStep = (object: KubeObject): Step =>
    pruneStep(`remove.namespace.${object.metadata.name}`, `Remove the ${describeHolder(object)}`, [object]);
  const inUse = holders.flatMap(({ object, foreign }) => {
    const how = object.kind === CRDS.kind ? 'in use by' : 'which also contains';
    return foreign.length > 0 ? `${describeHolder(object)}, ${how} ${describeSome(foreign)}` : [];
  });
  return {
    removes: [
      ...(keepData ? [] : dataLines),
      ...(crds.length > 0 ? [`monitoring's unused CRDs (${crds.length})`] : []),
      ...namespaces.map(describeHolder),
    ],
    keeps: [...(keepData ? dataLines : []), ...inUse],
    plan: [
      parallel(
        !keepData && independent(dataStep),
        crds.length > 0 && pruneStep('remove.crds', "Remove monitoring's CRDs", crds),
      ),
      parallel(...namespaces.map(namespaceStep)),
    ],
  };
}

function describeData(object: KubeObject): string {
  if (object.kind === CLAIMS.kind) return `volume ${object.metadata.namespace}/${object.metadata.name}`;
  return object.kind === SECRETS.kind ? describe(object) : "the agent's identity";
}

const describeHolder = ({ kind, metadata }: KubeObject): string =>
  `${kind === CRDS.kind ? 'CRD' : 'namespace'} ${metadata.name}`;

async function eraseData(kube: Kube, objects: KubeObject[]): Promise<void> {
  const { claims = [], rest = [] } = Object.groupBy(objects, ({ kind }) => (kind === CLAIMS.kind ? 'claims' : 'rest'));
  const names = claims.flatMap(({ spec }) => (spec as { volumeName?: string }).volumeName ?? []);
  const volumes = await mapConcurrent(names, (name) => kube.get(VOLUMES, name));
  // The PVCs are deleted first, because a rerun needs the password Secrets to recognise the PVCs as Slipway's.
  await removeAll(kube, claims);
  for (const volume of volumes)
    if (volume?.spec?.persistentVolumeReclaimPolicy === 'Delete') await waitUntilGone(kube, volume);
  await removeAll(kube, rest);
}
