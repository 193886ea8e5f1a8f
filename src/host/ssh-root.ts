// How a login becomes root on a host, or why it cannot.

import pLimit from 'p-limit';
import { SlipwayError } from '../engine/errors.ts';
import type { ExecResult } from './exec.ts';
import { type Elevation, saidIn } from './ssh-command.ts';

/** Input for a trial. It is a comment, since a login that starts another shell would run it. */
export const TRIAL_INPUT = '# slipway\n';
const NOT_FOUND = 127;
const NEEDS_PASSWORD = /password is required|authentication is required/i;
const NOT_ALLOWED = /not allowed|not in the sudoers|may not run|afraid I can't/i;
/** pam_faillock locks an account at the third. */
const MOST_REFUSALS = 2;

export type PasswordTrial = (trial: () => Promise<ExecResult>) => Promise<ExecResult>;

/** Hosts may share one account, which a mistyped password would lock. So they try it in turn until one accepts it. */
export function passwordTrials(): PasswordTrial {
  const inTurn = pLimit(1);
  let [isAccepted, refusals] = [false, 0];
  const untried = { code: 1, stdout: '', stderr: `It was not tried here, since ${MOST_REFUSALS} hosts refused it.` };
  return async (trial) => {
    const unproven = await inTurn(async () => {
      if (isAccepted) return undefined;
      if (refusals === MOST_REFUSALS) return untried;
      const result = await trial();
      isAccepted = result.code === 0 || NOT_ALLOWED.test(result.stderr);
      refusals++;
      return result;
    });
    return unproven ?? trial();
  };
}

export interface Login {
  host: string;
  user: string;
  /** Runs a command as that user, or elevated. Where the elevation is refused, the result is that of the refusal. */
  attempt(argv: string[], input?: string, elevation?: Elevation): Promise<ExecResult>;
  askForPassword(): Promise<string | undefined>;
  tryPassword: PasswordTrial;
}

/** For a user who is not root. A way that needs no password comes first. */
export async function findElevation({ host, user, attempt, askForPassword, tryPassword }: Login): Promise<Elevation> {
  const refusal = (problem: string, result: ExecResult, fix: string, code = 'ssh-no-root'): SlipwayError =>
    new SlipwayError(code, `On ${host}, ${problem}.`, { evidence: saidIn(result), fix });
  const inEnglish = (argv: string[], input?: string): Promise<ExecResult> =>
    attempt(['env', 'LC_ALL=C', ...argv], input);
  const shell = ['/bin/sh', '-c', ':'];
  const allowAll = `Connect as root, or add \`${user} ALL=(ALL) ALL\` with visudo.`;
  const proven = async (elevation: Elevation): Promise<Elevation> => {
    const echoed = await attempt(['cat'], TRIAL_INPUT, elevation);
    if (echoed.stdout === TRIAL_INPUT) return elevation;
    const problem = `a shell under ${elevation.prefix[0]} cannot run a program and give it input`;
    throw refusal(problem, echoed, `Connect as root, or take noexec and intercept off the rules for ${user}.`);
  };

  const sudo = await inEnglish(['sudo', '-k', '-n', '--', ...shell]);
  if (sudo.code === 0) return proven({ prefix: ['sudo', '-n', '--'] });
  const doas = await inEnglish(['doas', '-n', '--', ...shell]);
  if (doas.code === 0) return proven({ prefix: ['doas', '-n', '--'] });

  if (/must have a tty/.test(sudo.stderr)) {
    const fix = `Add \`Defaults:${user} !requiretty\` with visudo, or connect as root.`;
    throw refusal('sudo requires a terminal (requiretty), which would garble the files that are sent', sudo, fix);
  }
  if (doas.code !== NOT_FOUND && (sudo.code === NOT_FOUND || sudo.stderr.includes('doas'))) {
    const fix = `Add \`permit nopass ${user}\` to doas.conf, or connect as root.`;
    throw refusal(`doas does not let ${user} be root without a password, and reads one only on a terminal`, doas, fix);
  }
  if (sudo.code === NOT_FOUND)
    throw refusal(`${user} is not root, and there is no sudo or doas`, sudo, 'Connect as root, or install sudo.');
  // sudo asks for the password even for a command that it will refuse.
  const rules = await inEnglish(['sudo', '-k', '-n', '-l']);
  const commands = [...rules.stdout.matchAll(/^\s+\(.*?\)(.*)$/gm)].map(([, listed = '']) => listed);
  if (commands.length > 0 && !commands.some((listed) => /\bALL\b|\/sh\b/.test(listed)))
    throw refusal(`sudo allows ${user} only some commands, and Slipway needs a shell`, rules, allowAll);
  if (!NEEDS_PASSWORD.test(sudo.stderr)) throw refusal(`sudo gives ${user} no shell as root`, sudo, allowAll);

  const password = await askForPassword();
  if (!password) {
    const fix = 'Run it from a terminal, or set SLIPWAY_SUDO_PASSWORD.';
    throw refusal('sudo wants a password, and there is none', sudo, fix, 'ssh-sudo-password');
  }
  const prefix = ['sudo', '-k', '-S', '--'];
  // The password goes alone, since each further line would count as another wrong one and may lock the account.
  const tried = await tryPassword(() => inEnglish([...prefix, ...shell], `${password}\n`));
  if (tried.code === 0) return proven({ prefix, password });
  if (NOT_ALLOWED.test(tried.stderr)) throw refusal(`sudo gives ${user} no shell as root`, tried, allowAll);
  const fix = 'Check the password, which must be the same on every host and must not have expired.';
  throw refusal('sudo refused the password', tried, fix, 'ssh-sudo-password');
}
