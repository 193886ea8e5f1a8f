import { readdir, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { create } from 'tar';
import { openCrane } from '../download/crane.ts';
import { pullFix } from '../download/registry.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/step.ts';
import type { Settings } from '../settings/table.ts';
import type { Bundle } from './format.ts';

export interface Pulled {
  file: string;
  /** Of the image's manifest for this CPU. */
  digest: string;
  /** Its configuration's digest, and the registry's for all CPUs, by which a node that pulled it knows it. */
  aliases: string[];
}

/** Gives a function that saves one image in `folder`, as an archive that containerd imports under that very name. */
export async function openPuller(
  arch: Bundle['arch'],
  folder: string,
  settings: Settings,
  activity: Activity,
): Promise<(image: string) => Promise<Pulled>> {
  const unavailable = (image: string, evidence: string): SlipwayError =>
    new SlipwayError('bundle-image-unavailable', `The image ${image} cannot be pulled for ${arch}.`, {
      evidence,
      fix: pullFix(
        image,
        'Check its name, --registry-mirror and --ca-file. For a private image, run `docker login` first.',
      ),
    });
  const pull = await openCrane({ arch, scratch: folder, unavailable }, settings, activity);

  return async (image) => {
    const { directory: layout, published, manifest, config } = await pull(image);
    const { mediaType, size, digest } = manifest;
    const named = { mediaType, size, digest, annotations: { 'io.containerd.image.name': image } };
    await writeFile(join(layout, 'index.json'), JSON.stringify({ schemaVersion: 2, manifests: [named] }));
    const blobs = (await readdir(join(layout, 'blobs/sha256'))).sort().map((name) => `blobs/sha256/${name}`);
    // The same image gives the same bytes, so a node that has it from an earlier bundle keeps its file.
    const file = `${layout}.tar`;
    await create({ file, cwd: layout, portable: true, mtime: new Date(0), jobs: 1, maxReadSize: 2 ** 18 }, [
      'oci-layout',
      'index.json',
      ...blobs,
    ]);
    await rm(layout, { recursive: true });
    return { file, digest, aliases: [config.digest, published].filter((each) => each !== digest) };
  };
}
