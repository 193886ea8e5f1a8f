import type { Host, RunOptions } from './host/host.ts';
import type { HostOptions } from './host/spec.ts';
import type { Lab } from './lab.ts';
import { nodeImage, settings } from './settings.ts';
import { waitFor } from './wait.ts';

export type ClusterOptions = HostOptions & {
  /** The k3s stand-in by default, since it starts sooner. */
  type?: 'k3s' | 'kind';
  /** Nodes named NAME-worker, NAME-worker2 and so on. On k3s, each is a host. */
  workers?: number;
  podCidr?: string;
  /** Files that are written before the cluster is created, such as k3s's config.yaml. */
  files?: Record<string, string>;
};

async function createKind(host: Host, { podCidr, workers = 0 }: ClusterOptions) {
  const mirror = `[host."${settings.SLIPWAY_REGISTRY_MIRROR}"]
capabilities = ["pull", "resolve"]
ca = "${settings.SLIPWAY_CA_FILE}"\n`;
  await host.write('/srv/certs.d/_default/hosts.toml', mirror);
  const extraMounts = [
    { hostPath: '/srv/certs.d', containerPath: '/etc/containerd/certs.d' },
    { hostPath: settings.SLIPWAY_CA_FILE, containerPath: settings.SLIPWAY_CA_FILE, readOnly: true },
  ];
  const config = {
    kind: 'Cluster',
    apiVersion: 'kind.x-k8s.io/v1alpha4',
    networking: { apiServerAddress: host.address, podSubnet: podCidr },
    nodes: ['control-plane', ...Array(workers).fill('worker')].map((role) => ({ role, extraMounts })),
  };
  await host.must(`/opt/lab/bin/kind create cluster --name ${host.name} --image ${nodeImage} --config - --retain`, {
    input: JSON.stringify(config),
  });
  return '/root/.kube/config';
}

async function installK3s(host: Host, env: RunOptions['env']) {
  const { SLIPWAY_MIRROR: mirror, SLIPWAY_CA_FILE: ca, K3S_VERSION: version } = settings;
  const registries = {
    mirrors: { '*': { endpoint: [settings.SLIPWAY_REGISTRY_MIRROR] } },
    configs: { 'registry.lab.test': { tls: { ca_file: ca } } },
  };
  await host.write('/etc/rancher/k3s/registries.yaml', JSON.stringify(registries));
  await host.must(
    `get() { curl -fsS --cacert ${ca} "${mirror}/$1"; }
    get github.com/k3s-io/k3s/releases/download/${version}/k3s | install /dev/stdin /usr/local/bin/k3s
    get raw.githubusercontent.com/k3s-io/k3s/${version}/install.sh | INSTALL_K3S_SKIP_DOWNLOAD=true sh`,
    { env },
  );
}

async function createK3s(lab: Lab, host: Host, { podCidr, workers = 0 }: ClusterOptions) {
  await installK3s(host, { INSTALL_K3S_EXEC: podCidr && `--cluster-cidr=${podCidr}` });
  const token = await waitFor(() => host.read('/var/lib/rancher/k3s/server/node-token'));
  for (let n = 1; n <= workers; n++) {
    const worker = await lab.host(`${host.name}-worker${n > 1 ? n : ''}`);
    await installK3s(worker, { K3S_URL: `https://${host.address}:6443`, K3S_TOKEN: token.trim() });
  }
  return '/etc/rancher/k3s/k3s.yaml';
}

/**
 * Creates a cluster without Slipway. It has DNS and a default StorageClass, and pulls every image from the lab's
 * registry.
 */
export async function startCluster(lab: Lab, name: string, options: ClusterOptions) {
  const kind = options.type === 'kind';
  const host = await lab.host(name, { docker: kind, ...options });
  for (const [path, text] of Object.entries(options.files ?? {})) await host.write(path, text);
  const kubeconfig = await (kind ? createKind(host, options) : createK3s(lab, host, options));
  const kubectl = (args: string[], more: RunOptions = {}) => host.kubectl(args, { kubeconfig, ...more });
  const readyNodes = async () => (await kubectl(['get', 'nodes'])).match(/ Ready /g)?.length;
  await waitFor(async () => (await readyNodes()) === 1 + (options.workers ?? 0), { what: 'the nodes to be Ready' });
  await waitFor(() => kubectl(['-n', 'kube-system', 'wait', '--for=condition=Available', 'deployment/coredns']));
  await waitFor(() => kubectl(['get', 'serviceaccount', 'default']));
  return {
    host,
    /** The kubeconfig's path on `host`. */
    kubeconfig,
    /** The kubeconfig's text, which works from any host of the lab. */
    kubeconfigText: (await host.read(kubeconfig)).replace('127.0.0.1', host.address),
    kubectl,
  };
}

export type Cluster = Awaited<ReturnType<typeof startCluster>>;
