// What runs on every node, server or agent, once it has its certificates.
import { closeSync, existsSync, openSync } from 'node:fs';
import { join } from 'node:path';
import { connect, reconciler } from '../provisioner/kube.ts';
import { localPath, runProvisioner } from '../provisioner/provisioner.ts';
import { startComponent } from './children.ts';
import { commaList, nodeTaints } from './config.ts';
import { SOCKET } from './containerd.ts';
import { checkFamilies } from './families.ts';
import { save } from './files.ts';
import { fatal } from './log.ts';
import { podNetwork } from './network.ts';
import { kubeconfig } from './pki.ts';

/** The minikube stand-in runs this code with a plain Kubernetes version, and must not be detected as k3s. */
const posesAsK3s = ({ version }) => version.includes('+k3s');

function startKubelet(config, settings, node, file) {
  const { flags } = config;
  if (!existsSync('/dev/kmsg'))
    fatal('kubelet exited: failed to create kubelet: open /dev/kmsg: no such file or directory');
  closeSync(openSync('/dev/kmsg'));
  const configuration = {
    apiVersion: 'kubelet.config.k8s.io/v1beta1',
    kind: 'KubeletConfiguration',
    authentication: { x509: { clientCAFile: file('client-ca.crt') } },
    tlsCertFile: file('serving-kubelet.crt'),
    tlsPrivateKeyFile: file('serving-kubelet.key'),
    containerRuntimeEndpoint: `unix://${SOCKET}`,
    cgroupDriver: 'cgroupfs',
    clusterDNS: settings.ClusterDNS.split(','),
    clusterDomain: settings.ClusterDomain,
    resolvConf: flags['resolv-conf'] || '/etc/resolv.conf',
    providerID: posesAsK3s(config) ? `k3s://${node.name}` : undefined,
    failSwapOn: false,
    // Nodes share this machine's disk, which may be nearly full.
    evictionHard: { 'nodefs.available': '1%', 'imagefs.available': '1%' },
    imageGCHighThresholdPercent: 100,
    serializeImagePulls: false,
    volumePluginDir: '/run/k3s/volume-plugins',
  };
  const kubelet = {
    config: save(file('etc/kubelet.conf.d/00-k3s-defaults.conf'), JSON.stringify(configuration)),
    kubeconfig: file('kubelet.kubeconfig'),
    'hostname-override': node.name,
    'node-ip': node.ips.join(),
    'node-labels': [
      ...(posesAsK3s(config) ? ['node.kubernetes.io/instance-type=k3s'] : []),
      ...commaList(flags['node-label']),
    ].join(),
    'register-with-taints': nodeTaints(flags).join(),
    'housekeeping-interval': '60s',
  };
  startComponent(config, 'kubelet', kubelet, flags['kubelet-arg']);
}

function startKubeProxy(config, settings, node, file) {
  const proxy = {
    kubeconfig: file('kubeproxy.kubeconfig'),
    'hostname-override': node.name,
    'cluster-cidr': settings.ClusterIPRange,
    'healthz-bind-address': '127.0.0.1',
    // Any other value would change the kernel that the lab shares with this machine.
    'conntrack-max-per-core': 0,
    'conntrack-tcp-timeout-established': '0s',
    'conntrack-tcp-timeout-close-wait': '0s',
    'oom-score-adj': 0,
  };
  startComponent(config, 'kube-proxy', proxy, config.flags['kube-proxy-arg']);
}

function annotations({ role, flags }, node) {
  const args = flags.given.flatMap((arg) => arg.match(/^(--[^=]+)=(.*)$/s)?.slice(1) ?? [arg]);
  const masked = args.map((arg, index) => (/^(-t|--(agent-)?token)$/.test(args[index - 1]) ? '********' : arg));
  return {
    'k3s.io/hostname': node.name,
    'k3s.io/internal-ip': node.ips.join(),
    'k3s.io/external-ip': node.externalIps.join() || undefined,
    'k3s.io/node-args': JSON.stringify([role, ...masked]),
  };
}

async function storageDirectory(kube) {
  const { data } = await kube.get('/api/v1/namespaces/kube-system/configmaps/local-path-config');
  return JSON.parse(data['config.json']).nodePathMap[0].paths[0];
}

/** Resolves once the node is registered and has its pod network. */
export function startNode(config, settings, node, { url, ca, clientCa, serverName, pairs }, onNodes = (_nodes) => {}) {
  node.ips = checkFamilies(settings, node.ips);
  const file = (name) => join(config.data, 'agent', name);
  save(file('server-ca.crt'), ca);
  save(file('client-ca.crt'), clientCa);
  for (const [kind, pair] of Object.entries(pairs)) {
    save(file(`${kind}.key`), pair.key);
    save(file(`${kind}.crt`), pair.cert);
    const [, user] = kind.split('client-');
    if (user) save(file(`${user.replace('-', '')}.kubeconfig`), kubeconfig(url, ca, pair, serverName));
  }
  startKubelet(config, settings, node, file);

  const kube = connect(file('k3scontroller.kubeconfig'));
  const network = podNetwork(config, settings, node);
  let registeredAs = '';
  return new Promise((resolve) => {
    const sync = reconciler(async () => {
      onNodes(nodes());
      const self = nodes().find(({ metadata }) => metadata.name === node.name);
      if (!self?.spec.podCIDR) return;
      const flannel = network.sync(self, nodes());
      if (registeredAs === self.metadata.uid) return;
      await kube.patch(`/api/v1/nodes/${node.name}`, {
        metadata: { annotations: { ...(posesAsK3s(config) && annotations(config, node)), ...flannel } },
      });
      if (!registeredAs) {
        if (!settings.DisableKubeProxy) startKubeProxy(config, settings, node, file);
        if (!settings.Disables['local-storage'])
          runProvisioner(
            kube,
            localPath(node.name, () => storageDirectory(kube)),
          );
      }
      registeredAs = self.metadata.uid;
      resolve();
    });
    const nodes = kube.watch('/api/v1/nodes', sync);
  });
}
