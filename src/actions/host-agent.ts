// Install, upgrade, check, status and uninstall for an agent that runs in Docker or as a service.

import { namesRelease } from '../agent/runtimes/binary.ts';
import {
  getHostRegistration,
  HOST_RUNTIMES,
  type HostAgent,
  hostAgentPlan,
  hostSpecInForce,
  hostSpecOf,
  readHostAgent,
  removeFromHost,
} from '../agent/runtimes/host.ts';
import { type AgentRuntime, HOST_CONFIG } from '../agent/runtimes/runtime.ts';
import { trustedCa } from '../agent/spec.ts';
import { hostAgentFindings } from '../agent/status.ts';
import type { Caller } from '../engine/caller.ts';
import { EXIT, SlipwayError, withEvidence, withExitCode } from '../engine/errors.ts';
import { type Finding, fail, pass, skip } from '../engine/findings.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import { exists } from '../host/files.ts';
import { withTag } from '../host/image-name.ts';
import { waive } from '../preflight/check.ts';
import { type Overrides, parseSetting, resolveSettings } from '../settings/resolve.ts';
import type { Settings } from '../settings/table.ts';
import { becomeRootForHostAgent, findClusterAgent, WHY_ROOT } from '../target/host-agent.ts';
import { withoutClusterSettings } from '../target/ineffective.ts';
import { noteUninstallStep } from '../target/known.ts';
import { describeHost, describeTarget } from '../target/target.ts';
import { type Action, preflightError, type Report } from './action.ts';
import { obtainToken } from './install-checks.ts';
import { describeChanges, describeRegistration } from './install-report.ts';
import { reviewReset } from './reset-settings.ts';

const NO_CLUSTER_ACCESS =
  'Outside a cluster the agent has no cluster access: it appears in PipeOps, but PipeOps cannot deploy or manage anything through it.';

/** An upgrade downloads the agent again. Its `version` is a tag of the image, or a release of the binary. */
export async function install(given: Caller, upgrade?: { version?: string }): Promise<Action> {
  await becomeRootForHostAgent(given);
  const caller = withoutClusterSettings(given);
  const { overrides, signal } = caller;
  await caller.lock();
  const agent = await readHostAgent(signal);
  agent.receipt.warnIfDamaged(caller);
  const [old] = agent.ours;
  const inCluster = old || upgrade ? undefined : await findClusterAgent(caller);
  const previous = {
    ...inCluster?.previous,
    ...agent.previous,
    token: agent.previous.token ?? inCluster?.previous.token,
  };
  const resolved = resolveSettings(overrides, previous);
  const runtime = chooseRuntime(resolved, !!upgrade && !old);
  await runtime.requireSupport(signal);
  refuseForeign(agent);
  const settings = {
    ...resolved,
    // For the binary, a release takes precedence over the image. So a newly set image must clear the saved release.
    ...(runtime.name === 'binary' && overrides.agentImage && { agentRelease: overrides.agentRelease }),
    ...(upgrade?.version && atVersion(runtime, resolved, upgrade.version)),
    ...(await obtainToken(
      caller,
      { settings: resolved, previous },
      async () => old && getHostRegistration(old.runtime, hostSpecInForce(agent), signal),
    )),
  };
  const ca = trustedCa(settings, agent.ca ?? inCluster?.ca);
  const reset = reviewReset(caller, { settings, previous });
  const isNew = old?.runtime !== runtime;
  if (isNew) caller.warn('agent.no-cluster', `${NO_CLUSTER_ACCESS} No cluster is needed, and none is created.`);
  return {
    target: `the agent on ${describeHost()}${inCluster ? `, and ${describeTarget(inCluster.target)}` : ''}`,
    settings,
    receipt: agent.receipt,
    cluster: inCluster?.target.cluster,
    json: reset.json,
    overview: [describeChanges({ settings, previous }), reset.overview],
    consent: reset.consent ?? (isNew ? {} : undefined),
    plan: hostAgentPlan({ runtime, agent, settings, ca, refresh: !!upgrade, leaveCluster: inCluster?.remove }),
    isAllNeeded: true,
    nextCommands: [['slipway status', "Check the agent's connection"]],
    report: async () => ({
      json: { agent: { registered: settings.verify, via: runtime.name, clusterAccess: false } },
      text: [
        { headline: `The agent in ${runtime.description} is ${describeRegistration(settings)}.` },
        NO_CLUSTER_ACCESS,
        `To read its log: ${runtime.logCommand}`,
      ],
    }),
  };
}

/** Runs the same checks as an install, and reports all the results. */
export async function check(caller: Caller): Promise<Report> {
  const { signal } = caller;
  await becomeRootForHostAgent(caller);
  const findings: Finding[] = [];
  const recordFailure = (id: string, error: unknown): undefined => {
    if (!(error instanceof SlipwayError) || signal.aborted) throw error;
    findings.push(fail(id, withEvidence(error), error.fix));
  };
  const attempt = (id: string, test: () => Promise<string>): Promise<unknown> =>
    test().then(
      (message) => findings.push(pass(id, message)),
      (error) => recordFailure(id, error),
    );

  // If Docker is down, even the list of agents on this host cannot be read.
  const agent = await readHostAgent(signal).catch((error) => recordFailure('agent.form', error));
  const settings = resolveSettings(caller.overrides, agent?.previous);
  if (agent) {
    const runtime = chooseRuntime(settings, false);
    await attempt('agent.form', async () => {
      await runtime.requireSupport(signal);
      return `This host can run the agent as ${runtime.description}.`;
    });
    await attempt('agent.other', async () => {
      refuseForeign(agent);
      const inCluster = agent.ours.length === 0 && (await findClusterAgent(caller));
      return inCluster
        ? "Slipway's agent in the cluster would be removed and replaced by this one."
        : 'No other agent conflicts with this one.';
    });
    if (runtime.requireRoom) {
      await attempt('agent.port', async () => {
        await runtime.requireRoom?.(hostSpecOf(agent, settings, undefined), signal);
        return `Port ${settings.agentPort} is available for the agent.`;
      });
    }
  }
  if (settings.online)
    findings.push(skip('online.agent', 'Outside a cluster, outbound connectivity is tested only during the install.'));
  const checks = { findings: waive(findings, settings) };
  return { settings, ...checks, error: preflightError(checks, []) };
}

export async function status({ requireRoot, signal }: Caller): Promise<Report> {
  await requireRoot(WHY_ROOT);
  const findings = await hostAgentFindings(await readHostAgent(signal), signal);
  return { findings: [...findings, skip('cluster', NO_CLUSTER_ACCESS)] };
}

export async function uninstall(caller: Caller): Promise<Action> {
  await caller.requireRoot(WHY_ROOT);
  await caller.lock();
  const { keepData } = caller.settings;
  const { ours, foreign, receipt } = await readHostAgent(caller.signal);
  const identity = receipt.state === 'new' ? [] : ["the agent's identity"];
  const removes = [
    ...ours.map(({ runtime }) => `the PipeOps agent in ${runtime.description}`),
    ...((await exists(HOST_CONFIG)) ? [`its token and settings in ${HOST_CONFIG}`] : []),
    ...(keepData ? [] : identity),
  ];
  const remove: Step = {
    id: 'remove.agent',
    title: 'Remove the PipeOps agent',
    inspect: async () => doneIf(removes.length === 0),
    async apply({ signal }) {
      await removeFromHost(signal);
      if (!keepData) await receipt.discard();
    },
  };
  const removed = `Removed.${keepData ? '' : ' The agent does not deregister: delete it in the PipeOps dashboard too.'}`;
  return {
    target: `the agent on ${describeHost()}`,
    removes,
    keeps: [
      ...foreign.map(({ description }) => `${description}, which Slipway did not create`),
      ...(keepData ? identity : []),
    ],
    plan: [removes.length > 0 && noteUninstallStep(receipt.cluster), remove],
    onFailure: async (error) => withExitCode(error, EXIT.appRemoval),
    nextCommands: [['slipway list', 'Show the clusters on this host']],
    report: async () => ({ text: [`\n${removes.length > 0 ? removed : 'Nothing to remove.'}`] }),
  };
}

function chooseRuntime({ agentVia }: Settings, isMissing: boolean): AgentRuntime {
  if ((agentVia === 'docker' || agentVia === 'binary') && !isMissing) return HOST_RUNTIMES[agentVia];
  throw new SlipwayError('agent-missing', 'This host has no agent that Slipway installed.', {
    fix: 'Run `slipway install --agent-via docker`. The other values are binary, manifest and helm.',
  });
}

function atVersion({ name }: AgentRuntime, settings: Settings, version: string): Overrides {
  if (name === 'binary' && namesRelease(version, settings))
    return { agentRelease: parseSetting('agentRelease', version, 'The version') };
  const tag = version.replace(/^latest$/i, 'latest');
  const agentImage = parseSetting('agentImage', withTag(settings.agentImage, tag), 'The image of that version');
  return { agentImage, ...(name === 'binary' && { agentRelease: undefined }) };
}

function refuseForeign({ foreign: [runtime] }: HostAgent): void {
  if (!runtime) return;
  const [thing, removal] =
    runtime.name === 'docker'
      ? [runtime.description, '`docker rm --force pipeops-agent`']
      : [`${runtime.description} or its binary`, 'delete its unit and /usr/local/bin/pipeops-agent'];
  throw new SlipwayError('agent-not-ours', `This host has an agent that Slipway did not install: ${thing}.`, {
    fix: `Keep that agent, or remove it (${removal}) and run the same command.`,
  });
}
