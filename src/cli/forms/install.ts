import { namesRelease } from '../../agent/runtimes/binary.ts';
import {
  getHostRegistration,
  HOST_RUNTIMES,
  type HostAgent,
  hostAgentPlan,
  hostSpecOf,
  readHostAgent,
} from '../../agent/runtimes/host.ts';
import type { AgentRuntime } from '../../agent/runtimes/runtime.ts';
import { trustedCa } from '../../agent/spec.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { stepsOf } from '../../engine/plan.ts';
import { withTag } from '../../host/image-name.ts';
import { type Overrides, parseSetting } from '../../settings/overrides.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import type { Settings } from '../../settings/table.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import { confirmPlan } from '../install/gates.ts';
import { describeChanges } from '../install/overview.ts';
import { obtainToken } from '../install/token.ts';
import { fold, paint } from '../output/streams.ts';
import type { Session } from '../session.ts';
import { becomeRoot, clusterAgent, refuseClusterWork } from './switching.ts';

export const NO_CLUSTER_ACCESS =
  'Outside a cluster the agent has no cluster access: PipeOps sees it, and can deploy and manage nothing through it.';

/** Installs the agent in Docker or as a service; with `upgrade`, fetches it anew. */
export async function install(session: Session, upgrade?: { version?: string }): Promise<void> {
  refuseClusterWork(session.overrides);
  await becomeRoot(session);
  await session.lock();
  const agent = await readHostAgent(session.signal);
  const leaving = agent.ours.length === 0 && !upgrade ? await clusterAgent(session) : undefined;
  const previous = { ...leaving?.before, ...agent.previous, token: agent.previous.token ?? leaving?.before.token };
  const settings = resolveSettings(session.overrides, previous);
  const form = formOf(settings, agent, !!upgrade);
  // For the binary a release outranks the image, so an image that is named now ends a remembered release.
  if (form.name === 'binary' && session.overrides.agentImage) settings.agentRelease = session.overrides.agentRelease;
  if (upgrade?.version) Object.assign(settings, atVersion(form, settings, upgrade.version));
  session.settings = settings;

  await form.requireSupport(session.signal);
  refuseForeign(agent);
  settings.token = await obtainToken(session, { settings, previous }, async () => {
    const [old] = agent.ours;
    return (
      old &&
      getHostRegistration(old.runtime, hostSpecOf(agent, resolveSettings({}, agent.previous), agent.ca), session.signal)
    );
  });
  const ca = trustedCa(settings, agent.ca ?? leaving?.ca);
  const plan = stepsOf(
    hostAgentPlan({ runtime: form, agent, settings, ca, refresh: !!upgrade, leaveCluster: leaving?.step }),
  );

  const changes = describeChanges({ settings, previous });
  if (changes) session.note(`\n${changes}\n`);
  if (agent.ours[0]?.runtime !== form) {
    session.warn(`${NO_CLUSTER_ACCESS} No cluster is needed, and none is made.`);
    await confirmPlan(session, plan, agent.receipt);
  }
  await session.run(plan, { receipt: agent.receipt, cluster: leaving?.cluster });
  if (settings.dryRun) return session.say(`\n${DRY_RUN_OVER}`);

  session.result.agent = { registered: settings.verify, via: form.name, clusterAccess: false };
  const state = settings.verify
    ? `registered with PipeOps as ${settings.clusterName}`
    : 'deployed, not registered: --no-verify was given';
  session.say(`\n${fold('stdout', paint('stdout', 'bold', `The agent in ${form.description} is ${state}.`), 0)}`);
  session.say(fold('stdout', NO_CLUSTER_ACCESS, 0));
  session.say(`Its log: ${form.logCommand}`);
}

export function formOf({ agentVia }: Settings, { ours }: HostAgent, isUpgrade: boolean): AgentRuntime {
  if ((agentVia === 'docker' || agentVia === 'binary') && (ours[0] || !isUpgrade)) return HOST_RUNTIMES[agentVia];
  throw new SlipwayError('agent-missing', 'No agent of Slipway runs on this host.', {
    fix: 'Run `slipway install --agent-via docker`, or give binary, manifest or helm.',
  });
}

function atVersion({ name }: AgentRuntime, settings: Settings, version: string): Overrides {
  if (name === 'binary' && namesRelease(version, settings))
    return { agentRelease: parseSetting('agentRelease', version, 'The version') };
  const tag = version.replace(/^latest$/i, 'latest');
  const agentImage = parseSetting('agentImage', withTag(settings.agentImage, tag), 'The image of that version');
  return { agentImage, ...(name === 'binary' && { agentRelease: undefined }) };
}

export function refuseForeign({ foreign: [form] }: HostAgent): void {
  if (!form) return;
  const [thing, removal] =
    form.name === 'docker'
      ? [form.description, '`docker rm --force pipeops-agent`']
      : [`${form.description} or its program`, 'its unit and /usr/local/bin/pipeops-agent deleted'];
  throw new SlipwayError('agent-not-ours', `This host has an agent that Slipway did not install: ${thing}.`, {
    fix: `Keep that one, or remove it (${removal}) and run the same command.`,
  });
}
