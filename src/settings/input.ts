import { closeSync, fstatSync, openSync, readSync } from 'node:fs';
import { closest, distance } from 'fastest-levenshtein';
import { codeOf, messageOf, usageError } from '../engine/errors.ts';
import { freeMemory } from '../engine/memory.ts';

const MEGABYTE = 1_000_000;
export const LIMITS = { settingsBytes: MEGABYTE, manifestBytes: 64 * MEGABYTE, aliases: 100, depth: 100 } as const;

const UNREADABLE: Record<string, string> = {
  ENOENT: 'it does not exist',
  EISDIR: 'it is a directory',
  EACCES: 'this user has no permission to read it',
};

/** Up to this amount, free memory is not checked, so that a file of normal size is never rejected. */
const SMALL = 16 * MEGABYTE;
/** Memory that is reserved for the rest of the command and for the pages of the binary itself. */
const RESERVE = 48 * MEGABYTE;
const PER_VALUE = 400;
const SPARE_BYTES = 1024;

/**
 * Returns a function that throws if reading `source` needs more memory than was free when it first needed more than
 * SMALL. Without this check, the kernel's OOM killer would stop Slipway with no explanation.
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
      'Check that this is the file that you meant. If it is, split it into smaller files, or give Slipway more memory.',
    );
  };
}

/** An upper bound, from measurements, of the memory needed to parse and validate JSON or plain YAML. */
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
  // One character outside Latin-1 doubles the size of the string, and converting line endings creates a second copy.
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

/**
 * The size of a pipe or a device cannot be checked before it is read. The buffer grows as needed, because a large one
 * starts a garbage collection even if it stays empty.
 */
function readAtMost(path: string, limit: number): Buffer {
  const file = openSync(path, 'r');
  try {
    let buffer = Buffer.allocUnsafe(Math.min(limit, fstatSync(file).size + SPARE_BYTES));
    let length = 0;
    for (let read = 1; read > 0 && length < limit; length += read) {
      if (length === buffer.length) {
        const larger = Buffer.allocUnsafe(Math.min(limit, length * 4));
        buffer.copy(larger);
        buffer = larger;
      }
      read = readSync(file, buffer, length, buffer.length - length, null);
    }
    return buffer.subarray(0, length);
  } finally {
    closeSync(file);
  }
}

/**
 * The base directory for relative paths. If it was deleted, this returns a path that does not exist, because Bun would
 * otherwise resolve relative paths from the directory of the binary.
 */
export function workingDirectory(): string {
  try {
    return process.cwd();
  } catch {
    const name = `${process.env.PWD ?? '/working directory'} (deleted)`;
    // Libraries also call `process.cwd`, some of them while they load.
    process.cwd = () => name;
    return name;
  }
}

/** Removes the surrounding whitespace and quotes that are often pasted together with a value. */
export function unwrap(text: string): string {
  const trimmed = text.trim();
  return /^(["'`]).*\1$|^[“‘].*[”’]$/s.test(trimmed) ? trimmed.slice(1, -1).trim() : trimmed;
}

/** Returns " Did you mean …?" if a known word is similar to `word` or begins with it, and otherwise an empty string. */
export function suggest(word: string, known: readonly string[]): string {
  if (known.length === 0) return '';
  const [typed, lowered] = [word.toLowerCase(), known.map((each) => each.toLowerCase())];
  const least = distance(typed, closest(typed, lowered));
  const isNear = least <= Math.max(2, word.length / 3);
  const isMeant = (each: string): boolean => (isNear ? distance(typed, each) === least : each.startsWith(`${typed}-`));
  const meant = lowered.flatMap((each, at) => (isMeant(each) && lowered.indexOf(each) === at ? at : []));
  return meant.length > 0 ? ` Did you mean ${meant.map((at) => known[at]).join(' or ')}?` : '';
}
