import * as z from 'zod/mini';
import { usageError } from '../engine/errors.ts';
import { parseVersioned } from '../engine/stored.ts';
import type { ArchiveKind } from '../host/archive.ts';

export const BUNDLE_FORMAT = 1;

const sha256 = z.string().check(z.regex(/^[0-9a-f]{64}$/));
const release = z.string().check(z.regex(/^v\d[\w.+-]+$/));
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
  k3s: release,
  helm: release,
  kubectl: z.optional(release),
  /** `release` is that of its chart, when the bundle holds one. */
  agent: z.optional(z.object({ image: z.string(), release: z.optional(z.string()) })),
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
