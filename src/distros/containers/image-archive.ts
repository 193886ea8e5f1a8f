import { list } from 'tar';
import * as z from 'zod/mini';
import { codeOf, messageOf, usageError } from '../../engine/errors.ts';
import { fullImageName } from './node-image.ts';

const dockerManifest = z.array(z.object({ RepoTags: z.nullish(z.array(z.string())) }));
const ociIndex = z.object({
  manifests: z.array(z.object({ annotations: z.optional(z.record(z.string(), z.string())) })),
});
const HOW_TO_SAVE = 'Make it with `docker save --output FILE NAME:TAG`.';

/** The full names of the images in an archive of `docker save`, or in an OCI one. */
export async function imagesInArchive(file: string): Promise<string[]> {
  const chunks: Record<string, Buffer[]> = {};
  const json = (name: string): unknown => chunks[name] && JSON.parse(Buffer.concat(chunks[name]).toString());
  let names: (string | undefined)[];
  try {
    await list({
      file,
      strict: true,
      onReadEntry(entry) {
        const name = entry.path.replace(/^\.\//, '');
        if (name !== 'manifest.json' && name !== 'index.json') return;
        const parts: Buffer[] = [];
        chunks[name] = parts;
        entry.on('data', (part) => parts.push(part));
      },
    });
    const [docker, oci] = [dockerManifest.safeParse(json('manifest.json')), ociIndex.safeParse(json('index.json'))];
    if (!docker.data && !oci.data) throw new Error('it has neither a manifest.json nor an index.json');
    names = [
      ...(docker.data ?? []).flatMap(({ RepoTags }) => RepoTags ?? []),
      ...(oci.data?.manifests ?? []).map(({ annotations }) => annotations?.['io.containerd.image.name']),
    ];
  } catch (error) {
    const why = codeOf(error) === 'ENOENT' ? 'it does not exist' : messageOf(error);
    throw usageError('image-archive-invalid', `Cannot read ${file} as an image archive: ${why}.`, HOW_TO_SAVE);
  }
  const images = [...new Set(names.flatMap((name) => (name ? [fullImageName(name)] : [])))];
  if (images.length > 0) return images;
  throw usageError('image-archive-invalid', `No image in ${file} has a name, so no pod could use it.`, HOW_TO_SAVE);
}
