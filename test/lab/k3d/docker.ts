// Nodes in real Docker, for the stand-ins of k3d and minikube. Each runs the stand-in for k3s.
import { execFileSync, spawn, spawnSync } from 'node:child_process';
import { chmodSync, mkdirSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { save } from '../k3s/files.ts';
import { launcher } from '../k3s/launcher.ts';
import { addBusybox, inScratchDirectory } from '../k3s/system-image.ts';

export function docker(args, input?) {
  const { status, stdout, stderr, error } = spawnSync('docker', args, { input, encoding: 'utf8' });
  if (status !== 0) throw new Error(stderr?.trim() || error?.message || `docker ${args[0]} failed`);
  return stdout.trim();
}

export const dockerSucceeds = (args) => spawnSync('docker', args, { stdio: 'ignore' }).status === 0;
export const repeat = (flag, values = []) => values.flatMap((value) => [flag, value]);
export const labelFlags = (labels) =>
  repeat(
    '--label',
    Object.entries(labels).map(([key, value]) => `${key}=${value}`),
  );

/** Every container with the label, stopped ones too, as `docker inspect` describes it, by name. */
export function containers(label) {
  const ids = docker(['ps', '-aq', '--filter', `label=${label}`]).match(/\S+/g);
  const found = ids ? JSON.parse(docker(['inspect', ...ids])) : [];
  const named = found.map((container) => ({
    ...container,
    name: container.Name.slice(1),
    labels: container.Config.Labels,
  }));
  return named.sort((one, other) => one.name.localeCompare(other.name));
}

const tar = (directory, names) =>
  execFileSync('tar', ['-C', directory, '--owner=0', '--group=0', '-c', ...names], { maxBuffer: 2 ** 28 });

/** `files` maps absolute paths to contents. */
export function putFiles(container, files, mode = 0o644) {
  if (!Object.keys(files).length) return;
  inScratchDirectory((directory) => {
    for (const [path, content] of Object.entries(files)) chmodSync(save(join(directory, path), content), mode);
    docker(
      ['cp', '-', `${container}:/`],
      tar(
        directory,
        Object.keys(files).map((path) => `.${path}`),
      ),
    );
  });
}

/** What a node does before Kubernetes starts. With cgroup v2, a group that has processes cannot have subgroups. */
export const PREPARE_NODE = `#!/bin/sh -e
/opt/lab/bin/prepare-for-kubelet
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  mkdir -p /sys/fs/cgroup/init
  xargs -rn1 </sys/fs/cgroup/cgroup.procs >/sys/fs/cgroup/init/cgroup.procs || true
  sed 's/[a-z_]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
fi
`;

/**
 * A node image contains only busybox and /etc. Its containers mount the host's binaries, but not the host's trusted
 * CAs.
 */
export function ensureImage(name, entrypoint, files = {}) {
  if (dockerSucceeds(['image', 'inspect', name])) return;
  const archive = inScratchDirectory((directory) => {
    chmodSync(directory, 0o755);
    addBusybox('/', directory);
    for (const path of ['etc/ssl/certs', 'root', 'var/lib', 'opt/lab'])
      mkdirSync(join(directory, path), { recursive: true });
    for (const path of ['lib', 'lib64']) symlinkSync(`usr/${path}`, join(directory, path));
    symlinkSync('../run', join(directory, 'var/run'));
    const settings = ['alternatives', 'passwd', 'group', 'os-release', 'protocols'].map((file) => `/etc/${file}`);
    execFileSync('cp', ['-dr', ...settings, join(directory, 'etc')]);
    for (const [path, content] of Object.entries(files)) save(join(directory, path), content, 0o755);
    return tar(directory, ['.']);
  });
  const changes = ['ENV PATH=/bin/aux:/usr/sbin:/usr/bin:/bin', `ENTRYPOINT ${JSON.stringify([entrypoint])}`];
  docker(['import', ...repeat('-c', changes), '-', name], archive);
}

export const k3sFiles = (version) =>
  Object.fromEntries(['/bin/k3s', '/bin/aux/kubectl', '/bin/aux/ctr'].map((path) => [path, launcher(version)]));

export const BORROWED = ['/usr:/usr:ro', '/opt/lab:/opt/lab:ro', '/etc/resolv.conf:/etc/resolv.host:ro'];

export const nodeFlags = (name) => [
  ...['--name', name, '--hostname', name, '--privileged', '--init', '--cgroupns=private', '--tmpfs=/run:exec'],
  // Docker's own resolver is on loopback, which pods cannot reach.
  ...['--env', 'K3S_RESOLV_CONF=/etc/resolv.host', ...repeat('--volume', BORROWED)],
];

/** Starts a node, and resolves once its k3s logs that it is running. */
export function startNode(name, timeoutMs = 0) {
  const since = `${Date.now() / 1000}`;
  docker(['start', name]);
  const logs = spawn('docker', ['logs', '--follow', '--since', since, name], { timeout: timeoutMs });
  let last = '';
  return new Promise((resolve, reject) => {
    logs.stdout.resume();
    createInterface({ input: logs.stderr }).on('line', (line) => {
      last = line;
      if (line.includes('level=fatal')) reject(new Error(`node ${name} failed to get ready: ${line}`));
      if (line.includes('is up and running')) resolve();
    });
    logs.on('close', () =>
      reject(new Error(`node ${name} failed to get ready: ${logs.killed ? 'context deadline exceeded' : last}`)),
    );
  }).finally(() => logs.kill());
}

/** Loads an archive, or an image from Docker, into each node's containerd. */
export function importImage(nodes, image, isFile) {
  const read = isFile ? 'cat "$1"' : 'docker save "$1"';
  for (const node of nodes) {
    const script = `${read} | docker exec -i "$2" ctr images import -`;
    execFileSync('bash', ['-o', 'pipefail', '-c', script, 'import', image, node], { stdio: 'pipe' });
  }
}
