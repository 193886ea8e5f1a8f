// The flags of `k3s server` and `k3s agent`. A name ending in ? is a switch, one ending in * repeats.

export function flagTable(names) {
  const kinds = { '?': 'switch', '*': 'list' };
  const entries = names.trim().split(/\s+/);
  return new Map(entries.map((name) => [name.replace(/[?*]$/, ''), kinds[name.at(-1)] ?? 'text']));
}

const BOTH = `config debug? v vmodule log alsologtostderr? server token token-file data-dir lb-server-port
  node-name with-node-id? node-label* node-taint* node-ip* node-external-ip* node-internal-dns* node-external-dns*
  bind-address flannel-iface flannel-conf flannel-cni-conf resolv-conf kubelet-arg* kube-proxy-arg* snapshotter
  private-registry disable-default-registry-endpoint? pause-image selinux? prefer-bundled-bin? enable-pprof?
  protect-kernel-defaults? container-runtime-endpoint image-service-endpoint default-runtime docker? rootless?
  nonroot-devices? image-credential-provider-bin-dir image-credential-provider-config vpn-auth vpn-auth-file`;

const SERVER = `tls-san* tls-san-security? https-listen-port advertise-address advertise-port agent-token
  agent-token-file write-kubeconfig write-kubeconfig-mode write-kubeconfig-group cluster-cidr* service-cidr*
  cluster-dns* cluster-domain service-node-port-range flannel-backend flannel-external-ip? flannel-ipv6-masq?
  egress-selector-mode servicelb-namespace disable* disable-network-policy? disable-helm-controller?
  disable-cloud-controller? disable-kube-proxy? default-local-storage-path secrets-encryption?
  secrets-encryption-provider embedded-registry? supervisor-metrics? system-default-registry helm-job-image
  kube-apiserver-arg* kube-controller-manager-arg* kube-scheduler-arg* kube-cloud-controller-manager-arg* etcd-arg*
  cluster-init? cluster-reset? cluster-reset-restore-path datastore-endpoint datastore-cafile datastore-certfile
  datastore-keyfile etcd-expose-metrics? etcd-disable-snapshots? etcd-snapshot-name etcd-snapshot-dir
  etcd-snapshot-retention etcd-snapshot-schedule-cron etcd-snapshot-compress? etcd-s3? etcd-s3-endpoint
  etcd-s3-endpoint-ca etcd-s3-skip-ssl-verify? etcd-s3-access-key etcd-s3-secret-key etcd-s3-bucket etcd-s3-region
  etcd-s3-directory etcd-s3-insecure? etcd-s3-timeout`;

export const FLAGS = { agent: flagTable(`${BOTH} disable-apiserver-lb?`), server: flagTable(`${BOTH} ${SERVER}`) };

const SHORT = { c: 'config', d: 'data-dir', l: 'log', o: 'write-kubeconfig', s: 'server', t: 'token', i: 'node-ip' };
export const longName = (name, table) => (name === 'o' && table.has('output') ? 'output' : (SHORT[name] ?? name));

export const VARIABLES = {
  server: 'K3S_URL',
  token: 'K3S_TOKEN',
  'token-file': 'K3S_TOKEN_FILE',
  'agent-token': 'K3S_AGENT_TOKEN',
  'agent-token-file': 'K3S_AGENT_TOKEN_FILE',
  'data-dir': 'K3S_DATA_DIR',
  'node-name': 'K3S_NODE_NAME',
  'resolv-conf': 'K3S_RESOLV_CONF',
  'cluster-init': 'K3S_CLUSTER_INIT',
  'lb-server-port': 'K3S_LB_SERVER_PORT',
  'write-kubeconfig': 'K3S_KUBECONFIG_OUTPUT',
  'write-kubeconfig-mode': 'K3S_KUBECONFIG_MODE',
};

function parseSwitch(name, value) {
  if (/^(1|t|true)$/i.test(value)) return true;
  if (/^(0|f|false)$/i.test(value)) return false;
  throw new Error(`invalid boolean value "${value}" for -${name}: parse error`);
}

/** Returns the flags by name, and the other arguments as `operands`. */
export function parseFlags(args, table) {
  const flags = { operands: [] };
  const rest = [...args];
  while (rest.length) {
    const arg = rest.shift();
    const [, given, inline] = arg.match(/^--?([^=]+)(?:=(.*))?$/s) ?? [];
    if (!given) {
      flags.operands.push(arg);
      continue;
    }
    const name = longName(given, table);
    const kind = table.get(name);
    if (!kind) throw new Error(`flag provided but not defined: -${given}`);
    const value = inline ?? (kind === 'switch' ? 'true' : rest.shift());
    if (value === undefined) throw new Error(`flag needs an argument: -${given}`);
    if (kind === 'list') flags[name] = [...(flags[name] ?? []), value];
    else flags[name] = kind === 'switch' ? parseSwitch(name, value) : value;
  }
  return flags;
}

export function milliseconds(duration = '0') {
  const units = { ms: 1, s: 1000, m: 60_000, h: 3_600_000 };
  if (!/^(0|([\d.]+(ms|s|m|h))+)$/.test(duration)) throw new Error(`time: invalid duration "${duration}"`);
  return [...duration.matchAll(/([\d.]+)(ms|s|m|h)/g)].reduce((sum, [, count, unit]) => sum + count * units[unit], 0);
}
