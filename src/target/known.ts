// What this host knows of clusters: which there are, for the decisions in select.ts, and the settings of each.

import { lookup } from 'node:dns/promises';
import { readdir } from 'node:fs/promises';
import { homedir, networkInterfaces } from 'node:os';
import { dirname, join } from 'node:path';
import { HOST_CONFIG } from '../agent/runtimes/runtime.ts';
import { VERSION_SETTINGS } from '../distros/complete.ts';
import { MADE_CLUSTER } from '../distros/distro.ts';
import { settingsInForce } from '../distros/k3s/in-force.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { keyOf, listRecords, RECEIPT_FOLDER } from '../distros/records.ts';
import type { Caller } from '../engine/caller.ts';
import { usageError } from '../engine/errors.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { ClusterIdentity } from '../engine/receipt-format.ts';
import { parseJson, withoutUnset } from '../engine/values.ts';
import { exists, filesAre, namesIn, readText, removeRecord, writeAtomically } from '../host/files.ts';
import { clusterFolder, isRoot, ROOT_STATE, stateFolder } from '../host/paths.ts';
import { invokingUser } from '../host/user.ts';
import { KEPT_FOLDER, type KeptSet, listKept, readKept } from '../kept-data/kept-store.ts';
import { type ClusterAccess, kubeconfigFiles, loadKubeconfig, mergeKubeconfigs } from '../kube/kubeconfig.ts';
import { type Overrides, resolveSettings } from '../settings/resolve.ts';
import { nameOf } from '../settings/setting.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';
import {
  type ApiEndpoint,
  type ClusterRef,
  K3S,
  selectCluster,
  selectsHostAgent,
  type Traces,
  theOnly,
} from './select.ts';

const UNINSTALLED = 'uninstalled.json';

/** Root's files, of which any user may see the names. */
const namesInRootState = (directory: string): Promise<string[]> => readdir(join(ROOT_STATE, directory)).catch(() => []);

/** Any user can tell, though only root can look closer. */
export async function hasK3s(): Promise<boolean> {
  // A run that was killed as it began has left only a draft of its receipt.
  return !!installedRole() || (await namesInRootState(RECEIPT_FOLDER)).some((name) => name.startsWith('k3s.json'));
}

/** Chooses among this host's k3s, and the clusters of which this user has a record. */
export async function locate(settings: Settings): Promise<ClusterRef | undefined> {
  const recorded = (await listRecords()).map(({ cluster }) => cluster as ClusterRef);
  return selectCluster(settings, [
    ...((await hasK3s()) ? [K3S] : []),
    ...recorded.filter(({ type }) => type !== 'k3s'),
  ]);
}

export async function isAboutHostAgent({ overrides, settings }: Caller): Promise<boolean> {
  return selectsHostAgent(overrides, settings, await exists(HOST_CONFIG));
}

/** Kept data goes back only into the same kind of cluster, under the same name. */
export async function whereDataWaits(): Promise<ClusterRef | undefined> {
  if ((await namesInRootState(KEPT_FOLDER)).includes('k3s.json')) return K3S;
  return theOnly((await listKept()).filter(({ reattach }) => reattach).map(({ cluster }) => cluster as ClusterRef));
}

/** Under sudo, the kubeconfig that is meant is nearly always that of the user who typed the command. */
export async function defaultKubeconfigs(): Promise<string[]> {
  const { home } = invokingUser();
  return kubeconfigFiles(isRoot() && (await exists(join(home, '.kube/config'))) ? home : homedir());
}

export async function gatherTraces({ uninstallCluster }: Settings): Promise<Traces> {
  // The removal of a cluster never turns to the current context, so it can do without a sound kubeconfig.
  const kubeconfig = await mergeKubeconfigs(await defaultKubeconfigs()).catch((error) => {
    if (uninstallCluster) return mergeKubeconfigs([]);
    throw error;
  });
  const contexts = kubeconfig.contexts.flatMap(({ name }) => /^slipway-(.+)$/.exec(name)?.[1] ?? []);
  const keys = new Set([...(await namesIn(dirname(clusterFolder('any')))), ...contexts]);
  const unrecorded = [...keys].flatMap((key) => {
    const [, type, name] = /^(k3d|kind|minikube)-(.+)$/.exec(key) ?? [];
    return type && name ? [{ type, name } as ClusterRef] : [];
  });
  return { unrecorded, uninstalled: await readUninstalled(), currentContext: kubeconfig.currentContext || undefined };
}

/** Root's counts too, since this user's last uninstall may have gone on under sudo. A damaged one names no cluster. */
async function readUninstalled(): Promise<ClusterIdentity | undefined> {
  const own = await readText(join(stateFolder(), UNINSTALLED));
  if (own === undefined && !(await namesInRootState('.')).includes(UNINSTALLED)) return undefined;
  return parseJson<{ cluster?: ClusterIdentity } | null>(own)?.cluster ?? { type: 'unknown', name: '' };
}

/** The note outlives the cluster's record. It is optional, since a full disk must not stop an uninstall. */
export function noteUninstallStep({ type, name, uid, context }: ClusterIdentity): Step {
  const text = `${JSON.stringify({ format: 1, cluster: { type, name, uid, context } })}\n`;
  return {
    id: 'records.note',
    title: 'Note which cluster this uninstall is for',
    optional: true,
    inspect: async () => doneIf(await filesAre({ [join(stateFolder(), UNINSTALLED)]: text })),
    async apply() {
      await forgetUninstall();
      await writeAtomically(join(stateFolder(), UNINSTALLED), text);
    },
  };
}

/** With any draft that a killed run left. */
export function forgetUninstall(): Promise<void> {
  return removeRecord(join(stateFolder(), UNINSTALLED));
}

/** `uid` is left out for a server that has not answered. */
export async function readEndpoint(access: ClusterAccess, uid: string | undefined): Promise<ApiEndpoint> {
  const { server = '', caData, proxyUrl } = (await loadKubeconfig(access)).getCurrentCluster() ?? {};
  const host = URL.parse(server)?.hostname.replace(/^\[|\]$/g, '') ?? '';
  const addresses = (await lookup(host, { all: true }).catch(() => [])).map(({ address }) => address);
  const own = Object.values(networkInterfaces()).flatMap((list = []) => list.map(({ address }) => address));
  const isOwn = (address: string): boolean => /^(127\.|0\.0\.0\.0$|::1?$)/.test(address) || own.includes(address);
  return { server, uid, ca: caData, isOnThisHost: !proxyUrl && addresses.length > 0 && addresses.every(isOwn) };
}

/** Changing one of these under a k3s that has data would orphan the node, its pods or the data. */
const FIXED_FOR_LIFE = ['dataDir', 'nodeName', 'podCidr', 'serviceCidr'] as const;

/** What this host holds for one cluster. */
export interface HostSettings {
  /** With the distribution's own version variable taken as the version. */
  overrides: Overrides;
  /** The receipt's, and over them those that k3s runs with. */
  previous: Overrides;
  /** Data that an uninstall kept. */
  kept?: KeptSet;
}

export async function readHostSettings(caller: Caller, type: DistroType, receipt: Receipt): Promise<HostSettings> {
  const version = caller.overrides.kubernetesVersion ?? caller.overrides[VERSION_SETTINGS[type]];
  const overrides = { ...caller.overrides, ...(version && { kubernetesVersion: version }) };
  const kept = await readKept(keyOf(receipt.cluster));
  if (type !== 'k3s') return { overrides, previous: receipt.settings, kept };

  const live = withoutUnset(await settingsInForce(caller.signal));
  for (const key of installedRole() ? FIXED_FOR_LIFE : []) {
    if (!overrides[key] || !live[key] || overrides[key] === live[key]) continue;
    throw usageError(
      'bad-setting',
      `--${nameOf(key, SETTINGS[key])} is ${overrides[key]}, but k3s on this host was set up with ${live[key]}, and that cannot change.`,
      'Leave it out; or run `slipway uninstall --keep-data --uninstall-k3s` and install again with it.',
    );
  }
  const dataDir = receipt.find(MADE_CLUSTER, 'k3s')?.details?.dataDir as string | undefined;
  return { overrides, previous: { ...receipt.settings, ...(dataDir && { dataDir }), ...live }, kept };
}

/** The settings that come back with kept data, under those that the host holds. */
export function rememberedOnHost({ overrides, previous, kept }: HostSettings): Overrides {
  if (!kept || overrides.fresh) return previous;
  // The host may have another name and address by now. A worker keeps its name, to which its volumes are tied.
  const {
    nodeName,
    nodeIp: _ip,
    kubernetesVersion: _version,
    server: _server,
    ...lasting
  } = kept.settings as Overrides;
  return { ...lasting, ...(kept.cluster.role === 'worker' && { nodeName }), ...previous };
}

/** The overrides, over the cluster's own settings, over the host's, over the defaults. */
export function layerSettings(onHost: HostSettings, inCluster: Overrides = {}): Settings {
  return resolveSettings(onHost.overrides, { ...rememberedOnHost(onHost), ...inCluster });
}
