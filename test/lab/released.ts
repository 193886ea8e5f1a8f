// Slipway's first release, built from its own commit and lockfile, for tests of what it left on a host.
import { layer } from './build/cache.ts';
import { repoRoot } from './paths.ts';
import { must, quote } from './process.ts';

const COMMIT = 'b382fde';

/** Returns the directory that contains that release's dist/slipway. */
export const releasedSlipway = () =>
  layer('released', COMMIT, (directory) =>
    must([
      'sh',
      '-ec',
      `cd ${quote(directory)}
      git -C ${quote(repoRoot)} archive ${COMMIT} | tar -x
      npm ci --omit=dev --no-progress
      sh scripts/build
      rm -r node_modules`,
    ]),
  );
