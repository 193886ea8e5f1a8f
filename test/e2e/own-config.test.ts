// A host whose owner has configured k3s before Slipway came, and goes on doing so.
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { expect, onTestFinished } from 'vitest';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { releasedSlipway } from '../lab/released.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';
import { workspace } from './support/volumes.ts';

const CONFIG = '/etc/rancher/k3s/config.yaml';
const DROP_IN = `${CONFIG}.d/50-slipway.yaml`;
const INSTALL = ['install', '--cluster-type', 'k3s', '--no-agent', '--yes'];
const OWN = `flannel-iface: vpn0
write-kubeconfig: /srv/admin.yaml
write-kubeconfig-mode: "0644"
default-local-storage-path: /srv/volumes
https-listen-port: 7443
with-node-id: true
node-label: [own=1]
node-label: [own=2]
node-taint: [own:PreferNoSchedule]
`;

let host: Host;
const lab = useLab(async (lab) => {
  host = await lab.host('server');
  await host.must('ip link add vpn0 type veth peer name vpn1; ip addr add 100.64.0.7/32 dev vpn0');
  await host.must('ip link set vpn0 up; ip link set vpn1 up');
});
const about = ({ findings }) => findings.filter(({ id, level }) => level !== 'pass' && id.startsWith('k3s.'));
const theNode = async () => JSON.parse(await host.kubectl(['get', 'nodes', '-o', 'json'])).items[0];

const test = useSteps();

test('a dry run reports what a flag overrides, and checks the port that k3s will use', async () => {
  await host.write(CONFIG, 'node-name: theirs\nhttps-listen-port: 22\n');
  const { findings } = await slipwayJson(host, [...INSTALL, '--dry-run', '--node-name', 'ours']);
  expect(findings.filter(({ level }) => level === 'fail')).toMatchObject([{ id: 'port.22' }]);
  expect(about({ findings })).toMatchObject([{ id: 'k3s.option.node-name', level: 'warn' }]);
});

test.stepIf(fullRun)("the user's values are used, and k3s's own variables are reported under sudo", async () => {
  await host.write(CONFIG, OWN);
  const env = { ...host.settings, INSTALL_K3S_EXEC: '--token hush-hush', K3S_KUBECONFIG_MODE: '600' };
  const marks = [
    '--node-label',
    'tier=web,old=1',
    '--node-taint',
    'own:PreferNoSchedule',
    '--public-address',
    'old.example.com',
  ];
  const result = await succeed(host, [...INSTALL, ...marks], { user: 'dev', env });
  expect(about(result)).toMatchObject([{ message: expect.stringContaining('INSTALL_K3S_EXEC, K3S_KUBECONFIG_MODE') }]);
  expect(JSON.stringify(result)).not.toContain('hush');
  expect(await host.must('ip -d link show flannel.1; stat -c %a /srv/admin.yaml')).toMatch(/dev vpn0[\s\S]*644\n$/);
  expect(await theNode()).toMatchObject({
    metadata: { name: result.settings.nodeName, labels: { own: '2', tier: 'web' } },
    status: { addresses: expect.arrayContaining([{ type: 'InternalIP', address: '100.64.0.7' }]) },
  });
  expect(changed(await succeed(host, INSTALL, { user: 'dev' }))).toEqual([]);
});

test.stepIf(fullRun)('later edits are reported and then applied, and so are changed labels and taints', async () => {
  await host.write(
    '/etc/rancher/k3s/registries.yaml',
    'mirrors: {"reg.lab.test": {endpoint: ["http://reg.lab.test"]}}',
  );
  await host.write(CONFIG, `${OWN}tls-san: [later.example.com]\ncluster-cidr: 10.99.0.0/16\n`);
  expect(about(await succeed(host, ['status'])).map(({ message }) => message)).toEqual([
    expect.stringContaining(`${CONFIG} changed`),
    expect.stringContaining('cluster-cidr is 10.99.0.0/16'),
    expect.stringContaining('registries.yaml has changed'),
  ]);
  await succeed(host, [...INSTALL, '--node-label', 'tier=db', '--node-taint', 'new=1:PreferNoSchedule']);
  expect(await host.must('ls /var/lib/rancher/k3s/agent/etc/containerd/certs.d')).toContain('reg.lab.test');
  const { metadata, spec } = await theNode();
  expect([metadata.labels.tier, metadata.labels.old, spec.podCIDR]).toEqual(['db', undefined, '10.42.0.0/24']);
  expect(spec.taints.map(({ key }) => key).sort()).toEqual(['new', 'own']);
  expect(about(await succeed(host, ['status']))).toMatchObject([{ id: 'k3s.option.cluster-cidr' }]);
});

test.runIf(fullRun)('a worker that has registered says how to change its labels', async () => {
  const worker = await lab.host('worker');
  await worker.must(`ip route add 100.64.0.7 via ${host.address}`);
  const token = (await host.read('/var/lib/rancher/k3s/server/token')).trim();
  const env = {
    ...worker.settings,
    K3S_URL: 'https://100.64.0.7:7443',
    K3S_TOKEN: token,
    INSTALL_K3S_CHANNEL: 'latest',
  };
  const joinWith = (label: string) => succeed(worker, ['join-worker', '--yes', '--node-label', label], { env });
  expect(about(await joinWith('tier=web'))).toMatchObject([{ id: 'k3s.variables' }]);
  const { fix } = (await joinWith('tier=db')).findings.find(({ id }) => id === 'node.marks');
  await host.must(/`(.*?)`/.exec(fix)[1]);
  expect(await host.kubectl(['get', 'nodes', '-l', 'tier=db', '-o', 'name'])).toContain('worker');
  await worker.stop();
  await host.kubectl(['delete', 'node', 'worker']);
});

test.stepIf(fullRun)("volumes in the user's directory are backed up, and kept when a dead k3s is removed", async () => {
  await workspace(host, 'shop').fill('orders');
  await host.must('k3s-killall.sh');
  const { backup } = await succeed(host, ['backup', '--with-volumes', '--yes']);
  expect(backup.volumes).toEqual(['/srv/volumes']);
  await host.must('systemctl stop k3s');
  await host.write(CONFIG, `${OWN}kubelet-arg: [oops`);
  expect((await slipwayJson(host, INSTALL)).error.code).toBe('file-invalid');
  await host.write(CONFIG, OWN);
  const { keeps } = await succeed(host, ['uninstall', '-f', '-k']);
  expect(keeps.join('\n')).toMatch(/shop\/orders, in \/srv\/volumes/);
  expect(await host.must('ls /srv/volumes')).toContain('_shop_orders');

  await host.write(CONFIG, 'https-listen-port: 8443\n');
  const { findings } = await succeed(host, ['restore', backup.path, '--dry-run']);
  expect(findings.filter(({ level }) => level === 'warn')).toEqual(
    expect.arrayContaining([
      expect.objectContaining({ id: 'k3s.option.https-listen-port' }),
      expect.objectContaining({ id: 'restore.public-address', message: expect.stringContaining('old.example.com') }),
    ]),
  );
});

test.runIf(fullRun)(
  'on an external etcd with no flannel, the install stops for a network plugin, and then continues',
  async () => {
    await host.write(
      CONFIG,
      'datastore-endpoint: http://127.0.0.1:2379\nflannel-backend: none\ndisable: [local-storage]\n',
    );
    expect(about(await slipwayJson(host, INSTALL))).toContainEqual(
      expect.objectContaining({ id: 'k3s.datastore', level: 'fail' }),
    );
    await host.must('systemd-run --unit database etcd --data-dir /srv/etcd --unsafe-no-fsync');
    await waitFor(() => host.must('curl -fsS http://127.0.0.1:2379/health'));
    expect((await slipwayJson(host, INSTALL, { user: 'dev' })).error.code).toBe('k3s-part-missing');
    await host.must('kubectl get namespaces', { user: 'dev' });

    const ipam = { type: 'host-local', subnet: '10.42.0.0/24' };
    const plugins = [{ type: 'bridge', bridge: 'own0', isDefaultGateway: true, ipMasq: true, ipam }];
    await host.write('/etc/cni/net.d/10-own.conflist', JSON.stringify({ name: 'own', cniVersion: '1.0.0', plugins }));
    const monitoring = [...INSTALL, '--monitoring', '--skip-check', 'monitoring.size'];
    expect((await slipwayJson(host, monitoring)).findings).toContainEqual(
      expect.objectContaining({ id: 'cluster.storage', level: 'fail' }),
    );
    await succeed(host, INSTALL);

    const backup = await succeed(host, ['backup', '-o', 'external.tar.gz']);
    expect([backup.backup.datastore, about(backup)[0].id]).toEqual([undefined, 'k3s.datastore']);
    expect((await slipwayJson(host, ['uninstall', '-f', '-k', '--keep-data'])).error.message).toContain('server/token');
    expect((await succeed(host, ['uninstall', '-k', '--dry-run'])).keeps.join()).toContain(
      'etcd datastore at 127.0.0.1',
    );
  },
);

test.runIf(fullRun)('a host of the first release keeps its network and volumes, and k3s is not restarted', async () => {
  const old = await lab.host('old');
  onTestFinished(() => old.destroy());
  await old.write('/root/first', await readFile(join(await releasedSlipway(), 'dist/slipway')), { mode: 0o755 });
  await old.must('ip link add vpn0 type veth peer name vpn1; ip addr add 100.64.0.8/32 dev vpn0; ip link set vpn0 up');
  await old.write(
    CONFIG,
    'flannel-iface: vpn0\ndefault-local-storage-path: /srv\ncluster-cidr: 10.60.0.0/16,fd00:42::/56\nnode-label: [a=1]\n',
  );
  await old.must(['/root/first', ...INSTALL, '--node-label', 'a=1,b=2'], { env: lab.settings });
  const state = () => old.must(`cat ${DROP_IN}; systemctl show k3s -p MainPID`);
  const before = await state();
  expect(about(await succeed(old, INSTALL)).map(({ id }) => id)).toEqual(
    ['flannel-iface', 'default-local-storage-path', 'cluster-cidr'].map((name) => `k3s.option.${name}`),
  );
  expect(await state()).toBe(before);

  // The warning's own advice moves the volumes to a directory that holds other things too.
  await old.must(`sed -i /default-local-storage-path/d ${DROP_IN}; mkdir -p /srv/www /srv/pvc-1_shop_orders`);
  const { backup, findings } = await succeed(old, ['backup', '--with-volumes', '--yes']);
  expect(findings.find(({ id }) => id === 'backup.volumes').message).toContain('www');
  expect(await old.must(`tar -xzOf ${backup.path} volumes/0.tar | tar -t`)).toBe('./pvc-1_shop_orders/\n');
});
