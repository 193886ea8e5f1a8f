import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, constants, fstatSync, ftruncateSync, openSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import type { Caller } from '../engine/caller.ts';
import { EXIT, messageOf, SlipwayError, usageError } from '../engine/errors.ts';
import { isMap, parseJson } from '../engine/values.ts';
import { IGNORED_K3S_VARIABLES, ignoredK3sVariables } from '../host/environment.ts';
import { exec, which } from '../host/exec.ts';
import { inScratchDirectory } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';
import { invokingUser, USERS_PATH } from '../host/user.ts';
import type { Environment } from '../settings/read.ts';
import type { Overrides, SettingSources } from '../settings/resolve.ts';
import { parseTyped, typedAs } from '../settings/setting.ts';
import { URL_LOGIN } from '../settings/table/backup.ts';
import { keysOf, SETTINGS } from '../settings/table.ts';

const HANDOFF_FLAG = '--handoff';
/** Variables that sudo would drop and that the command needs, in addition to the settings. */
const CARRIED =
  /^((https?|no|all)_proxy|KUBECONFIG|NO_COLOR|CI|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS|WSL_DISTRO_NAME|SLIPWAY_\w+)$/i;

interface Handoff {
  overrides: Overrides;
  /** These are only displayed. A fleet does not send them. */
  sources?: SettingSources;
  environment: Environment;
}

/** Thrown after the command has run as root. That process has already printed all the output. */
export class Elevated extends Error {
  constructor(readonly exitCode: number) {
    super('The command ran as root');
  }
}

/** Runs a command line under sudo, and throws `Elevated`. */
export async function elevate(
  { note, prompts, signal }: Caller,
  isReadOnly: boolean,
  why: string,
  argv: string[],
  { overrides, sources, environment }: Handoff,
): Promise<never> {
  const sudo = which('sudo');
  const refusal = (evidence: string): SlipwayError =>
    new SlipwayError('needs-root', `${why}, and Slipway cannot become root.`, {
      evidence,
      fix: 'Run it from a terminal as a user who may use sudo, or as root.',
    });
  if (!sudo) throw refusal('sudo is not installed');
  const attempt = await exec([sudo, '-n', 'true']);
  // A read-only command mentions sudo only to explain a password prompt.
  if (!isReadOnly || attempt.code !== 0) note(`${why}: continuing under sudo.`);
  if (attempt.code !== 0) {
    if (!prompts) throw refusal(attempt.stderr.trim());
    if ((await runOnTerminal([sudo, '-v'], signal)) !== 0) throw refusal('sudo refused');
  }
  // The settings are passed in a private file, since sudo clears the environment and a command line is public.
  const exitCode = await inScratchDirectory((directory) => {
    const file = join(directory, 'handoff.json');
    writeFileSync(
      file,
      JSON.stringify({
        overrides,
        sources,
        environment: {
          ...carried(environment),
          [USERS_PATH]: environment.PATH,
          [IGNORED_K3S_VARIABLES]: ignoredK3sVariables().join(),
        },
      }),
      { mode: 0o600 },
    );
    // sudo logs its arguments. Root reads a repository's URL from the file, so the password is removed here.
    const words = argv.map((word) => word.replace(URL_LOGIN, '$1@'));
    return runOnTerminal([sudo, '--', process.execPath, HANDOFF_FLAG, file, ...words], signal);
  });
  throw new Elevated(exitCode);
}

/** In the process that `elevate` started, reads the settings and the environment. Root validates both again. */
export function takeHandoff(commandLine: string[]): {
  argv: string[];
  overrides?: Overrides;
  sources?: SettingSources;
} {
  const [flag, file, ...argv] = commandLine;
  if (flag !== HANDOFF_FLAG || !file) return { argv: commandLine };
  const { overrides, sources, environment } = readHandoff(file);
  const checked = keysOf(SETTINGS).flatMap((key) => {
    if (overrides[key] === undefined) return [];
    const texts = [overrides[key]].flat().map((value) => typedAs(SETTINGS[key], value));
    return [[key, parseTyped(SETTINGS[key], texts, (problem) => badHandoff(`${key} ${problem}`))]];
  });
  Object.assign(process.env, carried(environment));
  return { argv, overrides: Object.fromEntries(checked), sources };
}

/** The file is emptied through its descriptor, since the user owns its directory. The parent process deletes it. */
function readHandoff(file: string): Handoff {
  let descriptor: number | undefined;
  try {
    if (!isRoot()) throw new Error('this is not root');
    descriptor = openSync(file, constants.O_RDWR | constants.O_NOFOLLOW | constants.O_NONBLOCK);
    const status = fstatSync(descriptor);
    // A fleet writes it as root, under sudo.
    const isPrivate = status.isFile() && [0, invokingUser().uid].includes(status.uid) && (status.mode & 0o077) === 0;
    const handoff = isPrivate ? parseJson<Handoff | null>(readFileSync(descriptor, 'utf8')) : undefined;
    if (!isMap(handoff?.overrides) || !isMap(handoff.environment)) throw new Error(`Slipway did not write ${file}`);
    ftruncateSync(descriptor);
    return handoff;
  } catch (error) {
    throw badHandoff(`${messageOf(error)}.`);
  } finally {
    if (descriptor !== undefined) closeSync(descriptor);
  }
}

function badHandoff(problem: string): SlipwayError {
  return usageError(
    'bad-usage',
    `${HANDOFF_FLAG} is for Slipway's own use under sudo, and ${problem}`,
    'Remove that flag.',
  );
}

function carried(environment: Environment): Environment {
  return Object.fromEntries(Object.entries(environment).filter(([name]) => CARRIED.test(name)));
}

/**
 * This does not use `exec`, whose children have no terminal for a password prompt. The child inherits the working
 * directory, even one that this user may not enter, so relative paths mean the same to root.
 */
async function runOnTerminal([program = '', ...args]: string[], signal: AbortSignal): Promise<number> {
  const child = spawn(program, args, { stdio: 'inherit' });
  signal.addEventListener('abort', () => child.kill('SIGTERM'), { once: true });
  child.on('error', () => {});
  const [code] = (await once(child, 'exit')) as [number | null];
  return code ?? (signal.aborted ? EXIT.interrupted : EXIT.failed);
}
