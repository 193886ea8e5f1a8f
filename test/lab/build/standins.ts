import { existsSync } from 'node:fs';
import { mkdir, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { bun, labSource, repoRoot } from '../paths.ts';
import { must } from '../process.ts';
import { layer, once } from './cache.ts';

/** Each test/lab/NAME/main.ts becomes /opt/lab/standins/NAME.mjs in every host. */
const standins = ['k3s', 'k3d', 'minikube', 'provisioner'];

/** Bundles an entry point under test/lab into one file for Debian's Node. */
export const bundle = (entry: string, format: 'esm' | 'cjs' = 'esm') =>
  // The output is hashed and contains paths relative to the working directory, so that directory must be fixed.
  must(['env', '-C', repoRoot, bun, 'build', '--target=node', `--format=${format}`, join(labSource, entry)]);

export const standinsLayer = once(async () => {
  const present = standins.filter((name) => existsSync(join(labSource, name, 'main.ts')));
  const programs = await Promise.all(present.map(async (name) => [name, await bundle(`${name}/main.ts`)]));
  return layer('standins', programs, async (directory) => {
    const destination = join(directory, 'opt/lab/standins');
    await mkdir(destination, { recursive: true });
    for (const [name, code] of programs) await writeFile(join(destination, `${name}.mjs`), code, { mode: 0o755 });
  });
});
