import { existsSync } from 'node:fs';
import { mkdir, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { bun, labSource, repoRoot } from '../paths.ts';
import { must } from '../process.ts';
import { layer, once } from './cache.ts';

/** Each test/lab/NAME/main.ts becomes /opt/lab/standins/NAME.mjs in every host. */
const standins = ['k3s', 'k3d', 'minikube', 'provisioner'];

/** One file, for Debian's node, from a program under test/lab. */
export const bundle = (entry: string, format: 'esm' | 'cjs' = 'esm') =>
  // The output names its sources relative to the working directory, and it is hashed.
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
