import { spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { PINNED } from '../../../src/download/versions.ts';
import { layer } from '../build/cache.ts';
import { must } from '../process.ts';

const DEBIANS_KIND = 'v0.27.0';
const hasGo = spawnSync('go', ['version']).status === 0;

/** No package has the pinned kind, so it is built where there is Go. Elsewhere the hosts keep Debian's. */
export const kindVersion = hasGo ? PINNED.kind : DEBIANS_KIND;

export async function kindLayers() {
  if (!hasGo) return [];
  const module = `sigs.k8s.io/kind@${kindVersion}`;
  const install = (folder: string) =>
    must(['env', 'CGO_ENABLED=0', `GOBIN=${join(folder, 'opt/lab/bin')}`, 'go', 'install', module]);
  return [await layer('kind', module, install)];
}
