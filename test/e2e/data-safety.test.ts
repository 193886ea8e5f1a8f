// Commands that follow a kill, a reboot or a missing disk, and that are not the same command again.
// Each test has a host of its own.
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { releasedSlipway } from '../lab/released.ts';
import { interrupt, logged, there } from './support/interrupt.ts';
import { slipwayJson, succeed } from './support/slipway.ts';
import { claimSpec, workspace } from './support/volumes.ts';

const ALL = ['uninstall', '--force', '--uninstall-k3s'];
const KEEP = [...ALL, '--keep-data'];
const INSTALL = ['install', '--no-agent'];
const VOLUMES = '/var/lib/slipway/volumes/k3s';
const STORAGE = '/var/lib/rancher/k3s/storage';
const RELEASED = '/srv/slipway';

describe.runIf(fullRun)('data safety', () => {
  const lab = useLab();
  let count = 0;

  /** A new host with a cluster, which `program` makes, and the ways to work on it. */
  async function cluster({ flags = [], user = 'root', program = '', prepare = 'true' } = {}) {
    const host: Host = await lab.host(`host${count++}`, { docker: flags.includes('kind') });
    onTestFinished(() => host.destroy());
    if (program)
      await host.write(program, await readFile(join(await releasedSlipway(), 'dist/slipway')), { mode: 0o755 });
    const options = { user, env: lab.settings };
    const first = (args: string[]) => [program || host.slipwayPath, ...args];
    await host.must(prepare, options);
    await host.must(first([...INSTALL, ...flags]), options);
    const shop = workspace(host, 'shop', { user });
    const refusal = async (args: string[]) => (await slipwayJson(host, args, options)).error;
    return {
      host,
      shop,
      refusal,
      run: (args: string[]) => succeed(host, args, options),
      runFirst: (args: string[]) => host.must(first(args), options),
      kill: (args: string[], state: string, signal?: string) => interrupt(host, first(args), state, options, signal),
      /** Volumes of this host, each with a file that is named after it. */
      async fill(paths: Record<string, string>) {
        await shop.byHand(paths);
        for (const [name, path] of Object.entries(paths)) await host.write(`${path}/${name}`, name);
      },
      filesOf: async (claim: string) =>
        (await host.must(`ls -L ${await shop.pathOf(claim)}/ || true`)).trim().split('\n'),
    };
  }
  const fillMany = (host: Host, directory: string, text: string) =>
    host.must(`for n in {0..149}; do mkdir -p ${directory}/pvc-$n; echo ${text} >${directory}/pvc-$n/file; done`);

  test.for(['', RELEASED])(
    'data survives a reboot during --keep-data, with a pod on a moved volume %s',
    async (program) => {
      const { host, shop, fill, filesOf, kill, run } = await cluster({ program });
      await fill({ orders: `${STORAGE}/orders` });
      await shop.mount('orders');
      await shop.inPod('orders', 'true');
      await kill(KEEP, logged('step data.rescue: changed'));
      await host.reboot();
      const startsAtBoot = (await host.run('systemctl is-enabled k3s')).code === 0;
      if (startsAtBoot) await waitFor(() => host.exists(`${STORAGE}/orders`));
      await run(KEEP);
      await run(INSTALL);
      expect(await filesOf('orders')).toEqual(['orders']);
      expect(startsAtBoot).toBe(!!program);
    },
  );

  test("a volume in the user's own directory survives --keep-data and a later uninstall", async () => {
    const { host, fill, run, shop } = await cluster({ flags: ['--data-dir', '/srv/k3s'] });
    await fill({ mine: '/srv/k3s/mine' });
    await run(KEEP);
    await run(INSTALL);
    expect(await shop.pathOf('mine')).toBe('/srv/k3s/mine');
    expect((await run(ALL)).keeps).toContain('volume shop/mine, in /srv/k3s/mine');
    expect(await host.read('/srv/k3s/mine/mine')).toBe('mine');
  });

  test("a volume on the user's own mount survives --keep-data on kind, and other installs report it", async () => {
    const mounts = [{ hostPath: '/home/dev/pgdata', containerPath: '/pgdata' }];
    const config = JSON.stringify({ nodes: [{ role: 'control-plane', extraMounts: mounts }] });
    const { host, shop, run, refusal } = await cluster({
      user: 'dev',
      flags: ['--cluster-type', 'kind', '--distro-config', 'kind.yaml'],
      prepare: `mkdir pgdata; echo one >pgdata/file; echo '${config}' >kind.yaml`,
    });
    await shop.byHand({ pg: '/pgdata', left: '/mnt/shared', right: '/mnt/shared' });
    await run(KEEP);
    for (const [flags, options] of [
      [['--cluster-type', 'k3s'], { user: 'dev' }],
      [[], { user: 'dev', env: { KIND_CLUSTER_NAME: 'other' } }],
      [[], { env: { SUDO_USER: 'dev' } }],
    ] as const)
      expect
        .soft((await host.slipway([...INSTALL, '--dry-run', ...flags], options)).stderr)
        .toContain('kept as kind-pipeops');
    expect
      .soft((await host.slipway(['data', 'list'], { env: { SUDO_USER: 'dev' } })).stderr)
      .toContain('dev has kept data');
    await host.must('mv /home/dev/pgdata /home/dev/away');
    expect.soft(await refusal([...INSTALL, '--dry-run'])).toMatchObject({ code: 'kept-data-differs' });
    await host.must('mv /home/dev/away /home/dev/pgdata');
    await run(INSTALL);
    expect.soft(await shop.pathOf('pg')).toBe('/pgdata');
    expect(await shop.pathOf('left')).toBe(await shop.pathOf('right'));
  });

  test.for(['', RELEASED])(
    'volumes that share a directory survive a disk that is not mounted at the next install %s',
    async (program) => {
      const mount = 'mount --bind /mnt/disk /var/lib/slipway/volumes';
      const prepare = `mkdir -p /mnt/disk /var/lib/slipway/volumes; ${mount}`;
      const { host, shop, fill, filesOf, refusal, run, runFirst } = await cluster({ program, prepare });
      await fill({ a: `${STORAGE}/shared`, b: `${STORAGE}/shared`, inner: `${STORAGE}/shared/deep` });
      await shop.apply('v1', 'PersistentVolumeClaim', 'pending', claimSpec);
      await runFirst(KEEP);
      await host.must('umount /var/lib/slipway/volumes');
      expect.soft(await refusal([...INSTALL, '--dry-run'])).toMatchObject({ code: 'kept-data-differs' });
      await host.must(mount);
      await run(INSTALL);
      for (const claim of ['a', 'b']) expect.soft(await filesOf(claim), claim).toEqual(['a', 'b', 'deep']);
      expect.soft(await shop.pathOf('inner')).toBe(`${await shop.pathOf('a')}/deep`);
      if (!program) expect(await shop.kubectl(['get', 'pvc', '-oname'])).toContain('/pending');
    },
  );

  test.for(['', RELEASED])(
    'data survives an install --fresh that is killed during its renames, and a plain install %s',
    async (program) => {
      const { host, shop, kill, run, runFirst } = await cluster({ program });
      await shop.byHand({ last: `${VOLUMES}/pvc-99` });
      await fillMany(host, VOLUMES, 'kept');
      await runFirst(KEEP);
      await kill([...INSTALL, '--fresh'], there(`${VOLUMES}/pvc-0.kept-*`));
      await run(INSTALL);
      expect(await shop.kubectl(['get', 'pv', '-oname'])).toBe('');
      const { kept } = await run(['data', 'list']);
      expect(kept).toMatchObject([{ reattach: false }]);
      expect(await host.read(`${kept[0].volumes[0].where}/file`)).toBe('kept\n');
    },
  );

  test.for(['', RELEASED])('a killed restore blocks other commands, and can be completed %s', async (program) => {
    const { host, kill, refusal, run, runFirst } = await cluster({ program });
    await runFirst(['backup', '--output', 'other.tar.gz']);
    await runFirst(ALL);
    await runFirst(INSTALL);
    await fillMany(host, VOLUMES, 'saved');
    await runFirst(['backup', '--with-volumes', '--output', 'own.tar.gz']);
    await fillMany(host, VOLUMES, 'later');
    await kill(['restore', 'own.tar.gz', '--force'], there(`${VOLUMES}/before-restore-*/*`));

    expect((await slipwayJson(host, ['status'])).findings).toMatchObject([
      { id: 'transaction.restore', level: 'fail' },
    ]);
    expect((await run(['data', 'list'])).transactions).toMatchObject([{ kind: 'restore' }]);
    for (const command of [INSTALL, ['upgrade', '-f'], ['backup'], KEEP])
      expect(await refusal(command), command[0]).toMatchObject({
        code: 'transaction-open',
        fix: expect.stringContaining('slipway restore'),
      });
    const other = ['restore', 'other.tar.gz', '--force'];
    // The released version did not note which backup it was restoring.
    if (!program) expect(await refusal(other)).toMatchObject({ code: 'backup-token-mismatch' });
    await run(['restore', 'own.tar.gz', '--force']);
    expect(await host.must(`cat ${VOLUMES}/pvc-*/file | uniq -c`)).toMatch(/^ *150 saved\n$/);
    expect(await host.must(`cat ${VOLUMES}/before-restore-*/*/file | grep -c later`)).toBe('150\n');
    await host.must(
      `test ! -e ${VOLUMES}/.slipway-restoring -a ! -e /var/cache/slipway/restoring; systemctl is-enabled k3s`,
    );
    expect(await refusal(other)).toMatchObject({ code: 'backup-token-mismatch' });
  });

  test('a plain uninstall after Ctrl-C in --keep-data lists all volumes and deletes them', async () => {
    const { host, fill, kill, run } = await cluster();
    await fill({ orders: `${VOLUMES}/orders`, hand: `${STORAGE}/hand` });
    expect.soft(await kill(KEEP, logged('step cluster.stop: started'), 'INT')).not.toContain('slipway uninstall`');
    const { removes, keeps } = await run(ALL);
    expect(removes).toEqual(expect.arrayContaining(['volume shop/orders', 'volume shop/hand']));
    expect(keeps.join()).not.toContain('kept');
    expect((await run(['data', 'list'])).kept).toEqual([]);
    expect(await host.exists(VOLUMES)).toBe(false);
  });

  test('an install undoes a killed --keep-data, although a PVC was deleted meanwhile', async () => {
    const { host, shop, kill, refusal, run } = await cluster();
    const [digest] = await Promise.all([shop.fill('stays'), shop.fill('goes')]);
    // A systemctl that never stops k3s holds the run while the cluster still answers.
    const stuck = '#!/bin/sh\ncase "$*" in stop*k3s*) exec tail -f /dev/null; esac\nexec /usr/bin/systemctl "$@"\n';
    await host.write('/usr/local/sbin/systemctl', stuck, { mode: 0o755 });
    await kill(KEEP, logged('step cluster.stop: started'));
    await host.must('rm /usr/local/sbin/systemctl');
    await shop.kubectl(['delete', 'pod/goes', 'pvc/goes']);
    expect.soft(await refusal(['backup', '--dry-run'])).toMatchObject({ code: 'transaction-open' });
    expect((await run([...INSTALL, '--timeout', '40s'])).stderr).toContain('shop/goes was deleted');
    expect(await shop.kubectl(['get', 'pvc', '-oname'])).toBe('persistentvolumeclaim/stays\n');
    expect(await shop.kubectl(['get', 'pv', '--no-headers'])).toMatch(/Delete +Bound +shop\/stays/);
    expect(await shop.read('stays')).toBe(digest);
    expect((await run(['data', 'list'])).kept).toEqual([]);
  });

  test('an uninstall deletes the copy that a killed backup left, and a backup reports a full disk', async () => {
    const { host, kill, refusal, run } = await cluster();
    await host.must(`head -c 30M /dev/urandom >${VOLUMES}/ballast; mount -t tmpfs -o size=200m small /var/cache/slipway
      head -c 200M /dev/zero >${VOLUMES}/too-much`);
    const backup = ['backup', '--with-volumes', '--output', 'backup.tar.gz'];
    expect.soft(await refusal(backup)).toMatchObject({ code: 'disk-full' });
    await host.must(`umount /var/cache/slipway; rm ${VOLUMES}/too-much`);
    await kill(backup, there('backup.tar.gz.partial'));
    await run(ALL);
    expect(await host.must('find /root /var/cache/slipway -name "back*"')).toBe('');
  });

  test("a backup and restore with volumes keep the data, and other software's routes and firewall rules", async () => {
    const { host, shop, run } = await cluster();
    const digest = await shop.fill('orders');
    await host.write('/usr/local/bin/tailscale', '#!/bin/sh\ntouch /root/routes-cleared\n', { mode: 0o755 });
    await host.must('iptables -t nat -N CNI-PODMAN; iptables -t nat -A CNI-PODMAN -j RETURN');
    await run(['backup', '--with-volumes', '--output', 'backup.tar.gz']);
    await run(['restore', 'backup.tar.gz', '--force']);
    await host.must('test ! -e /root/routes-cleared; iptables -t nat -C CNI-PODMAN -j RETURN');
    expect(await waitFor(() => shop.read('orders'))).toBe(digest);
  });
});
