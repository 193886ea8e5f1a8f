import { describe, expect, test } from 'vitest';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { footprint } from './support/nodes.ts';
import { changed, hostState, slipwayJson, succeed } from './support/slipway.ts';

const INSTALL = ['install', '--yes', '--no-agent', '--cluster-type', 'k3s'];
const BUSYBOX = 'docker.io/rancher/mirrored-library-busybox:1.37.0';
/** A router drops unsolicited packets. If it accepted one, that connection would take the port from the worker. */
const MASQUERADE = `iptables -t nat -A POSTROUTING -o eth0 -j MASQUERADE
  iptables -A INPUT -i eth0 -p udp --dport 51820 -j DROP`;

const behind = (router: string) => `ip link delete eth0; ip route add default via ${router}`;
const joinWorker = (host: Host, { server, token }: { server: string; token: string }, ...args: string[]) =>
  slipwayJson(host, ['join-worker', '--yes', ...args], { env: { K3S_URL: server, K3S_TOKEN: token } });
const finding = ({ findings }, id: string) => findings.find((each) => each.id === id);
const get = async (host: Host, ...what: string[]) => JSON.parse(await host.kubectl(['get', ...what, '-o', 'json']));

function webPod(name: string, nodeName: string) {
  const command = ['sh', '-c', `echo ${name} >/tmp/index.html; exec httpd -f -p 8080 -h /tmp`];
  const spec = { nodeName, automountServiceAccountToken: false, containers: [{ name, image: BUSYBOX, command }] };
  return { apiVersion: 'v1', kind: 'Pod', metadata: { name, labels: { app: name } }, spec };
}

describe.runIf(fullRun).concurrent('networks', () => {
  const lab = useLab();

  test('a dual-stack cluster with a worker, and then a host with IPv6 alone', async () => {
    const [server, worker] = await Promise.all([lab.host('dual'), lab.host('dual-worker')]);
    // The route that expires is as one from a router's advertisement, and the other takes k3s's usual range.
    await server.must(`ip address add fd00:77::11/64 dev eth0 nodad
      ip route add default via fd00:77::1 expires 9000
      ip route add fd00:42::/64 dev eth0`);
    const installed = await succeed(server, [...INSTALL, '--ip-family', 'dual']);
    expect(installed.settings).toMatchObject({
      nodeIp: `${server.address},fd00:77::11`,
      podCidr: '10.42.0.0/16,fd00:44::/56',
      serviceCidr: '10.43.0.0/16,fd00:43::/112',
    });
    expect(await server.read('/proc/sys/net/ipv6/conf/eth0/accept_ra')).toBe('2\n');
    expect(await server.must('ip6tables -t nat -S')).toMatch(/-s fd00:44::\/56 .*MASQUERADE/);
    expect(changed(await succeed(server, INSTALL))).toEqual([]);

    const before = await footprint(worker);
    expect(finding(await joinWorker(worker, installed.join), 'network.families').level).toBe('fail');
    expect(await footprint(worker)).toBe(before);
    await worker.must('ip address add fd00:77::12/64 dev eth0 nodad');
    const joined = await joinWorker(worker, { ...installed.join, server: 'https://[fd00:77::11]:6443' });
    expect(joined.node?.address, joined.stderr).toBe(`${worker.address},fd00:77::12`);

    const spec = { selector: { app: 'web' }, ports: [{ port: 8080 }], ipFamilyPolicy: 'RequireDualStack' };
    const service = { apiVersion: 'v1', kind: 'Service', metadata: { name: 'web' }, spec };
    const items = [webPod('web', 'dual'), webPod('client', 'dual-worker'), service];
    await server.kubectl(['apply', '-f', '-'], { input: JSON.stringify({ apiVersion: 'v1', kind: 'List', items }) });
    const [ipv4, ipv6] = (await get(server, 'service', 'web')).spec.clusterIPs;
    for (const host of [ipv4, `[${ipv6}]`]) {
      const fetch = ['exec', 'client', '--', 'timeout', '5', 'wget', '-qO-', `http://${host}:8080`];
      expect(await waitFor(() => server.kubectl(fetch))).toBe('web\n');
    }
    await succeed(server, ['verify-node']);

    await worker.must('iptables -I INPUT -i eth0 -p tcp --dport 10250 -j DROP');
    expect(await server.kubectl(['exec', 'client', '--', 'echo', 'tunnel'])).toBe('tunnel\n');
    expect((await slipwayJson(server, ['verify-node', 'dual-worker'])).error?.code).toBe('node-kubelet-unreachable');
    await worker.destroy();

    // The lab's mirror has no IPv6, so this install lives on the downloads of the first.
    await succeed(server, ['uninstall', '--force', '--uninstall-k3s']);
    expect(await server.read('/proc/sys/net/ipv6/conf/eth0/accept_ra')).toBe('1\n');
    await server.must('ip -4 address flush dev eth0; ip -6 route replace default via fd00:77::1');
    const alone = await succeed(server, INSTALL);
    expect(alone.settings).toMatchObject({ nodeIp: 'fd00:77::11', podCidr: 'fd00:44::/56' });
    expect(alone.join.server).toBe('https://[fd00:77::11]:6443');
    await succeed(server, ['verify-node']);
    await succeed(server, ['status']);
    await server.destroy();
  });

  test('two servers with IPv6 first, from the ranges in their own configuration', async () => {
    const [first, second] = await Promise.all([lab.host('first'), lab.host('second')]);
    await first.must('ip address add fd00:78::1/64 dev eth0 nodad');
    await second.must('ip address add fd00:78::2/64 dev eth0 nodad');
    const config = '/etc/rancher/k3s/config.yaml';
    const ranges = 'cluster-cidr: fd00:42::/56,10.42.0.0/16\nservice-cidr: fd00:43::/112,10.43.0.0/16\n';
    await first.write('/root/ranges.yaml', ranges);
    const { settings } = await succeed(first, [...INSTALL, '--dry-run', '--distro-config', '/root/ranges.yaml']);
    expect(settings.nodeIp).toBe(`fd00:78::1,${first.address}`);
    await first.write(config, `${ranges}node-ip: ${first.address}\n`);
    expect(finding(await slipwayJson(first, INSTALL), 'network.families').level).toBe('fail');

    const own = `node-ip: ${first.address},fd00:78::1\nsecrets-encryption-provider: secretbox\n`;
    await first.write(config, `${ranges}${own}agent-token: for-workers\n`);
    await succeed(first, [...INSTALL, '--cluster-init']);
    const env = {
      K3S_URL: 'https://[fd00:78::1]:6443',
      K3S_TOKEN: await first.read('/var/lib/rancher/k3s/server/token'),
    };
    expect(finding(await slipwayJson(second, ['join-server', '--yes'], { env }), 'join.options').level).toBe('fail');
    await second.write(config, 'agent-token: for-workers\n');
    await succeed(second, ['join-server', '--yes'], { env });
    await succeed(second, ['verify-node']);
    await Promise.all([first.destroy(), second.destroy()]);
  });

  test('a worker beside a server that advertises its public address uses their private network', async () => {
    const [server, worker] = await Promise.all([
      lab.host('advertiser', { secondNic: '10.7.0.2/24' }),
      lab.host('neighbour', { secondNic: '10.7.0.3/24' }),
    ]);
    await server.write('/etc/rancher/k3s/config.yaml', `node-ip: 10.7.0.2\nnode-external-ip: ${server.address}\n`);
    const joined = await joinWorker(worker, (await succeed(server, INSTALL)).join, '--dry-run');
    expect(finding(joined, 'join.servers').message).toContain(server.address);
    expect(joined.settings.nodeIp).toBe('10.7.0.3');
    await Promise.all([server.destroy(), worker.destroy()]);
  });

  test('NAT between private networks is detected after the join, and WireGuard on the server fixes it', async () => {
    const [server, router, worker] = await Promise.all([
      lab.host('office'),
      lab.host('branch-router', { secondNic: '192.168.8.1/24' }),
      lab.host('branch', { secondNic: '192.168.8.5/24' }),
    ]);
    await router.must(MASQUERADE);
    await worker.must(behind('192.168.8.1'));
    const { join } = await succeed(server, INSTALL);
    await server.kubectl(['-n', 'kube-system', 'rollout', 'status', 'deployment/coredns']);
    const { error } = await joinWorker(worker, join);
    expect(error).toMatchObject({ code: 'join-no-pod-network', fix: expect.stringContaining('--wireguard') });
    await succeed(server, [...INSTALL, '--wireguard']);
    const blocked = 'FORWARD -p udp --dport 51820 -j DROP';
    await router.must(`iptables -A ${blocked}`);
    await worker.must('systemctl restart k3s-agent');
    expect((await joinWorker(worker, join)).error.fix).toContain('Open UDP 51820 ');
    await router.must(`iptables -D ${blocked}`);
    const joined = await joinWorker(worker, join);
    expect(changed(joined), joined.stderr).toEqual(['node.network']);
    await Promise.all([server, router, worker].map((host) => host.destroy()));
  });

  test('a server behind one-to-one NAT, and a worker behind a router that masquerades', async () => {
    const external = '203.0.113.10';
    const [gateway, router, server, worker] = await Promise.all([
      lab.host('gateway', { secondNic: '172.31.0.1/24' }),
      lab.host('router', { secondNic: '192.168.9.1/24' }),
      lab.host('cloud', { secondNic: '172.31.0.5/24' }),
      lab.host('home', { secondNic: '192.168.9.5/24' }),
    ]);
    await Promise.all([
      server.must(behind('172.31.0.1')),
      worker.must(behind('192.168.9.1')),
      // As many routers do, it does not lead the server's own packets back to it.
      gateway.must(`iptables -t nat -A PREROUTING -i eth0 -d ${external} -j DNAT --to 172.31.0.5
        iptables -t nat -A POSTROUTING -o eth0 -d ${router.address} -j SNAT --to ${external}; ${MASQUERADE}`),
      router.must(`ip route add ${external} via ${gateway.address}; ${MASQUERADE}`),
    ]);
    const [pristine, before] = await Promise.all([hostState(server), footprint(worker)]);

    const named = await succeed(server, [...INSTALL, '--public-address', external]);
    const refusal = finding(await joinWorker(worker, named.join), 'join.servers');
    expect(refusal).toMatchObject({ level: 'fail', message: expect.stringContaining('172.31.0.5:6443') });
    expect(await footprint(worker)).toBe(before);

    const advised = /`slipway install (.*?)`/.exec(refusal.fix)[1].split(' ');
    expect(advised).toEqual(['--node-external-ip', external, '--wireguard']);
    await succeed(server, [...INSTALL, ...advised]);
    const joined = await joinWorker(worker, (await succeed(server, ['cluster-info'])).join);
    expect(joined.code, joined.stderr).toBe(0);
    expect(changed(joined)).toContain('node.network');
    expect(finding(joined, 'join.network').level).toBe('warn');

    const [dns] = (await get(server, 'pods', '-n', 'kube-system', '-l', 'k8s-app=kube-dns')).items;
    expect(dns.spec.nodeName).toBe('cloud');
    expect(finding(await succeed(server, ['verify-node', 'home']), 'node.kubelet').level).toBe('warn');

    await succeed(server, ['uninstall', '--force', '--uninstall-k3s']);
    expect(await hostState(server)).toBe(pristine);
    await Promise.all([gateway, router, server, worker].map((host) => host.destroy()));
  });
});
