import { join } from 'node:path';
import type { TokenEntry } from '../distros/k3s/join/bootstrap-tokens.ts';
import { serverUrl } from '../distros/k3s/join/join-line.ts';
import { secret } from '../engine/redact.ts';
import { type Activity, doneIf, type Step } from '../engine/step.ts';
import { withTimeout } from '../engine/wait.ts';
import type { Overrides } from '../settings/overrides.ts';
import { type Applying, equip } from './applying.ts';
import { clusterGiven, nodeGiven } from './host-settings.ts';
import type { PlannedHost } from './plan.ts';
import type { Answer } from './remote.ts';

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
  onAnswer?(answer: Answer): void;
}

/** Makes the cluster on the first server, or brings its settings, agent and monitoring up to date. */
export function primaryStep(applying: Applying, onAnswer: (answer: Answer) => void): Step {
  const { run, plan } = applying;
  const { host, settings, isMember, report } = plan.primary;
  const { podCidr, serviceCidr, kubernetesVersion } = settings;
  const given: Overrides = {
    ...clusterGiven(host, run.given),
    ...(!report.facts.k3sRole && { podCidr, serviceCidr, kubernetesVersion }),
    ...(run.fleet.hosts.filter(({ role }) => role === 'server').length > 1 && { clusterInit: true }),
    tokenDescription: DESCRIPTION,
    ttl: TOKEN_MS_A_ROUND,
  };
  const title = isMember ? 'keep the cluster as the file has it' : 'make the cluster';
  return hostStep(applying, plan.primary, {
    title,
    command: 'install',
    given,
    onAnswer,
    admit: isMember ? undefined : async () => ({}),
  });
}

/** Joins any other host, or brings its own settings up to date. */
export function joinStep(applying: Applying, planned: PlannedHost): Step {
  const { run, plan, nodes } = applying;
  const { host, report, isMember, name } = planned;
  const given = nodeGiven(host, run.given);
  if (isMember && (host.role === 'server' || nodes.has(name))) {
    // The server that made the cluster never joined one.
    const command = report.held.server ? `join-${host.role}` : 'install';
    return hostStep(applying, planned, { title: `keep the ${host.role} as the file has it`, command, given });
  }
  const { nodeIp, publicAddress } = plan.primary.settings;
  const server = serverUrl(String(host.role === 'worker' ? (publicAddress ?? nodeIp) : nodeIp));
  return hostStep(applying, planned, {
    title: `join as the ${host.role} ${name}`,
    command: `join-${host.role}`,
    // Taints go with the first registration, so that no pod lands there meanwhile.
    given: { ...given, server, kubernetesVersion: plan.version, nodeTaint: host.taints },
    admit: async (activity) => ({
      joinToken: await run.payloads.once(`${host.role} token`, () => tokenFor(host.role, applying, activity)),
    }),
  });
}

function hostStep(applying: Applying, planned: PlannedHost, what: HostCommand): Step {
  const { run, survey, plan, fixes, mayFix } = applying;
  const { id } = planned.host;
  const remote = survey.remoteOf(planned.host);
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
      if (!run.settings.dryRun && (what.admit || remote.hasNews)) return 'needed';
      const titles = [...(remote.hasNews ? ['Receive Slipway and its files'] : []), ...(await plannedSteps(context))];
      run.plan(id, titles);
      return doneIf(titles.length === 0);
    },
    async apply(context) {
      await equip(applying, planned, !!what.admit && !planned.isMember, context);
      const answer = await remote.call([what.command], { ...given, ...(await what.admit?.(context)) }, context);
      what.onAnswer?.(answer);
    },
  };
}

/** k3s admits a server only by the cluster's own token, which never expires. Workers share one that does. */
async function tokenFor(role: string, { run, plan, survey }: Applying, activity: Activity): Promise<string> {
  const { host, settings } = plan.primary;
  const remote = survey.remoteOf(host);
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
export async function revokeTokens({ run, plan, survey }: Applying): Promise<void> {
  const activity = { ...run.driver.activity, signal: withTimeout(REVOKE_WITHIN_MS) };
  const call = (...words: string[]): Promise<Answer> =>
    survey.remoteOf(plan.primary.host).call(['token', ...words], { clusterType: 'k3s' }, activity);
  for (const { id, description } of (await call('list')).tokens as TokenEntry[]) {
    if (description === DESCRIPTION) await call('revoke', id);
  }
}
