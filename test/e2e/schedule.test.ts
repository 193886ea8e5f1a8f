// Scheduled backups with real restic, a real S3 server and a real sshd.
import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { describe, expect } from 'vitest';
import { allowSftp, giveRestic, startS3 } from '../lab/backups.ts';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { settings } from '../lab/settings.ts';
import { allowSsh, writeFleet } from './support/fleet.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';
import { DIGEST, workspace } from './support/volumes.ts';
import { CONSISTENT, checkCopy, startWriter } from './support/writer.ts';

const PASSWORD = `it's a "pass" $planted%41\\`;
const OFTEN = '*:*:0/10';
const SAVED = '/var/lib/slipway/timers';
/** No variable at all, as for the timer. */
const bare = Object.fromEntries(Object.keys(settings).map((name) => [name, undefined]));

const journal = (host: Host) => host.must('journalctl -u slipway-backup -o cat');
const history = async (host: Host) => JSON.parse(await host.read('/var/lib/slipway/last-backup.json'));
const metrics = async (host: Host) => {
  const lines = (await host.read('/var/lib/slipway/metrics/backup.prom')).matchAll(
    /^slipway_backup_(\w+)_time\S+ (.+)/gm,
  );
  return Object.fromEntries([...lines].map(([, name, value]) => [name, Number(value)]));
};
const findings = async (host: Host) => {
  const { findings, code } = await slipwayJson(host, ['status'], { env: bare });
  const own = findings.filter(({ id }) => id.startsWith('backup.'));
  return { code, ...Object.fromEntries(own.map(({ id, level, message }) => [id, `${level}: ${message}`])) };
};
/** Slipway's units, saved files, metrics and copy of itself. */
const traces = (host: Host) =>
  host.must(`find /etc/systemd /var/lib/systemd -name '*slipway-*'; systemctl list-timers --all --no-legend 'slipway*'
    ls -d /var/lib/slipway/{timers,metrics,bin,last-backup.json} /usr/local/lib/slipway 2>/dev/null || true`);

/** Lets the timer itself make that many backups, then stops it. */
async function letItFire(host: Host, times: number) {
  await waitFor(async () => (await journal(host)).split('The snapshot ').length > times).catch(async (cause) => {
    throw new Error(await journal(host), { cause });
  });
  await host.must('systemctl stop slipway-backup.timer');
  await waitFor(async () => !(await host.must('systemctl list-jobs --no-legend slipway-backup.service')));
  expect(await journal(host)).not.toMatch(/Error|Failed/);
}

/** Slipway starts programs through /bin/sh, so this sees each command line, however briefly it runs. */
async function recordCommandLines(host: Host) {
  const recorder = '#!/bin/dash\nprintf "%s\\n" "$*" >>/run/arguments\nexec /bin/dash "$@"\n';
  await host.write('/usr/bin/sh.new', recorder, { mode: 0o755 });
  await host.must('install -m 666 /dev/null /run/arguments && mv /usr/bin/sh.new /usr/bin/sh');
}

async function expectNoSecrets(host: Host, secrets: string[], said = '') {
  await succeed(host, ['diagnostics', '--force', '--output=/run/report.tgz'], { env: bare });
  const written = await host.must(`cat /run/arguments /var/lib/slipway/{logs/*,receipts/*,metrics/*,last-backup.json}
    systemctl cat 'slipway-*'; systemctl show slipway-backup.service; journalctl -q; tar -xzOf /run/report.tgz`);
  expect(written).toContain('systemd-analyze calendar');
  expect(`${written}\n${said}`.split('\n').filter((line) => secrets.some((each) => line.includes(each)))).toEqual([]);
}

describe.runIf(fullRun)('a server that is lost twice', () => {
  let server: Host;
  let s3: Awaited<ReturnType<typeof startS3>>;
  let writer: Awaited<ReturnType<typeof startWriter>>;
  let bytes: string;
  let clusterId: string;
  let toS3: string[];
  let sftp: string;
  let storage: Host;
  const lab = useLab(async (lab) => {
    [server, storage, s3] = await Promise.all([lab.host('first'), lab.host('storage'), startS3(lab)]);
    await recordCommandLines(server);
    await succeed(server, ['install', '--yes']);
    [writer, bytes] = await Promise.all([startWriter(server, 'shop', 'db'), workspace(server, 'shop').fill('files')]);
    clusterId = (await lab.pipeops.registrations()).at(-1).cluster_id;
    await server.write('/home/dev/password', `${PASSWORD}\r\n`, { user: 'dev', mode: 0o600 });
    toS3 = ['--repository', s3.repository('shop'), '--password-file=/home/dev/password', '--keep=2'];
  });
  const inS3 = () => readdir(join(s3.directory, 'shop/snapshots'));

  /** The database is checked as the snapshot has it, since its pod starts again with the restore. */
  async function loseAndRestore(
    name: string,
    args: string[],
    env: Record<string, string>,
    prepare?: (host: Host) => Promise<unknown>,
  ) {
    await server.destroy();
    server = await lab.host(name);
    await prepare?.(server);
    const before = (await lab.pipeops.registrations()).length;
    const { code, stdout, stderr } = await server.slipway(['restore', ...args], { env });
    expect(code, stderr).toBe(0);
    expect(stdout).toContain('No backups are scheduled on this host');
    expect(await waitFor(() => workspace(server, 'shop').inPod('files', DIGEST))).toBe(bytes);
    expect((await lab.pipeops.registrations()).slice(before).at(-1)).toMatchObject({ cluster_id: clusterId });
    const copy = ['restore', `latest:${writer.directory}`, '--target=/root/copy', '--cacert=/opt/lab/ca.crt'];
    await server.must([await giveRestic(server), `--repo=${args[1]}`, ...copy], { env });
    expect(await checkCopy(server, '/root/copy')).toBe(CONSISTENT);
    await waitFor(async () => {
      await server.must(`cp ${writer.directory}/z-plain /root/later`);
      return Number(await server.read('/root/later')) > Number(await server.read('/root/copy/z-plain'));
    });
  }

  const test = useSteps();

  test('each bad input has its own error, and creates no timer', async () => {
    const before = await traces(server);
    const refusal = async (when: string, args = toS3, env = {}) => {
      const { error, stderr } = await slipwayJson(server, ['backup', `--schedule=${when}`, ...args], {
        env: { ...s3.env, ...env },
      });
      return error?.code ?? stderr;
    };
    for (const when of ['0 3 * * *', 'sometimes', '2020-01-01', '--help', 'daily %h'])
      expect.soft(await refusal(when), when).toBe('bad-schedule');
    expect.soft(await refusal('daily', [])).toBe('bad-setting');
    expect.soft(await refusal('daily', toS3.slice(0, 2))).toBe('repository-no-password');
    expect.soft(await refusal('daily', toS3, { AWS_SECRET_ACCESS_KEY: 'not the key' })).toBe('repository-denied');
    expect
      .soft(
        (
          await slipwayJson(storage, ['backup', '--schedule=daily', '--repository=/srv/x'], {
            env: { RESTIC_PASSWORD: PASSWORD },
          })
        ).error.code,
      )
      .toBe('schedule-not-k3s');

    await server.write('/etc/systemd/system/slipway-backup.timer', '[Timer]\nOnCalendar=weekly\n');
    expect.soft(await refusal('daily')).toBe('timer-name-taken');
    expect(changed(await succeed(server, ['backup', '--schedule=off']))).toEqual([]);
    await server.must(
      'grep weekly /etc/systemd/system/slipway-backup.timer; rm /etc/systemd/system/slipway-backup.timer',
    );
    await server.must('systemctl daemon-reload; mv /run/systemd/system /run/systemd/away');
    expect
      .soft(await refusal('daily').finally(() => server.must('mv /run/systemd/away /run/systemd/system')))
      .toBe('no-systemd');

    expect((await succeed(server, ['backup', '--schedule=daily', ...toS3, '--dry-run'], { env: s3.env })).changed).toBe(
      true,
    );
    expect((await traces(server)).replace(/^.*\.timer +slipway.*\n/gm, '')).toBe(
      before.replace(/^.*\.timer +slipway.*\n/gm, ''),
    );
    expect(await readdir(s3.directory)).toEqual([]);
    expect(await findings(server)).toMatchObject({ code: 0, 'backup.age': expect.stringMatching(/^skip: No backup/) });
  });

  test.step("the timer fires without the user's copy of Slipway and their password file, and old snapshots are deleted", async () => {
    const args = ['backup', '--schedule', OFTEN, ...toS3, '--verbose'];
    await server.must(`cp ${server.slipwayPath} /tmp/mine`, { user: 'dev' });
    const { code, stdout, stderr } = await server.run(['/tmp/mine', ...args], {
      user: 'dev',
      env: { ...bare, ...s3.env },
    });
    expect(code, stderr).toBe(0);
    expect(stderr.match(/Keep the repository's password/g)).toBeTruthy();
    const again = await succeed(server, args, { env: s3.env });
    expect([changed(again), again.changed, again.findings]).toEqual([[], false, []]);
    await server.must('rm /tmp/mine /home/dev/password');

    await letItFire(server, 3);
    expect(await journal(server)).toMatch(/Deleted: /);
    expect(await inS3()).toHaveLength(2);
    expect(await server.must(`stat -c '%U %a' ${SAVED}/* /var/lib/slipway/{metrics/backup.prom,bin/slipway}`)).toBe(
      'root 600\nroot 644\nroot 755\n',
    );
    await server.must('promtool check metrics </var/lib/slipway/metrics/backup.prom');
    await expectNoSecrets(server, ['$planted', 'secret+access'], stdout + stderr + JSON.stringify(again));
  });

  test.step('status fails once the backup is overdue, until there is a backup to that repository', async () => {
    await waitFor(async () => Date.now() / 1000 > (await metrics(server)).overdue, { timeoutMs: 480_000 });
    await succeed(server, ['backup', '-o', 'local.tgz'], { env: bare });
    expect(await findings(server)).toEqual({
      code: 1,
      'backup.age': expect.stringMatching(/^fail: .* is overdue\. The last backup was taken less than a minute ago/),
      'backup.timer': expect.stringMatching(/^warn/),
    });
    const { backup } = await succeed(server, ['backup'], { env: bare, user: 'dev' });
    expect(await findings(server)).toMatchObject({
      code: 0,
      'backup.age': expect.stringContaining(s3.repository('shop')),
    });
    const { snapshots } = await succeed(server, ['backup', 'list'], { env: bare, user: 'dev' });
    expect(snapshots).toMatchObject([{}, { id: backup.snapshot }]);
    await succeed(server, ['backup', 'verify', snapshots[0].id.slice(0, 8)], { env: bare, user: 'dev' });

    const { schedule } = await succeed(server, ['backup', '--schedule', ' Weekly'], { env: bare, user: 'dev' });
    expect(schedule).toMatchObject({ when: 'weekly', keep: 2, repository: s3.repository('shop') });
    expect(Object.keys(await findings(server))).toEqual(['code', 'backup.age']);
  });

  test.step('a run waits for the lock, and one that is killed or fails is recorded', async () => {
    const start = () => server.run('systemctl start slipway-backup.service');
    const holder = server.spawnSlipway(['uninstall'], { tty: true });
    await holder.waitForText('Remove it?');
    expect(holder.text).toMatch(/This keeps[\s\S]*the timer slipway-backup/);
    const waiting = start();
    await waitFor(async () => (await journal(server)).includes('Waiting for it to finish'));
    await server.must('systemctl kill -s KILL slipway-backup.service');
    await waiting;
    expect((await history(server)).failure.message).toMatch(/signal \(KILL\)/);
    const killed = await metrics(server);
    expect(killed.last_failure).toBeGreaterThan(killed.last_success);

    const second = start();
    await waitFor(async () => (await journal(server)).split('Waiting for it to finish').length > 2);
    holder.type('n');
    expect((await second).code, await journal(server)).toBe(0);
    expect(await findings(server)).not.toHaveProperty(['backup.failed']);

    await lab.bridge.must(['mv', join(s3.directory, 'shop'), join(s3.directory, '../away')]);
    await start();
    expect(await readdir(s3.directory)).toEqual([]);
    await lab.bridge.must(['mv', join(s3.directory, '../away'), join(s3.directory, 'shop')]);
    expect(await findings(server)).toMatchObject({
      code: 0,
      'backup.failed': expect.stringContaining('repository-missing'),
    });

    await server.must(`cp ${SAVED}/slipway-backup.json saved; rm ${SAVED}/slipway-backup.json`);
    await start();
    expect((await history(server)).failure.message).toContain('schedule-damaged');
    expect(await findings(server)).toMatchObject({ code: 1, 'backup.timer': expect.stringContaining('is damaged') });
    await server.must(`cp -p saved ${SAVED}/slipway-backup.json`);
  });

  test('a run that was missed while the host was off starts at boot', async () => {
    await succeed(server, ['backup', '--schedule', 'Sun 02:00'], { env: bare });
    const { success } = await history(server);
    await server.must("touch -d '2 weeks ago' /var/lib/systemd/timers/stamp-slipway-backup.timer");
    const rebooted = Date.now();
    await server.reboot();
    const after = await waitFor(async () => {
      const now = await history(server);
      return (now.success.at > success.at || now.failure.at > rebooted) && now;
    });
    expect(after.success.at, await journal(server)).toBeGreaterThan(after.failure.at);
  });

  test.step('a fresh host is restored from S3', async () => {
    await loseAndRestore('second', ['--repository', s3.repository('shop')], { ...s3.env, RESTIC_PASSWORD: PASSWORD });
  });

  test.step("over SFTP the timer has a copy of the user's key, and no SSH agent is used", async () => {
    sftp = await allowSftp(server, storage, { user: 'dev' });
    const env = { RESTIC_PASSWORD: PASSWORD };
    const args = [
      'backup',
      '--schedule',
      OFTEN,
      '--keep=1',
      '--repository',
      sftp,
      '--sftp-known-hosts=/home/dev/.ssh/known_hosts',
    ];
    await server.must('eval $(ssh-agent -a /run/agent); ssh-add /home/dev/.ssh/id_ed25519');
    const withAgent = await slipwayJson(server, args, { env: { ...env, SSH_AUTH_SOCK: '/run/agent' } });
    expect(withAgent.error?.code, withAgent.stderr).toBe('repository-denied');

    await succeed(server, [...args, '--sftp-key=.ssh/id_ed25519'], { env, user: 'dev' });
    await server.must('rm -r /home/dev/.ssh');
    await letItFire(server, 2);
    expect(await storage.must('ls /home/guest/backups/snapshots | wc -l')).toBe('1\n');
    expect(await server.must(`stat -c %a ${SAVED}/*`)).toBe('600\n600\n600\n');
  });

  test.step("a fresh host is restored from SFTP, and its timers' binary avoids a noexec directory", async () => {
    const bin = '/var/lib/slipway/bin';
    await loseAndRestore('third', ['--repository', sftp], { RESTIC_PASSWORD: PASSWORD }, async (host) => {
      await allowSftp(host, storage);
      await host.must(`mkdir -p ${bin}; mount -t tmpfs -o noexec,mode=755 none ${bin}`);
    });
    await server.must(`umount ${bin}; rmdir ${bin}; /usr/local/lib/slipway/slipway --version`);
  });

  test('off and uninstall leave no timer, even with the receipt lost, and keep the repository', async () => {
    const repository = () =>
      storage.must('cd /home/guest/backups; find config keys snapshots index data -type f | sort');
    const schedule = (when: string) =>
      succeed(server, ['backup', '--schedule', when, '--repository', sftp], { env: { RESTIC_PASSWORD: PASSWORD } });
    const before = await repository();
    await schedule('yearly');
    await succeed(server, ['backup', '--schedule=off'], { user: 'dev' });
    expect(await traces(server)).not.toMatch(/slipway-backup|timers$/m);
    expect(await server.exists('/var/lib/slipway/metrics/backup.prom')).toBe(false);

    await schedule('yearly');
    await server.must('rm /var/lib/slipway/receipts/k3s.json');
    const { removes, keeps } = await succeed(server, ['uninstall', '--force', '--uninstall-k3s']);
    expect(removes).toContain(`the timer slipway-backup, and its credentials in ${SAVED}/slipway-backup.json`);
    expect(keeps).toContainEqual(expect.stringContaining(sftp));
    expect(await traces(server)).toBe('');
    expect(await repository()).toBe(before);
  });
});

describe.runIf(fullRun)('a fleet whose hosts share one repository', () => {
  const APPLY = ['fleet', 'apply', '--yes', '--no-agent', '--skip-check=online.downloads'];
  let control: Host;
  let hosts: Host[];
  let s3: Awaited<ReturnType<typeof startS3>>;
  let env: Record<string, string>;
  useLab(async (lab) => {
    [control, ...hosts] = await Promise.all(['control', 'server', 'one', 'two'].map((name) => lab.host(name)));
    s3 = await startS3(lab);
    env = { ...s3.env, RESTIC_PASSWORD: PASSWORD };
    await allowSsh(control, hosts);
    await Promise.all([control, ...hosts].map(recordCommandLines));
    // Only the control host can reach the mirror.
    for (const host of hosts) await host.must('ip route add prohibit 10.77.0.2/32');
  });
  const write = (schedule: string, retention: object = { keep: 1 }) =>
    writeFleet(control, {
      servers: [hosts[0].address],
      workers: hosts.slice(1).map(({ address }) => address),
      backup: { schedule, ...retention, repository: s3.repository('fleet') },
    });

  const test = useSteps();

  test('a bad schedule, or no password, changes no host', async () => {
    await write('every day');
    const { findings, stderr } = await slipwayJson(control, APPLY, { env });
    expect(findings, stderr).toContainEqual(expect.objectContaining({ id: 'bad-schedule', level: 'fail' }));
    await write('daily');
    expect((await slipwayJson(control, APPLY)).error.code).toBe('repository-no-password');
    for (const host of hosts) expect(await host.exists('/usr/local/bin/slipway')).toBe(false);
  });

  test.step('apply schedules every host, and a rerun needs no password and changes nothing', async () => {
    await write('yearly');
    const applied = await succeed(control, [...APPLY, '--verbose'], { env });
    expect(applied.findings.filter(({ id }) => id === 'backup.keep-password')).toHaveLength(1);
    expect(await readdir(join(s3.directory, 'fleet/keys'))).toHaveLength(1);
    expect(changed(await succeed(control, APPLY))).toEqual([]);
    expect(changed(await succeed(control, APPLY, { env }))).toEqual([]);
    expect(`${JSON.stringify(applied)}${await control.must('cat /run/arguments /var/lib/slipway/logs/*')}`).not.toMatch(
      /\$planted|secret\+access/,
    );
  });

  test.step('all hosts back up and prune at the same time, and a worker reports its own status', async () => {
    await workspace(hosts[0], 'shop').fill('orders', { node: 'one' });
    const fire = (host: Host) => host.run('systemctl start slipway-backup.service');
    for (let round = 0; round < 2; round++) await Promise.all(hosts.map(fire));
    for (const host of hosts) expect(await journal(host)).not.toMatch(/Error|Failed|could not be/);
    const { snapshots } = await succeed(hosts[1], ['backup', 'list'], { env: bare });
    expect(snapshots.map(({ node }) => node).sort()).toEqual(['one', 'server', 'two']);
    expect((await succeed(hosts[1], ['backup', 'verify'], { env: bare })).verified.bytes).toBe(65536);
    expect(await findings(hosts[1])).toEqual({
      code: 0,
      'backup.age': expect.stringMatching(/^pass: The last backup/),
    });
    await expectNoSecrets(hosts[1], ['$planted', 'secret+access']);
  });

  test('a new schedule reaches every host, and a reset during its runs removes every timer', async () => {
    await write(OFTEN, {});
    expect(changed(await succeed(control, APPLY))).toHaveLength(hosts.length);
    await waitFor(async () => (await journal(hosts[2])).split('The snapshot ').length > 3);
    await succeed(control, ['fleet', 'reset', '--yes']);
    for (const host of hosts) expect(await traces(host)).toBe('');
    expect(
      (await succeed(control, ['backup', 'list', '--repository', s3.repository('fleet')], { env })).snapshots.length,
    ).toBeGreaterThanOrEqual(3);
  });
});
