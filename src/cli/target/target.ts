import { homedir } from 'node:os';
import { agentSettingsInForce, findAgent, readAgent } from '../../agent/live.ts';
import { type ClusterState, MADE_CLUSTER, type Site } from '../../distros/distro.ts';
import { installedRole } from '../../distros/k3s/layout.ts';
import { keyOf, listRecords, openRecord } from '../../distros/records.ts';
import { usageError } from '../../engine/errors.ts';
import { withoutUnset } from '../../engine/values.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import { invokingUser } from '../../host/facts/user.ts';
import { isRoot } from '../../host/paths.ts';
import { type Capabilities, Cluster } from '../../kube/cluster.ts';
import { kubeconfigFiles } from '../../kube/kubeconfig.ts';
import type { Overrides } from '../../settings/overrides.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import type { DistroType } from '../../settings/table/cluster.ts';
import type { Target } from '../../target/target.ts';
import { requireRoot } from '../elevate.ts';
import type { Session } from '../session.ts';
import { CURRENT_CONTEXT, hasK3s, type Located, locate } from './locate.ts';

const NOTHING_KNOWN: Capabilities = {
  ours: false,
  ingress: false,
  metricsServer: false,
  loadBalancer: false,
};
const ANSWER_WITHIN_MS = 10_000;

/** The cluster that this host knows, or else the one that kubectl would use. For k3s it becomes root first. */
export async function findTarget(session: Session): Promise<Target> {
  return openTarget(session, (await locate(session.settings)) ?? CURRENT_CONTEXT);
}

export async function openTarget(session: Session, located: Located, facts?: HostFacts): Promise<Target> {
  const { type } = located;
  const target =
    type === 'existing' ? await openExisting(session, located) : await openLocal(session, { ...located, type }, facts);
  session.settings = target.settings;
  return target;
}

async function openExisting(session: Session, located: Located): Promise<Target> {
  const { kubeconfig, context = located.context } = session.settings;
  const files = kubeconfig
    ? [kubeconfig]
    : (located.kubeconfig ?? kubeconfigFiles(isRoot() ? await homeWithKubeconfig() : homedir()));
  const cluster = new Cluster('existing', { files, context }, NOTHING_KNOWN);
  const uid = await cluster.uid();
  const { connection } = await cluster.kube(session.signal);
  // Helm and kubectl must mean the same cluster even if the current context changes meanwhile.
  cluster.access.context = connection.context;
  if (located.uid && located.uid !== uid) {
    throw usageError(
      'ambiguous-cluster',
      `The context ${connection.context} now leads to another cluster than the one that Slipway was used on.`,
      `To use the cluster that it leads to now, give --context ${connection.context}.`,
    );
  }
  const ours = (await listRecords()).find((record) => record.cluster.uid === uid && record.cluster.type !== 'existing');
  if (ours) return openLocal(session, ours.cluster as Located & { type: DistroType });

  // An ordinary user cannot read the record of this host's own k3s, which only root can remove.
  const isLocalK3s =
    session.settings.uninstallCluster && /\/\/127\.0\.0\.1:6443/.test(connection.server) && (await hasK3s());
  if (isLocalK3s && (await cluster.receipt()).cluster.type === 'k3s')
    return openLocal(session, { type: 'k3s', name: 'k3s' });

  await session.lock(uid);
  const identity = { type: 'existing', name: uid, uid, kubeconfig: files, context: connection.context };
  const [receipt, inCluster] = await Promise.all([openRecord(identity), recall(session, cluster)]);
  const { type: madeAs } = (await cluster.receipt()).cluster;
  if ((await cluster.receipt()).made(MADE_CLUSTER).length > 0 && madeAs !== 'existing') {
    const { DISTROS } = await import('../../distros/list.ts');
    cluster.capabilities = { ...DISTROS[madeAs as DistroType].capabilities, ours: true };
  }
  const previous = { ...receipt.settings, ...inCluster };
  return {
    cluster,
    receipt,
    previous,
    apiReachable: true,
    settings: { ...resolveSettings(session.overrides, previous), clusterType: 'existing' },
  };
}

async function openLocal(
  session: Session,
  located: Located & { type: DistroType },
  known?: HostFacts,
): Promise<Target> {
  const { type, name } = located;
  if (type === 'k3s' && (await hasK3s())) await requireRoot(session, 'k3s needs root', { clusterType: type });
  await session.lock();
  const [{ DISTROS }, { gatherFacts }, { completeSettings }, { heldByHost }] = await Promise.all([
    import('../../distros/list.ts'),
    import('../../host/facts/gather.ts'),
    import('../../distros/complete.ts'),
    import('./held-by-host.ts'),
  ]);
  const distro = DISTROS[type];
  const key = keyOf(located);
  const receipt = await openRecord({ type, name, role: type === 'k3s' ? installedRole() : undefined });
  if (receipt.state === 'damaged')
    session.warn(`${receipt.where} is damaged, so Slipway goes by what is really there.`);

  const onHost = await heldByHost(session, type, receipt);
  const early = resolveSettings(onHost.given, { ...onHost.kept?.settings, ...onHost.before });
  const facts = known ?? (await gatherFacts(early));
  const site: Site = { name, key, settings: early, facts, receipt };
  const state = await distro.state(site, session.signal).catch((error): ClusterState => {
    // The checks say what is wrong with the runtime, along with all else that is.
    const checksFollow = ['check', 'install'].includes(session.command) && !receipt.find(MADE_CLUSTER, key);
    if (checksFollow && facts.runtime?.state !== 'running' && error.code === 'runtime-unreachable') return 'absent';
    throw error;
  });
  const ours = state === 'absent' || (await distro.isOurs(site, session.signal));
  const cluster = new Cluster(type, { files: [distro.kubeconfigPath(key)] }, { ...distro.capabilities, ours });

  const inCluster =
    state === 'running' && receipt.cluster.role !== 'worker'
      ? await recall(session, cluster).catch(() => undefined)
      : undefined;
  const previous = { ...onHost.before, ...inCluster };
  site.settings = completeSettings(
    type,
    { ...resolveSettings(onHost.given, { ...onHost.kept?.settings, ...previous }), clusterType: type },
    facts,
  );
  return {
    cluster,
    receipt,
    previous,
    settings: site.settings,
    apiReachable: !!inCluster,
    local: { distro, site, state, kept: onHost.kept?.set },
  };
}

/** The settings that the cluster itself holds: its receipt's, and over them those that the agent runs with. */
function recall(session: Session, cluster: Cluster): Promise<Overrides> {
  return cluster.readWithin(ANSWER_WITHIN_MS, session.signal, async (kube) => {
    if (session.command === 'install') kube.connection.reuseAnswersUntil(session.firstChange);
    const guess = session.settings.namespace;
    const [{ settings }, guessed] = await Promise.all([cluster.receipt(), readAgent(kube, guess)]);
    const namespace = session.overrides.namespace ?? (settings as Overrides).namespace ?? guess;
    const inForce = agentSettingsInForce(
      namespace === guess && guessed.deployment ? guessed : await findAgent(kube, namespace),
    );
    return { ...settings, ...withoutUnset(inForce) };
  });
}

/** Under sudo, the kubeconfig that is meant is nearly always that of the user who typed the command. */
async function homeWithKubeconfig(): Promise<string> {
  const { home } = invokingUser();
  return (await Bun.file(`${home}/.kube/config`).exists()) ? home : homedir();
}
