// From `curl | bash` as an ordinary user to a host that is as it was.
import { expect } from 'vitest';
import { parse } from 'yaml';
import { type Host, useLab } from '../lab/index.ts';
import { changed, hostState, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';
import { workspace } from './support/volumes.ts';

const THEIR_KUBECONFIG = `# Mind the production cluster.
apiVersion: v1
kind: Config
current-context: prod
clusters:
- {name: default, cluster: {server: "https://old.example.com"}}
- {name: slipway-k3s, cluster: {server: "https://other.example.com"}}
users:
- {name: default, user: {token: their-own-token}}
contexts:
- {name: default, context: {cluster: default, user: default}}
- {name: prod, context: {cluster: slipway-k3s, user: default}}
`;
const KUBECONFIG = '/home/dev/.kube/missing:/home/dev/.kube/config';
const PIPE = 'curl -fsSL "$SLIPWAY_RELEASE_URL/install.sh" |';
const DATA = '/srv/data disk';
const RECEIPT = '/var/lib/slipway/receipts/k3s.json';

let host: Host;
let before: string;
const lab = useLab(async (lab) => {
  host = await lab.host('server');
  await host.write('/home/dev/dotfiles/kubeconfig', THEIR_KUBECONFIG, { user: 'dev', mode: 0o600 });
  await host.must('mkdir .kube && ln -s ../dotfiles/kubeconfig .kube/config', { user: 'dev' });
  await host.write(`${DATA}/photos/one.jpg`, 'theirs');
  for (const prepared of ['server/manifests/theirs.yaml', 'agent/images/README', 'agent/etc/containerd/theirs.tmpl'])
    await host.write(`${DATA}/${prepared}`, '');
  await host.write('/etc/rancher/k3s/config.yaml', 'tls-san: [theirs.example.com]\n');
  await host.must('ln -s /opt/lab/kubernetes/1.34.3/kubectl /usr/local/bin/kubectl');
  before = await hostState(host);
});
const dev = (env = {}) => ({ user: 'dev', env: { ...lab.settings, KUBECONFIG, ...env } });

const test = useSteps();

test('a corrupt download is refused, and the host is left as it was', async () => {
  await lab.mirror.fault('/k3s', { corrupt: true });
  const result = await slipwayJson(host, ['install']);
  await lab.mirror.clearFaults();
  expect(result).toMatchObject({ code: 1, error: { code: expect.stringMatching(/checksum|mismatch|corrupt/) } });
  expect(await host.exists('/usr/local/bin/k3s')).toBe(false);
  await succeed(host, ['uninstall', '--force', '--uninstall-k3s']);
  expect(await hostState(host)).toBe(before);
});

test('under `sudo bash` with no terminal, the lost variables are named as the cause', async () => {
  const result = await host.run(`sudo ${host.slipwayPath}`, dev());
  expect(result.code).toBe(64);
  expect(result.stderr).toContain('sudo does not pass on your environment variables');
});

test('under `sudo bash` on a terminal, it asks for the token without echo and for the name, and shows the settings first', async () => {
  const kept = '--preserve-env=SLIPWAY_RELEASE_URL,SLIPWAY_MIRROR,SLIPWAY_CA_FILE';
  const running = host.spawn(`${PIPE} sudo ${kept} bash -s -- --cluster-type k3s`, {
    ...dev({ CLUSTER_NAME: 'lost' }),
    tty: true,
  });
  await running.waitForText('PipeOps token');
  running.type('typed-at-the-prompt\r');
  await running.waitForText("The cluster's name");
  running.type('typed-again\r');
  await running.waitForText(/Name +typed-again/);
  await running.waitForText('Continue?');
  running.type('n');
  expect((await running.done).code).toBe(1);
  expect(running.text).toContain('Nothing was changed');
  expect(running.text).not.toContain('typed-at-the-prompt');
  await host.must('rm /usr/local/bin/slipway');
  expect(await hostState(host)).toBe(before);
});

test("another Kubernetes' files stop an install, and no uninstall touches them", async () => {
  await host.write('/var/lib/kubelet/config.yaml', 'theirs');
  await host.write(`${DATA}/data/ledger.db`, 'theirs');
  const { findings } = await slipwayJson(host, ['install', '--data-dir', DATA]);
  expect(findings.filter(({ level }) => level === 'fail')).toMatchObject([
    { id: 'host.leftovers', message: expect.stringContaining(`/var/lib/kubelet and ${DATA}/data`) },
  ]);
  expect((await succeed(host, ['uninstall', '-f', '-k', '--cluster-type', 'k3s'])).removes).toEqual([]);
  await host.must(`rm /var/lib/kubelet/config.yaml '${DATA}/data/ledger.db' && rmdir '${DATA}/data'`);
  await host.must(before.includes('/var/lib/kubelet\n') ? 'true' : 'rmdir /var/lib/kubelet');
  expect(await hostState(host)).toBe(before);
});

test('a user without sudo is told so', async () => {
  const result = await slipwayJson(host, ['--cluster-type', 'k3s'], { user: 'guest' });
  expect(result).toMatchObject({ code: 1, error: { code: 'needs-root' } });
});

test.step('piped to bash by an ordinary user, it asks once, elevates, and keeps every setting', async () => {
  const env = { CLUSTER_NAME: 'from-the-pipe', K3S_DATA_DIR: DATA, HTTPS_PROXY: lab.proxy.url, NO_PROXY: 'localhost' };
  const running = host.spawn(`${PIPE} bash`, { ...dev(env), tty: true });
  await running.waitForText('Use the cluster of your kubectl context prod');
  running.type('\r');
  await running.waitForText('Chose k3s');
  await running.waitForText('Continue?');
  running.type('\r');
  expect((await running.done).code, running.text).toBe(0);
  expect(running.text).toContain('registered with PipeOps as from-the-pipe');
  expect(await lab.pipeops.connected()).toMatchObject([{ name: 'from-the-pipe' }]);
  expect(await host.read('/etc/systemd/system/k3s.service.env')).toContain('proxy.lab.test');
  expect(await host.must('sudo slipway --version && slipway --version', dev())).toMatch(/^\d/);
});

test("the user's kubeconfig gets a private entry with a new name, and nothing else in it changes", async () => {
  expect(await host.kubectl(['--context', 'slipway-k3s-2', 'get', 'nodes'], dev())).toContain('server');
  expect(await host.must('stat -c "%U %a %F" .kube/config dotfiles/kubeconfig /etc/rancher/k3s/k3s.yaml', dev())).toBe(
    'dev 777 symbolic link\ndev 600 regular file\nroot 600 regular file\n',
  );
  const text = await host.read('/home/dev/.kube/config');
  const theirs = parse(THEIR_KUBECONFIG);
  const ours = expect.objectContaining({ name: 'slipway-k3s-2' });
  expect(text).toContain('# Mind the production cluster.');
  expect(parse(text)).toEqual({
    ...theirs,
    clusters: [...theirs.clusters, ours],
    users: [...theirs.users, ours],
    contexts: [...theirs.contexts, ours],
  });
  expect(await host.read('/home/dev/.kube/config.slipway-backup')).toBe(THEIR_KUBECONFIG);
  expect(await host.must('readlink /usr/local/bin/kubectl')).toBe('/opt/lab/kubernetes/1.34.3/kubectl\n');
});

test("a public address is added to the certificate beside the user's own, and no pod restarts", async () => {
  const agent = await lab.pipeops.connected();
  expect(changed(await succeed(host, ['--public-address', '203.0.113.10'], dev()))).toContain('cluster.start');
  const names = await host.must(
    'openssl s_client -connect 127.0.0.1:6443 </dev/null 2>&1 | openssl x509 -noout -ext subjectAltName',
  );
  for (const name of ['203.0.113.10', host.address, 'theirs.example.com']) expect(names).toContain(name);
  expect(await lab.pipeops.connected()).toEqual(agent);
});

test('a rerun with no settings changes nothing, and a change to an immutable setting is refused', async () => {
  const { stdout, stderr } = await host.run('slipway --json', { user: 'dev', env: { KUBECONFIG } });
  expect(JSON.parse(stdout), stderr).toMatchObject({
    ok: true,
    settings: { clusterName: 'from-the-pipe', dataDir: DATA },
  });
  expect(changed(JSON.parse(stdout))).toEqual([]);
  expect(await slipwayJson(host, ['--pod-cidr', '10.50.0.0/16'])).toMatchObject({
    code: 64,
    error: { code: 'bad-setting' },
  });
});

test.step('piped to bash, uninstall lists each volume and asks, and answering no changes nothing', async () => {
  await workspace(host, 'shop').fill('orders');
  const running = host.spawn(`${PIPE} bash -s -- uninstall -k`, { ...dev(), tty: true });
  await running.waitForText('volume shop/orders');
  await running.waitForText('Remove it?');
  running.type('\r');
  expect((await running.done).code).toBe(1);
  expect(await lab.pipeops.connected()).toHaveLength(1);
});

test.step('nothing is deleted through a mount that cannot be unmounted', async () => {
  const point = '/var/lib/kubelet/plugins/remote';
  await host.must(
    `mkdir -p /mnt/remote ${point} && echo precious >/mnt/remote/file && mount --bind /mnt/remote ${point}`,
  );
  const holder = host.spawn('echo holding; exec cat', { cwd: point });
  await holder.waitForText('holding');
  const result = await slipwayJson(host, ['uninstall', '-f', '-k']);
  await holder.signal('SIGKILL');
  await holder.done;
  expect(result).toMatchObject({ code: 3, error: { code: 'still-mounted', evidence: point } });
  expect(await host.read('/mnt/remote/file')).toBe('precious\n');
});

test.step("with k3s down and the receipt truncated, all of Slipway's files are removed and all of the user's are kept", async () => {
  await host.must(`truncate -s 40 ${RECEIPT}`);
  const result = await succeed(host, ['uninstall', '-f', '-k'], dev());
  expect(result.stderr).toContain('is corrupt');
  expect(result.removes).toContain('volume shop/orders');
  expect(await host.read('/mnt/remote/file')).toBe('precious\n');
  expect(parse(await host.read('/home/dev/.kube/config'))).toEqual(parse(THEIR_KUBECONFIG));
  await host.must('rm -r /mnt/remote /usr/local/bin/slipway /home/dev/.local');
  expect(await hostState(host)).toBe(before);
  expect((await host.slipway(['uninstall', '-f', '-k'], dev())).stdout).toContain('Nothing to remove');
});

test("the receipt of a k3s that was removed by hand does not let Slipway delete a later Kubernetes' files", async () => {
  const volume = '/var/lib/kubelet/pods/theirs/volume';
  const fix = '/etc/modules-load.d/slipway-overlay.conf';
  const made = [
    { kind: 'cluster', id: 'k3s', scope: 'cluster', details: { dataDir: '/var/lib/rancher/k3s' } },
    { kind: 'file', id: fix, scope: 'host' },
  ];
  const cluster = { type: 'k3s', name: 'k3s', role: 'server' };
  await host.write(
    RECEIPT,
    JSON.stringify({ format: 1, slipway: '0.1.0', cluster, settings: {}, made, unfinished: [] }),
  );
  await host.must(`mkdir -p ${volume} /run/k3s /etc/rancher/node && mount -t tmpfs theirs ${volume}
    touch ${volume}/rows /run/k3s/socket /etc/rancher/node/password
    iptables -N KUBE-THEIRS && iptables -A KUBE-THEIRS -j RETURN`);
  await host.write(fix, 'overlay');
  const kubelet = host.spawn('echo running; exec -a kubelet cat');
  await kubelet.waitForText('running');
  const state = async () => (await hostState(host)).replace(`${RECEIPT}\n`, '') + (await host.must('ls /run/k3s'));
  const theirs = await state();
  const { findings } = await slipwayJson(host, ['install', '--dry-run']);
  const { keeps } = await succeed(host, ['uninstall', '-f', '-k']);
  expect(await state()).toBe(theirs);
  expect(keeps).toContain('/var/lib/kubelet/pods');
  expect(findings).toContainEqual(expect.objectContaining({ id: 'host.leftovers', level: 'fail' }));
  await kubelet.signal('SIGKILL');
  await kubelet.done;
  // Its kubelet is stopped, and an earlier Slipway was killed as it removed k3s.
  const killed = { format: 1, slipway: '0.1.0', cluster, settings: {}, made, unfinished: ['cluster.delete'] };
  await host.write(RECEIPT, JSON.stringify(killed));
  const goes = async () => (await succeed(host, ['uninstall', '-k', '--dry-run'])).removes.join('\n');
  await host.write('/var/lib/kubelet/kubeadm-flags.env', '');
  expect(await goes()).not.toContain('/var/lib/kubelet');
  await host.must('rm /var/lib/kubelet/kubeadm-flags.env');
  expect(await goes()).toContain('/var/lib/kubelet');
  await host.must(`rm ${RECEIPT}`);
  await host.must(`umount ${volume} && rm -r ${fix} /var/lib/kubelet/pods /run/k3s /etc/rancher/node
    iptables -F KUBE-THEIRS && iptables -X KUBE-THEIRS`);
});

test("files that were in k3s's directories before the install are listed and kept, whatever their names", async () => {
  const files = ['/mnt/storage/images/disk.qcow2', '/mnt/data/previous/ledger', '/var/lib/kubelet/theirs'];
  for (const file of [...files, '/var/lib/cni/networks/podman/lock']) await host.write(file, 'theirs');
  const theirs = await hostState(host);
  await succeed(host, ['--cluster-type', 'k3s', '--no-agent', '--data-dir', '/mnt', '--skip-check', 'host.leftovers']);
  const { removes, keeps } = await succeed(host, ['uninstall', '-f', '-k']);
  expect(await hostState(host)).toBe(theirs);
  expect(removes).toContain('in /mnt: agent, server');
  expect(keeps).toEqual(expect.arrayContaining(['/mnt/storage/images', '/mnt/data/previous']));
});
