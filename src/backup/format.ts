import * as z from 'zod/mini';
import { usageError } from '../engine/errors.ts';
import { parseVersioned } from '../engine/stored.ts';
import type { ArchiveKind } from '../host/archive.ts';

export const BACKUP_FORMAT = 1;

/** The members' names. Each is there only if the manifest lists it. */
export const MEMBERS = {
  manifest: 'backup.json',
  token: 'k3s/token',
  nodePassword: 'k3s/node-password',
  registries: 'k3s/registries.yaml',
  ca: 'ca.crt',
  /** A folder: SQLite's files, or one etcd snapshot. */
  datastore: 'k3s/datastore',
  volumes: (index: number): string => `volumes/${index}.tar`,
} as const;

const absolutePath = z.string().check(z.regex(/^(\/(?!\.\.?(\/|$))[^/]+)+$/));

const k3s = z.object({
  version: z.string().check(z.regex(/^v\d[\w.+-]+$/)),
  datastore: z.enum(['sqlite', 'etcd']),
  /** What k3s ran with, by flag name. */
  options: z.record(z.string(), z.array(z.string())),
  /** The folders whose contents are in `volumes/N.tar`. Left out when volumes were not asked for. */
  volumeFolders: z.optional(z.array(absolutePath)),
});

const manifest = z.object({
  format: z.literal(BACKUP_FORMAT),
  slipway: z.string(),
  createdAt: z.string(),
  cluster: z.object({ type: z.string(), name: z.string() }),
  settings: z.record(z.string(), z.json()),
  identity: z.optional(z.object({ namespace: z.string(), data: z.record(z.string(), z.string()) })),
  /** Left out for a cluster whose datastore is not Slipway's to copy. */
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
