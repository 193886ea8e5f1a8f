// The exec credential protocol of client-go. It does not use our `exec`, whose child processes have no terminal for
// prompts.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { dirname, resolve } from 'node:path';
import { text } from 'node:stream/consumers';
import { setTimeout as delay } from 'node:timers/promises';
import { isatty } from 'node:tty';
import { codeOf, messageOf, SlipwayError } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { redact } from '../engine/redact.ts';
import { lendTerminal } from '../engine/terminal.ts';
import { isMap, parseJson } from '../engine/values.ts';
import { readKubeYaml } from '../engine/yaml.ts';
import { childEnvironment, cloudVariables } from '../host/environment.ts';
import { lastLines } from '../host/exec.ts';
import { asUser } from '../host/user.ts';
import { UsersFile } from '../host/users-files.ts';
import type { Context, UserFields } from './context.ts';

const NOT_FOUND = 127;
const ENDINGS = ['SIGINT', 'SIGTERM', 'SIGHUP', 'exit'] as const;
/** The wait for standard error is limited, because a browser that the plugin started may keep it open. */
const STDERR_WAIT_MS = 200;

type Plugin = NonNullable<UserFields['exec']>;

export interface Credential {
  token?: string;
  cert?: string;
  key?: string;
  /** In milliseconds since 1970. */
  expires?: number;
}

interface PluginAnswer {
  apiVersion?: string;
  kind?: string;
  status?: Partial<Record<'token' | 'clientCertificateData' | 'clientKeyData' | 'expirationTimestamp', string>>;
}

/** There is no timeout, because the plugin may be waiting for the user. */
export async function runPlugin(context: Context, plugin: Plugin): Promise<Credential> {
  const { apiVersion, command, interactiveMode } = plugin;
  const failure = (what: string, evidence?: string, fix?: string): SlipwayError =>
    new SlipwayError('cluster-unauthorized', `The credential plugin ${command} of context ${context.name} ${what}.`, {
      evidence,
      fix: fix ?? 'Sign in again, or fix the error that the plugin reports, then run the same command.',
    });
  const interactive = interactiveMode !== 'Never' && isatty(0);
  if (interactiveMode === 'Always' && !interactive)
    throw failure('needs a terminal as its standard input', undefined, 'Run the same command from a terminal.');

  const spec = { cluster: plugin.provideClusterInfo ? clusterInfo(context) : undefined, interactive };
  const info = JSON.stringify({ kind: 'ExecCredential', apiVersion, spec });
  log(`run the credential plugin ${command}`);
  const run = () => start(context.user.file, plugin, info, interactive);
  const { code, stdout, stderr } = await (interactive || isatty(2) ? lendTerminal(run) : run());
  if (code === NOT_FOUND) {
    const fix = plugin.installHint?.trim() || `Install it, or correct its command in ${context.user.file}.`;
    throw failure('was not found', stderr, fix);
  }
  if (code !== 0) throw failure(code === null ? 'did not finish' : `failed with exit code ${code}`, stderr);

  // The output is never shown, because it may contain a credential.
  const { status, ...answer } = parseAnswer(stdout);
  const mismatch = `Check its arguments and its apiVersion in ${context.user.file}.`;
  if (answer.apiVersion !== apiVersion || (answer.kind ?? 'ExecCredential') !== 'ExecCredential')
    throw failure(`did not print an ExecCredential of ${apiVersion}`, stderr, mismatch);
  const { token, clientCertificateData: cert, clientKeyData: key, expirationTimestamp = '' } = status ?? {};
  const isText = [token, cert, key].every((each) => typeof (each ?? '') === 'string');
  if (!isText || !(token || cert) || !cert !== !key)
    throw failure('returned neither a token nor a certificate with its key', stderr, mismatch);
  return { token, cert, key, expires: Date.parse(expirationTimestamp) || undefined };
}

function clusterInfo({ cluster: { fields }, ca }: Context): object {
  const { extensions, 'certificate-authority': _, ...rest } = fields;
  const config = extensions?.find(({ name }) => name === 'client.authentication.k8s.io/exec')?.extension ?? null;
  return { ...rest, 'certificate-authority-data': ca && btoa(ca), config };
}

function parseAnswer(output: string): PluginAnswer {
  try {
    const answer = parseJson(output) ?? readKubeYaml(output)[0];
    return isMap(answer) ? answer : {};
  } catch {
    return {};
  }
}

async function start(kubeconfig: string, { command, args, env }: Plugin, info: string, interactive: boolean) {
  const binary = command.includes('/') ? resolve(dirname(kubeconfig), command) : command;
  const own = Object.fromEntries((env ?? []).map(({ name, value = '' }) => [name, value]));
  const variables = { ...cloudVariables(), ...own, KUBERNETES_EXEC_INFO: info };
  const user = UsersFile.at(kubeconfig)?.user;
  // A PATH in the plugin's `env` is not used to find the plugin.
  const how = user
    ? asUser(user, [binary, ...(args ?? [])], { KUBECONFIG: kubeconfig, ...variables })
    : { command: Bun.which(binary, { PATH: process.env.PATH }) ?? binary, args: args ?? [], env: variables };

  let said = '';
  let stop = (): void => {};
  try {
    const child = spawn(how.command, how.args, {
      env: childEnvironment(how.env),
      stdio: [interactive ? 'inherit' : 'ignore', 'pipe', isatty(2) ? 'inherit' : 'pipe'],
    });
    stop = () => void child.kill();
    for (const ending of ENDINGS) process.on(ending, stop);
    child.stderr?.setEncoding('utf8').on('data', (chunk: string) => {
      said += chunk;
      process.stderr.write(redact(chunk));
    });
    const output = text(child.stdout as NodeJS.ReadableStream).catch(() => '');
    const closed = once(child, 'close').catch(() => {});
    const [code, signal] = (await once(child, 'exit')) as [number | null, NodeJS.Signals | null];
    // Ctrl-C goes to both processes, and the plugin's exit can be seen before this process receives its own SIGINT.
    if (signal === 'SIGINT') process.emit(signal, signal);
    if (code !== 0) await Promise.race([closed, delay(STDERR_WAIT_MS)]);
    return { code, stdout: code === 0 ? await output : '', stderr: lastLines(said) || undefined };
  } catch (error) {
    return { code: codeOf(error) === 'ENOENT' ? NOT_FOUND : null, stdout: '', stderr: messageOf(error) };
  } finally {
    for (const ending of ENDINGS) process.off(ending, stop);
  }
}
