// Labels the objects that an app's operator or chart creates without Slipway's label, while their owner can be proven.

import { basename } from 'node:path';
import type { V1Container } from '@kubernetes/client-node';
import { valueAt } from '../../engine/values.ts';
import { mapConcurrent, readAll } from '../../kube/apply.ts';
import { type Kube, orAbsent } from '../../kube/client.ts';
import { inNamespace, parseManifest } from '../../kube/helm/manifest.ts';
import { findRelease, recordOf } from '../../kube/helm/release.ts';
import {
  CERTIFICATES,
  CLAIMS,
  CONFIG_MAPS,
  CRON_JOBS,
  DAEMON_SETS,
  DEPLOYMENTS,
  type KubeObject,
  NAMESPACES,
  named,
  type Resource,
  SECRETS,
  STATEFUL_SETS,
} from '../../kube/objects.ts';
import { APP_LABEL, type AppOwnership, belongsTo, isRelease } from './inventory.ts';

/** People also run these tools, so their names as field managers do not show who wrote an object. */
const GENERIC_MANAGERS = /^(kubectl|oc|helm|curl|wget|node|python|slipway|unknown)\b/i;

/** Labels objects only in namespaces that the app created. `known` are the objects that the app itself lists. */
export async function labelOwnObjects(kube: Kube, record: AppOwnership, known: KubeObject[]): Promise<void> {
  const namespaces = record.details.inventory.filter(({ kind }) => kind === NAMESPACES.kind).map(({ name }) => name);
  if (namespaces.length === 0) return;
  const listed = async (kinds: Resource[]): Promise<KubeObject[]> => {
    const places = namespaces.flatMap((namespace) => kinds.map((kind) => ({ namespace, kind })));
    return (await mapConcurrent(places, ({ kind, namespace }) => kube.list<KubeObject>(kind, { namespace }))).flat();
  };
  const hooks = await readHooks(kube, record);
  const [programs, loose, issued] = await Promise.all([
    findOwnPrograms(kube, record, hooks),
    listed([SECRETS, CONFIG_MAPS]),
    listed([CERTIFICATES]).then((certificates) => findIssuedSecrets(kube, record, certificates)),
  ]);
  const isWrittenByApp = (object: KubeObject): boolean => {
    const writers = (valueAt(object, 'metadata', 'managedFields') ?? []) as { manager: string }[];
    return writers.length > 0 && writers.every(({ manager }) => programs.has(manager));
  };
  const found = [...(await readAll(kube, [...known, ...hooks, ...issued])), ...loose.filter(isWrittenByApp)];
  const inOwnNamespaces = found.filter(({ metadata }) => namespaces.includes(metadata.namespace ?? ''));
  await label(kube, record, inOwnNamespaces);
}

/** After a StatefulSet is deleted, its PVCs cannot be distinguished from other PVCs, so they are labelled first. */
export async function labelOwnClaims(kube: Kube, record: AppOwnership): Promise<void> {
  const holders = record.details.inventory.filter((entry) => isRelease(entry) || entry.kind === STATEFUL_SETS.kind);
  for (const namespace of new Set(holders.map((entry) => entry.namespace))) {
    const sets = (await kube.list<KubeObject>(STATEFUL_SETS, { namespace })).filter((set) => belongsTo(set, record));
    const stems = sets.flatMap((set) =>
      ((valueAt(set, 'spec', 'volumeClaimTemplates') ?? []) as KubeObject[]).map(
        ({ metadata }) => `${metadata.name}-${set.metadata.name}`,
      ),
    );
    const claims = await kube.list<KubeObject>(CLAIMS, { namespace });
    const own = claims.filter(({ metadata }) => stems.includes(metadata.name.replace(/-\d+$/, '')));
    await label(kube, record, own);
  }
}

async function label(kube: Kube, { owner }: AppOwnership, objects: KubeObject[]): Promise<void> {
  const unlabelled = objects.filter(({ metadata }) => !metadata.labels?.[APP_LABEL]);
  const patch = { metadata: { labels: { [APP_LABEL]: owner } } };
  await mapConcurrent(unlabelled, (object) => orAbsent(kube.patch(object, patch)));
}

/** Helm neither labels nor removes the objects that a hook creates. */
async function readHooks(kube: Kube, { details }: AppOwnership): Promise<KubeObject[]> {
  const lists = await mapConcurrent(details.inventory.filter(isRelease), async ({ name, namespace = '' }) => {
    const installed = await findRelease(kube, { name, namespace });
    const hooks = (installed?.scope && recordOf(installed).hooks) || [];
    const ran = hooks.filter((hook) => hook.last_run?.phase);
    return ran.flatMap(({ manifest }) => inNamespace(parseManifest(manifest), namespace));
  });
  return lists.flat();
}

/** The API server records a field manager by its binary's name. A name is used only if no other workload has it. */
async function findOwnPrograms(kube: Kube, record: AppOwnership, hooks: KubeObject[]): Promise<Set<string>> {
  const kinds: Resource[] = [DEPLOYMENTS, STATEFUL_SETS, DAEMON_SETS, CRON_JOBS];
  const workloads = (await mapConcurrent(kinds, (kind) => kube.list<KubeObject>(kind))).flat();
  const { own = [], others = [] } = Object.groupBy(workloads, (each) => (belongsTo(each, record) ? 'own' : 'others'));
  // An image's entrypoint is not visible in the pod spec, but a container is usually named after it.
  const theirs = others.flatMap(containersOf).flatMap((container) => [programOf(container), container.name]);
  const ours = [...own, ...hooks].flatMap(containersOf).map(programOf);
  return new Set(ours.filter((name) => name && !GENERIC_MANAGERS.test(name) && !theirs.includes(name)));
}

/** Without a command, the image's name is used, unless it is a single common word such as `controller`. */
function programOf({ command, args: [first = ''] = [], image = '' }: V1Container): string {
  const given = command?.[0] ?? (first.startsWith('/') ? first : undefined);
  if (given) return basename(given);
  const name = basename(image.replace(/@.*/, '')).replace(/:.*/, '');
  return name.includes('-') ? name : '';
}

function containersOf(workload: KubeObject): V1Container[] {
  const spec = valueAt(workload, 'spec', 'jobTemplate', 'spec') ?? workload.spec;
  const pod = valueAt(spec, 'template', 'spec') as Record<string, V1Container[] | undefined> | undefined;
  return [...(pod?.initContainers ?? []), ...(pod?.containers ?? [])];
}

/** cert-manager does not delete a Secret when its Certificate is deleted. */
async function findIssuedSecrets(kube: Kube, record: AppOwnership, certificates: KubeObject[]): Promise<KubeObject[]> {
  const lists = await mapConcurrent(certificates, async (certificate) => {
    const { name, namespace, ownerReferences: [owner] = [] } = certificate.metadata;
    const maker = owner ? await kube.read(named(owner, owner.name, namespace)) : certificate;
    if (!maker || !belongsTo(maker, record)) return [];
    const secret = await kube.get<KubeObject>(SECRETS, String(valueAt(certificate, 'spec', 'secretName')), namespace);
    return secret?.metadata.annotations?.['cert-manager.io/certificate-name'] === name ? [secret] : [];
  });
  return lists.flat();
}
