import { describe, expect, test } from 'vitest';
import { fullRun, type Host, podWithClaim, useLab, waitFor } from '../lab/index.ts';
import { allowSsh, writeFleet } from './support/fleet.ts';
import { NAMESPACE } from './support/monitoring.ts';
import { footprint, nodesOf } from './support/nodes.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const PASSWORD = 'a secret of guest';
const APPLY = ['fleet', 'apply', '--yes'];
const CRITICAL = 'CriticalAddonsOnly=true:NoExecute';
const env = { SLIPWAY_SUDO_PASSWORD: PASSWORD };

describe.runIf(fullRun)('hosts with real-world SSH and sudo settings', { timeout: 900_000 }, () => {
  let control: Host;
  let server: Host;
  let worker: Host;
  useLab(async (lab) => {
    [control, server, worker] = await Promise.all(['control', 'server', 'worker'].map((name) => lab.host(name)));
    await allowSsh(control, [server], 'dev');
    await allowSsh(control, [worker], 'guest');
    await worker.must('chpasswd', { input: `guest:${PASSWORD}\n` });
  });

  const sudoers = (rules: string) => `printf '${rules}\\n' >/etc/sudoers.d/guest`;
  const bashrc = (line: string) => `echo '${line}' >~guest/.bashrc`;
  const sshd = (lines: string) => `printf '${lines}\\n' >/etc/ssh/sshd_config.d/test.conf; systemctl restart ssh`;
  const asUsual = () =>
    worker.must(`${sudoers('guest ALL=(ALL) ALL')}; ${bashrc('')}; ${sshd('')}; usermod -s /bin/bash guest
      chage -d "$(date +%F)" guest; systemctl reset-failed ssh`);

  const test = useSteps();

  test.for([
    ['exec tmux', bashrc('exec tmux'), 'ssh-login-unusable', 'not a terminal'],
    ['a question', bashrc('read -r answer'), 'ssh-login-unusable', 'reads the input'],
    ['ForceCommand', sshd('ForceCommand echo Log in as ubuntu'), 'ssh-login-unusable', 'Log in as ubuntu'],
    ['nologin', 'usermod -s /usr/sbin/nologin guest', 'ssh-login-unusable', 'nologin'],
    ['an expired password', 'chage -d 0 guest', 'ssh-login-unusable', 'expired password'],
    ['requiretty', sudoers('Defaults requiretty\\nguest ALL=(ALL) ALL'), 'ssh-no-root', '!requiretty'],
    ['some commands', sudoers('guest ALL=(ALL) NOPASSWD: /usr/bin/apt'), 'ssh-no-root', 'only some commands'],
    ['no shell', sudoers('guest ALL=(ALL) /usr/bin/apt'), 'ssh-no-root', 'to run a root shell'],
    ['noexec', sudoers('guest ALL=(ALL) NOPASSWD:NOEXEC: ALL'), 'ssh-no-root', 'noexec'],
  ])('%s stops the run before any change, with its cause', async ([, change, id, cause]) => {
    await asUsual();
    await worker.must(change);
    await writeFleet(control, { servers: [`guest@${worker.address}`] });
    const before = await footprint(worker);
    const { findings, stderr } = await slipwayJson(control, APPLY, { env });
    expect(findings, stderr).toMatchObject([{ id, level: 'fail' }]);
    expect(`${findings[0].message} ${findings[0].fix}`).toContain(cause);
    expect(await footprint(worker)).toBe(before);
  });

  test('the right key is found although the SSH agent has many others', async () => {
    await asUsual();
    await writeFleet(control, { servers: [`guest@${worker.address}`] });
    const SSH_AUTH_SOCK = '/root/agent';
    await control.must(`systemd-run ssh-agent -D -a ${SSH_AUTH_SOCK}`);
    await waitFor(() => control.exists(SSH_AUTH_SOCK));
    const addKeys = 'for n in $(seq 7); do ssh-keygen -q -t ed25519 -N "" -f key$n; ssh-add -q key$n; done';
    await control.must(addKeys, { env: { SSH_AUTH_SOCK } });
    await succeed(control, ['fleet', 'reset', '--dry-run'], { env: { ...env, SSH_AUTH_SOCK } });
  });

  test("a session recorder, sudo's own log and a login's background job stop nothing", async () => {
    await asUsual();
    const job = '(for n in 1 2 3 4 5; do sleep 0.05; echo 3 updates; done) &';
    await worker.write('/etc/record', '#!/bin/sh\nsh -c "$SSH_ORIGINAL_COMMAND" 2>&1 | tee -a ~/log\n', {
      mode: 0o755,
    });
    await worker.must(`${sudoers('Defaults use_pty, log_output\\nguest ALL=(ALL) ALL')}; ${bashrc(job)}
      ${sshd('ForceCommand /etc/record')}`);
    await writeFleet(control, { servers: [`guest@${worker.address}`] });
    const { findings } = await succeed(control, ['fleet', 'reset', '--dry-run'], { env });
    expect(findings.filter(({ id }) => id.startsWith('ssh'))).toEqual([]);
    expect(await worker.read('/home/guest/log')).toContain('password for guest');
  });

  const describeFleet = (workerTaints: string[] = [], serverTaints = [CRITICAL]) =>
    writeFleet(control, {
      settings: { 'component-values': 'loki=loki.yaml' },
      servers: [{ host: `dev@${server.address}`, taints: serverTaints, labels: { tier: 'control' } }],
      workers: [{ host: `guest@${worker.address}`, taints: workerTaints }],
    });

  test.step('hardened hosts with noisy logins form a cluster, whose tainted server never runs the agent', async () => {
    await asUsual();
    const noise = 'printf "Welcome {\\033[2J"; printf Hello >&2; cd /usr; umask 777; PATH=/nowhere';
    await server.must(`echo '${noise}' >~dev/.bashrc; echo 'echo from rc' >~dev/.ssh/rc
      mount --bind /tmp /tmp; mount -o remount,bind,noexec /tmp`);
    const strict = 'use_pty, env_reset, fqdn, lecture=always, umask=0077, secure_path=/usr/bin:/bin';
    await worker.must(`${sudoers(`Defaults ${strict}\\nguest ALL=(ALL) ALL`)}; ${sshd('MaxSessions 1\\nBanner /etc/issue')}
      ln -s "$(command -v busybox)" /bin/ash; usermod -s /bin/ash guest`);
    const options = 'RequestTTY force,RemoteCommand tmux,LogLevel DEBUG,ControlMaster yes,StdinNull yes'.split(',');
    await control.write(
      '/root/.ssh/config',
      `${options.join('\n')}\nHost ${worker.address}\nProxyJump dev@${server.address}\n`,
    );

    await control.write('/root/loki.yaml', 'podLabels: {team: ops}\n');
    await describeFleet(['gpu=true:NoSchedule']);
    const refused = await slipwayJson(control, APPLY, { env });
    expect(refused.error?.message, refused.stderr).toContain('fleet.taints');

    await describeFleet();
    const result = await succeed(control, [...APPLY, '--save-kubeconfig', 'admin.yaml'], { env });
    const order = [`start.${server.address}`, `host.${worker.address}`, `marks.${server.address}`, 'fleet.record'];
    expect(changed(result)).toEqual([...order, `host.${server.address}`, 'fleet.kubeconfig']);
    expect(result.agent.registered).toBe(true);
    expect(await server.read('/var/lib/slipway/fleet/componentValues-0-loki.yaml')).toBe('podLabels: {team: ops}\n');
    const admin = await server.read('/etc/rancher/k3s/k3s.yaml');
    expect(await control.read('/root/admin.yaml')).toBe(admin.replace('127.0.0.1', server.address));
    const scheduled = ['get', 'events', '-n', result.agent.namespace, '--field-selector=reason=Scheduled'];
    expect((await server.kubectl(scheduled)).match(/ to \w+$/gm)).toEqual([' to worker']);
    expect(changed(await succeed(control, APPLY, { env }))).toEqual([]);
  });

  test.step('a later taint is refused where it would strand a volume', async () => {
    await server.kubectl(['apply', '-f', '-'], { input: podWithClaim('db', { node: 'worker', script: 'true' }) });
    await server.kubectl(['wait', '--for=condition=Ready', '--timeout=240s', 'pod/db']);
    await describeFleet(['gpu=true:NoSchedule'], []);
    const { findings } = await slipwayJson(control, APPLY, { env });
    expect(findings.filter(({ level }) => level === 'fail')).toMatchObject([
      { id: 'fleet.tainted-volumes', message: expect.stringContaining('default/db') },
    ]);
    await succeed(control, [...APPLY, '--skip-check', 'fleet.tainted-volumes'], { env });
    expect(await nodesOf(server)).toMatchObject({ server: { taints: [] }, worker: { taints: [{ key: 'gpu' }] } });
  });

  test('a fleet run locks out a command on a worker, and a run on other servers of the cluster', async () => {
    const labels = { 'node-role.kubernetes.io/control-plane': 'true' };
    const unlisted = { apiVersion: 'v1', kind: 'Node', metadata: { name: 'unlisted', labels } };
    await server.kubectl(['create', '-f', '-'], { input: JSON.stringify(unlisted) });
    const lease = ['-n', 'kube-system', 'lease', 'slipway-fleet'];
    const waiting = control.spawnSlipway(['fleet', 'reset'], { env, tty: true });
    await waiting.waitForText('Remove it?');
    const { error } = await slipwayJson(worker, ['uninstall', '-k', '--force']);
    expect(error).toMatchObject({ code: 'already-running', message: expect.stringContaining('fleet reset') });
    const { spec, apiVersion, kind } = JSON.parse(await server.kubectl(['get', ...lease, '-o', 'json']));
    waiting.type('n');
    await waiting.done;

    // The same Lease, as a run that holds only the other server would have written it.
    const annotations = { 'slipway/locked-servers': 'unlisted' };
    const metadata = { name: 'slipway-fleet', namespace: 'kube-system', annotations };
    const renewTime = new Date().toISOString().replace('Z', '000Z');
    const rival = { apiVersion, kind, metadata, spec: { ...spec, renewTime } };
    await server.kubectl(['create', '-f', '-'], { input: JSON.stringify(rival) });
    expect((await slipwayJson(control, APPLY, { env })).error?.code).toBe('already-running');
    await server.kubectl(['annotate', '--overwrite', ...lease, 'slipway/locked-servers=server']);
    await succeed(control, APPLY, { env });
    expect(await server.kubectl(['get', ...lease, '--ignore-not-found'])).toBe('');
  });
});

describe.runIf(fullRun)('a fleet whose server is tainted', { timeout: 900_000 }, () => {
  const lab = useLab();

  test('runs monitoring on its worker', async () => {
    const [server, worker] = await Promise.all(['server', 'worker'].map((name) => lab.host(name)));
    await allowSsh(server, [server, worker], 'dev');
    await writeFleet(server, {
      servers: [{ host: `dev@${server.address}`, taints: [CRITICAL] }],
      workers: [`dev@${worker.address}`],
    });
    await succeed(server, [...APPLY, '--monitoring']);
    const scheduled = await server.kubectl(['get', 'events', '-n', NAMESPACE, '--field-selector=reason=Scheduled']);
    expect(scheduled).toMatch(/prometheus\S+ to worker$/m);
    expect(scheduled).not.toMatch(/(prometheus-0|loki|grafana)\S* to server$/m);
    await succeed(server, ['status']);
  });
});
