// Where there is no micromamba, the lab downloads its programs from their publishers. Here a mirror stands for them.
import { existsSync } from 'node:fs';
import { readdir } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { expect, test } from 'vitest';
import { toolLayers } from '../lab/build/tools.ts';
import { useLab, versions } from '../lab/index.ts';
import { releaseAsset } from '../lab/mirror/tools.ts';
import { bun, labSource } from '../lab/paths.ts';
import { run } from '../lab/process.ts';
import { addresses } from '../lab/services/addresses.ts';

const KUBERNETES = 'kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubeadm kubectl kubelet';

// Every lab's mirror has Helm and crane already. These addresses are written out apart from the code under test.
const lab = useLab(async ({ mirror }) => {
  async function publish(path: string, sums: (hex: string) => string, program: string, member?: string) {
    const { file, hex } = await releaseAsset(program, member);
    await mirror.publish({ [path]: { file }, [`${path}.sha256`]: sums(hex) });
  }
  for (const version of [versions.kubernetes, versions.olderKubernetes]) {
    for (const name of KUBERNETES.split(' ')) {
      const path = `dl.k8s.io/release/v${version}/bin/linux/amd64/${name}`;
      await publish(path, (hex) => hex, `/opt/lab/kubernetes/${version}/${name}`);
    }
  }
  const minikube = `github.com/kubernetes/minikube/releases/download/v${versions.minikube}/minikube-linux-amd64`;
  await publish(minikube, (hex) => `${hex}\n`, '/opt/lab/bin/minikube');
  const archive = `coredns_${versions.coredns}_linux_amd64.tgz`;
  const coredns = `github.com/coredns/coredns/releases/download/v${versions.coredns}/${archive}`;
  await publish(coredns, (hex) => `${hex}  ${archive}\n`, '/opt/lab/bin/coredns', 'coredns');
});

test("the publishers' downloads give the same layers, and one with a changed byte is refused", async () => {
  const cache = join(lab.bridge.directory, 'cache');
  const download = () =>
    lab.bridge.run([
      ...['env', `SLIPWAY_LAB_CACHE=${cache}`, `SLIPWAY_LAB_MIRROR=http://${addresses.mirror}`, 'no_proxy=*'],
      ...[bun, '--eval', `await (await import(${JSON.stringify(join(labSource, 'build/tools.ts'))})).toolLayers()`],
    ]);
  const expected = await toolLayers();
  const downloaded = expected.map((directory) => join(cache, 'layers', basename(directory)));

  await lab.mirror.fault(`helm-v${versions.helm3}-linux-amd64.tar.gz`, { corrupt: true, times: 1 });
  expect((await download()).stderr).toMatch(/helm-v3\S+ does not match https:\/\/get\.helm\.sh/);
  expect(downloaded.filter((directory) => !existsSync(directory))).toEqual([expect.stringContaining('helm3')]);

  const { code, stderr } = await download();
  expect(code, stderr).toBe(0);
  for (const [index, directory] of downloaded.entries()) {
    expect(await readdir(directory)).toEqual(['opt']);
    expect(await run(['diff', '-r', expected[index], directory])).toMatchObject({ code: 0, stdout: '' });
    expect((await run(['find', directory, '-type', 'f', '!', '-perm', '-555'])).stdout).toBe('');
  }
});
