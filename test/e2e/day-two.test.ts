import { readFile } from 'node:fs/promises';
import { describe, expect } from 'vitest';
import { hasGo, kineProgram } from '../lab/build/go-programs.ts';
import { fullRun, type Host, type Lab, useLab, waitFor } from '../lab/index.ts';
import { KINE } from '../lab/k3s/datastore.ts';
import { installK3s } from '../lab/k3s/install.ts';
import { K3S_VERSIONS } from '../lab/k3s/launcher.ts';
import { settings } from '../lab/settings.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';
import { DIGEST, workspace } from './support/volumes.ts';

const [NEW, OLD] = K3S_VERSIONS;
const IMAGE = 'ghcr.io/pipeopshq/pipeops-k8-agent';
const DATA = '/var/lib/rancher/k3s';
/** No variable at all: what counts is what was remembered. */
const bare = { env: Object.fromEntries(Object.keys(settings).map((name) => [name, undefined])) };

const theAgent = (lab: Lab) =>
  waitFor(async () => {
    const connected = await lab.pipeops.connected();
    return connected.length === 1 && connected[0];
  });
const refusal = async (host: Host, args: string[], options = bare) => {
  const { code, error, steps, stderr } = await slipwayJson(host, args, options);
  expect(changed({ steps }), stderr).toEqual([]);
  return [code, error?.code];
};
const serverToken = async (host: Host) => (await host.read(`${DATA}/server/token`)).trim();

async function carry(from: Host, to: Host, path: string) {
  await to.write(path, Buffer.from(await from.must(['base64', path]), 'base64'), { mode: 0o600 });
}

/** Kills a run while `state`, a shell test, holds with the run frozen. One that got past it is undone and run again. */
async function killWhile(host: Host, args: string[], state: string, undo = 'true') {
  for (let tries = 0; tries < 5; tries++) {
    const running = host.spawnSlipway(args, { ...bare, input: '' });
    // The run yields to the watcher, however busy the machine is.
    const { code } = await host.run(`pid=${await running.pid()}; renice -n 10 $(ls /proc/$pid/task) || true
      holds() { ${state}; }
      until holds; do kill -0 $pid; read -rt 0.005 <> <(:) || true; done
      kill -STOP $pid
      while grep -q '^State:.[RSD]' /proc/$pid/task/*/status; do :; done
      if holds; then kill -KILL $pid; else kill -CONT $pid; false; fi`);
    const ended = await running.done;
    if (code === 0) return;
    expect(ended.code, running.text).toBe(0);
    await host.must(undo);
  }
  throw new Error(`slipway ${args.join(' ')} was never caught while: ${state}`);
}
const there = (pattern: string) => `compgen -G "${pattern}"`;
const K3S_DOWN = '! systemctl is-active --quiet k3s';

async function diagnose(host: Host, options = {}) {
  const result = await succeed(host, ['diagnostics', '--output', '/tmp/report.tar.gz', '--force'], {
    ...bare,
    ...options,
  });
  return {
    ...result,
    text: await host.must('tar -xzOf /tmp/report.tar.gz'),
    files: result.diagnostics.files.join('\n'),
  };
}

/** It takes minutes to build. */
const onKine = fullRun && hasGo;

async function giveKine(host: Host) {
  if (onKine) await host.write(KINE, await readFile(await kineProgram()), { mode: 0o755 });
}

describe('one server, from its install to its restore on another host', () => {
  let server: Host;
  let fresh: Host;
  let bytes: string;
  const lab = useLab(async (lab) => {
    server = await lab.host('first');
    await giveKine(server);
    await server.write('/root/k3s.yaml', 'service-node-port-range: 20000-20100\n');
    const options = [
      '--pod-cidr=10.50.0.0/16',
      '--no-ingress',
      '--cluster-name=shop',
      '--distro-config=/root/k3s.yaml',
    ];
    await succeed(server, ['install', '--yes', '--kubernetes-version', OLD, ...options]);
    bytes = await workspace(server, 'shop').fill('orders');
  });
  const runningImage = () =>
    server.kubectl([
      '-n',
      'pipeops-system',
      'get',
      'pods',
      '-lapp.kubernetes.io/component=agent',
      '-ojsonpath={..imageID}',
    ]);

  const test = useSteps();

  test.step('an upgrade with no options keeps the settings, and restarts nothing', async () => {
    const before = await theAgent(lab);
    const result = await succeed(server, ['update'], bare);
    expect(result).toMatchObject({
      changed: false,
      settings: { podCidr: '10.50.0.0/16', ingress: false, clusterName: 'shop' },
    });
    expect(changed(result)).toEqual(['agent.image']);
    expect(await theAgent(lab)).toEqual(before);
  });

  test('a downgrade and a skipped minor version are refused', async () => {
    expect(await refusal(server, ['upgrade', '--kubernetes-version=v1.32.9'])).toEqual([64, 'upgrade-downgrade']);
    expect(await refusal(server, ['upgrade', '--kubernetes-version=v1.35.0'])).toEqual([64, 'upgrade-skips-minor']);
  });

  test('a broken build of latest is rolled back by digest, and a working one is rolled out', async () => {
    const [working, { cluster_id }] = [lab.registry.digest(`${IMAGE}:latest`), await theAgent(lab)];
    lab.registry.tag('docker.io/library/busybox:1.37', `${IMAGE}:latest`);
    const failed = await slipwayJson(server, ['upgrade', '--no-backup'], bare);
    expect(failed.error?.message, failed.stderr).toContain('the agent has registered again');
    expect(await runningImage()).toContain(working);
    expect(changed(await succeed(server, ['install'], bare))).not.toContain('agent.deploy');

    const next = lab.registry.tag(`${IMAGE}:main-90d1e8e`, `${IMAGE}:latest`);
    const result = await succeed(server, ['upgrade', '-f', '--no-backup'], bare);
    expect(result.stderr).toContain(`${working.slice(0, 19)} -> ${next.slice(0, 19)}`);
    expect(await runningImage()).toContain(next);
    expect(await theAgent(lab)).toMatchObject({ cluster_id, mode: 'resume' });
  });

  test("the vendor's flags and variables name the image", async () => {
    const imageFor = async (args: string[], env = {}) =>
      (await succeed(server, ['upgrade', '--dry-run', ...args], { env: { ...bare.env, ...env } })).settings.agentImage;
    expect(await imageFor(['-v', '1.2', '-n', 'pipeops-system', '-f'])).toBe(`${IMAGE}:1.2`);
    expect(await imageFor([], { VERSION: '1.3', AGENT_IMAGE: 'example.com:5000/agent' })).toBe(
      'example.com:5000/agent:1.3',
    );
  });

  test.step('1.33 is upgraded to 1.34 under a running pod, although the first run is killed, and a worker follows', async () => {
    const worker = fullRun ? await lab.host('worker') : undefined;
    const env = { K3S_URL: `https://${server.address}:6443`, K3S_TOKEN: await serverToken(server) };
    if (worker) {
      await installK3s(worker, { version: OLD, env });
      await waitFor(() => server.kubectl(['wait', '--for=condition=Ready', 'node/worker']));
      expect(await refusal(worker, ['upgrade'], {})).toEqual([64, 'upgrade-out-of-order']);
    }
    const container = () =>
      server.kubectl(['-n', 'shop', 'get', 'pod/orders', '-ojsonpath={..containerID} {..restartCount}']);
    const configuration = () => server.must('cat /etc/rancher/k3s/config.yaml.d/*');
    const before = [await container(), await configuration()];

    const command = ['upgrade', '--kubernetes-version', NEW];
    const first = server.spawnSlipway(command, { ...bare, input: '' });
    await waitFor(async () => first.exited || (await server.must('k3s --version')).includes(NEW));
    expect(first.stderr).toContain(`${OLD} -> ${NEW}`);
    if (!first.exited) await first.signal('SIGKILL');
    await first.done;
    await succeed(server, command, bare);

    expect(await server.kubectl(['get', 'node/first'])).toContain(NEW);
    expect([await container(), await configuration()]).toEqual(before);
    const [backup] = (await server.must(`ls /var/lib/slipway/clusters/k3s/before-upgrade-${OLD}-*.tar.gz`)).split('\n');
    expect(JSON.parse(await server.must(`tar -xzOf ${backup} backup.json`)).k3s.version).toBe(OLD);
    if (!worker) return;
    expect((await succeed(worker, ['upgrade', '--yes'])).k3s).toEqual({ from: OLD, to: NEW });
    expect(await server.kubectl(['get', 'node/worker'])).toContain(NEW);
    await worker.destroy();
    await server.kubectl(['delete', 'node/worker']);
  });

  test("diagnostics gathers the host and the cluster for a user with sudo, and none of the cluster's secrets", async () => {
    // A secret that nothing but the cluster knows, in the log of a pod whose logs are taken.
    const system = workspace(server, 'kube-system');
    await system.kubectl(['create', 'secret', 'generic', 'planted', '--from-literal=pass=planted-in-a-secret']);
    const command = ['sh', '-c', `echo leaked planted-in-a-secret ${settings.PIPEOPS_TOKEN}`];
    const containers = [{ name: 'main', image: 'docker.io/library/busybox:1.37', command }];
    await system.apply('v1', 'Pod', 'leaky', { restartPolicy: 'Never', containers });
    await waitFor(async () => (await system.kubectl(['logs', 'leaky'])).includes('leaked'));

    const { text, files } = await diagnose(server, { user: 'dev' });
    for (const name of [
      'summary.json',
      'host.json',
      'k3s/journal.log',
      'slipway/slipway-renew.log',
      'nodes.json',
      'pods.json',
      'events.log',
      'helm-releases.json',
      'logs/pipeops-system/',
    ])
      expect(files).toContain(name);
    expect(text).toContain('leaked [redacted] [redacted]');
    for (const secret of [settings.PIPEOPS_TOKEN, 'planted-in-a-secret', (await serverToken(server)).split(':').at(-1)])
      expect(text).not.toContain(secret);
    expect(await server.must('stat -c "%U %a" /tmp/report.tar.gz')).toBe('dev 600\n');
  });

  test.step('a killed backup leaves no file that looks complete, and the same command then succeeds', async () => {
    const command = ['backup', '--with-volumes', '--output', '/root/backup.tar.gz'];
    // Enough bytes that each stage lasts.
    await server.must('head -c 30M /dev/urandom >/var/lib/slipway/volumes/k3s/ballast');
    const undo = 'rm /root/backup.tar.gz';
    await killWhile(server, command, there('/var/cache/slipway/backing-up/0.tar'), undo);
    // Written to its end, and being read back.
    await killWhile(server, command, 'ls -l /proc/$pid/fd | grep -q "^lr-.*/root/backup"', undo);
    expect(await server.exists('/root/backup.tar.gz')).toBe(false);

    await succeed(server, command, bare);
    expect(await server.must('ls -d /root/backup* /var/cache/slipway/back* || true')).toBe('/root/backup.tar.gz\n');
    expect(await waitFor(() => workspace(server, 'shop').inPod('orders', DIGEST))).toBe(bytes);
  });

  test.runIf(fullRun)('a partial backup is refused, and the next backup to that directory removes it', async () => {
    await server.must('mkdir /root/nightly; touch /root/nightly/slipway-backup-of-another-host.tar.gz.partial');
    const command = ['backup', '--with-volumes', '--output', '/root/nightly'];
    await killWhile(server, command, there('/root/nightly/slipway-backup-2*.partial'), 'rm /root/nightly/*.gz');
    const half = (await server.must('ls /root/nightly/slipway-backup-2*')).trim();
    expect(await refusal(server, ['restore', half, '--force'])).toEqual([64, 'archive-damaged']);
    const { backup } = await succeed(server, command, bare);
    expect(await server.must('ls /root/nightly/*')).toBe(
      `${backup.path}\n/root/nightly/slipway-backup-of-another-host.tar.gz.partial\n`,
    );
    await waitFor(() => workspace(server, 'shop').inPod('orders', DIGEST));
  });

  test('a restore on the same host, though killed, undoes later changes and keeps what it replaced', async () => {
    expect(await server.must('stat -c %a /root/backup.tar.gz')).toBe('600\n');
    expect(await refusal(server, ['backup', '-o', '/root/backup.tar.gz'])).toEqual([64, 'bad-output']);
    await server.kubectl(['create', 'configmap', 'later']);
    await server.must('echo later | tee /var/lib/slipway/volumes/k3s/*_orders/private/file');

    expect(await refusal(server, ['restore', '/root/backup.tar.gz'])).toEqual([1, 'not-confirmed']);
    const command = ['restore', '/root/backup.tar.gz', '--force'];
    // The host's datastore has been moved aside, and k3s has not come up on the backup's.
    await killWhile(server, command, `${there(`${DATA}/server/before-restore-*/db/*`)} && ${K3S_DOWN}`);
    if (fullRun)
      await killWhile(server, command, `${there('/var/lib/slipway/volumes/k3s/before-restore-*/*')} && ${K3S_DOWN}`);
    await succeed(server, command, bare);
    await server.must(`grep -rqa /registry/configmaps/default/later ${DATA}/server/before-restore-*/db`);
    expect(await server.kubectl(['get', 'configmaps'])).not.toContain('later');
    expect(await waitFor(() => workspace(server, 'shop').inPod('orders', DIGEST))).toBe(bytes);
    await server.must('grep -qx later /var/lib/slipway/volumes/k3s/before-restore-*/*_orders/private/file');
  });

  test('diagnostics of a dead cluster compares the recorded address with the present one', async () => {
    const device = (await server.must(`ip -o address show to ${server.address}`)).split(/\s+/)[1];
    await server.must(`k3s-killall.sh; ip address flush dev ${device}; ip address add 10.77.0.209/24 dev ${device}`);
    const { findings, files } = await diagnose(server);
    expect(findings[0]).toMatchObject({
      level: 'fail',
      message: expect.stringMatching(`${server.address}.*10.77.0.209`),
    });
    expect(files).toContain('k3s/journal.log');
  });

  test.step('a fresh host refuses a damaged backup and another token, and becomes the same cluster, though killed', async () => {
    const { agent_id, cluster_id } = (await lab.pipeops.registrations()).at(-1);
    const token = await serverToken(server);
    fresh = await lab.host('second');
    await giveKine(fresh);
    await carry(server, fresh, '/root/backup.tar.gz');
    await server.destroy();

    const { findings } = await diagnose(fresh);
    expect(findings).toMatchObject([{ id: 'cluster', level: 'skip' }]);
    await fresh.must('head -c -2000 backup.tar.gz >cut.tar.gz');
    expect(await refusal(fresh, ['restore', 'cut.tar.gz'])).toEqual([64, 'archive-damaged']);
    const withOther = { env: { ...bare.env, K3S_TOKEN: 'the-token-of-another-cluster' } };
    expect(await refusal(fresh, ['restore', 'backup.tar.gz'], withOther)).toEqual([64, 'backup-token-mismatch']);
    await fresh.must('! ls -d /var/lib/slipway /var/cache/slipway /var/lib/rancher /etc/rancher | grep .');

    // A fresh host needs no --force, and so neither does the rerun, though it finds a k3s.
    const beforeItsStart = `${there(`${DATA}/server/token`)} && ${K3S_DOWN}`;
    const undo = `${fresh.slipwayPath} uninstall --force --uninstall-k3s`;
    await killWhile(fresh, ['restore', 'backup.tar.gz'], beforeItsStart, undo);
    await succeed(fresh, ['restore', 'backup.tar.gz'], bare);
    expect(await refusal(fresh, ['restore', 'backup.tar.gz'])).toEqual([1, 'not-confirmed']);
    expect(await serverToken(fresh)).toBe(token);
    expect(await fresh.kubectl(['get', 'nodes', '-owide', '--no-headers'])).toMatch(
      new RegExp(`^first +Ready .* ${fresh.address} .*\n$`),
    );
    expect(await waitFor(() => workspace(fresh, 'shop').inPod('orders', DIGEST))).toBe(bytes);
    await waitFor(async () =>
      (await lab.pipeops.connected()).some((agent) => agent.cluster_id === cluster_id && agent.agent_id === agent_id),
    );
    expect(await fresh.must('cat /etc/rancher/k3s/config.yaml.d/*')).toMatch(
      /20000-20100[\s\S]*10\.50\.0\.0\/16[\s\S]*traefik/,
    );
    expect(changed(await succeed(fresh, ['install'], bare))).toEqual([]);
  });

  test('a backup of a running server stops nothing, and its restore creates missing volumes empty', async () => {
    const shop = workspace(fresh, 'shop');
    const pid = () => fresh.must('systemctl show --property MainPID k3s');
    const before = await pid();
    await shop.kubectl(['create', 'configmap', 'just-written']);
    expect((await succeed(fresh, ['backup', '-o', 'live.tar.gz'], bare)).backup.datastore).toBe('sqlite');
    expect(await pid()).toBe(before);
    const { verified } = await succeed(fresh, ['backup', 'verify', 'live.tar.gz'], bare);
    expect(verified.datastore).toBe('sqlite');
    if (onKine)
      expect(await fresh.must('tar -xzOf live.tar.gz k3s/datastore/state.db | head -c 15')).toBe('SQLite format 3');
    await shop.kubectl(['delete', 'configmap', 'just-written']);
    await fresh.must('k3s-killall.sh; rm -r /var/lib/slipway/volumes/k3s/*_orders');

    const { stderr } = await succeed(fresh, ['restore', 'live.tar.gz', '--force'], bare);
    expect(await shop.kubectl(['get', 'configmaps'])).toContain('just-written');
    expect(await shop.kubectl(['get', 'pv', '-ojsonpath={..local.path}'])).toMatch(/_shop_orders$/);
    expect(stderr).toMatch(/empty.*shop\/orders/);
    expect(await waitFor(() => shop.inPod('orders', 'ls -A /data; stat -c %a /data'))).toBe('777\n');
  });
});

describe.runIf(fullRun)('etcd, and a cluster that is not on this host', () => {
  const CONFIG = '/etc/rancher/k3s/config.yaml';
  const TAINT = 'dedicated=shop:PreferNoSchedule';
  let [one, two]: Host[] = [];
  const lab = useLab(async (lab) => {
    [one, two] = await Promise.all([lab.host('one'), lab.host('two')]);
    await one.write(CONFIG, 'etcd-snapshot-dir: /srv/snapshots\netcd-snapshot-compress: true\netcd-s3: true\n');
    await succeed(one, ['install', '--yes', '--cluster-init', `--node-taint=${TAINT}`]);
  });

  const test = useSteps();

  test.step('a snapshot restores on the same host, is refused over another cluster, and restores on a fresh host', async () => {
    const { cluster_id } = await theAgent(lab);
    await one.kubectl(['create', 'configmap', 'saved']);
    expect((await succeed(one, ['backup', '-o', 'etcd.tar.gz'], bare)).backup.datastore).toBe('etcd');
    expect((await one.slipway(['backup', 'verify', 'etcd.tar.gz'])).stdout).toContain("etcd's own checksum");
    await one.kubectl(['delete', 'configmap', 'saved']);
    await succeed(one, ['restore', 'etcd.tar.gz', '-f'], bare);
    expect(await one.kubectl(['get', 'configmaps'])).toContain('saved');
    await carry(one, two, '/root/etcd.tar.gz');
    await one.must('k3s-killall.sh');

    await succeed(two, ['install', '--yes', '--no-agent']);
    expect(await refusal(two, ['restore', 'etcd.tar.gz', '-f'])).toEqual([64, 'backup-token-mismatch']);
    await succeed(two, ['uninstall', '-f', '-k']);
    // The backup's options, its settings and this file all have the taint, and k3s refuses to be given it twice.
    await two.write(CONFIG, `node-taint: [${TAINT}]\ntls-san: [two.example.test]\n`);
    await succeed(two, ['restore', 'etcd.tar.gz', '--yes'], bare);
    const node = () => two.kubectl(['get', 'node/one', '-ojsonpath={.metadata.annotations}']);
    await waitFor(async () => (await node()).includes('two.example.test'));
    expect(await node()).toContain('/srv/snapshots');
    expect(await two.kubectl(['get', 'configmaps'])).toContain('saved');
    expect(await theAgent(lab)).toMatchObject({ cluster_id });
  });

  test("a backup from another machine has the agent's settings and identity but no token, and restores the agent", async () => {
    const { cluster_id } = await theAgent(lab);
    const laptop = await lab.host('laptop');
    const kubeconfig = (await two.read('/etc/rancher/k3s/k3s.yaml')).replace('127.0.0.1', two.address);
    await laptop.write('/home/guest/.kube/config', kubeconfig, { user: 'guest' });
    const asGuest = (args: string[]) => succeed(laptop, [...args, '--cluster-type=existing'], { user: 'guest' });
    expect((await asGuest(['upgrade', '-v', 'main-90d1e8e'])).backup).toMatch(/before-upgrade-\d{8}-\d{6}\.tar\.gz$/);
    await asGuest(['backup', '-o', 'agent.tar.gz']);
    expect(await laptop.must('zcat /home/guest/agent.tar.gz')).not.toContain(settings.PIPEOPS_TOKEN);
    await asGuest(['uninstall', '-f']);
    expect((await asGuest(['restore', 'agent.tar.gz'])).agent.clusterId).toBe(cluster_id);

    await two.stop();
    const { diagnostics } = await asGuest(['diagnostics', '--timeout=5s']);
    expect(Object.keys(diagnostics.missing)).toContain('cluster');
  });
});
