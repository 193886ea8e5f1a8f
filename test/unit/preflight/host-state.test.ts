import { expect, test } from 'vitest';
import { k3sQuirks } from '../../../src/distros/k3s/config.ts';
import { admin, dataOn, docker, file, HOSTS, modules, server } from './hosts.ts';
import { check, merge } from './machine.ts';

const quirks = ({ facts, settings }, role: 'server' | 'worker' = 'server') => k3sQuirks(facts, settings, role);

test('a plain server passes, and k3s is given nothing unusual', async () => {
  const checked = await check(server);
  expect(checked.findings.filter(({ level }) => level === 'fail' || level === 'warn')).toEqual([]);
  expect(checked.fixes).toEqual([]);
  expect(quirks(checked).config).toEqual({});
});

test('all failures are reported together, and a waived one loses its fix', async () => {
  const broken = merge(HOSTS.raspberryPi, file('/dev/kmsg', undefined), dataOn('nfs4'));
  const all = await check(broken);
  expect(all.failed).toEqual(['disk.filesystem', 'cgroup.controllers', 'kernel.kmsg']);
  expect(all.fixes.map(({ id }) => id).slice(-2)).toEqual(['fix.kernel.kmsg', 'fix.cgroup.controllers']);

  const waived = await check(broken, { skipCheck: ['Kernel.Kmsg'] });
  expect(waived.finding['kernel.kmsg']).toEqual({ id: 'kernel.kmsg', level: 'skip', message: expect.any(String) });
  expect(waived.fixes.map(({ id }) => id)).toEqual(['fix.cgroup.controllers']);
});

test('a kernel command line that is already correct requires only the reboot', async () => {
  const edited = file('/boot/firmware/cmdline.txt', 'rootwait cgroup_memory=1 cgroup_enable=memory\n');
  const { finding, fixes } = await check(merge(HOSTS.raspberryPi, edited));
  expect(finding['cgroup.controllers']).toMatchObject({ level: 'fail', fix: expect.stringMatching(/^Reboot/) });
  expect(fixes).toEqual([]);
});

test.each(['k3s', 'k3d', 'kind', 'minikube'] as const)('on cgroup v1, %s gets a version that starts', async (type) => {
  const { settings, finding } = await check(HOSTS.rocky8, {}, { type });
  expect(settings.kubernetesVersion).toMatch(/^v1\.34\./);
  expect(finding['cgroup.version'].level).toBe('pass');
  expect((await check(server, {}, { type })).settings.kubernetesVersion).toMatch(/^v1\.3[5-9]\./);
});

test.each(['v1.35.0+k3s1', 'v1.36', 'stable'])(
  '%s fails on cgroup v1, with three possible fixes',
  async (k3sVersion) => {
    const { finding, failed } = await check(HOSTS.rocky8, { k3sVersion });
    expect(failed).toEqual(['cgroup.version']);
    expect(finding['cgroup.version'].fix).toMatch(/unified_cgroup_hierarchy.*v1\.34.*fail-cgroupv1=false/);
    const waived = await check(HOSTS.rocky8, { k3sVersion, skipCheck: ['cgroup.version'] });
    expect(quirks(waived).config['kubelet-arg']).toEqual(['fail-cgroupv1=false']);
  },
);

test.each([
  ['nfs4', undefined, 'fail', undefined],
  ['overlay', undefined, 'warn', 'native'],
  ['zfs', '2.1.5-1', 'warn', 'native'],
  ['zfs', '2.2.2-0ubuntu9', 'pass', undefined],
  ['xfs', undefined, 'pass', undefined],
])('data on %s (%s) is a %s', async (fsType, version, level, snapshotter) => {
  const checked = await check(merge(server, dataOn(fsType), file('/sys/module/zfs/version', version)));
  expect(checked.finding['disk.filesystem'].level).toBe(level);
  expect(quirks(checked).config.snapshotter).toBe(snapshotter);
});

test("in LXC, the guest's part is fixed and the hypervisor's part is reported", async () => {
  const checked = await check(
    merge(HOSTS.proxmoxLxc, { programs: { unshare: { code: 1 } } }),
    {},
    { monitoring: true },
  );
  expect(checked.failed).toEqual(['lxc.nesting', 'kernel.kmsg']);
  expect(checked.fixes.map(({ id }) => id)).toEqual(['fix.kernel.kmsg']);
  for (const id of ['lxc.nesting', 'module.overlay', 'kernel.inotify'])
    expect(checked.finding[id].fix).toMatch(/owner/);
  expect(quirks(checked).config).toEqual({
    'kubelet-arg': ['feature-gates=KubeletInUserNamespace=true'],
    'kube-proxy-arg': ['conntrack-max-per-core=0'],
  });
});

test('without vxlan a server gets host-gw, a worker fails, and both are told the package', async () => {
  const pi = merge(server, modules('5.15.0-1061-raspi', 'overlay', 'br_netfilter'));
  const fix = expect.stringContaining('linux-modules-extra-raspi');
  const asServer = await check(pi);
  expect(asServer.finding['module.vxlan']).toMatchObject({ level: 'warn', fix });
  expect(quirks(asServer).config).toEqual({ 'flannel-backend': 'host-gw' });
  const asWorker = await check(pi, {}, { role: 'worker' });
  expect(asWorker.finding['module.vxlan']).toMatchObject({ level: 'fail', fix });
  expect(quirks(asWorker, 'worker').config).toEqual({});

  for (const sign of ['/sys/module/vxlan', '/lib/modules/5.15.0-1061-raspi/modules.builtin']) {
    expect((await check(merge(pi, file(sign, 'kernel/drivers/net/vxlan.ko\n')))).finding['module.vxlan'].level).toBe(
      'pass',
    );
  }
});

test.each([
  [500, 15, false, 'fail'],
  [500, 50, false, 'warn'],
  [20, 5, false, 'pass'],
  [20, 5, true, 'fail'],
])('a disk of %i GB with %i free (monitoring %s) is a %s', async (total, free, monitoring, level) => {
  const host = merge(server, { disks: { '*': [total, free] } });
  expect((await check(host, {}, { monitoring })).finding['disk.space'].level).toBe(level);
  expect((await check(host, {}, { monitoring, present: true })).failed).toEqual([]);
});

test("with Docker Desktop, the VM's disk is checked", async () => {
  const image = '/home/ana/Library/Containers/com.docker.docker/Data/vms/0/data/Docker.raw';
  const host = merge(HOSTS.appleSiliconMac, file(image, ''), { disks: { [image]: [60, 1] } });
  const { finding, failed } = await check(host, {}, { type: 'kind' });
  expect(failed).toEqual(['disk.space']);
  expect(finding['disk.space'].message).toMatch(/VM has 1 GB free/);
});

test('several nodes need more inotify instances, and a user without root is given the command', async () => {
  const host = merge(server, admin, docker());
  expect((await check(host, {}, { type: 'kind' })).finding['kernel.inotify'].level).toBe('pass');
  const { finding, fixes } = await check(host, { workers: 2 }, { type: 'kind' });
  expect(finding['kernel.inotify']).toMatchObject({
    level: 'warn',
    fix: expect.stringMatching(/As root.*instances=512/),
  });
  expect(finding['kernel.inotify'].fix).not.toContain('watches');
  expect(fixes).toEqual([]);
});

test.each([
  ['/etc/sysctl.d/10-early.conf', 'fs.inotify.max_user_instances=128', '90-slipway.conf'],
  ['/etc/sysctl.d/99-sysctl.conf', '# Ours\r\n fs.inotify.max_user_instances = 128\r\n', '99-sysctl.slipway.conf'],
  ['/usr/lib/sysctl.d/vendor.conf', '-fs/inotify/max_user_instances=128', 'vendor.slipway.conf'],
  ['/etc/sysctl.d/99-sysctl.conf', '#fs.inotify.max_user_instances=128', '90-slipway.conf'],
  ['/etc/sysctl.d/99-old.conf.bak', 'fs.inotify.max_user_instances=128', '90-slipway.conf'],
  ['/etc/sysctl.d/99-not-yet-applied.conf', 'fs.inotify.max_user_instances=8192', '90-slipway.conf'],
])('a raised limit is saved where %s cannot lower it at boot', async (path, text, saved) => {
  const { fixes } = await check(merge(server, file(path, text)), {}, { monitoring: true });
  expect(fixes.map(({ title }) => title)).toEqual([
    `Set fs.inotify.max_user_instances=512, now and in /etc/sysctl.d/${saved}`,
  ]);
});

test('SELinux stays on, and only Azure Linux is installed without the policy', async () => {
  const missing = await check(HOSTS.rocky8, {}, { probes: { containerPolicyAvailable: false } });
  expect(missing.failed).toEqual(['host.selinux']);
  expect(quirks(missing)).toEqual({ config: { selinux: true, 'prefer-bundled-bin': true }, installEnv: {} });
  expect((await check(HOSTS.rocky8, {}, { probes: { containerPolicyAvailable: true } })).failed).toEqual([]);
  expect(quirks(await check(HOSTS.azureLinux))).toEqual({
    config: {},
    installEnv: { INSTALL_K3S_SKIP_SELINUX_RPM: 'true', INSTALL_K3S_SELINUX_WARN: 'true' },
  });
});

test('a data directory that no file-context rule can name is refused, but only before k3s is there', async () => {
  const given = { dataDir: '/srv/data disk' };
  expect((await check(HOSTS.rocky8, given)).failed).toEqual(['host.selinux']);
  expect((await check(HOSTS.rocky8, given, { present: true })).finding['host.selinux'].level).toBe('warn');
});

test("Docker Desktop's malformed mount in WSL is named", async () => {
  const line = 'C:\\134Program\\040Files /Docker/host 9p rw,aname=drvfs;path=C:\\Program Files\\Docker 0 0\n';
  const { finding } = await check(merge(server, file('/proc/mounts', line)));
  expect(finding['kernel.mounts']).toMatchObject({
    level: 'fail',
    fix: expect.stringContaining('umount /Docker/host'),
  });
});
