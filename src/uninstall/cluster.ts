import { dirname, join } from 'node:path';
import { notedIdentity } from '../agent/identity.ts';
import { MADE_CLUSTER } from '../distros/distro.ts';
import { isFromVendorsScript } from '../distros/k3s/ownership.ts';
import { hasOtherKubelet } from '../distros/k3s/stop.ts';
import { keyOf } from '../distros/records.ts';
import { removeEntrySteps } from '../distros/user-kubeconfig.ts';
import { removeKubectlSteps } from '../distros/user-kubectl.ts';
import { SlipwayError } from '../engine/errors.ts';
import { combine, doneIf, parallel, type Removal, type Step } from '../engine/plan.ts';
import { isPresent, removeFile, removeIfEmpty } from '../host/files.ts';
import { clusterFolder, volumeFolder } from '../host/paths.ts';
import { eraseEntries } from '../kept-data/erase.ts';
import { keepSteps } from '../kept-data/keep.ts';
import { listKept, readKept, unlistedEntries } from '../kept-data/kept-store.ts';
import { type Doomed, keptVolume, readInventoryFromDisk, type VolumeOwner } from '../kept-data/survey.ts';
import { claimedVolumes, describeVolume, pathOf } from '../kept-data/volumes.ts';
import type { Volume } from '../kube/objects.ts';
import { undoFixes } from '../preflight/undo.ts';
import { describeCluster, type Target } from '../target/target.ts';

const UNASKED =
  "unless the cluster can be started: generated passwords, the sizes and labels of claims (they are told from their folders' names), and the record of volumes that lie elsewhere";

/** Where no k3s is installed, its directories may be another Kubernetes'. */
export async function mayDeleteCluster({ cluster, local }: Target, signal: AbortSignal): Promise<boolean> {
  if (!local || cluster.type !== 'k3s') return !!local && cluster.capabilities.ours;
  return (await local.distro.isOurs(local.site, signal)) || (local.state !== 'absent' && isFromVendorsScript());
}

/** Removes a cluster that Slipway made, with its API up or down. */
export async function clusterRemoval(target: Target, signal: AbortSignal): Promise<Removal> {
  const { cluster, settings, apiReachable, local } = target;
  if (!local) return combine();
  const { distro, site } = local;
  const isThere = local.state !== 'absent';
  const deletion = await distro.remove(site, signal);
  const place = { distro, site, erases: deletion.erases, hasVolumesOnHost: deletion.hasVolumesOnHost };
  const volumes = await sortVolumes(target, place, signal);
  if (settings.keepData) requireKeepable(place, volumes, apiReachable);
  const worker = site.receipt.cluster.role === 'worker';
  const identity =
    isThere &&
    !worker &&
    (apiReachable ? !!target.previous.agentImage && target.previous.agent !== false : !!notedIdentity(site.receipt))
      ? ["the agent's identity"]
      : [];
  const itself = {
    removes: isThere
      ? [worker ? 'k3s, which makes this machine a worker' : `${describeCluster(target)}, and all that runs on it`]
      : site.receipt.find(MADE_CLUSTER, site.key)
        ? [`what is left of ${describeCluster(target)}`]
        : [],
    keeps: volumes.elsewhere,
  };

  const keeping =
    settings.keepData && (isThere || volumes.here.length > 0)
      ? keepSteps(place, apiReachable ? cluster : undefined)
      : undefined;
  const earlier = (await listKept()).filter((kept) => keyOf(kept.cluster) === site.key);
  const hasFiles = !settings.keepData && (await unlistedEntries(site.key)).length > 0;
  const erased = hasFiles ? [`this cluster's files in ${volumeFolder(site.key)}`] : [];
  const data = keeping
    ? {
        removes: isThere && !apiReachable && !worker ? [UNASKED] : [],
        keeps: [
          ...volumes.here.map((name) => `${name}, in ${volumeFolder(site.key)}`),
          ...volumes.missing.map((name) => `the record of ${name}, which has no files on this host`),
          ...identity,
        ],
      }
    : {
        removes: [...volumes.here, ...volumes.missing, ...identity, ...erased],
        keeps: earlier.map(({ name }) => `the data kept earlier as ${name}; \`slipway data purge ${name}\` erases it`),
      };
  return {
    ...combine(itself, data, deletion),
    plan: [keeping?.save, deletion.stop, keeping?.rescue, deletion.delete, !settings.keepData && eraseStep(place)],
  };
}

/** Takes back the kubeconfig entry and the host's fixes, once the cluster is gone, and then the receipt. */
export async function hostRemoval({ receipt, cluster, local }: Target): Promise<Removal> {
  if (!local) return combine();
  const { distro, site } = local;
  // The kernel settings and the firewall's openings are what any Kubernetes needs.
  const keepsFixes = distro.type === 'k3s' && receipt.made(MADE_CLUSTER).length > 0 && (await hasOtherKubelet());
  const undo = [
    ...(await removeEntrySteps(site, cluster.access.files[0] ?? '')),
    ...(await removeKubectlSteps(receipt)),
    ...(keepsFixes ? [] : undoFixes(receipt)),
  ];
  const files = (): string[] =>
    receipt.made('file').flatMap(({ id, scope }) => (keepsFixes && scope === 'host' ? [] : id));
  const last: Step = {
    id: 'records.remove',
    title: "Remove Slipway's files and its record of the cluster",
    async apply() {
      for (const file of files()) await removeFile(file);
      for (const folder of [volumeFolder(site.key), clusterFolder(site.key)]) {
        await removeIfEmpty(folder);
        await removeIfEmpty(dirname(folder));
      }
      await receipt.discard();
    },
  };
  return {
    removes: [...undo.map(({ title }) => title.replace(/^Remove /, '')), ...files()],
    keeps: keepsFixes ? ['the fixes to this host, on which the other Kubernetes that runs here may rely'] : [],
    plan: [parallel(...undo), last],
  };
}

function eraseStep({ site }: VolumeOwner): Step {
  const doomed = (): Promise<string[]> => unlistedEntries(site.key);
  return {
    id: 'data.erase',
    title: 'Erase the volumes',
    timeoutMs: 3_600_000,
    inspect: async () => doneIf((await doomed()).length === 0),
    apply: async ({ signal }) => eraseEntries(site.key, await doomed(), site.facts, signal, site.settings.nodeImage),
  };
}

/** By their names. Those that are `missing` belong in the volume folder, and are not in it. */
type SortedVolumes = Record<'here' | 'missing' | 'elsewhere', string[]>;

async function sortVolumes(
  { cluster, apiReachable, settings }: Target,
  place: Doomed,
  signal: AbortSignal,
): Promise<SortedVolumes> {
  const { distro, site } = place;
  // What an interrupted run has saved already is no longer told from the disk.
  const saved = settings.keepData && !apiReachable ? ((await readKept(site.key))?.volumes ?? []) : [];
  const volumes = apiReachable
    ? (await claimedVolumes(await cluster.kube(signal))).map((each) => keptVolume(place, each))
    : [...saved, ...(await readInventoryFromDisk(place)).volumes];
  const sorted: SortedVolumes = { here: [], missing: [], elsewhere: [] };
  const byName = new Map(volumes.map((each) => [describeVolume(each), each]));
  for (const [name, { volume, node, folder, movedFrom }] of byName) {
    if (folder === undefined) {
      const path = pathOf(volume as Volume);
      const isOnWorker = distro.type === 'k3s' && node && node !== settings.nodeName;
      const where = isOnWorker ? `on the worker ${node}` : `in ${path}`;
      sorted.elsewhere.push(`${name}, ${path ? where : 'on its own storage'}`);
    } else {
      // A directory that only root may enter can be taken to hold it.
      const isHere = await isPresent(join(volumeFolder(site.key), folder)).catch(() => true);
      sorted[isHere || (movedFrom && place.hasVolumesOnHost) ? 'here' : 'missing'].push(name);
    }
  }
  return sorted;
}

/** Where the nodes are not known to write to this host, only what is seen here can be kept. */
function requireKeepable({ hasVolumesOnHost }: Doomed, { here, missing }: SortedVolumes, apiReachable: boolean): void {
  if (hasVolumesOnHost || (missing.length === 0 && (apiReachable || here.length > 0))) return;
  throw new SlipwayError('volume-not-saved', "Volumes lie inside this cluster's virtual machine, and cannot be kept.", {
    evidence: missing.join('\n') || 'The cluster does not answer, so its volumes cannot be listed.',
    fix: 'Copy out what you need, with `kubectl cp` or `minikube cp`, and run the command without --keep-data.',
  });
}
