import { dirname } from 'node:path';
import { notedIdentity } from '../agent/identity.ts';
import { MADE_CLUSTER } from '../distros/distro.ts';
import { collateralOf } from '../distros/k3s/collateral.ts';
import { isFromVendorsScript } from '../distros/k3s/ownership.ts';
import { removeEntrySteps } from '../distros/user-kubeconfig.ts';
import { removeKubectlSteps } from '../distros/user-kubectl.ts';
import { parallel } from '../engine/plan.ts';
import { combine, type Removal } from '../engine/removal.ts';
import { doneIf, type Step } from '../engine/step.ts';
import { removeFile, removeIfEmpty } from '../host/files.ts';
import { clusterFolder, volumeFolder } from '../host/paths.ts';
import { eraseEntries } from '../kept-data/erase.ts';
import { keepSteps } from '../kept-data/keep.ts';
import { entriesBeside, listKept, readKept } from '../kept-data/kept-store.ts';
import { holdingsOnDisk, isErased, type Place } from '../kept-data/survey.ts';
import { claimedVolumes, describeVolume, nodeOf, pathOf } from '../kept-data/volumes.ts';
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
  const { cluster, settings, apiReachable, local: place } = target;
  if (!place) return combine();
  const { distro, site } = place;
  const isThere = place.state !== 'absent';
  const volumes = await volumeNames(target, place, signal);
  const worker = site.receipt.cluster.role === 'worker';
  const identity =
    isThere &&
    !worker &&
    (apiReachable ? !!target.previous.agentImage && target.previous.agent !== false : !!notedIdentity(site.receipt))
      ? ["the agent's identity"]
      : [];
  const deletion = distro.remove(site);
  const itself = {
    removes: isThere
      ? [worker ? 'k3s, which makes this machine a worker' : `${describeCluster(target)}, and all that runs on it`]
      : site.receipt.find(MADE_CLUSTER, site.key)
        ? [`what is left of ${describeCluster(target)}`]
        : [],
    keeps: volumes.elsewhere,
  };
  const warnings = distro.type === 'k3s' && isThere ? await collateralOf(site, signal) : {};

  const keeping =
    settings.keepData && (isThere || volumes.here.length > 0)
      ? keepSteps(place, apiReachable ? cluster : undefined)
      : undefined;
  const earlier = (await listKept()).filter(({ name }) => name.split('.')[0] === site.key);
  const data = keeping
    ? {
        removes: isThere && !apiReachable && !worker ? [UNASKED] : [],
        keeps: [...volumes.here.map((name) => `${name}, in ${volumeFolder(site.key)}`), ...identity],
      }
    : {
        removes: [...volumes.here, ...identity],
        keeps: earlier.map(({ name }) => `the data kept earlier as ${name}; \`slipway data purge ${name}\` erases it`),
      };
  return {
    ...combine(itself, warnings, data),
    plan: [keeping?.save, deletion.stop, keeping?.rescue, deletion.delete, !settings.keepData && eraseStep(place)],
  };
}

/** Takes back the kubeconfig entry and the host's fixes, once the cluster is gone, and then the receipt. */
export async function hostRemoval({ receipt, cluster, local }: Target): Promise<Removal> {
  if (!local) return combine();
  const { site } = local;
  const undo = [
    ...(await removeEntrySteps(site, cluster.access.files[0] ?? '')),
    ...(await removeKubectlSteps(receipt)),
    ...undoFixes(receipt),
  ];
  const files = (): string[] => receipt.made('file').map(({ id }) => id);
  const last: Step = {
    id: 'records.remove',
    title: "Remove Slipway's files and its record of the cluster",
    inspect: async () => 'needed',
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
    keeps: [],
    plan: [parallel(...undo), last],
  };
}

function eraseStep({ site }: Place): Step {
  const doomed = async (): Promise<string[]> => entriesBeside(site.key, await listKept());
  return {
    id: 'data.erase',
    title: 'Erase the volumes',
    timeoutMs: 3_600_000,
    inspect: async () => doneIf((await doomed()).length === 0),
    apply: async ({ signal }) => eraseEntries(site.key, await doomed(), site.facts, signal, site.settings.nodeImage),
  };
}

async function volumeNames(
  { cluster, apiReachable, settings }: Target,
  place: Place,
  signal: AbortSignal,
): Promise<{ here: string[]; elsewhere: string[] }> {
  if (!apiReachable) {
    // What an interrupted run has saved already is no longer told from the disk.
    const saved = settings.keepData ? ((await readKept(place.site.key))?.volumes ?? []) : [];
    return {
      here: [...new Set([...saved, ...(await holdingsOnDisk(place)).volumes].map(describeVolume))],
      elsewhere: [],
    };
  }
  const found = await claimedVolumes(await cluster.kube(signal));
  const whereElse = ({ volume }: (typeof found)[number]): string | undefined => {
    if (!pathOf(volume)) return 'on its own storage';
    const node = nodeOf(volume);
    if (place.distro.type === 'k3s' && node && node !== settings.nodeName) return `on the worker ${node}`;
    return isErased(place, pathOf(volume) ?? '') ? undefined : `in ${pathOf(volume)}`;
  };
  return {
    here: found.filter((each) => !whereElse(each)).map(describeVolume),
    elsewhere: found.filter(whereElse).map((each) => `${describeVolume(each)}, ${whereElse(each)}`),
  };
}
