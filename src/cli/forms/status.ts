import { afterWorking } from '../../agent/log.ts';
import { getHostRegistration, hostSpecOf, readHostAgent, VERIFIED } from '../../agent/runtimes/host.ts';
import { NOT_SUPERVISED } from '../../agent/supervisor.ts';
import { SlipwayError, withEvidence } from '../../engine/errors.ts';
import { fail, pass, skip, warn } from '../../engine/findings.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import { requireRoot } from '../elevate.ts';
import type { Session } from '../session.ts';
import { NO_CLUSTER_ACCESS } from './install.ts';
import { WHY_ROOT } from './on-host.ts';

export async function status(session: Session): Promise<void> {
  await requireRoot(session, WHY_ROOT);
  const agent = await readHostAgent(session.signal);
  const [found] = agent.ours;
  const form = found?.runtime;
  const spec = hostSpecOf(agent, resolveSettings({}, agent.previous), agent.ca);
  const link = form && (await getHostRegistration(form, spec, session.signal));
  const hasWorked = agent.receipt.find(VERIFIED.kind, VERIFIED.id)?.details?.revision === found?.revision;
  const error = link?.state === 'failed' && (hasWorked ? afterWorking(link.error) : link.error);
  const fix = error ? error.fix.replace('the same command', '`slipway install`') : 'Run `slipway install`.';
  const trouble = error ? withEvidence(error) : link?.state === 'pending' ? `${link.detail}.` : '';
  const finding =
    link?.state === 'registered'
      ? pass('agent', `The agent in ${form?.description} is registered with PipeOps.`)
      : fail('agent', `The agent on this host is not registered with PipeOps. ${trouble || 'It is gone.'}`, fix);
  const supervisor =
    found?.supervised === false ? [warn('agent.supervisor', NOT_SUPERVISED.message, NOT_SUPERVISED.fix)] : [];
  session.report([finding, ...supervisor, skip('cluster', NO_CLUSTER_ACCESS)], { asResult: true });
  if (finding.level === 'fail') throw new SlipwayError('unhealthy', finding.message, { fix });
}
