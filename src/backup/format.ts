import { createHash } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import * as z from 'zod/mini';
import { usageError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { parseVersioned, storedPath } from '../engine/stored.ts';
import { type ArchiveKind, memorySink, readArchive, type Sink, unpackInto } from '../host/archive.ts';
import { REPORTED_VERSION } from '../settings/parsers.ts';
import { storedSettings } from '../settings/stored.ts';

export const BACKUP_FORMAT = 1;

/** The names of the archive's members. A member exists only if the manifest lists it. */
export const MEMBERS = {
  manifest: 'backup.json',
  token: 'k3s/token',
  nodePassword: 'k3s/node-password',
  registries: 'k3s/registries.yaml',
  ca: 'ca.crt',
  /** A directory: SQLite's files, or one etcd snapshot. */
  datastore: 'k3s/datastore',
  volumes: (index: number): string => `volumes/${index}.tar`,
} as const;

export const absolutePath = storedPath.check(z.regex(/^(\/(?!\.\.?(\/|$))[^/]+)+$/));

const k3s = z.object({
  version: z.string().check(z.regex(REPORTED_VERSION)),
  datastore: z.enum(['sqlite', 'etcd']),
  /** The options that k3s ran with, by flag name. */
  options: z.record(z.string(), z.array(z.string())),
  /** The directories whose contents are in `volumes/N.tar`. Not set if volumes were not requested. */
  volumeFolders: z.optional(z.array(absolutePath)),
});

const manifest = z.object({
  format: z.literal(BACKUP_FORMAT),
  slipway: z.string(),
  createdAt: z.string(),
  cluster: z.object({ type: z.string(), name: z.string() }),
  settings: storedSettings,
  identity: z.optional(z.object({ namespace: z.string(), data: z.record(z.string(), z.string()) })),
  /** Not set for a cluster whose datastore Slipway cannot back up. */
  k3s: z.optional(k3s),
  files: z.array(z.object({ name: z.string(), size: z.number(), sha256: z.string() })),
});

export type Backup = z.infer<typeof manifest>;
export type K3sBackup = z.infer<typeof k3s>;

export const BACKUP: ArchiveKind<Backup> = {
  what: 'backup',
  manifestName: MEMBERS.manifest,
  parse: (text) =>
    parseVersioned(text, manifest, BACKUP_FORMAT, (format) =>
      usageError(
        'backup-too-new',
        `The backup was written by a newer Slipway (format ${format}). Nothing was changed.`,
        'Install the newest Slipway and run the same command.',
      ),
    ),
};

/** k3s stores the cluster's keys in the datastore under a prefix of the hash of the password that encrypts them. */
const BOOTSTRAP_KEY = /\/bootstrap\/([0-9a-f]{12})/g;
const KEY_LENGTH = '/bootstrap/'.length + 12;

export interface VerifiedBackup {
  path: string;
  backup: Backup;
  /** k3s's server token. */
  token?: string;
  ca?: string;
}

export function passwordOf(token: string): string {
  return secret(token.trim().replace(/^K10\w*::[^:]*:/, ''));
}

export function caHashOf(token: string | undefined): string | undefined {
  return /^K10(\w+)::/.exec(token ?? '')?.[1];
}

/** Reads the whole archive and writes nothing. */
export async function verifyBackup(path: string, signal: AbortSignal): Promise<VerifiedBackup> {
  const texts: Record<string, string> = {};
  const keys = new Set<string>();
  const backup = await readArchive(path, BACKUP, signal, (name) => {
    if (name.startsWith(`${MEMBERS.datastore}/`)) return keyFinder(keys);
    return name === MEMBERS.token || name === MEMBERS.ca
      ? memorySink((bytes) => Object.assign(texts, { [name]: bytes.toString() }))
      : undefined;
  });
  const token = texts[MEMBERS.token]?.trim();
  if (backup.k3s) requireUsable(path, backup, token, keys);
  return { path, backup, token, ca: texts[MEMBERS.ca] };
}

/**
 * The file's owner can change it after it was verified, so it must still have the same manifest, and thus the same
 * digests.
 */
export async function unpackBackup({ path, backup }: VerifiedBackup, into: string, signal: AbortSignal): Promise<void> {
  const parse = (text: string): Backup => {
    if (isDeepStrictEqual(BACKUP.parse(text), backup)) return backup;
    throw usageError(
      'archive-damaged',
      `${path} has changed since it was verified. Nothing was restored.`,
      'Wait until nothing writes to it, then run the same command.',
    );
  };
  await readArchive(path, { ...BACKUP, parse }, signal, unpackInto(into));
}

function requireUsable(path: string, { files, k3s }: Backup, token: string | undefined, keys: Set<string>): void {
  const names = files.map(({ name }) => name);
  const datastore = names.filter((name) => name.startsWith(`${MEMBERS.datastore}/`));
  const hasVolumes = (k3s?.volumeFolders ?? []).every((_, index) => names.includes(MEMBERS.volumes(index)));
  const isSqlite = datastore.includes(`${MEMBERS.datastore}/state.db`);
  const hasDatastore = datastore.length > 0 && isSqlite === (k3s?.datastore === 'sqlite');
  if (!token || !hasDatastore || !hasVolumes) {
    throw usageError(
      'archive-damaged',
      `${path} is not a valid backup: it does not contain k3s's token, its datastore or its volumes. Nothing was changed.`,
      'Use another backup.',
    );
  }
  const key = createHash('sha256').update(passwordOf(token)).digest('hex').slice(0, 12);
  // No key can be found in a snapshot that k3s has compressed.
  if (keys.size === 0 || keys.has(key)) return;
  throw usageError(
    'backup-token-mismatch',
    `The token in ${path} is not the one that its datastore is encrypted with. Nothing was changed.`,
    'Use another backup: k3s cannot start from this one.',
  );
}

function keyFinder(keys: Set<string>): Sink {
  let tail = '';
  return {
    write(bytes) {
      const text = tail + bytes.toString('latin1');
      for (const [, key = ''] of text.matchAll(BOOTSTRAP_KEY)) keys.add(key);
      tail = text.slice(-KEY_LENGTH);
    },
  };
}
