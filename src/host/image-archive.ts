import { createHash } from 'node:crypto';
import * as z from 'zod/mini';
import { codeOf, messageOf, usageError } from '../engine/errors.ts';
import { fullImageName } from './image-name.ts';

/** Manifests and image configs are a few kilobytes. Larger files are layers, which are not needed here. */
const SMALL_BYTES = 256_000;
const HOW_TO_SAVE = 'Create it with `docker save --output FILE NAME:TAG`.';

const dockerManifest = z.array(z.object({ Config: z.string(), RepoTags: z.nullish(z.array(z.string())) }));
const ociIndex = z.object({
  manifests: z.array(z.object({ annotations: z.optional(z.record(z.string(), z.string())) })),
});

export interface Archive {
  file: string;
  /** The ID and the architecture are known for an archive that has a manifest.json. */
  images: { name: string; id?: string; architecture?: string }[];
}

/** Lists the named images in a `docker save` archive or an OCI archive. */
export async function readImageArchive(file: string, what = file): Promise<Archive> {
  const images = await smallFilesIn(file)
    .then(imagesAmong)
    .catch((error) => {
      const why = codeOf(error) === 'ENOENT' ? 'it does not exist' : messageOf(error);
      throw usageError('image-archive-invalid', `Cannot read ${what} as an image archive: ${why}.`, HOW_TO_SAVE);
    });
  if (images.length > 0) return { file, images };
  throw usageError('image-archive-invalid', `No image in ${what} has a name, so no pod could use it.`, HOW_TO_SAVE);
}

async function smallFilesIn(file: string): Promise<Map<string, Buffer[]>> {
  const { list } = await import('tar');
  const files = new Map<string, Buffer[]>();
  await list({
    file,
    strict: true,
    onReadEntry(entry) {
      if (entry.size > SMALL_BYTES) return;
      const parts: Buffer[] = [];
      files.set(entry.path.replace(/^\.\//, ''), parts);
      entry.on('data', (part) => parts.push(part));
    },
  });
  return files;
}

function imagesAmong(files: Map<string, Buffer[]>): Archive['images'] {
  const bytes = (path: string): Buffer => Buffer.concat(files.get(path) ?? []);
  const json = (path: string): { architecture?: string } | null => JSON.parse(bytes(path).toString() || 'null');
  const [docker, oci] = [dockerManifest.safeParse(json('manifest.json')), ociIndex.safeParse(json('index.json'))];
  if (!docker.data && !oci.data) throw new Error('it has neither a manifest.json nor an index.json');
  const listed = (oci.data?.manifests ?? []).flatMap(
    ({ annotations }) => annotations?.['io.containerd.image.name'] ?? [],
  );
  const described = (docker.data ?? []).flatMap(({ Config, RepoTags }) => {
    const id = files.has(Config) ? `sha256:${createHash('sha256').update(bytes(Config)).digest('hex')}` : undefined;
    return (RepoTags ?? []).map((tag) => ({ name: fullImageName(tag), id, architecture: json(Config)?.architecture }));
  });
  const all = [...listed.map((name) => ({ name: fullImageName(name) })), ...described];
  return [...new Map(all.map((image) => [image.name, image])).values()];
}
