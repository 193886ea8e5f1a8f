// `data list` and `data purge`.

import { join } from 'node:path';
import { monitoringClaims } from '../addons/monitoring/storage.ts';
import { readIdentity } from '../agent/identity.ts';
import { AGENT_STATE } from '../agent/manifests.ts';
import { keyOf, openRecord } from '../distros/records.ts';
import { type Caller, withIntent, withoutLocks } from '../engine/caller.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import { isRoot } from '../host/paths.ts';
import { invokingUser } from '../host/user.ts';
import { purgeSet } from '../kept-data/erase.ts';
import { hasKeptData } from '../kept-data/in-cluster.ts';
import { directoryOf, findVolumeData, type KeptSet, listKept, otherFiles } from '../kept-data/kept-store.ts';
import { finishSetAside } from '../kept-data/set-aside.ts';
import { describeVolume, pathOf } from '../kept-data/volumes.ts';
import { mapConcurrent } from '../kube/apply.ts';
import type { ConfigMap, Volume } from '../kube/objects.ts';
import { givenNames, keptByOtherAccount } from '../target/known.ts';
import { findRemovalTarget, findTarget } from '../target/open.ts';
import { commandFor, isAmong } from '../target/select.ts';
import { describeHost, needsStarting, type Target } from '../target/target.ts';
import { listTransactions, transactionFinding } from '../target/transactions.ts';
import type { Action, Report } from './action.ts';
import { uninstall } from './uninstall.ts';

/** The name under which data that was kept in a running cluster is listed. */
const IN_CLUSTER = 'in-cluster';
const ERASE_WITHIN_MS = 3_600_000;

interface KeptSummary {
  name: string;
  keptAt?: string;
  /** Whether the next install reattaches it. */
  reattach: boolean;
  /** The kind of the transaction that is open on it. */
  transaction?: string;
  clusterId?: string;
  volumes: { claim: string; where: string; isMissing?: true }[];
  /** Directories that do not belong to any volume. */
  files?: string[];
}

export async function list(given: Caller): Promise<Report> {
  const caller = withoutLocks(given);
  const sets = await keptOnHost(caller);
  const kept = await Promise.all(sets.map(summarizeSet));
  const target = await unlessUnreadable(caller, findTarget(caller));
  const transactions = [...(target?.transactions ?? [])];
  for (const cluster of new Map(sets.map((set) => [keyOf(set.cluster), set.cluster])).values())
    if (keyOf(cluster) !== target?.local?.site.key)
      transactions.push(...(await listTransactions(await openRecord(cluster), false)));
  if (target && (await holdsKeptData(caller, target))) kept.push(await summarizeInCluster(target, caller.signal));

  const lines = kept.flatMap(({ name, keptAt, reattach, transaction, clusterId, volumes, files = [] }) => [
    `${name}: ${transaction ? 'unfinished' : `${keptAt ? `kept on ${keptAt.slice(0, 10)}, ` : ''}${reattach ? 'for the next install' : 'moved aside by --fresh'}`}`,
    clusterId && `  - agent identity, cluster ID ${clusterId}`,
    ...volumes.map(({ claim, where, isMissing }) => `  - ${claim}\n    ${where}${isMissing ? ' (missing)' : ''}`),
    ...files.map((path) => `  - files with no PVC\n    ${path}`),
  ]);
  const isLive = await caller.isLocked();
  const open = transactions.map((each) => transactionFinding(each, isLive));
  return {
    json: { kept, transactions: transactions.map(({ kind, command }) => ({ kind, command })) },
    text: [
      ...(kept.length > 0 ? lines : ['No data is kept.']),
      ...open.map(({ message, fix = '' }) => `\n${message} ${fix}`),
    ],
  };
}

export async function purge(given: Caller, [wanted]: string[]): Promise<Action | Report> {
  const caller = withIntent(given, 'uninstall');
  const sets = await keptOnHost(caller, wanted);
  const found =
    !wanted || wanted === IN_CLUSTER ? await unlessUnreadable(caller, findRemovalTarget(caller)) : undefined;
  const target = found?.target && (await holdsKeptData(caller, found.target)) ? found.target : undefined;
  const names = [...sets.map(({ name }) => name), ...(target ? [IN_CLUSTER] : [])];
  if (names.length === 0 && !wanted) return { text: ['No data is kept.'] };
  const name = wanted ?? (names.length === 1 ? names[0] : undefined);
  if (target && name === IN_CLUSTER) return uninstall(caller, target);

  const set = sets.find((each) => each.name === name);
  if (!set) {
    const problem = wanted ? `There is no kept data named ${wanted}.` : 'More than one set of data is kept.';
    const fix = names.length > 0 ? `Pass one of these names: ${names.join(', ')}.` : 'See `slipway data list`.';
    throw usageError('bad-usage', problem, fix);
  }
  const receipt = await openRecord(set.cluster);
  if (set.reattach && receipt.state !== 'new') {
    const transactions = await listTransactions(receipt, true);
    const open = transactions.find(({ kind }) => kind === 'keep' || kind === 'reattach');
    const message = `An install or uninstall of ${set.name} is unfinished, and its cluster may be using this data.`;
    const remove = commandFor(set.cluster, ['uninstall', '--uninstall-k3s']);
    const fix =
      open?.kind === 'keep' ? `Run \`${open.command}\` first.` : `Remove that cluster with \`${remove}\` first.`;
    throw new SlipwayError('kept-data-in-use', message, { fix });
  }
  const { here = [], elsewhere = [] } = Object.groupBy(set.volumes, ({ folder }) =>
    folder === undefined ? 'elsewhere' : 'here',
  );
  return {
    target: `the data kept as ${set.name} on ${describeHost()}`,
    removes: [...here.map(describeVolume), ...otherFiles(set), `the identity and settings kept as ${set.name}`],
    keeps: elsewhere.map((each) => `${describeVolume(each)}, whose data is stored elsewhere`),
    plan: {
      id: 'data.purge',
      title: `Delete the data kept as ${set.name}`,
      timeoutMs: ERASE_WITHIN_MS,
      async apply({ signal }) {
        if (set.transaction?.kind !== 'set-aside') return purgeSet(set, signal);
        await finishSetAside(set, signal);
        await purgeSet({ ...set, transaction: undefined }, signal);
      },
    },
    nextCommands: [['slipway data list', 'Show the data that is still kept']],
    report: async () => ({ text: [`\nDeleted ${set.name}.`] }),
  };
}

/** Lists this user's kept data. If the user has none, root's is used, because the kept data of k3s belongs to root. */
async function keptOnHost({ requireRoot, note, lock, settings }: Caller, wanted?: string): Promise<KeptSet[]> {
  // The lock is taken before the list is read, because another run may be about to reattach the data.
  if ((await listKept()).length > 0) await lock();
  const sets = (await listKept()).filter(
    (set) => !settings.name || isAmong(settings.name, [set.name, set.cluster.name, ...givenNames(set.settings)]),
  );
  const others = await keptByOtherAccount();
  if (others.length === 0) return sets;
  if (isRoot()) note(`${invokingUser().name} has kept data too: see \`slipway data list\`, without sudo.`);
  else if (sets.length === 0 || others.includes(wanted ?? '')) await requireRoot("k3s's kept data belongs to root");
  else note('root has kept data too: see `sudo slipway data list`.');
  return sets;
}

const warnNotListed = ({ warn }: Caller, reason: string): undefined =>
  void warn('kept-data.unlisted', `Data that was kept inside a cluster is not listed. ${reason}`);

/** If the cluster cannot be read, this warns and returns undefined. */
function unlessUnreadable<T>(caller: Caller, finding: Promise<T>): Promise<T | undefined> {
  return finding.catch((error) => {
    if (!(error instanceof SlipwayError) || error.code === 'already-running') throw error;
    return error.code === 'no-kubeconfig' ? undefined : warnNotListed(caller, error.message);
  });
}

/** Whether an uninstall has left data inside the cluster. */
async function holdsKeptData(caller: Caller, target: Target): Promise<boolean> {
  if (needsStarting(target)) warnNotListed(caller, target.apiError?.message ?? 'The cluster is stopped.');
  return target.apiReachable && hasKeptData(target.cluster);
}

async function summarizeSet(set: KeptSet): Promise<KeptSummary> {
  const { name, keptAt, reattach, objects, transaction } = set;
  const identity = objects.find(({ metadata }) => metadata.name === AGENT_STATE) as ConfigMap | undefined;
  const volumes = await mapConcurrent(set.volumes, async (each) => {
    const { volume, claim, folder, node, onHost } = each;
    const name = claim ? `${claim.metadata.namespace}/${claim.metadata.name}` : volume.metadata.name;
    if (folder === undefined)
      return {
        claim: name,
        where: onHost ?? `${pathOf(volume as Volume) ?? 'its own storage'}${node ? ` on ${node}` : ''}`,
      };
    const where = await findVolumeData(set, each);
    return where
      ? { claim: name, where }
      : { claim: name, where: join(directoryOf(set), folder), isMissing: true as const };
  });
  return {
    name,
    keptAt,
    reattach,
    transaction: transaction?.kind,
    clusterId: identity?.data?.cluster_id,
    volumes,
    files: otherFiles(set),
  };
}

async function summarizeInCluster({ cluster, settings }: Target, signal: AbortSignal): Promise<KeptSummary> {
  const kube = await cluster.kube(signal);
  const [identity, claims] = await Promise.all([
    readIdentity(kube, settings.namespace),
    monitoringClaims(kube, settings.monitoringNamespace),
  ]);
  const volumes = claims.map(({ metadata, spec }) => ({
    claim: `${metadata.namespace}/${metadata.name}`,
    where: `volume ${spec?.volumeName}`,
  }));
  return { name: IN_CLUSTER, reattach: true, clusterId: identity?.data.cluster_id, volumes };
}
