import type { Report } from '../actions/action.ts';
import { usageError } from '../engine/errors.ts';
import { commandLine, shellQuote } from '../host/exec.ts';
import { nameOf } from '../settings/setting.ts';
import { DISTRO_TYPES } from '../settings/table/cluster.ts';
import { SETTINGS, type SettingKey } from '../settings/table.ts';
import { type Command, DEFAULT_COMMAND, settingsOf } from './command.ts';

const SHELLS = ['bash', 'zsh', 'fish'] as const;
type Shell = (typeof SHELLS)[number];

interface Offer {
  word: string;
  help: string;
}

/** What may follow `path`, the command words typed so far: "slipway app". */
interface Position {
  path: string;
  offers: Offer[];
}

/** A flag that takes a value, which is either a path or one of a list of words. */
interface ValueFlag {
  spellings: string[];
  values: 'paths' | readonly string[];
}

const CHOICES: Partial<Record<SettingKey, readonly string[]>> = { clusterType: ['auto', ...DISTRO_TYPES, 'existing'] };

function positions(commands: Command[]): Position[] {
  const found = new Map<string, Map<string, string>>();
  const add = (path: string, offers: Offer[]): void => {
    const place = found.get(path) ?? new Map<string, string>();
    for (const { word, help } of offers) place.set(word, place.has(word) ? `${place.get(word)}; ${help}` : help);
    found.set(path, place);
  };
  for (const command of commands.filter(({ internal }) => !internal)) {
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

function valueFlags(commands: Command[]): ValueFlag[] {
  return [...new Set(commands.flatMap(settingsOf))].flatMap((key) => {
    const setting = SETTINGS[key];
    if (setting.flag === false || !setting.value) return [];
    const spellings = [`--${nameOf(key, setting)}`, ...(setting.short ? [`-${setting.short}`] : [])];
    return { spellings, values: /file|directory|dir|path/.test(setting.value) ? 'paths' : (CHOICES[key] ?? []) };
  });
}

/** The flags that the command's help lists. */
function flagsOf(command: Command): Offer[] {
  const flags = (command.passesArguments ? [] : settingsOf(command)).flatMap((key): Offer[] => {
    const setting = SETTINGS[key];
    if (setting.flag === false) return [];
    const on = { word: `--${nameOf(key, setting)}`, help: setting.help };
    const off = { word: `--no-${nameOf(key, setting)}`, help: `Turn off: ${setting.help}` };
    if (setting.value || setting.default === false) return [on];
    return setting.default === true ? [off] : [on, off];
  });
  return [...flags, { word: '--help', help: 'Show help' }];
}

// Each script does the same: it finds the command among the words so far, then offers values or subcommands.
const SCRIPTS: Record<Shell, (places: Position[], flags: ValueFlag[]) => string> = {
  bash: (places, flags) => `_slipway() {
  local typed=\${COMP_WORDS[COMP_CWORD]} previous=\${COMP_WORDS[COMP_CWORD-1]} place=slipway word offers=
  # Bash splits --flag=value into three words.
  if [[ $typed == = ]]; then typed=; elif [[ $previous == = ]]; then previous=\${COMP_WORDS[COMP_CWORD-2]}; fi
  for word in "\${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    case "$place $word" in ${anyOf(places)}) place="$place $word" ;; esac
  done
  case $place in
${lines(places, ({ path, offers }) => `    ${shellQuote(path)}) offers='${offers.map(({ word }) => word).join(' ')}' ;;`)}
  esac
  case $previous in
${lines(flags, ({ spellings, values }) => `    ${spellings.join('|')}) offers='${values === 'paths' ? '' : values.join(' ')}' ;;`)}
  esac
  COMPREPLY=($(compgen -W "$offers" -- "$typed"))
}
complete -o default -F _slipway slipway`,

  zsh: (places, flags) => `#compdef slipway
_slipway() {
  local place=slipway previous=\${words[CURRENT-1]} word
  local -a offers
  if compset -P '--*='; then previous=\${IPREFIX%=}; fi
  case $previous in
${lines(flags, ({ spellings, values }) => `    ${spellings.join('|')}) ${values === 'paths' ? '_files' : ['compadd --', ...values].join(' ')}; return ;;`)}
  esac
  for word in "\${(@)words[2,CURRENT-1]}"; do
    case "$place $word" in ${anyOf(places)}) place="$place $word" ;; esac
  done
  case $place in
${lines(places, ({ path, offers }) => `    ${shellQuote(path)}) offers=(${commandLine(offers.map(({ word, help }) => `${word}:${help}`))}) ;;`)}
  esac
  _describe slipway offers || _files
}
if [[ $funcstack[1] == _slipway ]]; then _slipway "$@"; else compdef _slipway slipway; fi`,

  fish: (places, flags) => `function __slipway_offers
  set -l words (commandline -opc)
  switch $words[-1]
${lines(flags, ({ spellings, values }) => `    case ${spellings.join(' ')}\n      ${values === 'paths' ? '__fish_complete_path (commandline -ct)' : ['string join \\n --', ...values].join(' ')}; return`)}
  end
  set -l place slipway
  for word in $words[2..-1]
    contains -- "$place $word" ${commandLine(places.map(({ path }) => path))}; and set place "$place $word"
  end
  switch $place
${lines(places, ({ path, offers }) => `    case ${shellQuote(path)}\n      printf '%s\\t%s\\n' ${commandLine(offers.flatMap(({ word, help }) => [word, help]))}`)}
  end
  string match -qr '^[.~/]' -- (commandline -ct); and __fish_complete_path (commandline -ct)
end
complete -c slipway -f -a '(__slipway_offers)'`,
};

function lines<T>(items: T[], line: (item: T) => string): string {
  return items.map(line).join('\n');
}

function anyOf(places: Position[]): string {
  return places.map(({ path }) => shellQuote(path)).join('|');
}

export async function complete(commands: Command[], asked = ''): Promise<Report> {
  const shell = SHELLS.find((known) => known === asked.toLowerCase());
  if (!shell)
    throw usageError('bad-usage', `There is no completion for ${asked}.`, `Pass one of ${SHELLS.join(', ')}.`);
  const script = SCRIPTS[shell](positions(commands), valueFlags(commands));
  return { json: { script }, text: [{ verbatim: script }] };
}
