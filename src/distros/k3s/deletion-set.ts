// Which paths go with k3s. Nothing here touches the host.

import { basename, dirname, join } from 'node:path';
import { isWithin } from '../../host/facts/disks.ts';
import { CONFIG_DIRECTORY, DROP_IN_DIRECTORY, NODE_IDENTITY_DIRECTORY, type Role } from './layout.ts';

/** The kubelet's and the container runtime's, in which every name is theirs. */
export const RUNTIME_DIRECTORIES = ['/var/lib/kubelet', '/run/k3s', '/run/flannel'];

/** The directories that any Kubernetes on this host uses, with the names that k3s makes in each. */
const NODE_DIRECTORIES: Record<string, RegExp> = {
  ...Object.fromEntries(RUNTIME_DIRECTORIES.map((path) => [path, /^(?!lost\+found$)/])),
  '/var/lib/cni': /^(flannel|results|cache)$/,
  '/var/lib/cni/networks': /^cbr0$/,
  [NODE_IDENTITY_DIRECTORY]: /^(password|id)$/,
};

/** A k3s that is still starting makes these while the list is being read, and before it is stopped. */
const MADE_AT_START = [
  ...RUNTIME_DIRECTORIES,
  '/var/lib/cni/flannel',
  '/var/lib/cni/results',
  '/var/lib/cni/networks/cbr0',
];

/** The same below the data directory. `slipway-` marks a bundle's images, and `before-restore-` what a restore replaced. */
const DATA_DIRECTORIES: Record<string, RegExp> = {
  agent:
    /^((client|server|serving)-[\w-]+\.(crt|key)|(k3scontroller|kubelet|kubeproxy)\.kubeconfig|containerd|pod-manifests)$/,
  'agent/etc': /^(cni|flannel|crictl\.yaml|k3s-[\w-]+-load-balancer\.json)$/,
  'agent/etc/containerd': /^(config\.toml|certs\.d)$/,
  'agent/etc/kubelet.conf.d': /^(00-k3s-defaults|10-cli-config)\.conf$|^20-cli-config-dir$/,
  'agent/images': /^slipway-|^\.cache\.json$/,
  data: /^([0-9a-f]{64}(-tmp)?|current|previous|cni|\.lock)$/,
  server: /^((agent-|node-)?token|cred|db|etc|tls|kine\.sock|before-restore-.+)$/,
  'server/manifests': /^(ccm|coredns|local-storage|rolebindings|runtimes|traefik)\.yaml$|^metrics-server$/,
  'server/static': /^$/,
  'server/static/charts': /^traefik(-crd)?-\d.*\.tgz$/,
  storage: /^pvc-[0-9a-f-]{36}_|^\.slipway-/,
};

/** Users put files in these at any time, so they never go whole. */
const CONFIG_DIRECTORIES: Record<string, RegExp> = {
  [CONFIG_DIRECTORY]: /^k3s\.yaml$/,
  [DROP_IN_DIRECTORY]: /^$/,
};

/** Every directory that k3s may share with others, each before those in it. */
export function sharedDirectories(dataDir: string): Record<string, RegExp> {
  const data = Object.entries(DATA_DIRECTORIES).map(([name, makes]) => [join(dataDir, name), makes]);
  return { [dataDir]: /^$/, ...Object.fromEntries(data), ...NODE_DIRECTORIES, ...CONFIG_DIRECTORIES };
}

/** What is on the host now. */
export interface Footprint {
  dataDir: string;
  role: Role;
  /** `configured`: Slipway's drop-in is there without a service. `none`: a receipt alone shows nothing. */
  mark: 'installed' | 'removing' | 'configured' | 'none';
  hasOtherKubelet: boolean;
  /** The paths in each shared directory that exists. */
  listings: Record<string, string[]>;
  /** What k3s's install script makes. */
  programs: string[];
  /** Files that only Slipway writes, with its drop-in last. */
  own: string[];
}

export interface DeletionSet {
  /** In order. Each goes with all that is in it. */
  removes: string[];
  keeps: string[];
  /** Directories that go if they are empty afterwards, the deepest first. */
  prunes: string[];
  /** Whether the kubelet's mounts and the cluster's links and firewall rules are this k3s's. */
  ownsNode: boolean;
}

/** `before` is the receipt's note of what was there. With none, only names that k3s is known to make can go. */
export function deletionSet(footprint: Footprint, before: string[] | undefined): DeletionSet {
  const { dataDir, role, mark, listings } = footprint;
  const shared = sharedDirectories(dataDir);
  const ownsNode = (mark === 'installed' || mark === 'removing') && !footprint.hasOtherKubelet;
  const isNew = (path: string): boolean => !before?.includes(path);
  // A worker keeps its password, without which the server would refuse it if it came back.
  const isUsed = (path: string): boolean =>
    path in NODE_DIRECTORIES ? ownsNode && (path !== NODE_IDENTITY_DIRECTORY || role === 'server') : mark !== 'none';
  // Under a directory of the user's, such as /mnt, they may yet make or use a `data` or a `storage` of their own.
  const neverWhole = [
    dataDir,
    ...Object.keys(CONFIG_DIRECTORIES),
    // Podman and nerdctl may have begun to use these since.
    ...Object.keys(NODE_DIRECTORIES).filter((path) => isWithin(path, '/var/lib/cni')),
    ...(isNew(dataDir) ? [] : [join(dataDir, 'data'), join(dataDir, 'storage')]),
  ];

  const made = Object.entries(listings).flatMap(([directory, paths]) => {
    if (!isUsed(directory)) return [];
    if (before && isNew(directory) && !neverWhole.includes(directory)) return [directory];
    return paths.filter((path) => shared[directory]?.test(basename(path)) && isNew(path) && !(path in shared));
  });
  const present = Object.values(listings).flat();
  const coming = MADE_AT_START.filter(
    (path) => ownsNode && mark === 'installed' && isNew(path) && !(path in listings) && !present.includes(path),
  );
  const all = [...made, ...coming, ...(mark === 'none' ? [] : footprint.programs.filter(isNew)), ...footprint.own];
  const removes = all.filter((path) => !all.some((other) => other !== path && isWithin(path, other)));
  return {
    removes,
    keeps: present.filter((path) => !(path in shared) && !removes.some((removed) => isWithin(path, removed))),
    prunes: Object.keys(shared)
      .filter((path) => isNew(path) && (isUsed(path) || path in CONFIG_DIRECTORIES))
      .reverse(),
    ownsNode,
  };
}

/** Every path, on one line for each directory. */
export function describePaths(paths: string[]): string[] {
  return [...Map.groupBy(paths, dirname)].flatMap(([directory, inside]) =>
    inside.length === 1 ? inside : `in ${directory}: ${inside.map((path) => basename(path)).join(', ')}`,
  );
}
