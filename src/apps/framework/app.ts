import type { SlipwayError } from '../../engine/errors.ts';
import type { Finding } from '../../engine/findings.ts';
import type { Inspection, StepContext } from '../../engine/plan.ts';
import type { Values } from '../../engine/values.ts';
import type { Kube } from '../../kube/client.ts';
import type { Cluster } from '../../kube/cluster.ts';
import type { KubeObject } from '../../kube/objects.ts';
import type { ValuesOf } from '../../settings/setting.ts';
import type { Settings } from '../../settings/table.ts';
import type { Inputs } from './inputs.ts';
import type { AppRecord } from './record.ts';
import type { InventoryEntry } from './record-format.ts';
import type { ObjectSource } from './sources.ts';

/** An application that Slipway installs on a cluster of any distribution. */
export interface App<I extends Inputs = Inputs> {
  name: string;
  summary: string;
  inputs: I;
  /** The file that it was read from, for a user's recipe. Its commands and calls need the user's consent. */
  recipe?: string;
  /** Detects values for unset inputs from the cluster. They are stored like values that the user passed. */
  detect?(values: Partial<ValuesOf<I>>, kube: Kube): Promise<Partial<ValuesOf<I>>>;
  /** Replaces `detect` when rendering, where only the output format is known about the cluster. */
  assume?(format: Settings['format']): Partial<ValuesOf<I>>;
  /** Inputs that are required only with these values. */
  requires?(values: Partial<ValuesOf<I>>, purpose: Purpose): string[];
  /** Throws a usage error for values that conflict with each other or with the values of the last run. */
  validate?(values: ValuesOf<I>, before: Partial<ValuesOf<I>>): void;
  prerequisites?(values: ValuesOf<I>): Prerequisite[];
  /**
   * Returns the checks, then the steps in order. It must be pure and cheap, since each step calls it with the latest
   * values.
   */
  parts(values: ValuesOf<I>, purpose: Purpose): AppPart[];
  /** Checks and steps that come before the inventory is removed. */
  beforeRemoval?(values: Partial<ValuesOf<I>>, options: { purge: boolean }): AppPart[];
  /** Objects that the app's operator creates and never removes. A purge treats them as the app's own. */
  leaves?(values: Partial<ValuesOf<I>>): KubeObject[];
  /** Lines for the user after an install. */
  nextSteps?(values: ValuesOf<I>): string[];
}

/** When rendering there is no cluster, and secret inputs contain references. */
export type Purpose = 'install' | 'render';

/** Checks an app against the types of its own inputs. */
export function defineApp<const I extends Inputs>(app: App<I>): App {
  return app as unknown as App;
}

/** A component that apps share. It is installed once, and removed with the last app that needs it. */
export interface Prerequisite {
  name: string;
  title: string;
  isPresent(kube: Kube): Promise<boolean>;
  parts: AppStep[];
}

export type AppPart = AppCheck | AppStep;

/** One app or prerequisite on one cluster. */
export interface AppInstallation {
  cluster: Cluster;
  settings: Settings;
  record: AppRecord;
}

export interface CheckContext extends AppInstallation {
  kube: Kube;
  signal: AbortSignal;
}

/** Runs before any change. The ids of its findings are prefixed with the app's name. */
export interface AppCheck {
  findings(context: CheckContext): Promise<Finding[]>;
}

export interface AppStepContext extends StepContext, CheckContext {
  /** Stores input values immediately, and passes them to the later parts. */
  learn(values: Values): Promise<void>;
  /** The app's steps that come before this one. */
  earlier: AppStep[];
}

/** The fields that every step builder accepts. */
export interface StepName {
  /** Unique within the app, and the same from run to run. */
  id: string;
  title: string;
  timeoutMs?: number;
  /**
   * Converts a failure to an app-specific error, within a few seconds. Returns undefined to keep the original error.
   */
  explain?(error: SlipwayError, kube: Kube): Promise<SlipwayError | undefined>;
}

export interface AppStep extends StepName {
  inspect(context: AppStepContext): Promise<Inspection>;
  apply(context: AppStepContext): Promise<void>;
  /**
   * The objects that the step creates, for rendering and bundles. It is `nothing` for a read-only step, and unset if
   * the objects are not known.
   */
  source?: ObjectSource | 'nothing';
  /**
   * The step's inventory entries. An object from an earlier run that no step lists is deleted, unless it contains data.
   */
  entries?(context: AppStepContext): Promise<InventoryEntry[]>;
  /** The command that the step runs on this machine. */
  command?: string;
  /** For a recipe: the host that this machine calls, and the inputs that are sent to it. */
  call?: { host: string; inputs: string[] };
}

export const isStep = (part: AppPart): part is AppStep => 'apply' in part;

export function nameOfStep({ id, title, timeoutMs, explain }: StepName): StepName {
  return { id, title, timeoutMs, explain };
}

/** A dry run contacts only the cluster, unless --online is set. */
export const isOffline = ({ dryRun, online }: Settings): boolean => dryRun && !online;

export async function entriesOfSteps(steps: AppStep[], context: AppStepContext): Promise<InventoryEntry[]> {
  return (await Promise.all(steps.map((step) => step.entries?.(context) ?? []))).flat();
}
