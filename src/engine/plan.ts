import type { Receipt } from './receipt.ts';

export interface Transfer {
  bytes: number;
  total?: number;
}

/** Lets a piece of work be aborted and report its progress. */
export interface Activity {
  /** Fires on Ctrl-C and at the deadline. */
  signal: AbortSignal;
  /**
   * What the work is doing or waiting for. The last text is the evidence if time runs out. A `raw` text comes from
   * another tool, and is logged but not shown.
   */
  progress(text: string, detail?: Transfer | 'raw'): void;
  /** Shown at once, and among the findings of the --json document. The id is stable, as a check's is. */
  warn(id: string, text: string): void;
}

/** Takes the lines that another tool prints. Their errors and warnings are normal while a cluster starts. */
export const rawOutput =
  ({ progress }: Pick<Activity, 'progress'>) =>
  (line: string): void => {
    if (line.trim()) progress(line, 'raw');
  };

export interface StepContext extends Activity {
  /** This host's install record. Record a thing before you create it. */
  receipt: Receipt;
}

/** `done` means that nothing needs to change. `skip` means that the step does not apply here, and says why. */
export type Inspection = 'done' | 'needed' | { skip: string };

/** How a step is shown. A `check` waits for or tests something, and a `record` updates only Slipway's own records. */
export type StepKind = 'change' | 'download' | 'check' | 'record';

/** `api` and `kubelet` leave the pods running. `pods` is the step's own pods, and `node` is every pod on this host. */
export type Restart = 'api' | 'kubelet' | 'pods' | 'node';

export interface StepDescription {
  /** What it does, as an order: "Deploy the PipeOps agent". */
  title: string;
  restarts?: Restart;
}

export interface Step extends StepDescription {
  id: string;
  /** The default is `download` for a speculative step, `check` for other bookkeeping, and otherwise `change`. */
  kind?: StepKind;
  /** Used unless the user sets --timeout. */
  timeoutMs?: number;
  /** It only saves time: it is stopped when another step fails, and its own failure counts as a skip. */
  optional?: boolean;
  /** For an optional step that does other steps' work in advance. It is stopped once all other steps have ended. */
  speculative?: boolean;
  /** Its failure stops the steps that are running, which are otherwise allowed to finish. */
  stopsOthers?: boolean;
  /** It only waits, downloads or updates records, so it causes no backup or question, and is not a change. */
  bookkeeping?: boolean;
  /** Whether it is needed depends on what earlier steps leave, so it is never `certain`. */
  isContingent?: boolean;
  /** This must be read-only, since a dry run calls it too. Without it the step is always needed. */
  inspect?(context: StepContext): Promise<Inspection>;
  /** Refines the description of a step that is needed. A dry run calls it even if it cannot inspect the step. */
  describe?(context: StepContext): Promise<Partial<StepDescription> | undefined>;
  /** Safe to repeat from any point at which it was killed. */
  apply(context: StepContext): Promise<void>;
}

export type Outcome = 'planned' | 'changed' | 'unchanged' | 'skipped' | 'failed';

export interface StepResult extends StepDescription {
  id: string;
  kind: StepKind;
  /** The steps that it waited for. */
  needs: string[];
  outcome: Outcome;
  ms: number;
  /** Why it was skipped. */
  reason?: string;
  /** It is planned without an inspection, and a real run may find nothing to do. */
  conditional?: true;
}

export const kindOf = ({ kind, speculative, bookkeeping }: Step): StepKind =>
  kind ?? (speculative ? 'download' : bookkeeping ? 'check' : 'change');

/** The steps that a plan lists: its changes and restarts, or all the planned steps if it changes nothing. */
export function worthListing(steps: StepResult[]): StepResult[] {
  const planned = steps.filter(({ outcome }) => outcome === 'planned');
  const hasChange = planned.some(({ kind }) => kind === 'change');
  return planned.filter(({ kind, restarts }) => (hasChange ? kind === 'change' || restarts : kind !== 'record'));
}

export type RunEvent =
  | { type: 'start'; id: string; title: string; kind: StepKind }
  | { type: 'progress'; id: string; text: string; transfer?: Transfer }
  | { type: 'warning'; id: string; text: string }
  | { type: 'end'; result: StepResult };

export const inspectStep = async (step: Pick<Step, 'inspect'>, context: StepContext): Promise<Inspection> =>
  (await step.inspect?.(context)) ?? 'needed';

export const doneIf = (already: boolean): Inspection => (already ? 'done' : 'needed');

/** A list runs from top to bottom. An entry that is false or undefined is left out. */
export type Plan =
  | Step
  | Plan[]
  | { parallel: Plan[] }
  | { background: Plan }
  | { following: Plan }
  | { independent: Plan }
  | { certain: Plan }
  | false
  | undefined;

/** They start together, and what follows waits for all of them. */
export const parallel = (...plans: Plan[]): Plan => ({ parallel: plans });

/** It starts here, and what follows does not wait for it. */
export const background = (plan: Plan): Plan => ({ background: plan });

/** What follows also waits for this, which must come earlier in the same plan. */
export const following = (plan: Plan): Plan => ({ following: plan });

/** What the steps before it change does not decide whether it is needed, so a dry run inspects it all the same. */
export const independent = (plan: Plan): Plan => ({ independent: plan });

/** These steps have work to do whenever an earlier step has, so a dry run can list them without an inspection. */
export const certain = (plan: Plan): Plan => ({ certain: plan });

export interface PlanMarks {
  /** The steps with which an `independent` part begins. */
  independent: Set<Step>;
  certain: Set<Step>;
}

/**
 * Each step with those that it waits for. A repeated id, or a wait for a step that is not there, is a bug in the plan.
 * It also fills `marks`.
 */
export function order(plan: Plan, marks?: PlanMarks): Map<Step, Step[]> {
  const ordered = new Map<Step, Step[]>();
  const ids = new Set<string>();
  /** Returns what the next entry of the list waits for. */
  const add = (part: Plan, needs: Step[]): Step[] => {
    if (!part) return needs;
    if (Array.isArray(part)) return part.reduce<Step[]>((last, each) => add(each, last), needs);
    if ('parallel' in part) {
      const ends = part.parallel.flatMap((each) => add(each, needs));
      return ends.length > 0 ? [...new Set(ends)] : needs;
    }
    if ('background' in part) {
      add(part.background, needs);
      return needs;
    }
    if ('independent' in part) {
      const before = ordered.size;
      const ends = add(part.independent, needs);
      for (const [step, own] of [...ordered].slice(before))
        if (own.every((each) => needs.includes(each))) marks?.independent.add(step);
      return ends;
    }
    if ('certain' in part) {
      const before = ordered.size;
      const ends = add(part.certain, needs);
      for (const step of [...ordered.keys()].slice(before)) marks?.certain.add(step);
      return ends;
    }
    if ('following' in part) {
      const unknown = stepsOf(part.following).find((step) => !ordered.has(step));
      if (unknown) throw new Error(`The plan waits for ${unknown.id}, which does not come earlier`);
      return [...new Set([...needs, ...stepsOf(part.following)])];
    }
    if (ids.has(part.id)) throw new Error(`The plan repeats the step ${part.id}`);
    ids.add(part.id);
    ordered.set(part, needs);
    return [part];
  };
  add(plan, []);
  return ordered;
}

export const stepsOf = (plan: Plan): Step[] => [...order(plan).keys()];

/** A plan that removes things, with the lists that the user is shown first. */
export interface Removal {
  removes: string[];
  keeps: string[];
  plan: Plan;
}

/** Joins removals so that they run in order. */
export function combine(...removals: Partial<Removal>[]): Removal {
  return {
    removes: removals.flatMap(({ removes = [] }) => removes),
    keeps: removals.flatMap(({ keeps = [] }) => keeps),
    plan: removals.map(({ plan }) => plan),
  };
}
