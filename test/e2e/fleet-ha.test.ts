import { describe, expect } from 'vitest';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { K3S_VERSIONS } from '../lab/k3s/launcher.ts';
import { allowSsh, writeFleet } from './support/fleet.ts';
import { nodesOf } from './support/nodes.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const [NEW, OLD] = K3S_VERSIONS;
const APPLY = ['fleet', 'apply', '--yes'];
const SHARED = 'k8s.lab.test';

describe.runIf(fullRun)('three servers on etcd', { timeout: 1_800_000 }, () => {
  let control: Host;
  const hosts: Record<string, Host> = {};
  const lab = useLab(async (lab) => {
    control = await lab.host('control');
    for (const name of ['s1', 's2', 's3', 'w1', 'w2', 'w3']) hosts[name] = await lab.host(name);
    await allowSsh(control, Object.values(hosts));
    await lab.dns.set(SHARED, hosts.s1.address);
  });

  const describeFleet = (version: string, names: string) => {
    const addresses = (letter: string) =>
      names
        .split(' ')
        .filter((name) => name[0] === letter)
        .map((name) => hosts[name].address);
    const settings = { 'pod-cidr': '10.60.0.0/16', ingress: false };
    return writeFleet(control, {
      version,
      address: SHARED,
      settings,
      servers: addresses('s'),
      workers: addresses('w'),
    });
  };
  const ready = async (server = hosts.s1) =>
    Object.entries(await nodesOf(server)).flatMap(([name, node]) => (node.ready ? name : []));
  const members = async () => (await hosts.s1.must('etcdctl member list')).trim().split('\n').length;

  const test = useSteps();

  test.step('one server grows to three, with two workers, and keeps its objects', async () => {
    await describeFleet(OLD, 's1');
    expect((await succeed(control, APPLY)).agent.registered).toBe(true);
    await hosts.s1.kubectl(['create', 'configmap', 'from-before']);

    await describeFleet(OLD, 's1 s2 w1 w2');
    const { findings } = await succeed(control, [...APPLY, '--dry-run']);
    expect(findings).toContainEqual(expect.objectContaining({ id: 'fleet.quorum', level: 'warn' }));
    await describeFleet(OLD, 's1 s2 s3 w1 w2');
    await succeed(control, APPLY);
    expect(await ready()).toEqual(['s1', 's2', 's3', 'w1', 'w2']);
    expect(await members()).toBe(3);
    await hosts.s3.kubectl(['get', 'configmap', 'from-before', '--tls-server-name', SHARED]);
  });

  test.step('with the first server stopped, the cluster still schedules a pod, and no other server may be pruned', async () => {
    await hosts.s1.stop();
    await lab.dns.set(SHARED, hosts.s2.address);
    const onWorker = JSON.stringify({ spec: { nodeSelector: { 'kubernetes.io/hostname': 'w1' } } });
    const run = [
      'run',
      'survivor',
      '--image=docker.io/library/busybox:1.37',
      `--overrides=${onWorker}`,
      '--',
      'sleep',
      '9999',
    ];
    await waitFor(() => hosts.s2.kubectl(run));
    await waitFor(() => hosts.s2.kubectl(['wait', '--for=condition=Ready', 'pod/survivor']));

    await describeFleet(OLD, 's1 s2 w1 w2');
    const { error } = await slipwayJson(control, [...APPLY, '--prune']);
    expect(error.evidence).toContain('[fleet-quorum]');
    expect(await ready(hosts.s2)).toContain('s3');

    await hosts.s1.start();
    await waitFor(async () => (await ready()).length === 5 && hosts.s1.must('systemctl is-active k3s'));
  });

  test.step('a worker is added, and no other node is restarted', async () => {
    await describeFleet(OLD, 's1 s2 s3 w1 w2 w3');
    const processes = () =>
      Promise.all(
        Object.values(hosts)
          .slice(0, 5)
          .map((host) => host.must('systemctl show --property=MainPID k3s k3s-agent')),
      );
    const before = await processes();
    await succeed(control, APPLY);
    expect(await processes()).toEqual(before);
    expect(await ready()).toContain('w3');
  });

  test.step('an upgrade does the servers one by one, and stops at a worker that cannot be drained', async () => {
    await describeFleet(NEW, 's1 s2 s3 w1 w2 w3');
    const upgrades = (...names: string[]) => names.map((name) => `upgrade.${hosts[name].address}`);
    const upgraded = (result) => changed(result).filter((id) => id.startsWith('upgrade.'));
    const stopped = await slipwayJson(control, APPLY);
    expect(upgraded(stopped), stopped.stderr).toEqual(upgrades('s1', 's2', 's3'));
    expect(stopped.error.evidence).toMatch(/fleet-drain-failed[\s\S]*survivor/);

    await hosts.s1.kubectl(['delete', 'pod', 'survivor', '--now']);
    expect(upgraded(await succeed(control, [...APPLY, '--upgrade-batch', '2'])).sort()).toEqual(
      upgrades('w1', 'w2', 'w3').sort(),
    );
    for (const node of Object.values(await nodesOf(hosts.s1))) {
      expect(node).toMatchObject({ ready: true, cordoned: false, version: expect.stringContaining(NEW.split('+')[0]) });
    }
    await describeFleet(OLD, 's1 s2 s3 w1 w2 w3');
    expect((await slipwayJson(control, APPLY)).error.message).toContain('fleet.version');
  });

  test.step('two servers and a worker are pruned, and etcd follows', async () => {
    await describeFleet(NEW, 's1 w1 w2');
    await succeed(control, [...APPLY, '--prune']);
    expect(Object.keys(await nodesOf(hosts.s1))).toEqual(['s1', 'w1', 'w2']);
    await waitFor(async () => (await members()) === 1);
    await hosts.s1.kubectl(['create', 'configmap', 'has-quorum']);
    for (const host of [hosts.s2, hosts.s3])
      expect(await host.must('journalctl --unit k3s --output cat')).not.toContain('tombstone file has been detected');
  });

  test.step('a server joins by hand, with the settings of the others', async () => {
    const token = await hosts.s1.read('/var/lib/rancher/k3s/server/token');
    const env = { K3S_URL: `https://${hosts.s1.address}:6443`, K3S_TOKEN: token, K3S_VERSION: NEW };
    const differing = await slipwayJson(hosts.s2, ['join-server', '--pod-cidr', '10.70.0.0/16'], { env });
    expect(differing.error.code).toBe('join-settings-differ');
    const { servers, stderr } = await succeed(hosts.s2, ['join-server', '--yes'], { env });
    expect([servers, await members()]).toEqual([2, 2]);
    expect(stderr).toContain('Use an odd number');
  });

  test('a reset removes k3s from every host', async () => {
    await describeFleet(NEW, 's1 s2 s3 w1 w2 w3');
    await succeed(control, ['fleet', 'reset', '--force']);
    for (const host of Object.values(hosts)) {
      expect(
        await host.must('ls -d /usr/local/bin/k3s* /var/lib/rancher 2>/dev/null || true; pgrep -l "kube|etcd" || true'),
      ).toBe('');
    }
  });
});
