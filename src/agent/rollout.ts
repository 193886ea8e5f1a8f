import { SlipwayError } from '../engine/errors.ts';
import { DEFAULT_TIMEOUT_MS } from '../engine/runner.ts';
import type { Activity, Step } from '../engine/step.ts';
import { withTimeout } from '../engine/wait.ts';
import type { Settings } from '../settings/table.ts';

export const AGENT_DEPLOYED = 'agent.deploy';
export const AGENT_VERIFIED = 'agent.verify';

/** Of the step's time. The rest is for the way back, since nothing can be done once the deadline has passed. */
const TRIAL_SHARE = 0.6;

/** The wait for the agent to register, in any form. --no-verify skips it. */
export function registrationStep(
  { verify }: Settings,
  step: Pick<Step, 'inspect' | 'apply'> & Partial<Pick<Step, 'id' | 'stopsOthers'>>,
): Step {
  return {
    id: AGENT_VERIFIED,
    title: 'Wait for the agent to register with PipeOps',
    bookkeeping: true,
    ...step,
    inspect: async (context) => (verify ? step.inspect(context) : { skip: 'turned off by --no-verify' }),
  };
}

/** Gives `work` a part of the step's time, so that an agent which hangs fails while it can still be taken back. */
export async function withRollbackBudget<A extends Activity>(
  { timeout }: Settings,
  activity: A,
  work: (activity: A) => Promise<void>,
): Promise<void> {
  const trialMs = Math.round((timeout ?? DEFAULT_TIMEOUT_MS) * TRIAL_SHARE);
  const signal = withTimeout(trialMs, activity.signal);
  let lastSeen: string | undefined;
  const progress: Activity['progress'] = (text, transfer) => {
    lastSeen = text;
    activity.progress(text, transfer);
  };
  try {
    await work({ ...activity, signal, progress });
  } catch (error) {
    if (activity.signal.aborted || !signal.aborted) throw error;
    throw new SlipwayError('timed-out', `The agent did not register within ${trialMs / 1000} s.`, {
      evidence: lastSeen,
      fix: 'Mend what it was waiting for, or allow longer with --timeout, then run the same command.',
    });
  }
}
