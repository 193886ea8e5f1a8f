import { join } from 'node:path';
import { serverUrl, type TokenEntry } from '../distros/k3s/join/token.ts';
import { ADMIN_KUBECONFIG } from '../distros/k3s/layout.ts';
import { download } from '../download/download.ts';
import { k3sArtifacts } from '../download/k3s.ts';
import { withTimeout } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../engine/plan.ts';
import { secret } from '../engine/redact.ts';
import { readAsUser, writeAsUser } from '../host/users-files.ts';
import type { Node } from '../kube/objects.ts';
import type { Overrides } from '../settings/resolve.ts';
import type { Control } from './control.ts';
import type { Payload } from './payloads.ts';
import { clusterGiven, type FleetPlan, nodeGiven, type PlannedHost } from './plan.ts';
import type { RemoteResult } from './remote.ts';
import type { FleetRun, MissedHost } from './run.ts';

/** All that the steps of one `fleet apply` share. */
export interface FleetApplyContext {
  run: FleetRun;
  plan: FleetPlan;
  missed: MissedHost[];
  control: Control;
  /** As the cluster had them once its first server was up. */
  nodes: Map<string, Node>;
  /** Whether the hosts may apply the fixes that their checks offer. */
  mayFix: boolean;
  /** The titles of those fixes, by host. */
  fixes: Map<string, string[]>;
  /** The PipeOps token, if it had to be asked for. */
  token?: string;
  /** What the first server's install has said of the agent. */
  agent?: { registered: boolean };
}

/** Gives a host Slipway and its files for good, and with `withK3s` the plan's k3s, which is downloaded only here. */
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

/** Marks the tokens that fleet runs make, so that one left by a killed run is revoked by the next. */
const DESCRIPTION = 'slipway fleet apply';
const TOKEN_MS_A_ROUND = 15 * 60_000;
const LONGEST_TOKEN_MS = 24 * 3_600_000;
const REVOKE_WITHIN_MS = 60_000;

interface HostCommand {
  title: string;
  command: string;
  given: Overrides;
  /** The secrets with which it joins. Left out for a host that the cluster has already. */
  admit?(activity: Activity): Promise<Overrides>;
}

/** Makes the cluster on the first server, or brings its settings, agent and monitoring up to date. */
export function primaryStep(shared: FleetApplyContext): Step {
  const { run, plan } = shared;
  const { host, settings, isMember, report } = plan.primary;
  const { podCidr, serviceCidr, kubernetesVersion } = settings;
  const given: Overrides = {
    token: shared.token,
    ...clusterGiven(host, run.caller.overrides),
    ...(!report.facts.k3sRole && { podCidr, serviceCidr, kubernetesVersion }),
    ...(run.fleet.hosts.filter(({ role }) => role === 'server').length > 1 && { clusterInit: true }),
    tokenDescription: DESCRIPTION,
    ttl: TOKEN_MS_A_ROUND,
  };
  const title = isMember ? 'keep the cluster as the file has it' : 'make the cluster';
  return hostStep(shared, plan.primary, {
    title,
    command: 'install',
    given,
    admit: isMember ? undefined : async () => ({}),
  });
}

/** Joins any other host, or brings its own settings up to date. */
export function joinStep(shared: FleetApplyContext, planned: PlannedHost): Step {
  const { run, plan, nodes } = shared;
  const { host, report, isMember, name } = planned;
  const given = nodeGiven(host, run.caller.overrides);
  if (isMember && (host.role === 'server' || nodes.has(name))) {
    // The server that made the cluster never joined one.
    const command = report.held.server ? `join-${host.role}` : 'install';
    return hostStep(shared, planned, { title: `keep the ${host.role} as the file has it`, command, given });
  }
  const { nodeIp, publicAddress } = plan.primary.settings;
  const server = serverUrl(String(host.role === 'worker' ? (publicAddress ?? nodeIp) : nodeIp));
  return hostStep(shared, planned, {
    title: `join as the ${host.role} ${name}`,
    command: `join-${host.role}`,
    // Taints go with the first registration, so that no pod lands there meanwhile.
    given: { ...given, server, kubernetesVersion: plan.version, nodeTaint: host.taints },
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
    // A host can tell its plan only once there is a server to ask.
    if (what.admit && planned !== plan.primary) {
      return [
        ...(fixes.get(id) ?? []),
        `Install k3s ${plan.version}`,
        `Join ${what.given.server}, and wait until Ready`,
      ];
    }
    const { steps } = await remote.call([what.command], { ...given, dryRun: true }, { ...activity, warn: () => {} });
    return steps.filter(({ outcome }) => outcome === 'planned').map(({ title }) => title);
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

/** k3s admits a server only by the cluster's own token, which never expires. Workers share one that does. */
async function tokenFor(role: string, { run, plan }: FleetApplyContext, activity: Activity): Promise<string> {
  const { remote, settings } = plan.primary;
  if (role === 'server') {
    const read = await remote.ssh.run(['cat', join(settings.dataDir, 'server/token')], {
      asRoot: true,
      signal: activity.signal,
    });
    return secret(read.trim().split('\n').at(-1) ?? '');
  }
  const ttl = Math.min(TOKEN_MS_A_ROUND * Math.ceil(plan.hosts.length / run.settings.concurrency), LONGEST_TOKEN_MS);
  const answer = await remote.call(
    ['cluster-info'],
    { clusterType: 'k3s', ttl, tokenDescription: DESCRIPTION },
    activity,
  );
  return secret((answer.join as { token: string }).token);
}

/** Also after a failure or Ctrl-C, so it has a deadline of its own in place of the run's signal. */
export async function revokeTokens({ run, plan }: FleetApplyContext): Promise<void> {
  const activity = { ...run.caller, signal: withTimeout(REVOKE_WITHIN_MS) };
  // The tokens may be another run's by now.
  if (!(await run.lock.isHeld(activity.signal))) return activity.signal.throwIfAborted();
  const call = (...words: string[]): Promise<RemoteResult> =>
    plan.primary.remote.call(['token', ...words], { clusterType: 'k3s' }, activity);
  for (const { id, description } of (await call('list')).tokens as TokenEntry[]) {
    if (description === DESCRIPTION) await call('revoke', id);
  }
}

/** A private file for this cluster alone. One that holds anything else is not written over. */
export function saveKubeconfigStep({ plan }: FleetApplyContext, path: string): Step {
  const { remote, settings } = plan.primary;
  const fetchIt = async (signal: AbortSignal): Promise<string> => {
    const text = await remote.ssh.run(['cat', ADMIN_KUBECONFIG], { asRoot: true, signal });
    return text.replace('https://127.0.0.1:6443', serverUrl(String(settings.publicAddress ?? settings.nodeIp)));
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
      throw new SlipwayError('fleet-kubeconfig-taken', `${path} holds something else, and was left alone.`, {
        fix: 'Give --save-kubeconfig another path, or remove that file.',
      });
    },
    apply: async ({ signal }) => writeAsUser(path, await fetchIt(signal)),
  };
}
