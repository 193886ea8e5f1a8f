import { basename, dirname } from 'node:path';
import { layer, sha256File } from '../build/cache.ts';
import { slipwayBinary } from '../paths.ts';
import { must } from '../process.ts';

const pack = `cd "$1"
  cp "$2" slipway-linux-x64
  gzip -1 --keep slipway-linux-x64
  sha256sum slipway-linux-x64 slipway-linux-x64.gz >checksums.txt
  rm slipway-linux-x64`;

/** A directory with the binary under test, packed as in a release. */
export async function packRelease() {
  return layer('release', [pack, await sha256File(slipwayBinary)], async (directory) => {
    await must(['bash', '-ec', pack, 'pack', directory, slipwayBinary]);
    // Every build creates a new release layer, so old ones are deleted.
    const old = ['-name', 'release-*', '-mmin', '+120', '!', '-name', `${basename(directory, '.partial')}*`];
    await must(['find', dirname(directory), '-maxdepth', '1', ...old, '-exec', 'rm', '-rf', '{}', '+']);
  });
}
