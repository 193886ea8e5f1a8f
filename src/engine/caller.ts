import { type Overrides, resolveSettings, type SettingSources } from '../settings/resolve.ts';
import type { Settings } from '../settings/table.ts';
import type { Activity } from './plan.ts';

export interface Prompts {
  yesOrNo(question: string, usualAnswer: boolean): Promise<boolean>;
  text(question: string): Promise<string>;
  secret(question: string, options?: { mayBeEmpty?: boolean }): Promise<string>;
}

/** What a command intends to do with a cluster. `keep` and `erase` remove it, and `uninstall` only its workloads. */
export type Intent = 'look' | 'change' | 'install' | 'upgrade' | 'restore' | 'uninstall' | 'keep' | 'erase';

/** The access to the user and the host that a command has while it is planned. It cannot run a step. */
export interface Caller extends Activity {
  /** It decides which interrupted transactions the command may continue from. */
  readonly intent: Intent;
  readonly overrides: Overrides;
  /** The source of each override that the user set. */
  readonly sources: SettingSources;
  /** The defaults with the overrides applied, and without any saved settings. */
  readonly settings: Settings;
  /** Absent where there is no terminal. */
  readonly prompts?: Prompts;
  /** The user ran Slipway with sudo, which dropped their variables. */
  readonly startedUnderSudo: boolean;
  /** Fires just before this run's first change. */
  readonly firstChange: AbortSignal;
  note(text: string): void;
  /** The settings in force, for the --json document of a command that later refuses to run. */
  noteSettings(settings: Settings): void;
  /** Returns only as root. Otherwise the command runs again under sudo, with `decided` added, and this one ends. */
  requireRoot(why: string, decided?: Overrides, environment?: Record<string, string>): Promise<void>;
  /** Locks the host, or one cluster, until this run ends. Take the lock before reading state that may change. */
  lock(name?: string): Promise<void>;
  /** Whether another run of this user holds that lock. */
  isLocked(name?: string): Promise<boolean>;
}

export function withOverrides(caller: Caller, overrides: Overrides): Caller {
  return { ...caller, overrides, settings: resolveSettings(overrides) };
}

export function withIntent(caller: Caller, intent: Intent): Caller {
  return { ...caller, intent };
}

/** For a read-only command, which also works while another run is changing things. */
export function withoutLocks(caller: Caller): Caller {
  return { ...caller, intent: 'look', lock: async () => {} };
}
