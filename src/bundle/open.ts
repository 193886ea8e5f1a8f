import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import * as z from 'zod/mini';
import { isVersionOf } from '../download/versions.ts';
import { usageError } from '../engine/errors.ts';
import { parseVersioned } from '../engine/stored.ts';
import { type ArchiveKind, readArchive, unpackInto } from '../host/archive.ts';
import { removeTree } from '../host/delete.ts';
import { ifPresent } from '../host/files.ts';
import { cacheDirectory } from '../host/paths.ts';
import { REPORTED_VERSION } from '../settings/parsers.ts';
import type { Overrides } from '../settings/resolve.ts';
import { storedSetting } from '../settings/stored.ts';

/** Reads all of it against its digests, writing nothing. */
export async function verifyBundle(path: string, signal: AbortSignal): Promise<Bundle> {
  const found = await ifPresent(stat(path));
  if (found?.isFile()) return readArchive(path, BUNDLE, signal);
  throw usageError(
    'file-unreadable',
    `Cannot read the bundle ${path}: ${found ? 'it is not a plain file' : 'it does not exist'}.`,
    'Give the file that `slipway bundle create` wrote.',
  );
}

export function requireArch({ arch }: Bundle, actual: string, host = 'this host'): void {
  if (arch === actual) return;
  throw usageError(
    'bundle-wrong-arch',
    `The bundle is for ${arch}, and ${host} is ${actual}. Nothing was changed.`,
    `Make one with \`slipway bundle create --arch ${actual}\`.`,
  );
}

/** The bundle's k3s, unless the user insists on another. */
export function versionOf({ k3s }: Bundle, { kubernetesVersion: asked }: Overrides): Overrides {
  if (asked && !isVersionOf(k3s, asked)) {
    throw lacking(`k3s ${asked}, only ${k3s}`, 'Leave --kubernetes-version out');
  }
  return { kubernetesVersion: k3s, k3sVersion: k3s };
}

export function lacking(what: string, otherwise: string): Error {
  return usageError(
    'bundle-lacks',
    `The bundle does not hold ${what}. Nothing was changed.`,
    `${otherwise}, or make a bundle with the settings of this run.`,
  );
}

/** Fills `directory` with just these files, verified again since the archive may have been replaced meanwhile. */
export async function unpack(
  path: string,
  bundle: Bundle,
  files: BundleFile[],
  directory: string,
  signal: AbortSignal,
): Promise<void> {
  const empty = (): Promise<void> => removeTree(directory, 'own');
  const sinkFor = unpackInto(directory);
  await empty();
  try {
    const read = await readArchive(path, BUNDLE, signal, (name) =>
      files.some((file) => file.name === name) ? sinkFor(name) : undefined,
    );
    if (isDeepStrictEqual(read, bundle)) return;
    throw usageError('bundle-changed', `${path} was replaced while it was in use.`, 'Run the same command again.');
  } catch (error) {
    await empty();
    throw error;
  }
}

/** The bundle's Slipway: a gzipped file, and the digest of what it unpacks to. */
export async function programIn(
  path: string,
  bundle: Bundle,
  signal: AbortSignal,
): Promise<{ path: string; sha256: string }> {
  const [program] = filesOf(bundle, 'program');
  if (!program) throw lacking('Slipway itself', 'Set SLIPWAY_RELEASE_URL');
  const directory = join(cacheDirectory(), 'bundle-program');
  await unpack(path, bundle, [program], directory, signal);
  return { path: join(directory, program.name), sha256: program.unpackedSha256 };
}

export const BUNDLE_FORMAT = 1;

const sha256 = z.string().check(z.regex(/^[0-9a-f]{64}$/));
const listed = { name: z.string(), size: z.number(), sha256 };

const file = z.discriminatedUnion('kind', [
  // Slipway itself, gzipped.
  z.object({ ...listed, kind: z.literal('program'), unpackedSha256: sha256 }),
  // It stands in for its address in the download cache.
  z.object({ ...listed, kind: z.literal('download'), address: z.url() }),
  // k3s's own archive of its system images.
  z.object({ ...listed, kind: z.literal('system-images') }),
  // An OCI archive of one image, with the digest of its manifest, and the others by which a node may name it.
  z.object({
    ...listed,
    kind: z.literal('image'),
    image: z.string(),
    digest: z.string(),
    aliases: z._default(z.array(z.string()), []),
  }),
]);

const manifest = z.object({
  format: z.literal(BUNDLE_FORMAT),
  slipway: z.string(),
  createdAt: z.string(),
  arch: z.enum(['amd64', 'arm64']),
  /** Which build of Slipway it holds: `linux-x64`. */
  platform: z.string(),
  k3s: z.string().check(z.regex(REPORTED_VERSION)),
  helm: storedSetting('helmVersion'),
  kubectl: z.optional(storedSetting('kubectlVersion')),
  /** `release` is that of its chart, when the bundle holds one. */
  agent: z.optional(
    z.object({ image: storedSetting('agentImage'), release: z.optional(storedSetting('agentRelease')) }),
  ),
  components: z.array(z.string()),
  apps: z.array(z.string()),
  files: z.array(file),
});

export type Bundle = z.infer<typeof manifest>;
export type BundleFile = Bundle['files'][number];

export function filesOf<Kind extends BundleFile['kind']>(
  { files }: Bundle,
  ...kinds: Kind[]
): Extract<BundleFile, { kind: Kind }>[] {
  return files.filter((each): each is Extract<BundleFile, { kind: Kind }> => kinds.includes(each.kind as Kind));
}

export const BUNDLE: ArchiveKind<Bundle> = {
  what: 'bundle',
  manifestName: 'bundle.json',
  parse: (text) =>
    parseVersioned(text, manifest, BUNDLE_FORMAT, (format) =>
      usageError(
        'bundle-too-new',
        `The bundle was made by a newer Slipway (format ${format}). Nothing was changed.`,
        'Use the Slipway that it holds: `tar -xzOf BUNDLE slipway.gz | gunzip >slipway; chmod +x slipway`.',
      ),
    ),
};

export const megabytes = (bytes: number): string => `${(bytes / 1e6).toFixed(1)} MB`;

export function describeBundle(bundle: Bundle): string[][] {
  return [
    ['Made', bundle.createdAt],
    ['CPU', bundle.arch],
    ['Slipway', `${bundle.slipway} for ${bundle.platform}`],
    ['k3s', bundle.k3s],
    ['Agent', bundle.agent?.image ?? 'none'],
    ['Components', bundle.components.join(', ') || 'none'],
    ['Apps', bundle.apps.join(', ') || 'none'],
    ['Size', `${megabytes(bundle.files.reduce((sum, { size }) => sum + size, 0))} in ${bundle.files.length} files`],
  ];
}
