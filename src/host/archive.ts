import { createHash } from 'node:crypto';
import {
  closeSync,
  createReadStream,
  createWriteStream,
  mkdirSync,
  openSync,
  type Stats,
  writeFileSync,
} from 'node:fs';
import { chown, rename, stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { addAbortSignal, type Writable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { createGunzip, createGzip } from 'node:zlib';
import { Header, Parser, Pax, type ReadEntry } from 'tar';
import { codeOf, messageOf, SlipwayError, usageError } from '../engine/errors.ts';
import { isPathName } from '../engine/stored.ts';
import { timeStamp } from '../engine/values.ts';
import { memoryCheck, memoryToParse, workingDirectory } from '../settings/input.ts';
import { PIPE, REMOTE_PLACE } from '../settings/parsers.ts';
import type { Settings } from '../settings/table.ts';
import type { User } from './facts/types.ts';
import { notePartial, partialOf, removePartial } from './partial.ts';
import { userBehindRoot } from './user.ts';
import { UsersFile } from './users-files.ts';
import { badOutput, requireWritable } from './writable.ts';

const BLOCK = 512;
const MIB = 1024 * 1024;
/** The size limit for the manifest and any other member that is read into memory. */
const LARGEST_TEXT = 16 * MIB;
/** Headers and padding are smaller than this, both between two members and after the last one. */
const LARGEST_GAP = 2 * MIB;
/** The magic bytes of gzip and zstd. The tar parser would also decompress these, all at once in memory. */
const COMPRESSED = /^(1f8b|28b52ffd)/;

/** A regular file in an archive. Its content is a text, or a file that does not change while the archive is written. */
export type Member = { name: string; text: string } | { name: string; file: string };

export interface MemberDigest {
  name: string;
  size: number;
  sha256: string;
}

/** Receives a member's bytes as they are read. They are not verified until `readArchive` has returned. */
export interface Sink {
  /** The size of the largest member that the sink accepts. */
  limit?: number;
  write(bytes: Buffer): void;
  close?(): void;
}

/** How one kind of archive is read. Its first member is a manifest that lists all the others. */
export interface ArchiveKind<Manifest extends { files: MemberDigest[] }> {
  /** The name for error messages, such as "backup". */
  what: string;
  manifestName: string;
  /** Returns undefined for a manifest that is not of this kind. */
  parse(text: string): Manifest | undefined;
}

export async function listMembers(members: Member[], signal: AbortSignal): Promise<MemberDigest[]> {
  const listed: MemberDigest[] = [];
  for (const member of members) {
    const hash = createHash('sha256');
    let size = 0;
    for await (const bytes of bytesOf(member)) {
      signal.throwIfAborted();
      hash.update(bytes);
      size += bytes.length;
    }
    listed.push({ name: member.name, size, sha256: hash.digest('hex') });
  }
  return listed;
}

interface Writing {
  signal: AbortSignal;
  /**
   * The user on whose behalf root writes the archive. If that user can change the path, the file is written as that
   * user.
   */
  owner?: User;
  level?: number;
  /** Validates the temporary file before it is renamed, and throws if it is invalid. */
  check?(written: string): Promise<unknown>;
}

/** Streams a private .tar.gz to a temporary file, and renames it when it is complete. */
export async function writeArchive(
  path: string,
  members: Member[],
  { signal, owner, level, check }: Writing,
): Promise<void> {
  const partial = partialOf(path);
  const fill = (output: Writable): Promise<void> =>
    pipeline(blocksOf(members), createGzip({ level }), output, { signal });
  await removePartial(path, owner);
  const theirs = owner && UsersFile.at(partial, owner);
  const dropNote = notePartial(path, owner);
  try {
    await (theirs?.create(fill) ?? fill(createWriteStream(partial, { flags: 'wx', mode: 0o600, flush: true })));
    await check?.(partial);
    if (theirs) return theirs.rename(path);
    if (owner) await chown(partial, owner.uid, owner.gid);
    await rename(partial, path);
  } finally {
    await removePartial(path, owner);
    dropNote();
  }
}

/** Reads a whole archive, and throws unless it contains exactly the files in its manifest, with the listed digests. */
export async function readArchive<Manifest extends { files: MemberDigest[] }>(
  path: string,
  kind: ArchiveKind<Manifest>,
  signal: AbortSignal,
  sinkFor: (name: string) => Sink | undefined = () => undefined,
): Promise<Manifest> {
  const damaged = (problem: string): SlipwayError =>
    usageError(
      'archive-damaged',
      `${path} is not a valid ${kind.what}: ${problem}. Nothing was changed.`,
      'Copy it again from where it was created, or use another file.',
    );
  let manifest: Manifest | undefined;
  const awaited = new Map<string, MemberDigest>();

  const manifestSink = (): Sink =>
    memorySink((bytes) => {
      // Validation allocates an error for each missing field of each invalid value, so the estimate is doubled.
      memoryCheck(`${kind.manifestName} in ${path}`)(2 * memoryToParse(bytes));
      manifest = kind.parse(bytes.toString());
      if (!manifest) throw damaged(`its ${kind.manifestName} cannot be read`);
      for (const file of manifest.files) awaited.set(file.name, file);
      const isWithinFile = (name: string): boolean =>
        [...name.matchAll(/\//g)].some(({ index }) => awaited.has(name.slice(0, index)));
      const odd = manifest.files.find(({ name }) => !isPathName(name) || isWithinFile(name));
      if (odd) throw damaged(`${JSON.stringify(odd.name)} is not a valid file name`);
    });
  const checkedSink = ({ name, sha256 }: MemberDigest): Sink => {
    const [hash, sink] = [createHash('sha256'), sinkFor(name)];
    return {
      limit: sink?.limit,
      write(bytes) {
        hash.update(bytes);
        sink?.write(bytes);
      },
      close() {
        sink?.close?.();
        if (hash.digest('hex') !== sha256) throw damaged(`${name} does not match its digest`);
        awaited.delete(name);
      },
    };
  };
  const admit = ({ path: name, type, size }: ReadEntry): Sink => {
    if (name.split('/').some((part) => ['', '.', '..'].includes(part)) && type !== 'Directory')
      throw damaged(`the path ${JSON.stringify(name)} points outside the archive`);
    if (type !== 'File') throw damaged(`${JSON.stringify(name)} is not a regular file`);
    if (!manifest && name === kind.manifestName) return manifestSink();
    if (!manifest) throw damaged(`it does not begin with ${kind.manifestName}`);
    const listed = awaited.get(name);
    if (!listed) throw damaged(`${JSON.stringify(name)} is not in its manifest, or appears twice`);
    if (listed.size !== size) throw damaged(`${name} does not have its listed size`);
    return checkedSink(listed);
  };

  try {
    await readMembers(path, admit, damaged, signal);
  } catch (error) {
    if (!(error instanceof SlipwayError) && /^(Z|TAR)_/.test(codeOf(error) ?? '')) throw damaged(messageOf(error));
    throw error;
  }
  if (!manifest) throw damaged('it is empty');
  const [missing] = awaited.keys();
  if (missing) throw damaged(`${missing} is missing`);
  return manifest;
}

/** Passes each member to its sink. It fails on too much data outside the members, because gzip can hide any amount. */
async function readMembers(
  path: string,
  admit: (entry: ReadEntry) => Sink,
  damaged: (problem: string) => Error,
  signal: AbortSignal,
): Promise<void> {
  let [gap, start, hasEnded] = [0, '', false];
  // The parser calls these callbacks inside `write`, so an error from them ends the loop below and no data accumulates.
  const parser = new Parser({
    strict: true,
    onReadEntry(entry) {
      const sink = admit(entry);
      if (entry.size > (sink.limit ?? entry.size)) throw damaged(`${entry.path} is too large`);
      gap = -entry.size;
      entry.on('end', () => sink.close?.()).on('data', (bytes) => sink.write(bytes));
    },
  }).on('eof', () => {
    hasEnded = true;
  });
  // `pipeline` is not used, because it reports an abort when the gzip stream ends before the file, as in a zero-padded
  // copy.
  const [file, unpacked] = [createReadStream(path), createGunzip()];
  file.on('error', (error) => unpacked.destroy(error)).pipe(unpacked);
  try {
    for await (const bytes of addAbortSignal(signal, unpacked) as AsyncIterable<Buffer>) {
      if (start.length < 8) start += bytes.toString('hex', 0, 4);
      if (COMPRESSED.test(start)) throw damaged('it was compressed twice');
      // The parser would buffer all data after the end-of-archive marker. That data is still read, because the gzip
      // checksum is last.
      if (!hasEnded) parser.write(bytes);
      gap += bytes.length;
      if (gap > LARGEST_GAP) throw damaged('it has megabytes of data that belong to no file');
    }
    parser.end();
  } finally {
    file.destroy();
  }
}

export function memorySink(take: (bytes: Buffer) => void): Sink {
  const parts: Buffer[] = [];
  return { limit: LARGEST_TEXT, write: (bytes) => void parts.push(bytes), close: () => take(Buffer.concat(parts)) };
}

/** For `readArchive`: unpacks into a directory, as private files. */
export function unpackInto(directory: string): (name: string) => Sink {
  return (name) => {
    const path = join(directory, name);
    mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
    const descriptor = openSync(path, 'wx', 0o600);
    return { write: (bytes) => writeFileSync(descriptor, bytes), close: () => closeSync(descriptor) };
  };
}

function bytesOf(member: Member): Iterable<Buffer> | AsyncIterable<Buffer> {
  return 'text' in member ? [Buffer.from(member.text)] : createReadStream(member.file);
}

async function* blocksOf(members: Member[]): AsyncGenerator<Buffer> {
  for (const member of members) {
    const size = 'text' in member ? Buffer.byteLength(member.text) : Bun.file(member.file).size;
    const fields = { path: member.name, size, mode: 0o600, mtime: new Date(), type: 'File' as const };
    const block = Buffer.alloc(BLOCK);
    const needsPax = new Header(fields).encode(block);
    if (needsPax) yield new Pax(fields).encode();
    yield block;
    yield* bytesOf(member);
    yield Buffer.alloc((BLOCK - (size % BLOCK)) % BLOCK);
  }
  yield Buffer.alloc(2 * BLOCK);
}

/** Returns the output path of an archive and its owner, which under sudo is the invoking user. This creates nothing. */
export async function outputFile({ output, force }: Settings, what: string): Promise<{ path: string; owner?: User }> {
  if (output === PIPE)
    throw badOutput('Only a backup can be written to standard output.', 'Pass a file path to --output.');
  if (output && REMOTE_PLACE.test(output)) {
    const repository =
      'To back up to another machine, pass --repository s3:https://HOST/BUCKET or --repository sftp:USER@HOST:/PATH, or pipe `--output -` to another command.';
    throw badOutput(
      `--output takes a path on this host, but it is ${output}.`,
      what === 'backup' ? repository : undefined,
    );
  }
  const given = output ?? workingDirectory();
  const found = (path: string): Promise<Stats | undefined> => stat(path).catch(() => undefined);
  const isDirectory = !output || output.endsWith('/') || (await found(given))?.isDirectory();
  const path = isDirectory ? join(given, `slipway-${what}-${timeStamp()}.tar.gz`) : given;
  const owner = userBehindRoot();
  // `diagnostics` becomes root only after this check, if it can, and then repeats the check as root.
  await requireWritable(path, partialOf(path), { owner, mayBecomeRoot: what === 'diagnostics' });
  const there = await found(path);
  if (there && !there.isFile()) throw badOutput(`${path} is not a regular file.`);
  if (there && !force) throw badOutput(`${path} already exists.`, 'Pass another --output, or --force to replace it.');
  return { path, owner };
}
