import { expect, test } from 'vitest';
import { docker, file, HOSTS } from './hosts.ts';
import { check, type Fixture, merge } from './machine.ts';

const says = (command: string, value: unknown): Fixture => ({
  programs: { [command]: { stdout: typeof value === 'string' ? value : JSON.stringify(value) } },
});
const context = (Host: string, Name = 'chosen') =>
  merge(HOSTS.laptop, docker(), says('docker context inspect', [{ Name, Endpoints: { docker: { Host } } }]));
const podman = (serviceIsRemote: boolean, URI: string, env = {}) =>
  merge(
    HOSTS.rootlessPodman,
    says('podman info', { host: { cpus: 4, memTotal: 8e9, cgroupVersion: 'v2', serviceIsRemote } }),
    says('podman system connection list', [
      { Name: 'usual', URI, Default: true },
      { Name: 'far', URI: 'ssh://root@build.example:22/run/podman/podman.sock' },
    ]),
    { env },
  );
const MACHINE = 'ssh://core@127.0.0.1:52133/run/user/501/podman/podman.sock';
const isRefused = async (host: Fixture, type = 'kind', given = {}) =>
  (await check(host, given, { type } as never)).failed.includes('runtime.daemon');

test.each<[string, Fixture]>([
  ['ssh', context('ssh://dev@build.example')],
  ['tcp', context('tcp://192.0.2.9:2376')],
  ['IPv6', context('tcp://[2001:db8::9]:2376')],
  ['a name that begins like loopback', context('tcp://127.example.com:2375')],
  ['a Docker too old for contexts', merge(HOSTS.laptop, { env: { DOCKER_HOST: '192.0.2.9:2375' } })],
  [
    "minikube's docker-env",
    merge(context('tcp://127.0.0.1:50123', 'default'), {
      env: { DOCKER_HOST: 'tcp://127.0.0.1:50123', MINIKUBE_ACTIVE_DOCKERD: 'minikube' },
    }),
  ],
  ["Podman's default connection", podman(true, 'ssh://root@build.example:/run/podman/podman.sock')],
  ['CONTAINER_CONNECTION', podman(true, MACHINE, { CONTAINER_CONNECTION: 'far' })],
  ['CONTAINER_HOST', podman(true, MACHINE, { CONTAINER_HOST: 'tcp://192.0.2.9:8888' })],
])('a daemon is on another machine: %s', async (_name, host) => {
  for (const type of ['kind', 'k3d', 'minikube']) expect(await isRefused(host, type)).toBe(true);
  expect([await isRefused(host, 'k3s'), await isRefused(host, 'minikube', { minikubeDriver: 'kvm2' })]).toEqual([
    false,
    false,
  ]);
});

test.each<[string, Fixture]>([
  ['Docker Desktop', context('unix:///Users/ana/.docker/run/docker.sock')],
  ['Colima', context('unix:///Users/ana/.colima/default/docker.sock')],
  ['OrbStack', context('unix:///Users/ana/.orbstack/run/docker.sock')],
  ['Rancher Desktop', context('unix:///Users/ana/.rd/docker.sock')],
  ['rootless', context('unix:///run/user/1000/docker.sock')],
  ['localhost', context('tcp://localhost:2375')],
  ['IPv6 loopback', context('tcp://[::1]:2375')],
  ['its own address', merge(context('tcp://10.9.9.9:2376'), { addresses: ['eth0 10.9.9.9/24'] })],
  ['a sidecar by name', merge(context('tcp://docker:2375'), says('getent ahosts', '127.0.0.1 STREAM docker\n'))],
  ["an alias in ssh's configuration", merge(context('ssh://lima'), says('ssh -G', 'user a\nhostname 127.0.0.1\n'))],
  ['podman machine', podman(true, MACHINE)],
  ['a connection that Podman does not use', podman(false, 'ssh://root@build.example/run/podman/podman.sock')],
])('a daemon is on this machine: %s', async (_name, host) => {
  expect((await check(host, {}, { type: 'kind' })).finding['runtime.state'].level).toBe('pass');
});

test.each<[string, Fixture, boolean]>([
  ["its host's socket", docker({ Name: 'workstation' }), true],
  [
    "its host's socket and network",
    merge(docker({ Name: 'workstation' }), file('/sys/class/net/docker0/mtu', '1500')),
    false,
  ],
  ['a daemon of its own', docker({ Name: 'web-1' }), false],
  [
    'the mark of the image that WSL was given',
    merge(docker({ Name: 'docker-desktop' }), file('/run/WSL/1', '')),
    false,
  ],
])('a container with %s', async (_name, host, refused) => {
  expect(await isRefused(merge(HOSTS.devContainer, host))).toBe(refused);
});
