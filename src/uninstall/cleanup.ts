// What remains in a cluster once the workloads have gone: data, CRDs and namespaces.

import { KEEP } from '../addons/monitoring/names.ts';
import { monitoringClaims } from '../addons/monitoring/storage.ts';
import type { AgentParts } from '../agent/handover.ts';
import { combine, doneIf, parallel, type Removal, type Step } from '../engine/plan.ts';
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
  isGoing,
  type Owners,
  type OwnershipTest,
  prune,
  readHolder,
  readOwners,
} from '../kube/prune.ts';
import { waitUntilGone } from '../kube/watch.ts';
import type { Target } from '../target/target.ts';

const SYSTEM_NAMESPACE = /^(default|kube-.*)$/;

/** What is being removed, from which follows whose the rest is. */
interface RemovalSet {
  agent: AgentParts;
  /** The vendor's installer set it up, so it bears none of Slipway's marks. */
  adopted: boolean;
  releases: ReleaseName[];
}

interface Leftovers {
  /** In monitoring's namespace: the claims with its names, their owners, the Secrets kept for them, and all releases. */
  claims: KubeObject[];
  owners: Owners;
  secrets: KubeObject[];
  releases: ReleaseName[];
  /** An earlier uninstall kept the data. */
  wasKept: boolean;
  /** The CRDs and namespaces that Slipway, or the vendor's installer, made. */
  holders: Holder[];
}

/** The one value from which both the lists and the steps are made. */
interface Cleanup {
  data: KubeObject[];
  /** One without foreign objects is deleted. */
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
    keeps: theirs.map(({ metadata }) => `namespace ${metadata.name}, which Slipway did not make`),
  });
}

function decideCleanup(found: Leftovers, { agent, adopted, releases }: RemovalSet, agentNamespace: string): Cleanup {
  const going = [...releases, ...(agent.release ? [{ name: agent.release, namespace: agentNamespace }] : [])];
  const isAmong =
    (objects: KubeObject[]): OwnershipTest =>
    (object) =>
      objects.some(({ metadata }) => metadata.uid === object.metadata.uid) ||
      going.some((each) => isOfRelease(object, each));

  // Claims of these names belong to whoever installed the releases, and that may be someone else.
  const { leaving = [], staying = [] } = Object.groupBy(found.releases, ({ name, namespace }) =>
    releases.some((each) => each.name === name && each.namespace === namespace) ? 'leaving' : 'staying',
  );
  const hasEvidence = adopted || found.wasKept || leaving.length > 0 || found.secrets.length > 0;
  const claims = (hasEvidence ? found.claims : [])
    .filter(({ metadata }) => !staying.some(({ name }) => metadata.name.includes(name)))
    .filter((claim) => isGoing(claim, found.owners, isAmong([claim])));

  const data = [...agent.identity, ...claims, ...found.secrets];
  const goes = isAmong([...agent.deployments, ...agent.others, ...data]);
  return { data, goes, holders: found.holders.map((each) => ({ ...each, foreign: foreignIn(each, goes) })) };
}

/** No claim is, since removing a release leaves them. */
function isOfRelease({ kind, metadata }: KubeObject, { name, namespace }: ReleaseName): boolean {
  const { annotations = {}, labels = {} } = metadata;
  if (kind === CLAIMS.kind) return false;
  if (annotations[HELM_RELEASE]) return annotations[HELM_RELEASE] === name && annotations[HELM_NAMESPACE] === namespace;
  if (kind !== SECRETS.kind || metadata.namespace !== namespace) return false;
  // A chart's hooks leave Secrets behind that bear no mark but their name.
  return labels.owner === 'helm' ? labels.name === name : metadata.name === `${name}-admission`;
}

function cleanupRemoval({ data, holders, goes }: Cleanup, kube: Kube, keepData: boolean): Removal {
  const dataLines = [...new Set(data.map(describeData))];
  const dataStep: Step = {
    id: 'remove.data',
    title: "Erase the agent's identity and monitoring's volumes",
    inspect: async () => doneIf(data.length === 0),
    apply: ({ signal }) => eraseData(kube.until(signal), data),
  };
  const pruneStep = (id: string, title: string, objects: KubeObject[]): Step => ({
    id,
    title,
    async apply({ signal, warn, progress }) {
      progress('Kubernetes is deleting what is left');
      await mapConcurrent(objects, async (object) => {
        // The question may have stood unanswered for a long time.
        const late = await prune(kube.until(signal), object, goes);
        if (late.length > 0)
          warn('uninstall.stays', `The ${describeHolder(object)} stays, since it now holds ${describeSome(late)}.`);
      });
    },
  });
  const unused = (kind: string): KubeObject[] =>
    holders.flatMap(({ object, foreign }) => (object.kind === kind && foreign.length === 0 ? object : []));
  const [crds, namespaces] = [unused(CRDS.kind), unused(NAMESPACES.kind)];
  const namespaceStep = (object: KubeObject): Step =>
    pruneStep(`remove.namespace.${object.metadata.name}`, `Remove the ${describeHolder(object)}`, [object]);
  const inUse = holders.flatMap(({ object, foreign }) => {
    const how = object.kind === CRDS.kind ? 'in use by' : 'which also holds';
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
      parallel(!keepData && dataStep, crds.length > 0 && pruneStep('remove.crds', "Remove monitoring's CRDs", crds)),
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
  // The claims first: the passwords beside them are what shows a rerun that they are Slipway's.
  await removeAll(kube, claims);
  for (const volume of volumes)
    if (volume?.spec?.persistentVolumeReclaimPolicy === 'Delete') await waitUntilGone(kube, volume);
  await removeAll(kube, rest);
}
