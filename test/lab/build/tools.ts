import { copyFile, mkdir, readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { PINNED } from '../../../src/download/versions.ts';
import { must, quote, run } from '../process.ts';
import { layer, once, sha256File } from './cache.ts';

export const versions = {
  kubernetes: '1.34.3',
  olderKubernetes: '1.33.4',
  helm: '4.2.0',
  helm3: '3.19.0',
  minikube: '1.38.1',
  coredns: '1.8.4',
  crane: '0.21.6',
  restic: PINNED.restic.slice(1),
  rclone: '1.73.3',
};

/** A publisher's own download. `member` names the binary inside an archive. */
type Download = { url: string; checksums: string; member?: string };
type Tool = { program: string; installAs?: string; conda: string; download: Download };

const beside = (url: string, suffix: string, member?: string) => ({ url, checksums: url + suffix, member });
export const github = (repository: string, version: string) =>
  `https://github.com/${repository}/releases/download/v${version}`;

const kubernetesPackages = {
  server: ['kube-apiserver', 'kube-controller-manager', 'kube-scheduler'],
  node: ['kubelet', 'kube-proxy', 'kubeadm'],
  client: ['kubectl'],
};

const kubernetes = (version: string): Tool[] =>
  Object.entries(kubernetesPackages).flatMap(([part, programs]) =>
    programs.map((program) => ({
      program,
      conda: `kubernetes-${part}=${version}`,
      download: beside(`https://dl.k8s.io/release/v${version}/bin/linux/amd64/${program}`, '.sha256'),
    })),
  );

const helm = (version: string, installAs: string): Tool => ({
  program: 'helm',
  installAs,
  conda: `kubernetes-helm=${version}`,
  download: beside(`https://get.helm.sh/helm-v${version}-linux-amd64.tar.gz`, '.sha256', 'linux-amd64/helm'),
});

const utilities: Tool[] = [
  helm(versions.helm, 'helm'),
  {
    program: 'minikube',
    conda: `minikube=${versions.minikube}`,
    download: beside(`${github('kubernetes/minikube', versions.minikube)}/minikube-linux-amd64`, '.sha256'),
  },
  {
    program: 'coredns',
    conda: `coredns=${versions.coredns}`,
    download: beside(
      `${github('coredns/coredns', versions.coredns)}/coredns_${versions.coredns}_linux_amd64.tgz`,
      '.sha256',
      'coredns',
    ),
  },
  {
    program: 'crane',
    conda: `crane=${versions.crane}`,
    download: {
      url: `${github('google/go-containerregistry', versions.crane)}/go-containerregistry_Linux_x86_64.tar.gz`,
      checksums: `${github('google/go-containerregistry', versions.crane)}/checksums.txt`,
      member: 'crane',
    },
  },
];

async function fromConda(tools: Tool[], scratch: string) {
  const specs = new Set(tools.map((tool) => tool.conda));
  await must(['micromamba', 'create', '-qy', '-p', scratch, '--override-channels', '-c', 'conda-forge', ...specs]);
  return tools.map((tool) => join(scratch, 'bin', tool.program));
}

/** The mirror serves https://HOST/PATH as /HOST/PATH. Setting it also disables conda-forge. */
const mirror = process.env.SLIPWAY_LAB_MIRROR;

async function fromPublisher({ program, download: { url, checksums, member } }: Tool, scratch: string) {
  const file = join(scratch, `${program}.download`);
  const fetchTo = (path: string, from: string) =>
    must([
      'curl',
      '-fsSL',
      '--retry',
      '3',
      '--create-dirs',
      '-o',
      path,
      mirror ? from.replace('https:/', mirror) : from,
    ]);
  await Promise.all([fetchTo(file, url), fetchTo(`${file}.sums`, checksums)]);
  if (!(await readFile(`${file}.sums`, 'utf8')).includes(await sha256File(file))) {
    throw new Error(`${url} does not match ${checksums}`);
  }
  const unpacked = join(scratch, member ?? program);
  if (url.endsWith('.zip')) await must(['unzip', '-q', file, member, '-d', scratch]);
  else if (member) await must(['tar', '-xzf', file, '-C', scratch, member]);
  else await must(`${url.endsWith('.bz2') ? 'bzip2 -dc' : 'cat'} <${quote(file)} >${quote(unpacked)}`);
  await must(['chmod', '755', unpacked]);
  return unpacked;
}

export function toolLayer(name: string, destination: string, tools: Tool[]) {
  return layer(name, [destination, tools], async (directory) => {
    const scratch = join(directory, 'scratch');
    const programs =
      !mirror && (await run('command -v micromamba')).code === 0
        ? await fromConda(tools, scratch)
        : await Promise.all(tools.map((tool) => fromPublisher(tool, scratch)));
    await mkdir(join(directory, destination), { recursive: true });
    for (const [index, tool] of tools.entries()) {
      await copyFile(programs[index], join(directory, destination, tool.installAs ?? tool.program));
    }
    await rm(scratch, { recursive: true });
  });
}

export const kubernetesDirectory = (version = versions.kubernetes) => `/opt/lab/kubernetes/${version}`;

/**
 * Kubernetes and the other real binaries under /opt/lab. They are built one at a time, since they share micromamba's
 * cache.
 */
export const toolLayers = once(async () => {
  const layers = [];
  for (const version of [versions.kubernetes, versions.olderKubernetes]) {
    layers.push(await toolLayer(`kubernetes-${version}`, kubernetesDirectory(version), kubernetes(version)));
  }
  layers.push(await toolLayer('utilities', '/opt/lab/bin', utilities));
  layers.push(await toolLayer('helm3', '/opt/lab/bin', [helm(versions.helm3, 'helm3')]));
  return layers;
});
