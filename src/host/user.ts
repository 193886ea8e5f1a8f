// Root must not access files in a user's directories, because the user could replace any part of a path with a link to
// root's files.
import { type SpawnSyncOptions, spawnSync } from 'node:child_process';
import { closeSync, constants, fstatSync, lstatSync, openSync, readlinkSync, type Stats } from 'node:fs';
import { homedir, userInfo } from 'node:os';
import { dirname, join, resolve } from 'node:path';
import { childEnvironment } from './environment.ts';
import type { User } from './facts/types.ts';
import { isRoot } from './paths.ts';

/** When this variable is set, Slipway only switches to a user and executes its arguments. sudo does not preserve it. */
export const AS_USER = 'SLIPWAY_AS_USER';
/** The user's PATH from before Slipway ran itself with sudo. It is used only for commands that run as that user. */
export const USERS_PATH = 'SLIPWAY_USERS_PATH';
/** The usual locations of credential plugins, for a user who ran sudo, because sudo's PATH includes none of them. */
const USERS_BINARIES = ['.local/bin', 'bin', '.krew/bin', 'go/bin', 'google-cloud-sdk/bin', '/opt/homebrew/bin'];
const STICKY = 0o1000;
const MOST_LINKS = 40;

/** Under sudo, returns the user who ran the command, with the home directory from the user database. */
export function invokingUser(): User {
  const { SUDO_USER: name, SUDO_UID, SUDO_GID, USER } = process.env;
  const uid = process.getuid?.() ?? 0;
  const behindSudo = uid === 0 && name && name !== 'root' ? lookUp(name) : undefined;
  if (behindSudo) {
    return { ...behindSudo, uid: Number(SUDO_UID ?? behindSudo.uid), gid: Number(SUDO_GID ?? behindSudo.gid) };
  }
  return {
    name: uid === 0 ? 'root' : USER || userInfo().username,
    uid,
    gid: process.getgid?.() ?? 0,
    home: homedir(),
  };
}

/** For an unattended run: returns the first non-root owner of a part of the path, or else root. */
export function userOwning(path: string): User | undefined {
  let reached = '/';
  for (const part of resolve(path).split('/')) {
    reached = join(reached, part);
    const uid = lstatSync(reached, { throwIfNoEntry: false })?.uid;
    if (uid) return lookUp(String(uid));
  }
  return lookUp('0');
}

/** Queries the system's user database, because users from a directory service are not in /etc/passwd. */
function lookUp(name: string): User | undefined {
  const onMac = process.platform === 'darwin';
  const [program, ...args] = onMac ? (['id', '-P', name] as const) : (['getent', 'passwd', name] as const);
  const fields = ask(program, args).split(':');
  const home = fields.at(-2);
  return home ? { name: fields[0] ?? name, uid: Number(fields[2]), gid: Number(fields[3]), home } : undefined;
}

function ask(program: string, args: string[]): string {
  return (spawnSync(program, args, { encoding: 'utf8', timeout: 5_000, env: childEnvironment() }).stdout ?? '').trim();
}

/** Returns the invoking user if this process is root and that user is not. */
export function userBehindRoot(user: User = invokingUser()): User | undefined {
  return isRoot() && user.uid !== 0 ? user : undefined;
}

/**
 * Whether a user can change the file at a path, or redirect the path. Links are followed as the kernel follows them.
 */
export function canChange({ name, uid, gid }: User, path: string): boolean {
  const isMember = (group: number): boolean => group === gid || ask('id', ['-G', name]).split(' ').includes(`${group}`);
  const mayWrite = ({ mode, gid: group }: Stats): boolean => !!(mode & 0o002 || (mode & 0o020 && isMember(group)));
  const parts = resolve(path).split('/');
  let [directory, links] = ['/', 0];
  for (let part = parts.shift(); part !== undefined; part = parts.shift()) {
    const next = join(directory, part);
    const [parent, entry] = [lstatSync(directory), lstatSync(next, { throwIfNoEntry: false })];
    // In a sticky directory, such as /tmp, only its owner can replace an entry.
    if (entry?.uid === uid || (mayWrite(parent) && !(entry && parent.mode & STICKY))) return true;
    if (!entry) return false;
    if (entry.isDirectory()) directory = next;
    else if (!entry.isSymbolicLink()) return entry.isFile() && mayWrite(entry);
    else if (++links > MOST_LINKS) return true;
    else {
      const target = readlinkSync(next);
      parts.unshift(...target.split('/'));
      if (target.startsWith('/')) directory = '/';
    }
  }
  return mayWrite(lstatSync(directory));
}

/**
 * Returns the command with which root runs `argv` as a user, with that user's groups, home and PATH. The command is
 * Slipway itself, because no suitable tool exists on every host. `variables` are set only after the switch to that
 * user.
 */
export function asUser(
  user: User,
  argv: string[],
  variables: Record<string, string> = {},
): { command: string; args: string[]; env: Record<string, string> } {
  const { name, home } = user;
  const usual = [...USERS_BINARIES.map((each) => resolve(home, each)), process.env.PATH].join(':');
  const PATH = process.env[USERS_PATH] ?? usual;
  const request = { user, variables: { HOME: home, USER: name, LOGNAME: name, PATH, ...variables } };
  const source = Bun.isStandaloneExecutable ? [] : [join(dirname(import.meta.dirname), 'main.ts')];
  return { command: process.execPath, args: [...source, ...argv], env: { [AS_USER]: JSON.stringify(request) } };
}

/** Runs in the child process that `asUser` describes. It does not return. */
export function becomeUser(request: string, argv: string[]): void {
  const { user, variables } = JSON.parse(request) as { user: User; variables: Record<string, string> };
  const system = process as Required<NodeJS.Process> & { initgroups(name: string, gid: number): void };
  system.initgroups(user.name, user.gid);
  system.setgid(user.gid);
  system.setuid(user.uid);
  const env = Object.entries(childEnvironment(variables)).filter(([, value]) => value !== undefined);
  system.execve('/bin/sh', ['sh', '-c', 'exec "$@"', 'sh', ...argv], Object.fromEntries(env));
}

/** The arguments of `spawn` for a script that runs as a user. */
export function usersScript(user: User, script: string, paths: string[]): [string, string[], SpawnSyncOptions] {
  const variables = { PATH: process.env.PATH ?? '', LC_ALL: 'C' };
  const words = ['-ec', `umask 077; ${script}`, 'sh', ...paths];
  if (user.uid === process.getuid?.()) return ['/bin/sh', words, { env: variables, cwd: '/' }];
  const { command, args, env } = asUser(user, ['/bin/sh', ...words], variables);
  return [command, args, { env, cwd: '/' }];
}

/** Creates a file and its directory as a user, and opens the file only if that user owns it. */
export function openToAppend(user: User, path: string): number {
  const [command, args, options] = usersScript(user, 'mkdir -p "$2"; : >>"$1"', [path, dirname(path)]);
  if (spawnSync(command, args, { ...options, timeout: 30_000 }).status !== 0) throw new Error(`Cannot write ${path}`);
  const descriptor = openSync(path, constants.O_WRONLY | constants.O_APPEND);
  if (fstatSync(descriptor).uid === user.uid) return descriptor;
  closeSync(descriptor);
  throw new Error(`${path} does not belong to ${user.name}`);
}
