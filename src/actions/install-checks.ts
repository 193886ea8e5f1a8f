// What is settled before an install is planned: its settings, its token and its checks. Upgrade and restore share it.

import { type Capacity, checkSize } from '../addons/monitoring/sizes.ts';
import { type AddonPlan, planAddons, wantsMonitoring } from '../addons/plan.ts';
import { adoptionFinding } from '../agent/handover.ts';
import { readAgent } from '../agent/live.ts';
import { isForeign } from '../agent/manifests.ts';
import { getRegistration, type RegistrationStatus } from '../agent/registration.ts';
import { HOST_CONFIG } from '../agent/runtimes/runtime.ts';
import type { OpenBundle } from '../bundle/take.ts';
import { CLUSTER_DELETED } from '../distros/distro.ts';
import { once } from '../engine/async.ts';
import type { Caller } from '../engine/caller.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import { exists } from '../host/files.ts';
import { nodesVm, waive } from '../preflight/check.ts';
import { checkCache } from '../preflight/checks/directories.ts';
import { checkCluster } from '../preflight/cluster.ts';
import { checkWorkloads } from '../preflight/workloads.ts';
import { type Overrides, parseSetting } from '../settings/resolve.ts';
import { withEffectiveSettings } from '../target/ineffective.ts';
import { kubeconfigChecks } from '../target/kubeconfig-findings.ts';
import { commandOn, k3sSite, type Target, withSettings } from '../target/target.ts';
import type { Checks } from './action.ts';
import { requireKeptData } from './install-steps.ts';

export const LOST_TO_SUDO = 'sudo drops the variables that were set before it';

/** The target with the settings that this host and the bundle allow. */
export async function fitToHost(caller: Caller, target: Target, bundle?: OpenBundle): Promise<Target> {
  const { overrides, warn } = caller;
  const { previous, local } = target;
  if (local?.distro.type === 'k3s' && local.state === 'absent' && overrides.server) {
    throw usageError(
      'bad-setting',
      `K3S_URL or --server names ${overrides.server}, but install makes a new cluster.`,
      'To join that one, run `slipway join-worker` or `slipway join-server`. Otherwise unset K3S_URL.',
    );
  }
  const installed = k3sSite(target) && previous.kubernetesVersion;
  const isUndecided = overrides.agent === undefined && previous.agent === undefined && !previous.agentImage;
  const hasOtherAgent = isUndecided && (await exists(HOST_CONFIG));
  if (hasOtherAgent)
    warn(
      'agent.on-host',
      'An agent runs on this host, so the cluster gets none. To move it there, give --agent-via manifest.',
    );

  const fitted = withSettings(await withEffectiveSettings(caller, target), {
    ...(installed && { kubernetesVersion: installed }),
    ...(hasOtherAgent && { agent: false }),
  });
  return bundle?.fit(fitted) ?? fitted;
}

/** While the cluster is still there, the deletion had not begun, and all can be taken back. */
export function refuseUnfinishedUninstall({ local, receipt }: Target): void {
  if (local?.state !== 'absent' || !receipt.isUnfinished(CLUSTER_DELETED)) return;
  throw new SlipwayError('uninstall-unfinished', 'An uninstall was stopped while it deleted this cluster.', {
    fix: `Run \`${commandOn(local, 'uninstall', '--uninstall-k3s')}\` to finish it, and then this command.`,
  });
}

interface PreparedInstall {
  /** With the token. */
  target: Target;
  checks: Required<Checks>;
  addons: AddonPlan;
}

export async function prepareInstall(caller: Caller, found: Target): Promise<PreparedInstall> {
  const { cluster, settings, previous, local, apiReachable } = found;
  refuseUnfinishedUninstall(found);
  await requireKeptData(found, caller.warn);
  if (previous.agentImage && previous.token && previous.namespace && previous.namespace !== settings.namespace) {
    throw usageError(
      'bad-setting',
      `The agent is in the namespace ${previous.namespace}, and a second one in ${settings.namespace} would take over its ClusterRoleBinding.`,
      'Leave the namespace out, or run `slipway uninstall` first.',
    );
  }
  const liveAgent = once(async () => {
    const kube = apiReachable && (await cluster.kube(caller.signal));
    const deployment = kube && (await readAgent(kube, settings.namespace)).deployment;
    return kube && deployment ? { kube, deployment } : undefined;
  });
  const registration = () => liveAgent().then((live) => live && getRegistration(live.kube, live.deployment));
  const target = withSettings(found, await obtainToken(caller, found, registration));

  const online = settings.online || (local?.state === 'absent' && !settings.dryRun && !settings.bundle);
  const [{ findings, fixes }, addons, live] = await Promise.all([
    checkTarget(caller, target, online),
    planAddonsFor(caller, target),
    previous.token && settings.agent && settings.agentVia === 'manifest' ? liveAgent() : undefined,
  ]);
  const adoption = live && isForeign(live.deployment) ? [adoptionFinding(live.deployment)] : [];
  return { target, addons, checks: { findings: [...findings, ...addons.findings, ...adoption], fixes } };
}

/** With the checks of what the workloads need: a cluster that takes them, and tools that can run. */
export async function planAddonsFor({ signal }: Caller, target: Target): Promise<AddonPlan> {
  const { cluster, settings, previous, local, apiReachable } = target;
  const capacity = apiReachable ? undefined : local && hostCapacity(local);
  const addons = await planAddons(cluster, settings, capacity, signal, previous);
  const type = local?.distro.type;
  const usesHelm = addons.names.length > 0 || (settings.agent && settings.agentVia === 'helm');
  const tools = [...(type && type !== 'k3s' ? [type] : []), ...(usesHelm ? ['helm'] : [])];
  const situation = { monitors: addons.monitors, isLocal: !!local };
  const findings = [
    ...addons.findings,
    ...waive(checkCache(tools, type === 'k3s'), settings),
    ...(apiReachable ? await checkWorkloads(cluster, settings, situation, signal) : []),
  ];
  return { ...addons, findings };
}

/** The host's checks for a cluster that runs here, and the cluster's own for any other. */
export async function checkTarget({ signal }: Caller, target: Target, online: boolean): Promise<Required<Checks>> {
  const { cluster, local, settings } = target;
  if (!local) return { findings: await checkCluster(cluster, settings, signal), fixes: [] };
  const { checkHost } = await import('../preflight/host.ts');
  // A host that is too small goes without monitoring, so it needs no room for it.
  const monitoring =
    wantsMonitoring(settings, cluster.capabilities) && checkSize(settings, hostCapacity(local), false).go;
  const subject = { ...local.site, type: local.distro.type, present: local.state !== 'absent', monitoring };
  // Only an ingress behind k3s's load balancer takes the host's ports.
  const { ingress: isBundled, loadBalancer } = cluster.capabilities;
  const ingress =
    cluster.type !== 'k3s' || (loadBalancer && isBundled) ? settings.ingress : loadBalancer && !!settings.ingress;
  const [host, own = [], kubeconfigs] = await Promise.all([
    checkHost({ ...subject, settings: { ...settings, online, ingress }, role: 'server' }, signal),
    cluster.type === 'k3s' ? local.distro.create(local.site).check?.({ online, monitoring }, signal) : [],
    kubeconfigChecks(target),
  ]);
  return { ...host, findings: [...host.findings, ...own, ...kubeconfigs] };
}

/** What a cluster on this host will have. A container cluster has only its runtime's, which on a Mac is a VM's. */
function hostCapacity({ distro, site: { facts } }: NonNullable<Target['local']>): Capacity {
  const vm = nodesVm(distro.type, facts);
  return { cpus: vm?.cpus ?? facts.cpus, memoryMb: vm?.memoryMb ?? facts.memoryMb };
}

/** The token that was given, else the one in force unless PipeOps refuses it, else one typed now. A dry run goes on without. */
export async function obtainToken(
  { overrides, prompts, startedUnderSudo, note, warn }: Caller,
  { settings, previous, local }: Pick<Target, 'settings' | 'previous' | 'local'>,
  registration: () => Promise<RegistrationStatus | undefined>,
): Promise<Overrides> {
  const token = settings.token ?? previous.token;
  const found =
    token && !overrides.token && settings.agent && prompts && !settings.dryRun ? await registration() : undefined;
  if (found?.state === 'failed' && found.error.code === 'agent-token-refused') {
    note("PipeOps refused the agent's token at its last try.");
    const typed = await prompts?.secret('PipeOps token (Enter to try the same one)', { mayBeEmpty: true });
    return { token: typed?.trim() ? parseSetting('token', typed, 'The token') : token };
  }
  // A cluster that is only stopped still holds its token.
  if (token || !settings.agent || (local && local.state !== 'absent' && previous.agent)) return { token };
  if (settings.dryRun) {
    warn('agent.token', 'There is no PipeOps token yet: the install will need one.');
    return {};
  }
  if (!prompts) throw missingToken(startedUnderSudo);
  if (startedUnderSudo) note(`There is no PIPEOPS_TOKEN here: ${LOST_TO_SUDO}. Check the settings that follow.`);
  const typed = { token: parseSetting('token', await prompts.secret('PipeOps token'), 'The token') };
  if (!startedUnderSudo || overrides.clusterName || previous.clusterName) return typed;
  const name = await prompts.text(`The cluster's name in PipeOps (Enter for ${settings.clusterName})`);
  return name?.trim() ? { ...typed, clusterName: parseSetting('clusterName', name, "The cluster's name") } : typed;
}

function missingToken(startedUnderSudo: boolean): Error {
  const message = 'There is no PipeOps token, and no terminal to ask on.';
  if (!startedUnderSudo) {
    const fix = 'Export PIPEOPS_TOKEN, or give --token-file. For a cluster without the agent, give --no-agent.';
    return usageError('token-missing', message, fix);
  }
  const fix =
    'Leave sudo out (`curl … | bash`): Slipway becomes root by itself and keeps your settings. Or use `sudo -E`.';
  return usageError('token-missing', `${message} Slipway was started under sudo, and ${LOST_TO_SUDO}.`, fix);
}
