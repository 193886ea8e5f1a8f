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

/** Something that Slipway installs on a cluster, of whatever distribution. */
export interface App<I extends Inputs = Inputs> {
  name: string;
  summary: string;
  inputs: I;
  /** The file that it was read from, for a user's recipe. Its commands and calls need the user's consent. */
  recipe?: string;
  /** Values for inputs that are still unset, read from the cluster. They are remembered like given ones. */
  detect?(values: Partial<ValuesOf<I>>, kube: Kube): Promise<Partial<ValuesOf<I>>>;
  /** The same for a rendering, where the format is all that is known of the cluster. */
  assume?(format: Settings['format']): Partial<ValuesOf<I>>;
  /** Inputs that are required only given these values. */
  requires?(values: Partial<ValuesOf<I>>, purpose: Purpose): string[];
  /** Throws a usage error for values that do not go together, or do not follow from those of the last run. */
  validate?(values: ValuesOf<I>, before: Partial<ValuesOf<I>>): void;
  prerequisites?(values: ValuesOf<I>): Prerequisite[];
  /** Checks, then steps in order. Pure and cheap: it is called again for each step, with what was learnt since. */
  parts(values: ValuesOf<I>, purpose: Purpose): AppPart[];
  /** Checks and steps that come before the inventory is removed. */
  beforeRemoval?(values: Partial<ValuesOf<I>>, options: { purge: boolean }): AppPart[];
  /** What its operator makes and never removes. A purge takes these for the app's own. */
  leaves?(values: Partial<ValuesOf<I>>): KubeObject[];
  /** Lines for the user after an install. */
  nextSteps?(values: ValuesOf<I>): string[];
}

/** When rendering there is no cluster, and secret inputs hold references. */
export type Purpose = 'install' | 'render';

/** Checks an app against the types of its own inputs. */
export function defineApp<const I extends Inputs>(app: App<I>): App {
  return app as unknown as App;
}

/** Something that apps share. It is installed once, and removed with the last app that needs it. */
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

/** Runs before any change. The ids of its findings get the app's name in front. */
export interface AppCheck {
  findings(context: CheckContext): Promise<Finding[]>;
}

export interface AppStepContext extends StepContext, CheckContext {
  /** Stores values of inputs at once, and hands them to the later parts. */
  learn(values: Values): Promise<void>;
  /** The app's steps that come before this one. */
  earlier: AppStep[];
}

/** What every builder takes. */
export interface StepName {
  /** Unique within the app, and the same from run to run. */
  id: string;
  title: string;
  timeoutMs?: number;
  /** Puts a failure in the app's own words. It has a few seconds. Undefined keeps the error as it is. */
  explain?(error: SlipwayError, kube: Kube): Promise<SlipwayError | undefined>;
}

export interface AppStep extends StepName {
  inspect(context: AppStepContext): Promise<Inspection>;
  apply(context: AppStepContext): Promise<void>;
  /** What it puts in the cluster, for rendering and bundles; `nothing` for one that only looks. Unset: it cannot be said. */
  source?: ObjectSource | 'nothing';
  /** Its lines of the inventory. What an earlier run left there and no step lists is deleted, unless it holds data. */
  entries?(context: AppStepContext): Promise<InventoryEntry[]>;
  /** The program that it runs on this machine. */
  command?: string;
  /** For a recipe: the host that this machine calls, and the inputs that go there. */
  call?: { host: string; inputs: string[] };
}

export const isStep = (part: AppPart): part is AppStep => 'apply' in part;

export function nameOfStep({ id, title, timeoutMs, explain }: StepName): StepName {
  return { id, title, timeoutMs, explain };
}

/** A dry run contacts nothing but the cluster, unless it is given --online. */
export const isOffline = ({ dryRun, online }: Settings): boolean => dryRun && !online;

export async function entriesOfSteps(steps: AppStep[], context: AppStepContext): Promise<InventoryEntry[]> {
  return (await Promise.all(steps.map((step) => step.entries?.(context) ?? []))).flat();
}
