import { dirname } from 'node:path';
import { notedIdentity } from '../agent/identity.ts';
import { combine, type Removal } from '../cli/uninstall/removal.ts';
import { CLUSTER_DELETED, MADE_CLUSTER } from '../distros/distro.ts';
import { collateralOf } from '../distros/k3s/collateral.ts';
import { removeEntrySteps } from '../distros/user-kubeconfig.ts';
import { removeKubectlSteps } from '../distros/user-kubectl.ts';
import { after, doneIf, type Step } from '../engine/step.ts';
import { removeFile, removeIfEmpty } from '../host/files.ts';
import { clusterFolder, volumeFolder } from '../host/paths.ts';
import { eraseEntries } from '../kept-data/erase.ts';
import { DATA_RESCUED, DATA_SAVED, keepSteps } from '../kept-data/keep.ts';
import { entriesBeside, listKept, readKept } from '../kept-data/kept-store.ts';
import { holdingsOnDisk, isErased, type Place } from '../kept-data/survey.ts';
import { claimedVolumes, describeVolume, nodeOf, pathOf } from '../kept-data/volumes.ts';
import { undoFixes } from '../preflight/undo.ts';
import { describeCluster, type Target } from '../target/target.ts';

const UNASKED =
  "unless the cluster can be started: generated passwords, the sizes and labels of claims (they are told from their folders' names), and the record of volumes that lie elsewhere";

/** Removes a cluster that Slipway made, with its API up or down. */
export async function clusterRemoval(target: Target, place: Place, signal: AbortSignal): Promise<Removal> {
  const { cluster, settings, apiReachable, local } = target;
  const { distro, site } = place;
  const isThere = local?.state !== 'absent';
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
    goes: isThere
      ? [worker ? 'k3s, which makes this machine a worker' : `${describeCluster(target)}, and all that runs on it`]
      : site.receipt.find(MADE_CLUSTER, site.key)
        ? [`what is left of ${describeCluster(target)}`]
        : [],
    stays: volumes.elsewhere,
  };
  const warnings = distro.type === 'k3s' && isThere ? await collateralOf(site, signal) : {};

  if (settings.keepData && (isThere || volumes.here.length > 0)) {
    const ordered = after([DATA_SAVED], deletion).flatMap((step) =>
      step.id === CLUSTER_DELETED ? after([DATA_RESCUED], [step]) : step,
    );
    const kept = [...volumes.here.map((name) => `${name}, in ${volumeFolder(site.key)}`), ...identity];
    return combine(itself, warnings, {
      goes: isThere && !apiReachable && !worker ? [UNASKED] : [],
      stays: kept,
      steps: [...keepSteps(place, apiReachable ? cluster : undefined), ...ordered],
    });
  }
  const earlier = (await listKept()).filter(({ name }) => name.split('.')[0] === site.key);
  return combine(itself, warnings, {
    goes: [...volumes.here, ...identity],
    stays: earlier.map(({ name }) => `the data kept earlier as ${name}; \`slipway data purge ${name}\` erases it`),
    steps: [...deletion, ...(settings.keepData ? [] : [eraseStep(place)])],
  });
}

/** Takes back the kubeconfig entry and the host's fixes, once the cluster is gone, and then the receipt. */
export async function hostRemoval({ receipt, cluster }: Target, { site }: Place): Promise<Removal> {
  const undo = [
    ...(await removeEntrySteps(site, cluster.access.files[0] ?? '')),
    ...(await removeKubectlSteps(receipt)),
    ...undoFixes(receipt),
  ];
  const files = (): string[] => receipt.made('file').map(({ id }) => id);
  const last: Step = {
    id: 'records.remove',
    title: "Remove Slipway's files and its record of the cluster",
    needs: [CLUSTER_DELETED, 'data.*', 'undo.*', 'remove.*', 'records.update'],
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
    goes: [...undo.map(({ title }) => title.replace(/^Remove /, '')), ...files()],
    stays: [],
    steps: [...after([CLUSTER_DELETED], undo), last],
  };
}

function eraseStep({ site }: Place): Step {
  const doomed = async (): Promise<string[]> => entriesBeside(site.key, await listKept());
  return {
    id: 'data.erase',
    title: 'Erase the volumes',
    needs: [CLUSTER_DELETED],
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
