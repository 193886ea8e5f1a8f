import type { Report } from '../../actions/action.ts';
import type { Caller } from '../../engine/caller.ts';
import { usageError } from '../../engine/errors.ts';
import { commandLine, shellQuote } from '../../host/exec.ts';
import { type Place, places, SHELLS, type Shell, type ValueFlag, valueFlags } from './model.ts';

// Each script does the same: it finds the command among the words so far, then offers a value or what may follow.
export const SCRIPTS: Record<Shell, (places: Place[], flags: ValueFlag[]) => string> = {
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

function anyOf(places: Place[]): string {
  return places.map(({ path }) => shellQuote(path)).join('|');
}

export async function run(_caller: Caller, [asked = '']: string[]): Promise<Report> {
  const shell = SHELLS.find((known) => known === asked.toLowerCase());
  if (!shell)
    throw usageError('bad-usage', `There is no completion for ${asked}.`, `Name one of ${SHELLS.join(', ')}.`);
  const script = SCRIPTS[shell](places(), valueFlags());
  return { json: { script }, text: [{ verbatim: script }] };
}
