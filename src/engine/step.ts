import type { Receipt } from './receipt.ts';

export interface Transfer {
  bytes: number;
  total?: number;
}

/** What any piece of work needs to be stopped and to be seen. */
export interface Activity {
  /** Fires on Ctrl-C and at the deadline. */
  signal: AbortSignal;
  /** What the work is doing or waiting for. The last text is the evidence if time runs out. */
  progress(text: string, transfer?: Transfer): void;
  warn(text: string): void;
}

export interface StepContext extends Activity {
  /** This host's record. Note what you are about to make before you make it. */
  receipt: Receipt;
}

/** `done`: it is already so. `skip`: it does not apply here, for the reason given. */
export type Inspection = 'done' | 'needed' | { skip: string };

export interface Step {
  id: string;
  /** What it does, as an order: "Deploy the PipeOps agent". */
  title: string;
  /** Used unless the user gives --timeout. */
  timeoutMs?: number;
  /** It only saves time: it is stopped when another step fails, and its own failure counts as a skip. */
  optional?: boolean;
  /** Its failure stops the steps that are running, which otherwise get to finish. */
  stopsOthers?: boolean;
  /** It only waits, downloads or takes notes, so it is no reason for a backup or a question. */
  bookkeeping?: boolean;
  /** Looks and changes nothing, since a dry run calls it too. */
  inspect(context: StepContext): Promise<Inspection>;
  /** Safe to repeat from any point at which it was killed. */
  apply(context: StepContext): Promise<void>;
}

export type Outcome = 'planned' | 'changed' | 'unchanged' | 'skipped' | 'failed';

export interface StepResult {
  id: string;
  title: string;
  /** The steps that it waited for. */
  needs: string[];
  outcome: Outcome;
  ms: number;
  /** Why it was skipped. */
  reason?: string;
}

export type RunEvent =
  | { type: 'start'; id: string; title: string }
  | { type: 'progress'; id: string; text: string; transfer?: Transfer }
  | { type: 'warning'; text: string }
  | { type: 'end'; result: StepResult };

export const doneIf = (already: boolean): Inspection => (already ? 'done' : 'needed');
