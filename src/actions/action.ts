import type { Caller } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Finding } from '../engine/findings.ts';
import type { Plan, Step, StepResult } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { RunResult } from '../engine/runner.ts';
import type { Cluster } from '../kube/cluster.ts';
import type { Settings } from '../settings/table.ts';
import { commandForTarget, describeTarget, type Target } from '../target/target.ts';
import { type Recovery, recoveryOf } from './recovery.ts';

/** The type of `run`, which every command in this directory exports. It reads and plans, but changes nothing. */
export type Verb = (caller: Caller, operands: string[]) => Promise<Action | Report>;

/**
 * A string is wrapped as prose. An indented line in it is a command, or an item of a list if it starts with a hyphen.
 * `unredacted` is for a secret that the user asked to see.
 */
export type Text =
  | string
  | { headline: string }
  | { title?: string; table: string[][] }
  | { verbatim: string }
  | { unredacted: string; isCommand?: true }
  | false
  | undefined;

export type NextCommand = [command: string, purpose: string];

interface Stage {
  /** The commands that the run ends with. They replace those of an earlier stage. */
  nextCommands?: NextCommand[];
  /** The effective settings, if they include more than the overrides. */
  settings?: Settings;
  /** Fields of the --json document. */
  json?: object;
  /** Plans what can be planned only after this stage has finished. A dry run calls it too. */
  next?(stepsSoFar: StepResult[]): Promise<Action | Report | undefined>;
}

/** A result, for standard output. */
export interface Report extends Stage {
  findings?: Finding[];
  /** Findings from producing the result. Only the warnings and failures among them are shown. */
  warnings?: Finding[];
  text?: Text[];
  unredactedJson?: object;
  /** True if the command changed something without a plan, or would have done so in a dry run. */
  changed?: boolean;
  /** Runs after the result is shown and the locks are released, and returns the exit code. */
  afterwards?(): Promise<number>;
  /** The command fails with this error after the rest of the report is shown. */
  error?: SlipwayError;
}

export interface Checks {
  findings?: Finding[];
  /** The step `fix.ID` fixes the finding ID. Fixes run before the plan, unless the plan includes them. */
  fixes?: Step[];
}

export interface Consent {
  question?: string;
  /** The default answer is no. Without a terminal, --yes or --force is required. */
  destructive?: boolean;
  /** The error to use instead of `not-confirmed` when there is no terminal and neither flag is set. */
  refusal?: SlipwayError;
}

/** Runs a plan as part of an action. The caller handles the failures. */
export type PlanRunner = (plan: Plan) => Promise<RunResult>;

/** A change, which is described in full before any part of it is applied. */
export interface Action extends Stage, Checks {
  /** The cluster or the hosts that the action changes, as shown in the heading. */
  target: string;
  /** Shown before the confirmation prompt. */
  overview?: Text[];
  removes?: string[];
  keeps?: string[];
  /** If this is not set, the user is asked only when the host needs fixes or something is removed. */
  consent?: Consent;
  /** The user has already confirmed the whole action in an earlier stage. */
  isAgreed?: boolean;
  /** Nothing that the plan creates exists yet, so a dry run can list every step without an inspection. */
  isAllNeeded?: boolean;
  /** A function is used for several hosts, where the steps of one host depend on the results of the others. */
  plan: Plan | ((run: PlanRunner) => Promise<void>);
  /** Recovers the transactions that earlier runs left open. */
  recovery?: Recovery;
  /** What `next` will do, as far as that is known. It is shown with the confirmation prompt. */
  outline?: Plan;
  /** This host's receipt, in which each step is recorded while it runs. */
  receipt?: Receipt;
  /** The Lease of this cluster is acquired before the first change. */
  cluster?: Cluster;
  /** After a step fails, the steps that do not depend on it still run. */
  keepGoing?: boolean;
  /**
   * k3s's data directory, which is synced to disk before a change is reported. containerd does not sync the images that
   * it unpacks, so a power cut could leave their files empty, and it would not pull them again.
   */
  dataDir?: string;
  /** May roll back. Returns the error that the command fails with, or undefined to continue. */
  onFailure?(error: SlipwayError, result: RunResult, run: PlanRunner): Promise<SlipwayError | undefined>;
  /** Not called in a dry run. */
  report?(steps: StepResult[]): Promise<Report>;
  /** Called last, whether this action and the following actions succeed or fail. */
  cleanUp?(): Promise<void>;
}

/** The fields of an action that changes one cluster. */
export function changing(
  target: Target,
): Pick<
  Action,
  'target' | 'settings' | 'receipt' | 'cluster' | 'recovery' | 'dataDir' | 'isAllNeeded' | 'nextCommands'
> {
  const { settings, receipt, cluster, transactions, local } = target;
  return {
    target: describeTarget(target),
    settings,
    receipt,
    cluster,
    dataDir: localDataDir(target),
    recovery: recoveryOf(receipt, transactions),
    isAllNeeded: local?.state === 'absent',
    nextCommands: [statusCommand(target)],
  };
}

/** The value of `dataDir` for an action that may put images on the target's nodes. */
export function localDataDir({ local, cluster, settings }: Target): string | undefined {
  return local && cluster.type === 'k3s' ? settings.dataDir : undefined;
}

export const CHECK_HEALTH: NextCommand = ['slipway status', "Check the cluster's health"];

export function statusCommand(target: Target): NextCommand {
  return [commandForTarget(target, 'status'), CHECK_HEALTH[1]];
}

/** Fixes are applied to a host only if the user can review them first or has passed --yes. */
export function mayFixHost({ settings, prompts }: Caller): boolean {
  return settings.yes || settings.dryRun || !!prompts;
}

/** Returns an error if any failed check is not fixed by a step in `applied`. */
export function preflightError(
  { findings = [], fixes = [] }: Checks,
  applied: Step[],
  howToFix = 'pass --yes',
): SlipwayError | undefined {
  const isFixedBy = (steps: Step[], { id }: Finding): boolean => steps.some((step) => step.id === `fix.${id}`);
  const failed = findings.filter((finding) => finding.level === 'fail' && !isFixedBy(applied, finding));
  if (failed.length === 0) return undefined;
  const checks = failed.length === 1 ? 'A check' : `${failed.length} checks`;
  const ids = [...new Set(failed.map(({ id }) => id))].join(', ');
  return new SlipwayError('preflight-failed', `${checks} failed: ${ids}. Nothing was changed.`, {
    fix: failed.every((finding) => isFixedBy(fixes, finding))
      ? `Slipway can fix this itself: ${howToFix}.`
      : 'Fix each failed check, or skip it with --skip-check ID, then run the same command.',
  });
}
