// The power is cut, and the page cache lost, amid a keep across two file systems and amid a restore.
import { expect, onTestFinished, test } from 'vitest';
import { catching, logged, there } from '../e2e/support/interrupt.ts';
import { slipwayJson, succeed } from '../e2e/support/slipway.ts';
import { workspace } from '../e2e/support/volumes.ts';
import { useLab, waitFor } from '../lab/index.ts';
import { startVm, type Vm } from '../lab/vm/index.ts';

const DATA = '/var/lib/rancher/k3s';
const VOLUMES = '/var/lib/slipway/volumes/k3s';
const CLAIMS = ['a', 'b', 'c', 'd', 'e', 'f'];
// An emulated CPU on a busy machine outlasts the deadlines that suit real ones.
const PATIENCE_MS = 1_500_000;
const PATIENT = ['--timeout', `${PATIENCE_MS / 1000}s`];
const INSTALL = ['install', '--yes', '--no-agent', '--cluster-type', 'k3s', ...PATIENT];

let vm: Vm;
const lab = useLab();

const digestsIn = (directory: string) => vm.must(`cd ${directory}; sha256sum {${CLAIMS}}/file`);
const write = (directory: string) =>
  vm.must(
    `for name in ${CLAIMS.join(' ')}; do mkdir -p ${directory}/$name; head -c 4M /dev/urandom >${directory}/$name/file; done; sync`,
  );

/** A new server, whose volume directory is a file system of its own. Gives the digests of the claims in `directory`. */
async function installWithClaims(name: string, directory: string) {
  vm = await startVm(lab, name, { packages: ['e2fsprogs'] });
  onTestFinished(() => vm.stop());
  await vm.must(`mkdir -p /var/lib/slipway/volumes; fallocate -l 400M /srv/disk; mkfs.ext4 -q /srv/disk
    echo '/srv/disk /var/lib/slipway/volumes ext4 loop 0 0' >>/etc/fstab; mount -a; sync`);
  await succeed(vm, INSTALL);
  await workspace(vm, 'shop').byHand(Object.fromEntries(CLAIMS.map((claim) => [claim, `${directory}/${claim}`])));
  await write(directory);
  return digestsIn(directory);
}

/** Freezes the run where `state` holds, cuts the power, and requires that k3s stays down after the boot. */
async function cutPower(args: string[], state: string, kind: string) {
  const script = catching([vm.slipwayPath, ...args], state, 'kill -STOP $pid; echo frozen; wait');
  const running = vm.spawn(script, { env: lab.settings });
  await waitFor(() => running.exited || running.text.includes('frozen'), { timeoutMs: PATIENCE_MS });
  expect(running.text).toContain('frozen');
  await vm.stop();
  await vm.start();
  await vm.run('systemctl is-system-running --wait');
  expect((await vm.run('systemctl is-active k3s')).stdout).toBe('inactive\n');
  expect((await slipwayJson(vm, ['status'])).findings).toMatchObject([{ id: `transaction.${kind}`, level: 'fail' }]);
}

test('--keep-data loses nothing in a power cut during a copy, after a source is deleted, or as k3s is deleted', async () => {
  const digests = await installWithClaims('keeper', `${DATA}/storage`);
  const keep = ['uninstall', '--force', '--uninstall-k3s', '--keep-data', ...PATIENT];
  await cutPower(keep, there(`${VOLUMES}/*.partial/file`), 'keep');
  await cutPower(keep, `[ ! -e ${DATA}/storage/c ]`, 'keep');
  await cutPower(keep, `${logged('step cluster.delete: started')} && [ ! -e ${DATA}/agent ]`, 'keep');
  await succeed(vm, keep);

  await succeed(vm, INSTALL);
  for (const name of CLAIMS) expect(await workspace(vm, 'shop').pathOf(name)).toBe(`${VOLUMES}/${name}`);
  expect(await digestsIn(VOLUMES)).toBe(digests);
  expect(await vm.must(`ls -A ${VOLUMES} | xargs`)).toBe(`${CLAIMS.join(' ')}\n`);
});

test('a restore loses nothing in a power cut after moving the datastore, during the volumes, or at the end', async () => {
  const digests = await installWithClaims('restorer', VOLUMES);
  await succeed(vm, ['backup', '--with-volumes', '--output', 'backup.tar.gz', ...PATIENT]);
  await write(VOLUMES);
  const later = await digestsIn(VOLUMES);
  const restore = ['restore', 'backup.tar.gz', '--force', ...PATIENT];
  await cutPower(restore, there(`${DATA}/server/before-restore-*/db/*`), 'restore');
  await cutPower(restore, there(`${VOLUMES}/before-restore-*/*`), 'restore');
  await cutPower(restore, logged('step restore.data: changed'), 'restore');
  await succeed(vm, restore);

  expect(await digestsIn(VOLUMES)).toBe(digests);
  const replaced = await vm.must(`sha256sum ${VOLUMES}/before-restore-*/*/file`);
  for (const digest of later.match(/^\w+/gm)) expect(replaced).toContain(digest);
  expect(await workspace(vm, 'shop').pathOf('f')).toBe(`${VOLUMES}/f`);
});
