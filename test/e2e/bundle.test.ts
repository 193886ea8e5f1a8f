// A bundle is made while the mirror and the registry answer, and used once both are stopped.
import { mkdtempSync, rmSync } from 'node:fs';
import { afterAll, expect } from 'vitest';
import { publishApps } from '../lab/apps/publish.ts';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { allowSsh, writeFleet } from './support/fleet.ts';
import { changed, hostState, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const BUNDLE = '/mnt/stick/site.tar.gz';
const AGENT = 'ghcr.io/pipeopshq/pipeops-k8-agent';
const FROM_BUNDLE = ['--bundle', BUNDLE];
// The hosts are told nothing of where things come from, or of which versions.
const UNTOLD = ['SLIPWAY_RELEASE_URL', 'K3S_VERSION', 'HELM_VERSION', 'INSTALL_MONITORING', 'SLIPWAY_VPA'];
const env = Object.fromEntries(UNTOLD.map((name) => [name, undefined]));
const asDev = { env, user: 'dev' };
const KLEYM = '--app kleym --with-prerequisites --set ref=v0.11.0 --set trust-domain=example.org'.split(' ');

let stick: string;
let server: Host;
let worker: Host;
let byDigest: string;
let valuesFlags: string[];

const lab = useLab(async (lab) => {
  stick = mkdtempSync('/var/tmp/slipway-stick-');
  const mounts = { '/mnt/stick': { writable: stick } };
  const maker = await lab.host('maker', { mounts });
  [server, worker] = [await lab.host('server', { mounts }), await lab.host('worker', { mounts })];
  // One chart gets a tag that Kubernetes would ask the registry about, and one a digest.
  byDigest = `registry.k8s.io/pause@${lab.registry.digest('registry.k8s.io/pause:3.10.1')}`;
  await maker.write('/mnt/stick/alloy.yaml', 'standIn: {image: busybox}\n');
  await maker.write('/mnt/stick/loki.yaml', `standIn: {image: "busybox:0@${lab.registry.digest('busybox:1.37')}"}\n`);
  valuesFlags = ['alloy', 'loki'].flatMap((name) => ['--component-values', `${name}=/mnt/stick/${name}.yaml`]);

  const create = ['bundle', 'create', '--monitoring', '--extra-image', byDigest, ...valuesFlags];
  await succeed(maker, [...create, '--output', BUNDLE]);
  lab.registry.tag(`${AGENT}:main-90d1e8e`, `${AGENT}:latest`);
  await succeed(maker, [...create, '--output', '/mnt/stick/newer.tar.gz']);
  if (fullRun) {
    await publishApps(lab, maker);
    await succeed(maker, ['bundle', 'create', ...KLEYM, '--output', '/mnt/stick/kleym.tar.gz']);
  }
  const missing = await slipwayJson(maker, ['bundle', 'create', '--extra-image', 'no/such:1', '-o', '/mnt/stick/no']);
  expect(missing.error.code).toBe('bundle-image-unavailable');
  expect(await maker.must('ls /mnt/stick /var/cache/slipway')).not.toMatch(/^(no|bundle-)/m);

  await maker.destroy();
  await Promise.all([lab.mirror.stop(), lab.registry.stop(), lab.releases.stop(), lab.pipeops.stop()]);
});
afterAll(() => stick && rmSync(stick, { recursive: true }));

const pods = async () => JSON.parse(await server.kubectl(['get', 'pods', '-A', '-o', 'json'])).items;
const agentPod = async () => (await pods()).find(({ metadata }) => metadata.name.startsWith('pipeops-agent'));
const running = ({ status }) => status.phase === 'Running' || status.phase === 'Succeeded';

const test = useSteps();

test('a bundle contains this Slipway, and the images under their own names', async () => {
  const { bundle } = await succeed(server, ['bundle', 'inspect', BUNDLE]);
  expect(bundle.components).toEqual(['kube-prometheus-stack', 'loki', 'alloy']);
  expect(bundle.files.map(({ image }) => image)).toEqual(
    expect.arrayContaining([`${AGENT}:latest`, 'quay.io/prometheus/prometheus:debian', byDigest]),
  );
  expect(bundle.files.map(({ address }) => address)).toContainEqual(expect.stringMatching(/restic_.*\.bz2$/));
  await server.must(`tar -xzOf ${BUNDLE} slipway.gz | gunzip | cmp - ${server.slipwayPath}`);
});

test('a damaged bundle, or one for another CPU, leaves the host as it was', async () => {
  const before = await hostState(server);
  await server.must(`cd /tmp; cp ${BUNDLE} damaged
    printf 'damage' | dd of=damaged bs=1 seek=$(($(stat -c %s damaged) - 100000)) conv=notrunc
    mkdir arm; cd arm; tar -xzOf ${BUNDLE} bundle.json >all.json`);
  const manifest = JSON.parse(await server.read('/tmp/arm/all.json'));
  await server.write('/tmp/arm/bundle.json', JSON.stringify({ ...manifest, arch: 'arm64', files: [] }));
  await server.must('tar -czf /tmp/arm64 -C /tmp/arm bundle.json');
  for (const [file, code] of [
    ['/tmp/damaged', 'archive-damaged'],
    ['/tmp/arm64', 'bundle-wrong-arch'],
  ]) {
    expect(await slipwayJson(server, ['install', '--bundle', file], { env })).toMatchObject({
      code: 64,
      error: { code },
    });
  }
  await server.must('rm /tmp/damaged');
  expect(await server.exists('/var/cache/slipway')).toBe(false);
  expect(await hostState(server)).toBe(before);
});

test.step('a bundle installs a server with the agent and monitoring, also while PipeOps is unreachable', async () => {
  const { code, stdout, stderr } = await server.slipway(['install', ...FROM_BUNDLE, '--no-verify', ...valuesFlags], {
    env,
    user: 'dev',
  });
  expect(code, stderr).toBe(0);
  expect(stdout).toContain('deployed, not registered');
  expect(stderr).toContain('# Open Grafana');
  await waitFor(async () => (await pods()).every(running));
  const containers = (await pods()).flatMap(({ spec }) => spec.containers);
  expect(containers.map(({ image }) => image)).toEqual(expect.arrayContaining(['busybox', `${AGENT}:latest`]));
  expect(containers.filter(({ imagePullPolicy }) => imagePullPolicy === 'Always')).toEqual([]);
  expect(await server.must('k3s ctr -n k8s.io images list -q')).toContain('rancher/local-path-provisioner');
});

test.step('the agent registers once PipeOps is reachable, and a rerun changes nothing, with or without the bundle', async () => {
  await lab.pipeops.start();
  await waitFor(async () => (await lab.pipeops.connected()).length === 1, { what: 'the agent to register by itself' });
  const first = await succeed(server, ['install', ...FROM_BUNDLE], asDev);
  expect(first.agent.registered).toBe(true);
  expect(changed(first).filter((id) => id !== 'agent.verify')).toEqual([]);
  expect(changed(await succeed(server, ['install'], asDev))).toEqual([]);
});

test.runIf(fullRun)("it backs up with the bundle's restic", async () => {
  await succeed(server, ['backup', '--repository', '/srv/backups'], { env: { ...env, RESTIC_PASSWORD: 'offline' } });
  expect(await server.must('ls /srv/backups/snapshots | wc -l')).toBe('1\n');
});

test.step('a newer bundle upgrades the agent to its build of latest', async () => {
  const imageId = async () => (await agentPod()).status.containerStatuses[0].imageID;
  const before = await imageId();
  await succeed(server, ['upgrade', '--bundle', '/mnt/stick/newer.tar.gz', '--no-backup'], { env });
  expect(await imageId()).not.toBe(before);
  expect(await server.must('ls /var/lib/rancher/k3s/agent/images | grep -c k8-agent')).toBe('1\n');
});

test.step('it joins a worker, which runs monitoring and an image that is named by digest', async () => {
  const invitation = (await succeed(server, ['cluster-info'], { env })).join;
  const joining = { ...env, K3S_URL: invitation.server, K3S_TOKEN: invitation.token };
  await succeed(worker, ['join-worker', ...FROM_BUNDLE], { env: joining });
  await server.kubectl(['run', 'pinned', `--image=${byDigest}`, '--overrides={"spec":{"nodeName":"worker"}}']);
  await waitFor(async () => {
    const there = (await pods()).filter(({ spec }) => spec.nodeName === 'worker');
    return there.length > 1 && there.every(running);
  });
  expect(changed(await succeed(worker, ['join-worker', ...FROM_BUNDLE], { env: joining }))).toEqual([]);
});

test("an upgrade fails while a worker has the agent's old build, and succeeds once the worker is upgraded", async () => {
  const upgrade = ['upgrade', '--bundle', '/mnt/stick/newer.tar.gz', '--no-backup'];
  const imageId = async () => (await agentPod()).status.containerStatuses?.[0].imageID;
  const wanted = await imageId();
  // The worker joined with the older bundle.
  await server.kubectl(['cordon', 'server']);
  await server.kubectl(['-n', 'pipeops-system', 'delete', 'pods', '--all']);
  expect(await waitFor(imageId)).not.toBe(wanted);

  const { error } = await slipwayJson(server, upgrade, { env });
  expect(error).toMatchObject({ code: 'bundle-not-on-node', fix: expect.stringMatching(/worker.*upgrade --bundle/) });
  await succeed(worker, upgrade, { env });
  expect((await succeed(server, upgrade, { env })).agent.registered).toBe(true);
  expect([(await agentPod()).spec.nodeName, await imageId()]).toEqual(['worker', wanted]);
});

test.runIf(fullRun)('a fleet is created from a bundle without monitoring, and installs its app', async () => {
  await worker.destroy();
  await server.must('systemctl stop k3s; k3s-killall.sh');
  const [one, two] = [await lab.host('one', { mounts: { '/mnt/stick': stick } }), await lab.host('two')];
  await allowSsh(server, [one, two]);
  await writeFleet(server, { servers: [one.address], workers: [two.address] });
  const fromBundle = ['--yes', '--bundle', '/mnt/stick/kleym.tar.gz'];
  const { agent } = await succeed(server, ['fleet', 'apply', '--file', '/root/fleet.yaml', ...fromBundle], { env });
  expect(agent.registered).toBe(true);
  expect(await one.kubectl(['get', 'node', 'two'])).toMatch(/ Ready /);
  const { apps } = await succeed(one, ['install', ...KLEYM, ...fromBundle], { env });
  expect(apps).toMatchObject([{ name: 'kleym', verified: true }]);
});
