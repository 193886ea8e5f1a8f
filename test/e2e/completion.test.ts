import { execFileSync, spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { slipwayBinary } from '../lab/paths.ts';

const directory = mkdtempSync(join(tmpdir(), 'slipway-completion-'));
afterAll(() => rmSync(directory, { recursive: true }));

// Each prints what the real shell offers for the line in $LINE, one word a line.
const ASK = {
  bash: `source ./script; read -ra COMP_WORDS <<<"\${LINE//=/ = }"; [[ $LINE != *' ' ]] || COMP_WORDS+=('')
    COMP_CWORD=$((\${#COMP_WORDS[@]} - 1)); _slipway; printf '%s\\n' "\${COMPREPLY[@]}"`,
  fish: 'source ./script; complete -C $LINE | cut -f1',
  // zsh completes only on a terminal. Its compadd is wrapped, to note what matches.
  zsh: `zmodload zsh/zpty; : >offers; cat >setup <<'END'
      autoload -U compinit; compinit -uD; source ./script
      compadd() {
        local -a hits
        if (( ! \${@[(I)-[OAD]]} )); then builtin compadd -O hits "$@"; print -rl -- $hits >>offers; fi
        builtin compadd "$@"
      }
      finish() { zle expand-or-complete; exit }; zle -N finish; bindkey '^I' finish; print SET''UP
END
    zpty shell zsh -fi; zpty -w shell 'source ./setup'; zpty -r shell seen '*SETUP*'
    zpty -wn shell "$LINE"$'\\t'; zpty -r shell >/dev/null; cat offers`,
};

for (const [shell, ask] of Object.entries(ASK)) {
  describe.skipIf(spawnSync(shell, ['--version']).error)(shell, () => {
    const offers = (line) => {
      writeFileSync(join(directory, 'script'), execFileSync(slipwayBinary, ['completion', shell]));
      const env = { PATH: process.env.PATH, HOME: directory, TERM: 'xterm', LINE: line };
      const printed = execFileSync(shell, ['-c', ask], { cwd: directory, env, encoding: 'utf8', timeout: 120_000 });
      return [...new Set(printed.split('\n').filter(Boolean))].sort();
    };

    test.each([
      ['slipway rend', ['render']],
      ['slipway --cluster-ty', ['--cluster-type']],
      ['slipway install --no-ver', ['--no-verify']],
      ['slipway --json render --cluster-', ['--cluster-name']],
      ['slipway install --cluster-type k3', ['k3d', 'k3s']],
      ['slipway install --cluster-name re', []],
      ['slipway kube', ['kubeconfig', 'kubectl']],
      ['slipway --name dev stop --dry', ['--dry-run']],
      ['slipway completion z', ['zsh']],
    ])('%s', (line, expected) => expect(offers(line)).toEqual(expected));
  });
}

test('another shell is a usage error', () => {
  const { status, stderr } = spawnSync(slipwayBinary, ['completion', 'csh'], { encoding: 'utf8' });
  expect(stderr).toContain('bash, zsh, fish');
  expect(status).toBe(64);
});
