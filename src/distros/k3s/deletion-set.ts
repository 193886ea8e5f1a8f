// Decides which paths are deleted with k3s. Nothing here reads or changes the host.

import { basename, dirname, join } from 'node:path';
import { isWithin } from '../../host/facts/disks.ts';
import { CONFIG_DIRECTORY, DROP_IN_DIRECTORY, NODE_IDENTITY_DIRECTORY, type Role } from './layout.ts';

/** Everything in these directories belongs to the kubelet or the container runtime. */
export const RUNTIME_DIRECTORIES = ['/var/lib/kubelet', '/run/k3s', '/run/flannel'];

/** The directories that any Kubernetes on this host uses, with the names that k3s creates in each. */
const NODE_DIRECTORIES: Record<string, RegExp> = {
  ...Object.fromEntries(RUNTIME_DIRECTORIES.map((path) => [path, /^(?!lost\+found$)/])),
  '/var/lib/cni': /^(flannel|results|cache)$/,
  '/var/lib/cni/networks': /^cbr0$/,
  [NODE_IDENTITY_DIRECTORY]: /^(password|id)$/,
};

/** A k3s that is still starting may create these paths after the list is read and before k3s is stopped. */
const MADE_AT_START = [
  ...RUNTIME_DIRECTORIES,
  '/var/lib/cni/flannel',
  '/var/lib/cni/results',
  '/var/lib/cni/networks/cbr0',
];

/**
 * The names that k3s creates below its data directory. `slipway-` marks a bundle's images, and `before-restore-` marks
 * the files that a restore replaced.
 */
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

/** Users may add files to these directories at any time, so they are never deleted recursively. */
const CONFIG_DIRECTORIES: Record<string, RegExp> = {
  [CONFIG_DIRECTORY]: /^k3s\.yaml$/,
  [DROP_IN_DIRECTORY]: /^$/,
};

/** Returns every directory that k3s may share with other software, with parents before their subdirectories. */
export function sharedDirectories(dataDir: string): Record<string, RegExp> {
  const data = Object.entries(DATA_DIRECTORIES).map(([name, makes]) => [join(dataDir, name), makes]);
  return { [dataDir]: /^$/, ...Object.fromEntries(data), ...NODE_DIRECTORIES, ...CONFIG_DIRECTORIES };
}

/** What is on the host now. */
export interface Footprint {
  dataDir: string;
  role: Role;
  /**
   * `configured` means that Slipway's drop-in exists without a service. A receipt alone proves nothing, and is `none`.
   */
  mark: 'installed' | 'removing' | 'configured' | 'none';
  hasOtherKubelet: boolean;
  /** The paths in each shared directory that exists. */
  listings: Record<string, string[]>;
  /** The files that k3s's install script creates. */
  programs: string[];
  /** Files that only Slipway writes, with its drop-in last. */
  own: string[];
}

export interface DeletionSet {
  /** These paths are deleted recursively, in this order. */
  removes: string[];
  keeps: string[];
  /** These directories are deleted if they are empty afterwards, the deepest first. */
  prunes: string[];
  /** Whether the kubelet's mounts, the network interfaces and the firewall rules belong to this k3s. */
  ownsNode: boolean;
}

/**
 * `before` lists the paths that existed before the install. Without it, only names that k3s is known to create are
 * deleted.
 */
export function deletionSet(footprint: Footprint, before: string[] | undefined): DeletionSet {
  const { dataDir, role, mark, listings } = footprint;
  const shared = sharedDirectories(dataDir);
  const ownsNode = (mark === 'installed' || mark === 'removing') && !footprint.hasOtherKubelet;
  const isNew = (path: string): boolean => !before?.includes(path);
  // A worker keeps its node password, because the server would reject it without that password if it joined again.
  const isUsed = (path: string): boolean =>
    path in NODE_DIRECTORIES ? ownsNode && (path !== NODE_IDENTITY_DIRECTORY || role === 'server') : mark !== 'none';
  // If the data directory is the user's, such as /mnt, they may later create their own `data` or `storage` in it.
  const neverWhole = [
    dataDir,
    ...Object.keys(CONFIG_DIRECTORIES),
    // Podman and nerdctl may have started to use these directories after the install.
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

/** Lists every path, with one line for each directory. */
export function describePaths(paths: string[]): string[] {
  return [...Map.groupBy(paths, dirname)].flatMap(([directory, inside]) =>
    inside.length === 1 ? inside : `in ${directory}: ${inside.map((path) => basename(path)).join(', ')}`,
  );
}
