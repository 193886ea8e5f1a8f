// Resolves the settings and the token, and runs the checks, before an install is planned. Upgrade and restore use it
// too.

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

export const LOST_TO_SUDO = 'sudo does not pass on your environment variables';

/** Adjusts the target's settings to what this host and the bundle allow. */
export async function fitToHost(caller: Caller, target: Target, bundle?: OpenBundle): Promise<Target> {
  const { overrides, warn } = caller;
  const { previous, local } = target;
  if (local?.distro.type === 'k3s' && local.state === 'absent' && overrides.server) {
    throw usageError(
      'bad-setting',
      `K3S_URL or --server is set to ${overrides.server}, but install creates a new cluster.`,
      'To join that cluster, run `slipway join-worker` or `slipway join-server`. Otherwise unset K3S_URL.',
    );
  }
  const installed = k3sSite(target) && previous.kubernetesVersion;
  const isUndecided = overrides.agent === undefined && previous.agent === undefined && !previous.agentImage;
  const hasOtherAgent = isUndecided && (await exists(HOST_CONFIG));
  if (hasOtherAgent)
    warn(
      'agent.on-host',
      'An agent already runs on this host, so none is deployed to the cluster. To move it into the cluster, pass --agent-via manifest.',
    );

  const fitted = withSettings(await withEffectiveSettings(caller, target), {
    ...(installed && { kubernetesVersion: installed }),
    ...(hasOtherAgent && { agent: false }),
  });
  return bundle?.fit(fitted) ?? fitted;
}

/** If the cluster still exists, its deletion had not begun, so an install can still undo the interrupted uninstall. */
export function refuseUnfinishedUninstall({ local, receipt }: Target): void {
  if (local?.state !== 'absent' || !receipt.isUnfinished(CLUSTER_DELETED)) return;
  throw new SlipwayError('uninstall-unfinished', 'An uninstall was interrupted while it was deleting this cluster.', {
    fix: `Run \`${commandOn(local, 'uninstall', '--uninstall-k3s')}\` to finish it, and then run this command again.`,
  });
}

interface PreparedInstall {
  /** Its settings include the token. */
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
      `The agent is in the namespace ${previous.namespace}, and a second agent in ${settings.namespace} would take over its ClusterRoleBinding.`,
      'Omit --namespace, or run `slipway uninstall` first.',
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

/** Also checks what the workloads need: that the cluster admits them, and that the required tools can run. */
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

/** Runs the host checks for a cluster on this host, and the cluster checks for any other cluster. */
export async function checkTarget({ signal }: Caller, target: Target, online: boolean): Promise<Required<Checks>> {
  const { cluster, local, settings } = target;
  if (!local) return { findings: await checkCluster(cluster, settings, signal), fixes: [] };
  const { checkHost } = await import('../preflight/host.ts');
  // Monitoring is skipped on a host that is too small, so such a host needs no disk space for it.
  const monitoring =
    wantsMonitoring(settings, cluster.capabilities) && checkSize(settings, hostCapacity(local), false).go;
  const subject = { ...local.site, type: local.distro.type, present: local.state !== 'absent', monitoring };
  // An ingress controller uses the host's ports only when it runs behind k3s's load balancer.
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

/** The CPUs and memory of a cluster on this host. On a Mac, a container cluster has only those of the runtime's VM. */
function hostCapacity({ distro, site: { facts } }: NonNullable<Target['local']>): Capacity {
  const vm = nodesVm(distro.type, facts);
  return { cpus: vm?.cpus ?? facts.cpus, memoryMb: vm?.memoryMb ?? facts.memoryMb };
}

/**
 * Uses the token that the user passed, or else the current token unless PipeOps rejects it, or else prompts for one. A
 * dry run continues without a token.
 */
export async function obtainToken(
  { overrides, prompts, startedUnderSudo, note, warn }: Caller,
  { settings, previous, local }: Pick<Target, 'settings' | 'previous' | 'local'>,
  registration: () => Promise<RegistrationStatus | undefined>,
): Promise<Overrides> {
  const token = settings.token ?? previous.token;
  const found =
    token && !overrides.token && settings.agent && prompts && !settings.dryRun ? await registration() : undefined;
  if (found?.state === 'failed' && found.error.code === 'agent-token-refused') {
    note("PipeOps refused the agent's token at the last attempt.");
    const typed = await prompts?.secret('PipeOps token (Enter to try the same one)', { mayBeEmpty: true });
    return { token: typed?.trim() ? parseSetting('token', typed, 'The token') : token };
  }
  // A stopped cluster still contains its token.
  if (token || !settings.agent || (local && local.state !== 'absent' && previous.agent)) return { token };
  if (settings.dryRun) {
    warn('agent.token', 'There is no PipeOps token yet. The install will need one.');
    return {};
  }
  if (!prompts) throw missingToken(startedUnderSudo);
  if (startedUnderSudo) note(`PIPEOPS_TOKEN is not set, and ${LOST_TO_SUDO}. Check the settings that follow.`);
  note('The agent needs a token from the PipeOps dashboard. To install without PipeOps, pass --no-agent.');
  const typed = { token: parseSetting('token', await prompts.secret('PipeOps token'), 'The token') };
  if (!startedUnderSudo || overrides.clusterName || previous.clusterName) return typed;
  const name = await prompts.text(`The cluster's name in PipeOps (Enter for ${settings.clusterName})`);
  return name?.trim() ? { ...typed, clusterName: parseSetting('clusterName', name, "The cluster's name") } : typed;
}

function missingToken(startedUnderSudo: boolean): Error {
  const message = 'There is no PipeOps token, and no terminal to prompt for one.';
  if (!startedUnderSudo) {
    const fix = 'Export PIPEOPS_TOKEN, or pass --token-file. For a cluster without the agent, pass --no-agent.';
    return usageError('token-missing', message, fix);
  }
  const fix =
    'Run it without sudo (`curl … | bash`): Slipway calls sudo itself and keeps your settings. Or use `sudo -E`.';
  return usageError('token-missing', `${message} Slipway was started under sudo, and ${LOST_TO_SUDO}.`, fix);
}
