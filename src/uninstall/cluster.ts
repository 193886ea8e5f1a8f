import { dirname } from 'node:path';
import { recordedIdentity } from '../agent/identity.ts';
import { type LocalCluster, MADE_CLUSTER } from '../distros/distro.ts';
import { isServerNode, quorumWithout } from '../distros/k3s/join/membership.ts';
import { isFromVendorsScript } from '../distros/k3s/ownership.ts';
import { hasOtherKubelet } from '../distros/k3s/stop.ts';
import { removeEntrySteps } from '../distros/user-kubeconfig.ts';
import { removeKubectlSteps } from '../distros/user-kubectl.ts';
import { type Finding, warn } from '../engine/findings.ts';
import { combine, doneIf, independent, parallel, type Removal, type Step } from '../engine/plan.ts';
import { removeIfEmpty, removeWithDraft } from '../host/files.ts';
import { clusterDirectory, volumeDirectory } from '../host/paths.ts';
import { eraseEntries } from '../kept-data/erase.ts';
import { hasVolumeData, keepSteps, requireKeepable, sealStep } from '../kept-data/keep.ts';
import {
  forgetKept,
  type KeptSet,
  listKept,
  ownedEntries,
  topEntry,
  unlistedEntries,
} from '../kept-data/kept-store.ts';
import type { ClusterToDelete } from '../kept-data/placement.ts';
import { isReattached, type Survey, survey } from '../kept-data/survey.ts';
import { describeVolume, pathOf } from '../kept-data/volumes.ts';
import { CLAIMS, isTrue, NODES, type Volume } from '../kube/objects.ts';
import { listed } from '../preflight/check.ts';
import { undoFixes } from '../preflight/undo.ts';
import { describeCluster, type Target } from '../target/target.ts';

const LOST_WITHOUT_API =
  'if the cluster cannot be started: generated passwords, PVC sizes and labels, and the list of volumes that are stored elsewhere';

const LOST_INSIDE_NODES =
  'if the cluster cannot be started: the data of manually created volumes that is stored inside its nodes';

/** If k3s is not installed, the directories that k3s uses may belong to another Kubernetes distribution. */
export async function mayDeleteCluster({ cluster, local }: Target, signal: AbortSignal): Promise<boolean> {
  if (!local || cluster.type !== 'k3s') return !!local && cluster.capabilities.ours;
  return (await local.distro.isOurs(local.site, signal)) || (local.state !== 'absent' && isFromVendorsScript());
}

/** Removes a cluster that Slipway created, whether or not its API is reachable. */
export async function clusterRemoval(target: Target, signal: AbortSignal): Promise<Removal> {
  const { cluster, settings, previous, apiReachable, local } = target;
  if (!local) return combine();
  const { distro, site } = local;
  const isThere = local.state !== 'absent';
  const deletion = await distro.remove(site, signal);
  const place = {
    distro,
    site,
    erases: deletion.erases,
    hasVolumesOnHost: deletion.hasVolumesOnHost,
    nodes: deletion.nodes,
  };
  const found = await survey(place, apiReachable ? await cluster.kube(signal) : undefined);
  const open = local.kept?.transaction;
  // An unfinished --keep-data has not kept anything yet, and data that has been reattached belongs to the cluster
  // again.
  const abandoned = local.kept && (open?.kind === 'keep' || isReattached(local.kept)) ? local.kept : undefined;
  const earlier = (await listKept(site.key)).filter(
    ({ name, transaction }) => name !== abandoned?.name && transaction?.kind !== 'purge',
  );
  const keeps = settings.keepData && (isThere || !!open || (await unlistedEntries(site.key)).length > 0);
  if (keeps) await requireKeepable(place, found, apiReachable);
  const volumes = await sortVolumes(place, found, keeps ? [] : earlier);

  const worker = site.receipt.cluster.role === 'worker';
  const hasAgent = apiReachable ? !!previous.agentImage && previous.agent !== false : !!recordedIdentity(site.receipt);
  const identity = (isThere || abandoned) && !worker && hasAgent ? ["the agent's identity"] : [];
  const itself = {
    removes: isThere
      ? [worker ? 'k3s, which makes this machine a worker' : `${describeCluster(target)}, and all its workloads`]
      : site.receipt.find(MADE_CLUSTER, site.key)
        ? [`what is left of ${describeCluster(target)}`]
        : [],
    keeps: volumes.elsewhere,
  };
  if (keeps) {
    const { save, rescue } = keepSteps(place, apiReachable ? cluster : undefined);
    const claims = found.set.objects.filter(({ kind }) => kind === CLAIMS.kind);
    const isUnasked = isThere && !apiReachable && !worker;
    const data = {
      removes: [
        ...(isUnasked && open?.kind !== 'keep' ? [LOST_WITHOUT_API] : []),
        ...(isUnasked && place.nodes ? [LOST_INSIDE_NODES] : []),
      ],
      keeps: [
        ...volumes.here.map((name) => `${name}, in ${volumeDirectory(site.key)}`),
        ...volumes.missing.map((name) => `the record of ${name}, which has no files on this host`),
        ...claims.map(({ metadata }) => `the PVC ${metadata.namespace}/${metadata.name}, which has no volume yet`),
        ...identity,
      ],
    };
    return { ...combine(itself, data, deletion), plan: [save, deletion.stop, rescue, deletion.delete, sealStep(site)] };
  }

  const hasFiles = !!abandoned?.entries[0] || (await unlistedEntries(site.key)).length > 0;
  const data = {
    removes: [
      ...volumes.here,
      ...volumes.missing,
      ...(local.kept && !abandoned ? [] : identity),
      ...(hasFiles ? [`this cluster's files in ${volumeDirectory(site.key)}`] : []),
    ],
    keeps: earlier.map(({ name }) => `the data kept earlier as ${name}; \`slipway data purge ${name}\` deletes it`),
  };
  // If reattaching had started, pods may have written to the data, so it needs new fingerprints.
  const plan = [
    deletion.stop,
    deletion.delete,
    !settings.keepData && independent(eraseStep(site, abandoned)),
    !!open && sealStep(site),
  ];
  return { ...combine(itself, data, deletion), plan };
}

/** The machines that still run k3s after this server is removed. */
export async function otherNodes(
  { cluster, settings, apiReachable }: Target,
  signal: AbortSignal,
): Promise<{ keeps: string[]; findings: Finding[]; advice?: string } | undefined> {
  if (cluster.type !== 'k3s' || !apiReachable) return undefined;
  const nodes = await (await cluster.kube(signal)).list(NODES);
  const others = nodes.filter(({ metadata }) => metadata.name !== settings.nodeName);
  const keeps = others.map(
    (node) =>
      `k3s on the ${isServerNode(node) ? 'server' : 'worker'} ${node.metadata.name} (${isTrue(node, 'Ready') ? 'Ready' : 'not Ready'})`,
  );
  const name = String(settings.nodeName);
  if (others.some(isServerNode) && quorumWithout(name, nodes, new Set()) !== 'kept') {
    const message = "Without this server, the others lose etcd's quorum, and the cluster stops.";
    const fix = `To keep the cluster, first run \`slipway remove-node ${name}\` on another server.`;
    return { keeps, findings: [warn('uninstall.quorum', message, fix)] };
  }
  if (others.length === 0 || others.some(isServerNode)) return { keeps, findings: [] };
  const message = `k3s is left running on ${listed(others.map(({ metadata }) => metadata.name))}, with no server.`;
  const fix = 'Run `slipway uninstall --uninstall-k3s` on each worker.';
  return { keeps, findings: [warn('uninstall.workers', message, fix)], advice: `${message} ${fix}` };
}

/** After the cluster is deleted, removes the kubeconfig entry, undoes the host fixes, and then deletes the receipt. */
export async function hostRemoval({ receipt, cluster, local }: Target): Promise<Removal> {
  if (!local) return combine();
  const { distro, site } = local;
  // Any other Kubernetes on this host needs the same kernel settings and firewall rules.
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
    bookkeeping: receipt.state === 'new',
    kind: receipt.state === 'new' ? 'record' : 'change',
    async apply() {
      for (const file of files()) await removeWithDraft(file);
      for (const directory of [volumeDirectory(site.key), clusterDirectory(site.key)]) {
        await removeIfEmpty(directory);
        await removeIfEmpty(dirname(directory));
      }
      await receipt.discard();
    },
  };
  return {
    removes: [...undo.map(({ title }) => title.replace(/^Remove /, '')), ...files()],
    keeps: keepsFixes ? ['the fixes to this host, because another Kubernetes that runs here may need them'] : [],
    plan: [parallel(...undo), last],
  };
}

function eraseStep({ key, facts, settings }: LocalCluster, abandoned: KeptSet | undefined): Step {
  return {
    id: 'data.erase',
    title: 'Delete the volumes',
    timeoutMs: 3_600_000,
    inspect: async () => doneIf(!abandoned && (await unlistedEntries(key)).length === 0),
    async apply({ signal }) {
      if (abandoned) await forgetKept(abandoned.name);
      await eraseEntries(key, await unlistedEntries(key), facts, signal, settings.nodeImage);
    },
  };
}

/** Volume names. A `missing` volume should be in the volume directory, but is not there. */
type SortedVolumes = Record<'here' | 'missing' | 'elsewhere', string[]>;

/** Omits the volumes whose data belongs to one of the `staying` sets. */
async function sortVolumes(
  place: ClusterToDelete,
  { set, unkeepable }: Survey,
  staying: KeptSet[],
): Promise<SortedVolumes> {
  const { nodes, site } = place;
  const spared = new Set(staying.flatMap(ownedEntries));
  const sorted: SortedVolumes = { here: [], missing: [], elsewhere: [] };
  for (const each of set.volumes) {
    const { volume, node, folder } = each;
    const name = describeVolume(each);
    if (unkeepable.has(volume.metadata.name)) sorted.here.push(name);
    else if (folder === undefined) {
      const path = each.onHost ?? pathOf(volume as Volume);
      const where = !nodes && node && node !== site.settings.nodeName ? `on the worker ${node}` : `in ${path}`;
      sorted.elsewhere.push(`${name}, ${path ? where : 'on its own storage'}`);
    } else if (!spared.has(topEntry(folder)))
      sorted[(await hasVolumeData(place, set, each)) ? 'here' : 'missing'].push(name);
  }
  return sorted;
}
