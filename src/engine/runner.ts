import { timedOut } from './async.ts';
import { EXIT, SlipwayError, toSlipwayError } from './errors.ts';
import { log } from './log.ts';
import {
  inspectStep,
  type Outcome,
  order,
  type Plan,
  type RunEvent,
  type Step,
  type StepContext,
  type StepResult,
  stepsOf,
} from './plan.ts';
import type { Receipt } from './receipt.ts';
import { afterWorkingFor } from './terminal.ts';

export const DEFAULT_TIMEOUT_MS = 300_000;
/** How long a stopped step may take to stop its child processes before the runner abandons it. */
const WIND_DOWN_MS = 5_000;
const STOPPED = 'it was stopped because another step failed';

export interface RunOptions {
  receipt: Receipt;
  signal: AbortSignal;
  emit(event: RunEvent): void;
  dryRun?: boolean;
  /** The deadline of every step, in place of its own. */
  timeoutMs?: number;
  /** Called before each change, to take the locks that it needs. */
  beforeChange?(signal: AbortSignal, step: Step): Promise<void>;
  /** Whether steps that do not need a failed one still start. */
  keepGoing?: boolean;
}

export interface RunResult {
  steps: StepResult[];
  /** In the order in which they happened. */
  failures: { id: string; error: SlipwayError }[];
}

export function interruption(): SlipwayError {
  return new SlipwayError('interrupted', 'Interrupted.', {
    fix: 'Run the same command to continue.',
    exitCode: EXIT.interrupted,
  });
}

/** Runs a plan, each step as soon as the steps that it needs have finished. It never throws for a step's failure. */
export async function runPlan(plan: Plan, options: RunOptions): Promise<RunResult> {
  const failures: RunResult['failures'] = [];
  const running = new Map<Step, Promise<StepResult>>();
  const blocked = new Set<string>();
  const independents = new Set<Step>();
  const someStepFailed = new AbortController();
  const stopped = new AbortController();
  const realWorkEnded = new AbortController();

  const runAfter = async (step: Step, needs: Step[]): Promise<StepResult> => {
    const earlier = await Promise.all(needs.map((needed) => running.get(needed)));
    const started = performance.now();
    const end = (outcome: Outcome, reason?: string): StepResult => {
      const ms = Math.round(performance.now() - started);
      const result = { id: step.id, title: step.title, needs: needs.map(({ id }) => id), outcome, ms, reason };
      log(`step ${step.id}: ${outcome}${reason ? ` (${reason})` : ''}`);
      if (outcome === 'failed' || reason === STOPPED || !blocked.has(step.id)) options.emit({ type: 'end', result });
      return result;
    };

    if (needs.some(({ id }) => blocked.has(id)) || (failures.length > 0 && !options.keepGoing)) {
      blocked.add(step.id);
      return end('skipped', 'an earlier step failed');
    }
    const afterPlanned = !independents.has(step) && earlier.some((result) => result?.outcome === 'planned');
    const signal = AbortSignal.any([
      options.signal,
      (step.optional ? someStepFailed : stopped).signal,
      ...(step.speculative && !options.dryRun ? [realWorkEnded.signal] : []),
    ]);
    try {
      const work = (context: StepContext) => carryOut(step, context, options, afterPlanned);
      return end(...(await withDeadline(step, { ...options, signal }, work)));
    } catch (error) {
      log(`step ${step.id}: ${error instanceof Error ? error.stack : error}`);
      if (step.optional && !options.signal.aborted) return end('skipped', 'it did not finish, and is not needed');
      blocked.add(step.id);
      if (stopped.signal.aborted && !options.signal.aborted) return end('skipped', STOPPED);
      failures.push({ id: step.id, error: toSlipwayError(error) });
      someStepFailed.abort();
      if (step.stopsOthers) stopped.abort();
      return end('failed');
    }
  };

  for (const [step, needs] of order(plan, independents)) running.set(step, runAfter(step, needs));
  await Promise.all([...running].map(([step, result]) => (step.speculative ? undefined : result)));
  realWorkEnded.abort();
  return { steps: await Promise.all(running.values()), failures };
}

async function carryOut(
  step: Step,
  context: StepContext,
  { dryRun, receipt, emit, beforeChange }: RunOptions,
  afterPlanned: boolean,
): Promise<[Outcome, string?]> {
  // What an earlier step has yet to make cannot be looked at.
  if (afterPlanned) return ['planned'];
  const state = await inspectStep(step, context);
  if (typeof state === 'object') return ['skipped', state.skip];
  if (state === 'done') {
    if (!dryRun && receipt.isUnfinished(step.id)) await receipt.finish(step.id);
    return ['unchanged'];
  }
  if (dryRun) return ['planned'];

  emit({ type: 'start', id: step.id, title: step.title });
  await beforeChange?.(context.signal, step);
  log(`step ${step.id}: started`);
  if (!step.optional) await receipt.begin(step.id);
  await step.apply(context);
  if (!step.optional) await receipt.finish(step.id);
  return ['changed'];
}

async function withDeadline<T>(
  step: Step,
  options: RunOptions,
  work: (context: StepContext) => Promise<T>,
): Promise<T> {
  if (options.signal.aborted) throw interruption();
  const timeoutMs = options.timeoutMs ?? step.timeoutMs ?? DEFAULT_TIMEOUT_MS;
  const deadline = new AbortController();
  const signal = AbortSignal.any([options.signal, deadline.signal]);
  const cancelDeadline = afterWorkingFor(timeoutMs, () => deadline.abort());
  const timers: NodeJS.Timeout[] = [];
  const abandoned = new Promise<never>((_, reject) =>
    signal.addEventListener('abort', () => timers.push(setTimeout(reject, WIND_DOWN_MS)), { once: true }),
  );
  abandoned.catch(() => {});

  let waitingFor: string | undefined;
  const context: StepContext = {
    signal,
    receipt: options.receipt,
    progress(text, transfer) {
      if (text !== waitingFor) log(`step ${step.id}: ${text}`);
      waitingFor = text;
      options.emit({ type: 'progress', id: step.id, text, transfer });
    },
    warn: (id, text) => options.emit({ type: 'warning', id, text }),
  };
  try {
    return await Promise.race([work(context), abandoned]);
  } catch (error) {
    if (options.signal.aborted) throw interruption();
    if (!deadline.signal.aborted || error instanceof SlipwayError) throw error;
    throw await timedOut(`"${step.title}" did not finish within ${timeoutMs / 1000} s.`, waitingFor, error);
  } finally {
    cancelDeadline();
    timers.forEach(clearTimeout);
  }
}

/** A dry run that prints nothing. */
export async function previewPlan(plan: Plan, receipt: Receipt, signal: AbortSignal): Promise<StepResult[]> {
  const { steps, failures } = await runPlan(plan, { receipt, signal, emit: () => {}, dryRun: true });
  if (failures[0]) throw failures[0].error;
  return steps;
}

/** Whether a plan would do more than wait, download and update records. */
export async function wouldChange(plan: Plan, receipt: Receipt, signal: AbortSignal): Promise<boolean> {
  return plansChange(plan, await previewPlan(plan, receipt, signal));
}

/** The same, from the results of its dry run. */
export function plansChange(plan: Plan, steps: StepResult[]): boolean {
  const bookkeeping = stepsOf(plan).flatMap((step) => (step.bookkeeping ? step.id : []));
  return steps.some(({ id, outcome }) => outcome === 'planned' && !bookkeeping.includes(id));
}
