import type { Verb } from '../actions/action.ts';
import { OUTPUT, type SettingKey } from '../settings/table.ts';

export interface Command {
  /** One word, or two for a command in a group: `app install`. */
  name: string;
  aliases?: string[];
  summary: string;
  /** Slipway runs it itself, so help, completion and the manual leave it out. */
  internal?: true;
  /** Its operands, as in `<name> [file]`. */
  operands?: string;
  /** All that follows its name goes to another program, so Slipway's own flags stand before it. */
  passesArguments?: true;
  /** The settings that it reads, as flags, variables and config keys. */
  settings: SettingKey[];
  /** Loaded only when it is the command asked for, which keeps start-up fast. */
  load(): Promise<Verb>;
}

export const DEFAULT_COMMAND = 'install';

export function settingsOf(command: Command): SettingKey[] {
  const ofDryRun: SettingKey[] = command.settings.includes('dryRun') ? ['exitCode'] : [];
  return [...new Set([...command.settings, ...ofDryRun, ...OUTPUT])];
}
