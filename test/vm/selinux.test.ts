// An enforcing kernel with Debian's policy, where pods are confined: first as a worker, then as a restored server.
import { mkdtempSync, readdirSync, rmSync } from 'node:fs';
import { afterAll, expect } from 'vitest';
import { changed, succeed } from '../e2e/support/slipway.ts';
import { useSteps } from '../e2e/support/steps.ts';
import { workspace } from '../e2e/support/volumes.ts';
import { type Host, useLab, waitFor } from '../lab/index.ts';
import { K3S_VERSIONS } from '../lab/k3s/launcher.ts';
import { withSelinux } from '../lab/k3s/policy.ts';
import type { Lab } from '../lab/lab.ts';
import { startVm, type Vm } from '../lab/vm/index.ts';

const [NEW, OLD] = K3S_VERSIONS;
const VOLUMES = '/var/lib/slipway/volumes/k3s';
const RULES = '/etc/selinux/default/contexts/files/file_contexts.subs';
const THEIR_RULE = '/srv/www /var/www\n';
const BINARY = '/usr/local/bin/k3s';
// An emulated CPU on a busy machine outlasts the deadlines that suit real ones.
const PATIENCE_MS = 1_500_000;
const PATIENT = ['--yes', '--timeout', `${PATIENCE_MS / 1000}s`];
const JOIN = ['join-worker', '--bundle', '/mnt/stick/bundle.tar.gz', '--data-dir', '/srv/k3s', ...PATIENT];
const old = { env: { K3S_VERSION: OLD } };

let stick: string;
let server: Host;
let vm: Vm;
let joining: { env: Record<string, string> };

async function prepareServer(lab: Lab) {
  stick = mkdtempSync('/var/tmp/slipway-stick-');
  server = await lab.host('server', { mounts: { '/mnt/stick': { writable: stick } } });
  await succeed(server, ['install', '--no-agent', ...PATIENT], old);
  await workspace(server, 'shop').fill('orders');
  await succeed(server, ['bundle', 'create', '--no-agent', '--output', '/mnt/stick/bundle.tar.gz'], old);
  await succeed(server, ['backup', '--with-volumes', '--output', '/mnt/stick/backup.tar.gz']);
  for (const name of readdirSync(stick)) await lab.mirror.publish({ [`stick/${name}`]: { file: `${stick}/${name}` } });
  const { join } = await succeed(server, ['cluster-info']);
  joining = { env: { ...old.env, K3S_URL: join.server, K3S_TOKEN: join.token } };
}

useLab(async (lab) => {
  [vm] = await Promise.all([withSelinux().then((options) => startVm(lab, 'worker', options)), prepareServer(lab)]);
  await vm.must(
    "curl -fsS --create-dirs -o '/mnt/stick/#1.tar.gz' 'http://mirror.lab.test/stick/{bundle,backup}.tar.gz'",
  );
  // What installing k3s-selinux by hand leaves, and a yum that would remove it.
  await vm.write('/usr/local/bin/yum', '#!/bin/sh\nrm /usr/share/selinux/packages/k3s.pp\n', { mode: 0o755 });
  await vm.must(`install -D /dev/null /usr/share/selinux/packages/k3s.pp
    mkdir -p /var/lib/kubelet/pods /var/lib/rancher/k3s/{data,agent/containerd/overlayfs/snapshots} /srv/k3s/photos
    printf '${THEIR_RULE}' >${RULES}
    restorecon -R /var/lib/kubelet /var/lib/rancher /srv; restorecon /var /var/lib /usr/local/bin
    chcon -t container_file_t /opt/lab/bin/coredns
    setenforce 1`);
});
afterAll(() => stick && rmSync(stick, { recursive: true }));

const typeOf = async (path: string) => (await vm.must(['stat', '--format=%C', path])).split(':')[2];
const patiently = <T>(look: () => Promise<T>) => waitFor(look, { timeoutMs: PATIENCE_MS });

/** Does what the real provisioner's helper pod does, and returns its log: its context, and what mkdir said. */
async function provision(name: string) {
  const container = {
    name,
    image: 'docker.io/library/busybox:1.37',
    command: ['sh', '-c', `cat /proc/self/attr/current; mkdir -m 0777 /volumes/${name} && echo made`],
    volumeMounts: [{ name: 'volumes', mountPath: '/volumes' }],
  };
  const volumes = [{ name: 'volumes', hostPath: { path: VOLUMES, type: 'DirectoryOrCreate' } }];
  const shop = workspace(server, 'shop');
  await shop.apply('v1', 'Pod', name, { nodeName: 'worker', restartPolicy: 'Never', containers: [container], volumes });
  return patiently(async () => /.*(made|denied)/s.exec(await shop.kubectl(['logs', name]))?.[0]);
}

const test = useSteps();

test.step('a worker joins offline with another data directory, and a confined pod can create a volume', async () => {
  const { findings, stderr } = await succeed(vm, JOIN, joining);
  expect(findings).toContainEqual(
    expect.objectContaining({ id: 'host.selinux', message: expect.stringMatching(/enforcing/) }),
  );
  expect(stderr).not.toContain('may be denied');
  expect(await provision('first')).toMatch(/:container_t:s0:c.*made/s);
  const paths = [BINARY, '/srv/k3s/agent/images/', '/srv/k3s/data', '/srv/k3s/photos'];
  expect(await Promise.all(paths.map(typeOf))).toEqual([
    'container_runtime_exec_t',
    'container_var_lib_t',
    'container_var_lib_t',
    'var_t',
  ]);
  expect(changed(await succeed(vm, JOIN, joining))).toEqual([]);
});

test('without the labels, as an earlier Slipway left it, the pod is denied, and an upgrade fixes that', async () => {
  await vm.must(`printf '${THEIR_RULE}' >${RULES}; restorecon -RF ${VOLUMES}; chcon -t bin_t ${BINARY}`);
  expect(await provision('second')).toContain('denied');
  await succeed(server, ['upgrade', '--kubernetes-version', NEW, '--no-backup', ...PATIENT]);
  expect((await succeed(vm, ['upgrade', ...PATIENT])).k3s).toEqual({ from: OLD, to: NEW });
  expect(await typeOf(BINARY)).toBe('container_runtime_exec_t');
  expect(await provision('third')).toContain('made');
});

test.step("an uninstall removes its rules, and keeps the user's rule and policy package", async () => {
  const { keeps } = await succeed(vm, ['uninstall', '--force', '--uninstall-k3s', ...PATIENT]);
  expect(keeps).toContain('the package k3s-selinux');
  expect(await vm.read(RULES)).toBe(THEIR_RULE);
  expect(await vm.exists('/usr/share/selinux/packages/k3s.pp')).toBe(true);
});

test('a restored server labels the volumes of a host that had no SELinux, and a confined pod writes to them', async () => {
  await server.destroy();
  await succeed(vm, ['restore', '/mnt/stick/backup.tar.gz', ...PATIENT], old);
  expect(await typeOf(BINARY)).toBe('container_runtime_exec_t');
  expect(await vm.must(`find ${VOLUMES} -printf '%Z\\n' | cut -d: -f3 | sort -u`)).toBe('container_file_t\n');
  const write = 'cat /proc/self/attr/current; touch /data/new';
  expect(await patiently(() => workspace(vm, 'shop').kubectl(['exec', 'orders', '--', 'sh', '-ec', write]))).toContain(
    ':container_t:',
  );
});
