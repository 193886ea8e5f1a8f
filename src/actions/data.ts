// `data list` and `data purge`.

import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { monitoringClaims } from '../addons/monitoring/storage.ts';
import { readIdentity } from '../agent/identity.ts';
import { AGENT_STATE } from '../agent/manifests.ts';
import { keyOf, listRecords } from '../distros/records.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import { gatherFacts } from '../host/facts/gather.ts';
import { isRoot, ROOT_STATE } from '../host/paths.ts';
import { eraseEntries } from '../kept-data/erase.ts';
import { folderOf, forgetKept, KEPT_FOLDER, type KeptSet, listKept } from '../kept-data/kept-store.ts';
import { hasKeptData } from '../kept-data/reattach.ts';
import { describeVolume, pathOf } from '../kept-data/volumes.ts';
import type { ConfigMap, Volume } from '../kube/objects.ts';
import { findRemovalTarget, findTarget } from '../target/open.ts';
import { describeHost, needsStarting, type Target } from '../target/target.ts';
import type { Action, Report } from './action.ts';
import { uninstall } from './uninstall.ts';

/** The name under which data that was kept in a running cluster is listed. */
const IN_CLUSTER = 'in-cluster';
const ERASE_WITHIN_MS = 3_600_000;

interface KeptSummary {
  name: string;
  keptAt?: string;
  /** Whether the next install takes it up. */
  reattach: boolean;
  clusterId?: string;
  volumes: { claim: string; where: string }[];
}

export async function list(given: Caller): Promise<Report> {
  const caller = withoutLocks(given);
  const kept = (await keptOnHost(caller)).map(summarizeSet);
  const target = await clusterWithKeptData(caller, findTarget(caller));
  if (target) kept.push(await summarizeInCluster(target, caller.signal));
  const lines = kept.flatMap(({ name, keptAt, reattach, clusterId, volumes }) => [
    `${name}: ${keptAt ? `kept on ${keptAt.slice(0, 10)}, ` : ''}${reattach ? 'for the next install' : 'set aside by --fresh'}`,
    clusterId && `  agent identity, cluster ID ${clusterId}`,
    ...volumes.map(({ claim, where }) => `  ${claim}\n    ${where}`),
  ]);
  return { json: { kept }, text: kept.length > 0 ? lines : ['No data is kept.'] };
}

export async function purge(caller: Caller, [wanted]: string[]): Promise<Action | Report> {
  const sets = await keptOnHost(caller, wanted);
  const find = async (): Promise<Target | undefined> => (await findRemovalTarget(caller)).target;
  const target = !wanted || wanted === IN_CLUSTER ? await clusterWithKeptData(caller, find()) : undefined;
  const names = [...sets.map(({ name }) => name), ...(target ? [IN_CLUSTER] : [])];
  if (names.length === 0 && !wanted) return { text: ['No data is kept.'] };
  const name = wanted ?? (names.length === 1 ? names[0] : undefined);
  if (target && name === IN_CLUSTER) return uninstall(caller, target);

  const set = sets.find((each) => each.name === name);
  if (!set) {
    const problem = wanted ? `No data is kept as ${wanted}.` : 'More than one set of data is kept.';
    const fix = names.length > 0 ? `Name one of: ${names.join(', ')}.` : 'See `slipway data list`.';
    throw usageError('bad-usage', problem, fix);
  }
  await caller.lock();
  if (set.reattach && (await listRecords()).some(({ cluster }) => keyOf(cluster) === set.name)) {
    const message = `An install or uninstall of ${set.name} is unfinished, and its cluster may be using this data.`;
    throw new SlipwayError('kept-data-in-use', message, { fix: 'Run that command again first.' });
  }
  const { here = [], elsewhere = [] } = Object.groupBy(set.volumes, ({ folder }) =>
    folder === undefined ? 'elsewhere' : 'here',
  );
  return {
    target: `the data kept as ${set.name} on ${describeHost()}`,
    removes: [...here.map(describeVolume), `the identity and settings kept as ${set.name}`],
    keeps: elsewhere.map((each) => `${describeVolume(each)}, whose bytes lie elsewhere`),
    plan: {
      id: 'data.purge',
      title: `Erase the data kept as ${set.name}`,
      timeoutMs: ERASE_WITHIN_MS,
      async apply({ signal }) {
        const facts = await gatherFacts(caller.settings);
        const nodeImage = set.settings.nodeImage as string | undefined;
        await eraseEntries(keyOf(set.cluster), set.entries, facts, signal, nodeImage);
        await forgetKept(set.name);
      },
    },
    report: async () => ({ text: [`\nErased ${set.name}.`] }),
  };
}

/** This user's kept data. One who has none means root's, since that is where k3s's is. */
async function keptOnHost({ requireRoot, note }: Caller, wanted?: string): Promise<KeptSet[]> {
  const sets = await listKept();
  const roots = isRoot() ? [] : await readdir(join(ROOT_STATE, KEPT_FOLDER)).catch((): string[] => []);
  if (roots.length === 0) return sets;
  if (sets.length === 0 || roots.includes(`${wanted}.json`)) await requireRoot("k3s's kept data belongs to root");
  note('root has kept data too: see `sudo slipway data list`.');
  return sets;
}

/** The cluster at hand, if an uninstall has left data in it. One that cannot be asked is named in a warning. */
async function clusterWithKeptData(caller: Caller, finding: Promise<Target | undefined>): Promise<Target | undefined> {
  const unasked = (reason: string): undefined =>
    void caller.warn(`Data that was kept inside a cluster is not listed. ${reason}`);
  const target = await finding.catch((error) => {
    if (!(error instanceof SlipwayError) || error.code === 'already-running') throw error;
    return error.code === 'no-kubeconfig' ? undefined : unasked(error.message);
  });
  if (target && needsStarting(target)) return unasked(target.apiError?.message ?? 'It is stopped.');
  return target?.apiReachable && (await hasKeptData(target.cluster)) ? target : undefined;
}

function summarizeSet(set: KeptSet): KeptSummary {
  const { name, keptAt, reattach, objects } = set;
  const identity = objects.find(({ metadata }) => metadata.name === AGENT_STATE) as ConfigMap | undefined;
  const volumes = set.volumes.map(({ volume, claim, folder, node }) => ({
    claim: claim ? `${claim.metadata.namespace}/${claim.metadata.name}` : volume.metadata.name,
    where:
      folder === undefined
        ? `${pathOf(volume as Volume) ?? 'its own storage'}${node ? ` on ${node}` : ''}`
        : join(folderOf(set), folder),
  }));
  return { name, keptAt, reattach, clusterId: identity?.data?.cluster_id, volumes };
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
