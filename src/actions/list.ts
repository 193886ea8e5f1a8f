// `list`: shows the clusters that are recorded on this host. It never becomes root, which would hide the user's
// clusters.

import { installedRole } from '../distros/k3s/layout.ts';
import { serviceState } from '../distros/k3s/service.ts';
import { openRecord } from '../distros/records.ts';
import { type Caller, withOverrides, withoutLocks } from '../engine/caller.ts';
import { messageOf } from '../engine/errors.ts';
import { isRoot } from '../host/paths.ts';
import { invokingUser } from '../host/user.ts';
import { loadKubeconfig } from '../kube/kubeconfig.ts';
import { answers, k3sEntry, settingsInCluster } from '../target/aim.ts';
import { clustersOfOtherAccount, givenNames, knownClusters } from '../target/known.ts';
import { openTarget } from '../target/open.ts';
import { type ClusterRef, isAmong, namesOf } from '../target/select.ts';
import type { Report } from './action.ts';

interface ListedCluster {
  /** The value to pass to --name. */
  name: string;
  type: string;
  state: 'running' | 'starting' | 'stopped' | 'absent' | 'unreachable' | 'unknown';
  role?: string;
  server?: string;
  /** Why the state is unknown, or why the API is unreachable. */
  problem?: string;
}

export async function run(given: Caller): Promise<Report> {
  const { name, clusterType } = given.settings;
  // The overrides are dropped, so that a setting for one cluster is not applied to the others.
  const caller = withOverrides(withoutLocks(given), {});
  const refs = (await knownClusters()).filter(({ type }) => [type, 'auto'].includes(clusterType));
  const all = await Promise.all(
    refs.map(async (ref) => {
      const unknown = { name: namesOf(ref)[0] ?? ref.name, type: ref.type, state: 'unknown' as const };
      const found = await inspectCluster(caller, ref).catch((error) => ({ problem: messageOf(error) }));
      const cluster: ListedCluster = { ...unknown, ...found };
      return !name || isAmong(name, [cluster.name, ...namesOf(ref)]) ? cluster : [];
    }),
  );
  caller.signal.throwIfAborted();
  const clusters = all.flat();
  const rows = clusters.map(({ name, type, state, role, server, problem }) => [
    name,
    type,
    state,
    problem ?? server ?? role ?? '',
  ]);
  const others = (await clustersOfOtherAccount()).map(({ name }) => name).join(', ');
  const [owner, how] = isRoot() ? [invokingUser().name, 'without'] : ['root', 'with'];
  return {
    settings: given.settings,
    json: { clusters },
    text: [
      rows.length > 0
        ? { table: [['NAME', 'TYPE', 'STATE', 'DETAILS'], ...rows] }
        : `This host has no record of a cluster${name ? ` named ${name}` : ''}. \`slipway install\` creates one.`,
      !!others && `\n${owner} has clusters too (${others}): run \`slipway list\` ${how} sudo.`,
    ],
  };
}

async function inspectCluster(caller: Caller, ref: ClusterRef): Promise<Partial<ListedCluster>> {
  if (ref.type === 'k3s') return inspectK3s(ref, caller.signal);
  if (ref.type === 'existing') {
    const access = { files: ref.kubeconfig ?? [], context: ref.context };
    const { server, user } = await loadKubeconfig(access);
    // A credential plugin may open a browser and wait.
    if (user.fields.exec || user.fields['auth-provider']) return { server };
    return { server, state: (await answers(access, caller.signal)) ? 'running' : 'unreachable' };
  }
  const { local, apiError } = await openTarget(caller, ref);
  return { state: apiError ? 'unreachable' : local?.state, problem: apiError?.message };
}

async function inspectK3s(ref: ClusterRef, signal: AbortSignal): Promise<Partial<ListedCluster>> {
  const role = installedRole() ?? 'server';
  const { active, pid } = await serviceState(role, signal);
  // Only root can read the receipt of k3s, so other users read the settings from the cluster.
  const entry = !isRoot() && active && role === 'server' && (await k3sEntry(signal));
  const settings = entry ? await settingsInCluster(entry, signal).catch(() => ({})) : (await openRecord(ref)).settings;
  const [name = ref.name] = givenNames(settings);
  return { name, role, state: active ? 'running' : pid ? 'starting' : 'stopped' };
}
