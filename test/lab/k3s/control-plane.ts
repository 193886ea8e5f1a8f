import { join } from 'node:path';
import { startComponent } from './children.ts';
import { LOCAL_ETCD } from './datastore.ts';
import { hostOf } from './families.ts';
import { save } from './files.ts';
import { issueClient, keptPair, kubeconfig, readTls, tlsFile } from './pki.ts';

export const apiserverUrl = ({ HTTPSPort }) => `https://127.0.0.1:${HTTPSPort + 1}`;

const pairFiles = (config, name) => [tlsFile(config, `${name}.crt`), tlsFile(config, `${name}.key`)];

export function startApiserver({ config, settings, addresses, tunnels }) {
  const [cert, key] = pairFiles(config, 'serving-kube-apiserver');
  const [clientCert, clientKey] = pairFiles(config, 'client-admin');
  const flags = {
    'etcd-servers': LOCAL_ETCD,
    'bind-address': '127.0.0.1',
    'secure-port': settings.HTTPSPort + 1,
    'advertise-address': hostOf(addresses[0]),
    'egress-selector-config-file': tunnels?.file,
    // The API server would publish its loopback port. The k3s server publishes the public API port instead.
    'endpoint-reconciler-type': 'none',
    'service-cluster-ip-range': settings.ServiceIPRange,
    'service-node-port-range': config.flags['service-node-port-range'],
    'allow-privileged': true,
    'anonymous-auth': false,
    'authorization-mode': 'Node,RBAC',
    'enable-admission-plugins': 'NodeRestriction',
    'enable-bootstrap-token-auth': true,
    'enable-priority-and-fairness': false,
    profiling: false,
    'tls-cert-file': cert,
    'tls-private-key-file': key,
    'client-ca-file': tlsFile(config, 'client-ca.crt'),
    'requestheader-client-ca-file': tlsFile(config, 'request-header-ca.crt'),
    'requestheader-allowed-names': 'system:auth-proxy',
    'requestheader-username-headers': 'X-Remote-User',
    'requestheader-group-headers': 'X-Remote-Group',
    'service-account-issuer': `https://kubernetes.default.svc.${settings.ClusterDomain}`,
    'service-account-key-file': tlsFile(config, 'service.key'),
    'service-account-signing-key-file': tlsFile(config, 'service.key'),
    'kubelet-preferred-address-types': 'InternalIP,ExternalIP,Hostname',
    'kubelet-certificate-authority': tlsFile(config, 'server-ca.crt'),
    'kubelet-client-certificate': clientCert,
    'kubelet-client-key': clientKey,
  };
  startComponent(config, 'kube-apiserver', flags, config.flags['kube-apiserver-arg'], { env: { GOGC: '200' } });
}

export function adminKubeconfig(config, settings) {
  const admin = keptPair(config, 'client-admin', 'client', () => issueClient(config, 'system:admin', 'system:masters'));
  const content = kubeconfig(apiserverUrl(settings), readTls(config, 'server-ca.crt'), admin);
  return { admin, adminPath: save(join(config.data, 'server/cred/admin.kubeconfig'), content) };
}

export function startControllers({ config, settings, usesEtcd, adminPath }) {
  const common = {
    kubeconfig: adminPath,
    'secure-port': 0,
    'leader-elect': usesEtcd,
    'leader-elect-lease-duration': '10s',
    'leader-elect-renew-deadline': '8s',
    'kube-api-qps': 200,
    'kube-api-burst': 400,
  };
  const manager = {
    ...common,
    controllers: '*,tokencleaner',
    'allocate-node-cidrs': true,
    'cluster-cidr': settings.ClusterIPRange,
    'service-cluster-ip-range': settings.ServiceIPRange,
    'root-ca-file': tlsFile(config, 'server-ca.crt'),
    'service-account-private-key-file': tlsFile(config, 'service.key'),
    'flex-volume-plugin-dir': '/run/k3s/volume-plugins',
    'pvclaimbinder-sync-period': '3s',
  };
  startComponent(config, 'kube-controller-manager', manager, config.flags['kube-controller-manager-arg']);
  startComponent(config, 'kube-scheduler', common, config.flags['kube-scheduler-arg']);
}
