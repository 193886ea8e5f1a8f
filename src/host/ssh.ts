import pRetry from 'p-retry';
import { once, withTimeout } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { makeScratch } from './delete.ts';
import { commandFailed, commandLine, type ExecOptions, type ExecResult, exec, which } from './exec.ts';
import { type Elevation, remoteCommand, saidIn } from './ssh-command.ts';
import { findElevation, type PasswordTrial, passwordTrials, TRIAL_INPUT } from './ssh-root.ts';

/** ssh's own exit code, as opposed to the remote command's. */
const SSH_FAILED = 255;
const LOGIN_WITHIN_MS = 30_000;
/** sshd drops connections at random once ten are logging in, as they do on a jump host. */
const DROPPED = /_exchange_identification|Connection (closed|reset) by/;
const WHILE_DROPPED = { retries: 4, minTimeout: 300, randomize: true, maxRetryTime: 15_000 };
const OPTIONS = [
  'BatchMode=yes',
  'ConnectTimeout=10',
  'ServerAliveInterval=15',
  'ServerAliveCountMax=4',
  // Below this, ssh does not say that the server closed the connection.
  'LogLevel=INFO',
  'RemoteCommand=none',
  'ClearAllForwardings=yes',
];
/** An older ssh refuses these, so each is given only where `ssh -G` shows it. */
const NEWER_OPTIONS = ['SessionType=default', 'StdinNull=no', 'ForkAfterAuthentication=no'];

/** Whatever is left out comes from the user's ssh configuration. */
export interface SshTarget {
  /** An address, a name, or an alias in that configuration. */
  host: string;
  user?: string;
  port?: number;
  identityFile?: string;
  configFile?: string;
}

interface SshOptions {
  /** Trust and record the key of a host that is not known yet. A key that has changed is always refused. */
  acceptNewHostKeys?: boolean;
  /** Called once at most, for the first host whose sudo wants a password. */
  sudoPassword?(host: string): Promise<string | undefined>;
}

export interface RemoteOptions extends Pick<ExecOptions, 'signal' | 'input' | 'onLine'> {
  /** Through sudo or doas, unless the user is root. */
  asRoot?: boolean;
}

export interface SshHost {
  target: SshTarget;
  /**
   * Returns how the command ended, with its own text and none of the login's. It throws when ssh, the login or sudo
   * fails. The arguments are public: use `input` for secrets.
   */
  exec(argv: string[], options?: RemoteOptions): Promise<ExecResult>;
  /** Runs a command that must succeed, and returns its standard output. */
  run(argv: string[], options?: RemoteOptions): Promise<string>;
}

/** Gets the name or address that ssh connects to, and throws to keep the sudo password from it. */
export type Vouch = (address: string) => Promise<void>;

export interface Ssh {
  host(target: SshTarget, vouch?: Vouch): SshHost;
  /** Connections end by themselves soon after their last use. */
  close(): void;
}

/** The system's ssh, with one shared connection to each host. */
export function openSsh({ acceptNewHostKeys, sudoPassword }: SshOptions = {}): Ssh {
  if (!which('ssh')) {
    throw new SlipwayError('ssh-missing', 'There is no ssh on this machine.', { fix: 'Install the OpenSSH client.' });
  }
  // Not in TMPDIR, which on macOS is too long for a socket's path.
  const { path: sockets, remove: close } = makeScratch('/tmp/slipway-ssh-');
  const password = once(async (host: string) => {
    const typed = await sudoPassword?.(host);
    return typed && secret(typed);
  });
  const shared = { acceptNewHostKeys, password, tryPassword: passwordTrials() };
  // ssh's own name for a socket is the same for two hosts that have one address behind different proxies.
  let hosts = 0;
  return {
    host: (target, vouch) => sshHost(target, { ...shared, socket: `${sockets}/${++hosts}`, vouch }),
    close,
  };
}

interface HostOptions {
  socket: string;
  acceptNewHostKeys?: boolean;
  password(host: string): Promise<string | undefined>;
  tryPassword: PasswordTrial;
  vouch?: Vouch;
}

/** A login that is known to run commands and to pass their input on. */
interface SshConnection {
  /** The ssh command, up to the host. */
  client: string[];
  address: string;
  user: string;
  isRoot: boolean;
}

function sshHost(target: SshTarget, shared: HostOptions): SshHost {
  const { host } = target;
  const connection = once((signal?: AbortSignal) => logIn(target, shared, signal));
  const attempt = async (argv: string[], options: RemoteOptions, elevation?: Elevation) => {
    const { client } = await connection(options.signal);
    const { line, streams, resultIn } = remoteCommand(argv, options, elevation);
    const session = await exec([...client, line], { ...streams, signal: options.signal });
    const own = resultIn(session);
    if (session.code === SSH_FAILED && !own?.hasEnded) throw sshFailure(target, own ?? session, !!own);
    return { own, session };
  };
  const elevation = once(async (signal?: AbortSignal): Promise<Elevation> => {
    const { address, user, isRoot } = await connection(signal);
    if (isRoot) return { prefix: [] };
    return findElevation({
      host,
      user,
      attempt: (argv, input, how) => attempt(argv, { input, signal }, how).then(({ own, session }) => own ?? session),
      tryPassword: shared.tryPassword,
      askForPassword: async () => {
        await shared.vouch?.(address);
        return shared.password(host);
      },
    });
  });
  const remoteExec = async (argv: string[], options: RemoteOptions = {}): Promise<ExecResult> => {
    const how = options.asRoot ? await elevation(options.signal) : undefined;
    const { own, session } = await attempt(argv, options, how);
    if (own) return own;
    throw unusableLogin(target, `or ${how?.prefix[0] ?? 'its shell'} no longer runs commands`, session);
  };
  return {
    target,
    exec: remoteExec,
    async run(argv, options) {
      const result = await remoteExec(argv, options);
      if (result.code !== 0)
        throw commandFailed(['ssh', host, ...(argv[1] === '-c' ? argv.slice(0, 1) : argv)], result);
      return result.stdout;
    },
  };
}

function chosenFlags({ user, port, identityFile, configFile }: SshTarget): string[] {
  const flags = Object.entries({ '-F': configFile, '-l': user, '-p': port, '-i': identityFile });
  return flags.flatMap(([flag, value]) => (value ? [flag, String(value)] : []));
}

const byHand = (target: SshTarget): string => commandLine(['ssh', ...chosenFlags(target), target.host]);

/** Tries the login with harmless input, since one that swallows commands or input must never get a secret. */
async function logIn(target: SshTarget, shared: HostOptions, signal?: AbortSignal): Promise<SshConnection> {
  const { host } = target;
  const { stdout: config } = await exec(['ssh', '-G', ...chosenFlags(target), '--', host], { signal });
  const configured = (name: string): string | undefined => new RegExp(`^${name} (.+)$`, 'mi').exec(config)?.[1];
  // A configuration that turns checking off still gets changed keys refused.
  const acceptsNew =
    shared.acceptNewHostKeys || /^(accept-new|false|no|off)$/.test(`${configured('StrictHostKeyChecking')}`);
  const always = [
    ...OPTIONS,
    ...NEWER_OPTIONS.filter((option) => configured(option.replace(/=.*/, ''))),
    `StrictHostKeyChecking=${acceptsNew ? 'accept-new' : 'yes'}`,
  ];
  const tryWith = async (...more: string[]) => {
    const options = [...always, ...more].flatMap((option) => ['-o', option]);
    const client = ['ssh', '-T', ...chosenFlags(target), ...options, '--', host];
    const retrying = { ...WHILE_DROPPED, signal, shouldRetry: ({ error }: { error: Error }) => wasDropped(error) };
    return { client, ...(await pRetry(() => tryLogin(target, client, signal), retrying)) };
  };
  const ownSocket = ['ControlMaster=auto', 'ControlPersist=20', `ControlPath=${shared.socket}`];
  const found = await tryWith(...ownSocket).catch((error) => {
    if (!(error instanceof SlipwayError) || error.code !== 'ssh-login-refused') throw error;
    // An agent's many keys can use up the tries before the host's own key has its turn.
    if (error.evidence?.includes('Too many authentication')) return tryWith(...ownSocket, 'IdentitiesOnly=yes');
    // The user may have a connection open, for which they gave a password or a second factor.
    if (configured('ControlPath')) return tryWith('ControlMaster=no');
    throw error;
  });
  return { ...found, address: configured('HostName') ?? host };
}

function wasDropped(error: Error): boolean {
  return error instanceof SlipwayError && error.code === 'ssh-unreachable' && DROPPED.test(error.evidence ?? '');
}

async function tryLogin(target: SshTarget, client: string[], signal?: AbortSignal) {
  const { line, resultIn } = remoteCommand(['/bin/sh', '-c', 'id -u; id -un; cat'], {});
  const heard: string[] = [];
  const options = {
    input: TRIAL_INPUT,
    signal: withTimeout(LOGIN_WITHIN_MS, signal),
    onLine: (said: string) => void heard.push(said),
  };
  const session = await exec([...client, line], options).catch((error) => {
    if (signal?.aborted || !options.signal.aborted) throw error;
    const problem = heard.includes(TRIAL_INPUT.trim())
      ? 'leaves a program running that keeps the session open'
      : `did not run a command within ${LOGIN_WITHIN_MS / 1000} s`;
    throw unusableLogin(target, problem, { stdout: heard.join('\n'), stderr: '' });
  });
  const own = resultIn(session);
  if (session.code === SSH_FAILED && !own?.hasEnded) throw sshFailure(target, own ?? session, !!own);
  if (!own) throw unusableLogin(target, 'does not run the command that it is given', session);
  const [, uid, user = ''] = /^(\d+)\n(.*)$/m.exec(own.stdout) ?? [];
  if (own.stdout.includes(TRIAL_INPUT)) return { user, isRoot: uid === '0' };
  throw unusableLogin(target, 'reads the input that is meant for the command', { stdout: '', stderr: own.stderr });
}

function unusableLogin(target: SshTarget, problem: string, output: Omit<ExecResult, 'code'>): SlipwayError {
  const evidence = saidIn(output);
  const failure = (what: string, fix: string): SlipwayError =>
    new SlipwayError('ssh-login-unusable', `The login on ${target.host} ${what}.`, { evidence, fix });
  if (/password (has )?expired|password change required|change your password/i.test(evidence))
    return failure('has an expired password', `Run \`${byHand(target)}\` once, and change it.`);
  if (/account is currently not available/i.test(evidence))
    return failure('has nologin for its shell', 'Connect as another user, or give this one a shell with chsh.');
  return failure(
    problem,
    `Make \`echo ok | ${byHand(target)} cat\` print ok and end. Look for a ForceCommand in sshd_config, a command= in authorized_keys, or a line such as \`exec tmux\` or \`read\` in the shell's start-up files, which belongs in interactive shells only.`,
  );
}

/** Once the command has started, what it printed says nothing of the login. */
function sshFailure(target: SshTarget, { stderr }: ExecResult, hasStarted: boolean): SlipwayError {
  const { host } = target;
  const failure = (code: string, message: string, fix: string): SlipwayError =>
    new SlipwayError(code, message, { evidence: saidIn({ stdout: '', stderr }), fix });
  const says = (pattern: RegExp): boolean => !hasStarted && pattern.test(stderr);
  if (says(/IDENTIFICATION HAS CHANGED|has changed and you have requested|REVOKED HOST KEY/)) {
    return failure(
      'ssh-host-key-changed',
      `${host} shows another host key than the one on record, so nothing was sent to it.`,
      `Someone may be in between. If the host was rebuilt, \`${byHand(target)}\` says how to remove the old key.`,
    );
  }
  if (says(/Host key verification failed/)) {
    const fix = `Check it once with \`${byHand(target)}\`, or give --accept-new-host-keys.`;
    return failure('ssh-host-key-unknown', `The host key of ${host} is not known.`, fix);
  }
  if (says(/Permission denied \(|Too many authentication failures/)) {
    const fix = `Make \`${byHand(target)}\` work without a prompt: use ssh-copy-id, and ssh-add for a key with a passphrase.`;
    return failure('ssh-login-refused', `${host} refused the login.`, fix);
  }
  const fix = `Make \`${byHand(target)}\` work without a prompt, on any jump host too, then run the same command.`;
  return failure('ssh-unreachable', `${host} cannot be reached over SSH.`, fix);
}
