import type { Host, RunOptions } from './host/host.ts';
import type { HostOptions } from './host/spec.ts';
import type { Lab } from './lab.ts';
import { nodeImage } from './settings.ts';
import { waitFor } from './wait.ts';

export type ClusterOptions = HostOptions & {
  /** kind's `networking` settings and extra nodes. */
  networking?: object;
  workers?: number;
};

/** Real kind, run by hand, pulling every image from the lab's registry. */
async function createKind(host: Host, { networking, workers = 0 }: ClusterOptions) {
  const mirror = '[host."https://registry.lab.test"]\ncapabilities = ["pull", "resolve"]\nca = "/opt/lab/ca.crt"\n';
  await host.write('/srv/certs.d/_default/hosts.toml', mirror);
  const extraMounts = [
    { hostPath: '/srv/certs.d', containerPath: '/etc/containerd/certs.d' },
    { hostPath: '/opt/lab/ca.crt', containerPath: '/opt/lab/ca.crt', readOnly: true },
  ];
  const config = {
    kind: 'Cluster',
    apiVersion: 'kind.x-k8s.io/v1alpha4',
    networking: { apiServerAddress: host.address, ...networking },
    nodes: ['control-plane', ...Array(workers).fill('worker')].map((role) => ({ role, extraMounts })),
  };
  await host.must(`/opt/lab/bin/kind create cluster --name theirs --image ${nodeImage} --config - --retain`, {
    input: JSON.stringify(config),
  });
}

export async function startCluster(lab: Lab, name: string, options: ClusterOptions) {
  const host = await lab.host(name, { ...options, docker: true });
  await createKind(host, options);
  const kubeconfig = '/root/.kube/config';
  const kubectl = (args: string[], more: RunOptions = {}) => host.kubectl(args, { kubeconfig, ...more });
  await waitFor(() => kubectl(['wait', '--for=condition=Ready', 'nodes', '--all']));
  await waitFor(() => kubectl(['-n', 'kube-system', 'wait', '--for=condition=Available', 'deployment/coredns']));
  await waitFor(() => kubectl(['get', 'serviceaccount', 'default']));
  return {
    host,
    /** Its path on `host`. */
    kubeconfig,
    /** Its text, which works from any host of the lab. */
    kubeconfigText: await host.read(kubeconfig),
    kubectl,
  };
}

export type Cluster = Awaited<ReturnType<typeof startCluster>>;
