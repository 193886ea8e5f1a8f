// A restic repository and its credentials, from the settings and from restic's own variables.

import { constants } from 'node:fs';
import { access } from 'node:fs/promises';
import { join } from 'node:path';
import type { Caller } from '../../engine/caller.ts';
import { codeOf, SlipwayError, usageError } from '../../engine/errors.ts';
import { secret } from '../../engine/redact.ts';
import { isMap, parseJson } from '../../engine/values.ts';
import { withholdCloudVariables } from '../../host/environment.ts';
import { exec, lastLines } from '../../host/exec.ts';
import { exists } from '../../host/files.ts';
import { invokingUser } from '../../host/user.ts';
import { readUserBytes, readUserFile, unwrap } from '../../settings/input.ts';
import { path } from '../../settings/parsers.ts';
import type { Environment } from '../../settings/read.ts';
import { parseSetting } from '../../settings/resolve.ts';
import { URL_LOGIN } from '../../settings/table/backup.ts';

/** Plain JSON that contains everything another root process needs to open the repository. */
export interface Repository {
  /** Contains no password, so it may be shown and stored. */
  address: string;
  /** Secret. All the variables that restic gets: RESTIC_REPOSITORY, RESTIC_PASSWORD and the back end's variables. */
  variables: Record<string, string>;
}

/** Passes the variables to the root process as JSON, because sudo drops them. Child processes do not inherit it. */
export const HANDED_OVER = 'SLIPWAY_RESTIC_VARIABLES';

/** The variables that each back end reads. rclone can be configured with those of several back ends. */
const BACK_END_VARIABLES: Record<string, RegExp> = {
  s3: /^(AWS|MINIO)_\w+$/,
  azure: /^AZURE_\w+$/,
  b2: /^B2_\w+$/,
  gs: /^GOOGLE_\w+$/,
  swift: /^(OS_\w+|ST_(AUTH|USER|KEY))$/,
  rclone: /^(RCLONE|AWS|AZURE|GOOGLE|OS)_\w+$/,
};
const SECRET_NAME = /PASS|SECRET|TOKEN|KEY|_SAS$|ACCOUNT_ID|EXTERNAL_ID/;
export const FILE_NAME = /_FILE$|^(RESTIC_(CACHE_DIR|TLS_CLIENT_CERT)|GOOGLE_APPLICATION_CREDENTIALS|RCLONE_CONFIG)$/;
/** Slipway resolves these variables itself, and passes the resulting values to restic. */
const INDIRECT = /^RESTIC_(PASSWORD_(FILE|COMMAND)|REPOSITORY_FILE)$/;

/**
 * Builds a repository from restic's variables, with the password in RESTIC_PASSWORD. It marks the secrets for
 * redaction.
 */
export function repositoryOf(variables: Record<string, string>): Repository {
  const address = parseSetting('repository', variables.RESTIC_REPOSITORY ?? '', 'The repository') as string;
  for (const [name, value] of Object.entries(variables))
    if (SECRET_NAME.test(name) && !FILE_NAME.test(name)) secret(value);
  return { address: address.replace(URL_LOGIN, '$1@'), variables: { ...variables, RESTIC_REPOSITORY: address } };
}

/** The `environment` for another Slipway process, which then needs only the `repository` setting. */
export function handoffVariables({ variables }: Pick<Repository, 'variables'>): Record<string, string> {
  return { [HANDED_OVER]: JSON.stringify(variables) };
}

/** Returns a caller that passes the repository to the root process when it becomes root. */
export function withRepository(caller: Caller, repository: Repository): Caller {
  const known = { repository: repository.variables.RESTIC_REPOSITORY, passwordFile: undefined };
  return {
    ...caller,
    requireRoot: (why, decided, environment) =>
      caller.requireRoot(why, { ...decided, ...known }, { ...environment, ...handoffVariables(repository) }),
  };
}

/**
 * Returns the repository that the user has specified, if any. Call it before any child process is started, and then use
 * `withRepository`. Set `mayAsk` only if the repository must already exist, because a new repository with a mistyped
 * password could never be opened.
 */
export async function findRepository(caller: Caller, { mayAsk = false } = {}): Promise<Repository | undefined> {
  const handed = parseJson<Environment>(process.env[HANDED_OVER]);
  const environment = isMap(handed) ? handed : process.env;
  const address = caller.settings.repository ?? addressInFile(environment);
  if (!address) return undefined;

  const given = givenVariables(address, environment);
  withholdCloudVariables(Object.keys(given).filter((name) => !name.startsWith('RESTIC_')));
  // Root has a different home directory, so the S3 client would not find this file there.
  const awsFile = join(invokingUser().home, '.aws/credentials');
  if (address.startsWith('s3:') && !given.AWS_ACCESS_KEY_ID && (await exists(awsFile)))
    given.AWS_SHARED_CREDENTIALS_FILE ??= awsFile;
  const password = await readPassword(caller, given, mayAsk);
  // After a handoff, the process that called sudo has already shown this warning.
  if (!handed && password !== unwrap(password)) {
    const text =
      "The repository's password begins or ends with a space, a newline or a quote. restic treats that character as part of the password.";
    caller.warn('backup.password', text);
  }
  const direct = Object.fromEntries(Object.entries(given).filter(([name]) => !INDIRECT.test(name)));
  return repositoryOf({ ...direct, RESTIC_REPOSITORY: address, RESTIC_PASSWORD: password });
}

function addressInFile({ RESTIC_REPOSITORY_FILE: file }: Environment): string | undefined {
  if (!file?.trim()) return undefined;
  const text = readUserFile(path(unwrap(file)), 'repository file');
  return parseSetting('repository', text, 'The text in RESTIC_REPOSITORY_FILE');
}

/** The password, and the keys and key files of any back end. */
export function credentialVariables(environment: Environment): Environment {
  const isOfBackEnd = (name: string): boolean => Object.values(BACK_END_VARIABLES).some((shape) => shape.test(name));
  return Object.fromEntries(
    Object.entries(environment).filter(
      ([name]) => name === 'RESTIC_PASSWORD' || (isOfBackEnd(name) && (SECRET_NAME.test(name) || FILE_NAME.test(name))),
    ),
  );
}

export function givenVariables(address: string, environment: Environment): Record<string, string> {
  const ofBackEnd = BACK_END_VARIABLES[address.split(':')[0] ?? ''];
  const entries = Object.entries(environment).flatMap(([name, raw]) => {
    if (typeof raw !== 'string' || !(/^RESTIC_\w+$/.test(name) || ofBackEnd?.test(name))) return [];
    // The password is not trimmed, because plain restic must be able to open the repository with the same variable.
    const value = /^RESTIC_PASSWORD(_COMMAND)?$/.test(name) ? raw : unwrap(raw);
    if (name === 'RESTIC_CACERT' && value) return [[name, value.split(',').map(path).join()]];
    return value ? [[name, FILE_NAME.test(name) ? path(value) : value]] : [];
  });
  return Object.fromEntries(entries);
}

/** As in restic, a password file or command takes precedence over RESTIC_PASSWORD. */
async function readPassword(caller: Caller, given: Record<string, string>, mayAsk: boolean): Promise<string> {
  const { passwordFile } = caller.settings;
  const { RESTIC_PASSWORD_COMMAND: command, RESTIC_PASSWORD: direct } = given;
  if (passwordFile) {
    if ((await access(passwordFile, constants.R_OK).catch(codeOf)) === 'EACCES')
      await caller.requireRoot(`Only root can read ${passwordFile}`, {}, handoffVariables({ variables: given }));
    return requireUsable(decode(readUserBytes(passwordFile, 'password file')).trim(), `The file ${passwordFile}`);
  }
  if (command) {
    // The command goes to standard input, because it may contain the password and any user can see arguments.
    const { code, stdout, stderr } = await exec(['sh'], { input: command, env: given, signal: caller.signal });
    if (code === 0) return requireUsable(stdout.trim(), 'The output of RESTIC_PASSWORD_COMMAND');
    throw new SlipwayError('repository-no-password', `RESTIC_PASSWORD_COMMAND failed with exit code ${code}.`, {
      evidence: lastLines(stderr),
      fix: 'Fix that command, or pass --password-file.',
    });
  }
  if (direct) return direct;
  if (mayAsk && caller.prompts) return caller.prompts.secret("The repository's password");
  const dropped = caller.startedUnderSudo
    ? ' sudo does not pass on your environment variables, so run Slipway without sudo.'
    : '';
  throw usageError(
    'repository-no-password',
    'A restic repository requires a password, and none is set. Nothing was changed.',
    `Pass --password-file FILE, or set RESTIC_PASSWORD.${dropped}`,
  );
}

/** restic also reads UTF-16, which PowerShell writes. */
function decode(bytes: Buffer): string {
  const encoding = { fffe: 'utf-16le', feff: 'utf-16be' }[bytes.toString('hex', 0, 2)] ?? 'utf-8';
  return new TextDecoder(encoding as Bun.Encoding).decode(bytes);
}

function requireUsable(password: string, source: string): string {
  if (password && !/[\0\ufffd]/.test(password)) return password;
  throw usageError(
    'repository-no-password',
    `${source} ${password ? 'is not text' : 'is empty'}, so it cannot be the repository's password. Nothing was changed.`,
    'Use a password that is text, such as the output of `openssl rand -base64 24`.',
  );
}
