import { nameOf } from '../../settings/setting.ts';
import { DISTRO_TYPES } from '../../settings/table/cluster.ts';
import { SETTINGS, type SettingKey } from '../../settings/table.ts';
import type { Command } from '../command.ts';
import { COMMANDS, DEFAULT_COMMAND } from '../commands.ts';
import { settingsOf } from '../parse.ts';

export const SHELLS = ['bash', 'zsh', 'fish'] as const;
export type Shell = (typeof SHELLS)[number];

export interface Offer {
  word: string;
  help: string;
}

/** What may follow `path`, the command words typed so far: "slipway app". */
export interface Place {
  path: string;
  offers: Offer[];
}

/** A flag that takes a value, and what that may be: a path, or one of some words. */
export interface ValueFlag {
  spellings: string[];
  values: 'paths' | readonly string[];
}

const CHOICES: Partial<Record<SettingKey, readonly string[]>> = { clusterType: ['auto', ...DISTRO_TYPES, 'existing'] };

export function places(): Place[] {
  const found = new Map<string, Map<string, string>>();
  const add = (path: string, offers: Offer[]): void => {
    const place = found.get(path) ?? new Map<string, string>();
    for (const { word, help } of offers) place.set(word, place.has(word) ? `${place.get(word)}; ${help}` : help);
    found.set(path, place);
  };
  for (const command of COMMANDS.filter(({ internal }) => !internal)) {
    for (const name of [command.name, ...(command.aliases ?? [])]) {
      let path = 'slipway';
      for (const word of name.split(' ')) {
        add(path, [{ word, help: command.summary }]);
        path += ` ${word}`;
      }
      add(path, flagsOf(command));
    }
    if (command.name === DEFAULT_COMMAND) add('slipway', flagsOf(command));
  }
  add(
    'slipway completion',
    SHELLS.map((word) => ({ word, help: `For ${word}` })),
  );
  return [...found].map(([path, place]) => ({ path, offers: [...place].map(([word, help]) => ({ word, help })) }));
}

export function valueFlags(): ValueFlag[] {
  return [...new Set(COMMANDS.flatMap(settingsOf))].flatMap((key) => {
    const setting = SETTINGS[key];
    if (setting.flag === false || !setting.value) return [];
    const spellings = [`--${nameOf(key, setting)}`, ...(setting.short ? [`-${setting.short}`] : [])];
    return { spellings, values: /file|folder|dir|path/.test(setting.value) ? 'paths' : (CHOICES[key] ?? []) };
  });
}

/** The flags that the command's help lists. */
function flagsOf(command: Command): Offer[] {
  const flags = settingsOf(command).flatMap((key): Offer[] => {
    const setting = SETTINGS[key];
    if (setting.flag === false) return [];
    const on = { word: `--${nameOf(key, setting)}`, help: setting.help };
    const off = { word: `--no-${nameOf(key, setting)}`, help: `Turn off: ${setting.help}` };
    if (setting.value || setting.default === false) return [on];
    return setting.default === true ? [off] : [on, off];
  });
  return [...flags, { word: '--help', help: 'Show help' }];
}
