// Pins the order of each command's steps, and the fields of its --json document, in the files under plans/.
import { describe, expect, test } from 'vitest';
import { PINNED } from '../../src/download/versions.ts';
import { pushAgentChart } from '../lab/agent/chart.ts';
import { fullRun, type Host, imageArchive, type RunOptions, useLab } from '../lab/index.ts';
import { K3S_VERSIONS } from '../lab/k3s/launcher.ts';
import { shadow } from './preflight/checking.ts';
import { allowSsh, writeFleet } from './support/fleet.ts';
import { DEFAULTS } from './support/monitoring.ts';
import { slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';
import { workspace } from './support/volumes.ts';

const [NEW, OLD] = K3S_VERSIONS;
const RECIPE = JSON.stringify({
  format: 1,
  name: 'demo',
  steps: ['first', 'second'].map((name) => ({
    apply: { namespace: 'demo', objects: [{ apiVersion: 'v1', kind: 'ConfigMap', metadata: { name } }] },
  })),
});
/** Whether these are there depends on the machine that runs the lab. */
const MACHINE_DEPENDENT = /^(findings\[\]\.(?!id$|level$|message$)|host\.\w+[.[])/;

type Step = { id: string; needs: string[] };

/** A line for each step. An edge that other edges imply is left out, so that only a change of order shows. */
function orderOf(steps: Step[]) {
  const needsOf = (id: string) => [...new Set(steps.filter((step) => step.id === id).flatMap(({ needs }) => needs))];
  const earlierThan = (id: string) => {
    const earlier = new Set(needsOf(id));
    for (const each of earlier) for (const needed of needsOf(each)) earlier.add(needed);
    return earlier;
  };
  return steps.map(({ id, needs }) => {
    const direct = needs.filter((needed) => !needs.some((other) => earlierThan(other).has(needed)));
    return [id, '<-', ...[...new Set(direct)].sort()].join(' ');
  });
}

function pathsOf(value: unknown, path = ''): string[] {
  if (typeof value !== 'object' || value === null) return [path];
  const inner = Array.isArray(value)
    ? value.flatMap((each) => pathsOf(each, `${path}[]`))
    : Object.entries(value).flatMap(([key, each]) => pathsOf(each, path ? `${path}.${key}` : key));
  return inner.length > 0 ? inner : [Array.isArray(value) ? `${path}[]` : path];
}

/** Runs a command, which must succeed, and compares it with plans/NAME.txt. Returns its document. */
async function pin(name: string, host: Host, command: string, options?: RunOptions) {
  const { code, stderr, ...document } = await slipwayJson(host, command.split(' '), options);
  expect.soft(code, `${name}: ${stderr}`).toBe(0);
  if (code !== 0) return document;
  // A prefetch has a reason only if the rest of the run was faster, which depends on timing.
  const steps = document.steps.map(({ reason, ...step }) =>
    reason && !step.id.endsWith('.prefetch') ? { ...step, reason } : step,
  );
  const fields = new Set(pathsOf({ ...document, steps }).filter((path) => !MACHINE_DEPENDENT.test(path)));
  const lines = ['# Steps', ...orderOf(document.steps).sort(), '', '# Fields', ...[...fields].sort(), ''];
  await expect.soft(lines.join('\n'), name).toMatchFileSnapshot(`plans/${name}.txt`);
  return document;
}

const pinDryRun = (name: string, host: Host, command: string, options?: RunOptions) =>
  pin(name, host, `${command} --dry-run`, options);

const lab = useLab();

/** The machine's own limits would decide whether a plan has the step that raises them. */
async function newHost(name: string, options = {}) {
  const host = await lab.host(name, options);
  for (const limit of ['instances', 'watches'])
    await shadow(host, `/proc/sys/fs/inotify/max_user_${limit}`, '1048576\n');
  await host.write('/root/demo.yaml', RECIPE);
  return host;
}

async function carry(from: Host, to: Host, path: string) {
  await to.write(path, Buffer.from(await from.must(['base64', path]), 'base64'), { mode: 0o600 });
}

describe('hosts with no cluster', () => {
  test('a first install of k3s', async () => {
    const host = await newHost('empty');
    await pin('detect', host, 'detect');
    await pin('check', host, 'check');
    await pinDryRun('install-k3s', host, 'install', { env: DEFAULTS });
    await pinDryRun('install-k3s-no-agent', host, 'install --no-agent');
    await pinDryRun('install-k3s-helm', host, 'install --agent-via helm', { env: DEFAULTS });
    await pinDryRun('install-k3s-auto-install', host, 'install --auto-install', { env: DEFAULTS });
    await pinDryRun('install-k3s-app', host, 'install --app ./demo.yaml', { env: DEFAULTS });
    await pinDryRun('bundle-create', host, 'bundle create --output site.tar.gz', { env: DEFAULTS });
    await host.destroy();
  });

  test('a host that needs fixes', async () => {
    const host = await newHost('unfit', { defaultRoute: false });
    await host.must('rm /dev/kmsg; echo lxc >/run/systemd/container');
    await pinDryRun('check-fix', host, 'check --fix --yes');
    await pinDryRun('install-k3s-fixes', host, 'install --yes', { env: DEFAULTS });
    await host.destroy();
  });

  test('a host with Docker', async () => {
    const host = await newHost('docker', { docker: true });
    const asDev = { user: 'dev', env: DEFAULTS };
    await pinDryRun('install-kind', host, 'install --cluster-type kind', asDev);
    await pinDryRun('install-k3d', host, 'install --cluster-type k3d', asDev);
    await pinDryRun('install-minikube', host, 'install --cluster-type minikube', asDev);
    await pinDryRun('install-docker', host, 'install --agent-via docker');
    await pin('install-binary', host, 'install --agent-via binary');
    await pin('check-binary', host, 'check --agent-via binary');
    await pin('status-binary', host, 'status');
    await pinDryRun('upgrade-binary', host, 'upgrade --version main-90d1e8e');
    await pinDryRun('move-binary-to-docker', host, 'install --agent-via docker');
    await pinDryRun('move-binary-to-k3s', host, 'install --agent-via manifest --cluster-type k3s');
    await pin('uninstall-binary', host, 'uninstall --force');
    await host.destroy();
  });
});

describe('one k3s server, and a second host', () => {
  const env = { K3S_VERSION: undefined };
  let server: Host;
  let other: Host;

  const test = useSteps();

  test.step('install', async () => {
    const mounts = { '/opt/image.tar': await imageArchive('docker.io/library/busybox:1.37') };
    [server, other] = await Promise.all([newHost('server', { mounts }), newHost('other')]);
    await pin('install-k3s-done', server, `install --yes --kubernetes-version ${OLD}`, { env });
    await pinDryRun('install-k3s-again', server, 'install --monitoring', { env });
    await pinDryRun('move-manifest-to-helm', server, 'install --agent-via helm', { env });
    await pinDryRun('move-k3s-to-binary', server, 'install --agent-via binary', { env });
  });

  test.step('the commands that only read, or change little', async () => {
    await pin('check-installed', server, 'check', { env });
    await pin('status', server, 'status');
    await pin('diagnostics', server, 'diagnostics --output report.tar.gz');
    await pin('image-import', server, 'image import /opt/image.tar');
    await pinDryRun('verify-node', server, 'verify-node');
  });

  test.step('joining', async () => {
    const { join } = await pin('cluster-info', server, 'cluster-info');
    await pinDryRun('join-worker', other, 'join-worker', {
      env: { ...env, K3S_URL: join.server, K3S_TOKEN: join.token },
    });
    const { tokens } = await pin('token-list', server, 'token list');
    await pin('token-revoke', server, `token revoke ${tokens[0].id}`);
  });

  test.step('apps', async () => {
    await pin('app-install', server, 'app install ./demo.yaml');
    await pin('app-uninstall', server, 'app uninstall demo --force');
  });

  test('upgrade', async () => {
    await pinDryRun('upgrade-nothing', server, 'upgrade', { env });
    await pinDryRun('upgrade-agent', server, 'upgrade --version main-90d1e8e', { env });
    await pinDryRun('upgrade-monitoring', server, 'upgrade --monitoring', { env });
    await pinDryRun('upgrade-k3s', server, `upgrade --kubernetes-version ${NEW}`);
    await pinDryRun('upgrade-k3s-no-backup', server, `upgrade --kubernetes-version ${NEW} --no-backup`);
    await pinDryRun('upgrade-k3s-only', server, `upgrade --kubernetes-version ${NEW} --k3s-only`);
  });

  test('from another machine', async () => {
    const kubeconfig = (await server.read('/etc/rancher/k3s/k3s.yaml')).replace('127.0.0.1', server.address);
    await other.write('/home/guest/server.yaml', kubeconfig, { user: 'guest', mode: 0o600 });
    const asGuest = { user: 'guest', env };
    await pinDryRun('install-remote', other, 'install --kubeconfig server.yaml', asGuest);
    await pinDryRun('upgrade-remote', other, 'upgrade --kubeconfig server.yaml --version main-90d1e8e', asGuest);
    await pinDryRun('uninstall-remote', other, 'uninstall --kubeconfig server.yaml', asGuest);
  });

  test.step('backup and restore', async () => {
    await workspace(server, 'shop').fill('orders');
    await pinDryRun('backup-with-volumes', server, 'backup --with-volumes');
    await pin('backup', server, 'backup --output /root/backup.tar.gz');
    await carry(server, other, '/root/backup.tar.gz');
    await pinDryRun('restore-same-host', server, 'restore backup.tar.gz');
    await pinDryRun('restore-fresh-host', other, 'restore backup.tar.gz');
  });

  test.step('uninstall, and the data that it keeps', async () => {
    await pinDryRun('uninstall', server, 'uninstall');
    await pinDryRun('uninstall-keep-data', server, 'uninstall --keep-data');
    await pinDryRun('uninstall-k3s', server, 'uninstall -k');
    await pin('uninstall-k3s-keep-data', server, 'uninstall -k --keep-data --force');
    await pinDryRun('install-k3s-kept-data', server, 'install --monitoring', { env });
    await pinDryRun('install-k3s-fresh', server, 'install --fresh', { env });
    await pin('data-list', server, 'data list');
    await pin('data-purge', server, 'data purge --force');
  });

  test('a fleet', async () => {
    await allowSsh(other, [server]);
    await other.write('/root/.ssh/config', `Host first\n  HostName ${server.address}\n`);
    await writeFleet(other, { servers: ['first'] });
    await pinDryRun('fleet-apply', other, 'fleet apply');
    await Promise.all([server.destroy(), other.destroy()]);
  });
});

describe.runIf(fullRun)('the cases that need more clusters, or a real run', () => {
  test('a cluster that Slipway did not create', async () => {
    const { host, kubeconfigText } = await lab.cluster('theirs');
    await pinDryRun('install-their-k3s', host, 'install', { env: DEFAULTS });
    await pinDryRun('uninstall-their-k3s', host, 'uninstall -k');
    await pushAgentChart(host, PINNED.agent.slice(1));

    const laptop = await newHost('laptop');
    await laptop.write('/home/guest/.kube/config', kubeconfigText, { user: 'guest', mode: 0o600 });
    const asGuest = { user: 'guest', env: { K3S_VERSION: undefined } };
    await pin('check-existing', laptop, 'check --context default', asGuest);
    await pinDryRun('install-existing', laptop, 'install --context default --monitoring --ingress', asGuest);
    await pin('install-existing-done', laptop, 'install --context default --monitoring --agent-via helm', asGuest);
    await pin('status-existing', laptop, 'status', asGuest);
    await pinDryRun('move-helm-to-manifest', laptop, 'install --agent-via manifest', asGuest);
    await pinDryRun('upgrade-existing', laptop, 'upgrade --version main-90d1e8e', asGuest);
    await pin('backup-existing', laptop, 'backup --output agent.tar.gz', asGuest);
    await pinDryRun('restore-existing', laptop, 'restore agent.tar.gz', asGuest);
    await pinDryRun('uninstall-existing-keep-data', laptop, 'uninstall --keep-data', asGuest);
    await pin('uninstall-existing', laptop, 'uninstall --force', asGuest);
    await Promise.all([host.destroy(), laptop.destroy()]);
  });

  test('a bundle, and real runs of upgrade and restore', async () => {
    const host = await newHost('offline');
    await pin('bundle-create-done', host, 'bundle create --output site.tar.gz');
    await pinDryRun('install-k3s-bundle', host, 'install --bundle site.tar.gz');
    const env = { K3S_VERSION: undefined };
    await succeed(host, ['install', '--yes', '--kubernetes-version', OLD], { env });
    await pinDryRun('upgrade-bundle', host, 'upgrade --bundle site.tar.gz', { env });
    await pin('upgrade-k3s-done', host, `upgrade --kubernetes-version ${NEW} --version main-90d1e8e`);
    await pin('verify-node-done', host, 'verify-node');
    await workspace(host, 'shop').fill('orders');
    await succeed(host, ['backup', '--with-volumes', '--output', 'backup.tar.gz']);
    await pin('restore-done', host, 'restore backup.tar.gz --force');
    await host.destroy();
  });

  test('a fleet on etcd, and hosts that join it', async () => {
    const [control, first, second] = await Promise.all(['control', 'first', 'second'].map((name) => newHost(name)));
    await allowSsh(control, [first, second]);
    const aliases = [first, second].map(({ name, address }) => `Host ${name}\n  HostName ${address}\n`);
    await control.write('/root/.ssh/config', aliases.join(''));
    await writeFleet(control, { servers: ['first'], workers: ['second'] });
    await pin('fleet-apply-done', control, 'fleet apply --yes');
    await pin('install-k3s-to-etcd', first, 'install --yes --cluster-init');
    const token = (await first.read('/var/lib/rancher/k3s/server/token')).trim();
    const env = { K3S_URL: `https://${first.address}:6443`, K3S_TOKEN: token };
    await pinDryRun('join-server', control, 'join-server', { env });
    await pinDryRun('upgrade-worker', second, 'upgrade');
    await pinDryRun('uninstall-worker', second, 'uninstall -k');
    await pinDryRun('fleet-reset-keep-data', control, 'fleet reset --keep-data');
    await pin('join-worker-done', control, 'join-worker --yes', { env });
    await succeed(control, ['uninstall', '-k', '--force']);
    await pin('fleet-reset', control, 'fleet reset --force');
  });
});
