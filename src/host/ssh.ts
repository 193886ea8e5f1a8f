import { PassThrough } from 'node:stream';
import { once } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { makeScratch } from './delete.ts';
import { commandFailed, commandLine, type ExecOptions, type ExecResult, exec, lastLines, which } from './exec.ts';

/** ssh's own exit code, as opposed to the remote command's. */
const SSH_FAILED = 255;
const END_OF_PASSWORD = 'slipway-end-of-password';
/** If sudo did not read the password after all, it must not reach the command. */
const SKIP_PASSWORD = `while IFS= read -r line && [ "$line" != ${END_OF_PASSWORD} ]; do :; done; exec "$@"`;
const OPTIONS = [
  'BatchMode=yes',
  'ConnectTimeout=10',
  'ServerAliveInterval=15',
  'ServerAliveCountMax=4',
  'LogLevel=ERROR',
  'RemoteCommand=none',
  'ClearAllForwardings=yes',
  'ControlMaster=auto',
  'ControlPersist=20',
];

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

export interface RemoteOptions extends Pick<ExecOptions, 'signal' | 'input' | 'onLine' | 'stdoutFd'> {
  /** Through sudo, unless the user is root. */
  asRoot?: boolean;
}

export interface SshHost {
  target: SshTarget;
  /** Returns how the command ended. It throws when ssh or sudo fails. The arguments are public: use `input` for secrets. */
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
  return { host: (target, vouch) => sshHost(target, { sockets, acceptNewHostKeys, password, vouch }), close };
}

interface HostOptions {
  sockets: string;
  acceptNewHostKeys?: boolean;
  password(host: string): Promise<string | undefined>;
  vouch?: Vouch;
}

function sshHost(target: SshTarget, shared: HostOptions): SshHost {
  const { host, user, port, identityFile, configFile } = target;
  const chosen = Object.entries({ '-F': configFile, '-l': user, '-p': port, '-i': identityFile }).flatMap(
    ([flag, value]) => (value ? [flag, String(value)] : []),
  );
  const client = once(async (signal?: AbortSignal) => {
    const { stdout } = await exec(['ssh', '-G', ...chosen, '--', host], { signal });
    // A configuration that turns checking off still gets changed keys refused.
    const acceptsNew = shared.acceptNewHostKeys || /^stricthostkeychecking (accept-new|false|no|off)$/m.test(stdout);
    const options = [
      ...OPTIONS,
      `ControlPath=${shared.sockets}/%C`,
      `StrictHostKeyChecking=${acceptsNew ? 'accept-new' : 'yes'}`,
    ];
    const command = ['ssh', '-T', ...chosen, ...options.flatMap((option) => ['-o', option]), '--', host];
    return { command, address: /^hostname (.+)$/m.exec(stdout)?.[1] ?? host };
  });
  const asUser = async (argv: string[], options: RemoteOptions): Promise<ExecResult> => {
    const result = await exec([...(await client(options.signal)).command, `exec ${commandLine(argv)}`], options);
    if (result.code === SSH_FAILED) throw sshFailure(host, commandLine(['ssh', ...chosen, host]), result.stderr);
    return result;
  };
  const password = async (): Promise<string | undefined> => {
    await shared.vouch?.((await client()).address);
    return shared.password(host);
  };
  const elevation = once((signal?: AbortSignal) =>
    findElevation(host, (argv, input) => asUser(argv, { input, signal }), password),
  );
  const remoteExec = async (argv: string[], options: RemoteOptions = {}): Promise<ExecResult> => {
    if (!options.asRoot) return asUser(argv, options);
    const { prefix, preamble } = await elevation(options.signal);
    const input = preamble ? prepend(preamble, options.input) : options.input;
    return asUser([...prefix, ...argv], { ...options, input });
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

interface Elevation {
  prefix: string[];
  /** Goes ahead of the command's own input. */
  preamble?: string;
}

async function findElevation(
  host: string,
  run: (argv: string[], input?: string) => Promise<ExecResult>,
  askForPassword: () => Promise<string | undefined>,
): Promise<Elevation> {
  const free = await run(['sh', '-c', '[ "$(id -u)" = 0 ] && echo is-root || LC_ALL=C sudo -k -n sh -c :']);
  if (free.code === 0) return { prefix: free.stdout.includes('is-root') ? [] : ['sudo', '-n', '--'] };
  const refusal = (code: string, problem: string, { stderr }: ExecResult, fix: string): SlipwayError =>
    new SlipwayError(code, `On ${host}, ${problem}.`, { evidence: lastLines(stderr, 2), fix });
  if (!/password is required|authentication is required/.test(free.stderr)) {
    const fix = 'Connect as root, or as a user who may use sudo.';
    throw refusal('ssh-no-root', 'this user cannot become root', free, fix);
  }

  const password = await askForPassword();
  if (!password) {
    const fix = 'Run it from a terminal, or set SLIPWAY_SUDO_PASSWORD.';
    throw refusal('ssh-sudo-password', 'sudo wants a password, and there is none', free, fix);
  }
  const sudo = ['sudo', '-k', '-S', '-p', '', '--'];
  const tried = await run([...sudo, 'sh', '-c', ':'], `${password}\n`);
  if (tried.code !== 0) {
    const fix = 'Check the password, which must be the same on every host, and that this user may use sudo.';
    throw refusal('ssh-sudo-password', 'sudo refused', tried, fix);
  }
  return { prefix: [...sudo, 'sh', '-c', SKIP_PASSWORD, 'sh'], preamble: `${password}\n${END_OF_PASSWORD}\n` };
}

function prepend(preamble: string, input: ExecOptions['input'] = ''): ExecOptions['input'] {
  if (typeof input === 'string' || Buffer.isBuffer(input))
    return Buffer.concat([Buffer.from(preamble), Buffer.from(input)]);
  const joined = new PassThrough();
  joined.write(preamble);
  return input.on('error', () => joined.end()).pipe(joined);
}

function sshFailure(host: string, byHand: string, stderr: string): SlipwayError {
  const failure = (code: string, message: string, fix: string): SlipwayError =>
    new SlipwayError(code, message, { evidence: lastLines(stderr, 3), fix });
  if (/IDENTIFICATION HAS CHANGED|has changed and you have requested|REVOKED HOST KEY/.test(stderr)) {
    return failure(
      'ssh-host-key-changed',
      `${host} shows another host key than the one on record, so nothing was sent to it.`,
      `Someone may be in between. If the host was rebuilt, \`${byHand}\` says how to remove the old key.`,
    );
  }
  if (/Host key verification failed/.test(stderr)) {
    const fix = `Check it once with \`${byHand}\`, or give --accept-new-host-keys.`;
    return failure('ssh-host-key-unknown', `The host key of ${host} is not known.`, fix);
  }
  if (/Permission denied|Too many authentication failures/.test(stderr)) {
    const fix = `Make \`${byHand}\` work without a prompt: use ssh-copy-id, and ssh-add for a key with a passphrase.`;
    return failure('ssh-login-refused', `${host} refused the login.`, fix);
  }
  const fix = `Make \`${byHand}\` work, then run the same command.`;
  return failure('ssh-unreachable', `${host} cannot be reached over SSH.`, fix);
}
