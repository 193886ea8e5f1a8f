import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, statSync } from 'node:fs';
import { realpath, stat } from 'node:fs/promises';
import { dirname } from 'node:path';
import type { Writable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { SlipwayError } from '../engine/errors.ts';
import { LIMITS } from '../settings/input.ts';
import { shellQuote } from './exec.ts';
import type { User } from './facts/types.ts';
import { draftOf, ifPresent, linkTarget, readText, writeAtomically } from './files.ts';
import { canChange, userBehindRoot, usersScript } from './user.ts';

export const NOT_THE_USERS = 'file-not-the-users';
const TIMEOUT_MS = 30_000;

const REPLACE = `mkdir -p "\${1%/*}"; rm -f "$2"; trap 'rm -f "$2"' EXIT; cat >"$2"; sync "$2"; mv -f "$2" "$1"`;
/** A rename would break a file's hard links, and fails on a mount point, so such files are written in place. */
const EDIT = `rm -f "$2"; trap 'rm -f "$2"' EXIT; cat >"$2"; sync "$2"
  [ "$3" = 1 ] && chown "$4" "$2" 2>/dev/null && chmod "$5" "$2" && mv -f "$2" "$1" 2>/dev/null || cat "$2" >"$1"`;
const MAY_EDIT = `no() { echo "$(id -un) may not write to $1." >&2; exit 1; }
  [ ! -e "$1" ] || { [ -f "$1" ] && { [ -O "$1" ] || [ -w "$1" ]; }; } || no "$1"
  directory=$(dirname "$1"); while [ ! -e "$directory" ]; do directory=$(dirname "$directory"); done
  [ -w "$directory" ] && [ -x "$directory" ] || no "$directory"`;

/**
 * Accesses one file with a user's permissions instead of root's. A child process does the work, because changing this
 * process's user would affect the steps that run at the same time.
 */
export class UsersFile {
  constructor(
    readonly path: string,
    readonly user: User,
  ) {}

  /** Returns undefined unless this process is root and runs on behalf of another user who can change the path. */
  static at(path: string, actingFor?: User): UsersFile | undefined {
    const user = userBehindRoot(actingFor);
    return user && canChange(user, path) ? new UsersFile(path, user) : undefined;
  }

  /** Returns undefined if the file does not exist. */
  read(): Buffer | undefined {
    const own = this.user.uid === process.geteuid?.() && readIfOrdinary(this.path);
    if (own) return own;
    const output = this.shell('[ -e "$1" ] || exit 0; printf +; cat "$1"');
    return output.length > 0 ? output.subarray(1) : undefined;
  }

  /** Replaces the file atomically and makes it private. A symbolic link is followed. */
  async write(content: string | Buffer): Promise<void> {
    const path = await realpath(this.path).catch(() => this.path);
    this.shell(REPLACE, [path, draftOf(path)], content);
  }

  /** Replaces the file's content, and keeps its links, its owner and its mode. A new file is private. */
  async edit(content: string | Buffer): Promise<void> {
    const path = await linkTarget(this.path);
    const status = await ifPresent(stat(path));
    const kept = status ? [`${status.nlink}`, `${status.uid}:${status.gid}`, (status.mode & 0o777).toString(8)] : [];
    this.shell(status ? EDIT : REPLACE, [path, draftOf(path), ...kept], content);
  }

  /** Throws the permission error that `edit` would throw, without changing anything. */
  async requireEditable(): Promise<void> {
    this.shell(MAY_EDIT, [await linkTarget(this.path).catch(() => this.path)]);
  }

  /** Recreates the file from what `fill` writes. The file is private, and is synced to disk. */
  async create(fill: (output: Writable) => Promise<void>): Promise<void> {
    const child = spawn(...usersScript(this.user, 'rm -f "$1"; set -C; cat >"$1"; sync "$1"', [this.path]));
    const ended = Promise.all([text(child.stderr as NodeJS.ReadableStream), once(child, 'close')]);
    // A permission error appears in `fill` only as a broken pipe, so the child's own message takes precedence.
    const [filled] = await Promise.allSettled([fill(child.stdin as Writable)]);
    const [said, [code]] = await ended;
    if (code !== 0) throw this.refusal(said);
    if (filled.status === 'rejected') throw filled.reason;
  }

  /** A link at `path` is replaced, and not followed. */
  rename(path: string): void {
    this.shell('[ ! -d "$2" ]; mv -f "$1" "$2"', [this.path, path]);
  }

  unlink(): void {
    this.shell('rm -f "$1"');
  }

  /** Removes the file, any temporary file from a killed run, and the directory if it is then empty. */
  remove(): void {
    this.shell(`rm -f "$1" "$2"; rmdir "\${1%/*}" 2>/dev/null || :`, [this.path, draftOf(this.path)]);
  }

  private shell(script: string, paths = [this.path], input?: string | Buffer): Buffer {
    const [command, args, options] = usersScript(this.user, script, paths);
    const limits = { timeout: TIMEOUT_MS, maxBuffer: LIMITS.manifestBytes + 1 };
    const { status, stdout, stderr, error } = spawnSync(command, args, { ...options, ...limits, input });
    if (status === 0) return stdout as Buffer;
    throw this.refusal(String(stderr ?? '').trim() || error?.message);
  }

  private refusal(evidence = ''): Error {
    if (/no space left|quota exceeded/i.test(evidence)) return Object.assign(new Error(evidence), { code: 'ENOSPC' });
    const { name } = this.user;
    return new SlipwayError(NOT_THE_USERS, `${name} cannot read or change ${this.path}.`, {
      evidence: evidence.trim(),
      fix: `Make ${name} the owner of that file and of ${shellQuote(dirname(this.path))}, then run the same command.`,
    });
  }
}

/** Saves a child process. In every other case, the child process reads the file or reports the error. */
function readIfOrdinary(path: string): Buffer | undefined {
  try {
    const status = statSync(path);
    return status.isFile() && status.size <= LIMITS.manifestBytes ? readFileSync(path) : undefined;
  } catch {
    return undefined;
  }
}

/** Reads a file that the user specified. It is read as that user if the user can change it. */
export async function readAsUser(path: string): Promise<string | undefined> {
  const theirs = UsersFile.at(path);
  return theirs ? theirs.read()?.toString() : readText(path);
}

export function writeAsUser(path: string, content: string): Promise<void> {
  return UsersFile.at(path)?.write(content) ?? writeAtomically(path, content);
}
