import type { Caller } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Finding } from '../engine/findings.ts';
import type { Plan, Step, StepResult } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { RunResult } from '../engine/runner.ts';
import type { Cluster } from '../kube/cluster.ts';
import type { Settings } from '../settings/table.ts';
import { describeTarget, type Target } from '../target/target.ts';
import { type Recovery, recoveryOf } from './recovery.ts';

/** What every file in this directory exports as `run`. It reads and decides, and changes nothing. */
export type Verb = (caller: Caller, operands: string[]) => Promise<Action | Report>;

/** A string is prose, of which an indented line is never folded. `unredacted` is for a secret that was asked for. */
export type Text =
  | string
  | { headline: string }
  | { title?: string; table: string[][] }
  | { verbatim: string }
  | { unredacted: string }
  | false
  | undefined;

interface Stage {
  /** The settings in force, where they are more than the overrides. */
  settings?: Settings;
  /** Fields of the --json document. */
  json?: object;
  /** What can only be planned once this stage is through. A dry run calls it too. */
  next?(stepsSoFar: StepResult[]): Promise<Action | Report | undefined>;
}

/** A result, for standard output. */
export interface Report extends Stage {
  findings?: Finding[];
  /** Findings on the way to the result, of which only the troubling are shown. */
  warnings?: Finding[];
  text?: Text[];
  unredactedJson?: object;
  /** For a write outside any plan, which was made, or in a dry run would be. */
  changed?: boolean;
  /** Goes on for the user once the result is shown and the locks are released, and gives the exit code. */
  afterwards?(): Promise<number>;
  /** The command fails with it, once the rest is shown. */
  error?: SlipwayError;
}

export interface Checks {
  findings?: Finding[];
  /** `fix.ID` fixes the finding ID. They run before the plan, unless it holds them. */
  fixes?: Step[];
}

export interface Consent {
  question?: string;
  /** The usual answer is no, and without a terminal only --yes or --force will do. */
  destructive?: boolean;
  /** The error for that case, where it is not `not-confirmed`. */
  refusal?: SlipwayError;
}

/** Runs a plan in an action's name, and leaves its failures to the caller. */
export type PlanRunner = (plan: Plan) => Promise<RunResult>;

/** A change, described in full before any of it is made. */
export interface Action extends Stage, Checks {
  /** The cluster or the hosts that it changes, as the heading names them. */
  target: string;
  /** Shown before the question. */
  overview?: Text[];
  removes?: string[];
  keeps?: string[];
  /** Without it nothing is asked, unless the host needs fixes or something is removed. */
  consent?: Consent;
  /** The user has agreed to all of it in an earlier stage. */
  isAgreed?: boolean;
  /** A function is for many hosts, where what one does depends on how the others fared. */
  plan: Plan | ((run: PlanRunner) => Promise<void>);
  /** For the transactions that earlier runs left open. */
  recovery?: Recovery;
  /** What `next` will do, as far as that is known. It is shown with the question. */
  outline?: Plan;
  /** This host's record, in which each step is noted while it runs. */
  receipt?: Receipt;
  /** Its Lease is taken before the first change. */
  cluster?: Cluster;
  /** Steps that do not wait for a failed one still run. */
  keepGoing?: boolean;
  /**
   * k3s's data directory, which is synced to disk before a change is reported. containerd does not sync the images that
   * it unpacks, so a power cut could leave their files empty, and it would not pull them again.
   */
  dataDir?: string;
  /** May roll back. It returns the error to end with, or nothing to go on. */
  onFailure?(error: SlipwayError, result: RunResult, run: PlanRunner): Promise<SlipwayError | undefined>;
  /** Not called in a dry run. */
  report?(steps: StepResult[]): Promise<Report>;
  /** Called last, however this action and those after it end. */
  cleanUp?(): Promise<void>;
}

/** The fields of an action that changes one cluster. */
export function changing(
  target: Target,
): Pick<Action, 'target' | 'settings' | 'receipt' | 'cluster' | 'recovery' | 'dataDir'> {
  const { settings, receipt, cluster, transactions, local } = target;
  const dataDir = local && cluster.type === 'k3s' ? settings.dataDir : undefined;
  return {
    target: describeTarget(target),
    settings,
    receipt,
    cluster,
    dataDir,
    recovery: recoveryOf(receipt, transactions),
  };
}

/** A host is not changed unless someone can see the fixes first, or has said --yes. */
export function mayFixHost({ settings, prompts }: Caller): boolean {
  return settings.yes || settings.dryRun || !!prompts;
}

/** The error for the failed checks that none of `applied` fixes, if there are any. */
export function preflightError(
  { findings = [], fixes = [] }: Checks,
  applied: Step[],
  howToFix = 'give --yes',
): SlipwayError | undefined {
  const isFixedBy = (steps: Step[], { id }: Finding): boolean => steps.some((step) => step.id === `fix.${id}`);
  const failed = findings.filter((finding) => finding.level === 'fail' && !isFixedBy(applied, finding));
  if (failed.length === 0) return undefined;
  const checks = failed.length === 1 ? 'A check' : `${failed.length} checks`;
  const ids = [...new Set(failed.map(({ id }) => id))].join(', ');
  return new SlipwayError('preflight-failed', `${checks} failed: ${ids}. Nothing was changed.`, {
    fix: failed.every((finding) => isFixedBy(fixes, finding))
      ? `Slipway can fix this itself: ${howToFix}.`
      : 'Do what each failure says, or waive it with --skip-check ID, then run the same command.',
  });
}
