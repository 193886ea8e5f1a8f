import { expect, onTestFinished, test } from 'vitest';
import { type Host, type HostOptions, useLab, waitFor } from '../../lab/index.ts';
import { script, shadow, slipway } from './checking.ts';

const lab = useLab();

async function newHost(name: string, options?: HostOptions) {
  const host = await lab.host(name, options);
  onTestFinished(() => host.destroy());
  return host;
}

const fix = (host: Host, ...args: string[]) => slipway(host, ['check', '--fix', '--yes', ...args]);
const recorded = (host: Host) => host.must(`find /var/lib/slipway -name '*.json' -exec jq -r '.made[].id' {} +`);

async function undo(host: Host) {
  const { code, stderr } = await host.slipway(['uninstall', '--uninstall-cluster', '--force']);
  expect(code, stderr).toBe(0);
}

test('the memory cgroup is enabled on line one of the boot file in use, and the run continues after the reboot', async () => {
  const host = await newHost('pi');
  const text = 'console=tty1 rootwait\ncgroup_memory=1 cgroup_enable=memory\n';
  for (const directory of ['/boot', '/boot/firmware']) await host.write(`${directory}/cmdline.txt`, text);
  if (await host.exists('/sys/fs/cgroup/cgroup.controllers'))
    await shadow(host, '/sys/fs/cgroup/cgroup.controllers', 'cpuset cpu');
  else await shadow(host, '/proc/cgroups', 'cpuset 1 1 1\ncpu 2 1 1\nmemory 0 1 0\n');

  expect((await fix(host)).error.code).toBe('reboot-needed');
  expect(await host.read('/boot/firmware/cmdline.txt')).toBe(
    text.replace('\n', ' cgroup_memory=1 cgroup_enable=memory\n'),
  );
  expect(await host.read('/boot/cmdline.txt')).toBe(text);
  expect((await fix(host)).finding['cgroup.controllers'].fix).toMatch(/^Reboot/);

  await host.reboot();
  expect((await fix(host)).code).toBe(0);
  await undo(host);
  expect(await host.read('/boot/firmware/cmdline.txt')).toBe(text);
});

test('a missing /dev/kmsg is linked, also at boot, and uninstall removes the link', async () => {
  const host = await newHost('lxc');
  await host.must('rm /dev/kmsg; echo lxc >/run/systemd/container');
  expect(await slipway(host, ['check', '--fix'])).toMatchObject({ code: 1, failed: ['kernel.kmsg'] });
  expect(await host.exists('/dev/kmsg')).toBe(false);

  expect((await fix(host)).code).toBe(0);
  expect(await recorded(host)).toContain('slipway-kmsg');
  expect((await slipway(host, ['check'])).finding['kernel.kmsg'].level).toBe('pass');

  // The lab makes a /dev/kmsg of its own at boot, so the boot's part is run by hand.
  await host.must('rm /dev/kmsg; systemctl is-enabled slipway-kmsg; systemctl restart slipway-kmsg; test -e /dev/kmsg');
  await undo(host);
  expect(await host.must('find /dev/ /etc/systemd -maxdepth 3 -name "*kmsg*"')).toBe('');
});

test('a low inotify limit is raised and restored, and a high one is not changed', async () => {
  const host = await newHost('inotify');
  const limits = ['instances', 'watches'].map((name) => `/proc/sys/fs/inotify/max_user_${name}`);
  await shadow(host, limits[0], '128\n');
  await shadow(host, limits[1], '1048576\n');
  expect((await fix(host, '--monitoring')).error).toBeUndefined();
  expect(await host.must(['cat', ...limits])).toBe('512\n1048576\n');
  expect(await host.read('/etc/sysctl.d/90-slipway.conf')).toBe('fs.inotify.max_user_instances=512\n');

  await undo(host);
  expect(await host.must(['cat', ...limits])).toBe('128\n1048576\n');
  expect(await host.exists('/etc/sysctl.d/90-slipway.conf')).toBe(false);
});

test('a placeholder default route survives a reboot, has lower priority than a real one, and is removed', async () => {
  const host = await newHost('offline', { defaultRoute: false });
  const before = await host.must('ip route');
  const asUser = await slipway(host, ['check'], { user: 'dev' });
  expect(asUser.finding['network.default-route']).toMatchObject({
    level: 'fail',
    fix: expect.stringMatching(/^As root/),
  });
  expect((await fix(host, '--dry-run')).steps).toMatchObject([{ id: 'fix.network.default-route', outcome: 'planned' }]);
  expect(await host.must('ip route')).toBe(before);

  expect((await fix(host)).code).toBe(0);
  expect(await recorded(host)).toContain('slipway-default-route');
  await host.reboot();
  await waitFor(() => host.must('ip route get 10.43.0.1 | grep slipway0'), { what: 'the route after the reboot' });
  expect(await slipway(host, ['check'])).toMatchObject({ code: 0, settings: { nodeIp: host.address } });
  await host.must(
    'ip route add default via 10.77.0.1 metric 1024; ip route get 10.43.0.1 | grep eth0; ip route del default via 10.77.0.1',
  );

  await undo(host);
  expect(await host.must('ip route')).toBe(before);
  expect(await host.must('find /etc/systemd -name "slipway*"')).toBe('');
});

test("ufw gets narrow rules, which uninstall removes while it keeps the user's own", async () => {
  const host = await newHost('ufw');
  // The kernel's settings and modules are shared, so ufw must leave them alone.
  await host.must(`sed -i '/^IPT_SYSCTL=/d; /^IPT_MODULES=/d; s/^IPV6=.*/IPV6=no/' /etc/default/ufw
    ufw logging off; ufw allow 22/tcp; ufw allow from 10.43.0.0/16; ufw --force enable`);
  const before = await host.must('ufw status');

  const { finding, code } = await fix(host);
  expect(finding['network.firewall'].level).toBe('fail');
  expect(code).toBe(0);
  const added = (await host.must('ufw show added')).split('\n').filter((line) => line.includes('slipway'));
  expect(added.map((line) => line.replace(/ comment.*/, ''))).toEqual([
    'ufw allow from 10.42.0.0/16',
    ...['6443 proto tcp', '10250 proto tcp', '8472 proto udp'].map(
      (port) => `ufw allow from 10.77.0.0/24 to any port ${port}`,
    ),
  ]);
  expect(await host.must('iptables -S')).toContain('-s 10.77.0.0/24 -p udp -m udp --dport 8472 -j ACCEPT');
  expect(await recorded(host)).toContain('8472/udp from 10.77.0.0/24');
  expect((await fix(host)).steps).toEqual([]);

  await undo(host);
  expect(await host.must('ufw status')).toBe(before);
});

test('firewalld gets the same rules, both running and saved', async () => {
  const host = await newHost('firewalld');
  // A stand-in, since the real one cannot be had: it keeps each rule as a line.
  await script(
    host,
    'firewall-cmd',
    `rules=/run/rules
    for word; do
      case $word in
        --get-zone-of-interface=eth0) echo internal ;;
        --permanent) rules=/etc/rules ;;
        --zone=*) zone=\${word#*=} ;;
        --add-*) echo "$zone \${word#--add-}" >>$rules ;;
        --remove-*) grep -vxF "$zone \${word#--remove-}" $rules >/run/rest; cat /run/rest >$rules ;;
        *) exit 2 ;;
      esac
    done`,
  );
  await host.must('systemd-run --unit=firewalld sleep infinity');
  await host.write(
    '/etc/firewalld/zones/trusted.xml',
    '<zone target="ACCEPT">\n  <source address="10.43.0.0/16"/>\n</zone>\n',
  );

  expect((await fix(host)).code).toBe(0);
  const rich = (port: number, protocol: string) =>
    `internal rich-rule=rule family="ipv4" source address="10.77.0.0/24" port port="${port}" protocol="${protocol}" accept`;
  const rules = ['trusted source=10.42.0.0/16', rich(6443, 'tcp'), rich(10250, 'tcp'), rich(8472, 'udp'), ''].join(
    '\n',
  );
  expect(await host.must('cat /run/rules /etc/rules')).toBe(rules + rules);
  await undo(host);
  expect(await host.must('cat /run/rules /etc/rules')).toBe('');
});

test('a module that node containers cannot load is loaded now and at boot', async () => {
  const host = await newHost('modules');
  await script(host, 'modprobe', 'mkdir /sys/module/$1');
  await host.must(`mount -t tmpfs none /sys/module; mkdir -p /lib/modules/$(uname -r)
    printf 'kernel/%s.ko:\\n' overlay br_netfilter >/lib/modules/$(uname -r)/modules.dep`);
  const asKind = ['--cluster-type', 'kind', '--skip-check', 'host.privilege,runtime.state'];
  const { error } = await fix(host, '--cluster-type', 'kind');
  expect(error.message).toMatch(/runtime\.state\. Only the steps above were done\.$/);
  expect(await host.read('/etc/modules-load.d/slipway-overlay.conf')).toBe('overlay\n');
  expect((await fix(host, ...asKind)).finding['module.overlay'].level).toBe('pass');
  expect(await recorded(host)).toContain('/etc/modules-load.d/slipway-overlay.conf');
});
