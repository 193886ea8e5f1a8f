import fc from 'fast-check';
import { expect, test } from 'vitest';
import { chooseDistro } from '../../../src/distros/choose.ts';
import type { HostFacts } from '../../../src/host/facts/types.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { HOSTS } from './hosts.ts';
import { factsOf } from './machine.ts';

const choose = async (name: string, given = {}) => chooseDistro(await factsOf(HOSTS[name]), resolveSettings(given));

const EXPECTED: Record<keyof typeof HOSTS, [choice: string | undefined, reason: RegExp, facts?: object]> = {
  awsVm: ['k3s', /Linux server with root/, { cloud: 'AWS', hypervisor: 'unknown', cgroupVersion: 2 }],
  azureLinux: ['k3s', /Linux server/, { cloud: 'Azure', selinux: { mode: 'enforcing' } }],
  smallVps: ['k3s', /Linux server/, { hypervisor: 'KVM' }],
  tinyVps: [undefined, /k3s needs 440 MB of memory, and this host has 230 MB/],
  rocky8: ['k3s', /Linux server/, { cgroupVersion: 1, cpus: 4, memoryMb: 7900 }],
  alpine: ['k3s', /Linux server/, { init: 'openrc' }],
  raspberryPi: ['k3s', /Linux server/, { raspberryPi: 'Raspberry Pi 4 Model B Rev 1.4' }],
  proxmoxLxc: ['k3s', /Linux server/, { cpus: 2, memoryMb: 4096, container: { type: 'lxc', unprivileged: true } }],
  serverWithSudoPassword: ['k3s', /with sudo/, { privilege: 'sudo' }],
  serverWithoutSudo: ['kind', /ana may not use sudo/, { privilege: 'none' }],
  serverWithNothing: [undefined, /needs Docker or Podman/],
  laptop: ['kind', /This is a laptop/, { privilege: 'sudo' }],
  laptopWithK3d: ['k3d', /k3d is already installed/],
  laptopWithoutDocker: ['k3s', /No container cluster can run/],
  laptopUnderSudo: ['k3s', /does not run kind as root/, { privilege: 'root', user: { name: 'ana' } }],
  wsl2: ['kind', /This is WSL/, { wsl: 2, container: undefined, runtime: { inVm: true } }],
  wsl1: [undefined, /WSL 1/],
  appleSiliconMac: ['minikube', /default on macOS/],
  intelMac: ['k3d', /minikube needs 2 CPUs, and docker's VM has 1/],
  macWithDockerStopped: [undefined, /not running/, { runtime: { state: 'stopped' } }],
  ciRunner: ['kind', /GitHub Actions job/],
  devContainer: ['kind', /inside a docker container/],
  rootlessPodman: ['kind', /cpuset and io cgroup controllers/, { runtime: { program: 'podman', rootless: true } }],
  rootlessPodmanUndelegated: [undefined, /needs the cpu cgroup/],
  rootlessPodmanOnV1: [undefined, /needs cgroup v2/],
};

test.each(Object.entries(EXPECTED))('the choice on %s', async (name, [type, reason, facts = {}]) => {
  const { choice, candidates } = await choose(name);
  expect(await factsOf(HOSTS[name])).toMatchObject(facts);
  expect(choice?.type).toBe(type);
  expect(candidates.flatMap(({ reasons }) => reasons).join(' ')).toMatch(reason);
  expect(candidates.map(({ type }) => type).sort()).toEqual(['k3d', 'k3s', 'kind', 'minikube']);
  for (const { reasons } of candidates) expect(reasons[0]).toMatch(/\.$/);
});

test('a type that is asked for is the choice, even where it cannot run', async () => {
  const { choice, candidates } = await choose('appleSiliconMac', { clusterType: 'k3s' });
  expect(choice?.type).toBe('k3s');
  expect(candidates[0]).toEqual({ type: 'k3s', eligible: false, reasons: ['k3s runs only on Linux.'] });
});

test.each([
  ['appleSiliconMac', { macosClusterDefault: 'k3d' }, 'k3d'],
  ['laptopUnderSudo', { allowDevClustersAsRoot: true }, 'kind'],
  ['tinyVps', { skipCheck: ['host.memory'] }, 'k3s'],
  ['macWithDockerStopped', { minikubeDriver: 'vfkit' }, 'minikube'],
])('on %s, %o gives %s', async (name, given, type) => {
  expect((await choose(name, given)).choice?.type).toBe(type);
});

/** The needs as the manual states them, written apart from the checks. */
function canRun(type: string, facts: HostFacts, rootAllowed: boolean) {
  const [cpus, memoryMb, diskGb] = { k3s: [1, 440, 2], k3d: [1, 900, 4], kind: [2, 1800, 5], minikube: [2, 1800, 8] }[
    type
  ];
  const { runtime, disks } = facts;
  const holder = type !== 'k3s' && runtime?.inVm ? runtime : facts;
  const { freeMb } = type === 'k3s' ? disks.data : disks.runtime;
  if (facts.wsl === 1 || holder.cpus < cpus || holder.memoryMb < memoryMb || freeMb < diskGb * 1024) return false;
  if (type === 'k3s') {
    return (
      facts.os === 'linux' && facts.init !== 'none' && facts.privilege !== 'none' && facts.container?.type !== 'docker'
    );
  }
  if (runtime?.state !== 'running' || (runtime.rootless && runtime.cgroupVersion === 1)) return false;
  return facts.privilege !== 'root' || rootAllowed;
}

test('auto never picks a distribution whose needs are unmet, and picks one whenever one can run', async () => {
  const base = await factsOf(HOSTS.awsVm);
  const one = fc.constantFrom;
  const room = { cpus: one(1, 2, 8), memoryMb: one(300, 440, 899, 900, 1799, 1800, 16_000) };
  // Small enough that the share left free never decides.
  const disk = one(1, 3, 4.5, 7, 9).map((gb) => ({ ...base.disks.data, totalMb: 9216, freeMb: gb * 1024 }));
  const hosts = fc.record({
    ...room,
    os: one('linux', 'linux', 'darwin'),
    init: one('systemd', 'openrc', 'none'),
    privilege: one('root', 'sudo', 'none'),
    personal: one(undefined, 'laptop'),
    wsl: one(undefined, undefined, 1, 2),
    ci: one(undefined, 'CI'),
    container: one(undefined, { type: 'lxc' }, { type: 'docker' }),
    tools: fc.subarray(['k3d', 'kind', 'minikube']),
    disks: fc.record({ data: disk, volumes: disk, runtime: disk }),
    runtime: fc.option(
      fc.record({
        ...room,
        program: one('docker', 'podman'),
        state: one('running', 'running', 'stopped', 'forbidden'),
        rootless: fc.boolean(),
        inVm: fc.boolean(),
        cgroupVersion: one(1, 2),
      }),
      { nil: undefined },
    ),
  });
  const seen = new Set();
  fc.assert(
    fc.property(hosts, fc.boolean(), (host, allowDevClustersAsRoot) => {
      const facts = { ...base, ...host } as HostFacts;
      const { choice, candidates } = chooseDistro(facts, resolveSettings({ allowDevClustersAsRoot }));
      const able = candidates.map(({ type }) => type).filter((type) => canRun(type, facts, allowDevClustersAsRoot));
      expect(candidates.filter(({ eligible }) => eligible).map(({ type }) => type)).toEqual(able);
      expect(choice?.type).toBe(able[0]);
      seen.add(choice?.type);
    }),
    { seed: 3, numRuns: 3000 },
  );
  expect(seen).toEqual(new Set(['k3s', 'k3d', 'kind', 'minikube', undefined]));
});
