import { hostSpecOf, readHostAgent } from '../../agent/runtimes/host.ts';
import { SlipwayError, withEvidence } from '../../engine/errors.ts';
import { type Finding, fail, pass, skip } from '../../engine/findings.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import type { Session } from '../session.ts';
import { formOf, refuseForeign } from './install.ts';
import { becomeRoot, clusterAgent, refuseClusterWork } from './switching.ts';

/** Makes the tests that an install in Docker or as a service makes, and reports them all. */
export async function check(session: Session): Promise<void> {
  const { signal } = session;
  session.readOnly();
  refuseClusterWork(session.overrides);
  await becomeRoot(session);
  const findings: Finding[] = [];
  const noteFailure =
    (id: string) =>
    (error: unknown): undefined => {
      if (!(error instanceof SlipwayError) || signal.aborted) throw error;
      findings.push(fail(id, withEvidence(error), error.fix));
    };
  const attempt = (id: string, test: () => Promise<string>): Promise<unknown> =>
    test().then((message) => findings.push(pass(id, message)), noteFailure(id));

  // With Docker down, not even what is on the host can be read.
  const agent = await readHostAgent(signal).catch(noteFailure('agent.form'));
  if (agent) {
    const settings = resolveSettings(session.overrides, agent.previous);
    const form = formOf(settings, agent, false);
    await attempt('agent.form', async () => {
      await form.requireSupport(signal);
      return `This host can run the agent as ${form.description}.`;
    });
    await attempt('agent.other', async () => {
      refuseForeign(agent);
      const leaving = agent.ours.length === 0 && (await clusterAgent(session));
      return leaving ? "Slipway's agent in the cluster would make way for it." : 'No other agent is in its way.';
    });
    if (form.requireRoom) {
      await attempt('agent.port', async () => {
        await form.requireRoom?.(hostSpecOf(agent, settings, undefined), signal);
        return `The agent can have port ${settings.agentPort}.`;
      });
    }
    session.settings = settings;
  }
  if (session.settings.online)
    findings.push(skip('online.agent', 'Outside a cluster, the way out is tested only by the install itself.'));

  session.report(findings, { asResult: true });
  const failed = findings.filter(({ level }) => level === 'fail').map(({ id }) => id);
  if (failed.length === 0) return;
  throw new SlipwayError('preflight-failed', `An install would fail: ${failed.join(', ')}. Nothing was changed.`, {
    fix: 'Do what each failure says, then run the same command.',
  });
}
