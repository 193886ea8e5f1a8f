import { type Activity, doneIf, type Step } from '../../engine/plan.ts';
import type { Settings } from '../../settings/table.ts';
import { mapConcurrent } from '../apply.ts';
import type { Kube } from '../client.ts';
import type { Cluster } from '../cluster.ts';
import { CLAIMS, type KubeObject, releaseOwning, STATEFUL_SETS } from '../objects.ts';
import { holdsData } from '../prune.ts';
import { waitUntilGone } from '../watch.ts';
import { openHelm } from './helm.ts';
import { watchingHooks } from './hooks.ts';
import { inNamespace, parseManifest } from './manifest.ts';
import { findRelease, type InstalledRelease, type ReleaseName, recordOf, rewriteRecord } from './release.ts';

/** With `adopted`, the release is removed even if Slipway did not install it. */
export function removeReleaseStep(
  release: ReleaseName,
  cluster: Cluster,
  settings: Settings,
  adopted: boolean,
): Omit<Step, 'id' | 'title'> {
  return {
    async inspect({ signal }) {
      const installed = await findRelease(await cluster.kube(signal), release);
      if (installed && !installed.scope && !adopted) return { skip: 'it was not installed by Slipway' };
      return doneIf(!installed);
    },
    apply: (context) => uninstallRelease(release, cluster, settings, context),
  };
}

/**
 * Waits until the release's objects are deleted. Objects that contain data are always kept: Helm must not decide to
 * delete data.
 */
export async function uninstallRelease(
  release: ReleaseName,
  cluster: Cluster,
  settings: Settings,
  activity: Activity,
): Promise<void> {
  const kube = await cluster.kube(activity.signal);
  const helm = await openHelm(settings, activity, cluster.access);
  const installed = await findRelease(kube, release);
  if (!installed) return;
  const doomed = await protectData(kube, installed);
  activity.progress(`Helm is removing ${release.name}`);
  const argv = ['uninstall', release.name, `--namespace=${release.namespace}`, '--ignore-not-found'];
  await watchingHooks(kube, release, activity, (signal) => helm.run(argv, { signal }));
  await mapConcurrent(doomed, async (object) => {
    const live = await kube.read(object);
    if (!live?.metadata.deletionTimestamp) return;
    activity.progress(`Waiting for ${object.kind} ${object.metadata.name} to be deleted`);
    await waitUntilGone(kube, live);
  });
}

/** Protects the objects that contain data from `helm uninstall`, and returns the objects that will be deleted. */
async function protectData(kube: Kube, installed: InstalledRelease): Promise<KubeObject[]> {
  const record = recordOf(installed);
  const objects = parseManifest(record.manifest ?? '');
  const rest = objects.filter((object) => !holdsData(object));
  if (rest.length < objects.length) {
    // Helm reads the resource policy from its release record, not from the live objects.
    const manifest = rest.map((object) => `---\n${JSON.stringify(object)}\n`).join('');
    await rewriteRecord(kube, installed, { ...record, manifest });
  }
  await retainPvcs(kube, installed);
  return inNamespace(rest, installed.namespace);
}

/** A StatefulSet can own its PVCs, and Kubernetes would then delete them with the StatefulSet. */
async function retainPvcs(kube: Kube, { name, namespace }: ReleaseName): Promise<void> {
  for (const set of await kube.list(STATEFUL_SETS, { namespace })) {
    if (releaseOwning(set) !== name) continue;
    if (set.spec?.persistentVolumeClaimRetentionPolicy?.whenDeleted !== 'Delete') continue;
    const persistentVolumeClaimRetentionPolicy = { whenDeleted: 'Retain', whenScaled: 'Retain' };
    await kube.patch(set, { spec: { persistentVolumeClaimRetentionPolicy } });
    for (const claim of await kube.list(CLAIMS, { namespace })) {
      const owners = claim.metadata.ownerReferences ?? [];
      const others = owners.filter(({ uid }) => uid !== set.metadata.uid);
      if (others.length < owners.length) await kube.patch(claim, { metadata: { ownerReferences: others } });
    }
  }
}
