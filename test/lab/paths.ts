import { dirname, join, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';

export const labSource = dirname(fileURLToPath(import.meta.url));
export const repoRoot = resolve(labSource, '../..');
export const bun = join(repoRoot, 'node_modules/.bin/bun');
export const cacheRoot = resolve(process.env.SLIPWAY_LAB_CACHE || '/var/tmp/slipway-lab');
export const labsRoot = join(cacheRoot, 'labs');
export const slipwayBinary = resolve(process.env.SLIPWAY_TEST_BINARY || join(repoRoot, 'dist/slipway'));
