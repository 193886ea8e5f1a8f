import { mkdir, readFile, rm, stat, symlink, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { layer, sha256, sha256File, source } from '../build/cache.ts';
import { hostFile } from '../build/layers.ts';
import { baseLayer } from '../build/system.ts';
import { labSource } from '../paths.ts';
import { must } from '../process.ts';

/** An uncompressed tar in the cache, so that neither building nor pulling spends time on gzip. */
export type Blob = { file: string; digest: string; size: number };
export type Image = { config: string; layers: Blob[] };

export type ImageSpec = {
  /** Becomes a label, so that images with different names have different digests. */
  name: string;
  /** busybox with all its applets in /bin; on by default. */
  busybox?: boolean;
  /** Paths of binaries in a lab host. Each is copied to /usr/bin, and its libraries are copied too. */
  programs?: string[];
  /** Files or directories of a lab host, copied to the same place. */
  paths?: string[];
  /** Text by absolute path. A file that starts with #! is executable. */
  files?: Record<string, string>;
  /** Ready-made layers, under all the others. */
  layers?: Blob[];
  /** If neither of these is set, the container sleeps until it is stopped. */
  entrypoint?: string[];
  cmd?: string[];
  env?: string[];
  user?: string;
  stopSignal?: string;
};

/** An image layer whose tar is written by `write`. */
export async function tarLayer(name: string, inputs: unknown, write: (tar: string) => Promise<unknown>): Promise<Blob> {
  const directory = await layer(`image-${name}`, inputs, async (directory) => {
    await write(join(directory, 'layer.tar'));
    await writeFile(join(directory, 'sha256'), await sha256File(join(directory, 'layer.tar')));
  });
  const file = join(directory, 'layer.tar');
  return { file, digest: `sha256:${await readFile(join(directory, 'sha256'), 'utf8')}`, size: (await stat(file)).size };
}

/** An image layer of whatever `fill` puts in a directory. */
export const treeLayer = (name: string, inputs: unknown, fill: (tree: string) => Promise<unknown>) =>
  tarLayer(name, inputs, async (tar) => {
    const tree = join(dirname(tar), 'tree');
    await mkdir(tree);
    await fill(tree);
    await must(['tar', '--numeric-owner', '-cf', tar, '-C', tree, '.']);
    await rm(tree, { recursive: true });
  });

async function programsLayer(programs: string[]) {
  const args = [await baseLayer(), ...(await Promise.all(programs.map(hostFile)))];
  return treeLayer('programs', [await source('images/programs.sh'), args], (tree) =>
    must(['bash', join(labSource, 'images/programs.sh'), tree, ...args]),
  );
}

async function pathsLayer(paths: string[]) {
  const originals = await Promise.all(paths.map(hostFile));
  return treeLayer('paths', originals, async (tree) => {
    for (const [n, path] of paths.entries()) {
      await mkdir(dirname(join(tree, path)), { recursive: true });
      await must(['cp', '-a', originals[n], join(tree, path)]);
    }
  });
}

const filesLayer = (files: Record<string, string>) =>
  treeLayer('files', files, async (tree) => {
    await must(['install', '-d', '-m', '1777', join(tree, 'tmp')]);
    for (const [path, text] of Object.entries(files)) {
      await mkdir(dirname(join(tree, path)), { recursive: true });
      await writeFile(join(tree, path), text, { mode: text.startsWith('#!') ? 0o755 : 0o644 });
    }
  });

export async function buildImage({ busybox = true, programs = [], files = {}, ...spec }: ImageSpec): Promise<Image> {
  const layers = [
    ...(spec.layers ?? []),
    ...(busybox ? [await programsLayer(['/usr/bin/busybox'])] : []),
    ...(programs.length > 0 ? [await programsLayer(programs)] : []),
    ...(spec.paths ? [await pathsLayer(spec.paths)] : []),
    await filesLayer(files),
  ];
  const sleep = ['/bin/sh', '-c', 'trap exit TERM INT; sleep 2147483647 & wait'];
  const config = {
    architecture: 'amd64',
    os: 'linux',
    config: {
      Entrypoint: spec.entrypoint,
      Cmd: spec.cmd ?? (spec.entrypoint ? undefined : sleep),
      Env: ['PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin', ...(spec.env ?? [])],
      User: spec.user,
      StopSignal: spec.stopSignal,
      Labels: { 'org.opencontainers.image.title': spec.name },
    },
    rootfs: { type: 'layers', diff_ids: layers.map((blob) => blob.digest) },
  };
  return { config: JSON.stringify(config), layers };
}

/**
 * Returns the path of a cached archive, in the format of `docker save`, that contains the image under the name `ref`.
 */
export async function archiveOf(ref: string, { config, layers }: Image) {
  const directory = await layer('archive', [ref, config], async (directory) => {
    const tree = join(directory, 'tree');
    const manifest = { Config: `${sha256(config)}.json`, RepoTags: [ref], Layers: layers.map((_, n) => `${n}.tar`) };
    await mkdir(tree);
    await writeFile(join(tree, 'manifest.json'), JSON.stringify([manifest]));
    await writeFile(join(tree, manifest.Config), config);
    await Promise.all(layers.map((blob, n) => symlink(blob.file, join(tree, manifest.Layers[n]))));
    await must([
      'tar',
      '-chf',
      `${directory}/image.tar`,
      '-C',
      tree,
      'manifest.json',
      manifest.Config,
      ...manifest.Layers,
    ]);
    await rm(tree, { recursive: true });
  });
  return join(directory, 'image.tar');
}
