import { closeSync, openSync, readSync } from 'node:fs';
import { closest, distance } from 'fastest-levenshtein';
import { codeOf, messageOf, usageError } from '../engine/errors.ts';
import { freeMemory } from '../engine/memory.ts';

const MEGABYTE = 1_000_000;
export const LIMITS = { settingsBytes: MEGABYTE, manifestBytes: 64 * MEGABYTE, aliases: 100, depth: 100 } as const;

const UNREADABLE: Record<string, string> = {
  ENOENT: 'it does not exist',
  EISDIR: 'it is a directory',
  EACCES: 'this user may not read it',
};

/** Needs up to this are met without a look at the host, so that an ordinary file is never refused. */
const SMALL = 16 * MEGABYTE;
/** For the rest of the command, and for the pages of the binary itself. */
const RESERVE = 48 * MEGABYTE;
const PER_VALUE = 400;

/**
 * Gives a function that throws if the reading of `source` needs more bytes than were free when it began to need many.
 * The kernel would otherwise kill Slipway, with no word of why.
 */
export function memoryCheck(source: string): (needed: number) => void {
  let free: number | undefined;
  return (needed) => {
    if (needed <= SMALL) return;
    free ??= freeMemory();
    if (needed + RESERVE <= free) return;
    throw usageError(
      'file-too-large',
      `The ${source} is too large to read in the ${Math.round(free / MEGABYTE)} MB of memory that is free here.`,
      'Check that this is the file that you meant. If it is, split it up, or give Slipway more memory.',
    );
  };
}

/** The most that a parser of JSON or of plain YAML, with the checks after it, was measured to take. */
export function memoryToParse(bytes: Buffer): number {
  let needed = 4 * bytes.length;
  for (const sign of Buffer.from(',:-[{\n\r\\')) {
    for (let at = bytes.indexOf(sign); at >= 0; at = bytes.indexOf(sign, at + 1)) needed += PER_VALUE;
  }
  return needed;
}

/** A user's file as text, with no byte order mark and with Unix line ends. `what` names it in errors: "config file". */
export function readUserFile(path: string, what: string, maxBytes?: number): string {
  const bytes = readUserBytes(path, what, maxBytes);
  memoryCheck(`${what} ${path}`)(memoryToParse(bytes));
  return userText(bytes, path, what);
}

export function userText(bytes: Buffer, path: string, what: string): string {
  // One letter outside Latin-1 doubles the text, and other line ends make a second copy.
  memoryCheck(`${what} ${path}`)(4 * bytes.length);
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(bytes).replace(/\r\n?/g, '\n');
  } catch {
    throw usageError('file-unreadable', `The ${what} ${path} is not UTF-8 text.`, 'Save it again as UTF-8.');
  }
}

export function readUserBytes(path: string, what: string, maxBytes: number = LIMITS.settingsBytes): Buffer {
  let bytes: Buffer;
  try {
    bytes = readAtMost(path, maxBytes + 1);
  } catch (error) {
    throw usageError(
      'file-unreadable',
      `Cannot read the ${what} ${path}: ${UNREADABLE[codeOf(error) ?? ''] ?? messageOf(error)}.`,
      'Check the path and its permissions.',
    );
  }
  if (bytes.length > maxBytes) {
    throw usageError(
      'file-too-large',
      `The ${what} ${path} is over the limit of ${maxBytes / MEGABYTE} MB.`,
      'Check that this is the file that you meant.',
    );
  }
  return bytes;
}

/** A pipe or a device has no size to check beforehand. */
function readAtMost(path: string, limit: number): Buffer {
  const file = openSync(path, 'r');
  try {
    const buffer = Buffer.allocUnsafe(limit);
    let length = 0;
    for (let read = 1; read > 0 && length < limit; length += read)
      read = readSync(file, buffer, length, limit - length, null);
    return buffer.subarray(0, length);
  } finally {
    closeSync(file);
  }
}

/**
 * Where relative paths start. For a directory that was deleted it is a name that leads nowhere, since Bun would take
 * them from the binary's own directory.
 */
export function workingDirectory(): string {
  try {
    return process.cwd();
  } catch {
    const name = `${process.env.PWD ?? '/working directory'} (deleted)`;
    // Libraries ask for it too, some as they load.
    process.cwd = () => name;
    return name;
  }
}

/** A value as it was meant: without the spaces, line ends and quotes that come along when it is pasted. */
export function unwrap(text: string): string {
  const trimmed = text.trim();
  return /^(["'`]).*\1$|^[“‘].*[”’]$/s.test(trimmed) ? trimmed.slice(1, -1).trim() : trimmed;
}

/** " Did you mean …?" when one of the known words is near or begins with it, else nothing. */
export function suggest(word: string, known: readonly string[]): string {
  if (known.length === 0) return '';
  const [typed, lowered] = [word.toLowerCase(), known.map((each) => each.toLowerCase())];
  const nearest = closest(typed, lowered);
  const isNear = distance(typed, nearest) <= Math.max(2, word.length / 3);
  const meant = isNear
    ? [lowered.indexOf(nearest)]
    : lowered.flatMap((each, at) => (each.startsWith(`${typed}-`) ? at : []));
  return meant.length > 0 ? ` Did you mean ${meant.map((at) => known[at]).join(' or ')}?` : '';
}
