// k3s's releases, as the lab's mirror serves them.
import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { layer, sha256, sha256File, source } from '../build/cache.ts';
import { baseLayer } from '../build/system.ts';
import type { Publisher } from '../mirror/publisher.ts';
import { must } from '../process.ts';
import { K3S_VERSIONS, launcher } from './launcher.ts';
import { AIRGAP_ONLY, IMAGES, systemImageArchive } from './system-image.ts';

const ARCHIVE = 'k3s-airgap-images-amd64.tar';
const images = [...Object.values(IMAGES), AIRGAP_ONLY].sort();

async function airgapArchives() {
  const base = await baseLayer();
  const directory = await layer('k3s-airgap', [base, await source('k3s/system-image.ts')], async (draft) => {
    await writeFile(join(draft, ARCHIVE), systemImageArchive(base, images));
    await must(['gzip', '-kn', join(draft, ARCHIVE)]);
    // This machine may not have zstd, but the hosts' root file system does.
    const zstd = `chroot "$1" zstd -q <"$2" >"$2.zst"`;
    await must(['sh', '-c', zstd, 'sh', base, join(draft, ARCHIVE)]);
  });
  const describe = async (name) => ({
    name,
    file: join(directory, name),
    hash: await sha256File(join(directory, name)),
  });
  return Promise.all([ARCHIVE, `${ARCHIVE}.gz`, `${ARCHIVE}.zst`].map(describe));
}

export const publishK3s: Publisher = async () => {
  const [archives, script] = await Promise.all([airgapArchives(), source('k3s/install.sh')]);
  const files = {};
  for (const version of K3S_VERSIONS) {
    const release = `github.com/k3s-io/k3s/releases/download/${version}`;
    const tree = `raw.githubusercontent.com/k3s-io/k3s/${version}`;
    const sums = [...archives, { name: 'k3s', hash: sha256(launcher(version)) }];
    for (const { name, file } of archives) files[`${release}/${name}`] = { file };
    files[`${release}/k3s`] = launcher(version);
    files[`${release}/sha256sum-amd64.txt`] = sums.map(({ name, hash }) => `${hash}  ${name}\n`).join('');
    files[`${release}/k3s-images.txt`] = `${Object.values(IMAGES).join('\n')}\n`;
    files[`${tree}/install.sh`] = script;
    files[`${tree}/install.sh.sha256sum`] = `${sha256(script)}  install.sh\n`;
  }
  return files;
};
