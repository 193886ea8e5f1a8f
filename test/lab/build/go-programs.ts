// Tools that have no package and are published as Go modules. The lab also works without Go.
import { spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { PINNED } from '../../../src/download/versions.ts';
import { must } from '../process.ts';
import { layer } from './cache.ts';

const DEBIANS_KIND = 'v0.27.0';
const KINE = 'github.com/k3s-io/kine@v0.17.6';
export const hasGo = spawnSync('go', ['version']).status === 0;

const goLayer = (name: string, module: string, cgo: 0 | 1) =>
  layer(name, module, (directory) =>
    must(['env', `CGO_ENABLED=${cgo}`, `GOBIN=${join(directory, 'opt/lab/bin')}`, 'go', 'install', module]),
  );

export const kindVersion = hasGo ? PINNED.kind : DEBIANS_KIND;

export const kindLayers = async () => (hasGo ? [await goLayer('kind', `sigs.k8s.io/kind@${kindVersion}`, 0)] : []);

/** kine's SQLite is written in C, so the build also requires a C compiler, and takes some minutes. */
export const kineProgram = async () => join(await goLayer('kine', KINE, 1), 'opt/lab/bin/kine');
