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

/** Verifies every file in the bundle against its digest, without writing anything. */
export async function verifyBundle(path: string, signal: AbortSignal): Promise<Bundle> {
  const found = await ifPresent(stat(path));
  if (found?.isFile()) return readArchive(path, BUNDLE, signal);
  throw usageError(
    'file-unreadable',
    `Cannot read the bundle ${path}: ${found ? 'it is not a regular file' : 'it does not exist'}.`,
    'Pass the file that `slipway bundle create` wrote.',
  );
}

export function requireArch({ arch }: Bundle, actual: string, host = 'this host'): void {
  if (arch === actual) return;
  throw usageError(
    'bundle-wrong-arch',
    `The bundle is for ${arch}, and ${host} is ${actual}. Nothing was changed.`,
    `Create a bundle with \`slipway bundle create --arch ${actual}\`.`,
  );
}

/** Selects the bundle's k3s version. It is an error if the user requested a different version. */
export function versionOf({ k3s }: Bundle, { kubernetesVersion: asked }: Overrides): Overrides {
  if (asked && !isVersionOf(k3s, asked)) {
    throw lacking(`k3s ${asked}, only ${k3s}`, 'Omit --kubernetes-version');
  }
  return { kubernetesVersion: k3s, k3sVersion: k3s };
}

export function lacking(what: string, otherwise: string): Error {
  return usageError(
    'bundle-lacks',
    `The bundle does not contain ${what}. Nothing was changed.`,
    `${otherwise}, or create a bundle with the settings of this run.`,
  );
}

/** Extracts only these files into `directory`. They are verified again, because the archive may have been replaced. */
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

/** Extracts the bundle's gzipped Slipway binary. The digest is that of the uncompressed binary. */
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
  // This file is added to the download cache under its URL.
  z.object({ ...listed, kind: z.literal('download'), address: z.url() }),
  // k3s's own archive of its system images.
  z.object({ ...listed, kind: z.literal('system-images') }),
  // An OCI archive of one image, with its manifest digest and the other digests by which a node may identify it.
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
  /** The platform of the Slipway binary in the bundle, such as `linux-x64`. */
  platform: z.string(),
  k3s: z.string().check(z.regex(REPORTED_VERSION)),
  helm: storedSetting('helmVersion'),
  kubectl: z.optional(storedSetting('kubectlVersion')),
  /** `release` is the version of the agent's chart, if the bundle contains the chart. */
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
        `The bundle was created by a newer Slipway (format ${format}). Nothing was changed.`,
        'Use the Slipway binary in the bundle: `tar -xzOf BUNDLE slipway.gz | gunzip >slipway; chmod +x slipway`.',
      ),
    ),
};

export const megabytes = (bytes: number): string => `${(bytes / 1e6).toFixed(1)} MB`;

export function describeBundle(bundle: Bundle): string[][] {
  return [
    ['Created', bundle.createdAt],
    ['CPU', bundle.arch],
    ['Slipway', `${bundle.slipway} for ${bundle.platform}`],
    ['k3s', bundle.k3s],
    ['Agent', bundle.agent?.image ?? 'none'],
    ['Components', bundle.components.join(', ') || 'none'],
    ['Apps', bundle.apps.join(', ') || 'none'],
    ['Size', `${megabytes(bundle.files.reduce((sum, { size }) => sum + size, 0))} in ${bundle.files.length} files`],
  ];
}
