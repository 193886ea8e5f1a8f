import { createHash } from 'node:crypto';
import { usageError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { readArchive, type Sink, textSink } from '../host/archive.ts';
import { BACKUP, type Backup, MEMBERS } from './format.ts';

/** k3s files the cluster's keys in the datastore under the start of the hash of the password that encrypts them. */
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

/** Reads all of it and writes nothing. */
export async function verifyBackup(path: string, signal: AbortSignal): Promise<VerifiedBackup> {
  const texts: Record<string, string> = {};
  const keys = new Set<string>();
  const backup = await readArchive(path, BACKUP, signal, (name) => {
    if (name.startsWith(`${MEMBERS.datastore}/`)) return keyFinder(keys);
    return name === MEMBERS.token || name === MEMBERS.ca
      ? textSink((text) => Object.assign(texts, { [name]: text }))
      : undefined;
  });
  const token = texts[MEMBERS.token]?.trim();
  if (backup.k3s) requireUsable(path, backup, token, keys);
  return { path, backup, token, ca: texts[MEMBERS.ca] };
}

function requireUsable(path: string, { files, k3s }: Backup, token: string | undefined, keys: Set<string>): void {
  const names = files.map(({ name }) => name);
  const datastore = names.filter((name) => name.startsWith(`${MEMBERS.datastore}/`));
  const hasVolumes = (k3s?.volumeFolders ?? []).every((_, index) => names.includes(MEMBERS.volumes(index)));
  if (!token || datastore.length === 0 || !hasVolumes) {
    throw usageError(
      'archive-damaged',
      `${path} is not a sound backup: it lacks k3s's token, its datastore or its volumes. Nothing was changed.`,
      'Use another backup.',
    );
  }
  const key = createHash('sha256').update(passwordOf(token)).digest('hex').slice(0, 12);
  // No key shows in a snapshot that k3s has compressed.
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
