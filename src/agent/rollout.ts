// One rollout for every runtime: save what works, deploy, verify, and roll back if the new agent does not register.

import { withDeadline } from '../engine/async.ts';
import { messageOf, SlipwayError } from '../engine/errors.ts';
import { background, doneIf, inspectStep, type Plan, type Step, type StepContext } from '../engine/plan.ts';
import { DEFAULT_TIMEOUT_MS } from '../engine/runner.ts';
import type { Settings } from '../settings/table.ts';

/**
 * The share of the step's timeout for the attempt. The rest is for the rollback, which must finish before the deadline.
 */
const ATTEMPT_SHARE = 0.6;

/** The operations that a rollout needs from the agent's runtime. */
export interface AgentDriver<Prepared> {
  title: string;
  isDeployed(context: StepContext): Promise<boolean>;
  /** Fetches everything that the new agent needs, without changing the running agent. */
  prepare(context: StepContext): Promise<Prepared>;
  /** Saves the running agent for a rollback, if it has worked. */
  snapshot(prepared: Prepared, context: StepContext): Promise<void>;
  hasSnapshot(context: StepContext): Promise<boolean>;
  /** Removes an agent of another runtime first. */
  deploy(prepared: Prepared, context: StepContext): Promise<void>;
  /** Returns once the agent that was last deployed or restored has registered, and throws as soon as it cannot. */
  health(context: StepContext): Promise<void>;
  restore(context: StepContext): Promise<void>;
  /** Records the registration, and deletes the snapshot. */
  commit(context: StepContext): Promise<void>;
  /** The agent is registered, and there is nothing to commit. */
  isCommitted(context: StepContext): Promise<boolean>;
}

export function rollout<Prepared>(
  driver: AgentDriver<Prepared>,
  settings: Settings,
  {
    stopsOthers = false,
    onceDeployed,
    isRunning,
  }: { stopsOthers?: boolean; onceDeployed?: Step; isRunning?: boolean } = {},
): Plan {
  const orRollBack = async (context: StepContext, work: (context: StepContext) => Promise<void>): Promise<void> => {
    if (!(await driver.hasSnapshot(context))) return work(context);
    const ms = Math.round((settings.timeout ?? DEFAULT_TIMEOUT_MS) * ATTEMPT_SHARE);
    try {
      await withDeadline(context, { ms, message: `The agent did not register within ${ms / 1000} s.` }, work);
    } catch (error) {
      if (context.signal.aborted || !(error instanceof SlipwayError)) throw error;
      throw new SlipwayError(error.code, `${error.message} ${await rollBack(driver, context)}`, error);
    }
  };
  const deploy: Step = {
    id: 'agent.deploy',
    title: driver.title,
    restarts: isRunning ? 'pods' : undefined,
    inspect: async (context) => doneIf(await driver.isDeployed(context)),
    async apply(context) {
      const prepared = await driver.prepare(context);
      await driver.snapshot(prepared, context);
      await orRollBack(context, (attempt) => driver.deploy(prepared, attempt));
    },
  };
  const verify = registrationStep(settings, {
    stopsOthers,
    inspect: async (context) => doneIf(await driver.isCommitted(context)),
    async apply(context) {
      await orRollBack(context, driver.health);
      await driver.commit(context);
    },
  });
  return [deploy, background(onceDeployed), verify];
}

/** Returns the outcome as text instead of throwing, since the original failure is the error to report. */
async function rollBack(driver: AgentDriver<unknown>, context: StepContext): Promise<string> {
  context.progress('Rolling back to the previous deployment');
  try {
    await driver.restore(context);
  } catch (error) {
    return `The previous deployment could not be restored: ${messageOf(error)}`;
  }
  const outcome = await driver.health(context).then(
    () => 'and the agent has registered again',
    () => 'but the agent has not registered with them either',
  );
  return `The previous deployment and its token were restored, ${outcome}.`;
}

/** The wait for the agent to register, in any runtime. --no-verify skips it. */
export function registrationStep(
  { verify }: Settings,
  step: Pick<Step, 'inspect' | 'apply'> & Partial<Pick<Step, 'id' | 'stopsOthers'>>,
): Step {
  return {
    id: 'agent.verify',
    title: 'Wait for the agent to register with PipeOps',
    bookkeeping: true,
    ...step,
    inspect: async (context) => (verify ? inspectStep(step, context) : { skip: 'turned off by --no-verify' }),
  };
}
