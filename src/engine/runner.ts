import { timedOut } from './async.ts';
import { EXIT, SlipwayError, toSlipwayError } from './errors.ts';
import { log } from './log.ts';
import {
  inspectStep,
  kindOf,
  type Outcome,
  order,
  type Plan,
  type PlanMarks,
  type RunEvent,
  type Step,
  type StepContext,
  type StepDescription,
  type StepResult,
  stepsOf,
} from './plan.ts';
import type { Receipt } from './receipt.ts';
import { afterWorkingFor } from './terminal.ts';

export const DEFAULT_TIMEOUT_MS = 300_000;
/** How long a stopped step may take to stop its child processes before the runner abandons it. */
const WIND_DOWN_MS = 5_000;
const STOPPED = 'it was stopped because another step failed';
export const NOT_REACHED = 'an earlier step failed';
export const INTERRUPTED = 'the run was interrupted';
export const NOT_NEEDED = 'it did not finish, and is not needed';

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
  const marks: PlanMarks = { independent: new Set(), certain: new Set() };
  /** In a dry run, the steps after which the state is not yet what later steps would find. */
  const pending = new Map<Step, 'certain' | 'conditional'>();
  const someStepFailed = new AbortController();
  const stopped = new AbortController();
  const realWorkEnded = new AbortController();

  const runAfter = async (step: Step, needs: Step[]): Promise<StepResult> => {
    await Promise.all(needs.map((needed) => running.get(needed)));
    // A step cannot be inspected before the changes that it depends on are made.
    const causes = marks.independent.has(step) ? [] : needs.flatMap((needed) => pending.get(needed) ?? []);
    const canInspect = causes.length === 0;
    const follows = marks.certain.has(step) && !step.isContingent && causes.includes('certain');
    const isCertain = canInspect || !step.inspect || follows;
    const shown: StepDescription = { title: step.title };
    const started = performance.now();
    const end = (outcome: Outcome, reason?: string): StepResult => {
      const ms = Math.round(performance.now() - started);
      const [kind, ids] = [kindOf(step), needs.map(({ id }) => id)];
      const result: StepResult = { id: step.id, ...shown, kind, needs: ids, outcome, ms, reason };
      if (outcome === 'planned' && !isCertain) result.conditional = true;
      if (outcome === 'planned' && !(kind === 'record' && canInspect))
        pending.set(step, isCertain || (step.isContingent && causes.includes('certain')) ? 'certain' : 'conditional');
      log(`step ${step.id}: ${outcome}${reason ? ` (${reason})` : ''}`);
      if (outcome === 'failed' || reason === STOPPED || !blocked.has(step.id)) options.emit({ type: 'end', result });
      return result;
    };

    if (needs.some(({ id }) => blocked.has(id)) || (failures.length > 0 && !options.keepGoing)) {
      blocked.add(step.id);
      return end('skipped', NOT_REACHED);
    }
    const signal = AbortSignal.any([
      options.signal,
      (step.optional ? someStepFailed : stopped).signal,
      ...(step.speculative && !options.dryRun ? [realWorkEnded.signal] : []),
    ]);
    try {
      const work = (context: StepContext) => carryOut(step, context, options, { canInspect, shown });
      return end(...(await withDeadline(step, { ...options, signal }, work)));
    } catch (error) {
      log(`step ${step.id}: ${error instanceof Error ? error.stack : error}`);
      if (step.optional && !options.signal.aborted) return end('skipped', NOT_NEEDED);
      blocked.add(step.id);
      if (stopped.signal.aborted && !options.signal.aborted) return end('skipped', STOPPED);
      failures.push({ id: step.id, error: toSlipwayError(error) });
      someStepFailed.abort();
      if (step.stopsOthers) stopped.abort();
      return end('failed', options.signal.aborted ? INTERRUPTED : undefined);
    }
  };

  for (const [step, needs] of order(plan, marks)) running.set(step, runAfter(step, needs));
  await Promise.all([...running].map(([step, result]) => (step.speculative ? undefined : result)));
  realWorkEnded.abort();
  return { steps: await Promise.all(running.values()), failures };
}

async function carryOut(
  step: Step,
  context: StepContext,
  { dryRun, receipt, emit, beforeChange }: RunOptions,
  { canInspect, shown }: { canInspect: boolean; shown: StepDescription },
): Promise<[Outcome, string?]> {
  const state = canInspect ? await inspectStep(step, context) : 'needed';
  if (typeof state === 'object') return ['skipped', state.skip];
  if (state === 'done') {
    if (!dryRun && receipt.isUnfinished(step.id)) await receipt.finish(step.id);
    return ['unchanged'];
  }
  Object.assign(shown, { restarts: step.restarts }, await step.describe?.(context));
  if (dryRun) return ['planned'];

  emit({ type: 'start', id: step.id, title: shown.title, kind: kindOf(step) });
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
    progress(text, detail) {
      if (text !== waitingFor) log(`step ${step.id}: ${text}`);
      waitingFor = text;
      if (detail !== 'raw') options.emit({ type: 'progress', id: step.id, text, transfer: detail });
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
