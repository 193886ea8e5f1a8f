import type { Verb } from '../actions/action.ts';
import { OUTPUT, type SettingKey } from '../settings/table.ts';

export interface Command {
  /** One word, or two for a command in a group: `app install`. */
  name: string;
  aliases?: string[];
  summary: string;
  /** Only Slipway runs this command, so help, completion and the manual omit it. */
  internal?: true;
  /** Its operands, as in `<name> [file]`. */
  operands?: string;
  /** Every argument after the name is passed to another tool, so Slipway's own flags come before the name. */
  passesArguments?: true;
  /** The settings that it reads, as flags, variables and config keys. */
  settings: SettingKey[];
  /** Only the requested command is loaded, which keeps start-up fast. */
  load(): Promise<Verb>;
}

export const DEFAULT_COMMAND = 'install';

export function settingsOf(command: Command): SettingKey[] {
  const ofDryRun: SettingKey[] = command.settings.includes('dryRun') ? ['exitCode'] : [];
  return [...new Set([...command.settings, ...ofDryRun, ...OUTPUT])];
}
