import { describe, expect, test } from 'vitest';
import { fullRun, type Host, podWithClaim, useLab, waitFor } from '../lab/index.ts';
import { allowSsh, writeFleet } from './support/fleet.ts';
import { footprint, nodesOf } from './support/nodes.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const PASSWORD = "it's a $ecret; of guest";
const APPLY = ['fleet', 'apply', '--yes'];
const env = { SLIPWAY_SUDO_PASSWORD: PASSWORD };

let control: Host;
let server: Host;
let one: Host;
let two: Host;
let pristine: string[];

const lab = useLab(async (lab) => {
  [control, server, one, two] = await Promise.all(['control', 'server', 'one', 'two'].map((name) => lab.host(name)));
  await allowSsh(control, [server]);
  await allowSsh(control, [one], 'dev');
  await allowSsh(control, [two], 'guest');
  await two.must('chpasswd; echo "guest ALL=(ALL) ALL" >/etc/sudoers.d/guest', { input: `guest:${PASSWORD}\n` });
  // Only the control host can reach the mirror, so whatever the others install came from it.
  for (const host of [server, one, two]) await host.must('ip route add prohibit 10.77.0.2/32');
  await control.write(
    '/root/.ssh/config',
    `Host behind\n  HostName ${one.address}\n  User dev\n  ProxyJump ${server.address}\n`,
  );
  pristine = await footprints();
});

const footprints = () => Promise.all([server, one, two].map(footprint));
const fleet = (first: object = {}, more: unknown[] = [`guest@${two.address}`]) => ({
  settings: { 'cluster-name': 'fleet', 'skip-check': 'online.downloads' },
  servers: [server.address],
  workers: [
    {
      host: 'behind',
      labels: { disk: 'ssd', 'node-role.kubernetes.io/db': null },
      taints: ['db=1:PreferNoSchedule'],
      ...first,
    },
    ...more,
  ],
});

describe('every host is checked before any is changed', () => {
  async function refused(options = { env }) {
    const { error, findings, stderr } = await slipwayJson(control, APPLY, options);
    expect(error?.code, stderr).toBe('preflight-failed');
    expect(await footprints()).toEqual(pristine);
    return findings.filter(({ level }) => level === 'fail');
  }

  test('a wrong host key', async () => {
    await writeFleet(control, fleet());
    const known = await control.read('/root/.ssh/known_hosts');
    const [own, other] = await Promise.all([two, one].map((host) => host.read('/etc/ssh/ssh_host_ed25519_key.pub')));
    await control.write('/root/.ssh/known_hosts', known.replace(own, other));
    const failures = await refused().finally(() => control.write('/root/.ssh/known_hosts', known));
    expect(failures).toMatchObject([{ id: 'ssh-host-key-changed', message: expect.stringContaining(two.address) }]);
  });

  test('sudo requires a password, which is missing or wrong', async () => {
    await writeFleet(control, { servers: [`guest@${two.address}`] });
    expect(await refused({ env: { SLIPWAY_SUDO_PASSWORD: '' } })).toMatchObject([{ id: 'ssh-sudo-password' }]);
    expect(await refused({ env: { SLIPWAY_SUDO_PASSWORD: 'not it' } })).toMatchObject([{ id: 'ssh-sudo-password' }]);
  });

  test('two hosts with the same name', async () => {
    await writeFleet(control, fleet({ name: 'Two' }));
    expect(await refused()).toMatchObject([
      { id: 'fleet.name', message: expect.stringContaining(`behind and ${two.address}`) },
    ]);
  });

  test("a dry run asks for the password once, on the terminal, and shows each host's plan", async () => {
    await writeFleet(control, fleet());
    const running = control.spawnSlipway(['fleet', 'apply', '--dry-run'], { tty: true });
    await running.waitForText('Password for sudo');
    running.type(`${PASSWORD}\r`);
    expect((await running.done).code, running.text).toBe(0);
    expect(running.text).toMatch(/- Deploy the PipeOps agent[\s\S]*\nbehind\n {2}- .*[\s\S]*- Join https/);
    expect(running.text).not.toContain(PASSWORD);
    expect(await footprints()).toEqual(pristine);
  });

  test.runIf(fullRun)(
    'a run that is suspended while another takes the lock changes nothing when it resumes',
    async () => {
      await writeFleet(control, { servers: [server.address] });
      const sleeper = control.spawnSlipway(['fleet', 'apply'], { tty: true });
      await sleeper.waitForText('Continue?');
      await sleeper.signal('SIGSTOP');
      await waitFor(async () => (await slipwayJson(control, ['fleet', 'reset', '--dry-run'])).ok, {
        timeoutMs: 90_000,
      });
      // The program that gives it a terminal stops along with it, and passes this on.
      await control.must(`kill -CONT $(cut -d' ' -f4 /proc/${await sleeper.pid()}/stat)`);
      sleeper.type('y');
      expect((await sleeper.done).code, sleeper.text).toBe(1);
      expect(sleeper.text).toContain('lock-lost');
      expect(await footprints()).toEqual(pristine);
    },
  );
});

describe('a fleet', () => {
  const test = useSteps();

  test.step('locks out a second run, continues after a kill, and is not stopped by one unreachable host', async () => {
    await writeFleet(control, fleet({}, [`guest@${two.address}`, `${two.address}:2222`]));
    const killed = control.spawnSlipway(APPLY, { env, input: '' });
    await killed.waitForText('create the cluster');
    const second = await slipwayJson(control, ['fleet', 'reset', '--dry-run'], { env });
    await waitFor(async () => killed.exited || (await two.exists('/etc/systemd/system/k3s-agent.service')));
    await killed.signal('SIGKILL');
    expect((await killed.done).code, killed.text).not.toBe(1);
    expect(second.error).toMatchObject({ code: 'already-running', message: expect.stringContaining('fleet apply') });

    const { code, error, hosts, stderr } = await slipwayJson(control, APPLY, { env });
    expect([code, error.code], stderr).toEqual([1, 'fleet-incomplete']);
    expect(
      hosts.map((host) => host.error?.code),
      stderr,
    ).toEqual([undefined, undefined, undefined, 'ssh-unreachable']);
    expect(await nodesOf(server)).toMatchObject({
      server: { ready: true },
      one: {
        ready: true,
        labels: { disk: 'ssd', 'node-role.kubernetes.io/db': '' },
        taints: [{ key: 'db', value: '1' }],
      },
      two: { ready: true },
    });
    expect((await succeed(server, ['status'])).ok).toBe(true);
  });

  test('downloads k3s once, revokes its tokens, and leaves no secret on disk', async () => {
    const downloads = (await lab.mirror.requests()).filter(({ path }) => path.endsWith('/k3s'));
    expect(downloads.map(({ client }) => client)).toEqual([control.address]);
    expect((await succeed(server, ['token', 'list'])).tokens).toEqual([]);
    for (const host of [control, one, two]) {
      const input = `${PASSWORD}\n${lab.settings.PIPEOPS_TOKEN}\n`;
      const { stdout } = await host.run('grep -rlsFf - /etc /tmp /var/lib/slipway /var/log', { input });
      expect(stdout).toBe('');
    }
  });

  test.step('changes nothing when it is applied again, and later only what the file changes', async () => {
    await writeFleet(control, fleet());
    expect(changed(await succeed(control, APPLY, { env }))).toEqual([]);

    await server.kubectl(['label', 'node', 'one', 'theirs=stays']);
    await writeFleet(control, fleet({ labels: { disk: 'nvme' }, taints: [] }));
    const result = await succeed(control, [...APPLY, '--save-kubeconfig', 'admin.yaml'], { env });
    expect(changed(result)).toEqual(['marks.behind', 'fleet.record', 'fleet.kubeconfig']);
    const { labels, taints } = (await nodesOf(server)).one;
    expect([labels.disk, labels.theirs, labels['node-role.kubernetes.io/db'], taints]).toEqual([
      'nvme',
      'stays',
      undefined,
      [],
    ]);
    expect(await control.kubectl(['get', 'nodes'], { kubeconfig: '/root/admin.yaml' })).toContain('two');
  });

  test.step('keeps a host that was dropped from the file until --prune', async () => {
    await writeFleet(control, fleet({ labels: { disk: 'nvme' }, taints: [] }, []));
    expect((await succeed(control, APPLY, { env })).stderr).toContain('still in the cluster: two');
    expect(changed(await succeed(control, [...APPLY, '--prune'], { env }))).toEqual([`prune.${two.address}`]);
    expect(Object.keys(await nodesOf(server))).toEqual(['one', 'server']);
    expect(await two.exists('/usr/local/bin/k3s')).toBe(false);
  });

  test('sends the sudo password to no host that only the record names', async () => {
    const record = ['-n', 'kube-system', 'configmap/slipway-fleet'];
    const stored = JSON.parse(await server.kubectl(['get', ...record, '-o', 'jsonpath={.data.fleet}']));
    stored.hosts.stranger = { role: 'worker', ssh: { host: two.address, user: 'guest' }, labels: [], taints: [] };
    await server.kubectl(['patch', ...record, '-p', JSON.stringify({ data: { fleet: JSON.stringify(stored) } })]);
    const sudo = `#!/bin/sh\n[ "$2" = -n ] || head -n 1 >/tmp/heard\necho 'a password is required' >&2; exit 1\n`;
    await two.write('/usr/local/bin/sudo', sudo, { mode: 0o755 });

    const { stderr } = await slipwayJson(control, [...APPLY, '--prune'], { env });
    expect(await two.exists('/tmp/heard')).toBe(false);
    expect(stderr).toContain(`Connecting to guest@${two.address}`);
  });

  test("keeps the data of a worker's PVC through reset --keep-data and another apply", async () => {
    const start = async (script: string) => {
      await waitFor(() => server.kubectl(['get', 'serviceaccount', 'default']));
      await server.kubectl(['apply', '-f', '-'], { input: podWithClaim('db', { node: 'one', script }) });
      await server.kubectl(['wait', '--for=condition=Ready', '--timeout=240s', 'pod/db']);
    };
    await start('echo precious >/data/file');
    expect((await slipwayJson(control, ['fleet', 'reset'])).error.code).toBe('not-confirmed');
    await succeed(control, ['fleet', 'reset', '--yes', '--keep-data']);
    expect(await Promise.all([server, one].map((host) => host.exists('/usr/local/bin/k3s')))).toEqual([false, false]);

    await succeed(control, APPLY);
    await start('true');
    expect(await server.kubectl(['exec', 'db', '--', 'cat', '/data/file'])).toBe('precious\n');
  });
});
