// Finds how an SSH user can become root on a host, or explains why that is not possible.

import pLimit from 'p-limit';
import { SlipwayError } from '../engine/errors.ts';
import type { ExecResult } from './exec.ts';
import { type Elevation, lastOutputLines } from './ssh-command.ts';

/** The input for a test command. It is a comment, because a login script that starts another shell would execute it. */
export const TRIAL_INPUT = '# slipway\n';
const NOT_FOUND = 127;
const NEEDS_PASSWORD = /password is required|authentication is required/i;
const NOT_ALLOWED = /not allowed|not in the sudoers|may not run|afraid I can't/i;
/** pam_faillock locks an account after the third failure. */
const MOST_REFUSALS = 2;

export type PasswordTrial = (trial: () => Promise<ExecResult>) => Promise<ExecResult>;

/**
 * Hosts may share one account, which a wrong password would lock. So hosts try the password one at a time until one
 * accepts it.
 */
export function passwordTrials(): PasswordTrial {
  const sequential = pLimit(1);
  let [isAccepted, refusals] = [false, 0];
  const untried = {
    code: 1,
    stdout: '',
    stderr: `The password was not tried here, because ${MOST_REFUSALS} hosts rejected it.`,
  };
  return async (trial) => {
    const unproven = await sequential(async () => {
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
  /** Runs a command as the SSH user, or with elevation. If sudo or doas refuses, the result is their error. */
  attempt(argv: string[], input?: string, elevation?: Elevation): Promise<ExecResult>;
  askForPassword(): Promise<string | undefined>;
  tryPassword: PasswordTrial;
}

/** Finds how a non-root user can become root. A method without a password is preferred. */
export async function findElevation({ host, user, attempt, askForPassword, tryPassword }: Login): Promise<Elevation> {
  const refusal = (problem: string, result: ExecResult, fix: string, code = 'ssh-no-root'): SlipwayError =>
    new SlipwayError(code, `On ${host}, ${problem}.`, { evidence: lastOutputLines(result), fix });
  const inEnglish = (argv: string[], input?: string): Promise<ExecResult> =>
    attempt(['env', 'LC_ALL=C', ...argv], input);
  const shell = ['/bin/sh', '-c', ':'];
  const allowAll = `Connect as root, or add \`${user} ALL=(ALL) ALL\` with visudo.`;
  const proven = async (elevation: Elevation): Promise<Elevation> => {
    const echoed = await attempt(['cat'], TRIAL_INPUT, elevation);
    if (echoed.stdout === TRIAL_INPUT) return elevation;
    const problem = `a shell under ${elevation.prefix[0]} cannot run a command and pass input to it`;
    throw refusal(problem, echoed, `Connect as root, or remove noexec and intercept from the sudo rules for ${user}.`);
  };

  const sudo = await inEnglish(['sudo', '-k', '-n', '--', ...shell]);
  if (sudo.code === 0) return proven({ prefix: ['sudo', '-n', '--'] });
  const doas = await inEnglish(['doas', '-n', '--', ...shell]);
  if (doas.code === 0) return proven({ prefix: ['doas', '-n', '--'] });

  if (/must have a tty/.test(sudo.stderr)) {
    const fix = `Add \`Defaults:${user} !requiretty\` with visudo, or connect as root.`;
    throw refusal('sudo requires a terminal (requiretty), which would corrupt the files that are sent', sudo, fix);
  }
  if (doas.code !== NOT_FOUND && (sudo.code === NOT_FOUND || sudo.stderr.includes('doas'))) {
    const fix = `Add \`permit nopass ${user}\` to doas.conf, or connect as root.`;
    throw refusal(
      `doas does not let ${user} become root without a password, and reads a password only from a terminal`,
      doas,
      fix,
    );
  }
  if (sudo.code === NOT_FOUND)
    throw refusal(`${user} is not root, and there is no sudo or doas`, sudo, 'Connect as root, or install sudo.');
  // sudo asks for the password even for a command that it will refuse.
  const rules = await inEnglish(['sudo', '-k', '-n', '-l']);
  const commands = [...rules.stdout.matchAll(/^\s+\(.*?\)(.*)$/gm)].map(([, listed = '']) => listed);
  if (commands.length > 0 && !commands.some((listed) => /\bALL\b|\/sh\b/.test(listed)))
    throw refusal(`sudo allows ${user} only some commands, and Slipway needs a shell`, rules, allowAll);
  if (!NEEDS_PASSWORD.test(sudo.stderr))
    throw refusal(`sudo does not allow ${user} to run a root shell`, sudo, allowAll);

  const password = await askForPassword();
  if (!password) {
    const fix = 'Run it from a terminal, or set SLIPWAY_SUDO_PASSWORD.';
    throw refusal('sudo requires a password, and none was provided', sudo, fix, 'ssh-sudo-password');
  }
  const prefix = ['sudo', '-k', '-S', '--'];
  // Only the password is sent, because each further line would count as another wrong password and could lock the
  // account.
  const tried = await tryPassword(() => inEnglish([...prefix, ...shell], `${password}\n`));
  if (tried.code === 0) return proven({ prefix, password });
  if (NOT_ALLOWED.test(tried.stderr)) throw refusal(`sudo does not allow ${user} to run a root shell`, tried, allowAll);
  const fix = 'Check the password, which must be the same on every host and must not have expired.';
  throw refusal('sudo refused the password', tried, fix, 'ssh-sudo-password');
}
