import { linkOnHost, readHostAgent } from '../../apps/pipeops/forms/host-agent.ts';
import { hostSpecOf } from '../../apps/pipeops/forms/host-steps.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { fail, pass, skip } from '../../engine/findings.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import { requireRoot } from '../elevate.ts';
import type { Session } from '../session.ts';
import { NO_CLUSTER_ACCESS } from './install.ts';
import { WHY_ROOT } from './on-host.ts';

export async function status(session: Session): Promise<void> {
  await requireRoot(session, WHY_ROOT);
  const agent = await readHostAgent(session.signal);
  const form = agent.ours[0]?.form;
  const spec = hostSpecOf(agent, resolveSettings({}, agent.before), agent.ca);
  const link = form && (await linkOnHost(form, spec, session.signal));
  const fix = 'Run `slipway install`.';
  const trouble = link?.state === 'failed' ? link.error.message : link?.state === 'pending' ? `${link.detail}.` : '';
  const finding =
    link?.state === 'registered'
      ? pass('agent', `The agent in ${form?.description} is registered with PipeOps.`)
      : fail('agent', `The agent on this host is not registered with PipeOps. ${trouble || 'It is gone.'}`, fix);
  session.report([finding, skip('cluster', NO_CLUSTER_ACCESS)], { asResult: true });
  if (finding.level === 'fail') throw new SlipwayError('unhealthy', finding.message, { fix });
}
