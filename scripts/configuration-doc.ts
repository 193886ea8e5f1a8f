// Writes the tables of docs/configuration.md from the settings table. A test fails if they are out of date.
import { readFileSync, writeFileSync } from 'node:fs';
import { settingsOf } from '../src/cli/command.ts';
import { COMMANDS } from '../src/cli/commands.ts';
import { nameOf } from '../src/settings/setting.ts';
import { keysOf, SETTINGS, type SettingKey } from '../src/settings/table.ts';

export const PAGE = new URL('../docs/configuration.md', import.meta.url);
const MARK = '<!-- From here on, written by scripts/configuration-doc.ts. -->';

const code = (text: unknown): string => `\`${text}\``;
const row = (cells: string[]): string => `| ${cells.map((cell) => cell.replaceAll('|', '\\|')).join(' | ')} |`;
const table = (head: string[], rows: string[][]): string =>
  [row(head), `|${'---|'.repeat(head.length)}`, ...rows.map(row)].join('\n');

function flagOf(key: SettingKey): string {
  const setting = SETTINGS[key];
  if (setting.flag === false) return '';
  const name = nameOf(key, setting);
  const switchesBothWays = !setting.value && setting.default !== false;
  const long = setting.value
    ? `--${name} ${setting.value.toUpperCase()}`
    : `--${switchesBothWays ? '[no-]' : ''}${name}`;
  return [setting.short && code(`-${setting.short}`), code(long)].filter(Boolean).join(', ');
}

function settingRow(key: SettingKey): string[] {
  const {
    variables = [],
    sharedVariables = [],
    help,
    default: usual,
    otherwise = '',
    inSecret,
    remember = inSecret ? 'cluster, in a Secret' : '',
    repeats,
  } = SETTINGS[key];
  const shown = typeof usual === 'boolean' ? (usual ? 'On' : 'Off') : code(usual);
  const names = [...variables, ...sharedVariables].map(code).join(', ');
  return [
    flagOf(key),
    names,
    `${help}${repeats ? '. Repeatable' : ''}`,
    usual === undefined ? otherwise : shown,
    remember,
  ];
}

export function generated(): string {
  const commands = COMMANDS.filter(({ internal }) => !internal).map(({ name, operands, aliases = [], summary }) => [
    [[name, operands].filter(Boolean).join(' '), ...aliases].map(code).join(', '),
    summary,
  ]);
  // Each setting is listed under the first command that reads it.
  const seen = new Set<SettingKey>();
  const sections = COMMANDS.flatMap((command) => {
    const keys = keysOf(SETTINGS).filter((key) => settingsOf(command).includes(key) && !seen.has(key));
    for (const key of keys) seen.add(key);
    const head = ['Flag', 'Variables', 'Meaning', 'Default', 'Remembered by'];
    return keys.length > 0 ? `## Settings of ${code(command.name)}\n\n${table(head, keys.map(settingRow))}` : [];
  });
  const [prose] = readFileSync(PAGE, 'utf8').split(MARK);
  return `${prose}${MARK}\n\n${[`## Commands\n\n${table(['Command', 'Description'], commands)}`, ...sections].join('\n\n')}\n`;
}

if (import.meta.main) writeFileSync(PAGE, generated());
