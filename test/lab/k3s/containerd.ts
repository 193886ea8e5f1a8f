// k3s's own containerd, and the images that it imports from DATA/agent/images.
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, openSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { setTimeout as delay } from 'node:timers/promises';
import { promisify } from 'node:util';
import { supervise, unpackBinaries } from './children.ts';
import { save } from './files.ts';
import { log, retry } from './log.ts';
import { configureRegistries } from './registries.ts';
import { IMAGES, systemImageArchive } from './system-image.ts';

export const SOCKET = '/run/k3s/containerd/containerd.sock';
const CTR = `/usr/bin/ctr -a ${SOCKET} -n k8s.io`;
const READERS = [
  [/\.tar$/, 'cat'],
  [/\.(tar\.gz|tgz)$/, 'gzip -dc'],
  [/\.(tar\.zst|tzst)$/, 'zstd -dc'],
  [/\.(tar\.bz2|tbz)$/, 'busybox bzcat'],
];
const shell = (script, ...args) => promisify(execFile)('sh', ['-c', script, 'sh', ...args]);

function configuration(config, agent, snapshotter) {
  const plugin = (name) => `"io.containerd.${name}"`;
  const unused = ['aufs', 'btrfs', 'devmapper', 'zfs', 'blockfile'].map((name) => plugin(`snapshotter.v1.${name}`));
  const cri = `plugins.${plugin('grpc.v1.cri')}`;
  const foreignCni = config.flags['flannel-backend'] === 'none';
  return `version = 2
root = "${agent('containerd')}"
state = "/run/k3s/containerd"
disabled_plugins = [${unused}, ${plugin('internal.v1.opt')}]
[grpc]
address = "${SOCKET}"
[${cri}]
sandbox_image = "${config.flags['pause-image'] ?? IMAGES.pause}"
stream_server_port = "10010"
restrict_oom_score_adj = true
disable_apparmor = true
enable_selinux = ${config.flags.selinux === true}
enable_unprivileged_ports = true
[${cri}.containerd]
snapshotter = "${snapshotter}"
[${cri}.cni]
bin_dir = "/usr/lib/cni"
conf_dir = "${foreignCni ? '/etc/cni/net.d' : agent('etc/cni/net.d')}"
[${cri}.registry]
config_path = "${agent('etc/containerd/certs.d')}"
${configureRegistries(config, agent('etc/containerd/certs.d'))}
`;
}

/** Variables such as CONTAINERD_HTTPS_PROXY are passed only to containerd, without the prefix. */
const ownVariables = () =>
  Object.fromEntries(
    Object.entries(process.env)
      .filter(([name]) => name.startsWith('CONTAINERD_'))
      .map(([name, value]) => [name.slice('CONTAINERD_'.length), value]),
  );

function imageImporter(agent, importing) {
  const directory = agent('images');
  const seen = new Map();
  async function load(file) {
    const { size, mtimeMs } = statSync(file);
    const reader = READERS.find(([pattern]) => pattern.test(file))?.[1];
    if (seen.get(file) === `${size} ${mtimeMs}` || !(reader || file.endsWith('.txt'))) return;
    seen.set(file, `${size} ${mtimeMs}`);
    if (reader) await shell(`${reader} "$1" | ${importing}`, file);
    for (const image of reader ? [] : (readFileSync(file, 'utf8').match(/\S+/g) ?? [])) {
      await shell(`${CTR} images pull --hosts-dir "$1" "$2" >/dev/null`, agent('etc/containerd/certs.d'), image);
    }
    log.info(`Imported images from ${file}`);
  }
  return async () => {
    for (const name of existsSync(directory) ? readdirSync(directory) : []) {
      await load(join(directory, name)).catch(({ message }) =>
        log.error(`Error encountered while importing ${name}: ${message}`),
      );
    }
  };
}

export async function startContainerd(config) {
  const agent = (name) => join(config.data, 'agent', name);
  const snapshotter = config.flags.snapshotter ?? 'overlayfs';
  mkdirSync(agent('etc/cni/net.d'), { recursive: true });
  const file = save(agent('etc/containerd/config.toml'), configuration(config, agent, snapshotter));
  const env = { ...ownVariables(), PATH: `${unpackBinaries(config)}:${process.env.PATH}` };
  const output = openSync(agent('containerd/containerd.log'), 'a');
  supervise('containerd', '/usr/bin/containerd', ['-c', file], { env, output });
  await retry(async () => {
    const socket = connect(SOCKET);
    await once(socket, 'connect');
    socket.destroy();
  }, 50);
  log.info('containerd is now running');

  const importing = `${CTR} images import --snapshotter ${snapshotter} -`;
  const system = shell(importing);
  system.child.stdin.end(systemImageArchive('/', Object.values(IMAGES)));
  await system;
  const importNew = imageImporter(agent, importing);
  await importNew();
  (async () => {
    for (;;) await delay(1000).then(importNew);
  })();
}
