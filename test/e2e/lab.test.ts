// The lab itself: the other e2e tests prove nothing unless these hold.
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { fullRun, type Host, imageArchive, labUnavailable, podWithClaim, useLab, waitFor } from '../lab/index.ts';
import { bun, labSource } from '../lab/paths.ts';
import { must, Running, run } from '../lab/process.ts';
import { sweep } from '../lab/sandbox.ts';

describe('a host', () => {
  let host: Host;
  const lab = useLab(async (lab) => {
    host = await lab.host('plain');
  });
  const curl = (...args: string[]) => host.run(['curl', '-fsS', '--cacert', '/opt/lab/ca.crt', ...args]);

  test('has no route out', async () => {
    const links = JSON.parse(await lab.bridge.must('ip -json -details link')).filter((link) => link.ifname !== 'lo');
    expect(new Set(links.map((link) => link.linkinfo?.info_kind))).toEqual(new Set(['bridge', 'veth']));
    expect(await lab.bridge.must('ip route show default; ip -6 route show default')).toBe('');
    expect((await host.run('getent hosts nowhere.invalid')).code).toBe(2);
    expect((await curl('--proxy', lab.proxy.url, 'https://nowhere.invalid')).stderr).toContain('403');
  });

  test('looks like a plain VM, and cannot change the shared kernel', async () => {
    expect((await host.run('command -v kubectl helm kind docker')).stdout).toBe('');
    expect(await host.must('cat /proc/1/environ; env')).not.toContain('container=');
    expect(await host.exists('/run/systemd/container')).toBe(false);
    expect(await host.must('stat -f -c %T /var/lib /home /srv')).not.toContain('overlay');
    expect(await host.must('findmnt -no VFS-OPTIONS /proc/sys/vm')).toMatch(/^ro/);
    expect((await host.run('sudo -n true', { user: 'dev' })).code).toBe(0);
    expect((await host.run('sudo -n true', { user: 'guest' })).code).toBe(1);
    expect((await host.run('curl https://mirror.lab.test')).stderr).toContain('certificate');
    expect(await host.must('ssh-keyscan localhost')).toContain('ssh-ed25519');
  });

  test('accepts typing on a terminal, and signals', async () => {
    const asking = host.spawn('read -p "Name? " name </dev/tty; echo "Hello $name"; sleep infinity', { tty: true });
    await asking.waitForText('Name?');
    asking.type('Ada\r');
    await asking.waitForText('Hello Ada');
    await asking.signal('SIGKILL', { group: true });
    expect((await asking.done).code).toBe(137);
  });

  test('downloads from a mirror that resumes, fails on demand and stops', async () => {
    const url = `${lab.mirror.url}/example.test/digits`;
    await lab.mirror.publish({ 'example.test/digits': '0123456789' });
    await lab.mirror.fault('digits', { cutAfter: 4, times: 1 });
    expect(await curl(url)).toMatchObject({ code: 18, stdout: '0123' });
    expect((await curl('--range', '4-', url)).stdout).toBe('456789');
    await lab.mirror.fault('digits', { corrupt: true, times: 1 });
    expect((await curl(url)).stdout).toBe('0123446789');
    expect((await lab.mirror.requests()).map((request) => request.status)).toEqual([200, 206, 200]);
    await lab.mirror.stop();
    expect((await curl(url)).code).toBe(7);
    await lab.mirror.start();
    expect((await curl('--proxy', lab.proxy.url, url)).stdout).toBe('0123456789');
  });

  test('pulls from a registry whose tags can move', async () => {
    const digest = async () =>
      (
        await curl(
          '-I',
          '-H',
          'Accept: application/vnd.oci.image.manifest.v1+json',
          `${lab.registry.url}/v2/team/app/manifests/latest`,
        )
      ).stdout;
    const first = await lab.registry.push('ghcr.io/team/app', { name: 'app' });
    expect(await digest()).toContain(first);
    const second = lab.registry.tag('busybox:1.37', 'ghcr.io/team/app:latest');
    await lab.registry.stop();
    await lab.registry.start();
    expect(second).not.toBe(first);
    expect(await digest()).toContain(second);
    expect(lab.registry.requests()).toContain('HEAD /v2/team/app/manifests/latest');
  });
});

describe.skipIf(labUnavailable())('a lab whose owner is killed', () => {
  const script = `const lab = await (await import(${JSON.stringify(join(labSource, 'lab.ts'))})).startLab();
    await lab.host('doomed');
    console.log(JSON.stringify({ owner: process.pid, pid: lab.bridge.pid, name: lab.bridge.name, directory: lab.bridge.directory }));
    setInterval(() => {}, 1000);`;
  const parent = (pid: number) => Number(/PPid:\s+(\d+)/.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))?.[1]);

  test.each(['alone', 'with its keeper'])('%s leaves nothing behind', async (how) => {
    const started = new Running([bun, '-e', script]);
    await waitFor(() => started.stdout || started.exited);
    expect(started.exited, started.stderr).toBe(false);
    const { owner, pid, name, directory } = JSON.parse(started.stdout);
    const cgroups = async () => (await run(['find', '/sys/fs/cgroup', '-name', `slipway-lab.${name}.*`])).stdout;
    expect(await sweep()).not.toContain(directory);
    expect(await cgroups()).not.toBe('');

    const keeper = parent(parent(pid));
    for (const victim of how === 'alone' ? [owner] : [keeper, owner]) process.kill(victim, 'SIGKILL');
    await waitFor(async () => (how === 'alone' || (await sweep())) && !existsSync(directory));

    expect(existsSync(`/proc/${pid}`)).toBe(false);
    expect(await cgroups()).toBe('');
    expect(await must('cat /proc/mounts')).not.toContain(name);
  });
});

describe('the stand-in agent, in Docker', () => {
  let host: Host;
  const lab = useLab(async (lab) => {
    host = await lab.host('docker', { docker: true });
    await host.write('/srv/agent.yaml', 'agent: {truthful_readiness_probe: true}\npipeops: {tls: {ca_file: /ca.crt}}');
  });

  async function startAgent(name: string, port: number, token: string) {
    await host.must(`docker run -d --name ${name} --read-only -p ${port}:8080 -v /srv/agent.yaml:/config.yaml \\
      -v /opt/lab/ca.crt:/ca.crt -e PIPEOPS_API_URL=${lab.settings.PIPEOPS_API_URL} -e PIPEOPS_TOKEN=${token} \\
      registry.lab.test/pipeopshq/pipeops-k8-agent --config=/config.yaml --cluster-name=${name} --in-cluster=true`);
    await waitFor(() => host.must(`curl -fs localhost:${port}/ready`));
    return {
      health: JSON.parse(await host.must(`curl localhost:${port}/health`)),
      log: await host.must(`docker logs ${name} 2>&1`),
    };
  }

  test('registers with a good token', async () => {
    const { health } = await startAgent('good', 8001, lab.settings.PIPEOPS_TOKEN);
    expect(health).toMatchObject({ connected: true, registered: true, connection_state: 'connected' });
    expect(await lab.pipeops.connected()).toMatchObject([{ name: 'good', mode: 'fresh' }]);
  });

  test('is Ready and says "connected" though its token was refused', async () => {
    const { health, log } = await startAgent('refused', 8002, 'wrong');
    expect(health).toMatchObject({ connected: false, registered: false, connection_state: 'connected' });
    expect(log).toContain('failed to connect to WebSocket (status 401)');
    expect((await lab.pipeops.registrations()).map(({ name }) => name)).not.toContain('refused');
  });
});

describe.runIf(fullRun).each(['kind', 'k3s'] as const)('a cluster created without Slipway, with %s', (type) => {
  const lab = useLab();

  test('has storage, Services and DNS across nodes, also after a restart', async () => {
    const { host, kubectl } = await lab.cluster('theirs', { type, workers: 2, podCidr: '10.200.0.0/16' });
    const [first, second] = (await kubectl(['get', 'nodes', '-o', 'name'])).match(/(?<=node\/).*worker.*/g) ?? [];
    await kubectl(['apply', '-f', '-'], {
      input: podWithClaim('web', { node: first, script: 'date +%s >>/data/starts' }),
    });
    await kubectl(['apply', '-f', '-'], { input: podWithClaim('client', { node: second }) });
    await kubectl(['expose', 'pod', 'web', '--port=80', '--target-port=8080']);
    const get = (url: string) => waitFor(() => kubectl(['exec', 'client', '--', 'wget', '-T3', '-qO-', url]));

    const starts = await get('http://web.default.svc.cluster.local/starts');
    expect(await kubectl(['get', 'pod', 'web', '-o', 'jsonpath={.status.podIP}'])).toMatch(/^10\.200\./);
    await lab.mirror.publish({ 'example.test/hello': 'hello' });
    expect(await get('http://mirror.lab.test/example.test/hello')).toBe('hello');

    if (type === 'kind') {
      await host.write('/srv/busybox.tar', readFileSync(await imageArchive('docker.io/library/busybox:latest')));
      await host.must('/opt/lab/bin/kind load image-archive /srv/busybox.tar --name theirs');
      expect(await host.must('docker exec theirs-worker ctr -n k8s.io images list -q')).toContain('busybox:latest');
    }

    if (type === 'k3s') await host.reboot();
    // In another order, so that the nodes swap addresses.
    else await host.must('docker stop $(docker ps -q); docker start theirs-worker2 theirs-worker theirs-control-plane');
    expect(await get('http://web/starts')).toContain(starts);
  });
});
