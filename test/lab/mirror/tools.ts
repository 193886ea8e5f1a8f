import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { layer, sha256File } from '../build/cache.ts';
import { kindVersion } from '../build/go-programs.ts';
import { hostFile } from '../build/layers.ts';
import { kubernetesDirectory, versions } from '../build/tools.ts';
import { must, quote } from '../process.ts';
import type { Publisher } from './publisher.ts';

/** One of a host's binaries with its checksum, either unpacked or as `member` of a .tar.gz. */
export async function releaseAsset(program: string, member?: string) {
  const original = await hostFile(program);
  const fileIn = (directory: string) => (member ? join(directory, 'archive.tar.gz') : original);
  const directory = await layer('asset', [original, member], async (directory) => {
    if (member) {
      await must(`cd ${quote(directory)}; install -D ${quote(original)} tree/${member}
        tar -I 'gzip -1' -cf archive.tar.gz -C tree ${member.split('/')[0]}; rm -r tree`);
    }
    await writeFile(join(directory, 'sha256'), await sha256File(fileIn(directory)));
  });
  return { file: fileIn(directory), hex: await readFile(join(directory, 'sha256'), 'utf8') };
}

export const publishKind: Publisher = async () => {
  const { file, hex } = await releaseAsset('/opt/lab/bin/kind');
  const directories = ['github.com/kubernetes-sigs/kind/releases/download', 'kind.sigs.k8s.io/dl'];
  return Object.fromEntries(
    directories.flatMap((directory) => [
      [`${directory}/${kindVersion}/kind-linux-amd64`, { file }],
      [`${directory}/${kindVersion}/kind-linux-amd64.sha256sum`, `${hex}  kind-linux-amd64\n`],
    ]),
  );
};

export const publishHelm =
  (program: 'helm' | 'helm3'): Publisher =>
  async () => {
    const { file, hex } = await releaseAsset(`/opt/lab/bin/${program}`, 'linux-amd64/helm');
    const name = `helm-v${versions[program]}-linux-amd64.tar.gz`;
    return {
      [`get.helm.sh/${name}`]: { file },
      [`get.helm.sh/${name}.sha256`]: `${hex}\n`,
      [`get.helm.sh/${name}.sha256sum`]: `${hex}  ${name}\n`,
    };
  };

export const publishKubectl: Publisher = async () => {
  const { file, hex } = await releaseAsset(`${kubernetesDirectory()}/kubectl`);
  const path = `dl.k8s.io/release/v${versions.kubernetes}/bin/linux/amd64/kubectl`;
  return { [path]: { file }, [`${path}.sha256`]: hex };
};

export const publishCrane: Publisher = async () => {
  const { file, hex } = await releaseAsset('/opt/lab/bin/crane', 'crane');
  const directory = `github.com/google/go-containerregistry/releases/download/v${versions.crane}`;
  const name = 'go-containerregistry_Linux_x86_64.tar.gz';
  return { [`${directory}/${name}`]: { file }, [`${directory}/checksums.txt`]: `${hex}  ${name}\n` };
};
