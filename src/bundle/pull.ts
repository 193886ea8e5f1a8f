import { readdir, readFile, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { create } from 'tar';
import { imageInMirror } from '../download/registry.ts';
import { ensureTool } from '../download/tools.ts';
import { trustWith } from '../download/trust.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/step.ts';
import { commandFailed, exec, lastLines } from '../host/exec.ts';
import { proxyEnvironment } from '../host/proxy.ts';
import type { Settings } from '../settings/table.ts';
import type { Bundle } from './format.ts';

export interface Pulled {
  file: string;
  /** Of the image's manifest for this CPU. */
  digest: string;
  /** Its configuration's digest, and the registry's for all CPUs, by which a node that pulled it knows it. */
  aliases: string[];
}

interface Descriptor {
  mediaType: string;
  size: number;
  digest: string;
}

/** Gives a function that saves one image in `folder`, as an archive that containerd imports under that very name. */
export async function openPuller(
  arch: Bundle['arch'],
  folder: string,
  settings: Settings,
  activity: Activity,
): Promise<(image: string) => Promise<Pulled>> {
  const { registryMirror, caFile } = settings;
  const crane = await ensureTool('crane', settings, activity);
  const roots = join(folder, 'roots.pem');
  await writeFile(roots, trustWith(caFile).ca?.join('\n') ?? '');
  const env = { ...proxyEnvironment(), ...(caFile && { SSL_CERT_FILE: roots }) };
  const insecure = registryMirror?.startsWith('http:') ? ['--insecure'] : [];
  let count = 0;

  return async (image) => {
    const layout = join(folder, `image-${count++}`);
    const source = registryMirror ? imageInMirror(image, registryMirror) : image;
    activity.progress(`Pulling ${image}`);
    const ask = async (command: string, options: string[], ...operands: string[]): Promise<string> => {
      const argv = [crane, command, ...options, ...insecure, '--', ...operands];
      const result = await exec(argv, { env, signal: activity.signal });
      if (result.code === 0) return result.stdout.trim();
      const failure = commandFailed(['crane', command], result);
      throw failure.code === 'disk-full' ? failure : unavailable(image, arch, lastLines(result.stderr, 3));
    };
    // Then by that digest, since the tag may move meanwhile.
    const published = await ask('digest', [], source);
    await ask(
      'pull',
      ['--format=oci', `--platform=linux/${arch}`],
      `${source.replace(/@.*/, '')}@${published}`,
      layout,
    );
    const readJson = async (path: string) => JSON.parse(await readFile(join(layout, path), 'utf8'));
    const readBlob = ({ digest }: Descriptor) => readJson(`blobs/${digest.replace(':', '/')}`);
    const [manifest] = (await readJson('index.json')).manifests as [Descriptor];
    // crane chooses among an image's platforms, but hands over one that has a single platform, whichever it is.
    const { config } = (await readBlob(manifest)) as { config: Descriptor };
    const { architecture } = await readBlob(config);
    if (architecture !== arch) throw unavailable(image, arch, `It is built only for ${architecture}.`);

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

function unavailable(image: string, arch: string, evidence: string): SlipwayError {
  return new SlipwayError('bundle-image-unavailable', `The image ${image} cannot be pulled for ${arch}.`, {
    evidence,
    fix: 'Check its name, --registry-mirror and --ca-file. For a private image, run `docker login` first.',
  });
}
