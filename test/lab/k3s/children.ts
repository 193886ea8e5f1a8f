// The components that the real k3s embeds run here as child processes, which exit with it.

import { execFileSync, spawn } from 'node:child_process';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { copyFileSync, existsSync, mkdirSync, renameSync, rmSync, symlinkSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { createInterface } from 'node:readline';
import { fatal, log } from './log.ts';

// k3d waits for the kubelet's log line that says that it has registered.
const CHATTER = /^I\d{4} (?!.*Successfully registered node)|addrConn.createTransport|Skipping API/;
const children = new Map();
let stopping = false;

export const run = (program, args, input?) =>
  execFileSync(program, args, { input, encoding: 'utf8', stdio: 'pipe', env: childEnvironment() });

function childEnvironment(extra = {}) {
  const { NOTIFY_SOCKET: _socket, ...inherited } = process.env;
  return { ...inherited, ...extra };
}

/** Excludes pods and services from the proxy, but not the nodes. */
export function extendNoProxy({ ClusterIPRange, ServiceIPRange, ClusterDomain }) {
  const given = process.env.NO_PROXY || process.env.no_proxy;
  delete process.env.no_proxy;
  process.env.NO_PROXY = [given, '.svc', `.${ClusterDomain}`, ClusterIPRange, ServiceIPRange].filter(Boolean).join();
}

const unpacked = (config) => join(config.data, 'data', createHash('sha256').update(config.version).digest('hex'));

/** The killall script finds pods by the path of their shim, so the shim must be a copy in the data directory. */
export function unpackBinaries(config) {
  const bin = join(unpacked(config), 'bin');
  const shim = join(bin, 'containerd-shim-runc-v2');
  if (!existsSync(shim)) {
    mkdirSync(bin, { recursive: true });
    copyFileSync('/usr/bin/containerd-shim-runc-v2', `${shim}.new`);
    renameSync(`${shim}.new`, shim);
  }
  link(unpacked(config), join(config.data, 'data/current'));
  return bin;
}

export function link(target, path) {
  mkdirSync(dirname(path), { recursive: true });
  rmSync(path, { force: true });
  symlinkSync(target, path);
  return path;
}

/**
 * Creates a link that gives a component k3s's process name, which is what a list of listening ports shows for the real
 * k3s.
 */
export const disguise = (config, name, program) =>
  link(program, join(unpacked(config), 'parts', name, `k3s-${config.role}`));

export function supervise(name, program, args, options = {}) {
  const { env, output = 'pipe', onExit } = options;
  const child = spawn('setpriv', ['--pdeathsig', 'KILL', program, ...args], {
    env: childEnvironment(env),
    stdio: ['ignore', output, output],
  });
  children.set(name, child);
  let recent = [];
  if (child.stderr) {
    child.stdout.resume();
    createInterface({ input: child.stderr }).on('line', (line) => {
      recent = [...recent.slice(-40), line];
      if (!CHATTER.test(line)) console.error(line);
    });
  }
  child.on('close', (code, signal) => {
    if (stopping) return;
    const lastWords = recent.join('\n');
    onExit?.(lastWords);
    // A leader election that is lost on a busy machine is not an error of the installer under test.
    if (!/leaderelection lost/i.test(lastWords)) fatal(`${name} exited: ${recent.at(-1) ?? signal ?? code}`);
    log.warn(`${name} lost its lease`);
    supervise(name, program, args, options);
  });
}

/** Starts a Kubernetes component. `extra` contains the user's `key=value` arguments, which take precedence. */
export function startComponent(config, name, flags, extra = [], options = {}) {
  const overrides = Object.fromEntries(extra.map((arg) => arg.match(/^-*([^=]*)=?(.*)$/s).slice(1)));
  const args = Object.entries({ ...flags, ...overrides, version: config.version })
    .filter(([key, value]) => value !== undefined && (value !== '' || key in overrides))
    .map(([key, value]) => `--${key}=${value === '' ? true : value}`);
  log.info(`Running ${name} ${args.join(' ')}`);
  const program = `/opt/lab/kubernetes/${config.version.match(/[\d.]+/)[0]}/${name}`;
  supervise(name, disguise(config, name, program), args, options);
}

export async function stopChildren() {
  stopping = true;
  const etcd = children.get('etcd');
  for (const child of children.values()) child.kill(child === etcd ? 'SIGTERM' : 'SIGKILL');
  if (etcd?.exitCode === null) await once(etcd, 'exit', { signal: AbortSignal.timeout(5000) }).catch(() => {});
}

export async function notifyReady() {
  // When root runs it, systemd-notify sends the notification on behalf of its parent.
  if (process.env.NOTIFY_SOCKET) await once(spawn('systemd-notify', ['--ready'], { stdio: 'inherit' }), 'exit');
}

export const listen = (server, port, host) =>
  new Promise((resolve) => {
    server.on('error', ({ code, message }) => {
      const reason = code === 'EADDRINUSE' ? 'address already in use' : message;
      fatal(`listen tcp ${host ?? ''}:${port}: bind: ${reason}`);
    });
    server.listen(port, host, resolve);
  });
