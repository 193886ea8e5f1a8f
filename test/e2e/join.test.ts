import { describe, expect } from 'vitest';
import { fullRun, type Host, useLab, versions, waitFor } from '../lab/index.ts';
import { ADMIN, ageServer, daysLeft, fireTimer, KUBELET, reissue } from './support/certificates.ts';
import { populate } from './support/node-workloads.ts';
import { footprint, nodesOf } from './support/nodes.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const DATA = '/var/lib/rancher/k3s';
const TOKEN_FILE = '/etc/rancher/k3s/slipway-join-token';
/** The lab's proxy reaches no node, so whatever is sent to it by mistake fails. */
const PROXIED = { HTTPS_PROXY: 'http://proxy.lab.test:3128', NO_PROXY: 'localhost' };

/** Servers that are not quite k3s. All write down what they are asked. */
const IMPOSTORS = `
  const fs = require('fs'), read = (name) => fs.readFileSync('${DATA}/agent/' + name);
  const tls = { cert: read('serving-kubelet.crt'), key: read('serving-kubelet.key') };
  const serve = (port, answer) => require('https').createServer(tls, (request, response) => {
    fs.appendFileSync('/tmp/asked-' + port, request.url + ' ' + (request.headers.authorization ?? '') + '\\n');
    answer(response);
  }).listen(port);
  serve(7001, (response) => response.end(read('client-ca.crt')));
  serve(7002, (response) => response.setHeader('date', new Date(Date.now() + 30 * 864e5).toUTCString()).end(read('server-ca.crt')));
  serve(7003, (response) => response.end('<html>'));
  require('net').createServer((socket) => socket.on('error', () => {})).listen(7004, () => console.log('listening'));`;

let server: Host;
let worker: Host;
let spare: Host;
let pristine: string;
let invitation: { command: string; server: string; token: string; expires: string };

const lab = useLab(async (lab) => {
  [server, worker, spare] = await Promise.all([
    lab.host('server'),
    lab.host('worker', { secondNic: true, defaultRoute: 'eth1' }),
    lab.host('spare'),
  ]);
  await spare.write('/var/lib/rancher/k3s/agent/images/README', 'No rollback may take this.');
  await spare.write('/var/lib/cni/networks/podman/lock', '');
  pristine = await footprint(spare);
  const install = ['install', '--yes', '--no-agent', '--cluster-type', 'k3s', '--pod-cidr', '10.50.0.0/16'];
  invitation = (await succeed(server, install, { env: PROXIED })).join;
  await server.write('/tmp/impostors.cjs', IMPOSTORS);
  await server.spawn(['node', '/tmp/impostors.cjs']).waitForText('listening');
});

const joining = (change = {}) => ({ K3S_URL: invitation.server, K3S_TOKEN: invitation.token, ...change });

async function refusedJoin(change: object, args: string[] = []) {
  const result = await slipwayJson(spare, ['join-worker', '--yes', ...args], { env: joining(change) });
  expect(result.ok).toBe(false);
  expect(await footprint(spare)).toBe(pristine);
  return { ...result.error, exit: result.code, stderr: result.stderr };
}

const test = useSteps();

describe('a join that works', () => {
  test.step('the join command that the install showed joins a worker, when an ordinary user pastes it', async () => {
    expect(invitation.command).toMatch(/^curl -fsSL http:\/\/releases.lab.test\/install.sh \| K3S_URL=/);
    const { code, stdout, stderr } = await worker.run(invitation.command, { user: 'dev', env: PROXIED });
    expect(code, stderr).toBe(0);
    expect(stdout).toContain('worker is a Ready worker');
    expect((await nodesOf(server)).worker.ready).toBe(true);
  });

  test('the token is in one private file, and in no log, receipt, unit or command line', async () => {
    const secret = invitation.token.split('.')[1];
    const holders = (host: Host) =>
      host
        .run(['grep', '-rlsFf', '-', '/etc', '/var/lib/slipway', '/tmp'], { input: secret })
        .then(({ stdout }) => stdout);
    expect(await holders(worker)).toBe(`${TOKEN_FILE}\n`);
    expect(await holders(server)).toBe('');
    expect(await worker.must(['stat', '-c', '%a %U', TOKEN_FILE])).toBe('600 root\n');
    expect(await worker.must('cat /proc/[0-9]*/cmdline 2>/dev/null || true')).not.toContain(secret);
  });

  test('the node and flannel use the interface that reaches the server, not the default route', async () => {
    const node = (await nodesOf(server)).worker;
    expect(node.address).toBe(worker.address);
    expect(await worker.must('ip -details link show flannel.1')).toContain('dev eth0');
  });

  test('the service starts after the clock is set', async () => {
    expect(await worker.must('systemctl show --property=After k3s-agent')).toContain('time-sync.target');
  });

  test('behind a proxy with NO_PROXY=localhost, the log of a pod on the worker can be read', async () => {
    expect(await server.read('/etc/systemd/system/k3s.service.env')).toContain(PROXIED.HTTPS_PROXY);
    expect(changed(await succeed(server, ['verify-node', 'worker']))).toEqual(['verify.worker']);
    expect((await lab.proxy.requests()).filter(({ target }) => /:(6443|10250)/.test(target))).toEqual([]);
  });

  test('with UDP 8472 dropped, the test from the server says that pods there have no DNS', async () => {
    const rule = 'INPUT -p udp --dport 8472 -j DROP';
    await worker.must(`iptables -I ${rule}`);
    const { code, error } = await slipwayJson(server, ['verify-node', 'worker']).finally(() =>
      worker.must(`iptables -D ${rule}`),
    );
    expect([code, error.code]).toEqual([1, 'node-dns-failed']);
    expect(error.fix).toContain('8472');
    await waitFor(async () => !(await server.kubectl(['get', 'pods', '-A'])).includes('slipway-verify'));
  });
});

describe('a join that cannot work leaves the host as it was', () => {
  const at = (port: number) => `https://${server.address}:${port}`;

  test.for([
    ['a URL with no port', () => `https://${server.address}`, 'join-port-missing'],
    ['a closed port', () => at(7000), 'join-connection-refused'],
    ['a .local name', () => 'https://pi.local:6443', 'join-name-multicast'],
    ['a name that does not exist', () => 'https://server.invalid:6443', 'join-name-unknown'],
    ['a port that does not speak TLS', () => at(22), 'join-tls-failed'],
    ['a port that never answers', () => at(7004), 'join-tls-failed'],
    ['a web server', () => at(7003), 'join-not-k3s'],
    ['a name outside the certificate', () => 'https://server.hosts.lab.test:6443', 'join-address-not-in-certificate'],
  ] as const)('a join fails quickly instead of hanging: %s', async ([, url, code]) => {
    expect((await refusedJoin({ K3S_URL: url() })).code).toBe(code);
  });

  test('a join to an address that drops packets times out after 8 s', async () => {
    const error = await refusedJoin({ K3S_URL: `https://${lab.blackhole}:6443` });
    expect([error.code, error.evidence]).toEqual(['join-unreachable', 'No response to a TCP connection within 8 s']);
  });

  test('a token that lost its last character', async () => {
    const offline = await refusedJoin({ K3S_TOKEN: invitation.token.slice(0, -1) });
    expect([offline.exit, offline.code]).toEqual([64, 'join-token-damaged']);
    const password = (await server.read(`${DATA}/server/token`)).trim();
    const refused = await refusedJoin({ K3S_TOKEN: password.slice(0, -1) });
    expect(refused.code).toBe('join-token-refused');
    expect(refused.stderr).not.toContain(password.slice(-20, -1));
  });

  test('quotes, a BOM and CRLF around a good token do no harm', async () => {
    await spare.write('/tmp/token', `\uFEFF"${invitation.token}"\r\n`);
    const args = ['join-worker', '--dry-run', '--join-token-file', '/tmp/token'];
    const { findings, settings } = await succeed(spare, args, { env: joining({ K3S_TOKEN: undefined }), user: 'dev' });
    expect(findings).toContainEqual(expect.objectContaining({ id: 'join.token', level: 'pass' }));
    expect(settings.podCidr).toBe('10.50.0.0/16');
    expect(await footprint(spare)).toBe(pristine);
  });

  test('a server with another CA is never sent the secret', async () => {
    expect((await refusedJoin({ K3S_URL: at(7001) })).code).toBe('join-ca-mismatch');
    expect(await server.read('/tmp/asked-7001')).toBe('/cacerts \n');
  });

  test('a clock a month behind the server', async () => {
    const { code, message } = await refusedJoin({ K3S_URL: at(7002) });
    expect(code).toBe('join-clock-wrong');
    expect(message).toContain('30 days behind');
  });

  test('the token expires, cannot join a server, and is not the server token', async () => {
    const { join } = await succeed(server, ['cluster-info', '--ttl', '1s']);
    expect(join.token).toMatch(/^K10[0-9a-f]{64}::[a-z0-9]{6}\.[a-z0-9]{16}$/);
    await waitFor(() => Date.now() > Date.parse(join.expires));
    const { code, fix } = await refusedJoin({ K3S_TOKEN: join.token });
    expect(code).toBe('join-token-expired');
    expect(fix).toContain('slipway cluster-info');
    const asServer = await slipwayJson(spare, ['join-server'], { env: joining() });
    expect(asServer.error.code).toBe('join-token-workers-only');
  });

  test('a second host of the same name is recognised in the journal, and rolled back', async () => {
    const { code, fix } = await refusedJoin({}, ['--node-name', 'worker']);
    expect(code).toBe('join-name-taken');
    expect(fix).toContain('kubectl delete node worker');
    expect((await nodesOf(server)).worker).toMatchObject({ ready: true, address: worker.address });
  });

  test("the join command has the server's version, and no other version is installed", async () => {
    const version = `v${versions.kubernetes}+k3s1`;
    expect(invitation.command).toContain(`K3S_VERSION=${version} `);
    expect((await refusedJoin({}, ['--kubernetes-version', 'v1.35.0'])).code).toBe('join-version-mismatch');
    const stale = await succeed(spare, ['join-worker', '--dry-run'], { env: joining({ K3S_VERSION: 'v1.31.4+k3s1' }) });
    expect(stale.settings.kubernetesVersion).toBe(version);

    const plain = { K3S_TOKEN: await server.read(`${DATA}/server/token`), K3S_VERSION: undefined };
    const { stderr } = await succeed(spare, ['join-worker', '--dry-run'], { env: joining(plain) });
    expect(stderr).toContain("the server's version cannot be read");
  });

  test('a server cannot join as a worker', async () => {
    expect((await slipwayJson(server, ['join-worker'], { env: joining() })).error.code).toBe('join-role-taken');
  });

  test.runIf(fullRun)('a second server is refused by a cluster without etcd, and rolled back', async () => {
    const env = joining({ K3S_TOKEN: await server.read(`${DATA}/server/token`) });
    expect((await slipwayJson(spare, ['join-server', '--yes'], { env })).error.code).toBe('join-not-etcd');
    expect(await footprint(spare)).toBe(pristine);
  });
});

describe('afterwards', () => {
  test('a revoked token is refused, and the worker that used it reruns with nothing changed', async () => {
    const id = /::(\w+)\./.exec(invitation.token)?.[1] ?? '';
    const listed = () => succeed(server, ['token', 'list']).then(({ tokens }) => tokens.map((token) => token.id));
    expect(await listed()).toEqual([id]);
    await succeed(server, ['token', 'revoke', id]);
    expect(await listed()).toEqual([]);
    expect((await refusedJoin({})).code).toBe('join-token-expired');
    const rerun = await worker.must(`${invitation.command} --json`, { user: 'dev', env: PROXIED });
    expect(changed(JSON.parse(rerun))).toEqual([]);
  });

  test('a join to another cluster is refused on a worker', async () => {
    const env = joining({ K3S_TOKEN: invitation.token.replace(/K10\w{64}/, `K10${'0'.repeat(64)}`) });
    expect((await slipwayJson(worker, ['join-worker'], { env })).error.code).toBe('join-other-cluster');
  });

  test('a worker leaves, and joins again under the same name', async () => {
    await succeed(worker, ['uninstall', '--force', '--uninstall-k3s']);
    const { join } = await succeed(server, ['cluster-info']);
    const { node } = await succeed(worker, ['join-worker', '--yes'], { env: joining({ K3S_TOKEN: join.token }) });
    expect(node).toMatchObject({ name: 'worker', address: worker.address });
  });

  test('a worker whose Node was deleted joins again, with NODE_TYPE=agent', async () => {
    await server.kubectl(['delete', 'node', 'worker']);
    const { join } = await succeed(server, ['cluster-info']);
    await succeed(worker, ['install', '--yes'], { env: joining({ K3S_TOKEN: join.token, NODE_TYPE: 'agent' }) });
    expect((await nodesOf(server)).worker.ready).toBe(true);
  });
});

describe('a year later', () => {
  test("the server's timer renews its certificates and the kubeconfig entry", async () => {
    const entry = '/root/.kube/config';
    await ageServer(server, 100, [entry]);
    const { result, log } = await fireTimer(server);
    expect([result, await daysLeft(server, ADMIN), await daysLeft(server, entry)], log).toEqual(['success', 365, 365]);
  });

  test('a worker reports that its certificate has expired, and a new join command recovers it', async () => {
    await reissue(server, worker, KUBELET, 'client', -1);
    expect((await slipwayJson(worker, ['status'])).error.message).toContain('certificates have expired');
    const { join } = await succeed(server, ['cluster-info']);
    await succeed(worker, ['join-worker', '--yes'], { env: joining({ K3S_TOKEN: join.token }) });
    expect(await worker.read(TOKEN_FILE)).toBe(`${join.token}\n`);
    expect(await daysLeft(worker, KUBELET)).toBe(365);
  });
});

describe('day to day', () => {
  const ids = ({ findings }, level: string) => findings.flatMap((each) => (each.level === level ? each.id : []));
  const asDev = { user: 'dev', env: PROXIED };

  test('status on a worker shows its service, its server and its Node', async () => {
    const status = await succeed(worker, ['status'], { user: 'dev' });
    expect(ids(status, 'pass')).toEqual(expect.arrayContaining(['worker.service', 'worker.server', 'node.worker']));
    expect((await slipwayJson(worker, ['remove-node', 'server'])).error.code).toBe('not-a-server');
  });

  test('a key that is deleted from the config file is drift, and is reset', async () => {
    const install = ['install', '--config', '/tmp/slipway.yaml', '--reset-settings'];
    const drift = [...install, '--dry-run', '--exit-code'];
    await server.write('/tmp/slipway.yaml', 'agent: no\nlog-level: debug\n', { mode: 0o644 });
    expect.soft((await succeed(server, install, asDev)).changed).toBe(true);
    expect.soft(await slipwayJson(server, drift, asDev)).toMatchObject({ code: 0, changed: false, reset: [] });

    await server.write('/tmp/slipway.yaml', 'agent: no\n', { mode: 0o644 });
    const misspelt = { user: 'dev', env: { SLIPWAY_MONITORING: 'true' } };
    const shown = await succeed(server, ['config', '--config', '/tmp/slipway.yaml', '--cluster-name', 'web'], misspelt);
    expect.soft(shown.config).toMatchObject({
      agent: { value: false, source: 'file', from: '/tmp/slipway.yaml' },
      'cluster-name': { value: 'web', source: 'flag', inForce: 'default-cluster' },
      'token-file': { value: '[redacted]', source: 'variable', from: 'PIPEOPS_TOKEN' },
      'log-level': { value: 'debug', source: 'remembered' },
      namespace: { source: 'default' },
    });
    expect
      .soft([ids(shown, 'warn'), shown.stderr.match(/INSTALL_MONITORING/g)?.length])
      .toEqual([['variable.unknown'], 1]);

    expect.soft(await slipwayJson(server, drift, asDev)).toMatchObject({ code: 4, ok: true, reset: ['log-level'] });
    expect
      .soft((await succeed(server, install, asDev)).settings)
      .toMatchObject({ logLevel: 'info', podCidr: '10.50.0.0/16' });
    const rerun = await succeed(server, [...install, '--quiet'], asDev);
    expect.soft(rerun.changed).toBe(false);
    expect.soft(rerun.stderr).not.toMatch(/Install k3s|Finished in/);
  });

  test('config works on a host with no cluster, and leaves nothing there', async () => {
    const { code, stdout, stderr } = await spare.slipway(['config'], { user: 'guest' });
    expect(code, stderr).toBe(0);
    expect(stdout).toMatch(/^log-level +default +info$/m);
    expect(stdout).not.toContain(lab.settings.PIPEOPS_TOKEN);
    expect(await footprint(spare)).toBe(pristine);
  });

  test('remove-node honours a PodDisruptionBudget, asks first, and leaves no volume that keeps a pod Pending', async () => {
    const shop = await populate(server, 'worker');
    const files = await shop.pathOf('uploads');
    const remove = (...args: string[]) => slipwayJson(server, ['remove-node', ...args], { user: 'dev' });
    expect.soft((await remove('server', '--yes')).error.code).toBe('node-is-last-server');
    expect.soft((await remove('wroker', '--yes')).error.message).toContain('Did you mean worker?');
    expect.soft(await remove('worker')).toMatchObject({ changed: false, error: { code: 'not-confirmed' } });

    await shop.kubectl(['create', 'pdb', 'db', '--selector=app=db', '--min-available=1']);
    expect.soft(ids(await remove('worker', '--yes'), 'fail')).toEqual(['node.disruption-budget']);
    expect.soft((await nodesOf(server)).worker.cordoned).toBe(false);

    const result = await remove('worker', '--yes', '--skip-check', 'node.disruption-budget');
    expect(result, result.stderr).toMatchObject({ code: 0, changed: true });
    expect.soft(result.removes.join()).toMatch(/pod shop\/uploads.*volume shop\/data-db-0/);
    expect.soft(ids(result, 'warn')).toEqual(['node.claims']);
    await shop.inPod('db-0', 'true');
    expect.soft(await shop.nodeOfDatabase()).toBe('server');
    expect.soft(await shop.kubectl(['get', 'pv', '-ojsonpath={..claimRef.name}'])).toBe('data-db-0');
    expect.soft(await worker.exists(`${files}/private/file`)).toBe(true);
    expect.soft(await remove('worker')).toMatchObject({ code: 0, changed: false });
    expect.soft((await slipwayJson(worker, ['status'])).error.message).toContain('it was removed');
  });
});
