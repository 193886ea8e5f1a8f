import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { once } from './cache.ts';
import { kindLayers } from './go-programs.ts';
import { standinsLayer } from './standins.ts';
import { baseLayer, certificatesLayer } from './system.ts';
import { toolLayers } from './tools.ts';

/** The layers of a plain host's root file system, topmost first. */
export const hostLayers = once(async () => {
  const [standins, certificates, tools, kind, base] = await Promise.all([
    standinsLayer(),
    certificatesLayer(),
    toolLayers(),
    kindLayers(),
    baseLayer(),
  ]);
  return [standins, join(certificates, 'public'), ...tools, ...kind, base];
});

/** Returns the path on this machine of a host's file, such as /opt/lab/bin/helm. */
export async function hostFile(path: string) {
  const found = (await hostLayers())
    .map((directory) => join(directory, path))
    .find((candidate) => existsSync(candidate));
  if (!found) throw new Error(`Lab hosts have no ${path}`);
  return found;
}
