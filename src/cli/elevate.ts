import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { EXIT, SlipwayError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { exec, which } from '../host/exec.ts';
import { inScratchFolder } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';
import type { Overrides } from '../settings/overrides.ts';
import { keysOf, SETTINGS } from '../settings/table.ts';
import type { Session } from './session.ts';

const HANDOFF_FLAG = '--handoff';
/** What sudo drops, beyond the settings, that the work depends on. */
const CARRIED =
  /^((https?|no|all)_proxy|KUBECONFIG|NO_COLOR|CI|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS|WSL_DISTRO_NAME|SLIPWAY_\w+)$/i;

interface Handoff {
  given: Overrides;
  environment: Record<string, string>;
}

/** Thrown once the command has been run as root, which has said all that there is to say. */
export class Elevated extends Error {
  constructor(readonly exitCode: number) {
    super('The command ran as root');
  }
}

let wasHandedOver = false;

/** Whether the user put sudo in front, which drops their variables, as opposed to Slipway elevating itself. */
export function startedUnderSudo(): boolean {
  return isRoot() && !!process.env.SUDO_USER && !wasHandedOver;
}

/**
 * Returns only as root. Otherwise it runs the same command under sudo and throws `Elevated`.
 * `decided` adds what this run has worked out.
 */
export async function requireRoot(session: Session, why: string, decided: Overrides = {}): Promise<void> {
  if (isRoot()) return;
  const sudo = which('sudo');
  const refusal = (evidence: string): SlipwayError =>
    new SlipwayError('needs-root', `${why}, and Slipway cannot become root.`, {
      evidence,
      fix: 'Run it from a terminal as a user who may use sudo, or as root.',
    });
  if (!sudo) throw refusal('sudo is not installed');
  const attempt = await exec([sudo, '-n', 'true']);
  session.note(`${why}: continuing under sudo.`);
  if (attempt.code !== 0) {
    if (!session.interactive) throw refusal(attempt.stderr.trim());
    if ((await runOnTerminal([sudo, '-v'], session.signal)) !== 0) throw refusal('sudo refused');
  }

  // A private file, since sudo clears the environment and a command line is public.
  const exitCode = await inScratchFolder((folder) => {
    const file = join(folder, 'handoff.json');
    const carried = Object.entries(process.env).filter(([name]) => CARRIED.test(name));
    const handoff = { given: { ...session.overrides, ...decided }, environment: Object.fromEntries(carried) };
    writeFileSync(file, JSON.stringify(handoff), { mode: 0o600 });
    return runOnTerminal([sudo, '--', process.execPath, HANDOFF_FLAG, file, ...session.argv], session.signal);
  });
  throw new Elevated(exitCode);
}

/** In the run that `requireRoot` started, takes over the settings and the environment. */
export function takeHandoff(commandLine: string[]): { argv: string[]; given?: Overrides } {
  const [flag, file, ...argv] = commandLine;
  if (flag !== HANDOFF_FLAG || !file) return { argv: commandLine };
  const { given, environment } = JSON.parse(readFileSync(file, 'utf8')) as Handoff;
  rmSync(file);
  Object.assign(process.env, environment);
  for (const key of keysOf(SETTINGS)) if (SETTINGS[key].secret && given[key]) secret(String(given[key]));
  wasHandedOver = true;
  return { argv, given };
}

/** Not through `exec`, whose children have no terminal to ask for a password on. */
async function runOnTerminal([program = '', ...args]: string[], signal: AbortSignal): Promise<number> {
  const child = spawn(program, args, { stdio: 'inherit' });
  signal.addEventListener('abort', () => child.kill('SIGTERM'), { once: true });
  child.on('error', () => {});
  const [code] = (await once(child, 'exit')) as [number | null];
  return code ?? (signal.aborted ? EXIT.interrupted : EXIT.failed);
}
