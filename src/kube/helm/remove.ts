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

/** With `adopted`, the release is removed though Slipway did not make it. */
export function removeReleaseStep(
  release: ReleaseName,
  cluster: Cluster,
  settings: Settings,
  adopted: boolean,
): Omit<Step, 'id' | 'title'> {
  return {
    async inspect({ signal }) {
      const installed = await findRelease(await cluster.kube(signal), release);
      if (installed && !installed.scope && !adopted) return { skip: 'someone else installed it' };
      return doneIf(!installed);
    },
    apply: (context) => uninstallRelease(release, cluster, settings, context),
  };
}

/** Waits until its objects are gone. What holds data always stays, since deleting that is never Helm's to decide. */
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
  const doomed = await spareData(kube, installed);
  activity.progress(`Helm is removing ${release.name}`);
  const argv = ['uninstall', release.name, `--namespace=${release.namespace}`, '--ignore-not-found'];
  await watchingHooks(kube, release, activity, (signal) => helm.run(argv, { signal }));
  await mapConcurrent(doomed, async (object) => {
    const live = await kube.read(object);
    if (!live?.metadata.deletionTimestamp) return;
    activity.progress(`Waiting for ${object.kind} ${object.metadata.name} to go`);
    await waitUntilGone(kube, live);
  });
}

/** Takes what holds data out of the uninstall's reach, and returns the objects that will go. */
async function spareData(kube: Kube, installed: InstalledRelease): Promise<KubeObject[]> {
  const record = recordOf(installed);
  const objects = parseManifest(record.manifest ?? '');
  const rest = objects.filter((object) => !holdsData(object));
  if (rest.length < objects.length) {
    // Helm reads the policy from its own record and not from the cluster.
    const manifest = rest.map((object) => `---\n${JSON.stringify(object)}\n`).join('');
    await rewriteRecord(kube, installed, { ...record, manifest });
  }
  await retainClaims(kube, installed);
  return inNamespace(rest, installed.namespace);
}

/** A StatefulSet may own its claims, which then go with it. */
async function retainClaims(kube: Kube, { name, namespace }: ReleaseName): Promise<void> {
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
