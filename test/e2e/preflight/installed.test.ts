import { describe, expect, onTestFinished, test } from 'vitest';
import { type Host, useLab } from '../../lab/index.ts';
import { serve, slipway } from './checking.ts';

const PUBLIC_ADDRESS = '198.51.100.10';
const ADMIN = '/etc/rancher/k3s/k3s.yaml';

let host: Host;
let installed: Awaited<ReturnType<typeof slipway>>;

// One install, on a host that is awkward in every way at once.
const lab = useLab(async (lab) => {
  host = await lab.host('awkward', { secondNic: '10.0.2.15/24', defaultRoute: 'eth1' });
  await host.must('ip route add 10.42.0.0/23 dev eth0');
  await serve(host, 'nginx', 80, `require('http').createServer((_, response) => response.end('my site')).listen(80)`);
  const env = { HTTPS_PROXY: lab.proxy.url, NO_PROXY: 'localhost' };
  installed = await slipway(host, ['install', '--no-ingress', '--public-address', PUBLIC_ADDRESS], { env });
  expect(installed.code, installed.stderr).toBe(0);
});

const kubectl = (...args: string[]) => host.kubectl(args, { kubeconfig: ADMIN });

test('k3s starts after the clock is set', async () => {
  expect(await host.must('systemctl show k3s --property After')).toContain('time-sync.target');
});

test('the cluster runs in the free range, which a rerun keeps', async () => {
  expect(await kubectl('get', 'nodes', '-o', 'jsonpath={..podCIDR}')).toBe('10.44.0.0/24');
  expect((await slipway(host, ['check'])).settings.podCidr).toBe('10.44.0.0/16');
});

test('the web server keeps its port', async () => {
  expect(await host.must(['curl', '-fsS', `http://${host.address}`])).toBe('my site');
  expect(await kubectl('get', 'services,deployments', '-A')).not.toContain('traefik');
});

test("Slipway's own running cluster is no conflict, and a server cannot join another", async () => {
  expect((await slipway(host, ['check'])).failed).toEqual([]);
  const { code, stderr } = await host.slipway(['join-worker'], {
    env: { K3S_URL: `https://${host.address}:6443`, K3S_TOKEN: 'any' },
  });
  expect(code).not.toBe(0);
  expect(stderr).toMatch(/already.*server/);
});

test("the cluster's own addresses bypass the proxy, so pod logs can be read", async () => {
  const direct = /^NO_PROXY=(.*)$/m.exec(await host.read('/etc/systemd/system/k3s.service.env'))?.[1];
  for (const part of ['localhost', host.address, '10.44.0.0/16', '10.43.0.0/16']) expect(direct).toContain(part);
  expect(await kubectl('logs', '-n', 'pipeops-system', 'deployment/pipeops-agent')).not.toBe('');
});

test('one CA file serves the installer, the runtime and the agent', async () => {
  expect((await host.run(['curl', '-fsS', lab.settings.SLIPWAY_REGISTRY_MIRROR])).stderr).toContain('certificate');
  expect(
    await kubectl('get', 'deployment/pipeops-agent', '-n', 'pipeops-system', '-o', 'jsonpath={.status.readyReplicas}'),
  ).toBe('1');
  expect(installed.steps).toContainEqual(
    expect.objectContaining({ id: 'agent.verify', outcome: expect.stringMatching(/changed/) }),
  );
});

test('neither the node nor flannel uses the shared NAT address', async () => {
  expect(await kubectl('get', 'nodes', '-o', 'jsonpath={..addresses[?(@.type=="InternalIP")].address}')).toBe(
    host.address,
  );
  expect(await host.must('cat /etc/rancher/k3s/config.yaml.d/*')).toMatch(/flannel-iface: "?eth0/);
});

test('kubectl accepts the certificate under the public address', async () => {
  expect(await kubectl('--tls-server-name', PUBLIC_ADDRESS, 'get', '--raw', '/readyz')).toBe('ok');
  await expect(kubectl('--tls-server-name', '198.51.100.11', 'get', '--raw', '/readyz')).rejects.toThrow(/certificate/);
});

describe('as an existing cluster', () => {
  async function checkAs(kubeconfig: string, ...args: string[]) {
    await host.write('/home/guest/config', kubeconfig, { user: 'guest' });
    return slipway(host, ['check', '--kubeconfig', '/home/guest/config', ...args], { user: 'guest' });
  }

  test('an administrator passes, and a default StorageClass is required only when a volume is needed', async () => {
    const markDefault = (value: boolean) =>
      kubectl(
        'annotate',
        '--overwrite',
        'storageclass',
        'local-path',
        `storageclass.kubernetes.io/is-default-class=${value}`,
      );
    const admin = await host.read(ADMIN);
    expect((await checkAs(admin, '--monitoring')).finding['cluster.storage'].level).toBe('pass');
    await markDefault(false);
    onTestFinished(async () => void (await markDefault(true)));
    expect((await checkAs(admin)).code).toBe(0);
    const { finding } = await checkAs(admin, '--monitoring');
    expect(finding['cluster.storage']).toMatchObject({ level: 'fail', fix: expect.stringContaining('local-path') });
  });

  test('a user with all RBAC permissions except bind and escalate is told about only those two', async () => {
    await kubectl(
      'create',
      'clusterrole',
      'nearly',
      '--verb=get,list,watch,create,update,patch,delete',
      '--resource=*.*',
    );
    await kubectl('create', 'clusterrolebinding', 'nearly', '--clusterrole=nearly', '--serviceaccount=default:default');
    const config = JSON.parse(await kubectl('config', 'view', '--raw', '-o', 'json'));
    config.users[0].user = { token: (await kubectl('create', 'token', 'default')).trim() };
    const { finding } = await checkAs(JSON.stringify(config));
    expect(finding['cluster.rights'].message).toBe(
      'This user does not have these RBAC permissions: bind, escalate on clusterroles.',
    );
  });
});

test('a new address is reported beside the recorded one', async () => {
  await host.must(`ip address del ${host.address}/24 dev eth0; ip address add 10.77.0.209/24 dev eth0`);
  const { finding } = await slipway(host, ['check']);
  expect(finding['node.address']).toMatchObject({
    level: 'fail',
    message: expect.stringMatching(`recorded address is ${host.address}.*10.77.0.209`),
  });
});
