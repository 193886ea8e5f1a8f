// Replaces one lab's stand-ins with copies that random bytes bring to the real sizes. The copies are deleted with the lab.
import { randomBytes } from 'node:crypto';
import { mkdtemp, readFile, stat, writeFile } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { PINNED } from '../../src/download/versions.ts';
import type { Release } from '../../src/kube/helm/release.ts';
import { sha256, sha256File } from '../lab/build/cache.ts';
import { chartArchive } from '../lab/charts/publish.ts';
import { type Blob, buildImage, type Image } from '../lab/images/build.ts';
import { corednsImage, registryImages } from '../lab/images/list.ts';
import { launcher } from '../lab/k3s/launcher.ts';
import { packagedManifests } from '../lab/k3s/packaged.ts';
import { IMAGES } from '../lab/k3s/system-image.ts';
import type { Lab } from '../lab/lab.ts';
import { mirrorFiles } from '../lab/mirror/publishers.ts';
import { must, quote } from '../lab/process.ts';
import { CHARTS, K3S_MB, PROMETHEUS_MB, SYSTEM_IMAGES } from './real-sizes.ts';

const LARGEST_LAYER = 120e6;
const AGENT = 'ghcr.io/pipeopshq/pipeops-k8-agent:latest';
const PROMETHEUS = 'quay.io/prometheus/prometheus:debian';

const refOf = (repository: string) => `docker.io/${repository}:padded`;

function idleDeployment(repository: string, namespace?: string) {
  const name = basename(repository);
  const pod = { containers: [{ name: 'main', image: refOf(repository) }] };
  const spec = { selector: { matchLabels: { name } }, template: { metadata: { labels: { name } }, spec: pod } };
  return { apiVersion: 'apps/v1', kind: 'Deployment', metadata: { name, namespace }, spec };
}

const asDocuments = (objects: object[]) => objects.map((object) => JSON.stringify(object, null, 1)).join('\n---\n');

/** Returns the size of the binary. */
export async function padK3s(lab: Lab, scale = 1) {
  const { K3S_VERSION } = lab.settings;
  const release = `github.com/k3s-io/k3s/releases/download/${K3S_VERSION}`;
  const script = Buffer.from(`${launcher(K3S_VERSION)}exit\n`);
  const k3s = Buffer.concat([script, randomBytes(Math.max(0, Math.round(K3S_MB * scale * 1e6) - script.length))]);
  await lab.mirror.publish({ [`${release}/k3s`]: k3s, [`${release}/sha256sum-amd64.txt`]: `${sha256(k3s)}  k3s\n` });
  return k3s.length;
}

/**
 * Returns the bytes that an install needs, each file and layer counted once, and the files that make a host's k3s
 * start its own pods from the registry.
 */
export async function padLab(lab: Lab, releases: Release[], scale: number) {
  const needed = new Map<string, number>();
  const missing = (megabytes: number, present: number) => Math.max(0, Math.round(megabytes * scale * 1e6) - present);
  const temporary = () => mkdtemp(join(lab.bridge.directory, 'padding-'));

  async function publish(path: string, content: string | Buffer) {
    needed.set(path, content.length);
    await lab.mirror.publish({ [path]: content });
  }

  async function randomLayer(bytes: number): Promise<Blob> {
    const directory = await temporary();
    const [name, file] = [basename(directory), join(directory, 'layer.tar')];
    await must(
      `cd ${quote(directory)}; head -c ${bytes} /dev/urandom >${name}; tar --remove-files -cf layer.tar ${name}`,
    );
    return { file, digest: `sha256:${await sha256File(file)}`, size: (await stat(file)).size };
  }

  async function push(ref: string, image: Image, megabytes = 0) {
    const layers = [...image.layers];
    const unshared = layers.reduce((sum, { digest, size }) => sum + (needed.has(digest) ? 0 : size), 0);
    for (let left = missing(megabytes, unshared); left > 0; left -= LARGEST_LAYER)
      layers.push(await randomLayer(Math.min(left, LARGEST_LAYER)));
    const rootfs = { type: 'layers', diff_ids: layers.map(({ digest }) => digest) };
    await lab.registry.push(ref, { config: JSON.stringify({ ...JSON.parse(image.config), rootfs }), layers });
    for (const { digest, size } of layers) needed.set(digest, size);
  }

  async function pushAll(images: Record<string, number>) {
    for (const [name, megabytes] of Object.entries(images))
      await push(refOf(name), await (name.endsWith('coredns') ? corednsImage() : buildImage({ name })), megabytes);
  }

  async function padChart({ name, chart: { repository, version } }: Release) {
    const { index, archive, images } = CHARTS[name];
    await pushAll(images);
    const [main, ...others] = Object.keys(images);
    const directory = await temporary();
    await must(['tar', '-xf', await chartArchive(name as never), '-C', directory]);
    const shared = join(directory, name, 'templates/_shared.tpl');
    await writeFile(shared, (await readFile(shared, 'utf8')).replace('docker.io/library/busybox:1.37', refOf(main)));
    await writeFile(
      join(directory, name, 'templates/idle.yaml'),
      asDocuments(others.map((each) => idleDeployment(each))),
    );
    await must(['tar', '-czf', join(directory, 'chart.tgz'), '-C', directory, name]);
    const chart = await readFile(join(directory, 'chart.tgz'));
    // Helm stores a chart's files in a Secret, so the padding comes after the end of the tar archive.
    const padded = Buffer.concat([chart, gzipSync(randomBytes(missing(archive, chart.length)))]);
    const [site, file] = [repository.replace('https://', ''), `${name}-${version}.tgz`];
    const entry = { apiVersion: 'v2', name, version, digest: sha256(padded), urls: [file] };
    const listing = JSON.stringify({ apiVersion: 'v1', entries: { [name]: [entry] } });
    const comment = randomBytes(Math.round(missing(index, listing.length) * 0.75)).toString('base64');
    await publish(`${site}/${file}`, padded);
    await publish(`${site}/index.yaml`, `# ${comment}\n${listing}\n`);
  }

  const { K3S_VERSION, HELM_VERSION } = lab.settings;
  const release = `github.com/k3s-io/k3s/releases/download/${K3S_VERSION}`;
  needed.set('k3s', await padK3s(lab, scale));
  // The stand-in has pause and BusyBox built in, so their few bytes are not counted as needed.
  const listed = [IMAGES.pause, PINNED.busyboxImage, ...Object.keys(SYSTEM_IMAGES).map(refOf)];
  await lab.mirror.publish({ [`${release}/k3s-images.txt`]: `${listed.join('\n')}\n` });

  const helm = `get.helm.sh/helm-${HELM_VERSION}-linux-amd64.tar.gz`;
  needed.set(helm, (await stat(((await mirrorFiles())[helm] as { file: string }).file)).size);
  const standIns = await registryImages();
  await push(AGENT, standIns.get(AGENT));
  await push(PROMETHEUS, standIns.get(PROMETHEUS), PROMETHEUS_MB);
  await pushAll(SYSTEM_IMAGES);
  for (const each of releases) await padChart(each);

  const [dns, ...others] = Object.keys(SYSTEM_IMAGES);
  const { coredns } = packagedManifests(
    { flags: {}, data: '' },
    { ClusterDNS: '10.43.0.10', ClusterDomain: 'cluster.local' },
  );
  const manifests = '/var/lib/rancher/k3s/server/manifests';
  return {
    neededBytes: [...needed.values()].reduce((sum, bytes) => sum + bytes),
    hostFiles: {
      [`${manifests}/coredns.yaml.skip`]: '',
      [`${manifests}/padded.yaml`]: asDocuments([
        ...coredns,
        ...others.map((each) => idleDeployment(each, 'kube-system')),
      ]).replace(IMAGES.coredns, refOf(dns)),
    },
  };
}
