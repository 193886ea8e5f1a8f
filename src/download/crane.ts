import { lstat, readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { extract } from 'tar';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { commandFailed, exec, lastLines } from '../host/exec.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { ifPresent, inScratchDirectory, makeDirectory } from '../host/files.ts';
import { fullImageName } from '../host/image-name.ts';
import { cacheDirectory } from '../host/paths.ts';
import { thisArch } from '../host/platform.ts';
import { proxyEnvironment } from '../host/proxy.ts';
import type { Settings } from '../settings/table.ts';
import { cachePath, isIntact, sha256OfFile } from './cache.ts';
import { seedCache } from './download.ts';
import { imageInMirror, pullFix } from './registry.ts';
import { ensureTool } from './tools.ts';
import { writeCaBundle } from './trust.ts';

interface Descriptor {
  mediaType: string;
  size: number;
  digest: string;
}

/** An image in an OCI layout on disk. crane has checked every blob against its digest. */
export interface OciLayout {
  directory: string;
  /** The digest that the registry publishes, which covers all architectures. */
  published: string;
  manifest: Descriptor;
  config: Descriptor;
  /** The paths of the layers, lowest first. */
  layers: string[];
}

interface PullOptions {
  arch: HostFacts['arch'];
  /** The temporary directory for the layouts. The caller removes it. */
  scratch: string;
  unavailable(image: string, evidence: string): SlipwayError;
}

/** Returns a function that pulls one image, using the registry mirror, the proxy and the CA file. */
export async function openCrane(
  { arch, scratch, unavailable }: PullOptions,
  settings: Settings,
  activity: Activity,
): Promise<(image: string) => Promise<OciLayout>> {
  const { registryMirror, caFile } = settings;
  const crane = await ensureTool('crane', settings, activity);
  const env = { ...proxyEnvironment(), ...(caFile && { SSL_CERT_FILE: await writeCaBundle(caFile, scratch) }) };
  const insecure = registryMirror?.startsWith('http:') ? ['--insecure'] : [];
  let count = 0;

  return async (image) => {
    const directory = join(scratch, `image-${count++}`);
    const source = registryMirror ? imageInMirror(image, registryMirror) : image;
    activity.progress(`Pulling ${image}`);
    const ask = async (command: string, options: string[], ...operands: string[]): Promise<string> => {
      const argv = [crane, command, ...options, ...insecure, '--', ...operands];
      const result = await exec(argv, { env, signal: activity.signal });
      if (result.code === 0) return result.stdout.trim();
      const failure = commandFailed(['crane', command], result);
      throw failure.code === 'disk-full' ? failure : unavailable(image, lastLines(result.stderr, 3));
    };
    // The image is pulled by digest, because the tag may move between the two commands.
    const published = await ask('digest', [], source);
    const pinned = `${source.replace(/@.*/, '')}@${published}`;
    await ask('pull', ['--format=oci', `--platform=linux/${arch}`], pinned, directory);

    const pathOf = ({ digest }: Descriptor): string => join(directory, 'blobs', digest.replace(':', '/'));
    const readJson = async <T>(path: string): Promise<T> => JSON.parse(await readFile(path, 'utf8'));
    const [manifest] = (await readJson<{ manifests: [Descriptor] }>(join(directory, 'index.json'))).manifests;
    const { config, layers } = await readJson<{ config: Descriptor; layers: Descriptor[] }>(pathOf(manifest));
    // crane selects the platform from a multi-platform image, but accepts a single-platform image of any platform.
    const { architecture } = await readJson<{ architecture: string }>(pathOf(config));
    if (architecture !== arch) throw unavailable(image, `It is built only for ${architecture}.`);
    return { directory, published, manifest, config, layers: layers.map(pathOf) };
  };
}

interface ImageFile {
  image: string;
  /** An absolute path inside the image. */
  path: string;
  /** Resolves the tag again. Otherwise the cached file from the last pull is used. */
  refresh: boolean;
}

/**
 * Extracts one file from an image for this architecture into the cache, and returns its path. This needs no container
 * runtime.
 */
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
    // Layers are extracted lowest first, so that the file in the top layer takes precedence.
    for (const file of layers) await extract({ file, cwd: scratch, filter, strict: true, preserveOwner: false });
    const found = join(scratch, path);
    if ((await ifPresent(lstat(found)))?.isFile()) return seedCache(address, found, await sha256OfFile(found));
    throw new SlipwayError('download-not-found', `The image ${image} has no file ${path}.`, {
      fix: 'Check the image name.',
    });
  };
  await makeDirectory(cacheDirectory());
  return inScratchDirectory(pullAndUnpack, join(cacheDirectory(), 'image-'));
}

function unavailable(image: string, evidence: string): SlipwayError {
  return new SlipwayError('image-pull-failed', `The image ${image} cannot be pulled.`, {
    evidence,
    fix: pullFix(image, 'Check its name, --registry-mirror and --ca-file.'),
  });
}
