import { mapConcurrent, removeAll } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import { findRelease, manifestOf } from '../../kube/helm/release.ts';
import {
  HELM_NAMESPACE,
  HELM_RELEASE,
  isOurs,
  type KubeObject,
  MANAGED_BY,
  releaseOwning,
} from '../../kube/objects.ts';
import * as resources from '../../kube/resources.ts';
import { AGENT } from '../manifests.ts';
import { dropReplaced, readReplaced } from './replaced.ts';
import { isStateElsewhere, stateOf } from './take-over.ts';

/** Of a release, these served only its agent. Namespaces, gateways and the like stay, and are nobody's release's. */
const AGENTS_OWN = [
  resources.SERVICE_ACCOUNTS,
  resources.SECRETS,
  resources.CONFIG_MAPS,
  resources.ROLES,
  resources.ROLE_BINDINGS,
  resources.CLUSTER_ROLES,
  resources.CLUSTER_ROLE_BINDINGS,
].map(({ kind }) => kind);

/** Ends a takeover: removes what only the replaced agent used, with every copy of its token. */
export async function retireReplaced(kube: Kube, namespace: string): Promise<void> {
  const replaced = await readReplaced(kube, namespace);
  if (!replaced) return;
  const release = releaseOwning(replaced.deployment);
  if (release) await forgetRelease(kube, release, namespace);

  const sources = await liveForms(kube, replaced.sources);
  const vendors = sources.filter((each) => !isOurs(each) && each.metadata.labels?.['app.kubernetes.io/name'] === AGENT);
  await removeAll(kube, [...vendors, ...(isStateElsewhere(replaced) ? [stateOf(replaced)] : [])]);
  await dropReplaced(kube, replaced);
}

/** Not by `helm uninstall`, which would delete the namespace, and the identity and the new agent with it. */
async function forgetRelease(kube: Kube, name: string, namespace: string): Promise<void> {
  const release = await findRelease(kube, { name, namespace });
  const owned = (await liveForms(kube, release ? manifestOf(release) : [])).filter(
    (each) => releaseOwning(each) === name,
  );
  const doomed = owned.filter((each) => !isOurs(each) && (AGENTS_OWN.includes(each.kind) || leadsToAgent(each)));
  await removeAll(kube, doomed);
  await mapConcurrent(
    owned.filter((each) => !doomed.includes(each)),
    (object) =>
      kube.patch(object, {
        metadata: {
          annotations: { [HELM_RELEASE]: null, [HELM_NAMESPACE]: null },
          labels: { 'helm.sh/chart': null, ...(!isOurs(object) && { [MANAGED_BY]: null }) },
        },
      }),
  );
  await removeAll(kube, await kube.list(resources.SECRETS, { namespace, labels: `owner=helm,name=${name}` }));
}

function leadsToAgent(object: KubeObject): boolean {
  return (
    object.kind === resources.SERVICES.kind &&
    (object as resources.Service).spec?.selector?.['app.kubernetes.io/name'] === AGENT
  );
}

async function liveForms(kube: Kube, objects: KubeObject[]): Promise<KubeObject[]> {
  return (await mapConcurrent(objects, (object) => kube.read(object))).flatMap((live) => live ?? []);
}
