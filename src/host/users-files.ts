import { spawnSync } from 'node:child_process';
import { lstat, realpath } from 'node:fs/promises';
import { dirname } from 'node:path';
import { SlipwayError } from '../engine/errors.ts';
import { shellQuote } from './exec.ts';
import type { User } from './facts/types.ts';
import { draftOf, ifPresent } from './files.ts';
import { isRoot } from './paths.ts';

export const NOT_THE_USERS = 'file-not-the-users';
const TIMEOUT_MS = 30_000;

const REPLACE = `mkdir -p "\${1%/*}"; rm -f "$2"; trap 'rm -f "$2"' EXIT
umask 077; cat >"$2"; sync "$2"; mv -f "$2" "$1"`;

/**
 * One file, reached with a user's permissions in place of root's, since that user could point any part of its path
 * at something of root's. A child process does it: a change of this one's user would hit the steps that run meanwhile.
 */
export class UsersFile {
  private constructor(
    private readonly path: string,
    private readonly user: User,
  ) {}

  /** Undefined unless this process is root, acts for another user, and someone else can change the path. */
  static async at(path: string, user: User | undefined): Promise<UsersFile | undefined> {
    return user && isRoot() && user.uid !== 0 && !(await isRootsAlone(path)) ? new UsersFile(path, user) : undefined;
  }

  /** Undefined where there is no such file. */
  read(maxBytes: number): Buffer | undefined {
    const output = this.shell('[ -e "$1" ] || exit 0; printf +; cat "$1"', this.path, undefined, maxBytes + 1);
    return output.length > 0 ? output.subarray(1) : undefined;
  }

  /** Replaces it in one step, through a symbolic link if it is one, and leaves it private. */
  async write(content: string | Buffer): Promise<void> {
    this.shell(REPLACE, await realpath(this.path).catch(() => this.path), content);
  }

  /** With a killed run's draft, and with its directory if that is then empty. */
  remove(): void {
    this.shell(`rm -f "$1" "$2"; rmdir "\${1%/*}" 2>/dev/null || :`, this.path);
  }

  private shell(script: string, path: string, input?: string | Buffer, maxBuffer?: number): Buffer {
    const { uid, gid, name } = this.user;
    const options = { uid, gid, input, cwd: '/', timeout: TIMEOUT_MS, ...(maxBuffer && { maxBuffer }) };
    const env = { PATH: process.env.PATH, LC_ALL: 'C' };
    const { status, stdout, stderr, error } = spawnSync('/bin/sh', ['-ec', script, 'sh', path, draftOf(path)], {
      ...options,
      env,
    });
    if (status === 0) return stdout;
    throw new SlipwayError(NOT_THE_USERS, `${name} cannot read or change ${this.path}.`, {
      evidence: String(stderr ?? '').trim() || error?.message,
      fix: `Make it and ${shellQuote(dirname(this.path))} belong to ${name}, then run the same command.`,
    });
  }
}

/** A symbolic link, or a directory that others may write, is not. */
async function isRootsAlone(path: string): Promise<boolean> {
  if (path !== dirname(path) && !(await isRootsAlone(dirname(path)))) return false;
  const status = await ifPresent(lstat(path));
  return !status || (status.uid === 0 && !status.isSymbolicLink() && (status.mode & 0o022) === 0);
}
