// A server with a worker, and a laptop with two kind clusters.
// contract.test.ts has the short cases, for every distribution.
import { describe, expect, test } from 'vitest';
import { parse } from 'yaml';
import { fullRun, type Host, imageArchive, useLab, waitFor } from '../lab/index.ts';
import { podWithClaim } from '../lab/workloads.ts';
import { allowSsh } from './support/fleet.ts';
import { NAMESPACE, STACK } from './support/monitoring.ts';
import { nodesOf } from './support/nodes.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const dev = { user: 'dev' };
const BUSYBOX = 'docker.io/library/busybox:1.37';
const commandIn = (advice: string) => /`(.+?)`/.exec(advice)[1];

describe.runIf(fullRun)('k3s', () => {
  let server: Host;
  let other: Host;
  let join: { server: string; token: string };
  const lab = useLab(async (lab) => {
    [server, other] = await Promise.all([lab.host('server'), lab.host('other')]);
    ({ join } = await succeed(server, ['install', '--yes', '--cluster-type', 'k3s', '--name', 'web'], dev));
  });
  const shell = (line: string, user = 'dev') =>
    server.run(`PATH=/opt/lab/dist:$PATH; ${line}`, { user, env: lab.settings });
  const codeOf = async (host: Host, args: string[], options = dev) =>
    (await slipwayJson(host, args, options)).error?.code;

  const test = useSteps();

  test('--name names and selects the cluster, and never creates a second one', async () => {
    expect.soft(await lab.pipeops.connected()).toMatchObject([{ name: 'web' }]);
    expect.soft((await succeed(server, ['list'], dev)).clusters).toMatchObject([{ name: 'web', state: 'running' }]);
    expect.soft(changed(await succeed(server, ['install', '--name', 'k3s'], dev))).toEqual([]);
    expect.soft((await shell('slipway --name web kubectl get nodes -o name')).stdout).toBe('node/server\n');
    for (const command of ['install', 'stop', 'uninstall'])
      expect.soft(await codeOf(server, [command, '--name', 'second', '--yes']), command).toBe('cluster-unknown');
    expect.soft(await shell('slipway --name second kubectl get nodes')).toMatchObject({ code: 64, stdout: '' });
  });

  test.step('kubectl and helm run as the user, with their pipes, umask and terminal', async () => {
    const plugin = '#!/bin/sh\nid -un; umask; [ -t 0 ] && echo terminal; printf "[%s]" "$@"; exit 7\n';
    await server.write('/usr/local/bin/kubectl-probe', plugin, { mode: 0o755 });
    const probe = await shell(`umask 027; slipway kubectl probe -o 'a b' '' --json -- --help`);
    expect.soft(probe).toMatchObject({ code: 7, stdout: 'dev\n0027\n[-o][a b][][--json][--][--help]', stderr: '' });
    expect.soft((await server.slipway(['kubectl', 'probe'], { ...dev, tty: true })).stdout).toContain('terminal');

    const piped = await shell(`slipway kubectl create configmap a --from-file=k=<(echo one)
      slipway kubectl get configmap a -o json | sed s/one/two/ | slipway kubectl replace -f -
      slipway kubectl get configmap a -o jsonpath={.data.k}; slipway helm list -A -o json`);
    expect.soft(piped.stdout, piped.stderr).toContain('two\n[]');
    expect.soft((await shell('slipway kubectl --help')).stdout).toContain('kubectl controls');
    expect.soft((await shell('sudo /opt/lab/dist/slipway kubectl probe')).stdout).toContain('root');
  });

  test('signals reach the child process, which exits when Slipway is killed', async () => {
    await server.write('/usr/local/bin/kubectl-linger', '#!/bin/sh\necho up; exec sleep 4242\n', { mode: 0o755 });
    for (const [signal, code] of [['SIGINT', 130], ['SIGTERM', 143], ['SIGKILL']] as const) {
      const watching = server.spawnSlipway(['kubectl', 'linger'], dev);
      await watching.waitForText('up');
      await watching.signal(signal);
      const result = await watching.done;
      if (code) expect.soft(result.code).toBe(code);
      await waitFor(async () => (await server.run(['pgrep', '-fx', 'sleep 4242'])).code === 1);
    }
  });

  test('a user with no context gets one through sudo, and one without sudo is told so', async () => {
    const without = await shell('mv .kube .kube.away; slipway kubectl get nodes -o name; slipway kubectl probe');
    await shell('rm -rf .kube; mv .kube.away .kube');
    expect.soft(without.stdout, without.stderr).toMatch(/^node\/server\ndev\n/);
    expect.soft((await shell('slipway kubectl get nodes', 'guest')).stderr).toContain('needs-root');
  });

  test('a kubeconfig works from another machine, and following its advice makes a host name work', async () => {
    const fromOther = async (text: string) => {
      await other.write('/root/copy', text);
      return other.kubectl(['--context', 'web', 'get', 'nodes', '-o', 'name'], { kubeconfig: '/root/copy' });
    };
    const printed = await server.slipway(['kubeconfig'], dev);
    expect.soft(printed.stderr).toMatch(/expires on \d{4}-/);
    expect.soft(await fromOther(printed.stdout)).toBe('node/server\n');

    const byName = ['kubeconfig', '--address', 'server.hosts.lab.test', '-o', 'web.yaml'];
    const { error } = await slipwayJson(server, byName, dev);
    expect.soft([error?.code, await server.exists('/home/dev/web.yaml')]).toEqual(['address-not-covered', false]);
    const followed = await shell(commandIn(error.fix));
    expect(followed.code, followed.stderr).toBe(0);
    const written = await succeed(server, byName, dev);
    expect.soft(JSON.stringify(written)).not.toContain('key-data');
    expect.soft(await server.must('stat -c %U:%a /home/dev/web.yaml')).toBe('dev:600\n');
    const text = await server.read('/home/dev/web.yaml');
    expect.soft(parse(text).clusters[0].cluster.server).toBe('https://server.hosts.lab.test:6443');
    expect.soft(await fromOther(text)).toBe('node/server\n');

    expect.soft((await succeed(server, byName, dev)).changed).toBe(false);
    await server.write('/home/dev/web.yaml', 'mine', dev);
    expect
      .soft([await codeOf(server, byName), await server.read('/home/dev/web.yaml')])
      .toEqual(['bad-output', 'mine']);
    await succeed(server, [...byName, '--force'], dev);
    expect.soft(await server.must('stat -c %a /home/dev/web.yaml')).toBe('600\n');
    const remote = await other.slipway(['kubeconfig', '--kubeconfig', '/root/copy']);
    expect.soft(await fromOther(remote.stdout), remote.stderr).toBe('node/server\n');
    expect
      .soft(await codeOf(other, ['stop', '--kubeconfig', '/root/copy'], { user: 'root' }))
      .toBe('cluster-not-local');
  });

  test('dashboard forwards Grafana over SSH, avoids a port in use, and reconnects after the pod is replaced', async () => {
    expect.soft(await codeOf(server, ['dashboard'])).toBe('no-grafana');
    await succeed(server, ['install', '--monitoring', '--environment', 'dev'], dev);
    const kubectl = (...args: string[]) => server.kubectl(['-n', NAMESPACE, ...args]);
    const serve = 'echo grafana >/tmp/index.html; httpd -p 3000 -h /tmp </dev/null >/dev/null 2>&1';
    const startGrafana = () =>
      waitFor(() => kubectl('exec', `deploy/${STACK}-grafana`, '--', 'sh', '-c', `${serve}; echo`));
    await startGrafana();
    const password = atob(await kubectl('get', 'secret', 'grafana-admin', '-o', 'jsonpath={.data.admin-password}'));
    const listener = server.spawn([
      'node',
      '-e',
      `require('net').createServer().listen(3000, () => console.log('up'))`,
    ]);
    await listener.waitForText('up');
    expect.soft(await codeOf(server, ['dashboard', '--port', '3000'])).toBe('port-taken');

    await allowSsh(other, [server], 'dev');
    const overSsh = other.spawn(['ssh', '-tt', `dev@${server.address}`, 'sudo', server.slipwayPath, 'dashboard']);
    await overSsh.waitForText('Ctrl-C');
    expect.soft(overSsh.text).toContain(`Password: ${password}`);
    const tunnel = other.spawn(`exec ${/ssh -L .*/.exec(overSsh.text)[0]}`);
    const page = () => waitFor(() => other.must('curl -fsS --max-time 5 http://127.0.0.1:3001/'));
    expect.soft(await page()).toBe('grafana\n');
    expect.soft(await server.must("ss -Hltn 'sport = 3001' | awk '{print $4}'")).toBe('127.0.0.1:3001\n');
    await kubectl('delete', 'pod', (await kubectl('get', 'pods', '-o', 'name')).match(/pod\/(.*grafana.*)/)[1]);
    await startGrafana();
    expect.soft(await page()).toBe('grafana\n');
    overSsh.type('\x03');
    expect.soft((await overSsh.done).code).toBe(0);

    const asJson = server.spawnSlipway(['dashboard', '--json'], dev);
    await asJson.waitForText('\n}');
    expect.soft(JSON.parse(asJson.stdout).dashboard).toMatchObject({ user: 'admin', port: 3001 });
    expect.soft(asJson.text).not.toContain(password);
    await Promise.all([asJson, tunnel, listener].map((each) => each.signal('SIGTERM')));
    await succeed(server, ['install', '--no-monitoring', '--yes'], dev);
  });

  test.step('a worker stops and starts, and says what it cannot do', async () => {
    await succeed(other, ['join-worker', '--yes'], { env: { K3S_URL: join.server, K3S_TOKEN: join.token } });
    expect.soft(await codeOf(other, ['kubeconfig'])).toBe('not-a-server');
    expect.soft((await other.slipway(['kubectl', 'get', 'nodes'], dev)).stderr).toContain('not-a-server');
    expect.soft((await succeed(other, ['stop'], dev)).findings).toMatchObject([{ id: 'stop.drain' }]);
    expect.soft((await succeed(other, ['list'], dev)).clusters).toMatchObject([{ role: 'worker', state: 'stopped' }]);
    expect.soft((await slipwayJson(other, ['status'], dev)).error.fix).toContain('slipway start');
    await succeed(other, ['start'], dev);
    await succeed(other, ['status'], dev);
  });

  test('a server stays stopped after a reboot, and its pods shut down gracefully', async () => {
    const script = `trap 'sleep 1; echo graceful >/data/end; exit' TERM; httpd -p 8080; while :; do sleep 1 & wait; done`;
    await server.kubectl(['apply', '-f', '-'], { input: podWithClaim('db', { node: 'server', script }) });
    await server.kubectl(['wait', '--for=condition=Ready', '--timeout=240s', 'pod/db']);
    expect.soft(changed(await succeed(server, ['stop', '--dry-run'], dev))).toEqual([]);
    expect.soft((await succeed(server, ['stop'], dev)).findings).toMatchObject([{ id: 'stop.nodes' }]);
    expect.soft(await server.must('find /var/lib/slipway/volumes -name end -exec cat {} +')).toBe('graceful\n');
    expect.soft((await server.run(['pgrep', '-l', 'containerd|httpd'])).stdout).toBe('');
    await server.must('sync');
    await server.reboot();
    expect.soft((await server.run('systemctl is-active k3s')).stdout).toBe('inactive\n');
    expect.soft((await shell('slipway kubectl get nodes')).stderr).toContain('slipway start');

    const { error } = await slipwayJson(server, ['status'], dev);
    const started = await shell(commandIn(error.fix));
    expect(started.code, started.stderr).toBe(0);
    expect.soft(started.stderr).not.toContain('Warning');
    expect.soft(await server.must('systemctl is-enabled k3s')).toBe('enabled\n');
    expect.soft((await nodesOf(server)).server.ready).toBe(true);
  });

  test('stop and start are refused after an interrupted upgrade', async () => {
    const path = '/var/lib/slipway/receipts/k3s.json';
    const receipt = JSON.parse(await server.read(path));
    receipt.made.push({ kind: 'transaction', id: 'upgrade', scope: 'cluster', details: {} });
    await server.write(path, JSON.stringify(receipt), { mode: 0o600 });
    for (const command of ['stop', 'start']) expect.soft(await codeOf(server, [command])).toBe('transaction-open');
  });
});

describe.runIf(fullRun)('two kind clusters', () => {
  let laptop: Host;
  useLab(async (lab) => {
    laptop = await lab.host('laptop', { docker: true, mounts: { '/opt/busybox.tar': await imageArchive(BUSYBOX) } });
  });
  const slipway = (args: string[], env = {}) => slipwayJson(laptop, args, { ...dev, env });
  const states = async () =>
    Object.fromEntries((await succeed(laptop, ['list'], dev)).clusters.map(({ name, state }) => [name, state]));

  const test = useSteps();

  test.step('each is created, stopped and listed by its name', async () => {
    expect.soft(await states()).toEqual({});
    expect.soft((await slipway(['stop'])).error.code).toBe('cluster-not-local');
    const first = await laptop.slipway(['install', '--yes', '--no-agent', '--cluster-type', 'kind'], dev);
    expect(first.stderr).toContain('slipway --cluster-type kind kubectl get nodes');
    await succeed(laptop, ['stop'], dev);
    await succeed(laptop, ['install', '--yes', '--no-agent', '--name', 'second'], dev);
    expect.soft(await states()).toEqual({ pipeops: 'stopped', second: 'running' });

    expect.soft((await slipway(['stop'])).error.fix).toContain('--name second');
    expect.soft((await slipway(['status', '--name', 'secnd'])).error.message).toContain('Did you mean second?');
    const conflict = await slipway(['stop', '--name', 'second'], { KIND_CLUSTER_NAME: 'pipeops' });
    expect.soft(conflict.error.message).toContain('KIND_CLUSTER_NAME is pipeops');
    const underSudo = await laptop.slipway(['list'], { env: { SUDO_USER: 'dev' } });
    expect.soft(underSudo.stdout).toContain('without sudo');
  });

  test("kubectl uses the cluster from --name, or the user's context from its own --context", async () => {
    for (const line of ['--name second kubectl', 'kubectl --name second', 'kubectl --context slipway-kind-second']) {
      const { stdout, stderr } = await laptop.slipway([...line.split(' '), 'get', 'nodes', '-o', 'name'], dev);
      expect.soft(stdout, stderr).toBe('node/second-control-plane\n');
    }
    expect.soft(await laptop.kubectl(['config', 'current-context'], dev)).toBe('slipway-kind-pipeops\n');
    const elsewhere = await slipway(['kubeconfig', '--name', 'second', '--address', laptop.address]);
    expect.soft(elsewhere.error?.fix).toContain('ssh -L');
  });

  test('images come from Docker by name, and bad ones leave nothing behind', async () => {
    await laptop.must(`docker load -i /opt/busybox.tar; docker tag ${BUSYBOX} myapp:dev; mkdir myapp`, dev);
    const to = ['image', 'import', '--name', 'second'];
    expect.soft((await slipway([...to, 'myapp:dev'])).images).toEqual(['docker.io/library/myapp:dev']);
    expect
      .soft(await laptop.must('docker exec second-control-plane ctr -n k8s.io images ls -q'))
      .toContain('myapp:dev');
    expect.soft((await slipway([...to, 'myapp'])).error.code).toBe('image-not-found');
    for (const input of ['', 'no archive'])
      expect
        .soft((await slipwayJson(laptop, [...to, '-'], { ...dev, input })).error.code)
        .toBe('image-archive-invalid');
    expect.soft(await laptop.must('ls .cache/slipway', dev)).not.toContain('image-');
  });

  test.step('a stopped one stays stopped when Docker starts again, and a removal can be repeated', async () => {
    for (const round of ['Removed', 'Nothing to remove']) {
      const { stdout, stderr } = await laptop.slipway(['uninstall', '-k', '--force', '--name', 'second'], dev);
      expect.soft(stdout, stderr).toContain(round);
    }
    await laptop.must('systemctl restart docker');
    expect.soft(await states()).toEqual({ pipeops: 'stopped' });
    await succeed(laptop, ['start'], dev);
    await succeed(laptop, ['status'], dev);
    const policy = 'docker inspect --format {{.HostConfig.RestartPolicy.Name}} pipeops-control-plane';
    expect.soft(await laptop.must(policy)).toBe('on-failure\n');
  });

  test("a purge with one name does not delete another cluster's kept data", async () => {
    await succeed(laptop, ['uninstall', '-k', '--keep-data', '--force'], dev);
    await succeed(laptop, ['data', 'purge', '--force', '--name', 'second'], dev);
    expect((await succeed(laptop, ['data', 'list', '--name', 'pipeops'], dev)).kept).toHaveLength(1);
  });
});

describe.runIf(fullRun)('k3s beside Docker', () => {
  const lab = useLab();

  test("image import takes an image by name from the user's Docker, across sudo", async () => {
    const host = await lab.host('builder', {
      docker: true,
      mounts: { '/opt/busybox.tar': await imageArchive(BUSYBOX) },
    });
    await succeed(host, ['install', '--yes', '--no-agent', '--cluster-type', 'k3s'], dev);
    await host.must(`docker load -i /opt/busybox.tar; docker tag ${BUSYBOX} myapp:dev`, dev);
    await succeed(host, ['image', 'import', 'myapp:dev'], dev);
    expect.soft(await host.must('k3s ctr -n k8s.io images ls -q')).toContain('docker.io/library/myapp:dev');
    const env = { DOCKER_HOST: 'unix:///home/dev/own.sock' };
    const { error } = await slipwayJson(host, ['image', 'import', 'other:1'], { ...dev, env });
    expect.soft(error.evidence).toMatch(/dev's docker: .*own\.sock/);
  });
});
