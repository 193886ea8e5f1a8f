// The stand-in for k3s is only worth testing against if it refuses and destroys what k3s does.
import { describe, expect } from 'vitest';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { installK3s, putK3s } from '../lab/k3s/install.ts';
import { IMAGES } from '../lab/k3s/system-image.ts';
import { useSteps } from './support/steps.ts';

const DATA = '/var/lib/rancher/k3s';
const url = (server: Host) => `https://${server.address}:6443`;
const serverToken = async (server: Host) => (await server.read(`${DATA}/server/token`)).trim();
const until = (what: string, check) => waitFor(check, { what, timeoutMs: 180_000 });

async function runPod(server: Host, name: string, spec = {}, container = {}) {
  const containers = [{ name, image: IMAGES.busybox, ...container }];
  const pod = { apiVersion: 'v1', kind: 'Pod', metadata: { name }, spec: { containers, ...spec } };
  await until(`${name} to be accepted`, () => server.kubectl(['apply', '-f-'], { input: JSON.stringify(pod) }));
  await until(`${name} to run`, () => server.kubectl(['wait', '--for=condition=Ready', `pod/${name}`]));
}

/** Runs k3s in the foreground until it logs `line`. */
async function expectToLog(host: Host, args: string[], line: string) {
  const k3s = host.spawn(['k3s', ...args]);
  await until(line, () => k3s.stderr.includes(line) || k3s.exited);
  if (!k3s.exited) await k3s.signal('SIGTERM');
  expect((await k3s.done).stderr).toContain(line);
}

describe.runIf(fullRun)('one server and an agent', () => {
  let server: Host;
  let agent: Host;
  const lab = useLab(async (lab) => {
    [server, agent] = await Promise.all([lab.host('server'), lab.host('agent')]);
    await Promise.all([installK3s(server, { version: 'v1.33.4+k3s1' }), putK3s(agent)]);
  });
  const join = (token: string) => ['agent', '--server', url(server), '--token', token];

  const test = useSteps();

  test('responds on the API port with the status codes of k3s', async () => {
    const password = (await serverToken(server)).split(':').at(-1);
    const status = (path: string, ...args: string[]) =>
      agent.must(['curl', '-sko/dev/null', '-w%{http_code}', ...args, url(server) + path]);
    expect(await status('/ping')).toBe('200');
    expect(await status('/version')).toBe('401');
    expect(await status('/v1-k3s/readyz')).toBe('403');
    expect(await status('/v1-k3s/readyz', '-unode:wrong')).toBe('401');
    expect(await status('/v1-k3s/readyz', `-unode:${password}`)).toBe('200');
    expect(await status('/v1-k3s/readyz', `-userver:${password}`)).toBe('403');
    expect(await status('/v1-k3s/server-bootstrap', `-userver:${password}`)).toBe('400');
    expect((await server.run('k3s etcd-snapshot save')).stderr).toContain('etcd datastore disabled');
  });

  test('refuses bad flags, keys and joins', async () => {
    await expectToLog(agent, ['server', '--no-such-flag'], 'flag provided but not defined');
    await agent.write('/root/config.yaml', 'tls-san: [example.test]\n');
    await expectToLog(agent, [...join('x'), '-c', '/root/config.yaml'], 'not defined: -tls-san');
    await agent.write('/root/snapshots.yaml', 'etcd-snapshot-dir: /srv\n');
    await expectToLog(agent, ['etcd-snapshot', 'save', '-c', '/root/snapshots.yaml', '--dir=/tmp'], 'two forms');
    await expectToLog(agent, ['agent', '-s', `https://${server.address}`, '-t', 'x'], 'failed to get CA certs');
    await expectToLog(agent, join(`K10${'0'.repeat(64)}::node:x`), 'token CA hash does not match');
    await expectToLog(agent, join('abcdef.0123456789abcdef'), '401 Unauthorized');
    await expectToLog(agent, [...join(await serverToken(server)), '--node-name=server'], 'Node password rejected');
  });

  test('keeps a joined agent after its token is gone, with DNS and a volume', async () => {
    const token = (await server.must('k3s token create --ttl 1h')).trim();
    await installK3s(agent, { version: 'v1.33.4+k3s1', env: { K3S_URL: url(server), K3S_TOKEN: token } });
    await server.must(['k3s', 'token', 'delete', token.split('::')[1]]);
    await agent.must('systemctl restart k3s-agent');

    const spec = { accessModes: ['ReadWriteOnce'], resources: { requests: { storage: '1Mi' } } };
    const claim = { apiVersion: 'v1', kind: 'PersistentVolumeClaim', metadata: { name: 'data' }, spec };
    await server.kubectl(['apply', '-f-'], { input: JSON.stringify(claim) });
    const volumes = [{ name: 'data', persistentVolumeClaim: { claimName: 'data' } }];
    const volumeMounts = [{ name: 'data', mountPath: '/data' }];
    await runPod(server, 'writer', { nodeSelector: { 'kubernetes.io/hostname': 'agent' }, volumes }, { volumeMounts });
    const lookUp = 'nslookup -type=a kubernetes.default.svc.cluster.local >/data/answer && echo found';
    await until('cluster DNS', () => server.kubectl(['exec', 'writer', '--', 'sh', '-c', lookUp]));
    expect(await agent.must(`cat ${DATA}/storage/pvc-*_default_data/answer`)).toContain('10.43.0.1\n');

    await server.kubectl(['delete', 'pod/writer', 'pvc/data']);
    await until('the volume to be erased', async () => (await agent.must(['ls', `${DATA}/storage`])) === '');
  });

  test.step('upgrades under a running pod', async () => {
    await runPod(server, 'steady', { nodeName: 'server' });
    await putK3s(server);
    await server.must('systemctl restart k3s');
    await until('the new kubelet', async () => (await server.kubectl(['get', 'node/server'])).includes('v1.34.3+k3s1'));
    expect(await server.kubectl(['get', 'pod/steady'])).toMatch(/1\/1 +Running +0 /);
  });

  test('restores from db and token alone, and uninstalls everything', async () => {
    const [ca, token] = [await server.read(`${DATA}/server/tls/server-ca.crt`), await serverToken(server)];
    const backup = await server.must(`systemctl stop k3s; tar -C ${DATA} -cz server/db | base64`);
    await server.must('k3s-uninstall.sh');
    expect(await server.exists(DATA)).toBe(false);
    expect(await server.must('ps -e -o args; ip link; iptables-save')).not.toMatch(/shim|k3s|cni0|KUBE-/);

    const fresh = await lab.host('fresh');
    await putK3s(fresh);
    await fresh.must(`mkdir -p ${DATA}; base64 -d | tar -C ${DATA} -xz`, { input: backup });
    await expectToLog(fresh, ['server', '--token=other'], 'encrypted with different token');
    await fresh.write(`${DATA}/server/token`, token);
    await installK3s(fresh);
    expect(await fresh.read(`${DATA}/server/tls/server-ca.crt`)).toBe(ca);
    expect(await fresh.kubectl(['get', 'pods'])).toContain('steady');
  });
});

describe.runIf(fullRun)('three servers', () => {
  let [one, two, three, agent]: Host[] = [];
  useLab(async (lab) => {
    [one, two, three, agent] = await Promise.all(['one', 'two', 'three', 'agent'].map((name) => lab.host(name)));
  });
  const members = (host: Host) => host.must('etcdctl member list');

  const test = useSteps();

  test.step('grow from one, with matching settings', async () => {
    await installK3s(one);
    await one.kubectl(['create', 'configmap', 'from-the-start']);
    await installK3s(one, { args: ['--cluster-init'] });
    const env = { K3S_URL: url(one), K3S_TOKEN: await serverToken(one) };
    await putK3s(two);
    const differing = ['server', '-s', env.K3S_URL, '-t', env.K3S_TOKEN, '--cluster-cidr=10.50.0.0/16'];
    await expectToLog(two, differing, 'critical configuration value mismatch');
    for (const host of [two, three]) await installK3s(host, { args: ['server'], env });
    await installK3s(agent, { env });
    expect(await three.kubectl(['get', 'configmaps'])).toContain('from-the-start');
    expect((await members(three)).match(/started.*false/g)).toHaveLength(3);
  });

  test.step('survive the loss of the server that the agent joined through', async () => {
    await until('the agent to know all servers', async () =>
      (await agent.read(`${DATA}/agent/etc/k3s-agent-load-balancer.json`)).includes(three.address),
    );
    await one.must('k3s-killall.sh');
    await runPod(two, 'after', { nodeSelector: { 'kubernetes.io/hostname': 'agent' } });
    await two.kubectl(['delete', 'node/one']);
    await until('the member to go', async () => !(await members(two)).includes('one-'));
    expect(await two.kubectl(['-n', 'kube-system', 'get', 'secrets'])).not.toContain('one.node-password');
  });

  test('are restored from a snapshot', async () => {
    await two.must('k3s etcd-snapshot save --name before');
    await two.kubectl(['delete', 'configmap/from-the-start']);
    await Promise.all([two, three].map((host) => host.must('systemctl stop k3s')));
    await two.must(`k3s server --cluster-reset --cluster-reset-restore-path ${DATA}/server/db/snapshots/before-*`);
    await two.must('systemctl start k3s');
    expect(await two.kubectl(['get', 'configmaps'])).toContain('from-the-start');
  });
});
