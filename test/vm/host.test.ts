// One server's life on a real kernel with cgroup v2: fixes, an install, power cuts, a reboot and an uninstall.
import { expect } from 'vitest';
import { changed, succeed } from '../e2e/support/slipway.ts';
import { useSteps } from '../e2e/support/steps.ts';
import { useLab, waitFor } from '../lab/index.ts';
import { startVm, type Vm } from '../lab/vm/index.ts';

const LIMIT = 'fs.inotify.max_user_instances';
const MODULES = ['br_netfilter', 'overlay'];
// An emulated CPU on a busy machine outlasts the deadlines that suit real ones.
const PATIENCE_MS = 1_500_000;
const PATIENT = ['--timeout', `${PATIENCE_MS / 1000}s`];

let vm: Vm;
let before: string;
const lab = useLab(async (lab) => {
  vm = await startVm(lab, 'server');
  // It holds from the next boot, or once a test applies it.
  await vm.must(`echo '${LIMIT} = 100' >/etc/sysctl.d/99-hardening.conf; sync`);
  before = await savedSettings();
});

const savedSettings = () => vm.must('grep -r "" /etc/sysctl.d /etc/modules-load.d | sort');
const limit = async () => Number(await vm.must(['sysctl', '-n', LIMIT]));
const loaded = async () => (await vm.read('/proc/modules')).match(/^\w+/gm).filter((name) => MODULES.includes(name));

async function expectFixesAtBoot() {
  expect(await limit()).toBe(128);
  // k3s loads these too, so only the journal shows that the fix did.
  const journal = await vm.must('journalctl --boot --identifier systemd-modules-load --output cat');
  for (const name of MODULES) expect(journal).toContain(`Inserted module '${name}'`);
}

async function expectAgentBack(restart: () => Promise<void>) {
  const earlier = await lab.pipeops.registrations();
  await restart();
  const again = await waitFor(async () => (await lab.pipeops.registrations())[earlier.length], {
    what: 'the agent to register again',
    timeoutMs: PATIENCE_MS,
  });
  expect(again.cluster_id).toBe(earlier[0].cluster_id);
}

const test = useSteps();

test.step('the modules that node containers need are loaded', async () => {
  expect(await loaded()).toEqual([]);
  const asKind = ['--cluster-type', 'kind', '--skip-check', 'host.privilege,runtime.state'];
  const result = await succeed(vm, ['check', '--fix', '--yes', ...asKind]);
  expect(changed(result).sort()).toEqual(MODULES.map((name) => `fix.module.${name}`));
  expect((await loaded()).sort()).toEqual(MODULES);
});

test.step('an install that loses power as k3s starts is finished by the same command', async () => {
  await vm.must('systemctl restart systemd-sysctl');
  expect(await limit()).toBe(100);
  const install = ['install', '--yes', '--cluster-type', 'k3s', ...PATIENT];
  const running = vm.spawnSlipway([...install, '--verbose'], { input: '' });
  const starting = 'step cluster.start: started';
  await waitFor(() => running.exited || running.text.includes(starting), { timeoutMs: PATIENCE_MS });
  expect(running.text, running.text).toContain(starting);
  await vm.stop();
  await vm.start();
  await expectFixesAtBoot();
  expect(await vm.must('find /usr/local/bin /etc/systemd/system -name "k3s*" -type f -empty ! -name "*.env"')).toBe('');

  await succeed(vm, install);
  expect(await lab.pipeops.connected()).toHaveLength(1);
  expect(await vm.must('stat -fc %T /sys/fs/cgroup; test -d /sys/fs/cgroup/kubepods')).toBe('cgroup2fs\n');
});

test('after a power cut right at the end of the install, the agent registers again by itself', async () => {
  await expectAgentBack(async () => {
    await vm.stop();
    await vm.start();
  });
});

test('after a reboot the fixes still apply, and the agent registers again by itself', async () => {
  await expectAgentBack(() => vm.reboot());
  await expectFixesAtBoot();
});

test('an uninstall undoes the fixes', async () => {
  const uninstall = (type: string) =>
    succeed(vm, ['uninstall', '--force', '--uninstall-cluster', '--cluster-type', type, ...PATIENT]);
  await uninstall('k3s');
  expect(await limit()).toBe(100);
  await uninstall('kind');
  expect(await savedSettings()).toBe(before);
  expect(await vm.must('ls /usr/local/bin; pgrep -l "containerd|k3s" || true')).toBe('');
});
