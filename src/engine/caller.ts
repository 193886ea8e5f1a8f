import { type Overrides, resolveSettings, type SettingSources } from '../settings/resolve.ts';
import type { Settings } from '../settings/table.ts';
import type { Activity } from './plan.ts';

export interface Prompts {
  yesOrNo(question: string, usualAnswer: boolean): Promise<boolean>;
  text(question: string): Promise<string>;
  secret(question: string, options?: { mayBeEmpty?: boolean }): Promise<string>;
}

/** What a command sets out to do with a cluster. `keep` and `erase` remove it, and `uninstall` only its workloads. */
export type Intent = 'look' | 'change' | 'install' | 'upgrade' | 'restore' | 'uninstall' | 'keep' | 'erase';

/** What may be asked of the user while a command is planned. It offers no way to run a step. */
export interface Caller extends Activity {
  /** It decides which interrupted transactions the command may meet. */
  readonly intent: Intent;
  readonly overrides: Overrides;
  /** Where each of the overrides that the user gave came from. */
  readonly sources: SettingSources;
  /** The overrides over the defaults, with nothing that is remembered. */
  readonly settings: Settings;
  /** Absent where there is no terminal. */
  readonly prompts?: Prompts;
  /** The user put sudo in front, which dropped their variables. */
  readonly startedUnderSudo: boolean;
  /** Fires just before this run's first change. */
  readonly firstChange: AbortSignal;
  note(text: string): void;
  /** The settings in force, for the --json document of a command that goes on to refuse. */
  noteSettings(settings: Settings): void;
  /** Returns only as root. Otherwise the command runs again under sudo, with `decided` added, and this one ends. */
  requireRoot(why: string, decided?: Overrides, environment?: Record<string, string>): Promise<void>;
  /** Keeps other runs off the host, or off one cluster, until this one ends. Take it before reading what may change. */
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

/** For a command that only looks, and so also works while another run is changing things. */
export function withoutLocks(caller: Caller): Caller {
  return { ...caller, intent: 'look', lock: async () => {} };
}
