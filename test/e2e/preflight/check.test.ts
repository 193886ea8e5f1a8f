import { expect, onTestFinished, test } from 'vitest';
import { type Host, useLab } from '../../lab/index.ts';
import { script, serve, slipway } from './checking.ts';

let host: Host;
const lab = useLab(async (lab) => {
  host = await lab.host('web');
});

const check = (args: string[] = [], options = {}) => slipway(host, ['check', ...args], options);
const afterwards = (command: string) => onTestFinished(async () => void (await host.must(command)));

test('a plain server passes, with nothing changed and nobody contacted', async () => {
  const state = `find /etc /var /root /usr/local -xdev -not -path '/var/log/*' -printf '%p %T@\\n' | sort; ip route`;
  const before = await host.must(state);
  await host.must(`iptables -A OUTPUT ! -o lo -j ACCEPT; iptables -Z`);
  afterwards('iptables -F OUTPUT');
  const { code, stdout } = await host.slipway(['check']);
  expect(code).toBe(0);
  expect(stdout).toMatch(/^PASS .*\[host\.os\]$/m);
  expect(stdout).toMatch(/^SKIP .*\[host\.clock\]$/m);
  expect((await host.slipway(['detect'])).stdout).toContain('Choice: k3s');
  expect(await host.must('iptables -vS OUTPUT')).toContain('-c 0 0 -j ACCEPT');
  expect(await host.must(state)).toBe(before);
});

test('detect honours cgroup limits', async () => {
  const small = await lab.host('small', { memoryMb: 1024, cpus: 1 });
  onTestFinished(() => small.destroy());
  expect((await slipway(small, ['detect'])).host).toMatchObject({ cpus: 1, memoryMb: 1024, init: 'systemd' });
});

test('privileges are detected without a prompt, and the user behind sudo is found', async () => {
  await host.must(`useradd -m -d /srv/ana -p '*' ana; echo 'ana ALL=(ALL) ALL' >/etc/sudoers.d/ana`);
  const privilegeOf = async (user: string) => (await slipway(host, ['detect'], { user, cwd: '/' })).host.privilege;
  expect(await Promise.all(['root', 'dev', 'ana', 'guest'].map(privilegeOf))).toEqual(['root', 'sudo', 'sudo', 'none']);

  const env = { SUDO_USER: 'ana' };
  expect((await slipway(host, ['detect'], { env })).host.user).toMatchObject({ name: 'ana', home: '/srv/ana' });
  const { finding } = await check(['--cluster-type', 'minikube'], { env });
  expect(finding['host.privilege']).toMatchObject({
    level: 'fail',
    fix: expect.stringContaining('as ana, without sudo'),
  });
});

test('Docker is detected as missing, forbidden, running or stopped', async () => {
  const runtimeOf = async (on: Host, user: string) =>
    (await slipway(on, ['check', '--cluster-type', 'kind'], { user })).finding['runtime.state'];
  expect((await runtimeOf(host, 'guest')).message).toContain('neither is installed');

  const docker = await lab.host('docker', { docker: true });
  onTestFinished(() => docker.destroy());
  await docker.must('useradd -m ana');
  expect((await runtimeOf(docker, 'ana')).fix).toContain('usermod -aG docker ana');
  await docker.must('usermod -aG docker ana');
  expect((await runtimeOf(docker, 'ana')).level).toBe('pass');
  expect((await slipway(docker, ['detect'], { user: 'ana' })).choice.type).toBe('kind');
  await docker.must('systemctl stop docker.socket docker');
  expect((await runtimeOf(docker, 'ana')).fix).toContain('systemctl start docker');
});

test('a data directory on overlayfs gets another snapshotter', async () => {
  const { finding } = await check(['--data-dir', '/opt/k3s']);
  expect(finding['disk.filesystem']).toMatchObject({ level: 'warn', message: expect.stringContaining('snapshotter') });
});

test('a kernel without a module that k3s needs is refused', async () => {
  await host.must(
    'mkdir -p /lib/modules/$(uname -r); : >/lib/modules/$(uname -r)/modules.dep; mount -t tmpfs none /sys/module',
  );
  afterwards('umount /sys/module; rm -r /lib/modules/$(uname -r)');
  const { finding } = await check();
  expect(finding['module.overlay'].level).toBe('fail');
  expect(finding['module.vxlan']).toMatchObject({ level: 'warn', message: expect.stringContaining('host-gw') });
});

test('a clock a month behind is reported, though it makes the certificate look invalid', async () => {
  await host.must(`cd /srv; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout future.key \
    -out future.crt -subj /CN=localhost -addext subjectAltName=DNS:localhost -not_before $(date -ud '29 days' +%Y%m%d%H%M%SZ) \
    -not_after $(date -ud '90 days' +%Y%m%d%H%M%SZ)`);
  await serve(
    host,
    'future',
    8443,
    `const read = require('fs').readFileSync;
    require('https').createServer({ key: read('/srv/future.key'), cert: read('/srv/future.crt') }, (_, response) =>
      response.writeHead(200, { date: new Date(Date.now() + 30 * 864e5).toUTCString() }).end()).listen(8443);`,
  );
  afterwards('systemctl stop future');
  const { finding } = await check([
    '--online',
    '--no-agent',
    '--mirror',
    'https://localhost:8443',
    '--ca-file',
    '/srv/future.crt',
  ]);
  expect(finding['host.clock']).toMatchObject({
    level: 'fail',
    message: expect.stringContaining('30 days behind'),
    fix: expect.stringContaining('timedatectl'),
  });
  expect((await check(['--online'])).finding['host.clock'].level).toBe('pass');
});

test('free space is checked on the disk behind the data directory and its links', async () => {
  await host.must(
    'mkdir "/mnt/small disk"; mount -t tmpfs -o size=1g none "/mnt/small disk"; ln -s "/mnt/small disk" /srv/link',
  );
  afterwards('umount "/mnt/small disk"');
  const { finding } = await check(['--cluster-type', 'k3s', '--data-dir', '/srv/link/k3s']);
  expect(finding['disk.space']).toMatchObject({ level: 'fail', message: expect.stringContaining('1 GB free') });
});

test('a policy package that cannot be found stops the install before any change', async () => {
  await host.must(`mkdir -p /run/fs/selinux /run/fs/cgroup; echo 1 >/run/fs/selinux/enforce
    mount --rbind /sys/fs/cgroup /run/fs/cgroup; mount --make-rprivate /run/fs/cgroup`);
  await script(host, 'dnf', 'echo "Error: No matching Packages to list" >&2; exit 1');
  afterwards('rm /usr/local/bin/dnf');
  const inSelinux = ['unshare', '-m', 'sh', '-c', 'mount --rbind /run/fs /sys/fs && exec "$@"', 'sh'];
  const { stdout } = await host.run([...inSelinux, host.slipwayPath, 'install', '--yes', '--json'], {
    env: lab.settings,
  });
  expect(JSON.parse(stdout).error.message).toContain('host.selinux');
  expect(await host.exists('/usr/local/bin/k3s')).toBe(false);
});

test('a free range is chosen, and an overlapping one that was given is refused', async () => {
  await host.must(
    'ip route add 10.42.0.0/23 dev eth0; ip route add 10.44.9.0/24 dev eth0 table 52; echo nameserver 10.43.0.2 >>/etc/resolv.conf',
  );
  afterwards(`ip route del 10.42.0.0/23; ip route flush table 52; sed -i '$d' /etc/resolv.conf`);
  expect(await check()).toMatchObject({ code: 0, settings: { podCidr: '10.45.0.0/16', serviceCidr: '10.46.0.0/16' } });
  const { code, finding } = await check(['--pod-cidr', '10.42.0.0/16', '--service-cidr', '10.43.0.0/16']);
  expect(code).toBe(1);
  expect(finding['network.pod-range'].message).toContain('10.42.0.0/23 on eth0');
  expect(finding['network.service-range'].message).toContain('name server 10.43.0.2');
});

test('a web server on port 80 is named, and is safe with --no-ingress', async () => {
  await serve(host, 'nginx', 80, `require('http').createServer().listen(80, '0.0.0.0')`);
  afterwards('systemctl stop nginx');
  const { finding, failed } = await check(['--ingress']);
  expect(failed).toEqual(['port.80']);
  expect(finding['port.80'].message).toMatch(/^nginx \(process \d+, nginx\.service\)/);
  expect((await check(['--no-ingress'])).code).toBe(0);
});

test('owners of control plane ports are named, over IPv4 and IPv6', async () => {
  const listen = (port: number, address: string) => `require('net').createServer().listen(${port}, '${address}');`;
  await serve(host, 'microk8s', 10250, listen(6444, '127.0.0.1') + listen(10250, '::'));
  afterwards('systemctl stop microk8s');
  const { finding, failed } = await check();
  expect(failed).toEqual(['port.6444', 'port.10250']);
  expect(finding['port.10250'].fix).toContain('snap remove microk8s');
  expect((await check(['--skip-check', 'port.6444,port.10250'])).code).toBe(0);
});

test("outbound connectivity only through a proxy is a warning, since the agent's connection ignores the proxy", async () => {
  const env = { HTTPS_PROXY: lab.proxy.url, NO_PROXY: 'localhost' };
  expect((await check(['--online'], { env })).finding['online.agent'].level).toBe('pass');
  await host.must('iptables -A OUTPUT -p tcp --dport 443 -j REJECT');
  afterwards('iptables -F OUTPUT');
  const { finding, code } = await check(['--online'], { env });
  expect(finding['online.agent']).toMatchObject({
    level: 'warn',
    message: expect.stringContaining('only through the proxy'),
  });
  expect(code).toBe(0);
  expect((await check(['--online'])).failed).toEqual(['online.downloads']);
});

test('the private interface is preferred to the public one with the default route', async () => {
  const twoNics = await lab.host('two', { secondNic: '203.0.113.5/24', defaultRoute: 'eth1' });
  onTestFinished(() => twoNics.destroy());
  const { settings, finding } = await slipway(twoNics, ['check']);
  expect(settings.nodeIp).toBe(twoNics.address);
  expect(finding['network.exposure']).toMatchObject({
    level: 'warn',
    message: expect.stringContaining('203.0.113.5 on eth1'),
  });
});

test('a leased address is a warning', async () => {
  const lease = (time: string) =>
    `ip address change ${host.address}/24 dev eth0 valid_lft ${time} preferred_lft ${time}`;
  await host.must(lease('86400'));
  afterwards(lease('forever'));
  expect((await check()).finding['node.address']).toMatchObject({
    level: 'warn',
    message: expect.stringContaining('DHCP'),
  });
});

test('where no distribution can run, check still reports every failure with its fix', async () => {
  const { code, finding } = await check([], { user: 'guest' });
  expect(code).toBe(1);
  expect(finding['runtime.state']).toMatchObject({ level: 'fail', fix: expect.stringContaining('Install Docker') });
});
