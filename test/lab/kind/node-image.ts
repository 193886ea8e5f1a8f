import { join } from 'node:path';
import { layer, once, source } from '../build/cache.ts';
import { baseLayer, dockerLayer } from '../build/system.ts';
import { kubernetesDirectory, versions } from '../build/tools.ts';
import { createHost } from '../host/create.ts';
import type { Host } from '../host/host.ts';
import type { HostOptions } from '../host/spec.ts';
import { buildImage, tarLayer, treeLayer } from '../images/build.ts';
import { Registry } from '../images/registry.ts';
import { must, quote } from '../process.ts';
import { Sandbox } from '../sandbox.ts';
import { addresses } from '../services/addresses.ts';
import { nodeImage } from '../settings.ts';
import { nodeFiles } from './files.ts';
import { systemArchives } from './system-images.ts';

const leftOut = `opt/lab/docker opt/lab/bin/kind dev/* usr/bin/prometheus* usr/bin/promtool usr/bin/etcd* usr/bin/git*
  usr/bin/docker-registry usr/lib/git-core usr/lib/python3* usr/lib/dpkg-state usr/share/perl* usr/share/prometheus
  usr/lib/x86_64-linux-gnu/*perl* etc/systemd/system/*/ssh*`.split(/\s+/);

async function inScratchHost(options: HostOptions, work: (host: Host, sandbox: Sandbox) => Promise<unknown>) {
  const sandbox = await Sandbox.create();
  try {
    const host = await createHost(sandbox, 'builder', options);
    await host.start();
    await work(host, sandbox);
  } finally {
    await sandbox.close();
  }
}

async function kubernetesLayer() {
  const [script, archives] = await Promise.all([source('kind/preload.sh'), systemArchives()]);
  const mounts = Object.fromEntries(archives.map((archive, n) => [`/images/${n}.tar`, archive]));
  return treeLayer('kind-kubernetes', [script, archives], (tree) =>
    inScratchHost({ mounts: { ...mounts, '/out': { writable: tree } } }, (host) =>
      host.must(['bash', '-c', script, 'preload', kubernetesDirectory()]),
    ),
  );
}

/** The stand-in for kindest/node: a lab host's own files, with kubeadm and its images. */
export const kindNodeImage = once(async () => {
  const base = await baseLayer();
  const system = await tarLayer('kind-system', [base, leftOut], (tar) =>
    must(['tar', '--numeric-owner', ...leftOut.map((path) => `--exclude=./${path}`), '-cf', tar, '-C', base, '.']),
  );
  return buildImage({
    name: 'kind node',
    busybox: false,
    layers: [system, await kubernetesLayer()],
    files: await nodeFiles(),
    entrypoint: ['/usr/local/bin/entrypoint'],
    env: ['container=docker'],
    stopSignal: 'SIGRTMIN+3',
  });
});

/** Docker's data directory, after it has pulled the node image. */
export const dockerDataLayer = once(async () => {
  const image = await kindNodeImage();
  return layer('docker-data', [image.config, await dockerLayer()], (directory) =>
    inScratchHost({ docker: true }, async (host, sandbox) => {
      const registry = new Registry(sandbox);
      await registry.push(nodeImage, image);
      await registry.start();
      await host.must(`echo ${addresses.registry} registry.lab.test >>/etc/hosts
        systemctl restart docker
        docker pull ${nodeImage}
        docker tag ${nodeImage} kindest/node:v${versions.kubernetes}
        systemctl stop docker.socket docker`);
      await must(`mv ${quote(host.directory)}/disk/var/lib/docker/{image,overlay2} ${quote(directory)}`);
    }),
  );
});

/** Adds the node image to a host that is powered off. Layers never change, so they can be hard links. */
export async function loadNodeImage(host: Host) {
  const from = quote(await dockerDataLayer());
  const to = quote(join(host.directory, 'disk/var/lib/docker'));
  await must(`mkdir -m 710 ${to}; cp -al ${from}/overlay2 ${to}; cp -a ${from}/image ${to}`);
}
