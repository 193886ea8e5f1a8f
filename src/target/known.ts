// Collects what this host knows about clusters, as input for the decisions in select.ts.

import { lookup } from 'node:dns/promises';
import { readdir } from 'node:fs/promises';
import { homedir, networkInterfaces } from 'node:os';
import { dirname, join } from 'node:path';
import * as z from 'zod/mini';
import { HOST_CONFIG } from '../agent/runtimes/runtime.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { isFailedCreation, keyOf, listRecords, RECEIPT_DIRECTORY } from '../distros/records.ts';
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

/** Lists files in root's state directory. Any user can see their names. */
const namesInRootState = (directory: string): Promise<string[]> => readdir(join(ROOT_STATE, directory)).catch(() => []);

/** Lists files in the other account's state directory: root's when run as a user, and the user's when run with sudo. */
async function namesInOtherState(directory: string): Promise<string[]> {
  if (!isRoot()) return namesInRootState(directory);
  const user = userBehindRoot();
  return user ? readdir(join(user.home, USERS_STATE, directory)).catch(() => []) : [];
}

/** Any user can detect k3s, although only root can read its details. */
export async function hasK3s(): Promise<boolean> {
  // A run that was killed at its start may have left only the temporary file of its receipt.
  return !!installedRole() || (await namesInRootState(RECEIPT_DIRECTORY)).some((name) => name.startsWith('k3s.json'));
}

/** Returns the names in a cluster's settings. The default name in PipeOps is omitted, because it is not unique. */
export function givenNames({ name, clusterName }: { name?: unknown; clusterName?: unknown }): string[] {
  return [name, clusterName !== SETTINGS.clusterName.default && clusterName].filter((each) => typeof each === 'string');
}

function refOf({ cluster, settings }: Receipt): ClusterRef {
  return { ...cluster, ...(cluster.type === 'existing' && { aliases: givenNames(settings) }) } as ClusterRef;
}

/** Lists this host's k3s, and the clusters for which this user has a receipt. */
export async function knownClusters(): Promise<ClusterRef[]> {
  const records = (await listRecords()).filter((record) => record.cluster.type !== 'k3s' && !isFailedCreation(record));
  return [...(installedRole() ? [K3S] : []), ...records.map(refOf)];
}

export async function clustersOfOtherAccount(): Promise<ClusterRef[]> {
  return (await namesInOtherState(RECEIPT_DIRECTORY)).flatMap((file) => {
    const [, type, name] = /^(k3d|kind|minikube)-(.+)\.json$/.exec(file) ?? [];
    return name ? [{ type, name } as ClusterRef] : [];
  });
}

/** Chooses among this host's k3s and the clusters for which this user has a receipt. */
export async function locate(settings: Settings): Promise<ClusterRef | undefined> {
  const { real = [], phantoms = [] } = Object.groupBy(
    (await listRecords()).filter(({ cluster }) => cluster.type !== 'k3s'),
    (record) => (isFailedCreation(record) ? 'phantoms' : 'real'),
  );
  const refs = (records: Receipt[]): ClusterRef[] => records.map(refOf);
  const k3s = (await hasK3s()) ? [K3S] : [];
  // A receipt without k3s is left by a failed install or by an uninstall. A repeated uninstall must not select another
  // cluster.
  const [made, tried] = installedRole() || settings.uninstallCluster ? [k3s, []] : [[], k3s];
  return selectCluster(settings, worthChoosing(settings, [...made, ...refs(real)], [...tried, ...refs(phantoms)]));
}

/**
 * Throws if the other account created this container cluster, because its kubeconfig and volumes are in that account's
 * state directory. Without `key`, any cluster of the other account matches.
 */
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

/** Kept data is reattached only to a cluster of the same type and name. */
export async function whereDataWaits(settings: Settings): Promise<ClusterRef | undefined> {
  if ((await namesInRootState(KEPT_DIRECTORY)).includes('k3s.json')) return K3S;
  const waiting = (await listKept()).filter(({ reattach }) => reattach).map(({ cluster }) => cluster);
  return selectCluster(settings, waiting);
}

/** Returns a warning for each set of kept data that belongs to a different cluster than this one. */
export async function dataPassedBy(key: string | undefined): Promise<string[]> {
  const own = (await listKept()).filter(({ name, reattach }) => reattach && name !== key);
  // When an ordinary user does a dry run for k3s, it shows the install that root would do.
  const others = (await keptByOtherAccount()).filter(
    (name) => !name.includes('.') && (name !== 'k3s' || key !== 'k3s'),
  );
  return [
    ...own.map(
      ({ name, cluster }) =>
        `The data kept as ${name} is not used here. To reattach it, run \`${commandFor(cluster, ['install'])}\`.`,
    ),
    ...others.map(
      (name) =>
        `The data kept as ${name} is not used here. To reattach it, run the install ${isRoot() ? 'without' : 'with'} sudo.`,
    ),
  ];
}

export async function keptByOtherAccount(): Promise<string[]> {
  return (await namesInOtherState(KEPT_DIRECTORY)).flatMap((file) => /^(.+)\.json$/.exec(file)?.[1] ?? []);
}

/** Under sudo, the user nearly always means their own kubeconfig, not root's. */
export async function defaultKubeconfigs(): Promise<string[]> {
  const { home } = invokingUser();
  return kubeconfigFiles(isRoot() && (await exists(join(home, '.kube/config'))) ? home : homedir());
}

export async function gatherTraces({ uninstallCluster }: Settings): Promise<Traces> {
  // A cluster removal never falls back to the current context, and no run could use a file that it is not allowed to
  // read.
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

/**
 * Reads the record of the last uninstall. The other account's record is also considered, because sudo may have been
 * added or dropped. That record, or a corrupt one, identifies no cluster.
 */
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

/**
 * This record is kept after the receipt is deleted. The step is optional, because a full disk must not stop an
 * uninstall.
 */
export function noteUninstallStep({ type, name, uid, context }: ClusterIdentity): Step {
  const text = `${JSON.stringify({ format: 1, cluster: { type, name, uid, context } })}\n`;
  return {
    id: 'records.note',
    title: 'Record which cluster this uninstall is for',
    kind: 'record',
    bookkeeping: true,
    optional: true,
    inspect: async () => doneIf(await filesAre({ [join(stateDirectory(), UNINSTALLED)]: text })),
    async apply() {
      await forgetUninstall();
      await writeAtomically(join(stateDirectory(), UNINSTALLED), text);
    },
  };
}

/** Also removes any temporary file that a killed run left. */
export function forgetUninstall(): Promise<void> {
  return removeRecord(join(stateDirectory(), UNINSTALLED));
}

/** `uid` is undefined if the server has not responded. */
export async function readEndpoint(access: ClusterAccess, uid: string | undefined): Promise<ApiEndpoint> {
  const { server, ca, cluster } = await loadKubeconfig(access);
  const host = URL.parse(server)?.hostname.replace(/^\[|\]$/g, '') ?? '';
  const addresses = (await lookup(host, { all: true }).catch(() => [])).map(({ address }) => address);
  const own = Object.values(networkInterfaces()).flatMap((list = []) => list.map(({ address }) => address));
  const isOwn = (address: string): boolean => /^(127\.|0\.0\.0\.0$|::1?$)/.test(address) || own.includes(address);
  const isOnThisHost = !cluster.fields['proxy-url'] && addresses.length > 0 && addresses.every(isOwn);
  return { server, uid, ca, isOnThisHost };
}
