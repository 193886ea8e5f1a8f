// What this host knows of clusters, gathered for the decisions in select.ts.

import { lookup } from 'node:dns/promises';
import { readdir } from 'node:fs/promises';
import { homedir, networkInterfaces } from 'node:os';
import { dirname, join } from 'node:path';
import * as z from 'zod/mini';
import { HOST_CONFIG } from '../agent/runtimes/runtime.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { isPhantom, keyOf, listRecords, RECEIPT_DIRECTORY } from '../distros/records.ts';
import type { Caller } from '../engine/caller.ts';
import { codeOf, SlipwayError } from '../engine/errors.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { ClusterIdentity } from '../engine/receipt-format.ts';
import { parseJson } from '../engine/values.ts';
import { exists, filesAre, namesIn, readText, removeRecord, writeAtomically } from '../host/files.ts';
import { clusterDirectory, isRoot, ROOT_STATE, stateDirectory, USERS_STATE } from '../host/paths.ts';
import { invokingUser, userBehindRoot } from '../host/user.ts';
import { NOT_THE_USERS } from '../host/users-files.ts';
import { KEPT_DIRECTORY, listKept } from '../kept-data/kept-store.ts';
import { type ClusterAccess, kubeconfigFiles, loadKubeconfig, mergeKubeconfigs } from '../kube/kubeconfig.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';
import {
  type ApiEndpoint,
  type ClusterRef,
  commandFor,
  K3S,
  selectCluster,
  selectsHostAgent,
  type Traces,
  worthChoosing,
} from './select.ts';

const UNINSTALLED = 'uninstalled.json';

/** Root's files, of which any user may see the names. */
const namesInRootState = (directory: string): Promise<string[]> => readdir(join(ROOT_STATE, directory)).catch(() => []);

/** The same in the state of the account that this run is not: root's for a user, and under sudo the user's. */
async function namesInOtherState(directory: string): Promise<string[]> {
  if (!isRoot()) return namesInRootState(directory);
  const user = userBehindRoot();
  return user ? readdir(join(user.home, USERS_STATE, directory)).catch(() => []) : [];
}

/** Any user can tell, though only root can look closer. */
export async function hasK3s(): Promise<boolean> {
  // A run that was killed as it began has left only a draft of its receipt.
  return !!installedRole() || (await namesInRootState(RECEIPT_DIRECTORY)).some((name) => name.startsWith('k3s.json'));
}

/** The names in a cluster's settings. The default name in PipeOps tells no cluster from another. */
export function givenNames({ name, clusterName }: { name?: unknown; clusterName?: unknown }): string[] {
  return [name, clusterName !== SETTINGS.clusterName.default && clusterName].filter((each) => typeof each === 'string');
}

function refOf({ cluster, settings }: Receipt): ClusterRef {
  return { ...cluster, ...(cluster.type === 'existing' && { aliases: givenNames(settings) }) } as ClusterRef;
}

/** This host's k3s, and the clusters of which this user has a record. */
export async function knownClusters(): Promise<ClusterRef[]> {
  const records = (await listRecords()).filter((record) => record.cluster.type !== 'k3s' && !isPhantom(record));
  return [...(installedRole() ? [K3S] : []), ...records.map(refOf)];
}

export async function clustersOfOtherAccount(): Promise<ClusterRef[]> {
  return (await namesInOtherState(RECEIPT_DIRECTORY)).flatMap((file) => {
    const [, type, name] = /^(k3d|kind|minikube)-(.+)\.json$/.exec(file) ?? [];
    return name ? [{ type, name } as ClusterRef] : [];
  });
}

/** Chooses among this host's k3s, and the clusters of which this user has a record. */
export async function locate(settings: Settings): Promise<ClusterRef | undefined> {
  const { real = [], phantoms = [] } = Object.groupBy(
    (await listRecords()).filter(({ cluster }) => cluster.type !== 'k3s'),
    (record) => (isPhantom(record) ? 'phantoms' : 'real'),
  );
  const refs = (records: Receipt[]): ClusterRef[] => records.map(refOf);
  const k3s = (await hasK3s()) ? [K3S] : [];
  // A record with no k3s is of an install that failed, or of a removal, which must not move on to another cluster.
  const [made, tried] = installedRole() || settings.uninstallCluster ? [k3s, []] : [[], k3s];
  return selectCluster(settings, worthChoosing(settings, [...made, ...refs(real)], [...tried, ...refs(phantoms)]));
}

/** A container cluster's kubeconfig and volumes are in the state of the account that made it. With no key, any counts. */
export async function refuseOtherAccounts(key?: string): Promise<void> {
  const { type, name } = (await clustersOfOtherAccount()).find((each) => !key || keyOf(each) === key) ?? {};
  if (!type) return;
  const owner = isRoot() ? invokingUser().name : 'root';
  throw new SlipwayError('cluster-of-other-user', `The ${type} cluster ${name} belongs to ${owner}.`, {
    fix: `Run the same command as ${owner}, ${isRoot() ? 'without' : 'with'} sudo.`,
  });
}

export async function isAboutHostAgent({ overrides, settings }: Caller): Promise<boolean> {
  return selectsHostAgent(overrides, settings, await exists(HOST_CONFIG));
}

/** Kept data goes back only into the same kind of cluster, under the same name. */
export async function whereDataWaits(settings: Settings): Promise<ClusterRef | undefined> {
  if ((await namesInRootState(KEPT_DIRECTORY)).includes('k3s.json')) return K3S;
  const waiting = (await listKept()).filter(({ reattach }) => reattach).map(({ cluster }) => cluster);
  return selectCluster(settings, waiting);
}

/** A sentence for each set of data that waits for another install than that of this cluster. */
export async function dataPassedBy(key: string | undefined): Promise<string[]> {
  const own = (await listKept()).filter(({ name, reattach }) => reattach && name !== key);
  // A dry run of k3s by an ordinary user is of the install that root would make.
  const others = (await keptByOtherAccount()).filter(
    (name) => !name.includes('.') && (name !== 'k3s' || key !== 'k3s'),
  );
  return [
    ...own.map(
      ({ name, cluster }) =>
        `The data kept as ${name} is not used here. It waits for \`${commandFor(cluster, ['install'])}\`.`,
    ),
    ...others.map(
      (name) =>
        `The data kept as ${name} is not used here. It waits for an install ${isRoot() ? 'without' : 'with'} sudo.`,
    ),
  ];
}

export async function keptByOtherAccount(): Promise<string[]> {
  return (await namesInOtherState(KEPT_DIRECTORY)).flatMap((file) => /^(.+)\.json$/.exec(file)?.[1] ?? []);
}

/** Under sudo, the kubeconfig that is meant is nearly always that of the user who typed the command. */
export async function defaultKubeconfigs(): Promise<string[]> {
  const { home } = invokingUser();
  return kubeconfigFiles(isRoot() && (await exists(join(home, '.kube/config'))) ? home : homedir());
}

export async function gatherTraces({ uninstallCluster }: Settings): Promise<Traces> {
  // The removal of a cluster never turns to the current context, and no run could use a file that it may not read.
  const kubeconfig = await mergeKubeconfigs(await defaultKubeconfigs()).catch((error) => {
    if (uninstallCluster || codeOf(error) === NOT_THE_USERS) return mergeKubeconfigs([]);
    throw error;
  });
  const contexts = kubeconfig.contexts.flatMap(({ name }) => /^slipway-(.+)$/.exec(name)?.[1] ?? []);
  const keys = new Set([...(await namesIn(dirname(clusterDirectory('any')))), ...contexts]);
  const unrecorded = [...keys].flatMap((key) => {
    const [, type, name] = /^(k3d|kind|minikube)-(.+)$/.exec(key) ?? [];
    return type && name ? [{ type, name } as ClusterRef] : [];
  });
  return {
    unrecorded,
    uninstalled: await readUninstalled(),
    isKnownToOtherAccount: (await namesInOtherState(RECEIPT_DIRECTORY)).length > 0,
    currentContext: kubeconfig.currentContext || undefined,
  };
}

/** The other account's counts too, since sudo may have been added or dropped. That, or a damaged one, names no cluster. */
async function readUninstalled(): Promise<ClusterIdentity | undefined> {
  const own = await readText(join(stateDirectory(), UNINSTALLED));
  if (own === undefined && !(await namesInOtherState('.')).includes(UNINSTALLED)) return undefined;
  return parseUninstalled(own ?? '') ?? { type: 'unknown', name: '' };
}

export function parseUninstalled(text: string): ClusterIdentity | undefined {
  const cluster = z.object({
    type: z.string(),
    name: z.string(),
    uid: z.optional(z.string()),
    context: z.optional(z.string()),
  });
  return z.object({ format: z.literal(1), cluster }).safeParse(parseJson(text)).data?.cluster;
}

/** The note outlives the cluster's record. It is optional, since a full disk must not stop an uninstall. */
export function noteUninstallStep({ type, name, uid, context }: ClusterIdentity): Step {
  const text = `${JSON.stringify({ format: 1, cluster: { type, name, uid, context } })}\n`;
  return {
    id: 'records.note',
    title: 'Note which cluster this uninstall is for',
    bookkeeping: true,
    optional: true,
    inspect: async () => doneIf(await filesAre({ [join(stateDirectory(), UNINSTALLED)]: text })),
    async apply() {
      await forgetUninstall();
      await writeAtomically(join(stateDirectory(), UNINSTALLED), text);
    },
  };
}

/** With any draft that a killed run left. */
export function forgetUninstall(): Promise<void> {
  return removeRecord(join(stateDirectory(), UNINSTALLED));
}

/** `uid` is left out for a server that has not answered. */
export async function readEndpoint(access: ClusterAccess, uid: string | undefined): Promise<ApiEndpoint> {
  const { server, ca, cluster } = await loadKubeconfig(access);
  const host = URL.parse(server)?.hostname.replace(/^\[|\]$/g, '') ?? '';
  const addresses = (await lookup(host, { all: true }).catch(() => [])).map(({ address }) => address);
  const own = Object.values(networkInterfaces()).flatMap((list = []) => list.map(({ address }) => address));
  const isOwn = (address: string): boolean => /^(127\.|0\.0\.0\.0$|::1?$)/.test(address) || own.includes(address);
  const isOnThisHost = !cluster.fields['proxy-url'] && addresses.length > 0 && addresses.every(isOwn);
  return { server, uid, ca, isOnThisHost };
}
