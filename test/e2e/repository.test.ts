import { describe, expect } from 'vitest';
import { giveRestic, startS3 } from '../lab/backups.ts';
import { fullRun, type Host, type HostProcess, quote, type RunOptions, useLab, waitFor } from '../lab/index.ts';
import { catching, interrupt } from './support/interrupt.ts';
import { slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';
import { DIGEST, workspace } from './support/volumes.ts';
import { CONSISTENT, checkCopy, startWriter } from './support/writer.ts';

const REPOSITORY = '/srv/back ups';
const PASSWORD = `it's a "pass" $word%41`;
const env = { RESTIC_REPOSITORY: REPOSITORY, RESTIC_PASSWORD: PASSWORD };
const VOLUMES = '/var/lib/slipway/volumes/k3s';

describe('a server that backs up to a repository while a pod writes', () => {
  let server: Host;
  let writer: Awaited<ReturnType<typeof startWriter>>;
  let resticPath: string;
  let running: string;
  const lab = useLab(async (lab) => {
    server = await lab.host('first');
    await succeed(server, ['install', '--yes', ...(fullRun ? [] : ['--no-agent'])]);
    [writer, resticPath] = await Promise.all([startWriter(server, 'shop', 'db'), giveRestic(server)]);
    running = await processes();
  });
  const processes = () => server.must('systemctl show --property MainPID k3s; pgrep -f "^/usr/bin/python3 -c"');
  const restic = (...args: string[]) => server.must([resticPath, '--no-lock', ...args], { env });
  const stored = async () => (await server.must(['ls', `${REPOSITORY}/snapshots`])).split('\n').filter(Boolean);
  const backUp = (args: string[] = [], options: RunOptions = {}) =>
    succeed(server, ['backup', ...args], { env, ...options });
  const failure = async (args: string[], more = {}, host = server) => {
    const { error, stderr } = await slipwayJson(host, args, { env: { ...env, ...more } });
    return error?.code ?? stderr;
  };
  /** By plain restic, which must be able to read what Slipway stores. */
  const checkSnapshot = async (id: string) => {
    await restic('restore', `${id}:${writer.directory}`, `--target=/root/${id}`, '--exclude=ballast');
    return checkCopy(server, `/root/${id}`);
  };
  const expectThawed = () => waitFor(() => server.must(`! ${writer.isFrozen}`).then(() => true));

  /** While a process holds a lease on a file, whoever opens it waits. That keeps a backup in its freeze. */
  async function whileReadsHang(work: () => Promise<void>) {
    const script = `import fcntl, os, signal, sys
signal.signal(signal.SIGIO, signal.SIG_IGN)
fcntl.fcntl(os.open(sys.argv[1], os.O_WRONLY), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print('held', flush=True); sys.stdin.read()`;
    await server.must(`date >${writer.directory}/leased`);
    const holder = server.spawn(['python3', '-c', script, `${writer.directory}/leased`]);
    await holder.waitForText('held');
    await work().finally(() => holder.signal('SIGKILL'));
    await holder.done;
  }

  const test = useSteps();

  test.step('the first backup, by a user with sudo, creates the repository and one consistent snapshot', async () => {
    // Enough that a draft comes first.
    await server.must(`head -c 70M /dev/zero >${writer.directory}/ballast`);
    const { backup, findings, stderr } = await backUp(['--verbose'], { user: 'dev' });
    expect(stderr).toContain('--tag=slipway-draft');
    expect(backup).toMatchObject({ repository: REPOSITORY, volumes: [VOLUMES], frozenPods: 1 });
    expect(findings.map(({ id }) => id)).toEqual(['backup.keep-password']);
    expect(await stored()).toEqual([backup.snapshot]);
    expect(await checkSnapshot(backup.snapshot)).toBe(CONSISTENT);
    expect(stderr + (await server.must('cat /var/lib/slipway/{logs,receipts}/*; journalctl -q'))).not.toContain(
      '$word',
    );
  });

  test.step("retention deletes only this node's own snapshots, and what is left can be restored", async () => {
    await restic('backup', '--host=first', '/etc/hostname');
    const before = await stored();
    const { backup, findings, stderr } = await backUp(['--keep=1', '--verbose']);
    expect(stderr).not.toContain('--tag=slipway-draft,');
    expect(findings).toEqual([]);
    expect(backup.deleted).toHaveLength(1);
    expect(await stored()).toEqual([...before.filter((id) => id !== backup.deleted[0]), backup.snapshot].sort());
    expect(await checkSnapshot(backup.snapshot)).toBe(CONSISTENT);

    const { snapshots } = await succeed(server, ['backup', 'list', '--name=k3s'], { env });
    expect(snapshots).toMatchObject([{ id: backup.snapshot, node: 'first', role: 'server', thisNode: true }]);
    const { verified, changed } = await succeed(server, ['backup', 'verify'], { env });
    expect([verified.snapshot, verified.bytes > 70e6, changed]).toEqual([backup.snapshot.slice(0, 8), true, false]);
  });

  test('a backup that is killed while pods are frozen leaves the pod running, and no snapshot', async () => {
    const before = await stored();
    await whileReadsHang(async () => {
      await interrupt(server, [server.slipwayPath, 'backup'], writer.isFrozen, { env });
      await expectThawed();
    });
    expect(await failure(['backup'], { RESTIC_PASSWORD: 'another' })).toBe('repository-wrong-password');
    expect(await stored()).toEqual(before);
  });

  test.step('an archive can be written to a pipe, but never to a terminal', async () => {
    // dd reads slowly, so the pipe fills up.
    await server.must(`rm -f ${writer.directory}/ballast; set -o pipefail; mkdir piped
      ${server.slipwayPath} backup --with-volumes -o - | dd bs=64 | tee piped.tgz | tar -xzO volumes/0.tar | tar -x -C piped`);
    expect(await checkCopy(server, writer.directory.replace(VOLUMES, '/root/piped'))).toBe(CONSISTENT);
    const cutOff = await server.run(`${server.slipwayPath} backup -o - | true`);
    expect(cutOff.stderr).toContain('[bad-output]');
    const onTerminal = await server.slipway(['backup', '-o', '-'], { tty: true });
    expect(onTerminal).toMatchObject({ code: 64, stdout: expect.stringContaining('is a terminal') });
    expect((await slipwayJson(server, ['backup', '-o', 's3://bucket/x.tgz'])).error.fix).toContain('--repository');
    expect(await failure(['backup', '-o', '/mnt/backups/'])).toBe('bad-output');
    await server.must('test ! -e ./- -a ! -e /mnt/backups');
    expect(await processes()).toBe(running);
  });

  test('a schedule makes its timer fire, and `off` removes the timer and its credentials', async () => {
    const count = async () => (await stored()).length;
    const before = await count();
    await backUp(['--schedule', '*:*:0/3'], { user: 'dev' });
    expect(await server.must('stat -c %a /var/lib/slipway/timers/*')).toBe('600\n');
    await waitFor(async () => (await count()) > before);
    await succeed(server, ['backup', '--schedule=off']);
    await server.must('test ! -e /var/lib/slipway/timers -a ! -e /etc/systemd/system/slipway-backup.timer');
    const { findings } = await slipwayJson(server, ['status']);
    expect(findings.filter(({ id }) => id.startsWith('backup.'))).toMatchObject([
      { level: 'pass', message: expect.stringContaining(`ago, to ${REPOSITORY}. No backups are scheduled`) },
    ]);
  });

  describe.runIf(fullRun)('with more failures', () => {
    test('pods are thawed at the limit, when Slipway is stopped, and when systemd kills its whole unit', async () => {
      const before = await stored();
      await whileReadsHang(async () => {
        const thawed = `while ${writer.isFrozen}; do sleep 0.1; done`;
        const stop = `kill -STOP $pid; ${thawed}; kill -KILL $pid`;
        await server.must(catching([server.slipwayPath, 'backup'], writer.isFrozen, stop), { env });
        await server.must(
          `systemd-run --unit=nightly -E RESTIC_REPOSITORY -E RESTIC_PASSWORD ${server.slipwayPath} backup
          until ${writer.isFrozen}; do systemctl is-active -q nightly; done; systemctl kill -s KILL nightly`,
          { env },
        );
        await expectThawed();
      });
      // A read that takes too long is tried again after a draft, which waits with the pod running.
      let retried: HostProcess;
      await whileReadsHang(async () => {
        retried = server.spawnSlipway(['backup', '--verbose'], { env, input: '' });
        await retried.waitForText('Copying the volumes while the pods are running');
        expect(retried.stderr).toContain('ended with freeze-too-long');
        await server.must(`if ${writer.isFrozen}; then false; fi`);
        await retried.signal('SIGINT');
      });
      await retried.done;
      for (let round = 0; round < 2; round++) {
        const { error } = await slipwayJson(server, ['backup', '--max-freeze=1ms'], { env });
        expect(error).toMatchObject({ code: 'freeze-too-long', message: expect.stringContaining(writer.directory) });
      }
      expect(JSON.parse(await restic('snapshots', '--json', '--tag=slipway-draft'))).toHaveLength(1);
      await expectThawed();
      const { snapshots } = await succeed(server, ['backup', 'list'], { env });
      expect(before).toEqual(expect.arrayContaining(snapshots.map(({ id }) => id)));
      // The killed runs have left locks, which a prune must get past.
      const { backup } = await backUp(['--keep=1']);
      expect(await stored()).toHaveLength(2);
      expect(await checkSnapshot(backup.snapshot)).toBe(CONSISTENT);
      expect(await processes()).toBe(running);
    });

    test("cgroup v2's freezer also gives a consistent snapshot", async () => {
      // A host with both versions has its pods in both, and Slipway uses the first unless that is hidden.
      const script = `umount /sys/fs/cgroup/freezer 2>/dev/null; exec ${server.slipwayPath} backup --json`;
      const { backup } = JSON.parse(await server.must(['unshare', '--mount', 'sh', '-c', script], { env }));
      expect(backup.frozenPods).toBe(1);
      expect(await checkSnapshot(backup.snapshot)).toBe(CONSISTENT);
      await server.must(`cd ${writer.directory}; was=$(<z-plain); while [[ $(<z-plain) == "$was" ]]; do :; done`);
    });

    test('a password file may come from Windows, and an address may contain a password', async () => {
      await server.write('/home/dev/password', `\uFEFF${PASSWORD}\r\n`, { user: 'dev' });
      await server.write('/root/password', PASSWORD, { mode: 0o600 });
      for (const file of ['password', '/root/password'])
        await succeed(server, ['backup', 'list', '--repository', REPOSITORY, '--password-file', file], { user: 'dev' });
      expect(await failure(['backup'], { RESTIC_PASSWORD: undefined })).toBe('repository-no-password');

      const address = `rest:http://me:in-the-url@${server.address}:9/x`;
      const result = await slipwayJson(server, ['backup', '--repository', address, '--timeout=6s'], {
        env,
        user: 'dev',
      });
      expect(result.ok).toBe(false);
      const written = await server.must('cat /var/lib/slipway/{logs,receipts}/*; journalctl -q');
      expect(JSON.stringify(result) + written).not.toContain('in-the-url');
    });

    test('a repository that is full, locked, missing, damaged, down or forbidden has an error of its own', async () => {
      const small = { RESTIC_REPOSITORY: '/mnt/small/repository' };
      await server.must('mkdir /mnt/small; mount -t tmpfs -o size=12m small /mnt/small');
      expect.soft(await failure(['backup', 'list'], small)).toBe('repository-missing');
      await backUp([], { env: { ...env, ...small } });
      await server.must(`head -c 20M /dev/urandom >${writer.directory}/ballast`);
      expect.soft(await failure(['backup', '--keep=1'], small)).toBe('repository-full');
      await server.must(`rm ${writer.directory}/ballast`);
      await succeed(server, ['backup', 'verify'], { env: { ...env, ...small } });
      await server.must('find /mnt/small/repository/data -type f -exec truncate -s 100 {} +');
      expect.soft(await failure(['backup', 'verify'], small)).toBe('repository-damaged');
      expect.soft(await failure(['backup'], { RESTIC_REPOSITORY: `${VOLUMES}/inside` })).toBe('bad-setting');

      // A check holds an exclusive lock. Stopped, it is alive; killed, its lock is stale.
      const locks = quote(`${REPOSITORY}/locks`);
      const pid = await server.must(
        `${resticPath} unlock -q; ${resticPath} check &>/dev/null & pid=$!
        until [[ $(ls ${locks}) =~ ^[0-9a-f]{64}$ ]]; do kill -0 $pid; done; kill -STOP $pid; echo $pid`,
        { env },
      );
      expect.soft(await failure(['backup'])).toBe('repository-locked');
      await server.must(`kill -KILL ${pid}`);
      await backUp();

      const s3 = await startS3(lab);
      const remote = { ...s3.env, RESTIC_REPOSITORY: s3.repository('new-bucket') };
      await backUp([], { env: { ...env, ...remote }, user: 'dev' });
      expect.soft(await failure(['backup'], { ...remote, AWS_SECRET_ACCESS_KEY: 'wrong' })).toBe('repository-denied');
      await s3.stop();
      expect.soft(await failure(['backup'], remote)).toBe('repository-unreachable');
      expect(await processes()).toBe(running);
    });

    test("a worker's volumes are restored, although its first restore is killed", async () => {
      const worker = await lab.host('worker');
      const { join } = await succeed(server, ['cluster-info']);
      await succeed(worker, ['join-worker', '--yes'], { env: { K3S_URL: join.server, K3S_TOKEN: join.token } });
      const shop = workspace(server, 'shop');
      const bytes = await shop.fill('orders', { node: 'worker' });
      expect(await failure(['backup', '-o', 'x.tgz'], {}, worker)).toBe('nothing-to-back-up');
      const { backup, findings } = await succeed(worker, ['backup'], { env });
      expect(backup).toMatchObject({ volumes: [VOLUMES], frozenPods: 1 });
      expect(findings.map(({ id }) => id)).toEqual(['backup.keep-password']);
      await succeed(worker, ['backup', 'verify'], { env });
      await shop.inPod('orders', 'echo later >/data/private/file');

      expect(await failure(['restore'], {}, worker)).toBe('not-confirmed');
      const isStopped = '! systemctl is-active -q k3s-agent';
      await interrupt(worker, [worker.slipwayPath, 'restore', '--force'], isStopped, { env });
      const { error } = await slipwayJson(worker, ['backup'], { env });
      expect(error.fix).toContain(`slipway restore --repository '${REPOSITORY}' ${backup.snapshot.slice(0, 8)}`);
      await succeed(worker, ['restore', '--force', backup.snapshot.slice(0, 8)], { env });
      await waitFor(async () => (await shop.inPod('orders', DIGEST)) === bytes);
      await worker.must(`grep -qx later ${VOLUMES}/before-restore-*/*/private/file; systemctl is-enabled k3s-agent`);
      await worker.destroy();
      await server.kubectl(['delete', 'node/worker']);
    });

    test('a user with sudo restores from a pipe', async () => {
      await server.kubectl(['create', 'configmap', 'later']);
      await server.must('install -o dev piped.tgz /home/dev/');
      await server.must(`cat piped.tgz | ${server.slipwayPath} restore - --force`, { user: 'dev' });
      expect(await server.kubectl(['get', 'configmaps'])).not.toContain('later');
      expect(await server.must('find /home/dev/.cache /var/cache/slipway -name "backup*" || true')).toBe('');
      expect((await server.slipway(['restore', '-'], { tty: true })).code).toBe(64);
    });

    test('a fresh host becomes the same cluster from the repository and its password', async () => {
      const { cluster_id } = (await lab.pipeops.registrations()).at(-1);
      const bytes = await workspace(server, 'shop').fill('files');
      const { backup } = await backUp();
      const fresh = await lab.host('second');
      const copy = await server.must(`tar -c -C /srv . | base64`);
      await server.destroy();
      await fresh.must('base64 -d | tar -x -C /srv', { input: copy });

      expect(await failure(['restore', 'abcdef12'], {}, fresh)).toBe('snapshot-not-found');
      const { restored } = await succeed(fresh, ['restore', '--repository', REPOSITORY], { env, user: 'dev' });
      expect(restored).toMatchObject({ snapshot: backup.snapshot, volumes: [VOLUMES], registered: true });
      expect(await waitFor(() => workspace(fresh, 'shop').inPod('files', DIGEST))).toBe(bytes);
      expect((await lab.pipeops.registrations()).at(-1)).toMatchObject({ cluster_id });
      // It is the same node, so the old host's snapshots are its own.
      expect((await succeed(fresh, ['backup', '--keep=1'], { env })).backup.deleted).toContain(backup.snapshot);
    });
  });
});
