import { KEEP } from '../addons/monitoring/names.ts';
import { monitoringClaims } from '../addons/monitoring/storage.ts';
import type { AgentParts } from '../agent/remove-agent.ts';
import { combine, type Removal } from '../engine/removal.ts';
import { doneIf, type Step } from '../engine/step.ts';
import { hasKeptData } from '../kept-data/in-cluster.ts';
import { mapConcurrent, removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import { contentsOf } from '../kube/contents.ts';
import { type InstalledRelease, listReleases, SCOPE_LABEL } from '../kube/helm/release.ts';
import { describe, HELM_RELEASE, isOurs, type KubeObject, named, selector } from '../kube/objects.ts';
import { CLAIMS, CRDS, NAMESPACES, SECRETS, VOLUMES } from '../kube/resources.ts';
import { waitUntilGone } from '../kube/watch.ts';
import type { Target } from '../target/target.ts';

const NAMED_IN_A_LIST = 3;
const SYSTEM_NAMESPACE = /^(default|kube-.*)$/;

/** What is being removed, from which follows whose the rest is. */
export interface Going {
  agent: AgentParts;
  /** The vendor's installer set it up, so it bears none of Slipway's marks. */
  adopted: boolean;
  releases: InstalledRelease[];
}

/** What remains once the workloads have gone: data, CRDs and namespaces. */
export async function leftoverRemoval(target: Target, kube: Kube, going: Going): Promise<Removal> {
  const { settings } = target;
  const [claims, crds] = await Promise.all([
    ourClaims(target, kube, going),
    kube.list(CRDS, { labels: `${SCOPE_LABEL}=app` }),
  ]);
  const data = [
    ...(going.agent.identity.length > 0 ? ["the agent's identity"] : []),
    ...claims.map(({ metadata }) => `volume ${metadata.namespace}/${metadata.name}`),
  ];
  if (settings.keepData) return combine({ keeps: data }, await crdRemoval(target, kube, crds, going));

  const secrets = await kube.list(SECRETS, { namespace: settings.monitoringNamespace, labels: selector(KEEP) });
  const doomed = [...going.agent.identity, ...claims, ...secrets];
  const dataStep: Step = {
    id: 'remove.data',
    title: "Erase the agent's identity and monitoring's volumes",
    inspect: async () => doneIf(doomed.length === 0),
    apply: async ({ signal }) => eraseData(kube.until(signal), doomed),
  };
  const namespaces = [...new Set([settings.namespace, settings.monitoringNamespace])];
  return combine(
    { removes: data, plan: [dataStep] },
    await crdRemoval(target, kube, crds, going),
    ...(await Promise.all(namespaces.map((name) => namespaceRemoval(target, kube, name, going, doomed)))),
  );
}

/** Claims of these names belong to whoever installed the releases, and that may be someone else. */
async function ourClaims({ cluster, settings }: Target, kube: Kube, going: Going): Promise<KubeObject[]> {
  const namespace = settings.monitoringNamespace;
  const claims = await monitoringClaims(kube, namespace);
  if (claims.length === 0) return [];
  const [releases, secrets, wasKept] = await Promise.all([
    listReleases(kube, namespace),
    kube.list(SECRETS, { namespace, labels: selector(KEEP) }),
    hasKeptData(cluster),
  ]);
  const leaving = going.releases.filter((release) => release.namespace === namespace);
  const staying = releases.filter(({ name }) => !leaving.some((release) => release.name === name));
  const areOurs = going.adopted || wasKept || going.releases.length > 0 || secrets.length > 0;
  return areOurs ? claims.filter(({ metadata }) => !staying.some(({ name }) => metadata.name.includes(name))) : [];
}

async function eraseData(kube: Kube, objects: KubeObject[]): Promise<void> {
  const claims = objects.filter(({ kind }) => kind === CLAIMS.kind);
  const names = claims.flatMap(({ spec }) => (spec as { volumeName?: string }).volumeName ?? []);
  const volumes = await mapConcurrent(names, (name) => kube.get(VOLUMES, name));
  // The claims first: the passwords beside them are what shows a rerun that they are Slipway's.
  await removeAll(kube, claims);
  for (const volume of volumes)
    if (volume?.spec?.persistentVolumeReclaimPolicy === 'Delete') await waitUntilGone(kube, volume);
  await removeAll(
    kube,
    objects.filter((object) => !claims.includes(object)),
  );
}

function isGoing({ metadata, kind }: KubeObject, { agent, releases }: Going, doomed: KubeObject[] = []): boolean {
  const names = [
    ...releases
      .filter(({ namespace }) => !metadata.namespace || namespace === metadata.namespace)
      .map(({ name }) => name),
    agent.release ?? [],
  ].flat();
  const owner =
    metadata.annotations?.[HELM_RELEASE] ?? (metadata.labels?.owner === 'helm' ? metadata.labels.name : undefined);
  if ([...agent.deployments, ...agent.others, ...doomed].some((object) => object.metadata.uid === metadata.uid))
    return true;
  if (kind === CLAIMS.kind) return false;
  // A chart's hooks leave Secrets behind that bear no mark but their name.
  return owner
    ? names.includes(owner)
    : kind === SECRETS.kind && names.some((name) => metadata.name === `${name}-admission`);
}

function listOf(objects: KubeObject[]): string {
  const more = objects.length - NAMED_IN_A_LIST;
  return `${objects.slice(0, NAMED_IN_A_LIST).map(describe).join(', ')}${more > 0 ? ` and ${more} more` : ''}`;
}

async function crdRemoval({ cluster }: Target, kube: Kube, crds: KubeObject[], going: Going): Promise<Removal> {
  const usersOf = (asking: Kube, crd: KubeObject): Promise<KubeObject[]> => {
    const { group, names, versions } = crd.spec as {
      group: string;
      names: { kind: string };
      versions: { name: string; storage: boolean }[];
    };
    return asking.list({ apiVersion: `${group}/${versions.find(({ storage }) => storage)?.name}`, kind: names.kind });
  };
  const users = await mapConcurrent(crds, async (crd) =>
    (await usersOf(kube, crd)).filter((object) => !isGoing(object, going)),
  );
  const unused = crds.filter((_, index) => users[index]?.length === 0);
  const step: Step = {
    id: 'remove.crds',
    title: "Remove monitoring's CRDs",
    inspect: async () => 'needed',
    async apply({ signal, warn }) {
      const asking = await cluster.kube(signal);
      await mapConcurrent(unused, async (crd) => {
        const late = await usersOf(asking, crd);
        if (late.length > 0) warn(`The CRD ${crd.metadata.name} stays, since it is in use: ${listOf(late)}.`);
        else await removeAll(asking, [crd]);
      });
    },
  };
  return {
    removes: unused.length > 0 ? [`monitoring's unused CRDs (${unused.length})`] : [],
    keeps: crds.flatMap((crd, index) =>
      users[index]?.length ? `CRD ${crd.metadata.name}, in use by ${listOf(users[index])}` : [],
    ),
    plan: unused.length > 0 ? [step] : [],
  };
}

async function namespaceRemoval(
  { cluster }: Target,
  kube: Kube,
  name: string,
  going: Going,
  doomed: KubeObject[],
): Promise<Partial<Removal>> {
  const namespace = await kube.get(NAMESPACES, name);
  if (!namespace || SYSTEM_NAMESPACE.test(name)) return {};
  if (!isOurs(namespace) && !(going.adopted && name.startsWith('pipeops-')))
    return { keeps: [`namespace ${name}, which Slipway did not make`] };
  const othersIn = async (asking: Kube): Promise<KubeObject[]> =>
    (await contentsOf(asking, name)).filter((object) => !isGoing(object, going, doomed));
  const others = await othersIn(kube);
  if (others.length > 0) return { keeps: [`namespace ${name}, which also holds ${listOf(others)}`] };

  const step: Step = {
    id: `remove.namespace.${name}`,
    title: `Remove the namespace ${name}`,
    inspect: async () => 'needed',
    async apply({ signal, warn, progress }) {
      const asking = await cluster.kube(signal);
      // The question may have stood unanswered for a long time.
      const late = await othersIn(asking);
      if (late.length > 0) return warn(`The namespace ${name} stays, since it now holds ${listOf(late)}.`);
      progress('Kubernetes is emptying it');
      await removeAll(asking, [named(NAMESPACES, name)]);
    },
  };
  return { removes: [`namespace ${name}`], plan: [step] };
}
