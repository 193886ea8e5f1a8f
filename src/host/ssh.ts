import pRetry from 'p-retry';
import { once, withTimeout } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { makeScratch } from './delete.ts';
import { commandFailed, commandLine, type ExecOptions, type ExecResult, exec, which } from './exec.ts';
import { type Elevation, lastOutputLines, remoteCommand } from './ssh-command.ts';
import { findElevation, type PasswordTrial, passwordTrials, TRIAL_INPUT } from './ssh-root.ts';

/** ssh's own exit code, as opposed to the remote command's. */
const SSH_FAILED = 255;
const LOGIN_WITHIN_MS = 30_000;
/** sshd randomly drops connections when ten are authenticating at once (MaxStartups), which happens on a jump host. */
const DROPPED = /_exchange_identification|Connection (closed|reset) by/;
const WHILE_DROPPED = { retries: 4, minTimeout: 300, randomize: true, maxRetryTime: 15_000 };
const OPTIONS = [
  'BatchMode=yes',
  'ConnectTimeout=10',
  'ServerAliveInterval=15',
  'ServerAliveCountMax=4',
  // At a lower log level, ssh does not report that the server closed the connection.
  'LogLevel=INFO',
  'RemoteCommand=none',
  'ClearAllForwardings=yes',
];
/** An older ssh rejects these options, so each is passed only if `ssh -G` lists it. */
const NEWER_OPTIONS = ['SessionType=default', 'StdinNull=no', 'ForkAfterAuthentication=no'];

/** Fields that are not set come from the user's ssh configuration. */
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
  /** This is called at most once, for the first host where sudo requires a password. */
  sudoPassword?(host: string): Promise<string | undefined>;
}

interface RemoteOptions extends Pick<ExecOptions, 'signal' | 'input' | 'onLine'> {
  /** Through sudo or doas, unless the user is root. */
  asRoot?: boolean;
}

export interface SshHost {
  target: SshTarget;
  /**
   * Returns the command's result, without any output from the login scripts. It throws when ssh, the login or sudo
   * fails. Other users can see the arguments, so use `input` for secrets.
   */
  exec(argv: string[], options?: RemoteOptions): Promise<ExecResult>;
  /** Runs a command that must succeed, and returns its standard output. */
  run(argv: string[], options?: RemoteOptions): Promise<string>;
}

/** Receives the name or address that ssh connects to, and throws if the sudo password must not be sent there. */
export type Vouch = (address: string) => Promise<void>;

export interface Ssh {
  host(target: SshTarget, vouch?: Vouch): SshHost;
  /** The connections close automatically soon after their last use. */
  close(): void;
}

/** The system's ssh, with one shared connection to each host. */
export function openSsh({ acceptNewHostKeys, sudoPassword }: SshOptions = {}): Ssh {
  if (!which('ssh')) {
    throw new SlipwayError('ssh-missing', 'ssh is not installed on this machine.', {
      fix: 'Install the OpenSSH client.',
    });
  }
  // TMPDIR is not used, because on macOS it is too long for a socket path.
  const { path: sockets, remove: close } = makeScratch('/tmp/slipway-ssh-');
  const password = once(async (host: string) => {
    const typed = await sudoPassword?.(host);
    return typed && secret(typed);
  });
  const shared = { acceptNewHostKeys, password, tryPassword: passwordTrials() };
  // Sockets are numbered, because ssh would use one name for two hosts that have the same address behind different
  // proxies.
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
  /** The ssh command line, up to and including the host. */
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

const manualCommand = (target: SshTarget): string => commandLine(['ssh', ...chosenFlags(target), target.host]);

/**
 * Tests the login with harmless input, because a login that intercepts commands or input must never receive a secret.
 */
async function logIn(target: SshTarget, shared: HostOptions, signal?: AbortSignal): Promise<SshConnection> {
  const { host } = target;
  const { stdout: config } = await exec(['ssh', '-G', ...chosenFlags(target), '--', host], { signal });
  const configured = (name: string): string | undefined => new RegExp(`^${name} (.+)$`, 'mi').exec(config)?.[1];
  // A changed host key is rejected even if the user's configuration disables host key checking.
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
    // If ssh-agent has many keys, they can use all authentication attempts before the right key is tried.
    if (error.evidence?.includes('Too many authentication')) return tryWith(...ownSocket, 'IdentitiesOnly=yes');
    // The user may have an open ControlMaster connection, authenticated with a password or a second factor.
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
      ? 'leaves a process running that keeps the session open'
      : `did not run a command within ${LOGIN_WITHIN_MS / 1000} s`;
    throw unusableLogin(target, problem, { stdout: heard.join('\n'), stderr: '' });
  });
  const own = resultIn(session);
  if (session.code === SSH_FAILED && !own?.hasEnded) throw sshFailure(target, own ?? session, !!own);
  if (!own) throw unusableLogin(target, 'does not run the command that is sent to it', session);
  const [, uid, user = ''] = /^(\d+)\n(.*)$/m.exec(own.stdout) ?? [];
  if (own.stdout.includes(TRIAL_INPUT)) return { user, isRoot: uid === '0' };
  throw unusableLogin(target, 'reads the input that is meant for the command', { stdout: '', stderr: own.stderr });
}

function unusableLogin(target: SshTarget, problem: string, output: Omit<ExecResult, 'code'>): SlipwayError {
  const evidence = lastOutputLines(output);
  const failure = (what: string, fix: string): SlipwayError =>
    new SlipwayError('ssh-login-unusable', `The login on ${target.host} ${what}.`, { evidence, fix });
  if (/password (has )?expired|password change required|change your password/i.test(evidence))
    return failure('has an expired password', `Run \`${manualCommand(target)}\` once, and change it.`);
  if (/account is currently not available/i.test(evidence))
    return failure('has nologin for its shell', 'Connect as another user, or give this one a shell with chsh.');
  return failure(
    problem,
    `Make \`echo ok | ${manualCommand(target)} cat\` print ok and exit. Look for a ForceCommand in sshd_config, a command= in authorized_keys, or a line such as \`exec tmux\` or \`read\` in the shell's start-up files, which belongs in interactive shells only.`,
  );
}

/** After the command has started, its output is not used to diagnose the login. */
function sshFailure(target: SshTarget, { stderr }: ExecResult, hasStarted: boolean): SlipwayError {
  const { host } = target;
  const failure = (code: string, message: string, fix: string): SlipwayError =>
    new SlipwayError(code, message, { evidence: lastOutputLines({ stdout: '', stderr }), fix });
  const says = (pattern: RegExp): boolean => !hasStarted && pattern.test(stderr);
  if (says(/IDENTIFICATION HAS CHANGED|has changed and you have requested|REVOKED HOST KEY/)) {
    return failure(
      'ssh-host-key-changed',
      `${host} presents a host key that differs from the one in known_hosts, so nothing was sent to it.`,
      `This may be a man-in-the-middle attack. If the host was rebuilt, \`${manualCommand(target)}\` says how to remove the old key.`,
    );
  }
  if (says(/Host key verification failed/)) {
    const fix = `Check it once with \`${manualCommand(target)}\`, or pass --accept-new-host-keys.`;
    return failure('ssh-host-key-unknown', `The host key of ${host} is not known.`, fix);
  }
  if (says(/Permission denied \(|Too many authentication failures/)) {
    const fix = `Make \`${manualCommand(target)}\` work without a prompt: use ssh-copy-id, and ssh-add for a key with a passphrase.`;
    return failure('ssh-login-refused', `${host} refused the login.`, fix);
  }
  const fix = `Make \`${manualCommand(target)}\` work without a prompt, on any jump host too, then run the same command.`;
  return failure('ssh-unreachable', `${host} cannot be reached over SSH.`, fix);
}
