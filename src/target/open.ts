// Loads everything that is known about a selected cluster. Slipway becomes root here if the cluster requires that.

import { readWebhook } from '../addons/alerts/webhook.ts';
import { agentSettingsInForce, findAgent, readAgent } from '../agent/live.ts';
import { completeSettings } from '../distros/complete.ts';
import { type ClusterState, type LocalCluster, MADE_CLUSTER } from '../distros/distro.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { isOneOfSeveral, keyOf, listRecords, openRecord } from '../distros/records.ts';
import type { Caller } from '../engine/caller.ts';
import { codeOf, SlipwayError, usageError } from '../engine/errors.ts';
import { withoutUnset } from '../engine/values.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { reuseUnitPropertiesUntil } from '../host/systemd.ts';
import { type Capabilities, Cluster } from '../kube/cluster.ts';
import { type ClusterAccess, mergeKubeconfigs } from '../kube/kubeconfig.ts';
import { type Overrides, resolveSettings } from '../settings/resolve.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';
import { chooseType, offerCurrentContext } from './first-choice.ts';
import { layerSettings, readHostSettings } from './host-settings.ts';
import {
  dataPassedBy,
  defaultKubeconfigs,
  gatherTraces,
  hasK3s,
  knownClusters,
  locate,
  readEndpoint,
  refuseOtherAccounts,
  whereDataWaits,
} from './known.ts';
import { isUnknownName, locateKnown, unknownName, withName } from './name.ts';
import {
  type ApiEndpoint,
  type ClusterRef,
  FROM_KUBECONFIG,
  isSameCluster,
  K3S,
  selectFromTraces,
  selectOfType,
  type Traces,
} from './select.ts';
import { commandOn, describeCluster, type Target, withSettings } from './target.ts';
import { admitTransactions } from './transactions.ts';

export const NOTHING_KNOWN: Capabilities = { ours: false, ingress: false, metricsServer: false, loadBalancer: false };
const ANSWER_WITHIN_MS = 10_000;
const AFTER_START_WITHIN_MS = 120_000;

interface OpenOptions {
  facts?: HostFacts;
  /**
   * The preflight checks run next, and report any problem with the container runtime. API reads are cached until the
   * first change.
   */
  forInstall?: boolean;
  /** The command reads the cluster once and changes nothing, so its reads are shared too. */
  forReport?: boolean;
  /** The cluster has just been started, so it may be slow, and it is an error if it does not respond. */
  mustAnswer?: boolean;
}

/** Opens the cluster that the settings select or this host knows, or else the one that kubectl would use. */
export async function findTarget(caller: Caller, options?: Pick<OpenOptions, 'forReport'>): Promise<Target> {
  return openTarget(caller, (await locateKnown(caller.settings)) ?? FROM_KUBECONFIG, options);
}

/**
 * Like `findTarget`, for a command that deletes. A repeated command never selects another cluster, so it may find none.
 */
export async function findRemovalTarget(caller: Caller): Promise<{ target?: Target; traces?: Traces }> {
  const located = await locate(caller.settings);
  const isUnknown = await isUnknownName(caller.settings, located);
  const traces = located && !isUnknown ? undefined : await gatherTraces(caller.settings);
  const ref = traces ? selectFromTraces(caller.settings, traces) : located;
  if (isUnknown && !ref && (await knownClusters()).length > 0) throw await unknownName(caller.settings.name ?? '');
  const unlessGuessed = (error: unknown): undefined => {
    if (!traces || codeOf(error) !== 'no-kubeconfig') throw error;
  };
  return {
    target: ref && (await openTarget(caller, ref).catch(unlessGuessed)),
    traces,
  };
}

/** Like `findTarget`, for a command that needs the cluster's API. */
export async function findRunningTarget(caller: Caller): Promise<Target> {
  const target = await findTarget(caller);
  if (target.apiReachable) return target;
  const [verb, command] = target.local?.state === 'absent' ? ['Create', 'install'] : ['Start', 'start'];
  const fix = `${verb} it with \`${target.local && commandOn(target.local, command)}\`, or select another cluster with --name or --context.`;
  const message = `The ${target.cluster.type} cluster is not running.`;
  throw target.apiError ?? new SlipwayError('cluster-unreachable', message, { fix });
}

/**
 * Chooses the cluster for an install: the one that this host has, or else the type that suits the host. `slipway check`
 * continues even if no type can run.
 */
export async function chooseTarget(caller: Caller, purpose: { changes: boolean; isCheck?: boolean }): Promise<Target> {
  const { settings } = caller;
  let ref = (await locate(settings)) ?? (settings.fresh ? undefined : await whereDataWaits(settings));
  let facts: HostFacts | undefined;
  if (!ref) {
    facts = await (await import('../host/facts/gather.ts')).gatherFacts(settings);
    ref =
      (await offerCurrentContext(caller, facts, purpose.changes)) ??
      selectOfType(await chooseType(caller, facts, !!purpose.isCheck), settings, []);
  }
  if (ref.type === 'k3s' && purpose.changes && process.platform === 'linux')
    await caller.requireRoot('k3s needs root', { clusterType: 'k3s' });
  const target = await openTarget(caller, ref, { facts, forInstall: true });
  for (const text of await dataPassedBy(target.local?.site.key)) caller.warn('kept-data.unused', text);
  return target;
}

export async function openTarget(caller: Caller, ref: ClusterRef, options: OpenOptions = {}): Promise<Target> {
  const opened = await (ref.type === 'existing'
    ? openContext(caller, ref, options)
    : openLocal(caller, ref.type, ref.name, options));
  const target = withName(caller, opened, options.forInstall);
  caller.noteSettings(target.settings);
  const context = ref.type !== 'existing' && (await contextToCompare(caller.settings, target, options));
  if (!context) return target;
  const named = new Cluster('existing', await accessTo(ref, caller.settings.kubeconfig, context), NOTHING_KNOWN);
  if (await leadsTo(await readEndpoint(named.access, await named.uid().catch(() => undefined)), target)) return target;
  throw usageError(
    'ambiguous-cluster',
    `The cluster type is ${ref.type}, but the context ${context} does not point to ${describeCluster(target)} on this host.`,
    'To use the cluster on this host, remove --context and --kubeconfig. To use the cluster of the context, pass --cluster-type existing.',
  );
}

/** --kubeconfig selects the file's current context, unless the file has, or will get, this cluster's entry. */
async function contextToCompare(
  { kubeconfig, context }: Settings,
  { local, receipt }: Target,
  { forInstall }: OpenOptions,
): Promise<string | undefined> {
  if (context || !kubeconfig || forInstall || local?.state === 'absent') return context;
  const { userEntries } = await import('../distros/user-kubeconfig.ts');
  if (userEntries(receipt).some(({ file }) => file === kubeconfig)) return undefined;
  return (await mergeKubeconfigs([kubeconfig])).currentContext;
}

/** Opens a local cluster again after it has been started, because its stored settings can be read only then. */
export async function reopenTarget(caller: Caller, { distro, site }: NonNullable<Target['local']>): Promise<Target> {
  return withName(caller, await openLocal(caller, distro.type, site.name, { mustAnswer: true }));
}

async function accessTo(ref: ClusterRef, kubeconfig?: string, context = ref.context): Promise<ClusterAccess> {
  return { files: kubeconfig ? [kubeconfig] : (ref.kubeconfig ?? (await defaultKubeconfigs())), context };
}

async function leadsTo(context: ApiEndpoint, { cluster, apiReachable }: Target): Promise<boolean> {
  const local = await readEndpoint(cluster.access, apiReachable ? await cluster.uid() : undefined).catch(() => {});
  return !!local && isSameCluster(context, local);
}

async function openContext(caller: Caller, ref: ClusterRef, options: OpenOptions): Promise<Target> {
  const access = await accessTo(ref, caller.settings.kubeconfig, caller.settings.context);
  const cluster = new Cluster('existing', access, NOTHING_KNOWN);
  const uid = await cluster.uid();
  const { context, server } = (await cluster.kube(caller.signal)).connection;
  // Helm and kubectl must use the same cluster even if the current context changes during the run.
  access.context = context;
  if (ref.uid && ref.uid !== uid) {
    throw usageError(
      'ambiguous-cluster',
      `The context ${context} now points to a different cluster than when Slipway last used it.`,
      `To use the cluster that it points to now, pass --context ${context}.`,
    );
  }
  const local = await openIfLocal(caller, cluster, options);
  if (local) return local;

  await caller.lock(uid);
  const [receipt, inCluster] = await Promise.all([
    openRecord({ type: 'existing', name: uid, uid, kubeconfig: access.files, context }),
    readClusterSettings(caller, cluster, options),
  ]);
  receipt.warnIfDamaged(caller);
  const record = await cluster.receipt();
  if (record.made(MADE_CLUSTER).length > 0 && record.cluster.type !== 'existing') {
    const { DISTROS } = await import('../distros/list.ts');
    cluster.capabilities = { ...DISTROS[record.cluster.type as DistroType].capabilities, ours: true };
  }
  const previous = { ...receipt.settings, ...inCluster };
  const settings = resolveSettings(caller.overrides, previous);
  return withSettings(
    {
      cluster,
      server,
      receipt,
      previous,
      settings,
      apiReachable: true,
      transactions: await admitTransactions(caller, receipt, true),
    },
    { clusterType: 'existing' },
  );
}

/** Opens the local cluster that a context points to, if Slipway manages that cluster. */
async function openIfLocal(caller: Caller, cluster: Cluster, options: OpenOptions): Promise<Target | undefined> {
  const uid = await cluster.uid();
  const records = (await listRecords()).map((record) => record.cluster as ClusterRef);
  const recorded = records.find((each) => each.uid === uid && each.type !== 'existing');
  // An ordinary user cannot read the receipt of this host's k3s, which only root can remove.
  const mayBeK3s = caller.settings.uninstallCluster && (await hasK3s());
  const candidate = recorded ?? (mayBeK3s && (await cluster.receipt()).cluster.type === 'k3s' ? K3S : undefined);
  if (!candidate) return undefined;
  const endpoint = await readEndpoint(cluster.access, uid);
  if (candidate.type === 'k3s' && !endpoint.isOnThisHost) return undefined;
  // No cluster type is passed to the root process, so that it repeats the comparison itself.
  if (candidate.type === 'k3s') await caller.requireRoot('k3s needs root');
  const target = await openLocal(caller, candidate.type as DistroType, candidate.name, options);
  return (await leadsTo(endpoint, target)) ? target : undefined;
}

async function openLocal(caller: Caller, type: DistroType, name: string, options: OpenOptions): Promise<Target> {
  const { signal } = caller;
  if (type === 'k3s' && (await hasK3s())) await caller.requireRoot('k3s needs root', { clusterType: type });
  await caller.lock();
  if (options.forInstall || options.forReport) reuseUnitPropertiesUntil(caller.firstChange);
  const [{ DISTROS }, { gatherFacts }, { recorded }] = await Promise.all([
    import('../distros/list.ts'),
    import('../host/facts/gather.ts'),
    import('../distros/containers/record.ts'),
  ]);
  const distro = DISTROS[type];
  const key = keyOf({ type, name });
  const receipt = await openRecord({ type, name, role: type === 'k3s' ? installedRole() : undefined });
  receipt.warnIfDamaged(caller);

  if (type !== 'k3s' && receipt.state === 'new' && !options.forInstall) await refuseOtherAccounts(key);

  const onHost = await readHostSettings(caller, type, receipt);
  const program = recorded({ receipt, key })?.daemon?.program;
  const facts = options.facts ?? (await gatherFacts(layerSettings(onHost), undefined, program));
  const site: LocalCluster = { name, key, settings: layerSettings(onHost), facts, receipt };
  const state = await distro.state(site, signal).catch((error): ClusterState => {
    const isForChecks = options.forInstall && !receipt.find(MADE_CLUSTER, key) && facts.runtime?.state !== 'running';
    if (isForChecks && ['runtime-unreachable', 'runtime-remote'].includes(error.code)) return 'absent';
    throw error;
  });
  const transactions = await admitTransactions(caller, receipt, state !== 'absent');
  const ours = state === 'absent' || (await distro.isOurs(site, signal));
  const capabilities = { ...distro.capabilities, ...distro.configuredCapabilities?.(site.settings), ours };
  const cluster = new Cluster(type, { files: [distro.kubeconfigPath(key)] }, capabilities);

  let inCluster: Overrides | undefined;
  let apiError: SlipwayError | undefined;
  try {
    if (options.mustAnswer || (state === 'running' && receipt.cluster.role !== 'worker'))
      inCluster = await readClusterSettings(caller, cluster, options);
  } catch (error) {
    // A cluster that cannot be read can still be restarted or removed, unless a newer Slipway manages it.
    if (options.mustAnswer || !(error instanceof SlipwayError) || error.code === 'receipt-too-new') throw error;
    apiError = error;
  }
  const settings = completeSettings(type, { ...layerSettings(onHost, inCluster), clusterType: type }, facts);
  const local = { distro, site, state, kept: onHost.kept, isOneOfSeveral: await isOneOfSeveral(receipt) };
  const previous = { ...onHost.previous, ...inCluster };
  return withSettings(
    { cluster, receipt, previous, settings, apiReachable: !!inCluster, apiError, transactions, local },
    {},
  );
}

/** Reads the settings in the cluster's receipt. The settings that the agent runs with take precedence over them. */
function readClusterSettings(caller: Caller, cluster: Cluster, options: OpenOptions): Promise<Overrides> {
  return cluster.readWithin(
    options.mustAnswer ? AFTER_START_WITHIN_MS : ANSWER_WITHIN_MS,
    caller.signal,
    async (kube) => {
      if (options.forInstall || options.forReport) kube.connection.reuseAnswersUntil(caller.firstChange);
      const guess = caller.settings.namespace;
      const [receipt, guessed] = await Promise.all([cluster.receipt(), readAgent(kube, guess)]);
      receipt.warnIfDamaged(caller);
      const { settings } = receipt;
      const namespace = caller.overrides.namespace ?? (settings as Overrides).namespace ?? guess;
      const [agent, webhook] = await Promise.all([
        namespace === guess && guessed.deployment ? guessed : findAgent(kube, namespace),
        readWebhook(kube, (settings as Overrides).monitoringNamespace ?? caller.settings.monitoringNamespace),
      ]);
      return { ...settings, ...withoutUnset({ ...agentSettingsInForce(agent), alertWebhook: webhook?.url }) };
    },
  );
}
