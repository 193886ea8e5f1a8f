import { lstat } from 'node:fs/promises';
import { join } from 'node:path';
import { extract } from 'tar';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/step.ts';
import { ifPresent, inScratchFolder, makeFolder } from '../host/files.ts';
import { fullImageName } from '../host/image-archive.ts';
import { cacheFolder } from '../host/paths.ts';
import { thisArch } from '../host/platform.ts';
import type { Settings } from '../settings/table.ts';
import { cachePath, isIntact } from './cache.ts';
import { openCrane } from './crane.ts';
import { seedCache, sha256OfFile } from './download.ts';
import { pullFix } from './registry.ts';

export interface ImageFile {
  image: string;
  /** Absolute, in the image. */
  path: string;
  /** Asks again what the tag means. Otherwise the file that it last gave will do. */
  refresh: boolean;
}

/** The path in the cache of one file out of an image for this CPU. It needs no container runtime. */
export async function fileFromImage(
  { image, path, refresh }: ImageFile,
  settings: Settings,
  activity: Activity,
): Promise<string> {
  const address = `oci://${fullImageName(image)}${path}`;
  if (!refresh && (await isIntact(cachePath(address)))) return cachePath(address);

  const pullAndUnpack = async (scratch: string): Promise<string> => {
    const pull = await openCrane({ arch: thisArch(), scratch, unavailable }, settings, activity);
    const { layers } = await pull(image);
    const filter = (member: string): boolean => join('/', member) === path;
    // Lowest first, so that the topmost copy wins.
    for (const file of layers) await extract({ file, cwd: scratch, filter, strict: true, preserveOwner: false });
    const found = join(scratch, path);
    if ((await ifPresent(lstat(found)))?.isFile()) return seedCache(address, found, await sha256OfFile(found));
    throw new SlipwayError('download-not-found', `The image ${image} has no file ${path}.`, {
      fix: 'Check that you named the right image.',
    });
  };
  await makeFolder(cacheFolder());
  return inScratchFolder(pullAndUnpack, join(cacheFolder(), 'image-'));
}

function unavailable(image: string, evidence: string): SlipwayError {
  return new SlipwayError('image-pull-failed', `The image ${image} cannot be pulled.`, {
    evidence,
    fix: pullFix(image, 'Check its name, --registry-mirror and --ca-file.'),
  });
}
