import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { releasedSlipway } from '../lab/released.ts';
import {
  ADMIN,
  ageServer,
  daysLeft,
  endOf,
  fireTimer,
  GAUGES,
  gaugesOf,
  KUBELET,
  pidOf,
  reissue,
  TLS,
} from './support/certificates.ts';
import { allowSsh, writeFleet } from './support/fleet.ts';
import { nodesOf } from './support/nodes.ts';
import { changed, hostState, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const INSTALL = ['install', '--yes', '--no-agent', '--cluster-type', 'k3s'];
const ENTRY = '/home/dev/.kube/config';
const CONFIG = '/etc/rancher/k3s/config.yaml';
const dev = { user: 'dev' };

const hasTimer = async (host: Host) => (await host.run('systemctl is-active slipway-renew.timer')).code === 0;
const findingOf = async (host: Host, id: string) =>
  (await slipwayJson(host, ['status'])).findings.find((each) => each.id === id);
/** The gauge is the earliest expiry of a node's certificates, which k3s issues one after another. */
const expectNodeGauge = async (host: Host) =>
  expect.soft(Math.abs((await endOf(host, KUBELET)) - (await gaugesOf(host)).node)).toBeLessThan(60_000);
const saying = (level: string, message: string | RegExp, fix: string | RegExp) => ({
  level,
  message: expect.stringMatching(message),
  fix: expect.stringMatching(fix),
});

describe.runIf(fullRun)('a server and its worker', () => {
  let [server, worker]: Host[] = [];
  let pristine: string;
  const joinWorker = async (...flags: string[]) => {
    const { join } = await succeed(server, ['cluster-info']);
    const env = { K3S_URL: join.server, K3S_TOKEN: join.token };
    const result = await succeed(worker, ['join-worker', '--yes', ...flags], { env });
    await succeed(server, ['token', 'revoke', /::(\w+)\./.exec(join.token)[1]]);
    return result;
  };
  useLab(async (lab) => {
    [server, worker] = await Promise.all([lab.host('server'), lab.host('worker')]);
    pristine = await hostState(server);
  });

  const test = useSteps();

  test.step('the plan shows the timer, an install creates it, and a rerun or an early timer run changes nothing', async () => {
    const planned = await server.slipway([...INSTALL, '--dry-run'], dev);
    expect.soft(planned.stderr).toMatch(/Auto-renew +on/);
    expect.soft(planned.stdout + planned.stderr).toContain('restarts k3s to renew its certificates');
    await succeed(server, INSTALL, dev);
    await joinWorker();
    expect([await hasTimer(server), await hasTimer(worker)]).toEqual([true, true]);
    expect.soft(changed(await succeed(server, INSTALL, dev))).toEqual([]);

    await ageServer(server, 121, [ENTRY]);
    const pid = await pidOf(server);
    const { result, log } = await fireTimer(server);
    expect([result, await pidOf(server)], log).toEqual(['success', pid]);
    expect.soft((await findingOf(server, 'certificates')).level).toBe('pass');
    expect(await gaugesOf(server)).toEqual({
      'control-plane': await endOf(server, ADMIN),
      node: await endOf(server, KUBELET),
      authority: await endOf(server, `${TLS}/server-ca.crt`),
    });
  });

  test('with 121 days left, a restart of k3s renews only the certificates of the node', async () => {
    await server.must('systemctl restart k3s');
    await waitFor(async () => (await daysLeft(server, KUBELET)) === 365);
    expect(await daysLeft(server, ADMIN)).toBe(121);
  });

  test('with 119 days left, status warns, and the timer renews the certificates and the kubeconfig without restarting pods', async () => {
    await ageServer(server, 119, [ENTRY]);
    await server.must('kubectl config set-context --current --namespace=mine; chmod 640 .kube/config', dev);
    expect.soft(await findingOf(server, 'certificates')).toMatchObject(saying('warn', '119 days', 'slipway renew'));
    const pods = () => server.must('k3s ctr tasks list | sort');
    const [before, pid] = [await pods(), await pidOf(server)];
    expect.soft(await succeed(server, ['renew', '--dry-run'], dev)).toMatchObject({ changed: true });
    expect(await pidOf(server)).toBe(pid);

    const { result, log } = await fireTimer(server);
    expect(result, log).toBe('success');
    for (const path of [ADMIN, ENTRY, KUBELET, `${TLS}/serving-kube-apiserver.crt`])
      expect.soft(await daysLeft(server, path), path).toBe(365);
    expect.soft(await server.must(`stat -c '%U %a' ${ENTRY}; grep -c mine ${ENTRY}`)).toBe('dev 640\n1\n');
    expect.soft(await server.must('kubectl get nodes', dev)).toMatch(/server +Ready/);
    expect.soft(await pods()).toBe(before);
    await expectNodeGauge(server);
    expect.soft(await server.kubectl(['get', 'leases', '-n', 'kube-system'])).not.toContain('slipway');
    expect(await succeed(server, ['renew'], dev)).toMatchObject({ changed: false, restarted: false });
  });

  test('the timer does not start a stopped k3s, and updates the kubeconfig once k3s has renewed by itself', async () => {
    await ageServer(server, 3, [ENTRY]);
    await server.must('systemctl stop k3s');
    const stopped = await fireTimer(server);
    expect([stopped.result, await pidOf(server)], stopped.log).toEqual(['success', '0\n']);
    await server.must('systemctl start k3s');
    const pid = await pidOf(server);
    const { log } = await fireTimer(server);
    expect([await daysLeft(server, ENTRY), await pidOf(server)], log).toEqual([365, pid]);
  });

  test('renewal applies an edited configuration only just before expiry, and never an invalid one', async () => {
    const pid = await pidOf(server);
    const refusal = async () => (await slipwayJson(server, ['renew'])).error;
    await server.write(CONFIG, 'node-label: [tier=web]\n');
    await ageServer(server, 60, [ENTRY]);
    expect.soft(await refusal()).toMatchObject({ code: 'renewal-postponed', message: expect.stringContaining(CONFIG) });
    expect.soft(await findingOf(server, 'certificates')).toMatchObject(saying('warn', CONFIG, 'slipway install'));
    await ageServer(server, 3, [ENTRY]);
    await server.write(CONFIG, 'node-label: [tier=web\n');
    expect.soft(await refusal()).toMatchObject({ message: expect.stringContaining('may not start') });
    expect(await pidOf(server)).toBe(pid);

    await server.write(CONFIG, 'node-label: [tier=web]\n');
    const { restarted, findings } = await succeed(server, ['renew']);
    expect([restarted, findings.map(({ id }) => id)]).toEqual([true, expect.arrayContaining(['certificates.urgent'])]);
  });

  test('an interrupted upgrade blocks the renewal', async () => {
    const receipt = '/var/lib/slipway/receipts/k3s.json';
    const saved = await server.read(receipt);
    const open = JSON.parse(saved);
    open.made.push({ kind: 'transaction', id: 'upgrade', scope: 'cluster', details: {} });
    await server.write(receipt, JSON.stringify(open));
    await ageServer(server, 60, [ENTRY]);
    const { error } = await slipwayJson(server, ['renew']);
    await server.write(receipt, saved);
    expect(error.code).toBe('transaction-open');
  });

  test.for([[['renew']], [INSTALL]])(
    'a server with expired certificates is reported, and recovers with %s',
    async ([command]) => {
      await ageServer(server, -1, [ENTRY]);
      const { code, findings, error } = await slipwayJson(server, ['status'], dev);
      expect.soft([code, error.fix]).toEqual([1, expect.stringContaining('slipway renew')]);
      expect.soft(findings[0]).toMatchObject(saying('fail', "server's certificates have expired", 'slipway renew'));
      await succeed(server, command, dev);
      expect(await daysLeft(server, ENTRY)).toBe(365);
      await server.must('kubectl get nodes', dev);
    },
  );

  test('a worker renews after its token was revoked, and waits while its server is down', async () => {
    await reissue(server, worker, KUBELET, 'client', 3);
    expect.soft(await findingOf(worker, 'certificates')).toMatchObject(saying('warn', '3 days', 'slipway renew'));
    const pid = await pidOf(worker, 'k3s-agent');
    await server.must('systemctl stop k3s');
    const away = await fireTimer(worker);
    await server.must('systemctl start k3s');
    expect.soft([away.log, await pidOf(worker, 'k3s-agent')]).toEqual([expect.stringContaining('No server'), pid]);
    const { result, log } = await fireTimer(worker);
    expect([result, await daysLeft(worker, KUBELET)], log).toEqual(['success', 365]);
  });

  test('--no-auto-renew is remembered, and the server reports that worker once its certificate has expired', async () => {
    await succeed(worker, ['join-worker', '--no-auto-renew']);
    await reissue(server, worker, KUBELET, 'client', 30 / 86_400);
    expect.soft(changed(await succeed(worker, ['join-worker']))).toEqual(['certificates.record']);
    expect.soft(await hasTimer(worker)).toBe(false);
    await expectNodeGauge(worker);
    await worker.must('systemctl stop k3s-agent');
    const end = await endOf(worker, KUBELET);
    await waitFor(async () => Date.now() > end && !(await nodesOf(server)).worker.ready);
    await worker.must('systemctl start --no-block k3s-agent');
    await waitFor(() => worker.must('journalctl -u k3s-agent -n 3 | grep "not authorized"'));

    expect
      .soft(await findingOf(server, 'node.worker'))
      .toMatchObject(saying('fail', 'certificates expired', 'join command'));
    for (const command of ['status', 'renew'])
      expect.soft((await slipwayJson(worker, [command])).error, command).toMatchObject({
        message: expect.stringContaining("worker's certificates have expired"),
        fix: expect.stringContaining('join command'),
      });
    expect.soft((await slipwayJson(worker, ['join-worker'])).error.code).toBe('join-token-expired');
    await joinWorker();
    for (const host of [worker, server]) {
      const { findings } = await succeed(host, ['status']);
      expect(findings.filter(({ id, level }) => id.includes('certificate') && level !== 'pass')).toEqual([]);
    }
  });

  test('an uninstall leaves no timer, copy or gauge', async () => {
    await server.must(`rm -f ${CONFIG}`);
    await succeed(server, ['uninstall', '--force', '--uninstall-k3s'], dev);
    const left = (state: string) => state.split('\n').filter((line) => /slipway|timer/.test(line));
    expect(left(await hostState(server))).toEqual(left(pristine));
  });
});

describe.runIf(fullRun)('a k3s that this Slipway did not create', () => {
  const lab = useLab();

  test("someone else's k3s gets a timer only with --auto-renew, and a plain uninstall removes it", async () => {
    const { host } = await lab.cluster('theirs', { type: 'k3s' });
    await succeed(host, INSTALL);
    expect([await hasTimer(host), await host.exists(GAUGES)]).toEqual([false, false]);
    await succeed(host, [...INSTALL, '--auto-renew']);
    await ageServer(host, 30);
    const { result, log } = await fireTimer(host);
    expect([result, await daysLeft(host, ADMIN)], log).toEqual(['success', 365]);
    const { removes } = await succeed(host, ['uninstall', '--force']);
    expect.soft(removes).toContain('the timer slipway-renew');
    expect.soft([await hasTimer(host), await host.exists(GAUGES)]).toEqual([false, false]);
    await host.destroy();
  });

  test("the first release's k3s gets a timer at its next upgrade, which renews that release's kubeconfig entry", async () => {
    const host = await lab.host('old');
    await host.write('/opt/first', await readFile(join(await releasedSlipway(), 'dist/slipway')), { mode: 0o755 });
    await host.must(['/opt/first', ...INSTALL], { ...dev, env: lab.settings });
    expect.soft(await findingOf(host, 'certificates.timer')).toMatchObject(saying('warn', 'timer', 'slipway install'));
    await succeed(host, ['upgrade', '--yes', '--no-backup'], dev);
    await ageServer(host, 30, [ENTRY]);
    const { result, log } = await fireTimer(host);
    expect([result, await daysLeft(host, ENTRY)], log).toEqual(['success', 365]);
  });
});

describe.runIf(fullRun)('a fleet with three servers', { timeout: 1_200_000 }, () => {
  const APPLY = ['fleet', 'apply', '--yes', '--no-agent', '--save-kubeconfig', '/root/saved'];
  let [control, worker]: Host[] = [];
  let servers: Host[];
  const describeFleet = (settings = {}) =>
    writeFleet(control, { settings, servers: servers.map(({ address }) => address), workers: [worker.address] });
  useLab(async (lab) => {
    [control, worker, ...servers] = await Promise.all(['control', 'w', 's1', 's2', 's3'].map((name) => lab.host(name)));
    await allowSsh(control, [worker, ...servers]);
    await describeFleet();
    await succeed(control, APPLY);
  });

  test('timers that fire together restart one server at a time', async () => {
    await Promise.all(servers.map((server) => ageServer(server, 100)));
    const runs = await Promise.all(servers.map(fireTimer));
    for (const { result, log } of runs) expect(result, log).toBe('success');
    const outage = async (server: Host) => {
      const shown = await server.must(`systemctl show --value -p ActiveExitTimestampMonotonic k3s
        systemctl show --value -p ActiveEnterTimestampMonotonic k3s`);
      return shown.trim().split('\n').map(Number);
    };
    const times = (await Promise.all(servers.map(outage))).sort(([one], [other]) => one - other).flat();
    expect(times[0]).toBeGreaterThan(0);
    expect(times).toEqual(times.toSorted((one, other) => one - other));
    expect(await Promise.all(servers.map((server) => daysLeft(server, ADMIN)))).toEqual([365, 365, 365]);
  });

  test('an apply recovers an expired worker, renews the saved kubeconfig, and can turn every timer off', async () => {
    await reissue(servers[0], worker, KUBELET, 'client', -1);
    await describeFleet({ 'auto-renew': false });
    await succeed(control, APPLY);
    expect(await daysLeft(worker, KUBELET)).toBe(365);
    expect(await endOf(control, '/root/saved')).toBe(await endOf(servers[0], ADMIN));
    expect(await Promise.all([worker, ...servers].map(hasTimer))).toEqual([false, false, false, false]);
  });

  test('status on another machine warns of the saved kubeconfig', async () => {
    const aged = btoa(await reissue(servers[0], servers[0], `${TLS}/client-admin.crt`, 'client', 100));
    await control.must(['sed', '-i', `s#\\(client-certificate-data: \\).*#\\1${aged}#`, '/root/saved']);
    const { findings } = await slipwayJson(control, ['status', '--kubeconfig', '/root/saved']);
    expect(findings).toContainEqual({
      id: 'kubeconfig.certificate',
      ...saying('warn', '/root/saved expires', '--save-kubeconfig'),
    });
  });

  test('a server postpones renewal while another is down, until just before its own certificates expire', async () => {
    const [first, , last] = servers;
    await ageServer(first, 100);
    await last.stop();
    const pid = await pidOf(first);
    const { error } = await slipwayJson(first, ['renew']);
    expect(error).toMatchObject({ code: 'renewal-postponed', message: expect.stringContaining('(s3)') });
    expect(await pidOf(first)).toBe(pid);
    await ageServer(first, 3);
    expect((await succeed(first, ['renew'])).restarted).toBe(true);
  });
});
