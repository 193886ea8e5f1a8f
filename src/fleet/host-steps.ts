import { join } from 'node:path';
import { outerAddress, serverUrl, type TokenEntry } from '../distros/k3s/join/token.ts';
import { ADMIN_KUBECONFIG } from '../distros/k3s/layout.ts';
import { download } from '../download/download.ts';
import { k3sArtifacts } from '../download/k3s.ts';
import { withTimeout } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../engine/plan.ts';
import { secret } from '../engine/redact.ts';
import { listOf } from '../host/facts/families.ts';
import { readAsUser, writeAsUser } from '../host/users-files.ts';
import type { Node } from '../kube/objects.ts';
import type { Overrides } from '../settings/resolve.ts';
import type { Control } from './control.ts';
import type { Payload } from './payloads.ts';
import { taintId } from './placement.ts';
import { clusterOverrides, type FleetPlan, nodeOverrides, type PlannedHost } from './plan.ts';
import { plannedTitles, type RemoteResult } from './remote.ts';
import type { FleetRun, MissedHost } from './run.ts';

/** The state that all steps of one `fleet apply` share. */
export interface FleetApplyContext {
  run: FleetRun;
  plan: FleetPlan;
  missed: MissedHost[];
  control: Control;
  /** The nodes that the cluster had after its first server started. */
  nodes: Map<string, Node>;
  /** Whether the hosts may apply the fixes that their checks offer. */
  mayFix: boolean;
  /** The titles of those fixes, by host. */
  fixes: Map<string, string[]>;
  /** The PipeOps token, if the user entered it at a prompt. */
  token?: string;
  /** The agent's status, as reported by the install on the first server. */
  agent?: { registered: boolean };
}

/**
 * Installs Slipway and its staged files on a host. With `withK3s` it also uploads k3s, which is downloaded only on this
 * machine.
 */
export async function uploadArtifacts(
  { run, plan }: FleetApplyContext,
  planned: PlannedHost,
  withK3s: boolean,
  activity: Activity,
): Promise<void> {
  const { remote } = planned;
  await remote.activate(activity.signal);
  if (!withK3s || 'bundle' in run.caller.overrides) return;
  const { binary, script } = k3sArtifacts(plan.version, planned.report.facts.arch);
  const downloads = new Map<string, Payload>();
  for (const artifact of [binary, script]) {
    const fetchIt = (): Promise<string> => download(artifact, run.settings, activity);
    downloads.set(artifact.url, await run.payloads.file(await run.payloads.once(artifact.url, fetchIt)));
  }
  await remote.seedCache(downloads, activity);
}

/**
 * This marks the join tokens that fleet runs create, so that the next run can revoke a token that a killed run left.
 */
const DESCRIPTION = 'slipway fleet apply';
const TOKEN_MS_A_ROUND = 15 * 60_000;
const LONGEST_TOKEN_MS = 24 * 3_600_000;
const REVOKE_WITHIN_MS = 60_000;

interface HostCommand {
  title: string;
  command: string;
  given: Overrides;
  /** Returns the secrets with which the host joins. It is undefined for a host that is already a member. */
  admit?(activity: Activity): Promise<Overrides>;
}

function primaryOverrides({ run, plan, token }: FleetApplyContext): Overrides {
  const { host, settings, report } = plan.primary;
  const { podCidr, serviceCidr, kubernetesVersion } = settings;
  return {
    token,
    ...clusterOverrides(host, run.caller.overrides),
    ...(report.facts.k3sRole
      ? changedTaints(plan.primary)
      : { podCidr, serviceCidr, kubernetesVersion, ...atRegistration(plan.primary) }),
    ...(run.fleet.hosts.filter(({ role }) => role === 'server').length > 1 && { clusterInit: true }),
    tokenDescription: DESCRIPTION,
    ttl: TOKEN_MS_A_ROUND,
  };
}

/**
 * Sets the taints at registration, so that no pod is scheduled before they apply. k3s does not start with a duplicate
 * taint.
 */
function atRegistration({ host, report }: PlannedHost): Overrides {
  const configured = (report.taints ?? []).map(taintId);
  return { nodeTaint: host.taints.filter((taint) => !configured.includes(taintId(taint))) };
}

/**
 * A host remembers the taints with which it registered, and would restore an old value after the fleet file changed it.
 */
export function changedTaints({ host, report: { held } }: PlannedHost): Overrides {
  const nodeTaint = held.nodeTaint?.map((old) => host.taints.find((taint) => taintId(taint) === taintId(old)) ?? old);
  return String(nodeTaint) === String(held.nodeTaint) ? {} : { nodeTaint };
}

/** Creates the cluster on the first server, or updates its settings, agent and monitoring. */
export function primaryStep(shared: FleetApplyContext, { isStarted = false } = {}): Step {
  const { primary } = shared.plan;
  const making = isStarted ? 'deploy the agent and add-ons' : 'create the cluster';
  return hostStep(shared, primary, {
    title: primary.isMember ? 'apply the fleet file to the cluster' : making,
    command: 'install',
    given: primaryOverrides(shared),
    admit: primary.isMember ? undefined : async () => ({}),
  });
}

/** The part of `primaryStep` that the other hosts need in order to join. */
export function startStep(shared: FleetApplyContext): Step {
  const { primary } = shared.plan;
  const { host, remote, isMember } = primary;
  return {
    id: `start.${host.id}`,
    title: `${host.id}: ${isMember ? 'start' : 'create'} the cluster`,
    async apply(context) {
      await uploadArtifacts(shared, primary, !isMember, context);
      await remote.call(['fleet', 'start-host'], { ...primaryOverrides(shared), yes: shared.mayFix }, context);
    },
  };
}

/** Joins any other host to the cluster, or updates its settings. */
export function joinStep(shared: FleetApplyContext, planned: PlannedHost): Step {
  const { run, plan, nodes } = shared;
  const { host, report, isMember, name } = planned;
  const given = nodeOverrides(host, run.caller.overrides);
  if (isMember && (host.role === 'server' || (nodes.has(name) && !report.expired))) {
    // The server that created the cluster never joined, so it runs `install`.
    const command = report.held.server ? `join-${host.role}` : 'install';
    return hostStep(shared, planned, {
      title: `apply the fleet file to the ${host.role}`,
      command,
      given: { ...given, ...changedTaints(planned) },
    });
  }
  const { settings } = plan.primary;
  const server = serverUrl(
    host.role === 'worker' ? outerAddress(settings) : String(listOf(settings.nodeIp)[0]),
    plan.primary.report.apiPort,
  );
  return hostStep(shared, planned, {
    title: `join as the ${host.role} ${name}`,
    command: `join-${host.role}`,
    given: { ...given, server, kubernetesVersion: plan.version, ...atRegistration(planned) },
    admit: async (activity) => ({
      joinToken: await run.payloads.once(`${host.role} token`, () => tokenFor(host.role, shared, activity)),
    }),
  });
}

function hostStep(shared: FleetApplyContext, planned: PlannedHost, what: HostCommand): Step {
  const { run, plan, fixes, mayFix } = shared;
  const { id } = planned.host;
  const { remote } = planned;
  const given = { ...what.given, yes: mayFix };
  const plannedSteps = async (activity: Activity): Promise<string[]> => {
    // A joining host can compute its own plan only when a server is running.
    if (what.admit && planned !== plan.primary) {
      return [
        ...(fixes.get(id) ?? []),
        `Install k3s ${plan.version}`,
        `Join ${what.given.server}, and wait until Ready`,
      ];
    }
    const { steps } = await remote.call([what.command], { ...given, dryRun: true }, { ...activity, warn: () => {} });
    return plannedTitles(steps);
  };
  return {
    id: `host.${id}`,
    title: `${id}: ${what.title}`,
    async inspect(context) {
      if (!run.settings.dryRun && (what.admit || remote.hasStagedFiles)) return 'needed';
      const titles = [
        ...(remote.hasStagedFiles ? ['Receive Slipway and its files'] : []),
        ...(await plannedSteps(context)),
      ];
      run.plan(id, titles);
      return doneIf(titles.length === 0);
    },
    async apply(context) {
      await uploadArtifacts(shared, planned, !!what.admit && !planned.isMember, context);
      const answer = await remote.call([what.command], { ...given, ...(await what.admit?.(context)) }, context);
      if (planned === plan.primary) shared.agent = answer.agent as FleetApplyContext['agent'];
    },
  };
}

/** A k3s server can join only with the cluster's own token, which never expires. Workers share a token that expires. */
async function tokenFor(role: string, { run, plan }: FleetApplyContext, activity: Activity): Promise<string> {
  const { remote, settings } = plan.primary;
  if (role === 'server') {
    const read = await remote.ssh.run(['cat', join(settings.dataDir, 'server/token')], {
      asRoot: true,
      signal: activity.signal,
    });
    return secret(read.trim());
  }
  const ttl = Math.min(TOKEN_MS_A_ROUND * Math.ceil(plan.hosts.length / run.settings.concurrency), LONGEST_TOKEN_MS);
  const answer = await remote.call(
    ['cluster-info'],
    { clusterType: 'k3s', ttl, tokenDescription: DESCRIPTION },
    activity,
  );
  return secret((answer.join as { token: string }).token);
}

/** This also runs after a failure or Ctrl-C, so it has its own timeout instead of the run's signal. */
export async function revokeTokens({ run, plan }: FleetApplyContext): Promise<void> {
  const activity = { ...run.caller, signal: withTimeout(REVOKE_WITHIN_MS) };
  // Without the lock, the tokens may belong to another run.
  if (!(await run.lock.isHeld(activity.signal))) return activity.signal.throwIfAborted();
  const call = (...words: string[]): Promise<RemoteResult> =>
    plan.primary.remote.call(['token', ...words], { clusterType: 'k3s' }, activity);
  for (const { id, description } of (await call('list')).tokens as TokenEntry[]) {
    if (description === DESCRIPTION) await call('revoke', id);
  }
}

/** Writes a private kubeconfig for only this cluster. A file with any other content is not overwritten. */
export function saveKubeconfigStep({ plan }: FleetApplyContext, path: string): Step {
  const { remote, settings } = plan.primary;
  const fetchIt = async (signal: AbortSignal): Promise<string> => {
    const text = await remote.ssh.run(['cat', ADMIN_KUBECONFIG], { asRoot: true, signal });
    return text.replace(/https:\/\/[^\s"]+:(\d+)/, (_, port) => serverUrl(outerAddress(settings), port));
  };
  const authorities = (text: string): string => String(text.match(/certificate-authority-data"?: *\S+/g));
  return {
    id: 'fleet.kubeconfig',
    title: `Write the kubeconfig to ${path}`,
    async inspect({ signal }) {
      const there = await readAsUser(path);
      if (!there) return 'needed';
      const wanted = await fetchIt(signal);
      if (authorities(there) === authorities(wanted)) return doneIf(there === wanted);
      throw new SlipwayError('fleet-kubeconfig-taken', `${path} has other content, and was not changed.`, {
        fix: 'Pass another path to --save-kubeconfig, or remove that file.',
      });
    },
    apply: async ({ signal }) => writeAsUser(path, await fetchIt(signal)),
  };
}
