import { dirname } from 'node:path';
import { layer, sha256File } from '../build/cache.ts';
import { slipwayBinary } from '../paths.ts';
import { must, quote } from '../process.ts';

/** A folder with the binary under test, packed as in a release. */
export async function packRelease() {
  return layer('release', await sha256File(slipwayBinary), (folder) =>
    // Every build makes another of these, so the old ones go.
    must(`find ${quote(dirname(folder))} -maxdepth 1 -name 'release-*' -mmin +120 \\
        ! -path ${quote(folder.replace(/partial$/, '*'))} -exec rm -rf {} +
      cd ${quote(folder)}
      gzip -1 <${quote(slipwayBinary)} >slipway-linux-x64.gz
      sha256sum slipway-linux-x64.gz >checksums.txt`),
  );
}
