import { expect, onTestFinished } from 'vitest';
import { PINNED } from '../../src/download/versions.ts';
import { pushAgentChart } from '../lab/agent/chart.ts';
import { buildImage } from '../lab/images/build.ts';
import { type Cluster, fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

let cluster: Cluster;
/** A machine with Docker and the cluster's kubeconfig. */
let box: Host;
const lab = useLab(async (lab) => {
  [cluster, box] = await Promise.all([lab.cluster(), lab.host('box', { docker: true })]);
  await box.write('/srv/kubeconfig', cluster.kubeconfigText);
  await pushAgentChart(box, PINNED.agent.slice(1));
});

const ON_CLUSTER = ['--kubeconfig', '/srv/kubeconfig'];
const NO_TOKEN = { PIPEOPS_TOKEN: undefined };
const inNamespace = (...args: string[]) => cluster.kubectl(['-n', 'pipeops-system', ...args]);

const slipway = (args: string[], env = {}) => slipwayJson(box, args, { env });
const must = (args: string[], env = {}, user = 'root') => succeed(box, args, { env, user });

async function theOnlyAgent() {
  const connected = await lab.pipeops.connected();
  expect(connected).toHaveLength(1);
  return connected[0];
}

const noAgent = () => waitFor(async () => (await lab.pipeops.connected()).length === 0);

/** The modes of the files under these directories that hold the token. */
const filesWithToken = (directories: string) =>
  box.must(`{ grep -rlFf - ${directories} || true; } | xargs -r stat -c %a | sort -u`, {
    input: lab.settings.PIPEOPS_TOKEN,
  });

async function expectTokenHidden() {
  expect((await filesWithToken('/etc/pipeops /etc/systemd/system /var/lib/slipway')).trim()).toBe('600');
  expect(await box.must('cat /proc/[0-9]*/cmdline 2>/dev/null || true')).not.toContain(lab.settings.PIPEOPS_TOKEN);
}

async function removeRendered() {
  await inNamespace('delete', 'deployment,secret,configmap,serviceaccount', '--all');
  await cluster.kubectl(['delete', 'clusterrole,clusterrolebinding', 'pipeops-agent']);
  await noAgent();
}

const test = useSteps();

test("the rendered manifest registers after the vendor's sed recipe", async () => {
  const { stdout } = await box.slipway(['render']);
  expect(stdout).not.toContain(lab.settings.PIPEOPS_TOKEN);
  const edited = await box.must(
    `sed "s/PIPEOPS_TOKEN: \\"your-token-here\\"/PIPEOPS_TOKEN: \\"$TOKEN\\"/" |
      sed "s/token: \\"your-token-here\\"/token: \\"$TOKEN\\"/" |
      sed 's/cluster_name: "default-cluster"/cluster_name: "by-sed"/' |
      sed 's/PIPEOPS_CLUSTER_NAME: "default-cluster"/PIPEOPS_CLUSTER_NAME: "by-sed"/'`,
    { input: stdout, env: { TOKEN: lab.settings.PIPEOPS_TOKEN } },
  );
  await cluster.kubectl(['apply', '--validate=strict', '-f', '-'], { input: edited });
  await waitFor(async () => (await lab.pipeops.connected()).some(({ name }) => name === 'by-sed'));
  expect(await inNamespace('get', 'configmaps', '-o', 'yaml')).not.toContain(lab.settings.PIPEOPS_TOKEN);

  const planned = await slipway(['install', '--agent-via', 'docker', ...ON_CLUSTER, '--dry-run']);
  expect(planned.steps.map(({ id }) => id)).toContain('agent.leave-cluster');
  await removeRendered();
});

test("it registers after the vendor's selector recipe", async () => {
  const { stdout } = await box.slipway(['render']);
  await cluster.kubectl(['apply', '-f', '-', '--selector', 'app.kubernetes.io/component!=config'], { input: stdout });
  expect(await inNamespace('get', 'secrets,configmaps', '-o', 'name')).not.toContain('pipeops-agent-config');

  const literals = { PIPEOPS_TOKEN: lab.settings.PIPEOPS_TOKEN, PIPEOPS_CLUSTER_NAME: 'by-selector' };
  const pairs = Object.entries({ ...literals, PIPEOPS_API_URL: 'http://api.lab.test' });
  await inNamespace(
    'create',
    'secret',
    'generic',
    'pipeops-agent-config',
    ...pairs.map(([k, v]) => `--from-literal=${k}=${v}`),
  );
  await inNamespace('create', 'configmap', 'pipeops-agent-config', '--from-literal=config.yaml=agent: { id: "" }');
  await waitFor(async () => (await lab.pipeops.connected()).some(({ name }) => name === 'by-selector'));
  await removeRendered();
});

test.step('Helm replaces the manifest, keeps the identity, puts the token in no ConfigMap, and rolls back a refused token', async () => {
  await must(['install', ...ON_CLUSTER, '--cluster-name', 'forms']);
  const first = await theOnlyAgent();

  await must(['install', '--agent-via', 'helm'], NO_TOKEN);
  const second = await theOnlyAgent();
  expect(second).toMatchObject({ cluster_id: first.cluster_id, agent_id: first.agent_id, name: 'forms' });
  expect(second.hostname).not.toBe(first.hostname);
  expect(await cluster.kubectl(['get', 'configmaps,deployments', '-A', '-o', 'yaml'])).not.toContain(second.token);
  expect(await inNamespace('get', 'configmap', 'pipeops-agent-config', '-o', 'yaml')).toContain(
    'enable_ingress_sync: false',
  );
  const manifest = await box.must(
    '/opt/lab/bin/helm --kubeconfig /srv/kubeconfig -n pipeops-system get manifest pipeops-agent',
  );
  expect(manifest).toContain('kind: Deployment');
  expect(manifest).not.toContain('kind: Namespace');

  const { error } = await slipway(['install'], { PIPEOPS_TOKEN: 'a-refused-token' });
  expect(error).toMatchObject({ code: 'agent-token-refused', message: expect.stringContaining('registered again') });

  const rerun = await must(['install'], NO_TOKEN);
  expect(rerun.settings.agentVia).toBe('helm');
  expect(changed(rerun)).toEqual([]);
});

test('a chart that would leak the token is refused before the agent is touched', async () => {
  const leak =
    'apiVersion: v1\nkind: ConfigMap\nmetadata: { name: more }\ndata: { t: {{ .Values.agent.pipeops.token }} }';
  await pushAgentChart(box, '0.0.239', { 'more.yaml': leak });
  const before = await theOnlyAgent();
  const { error } = await slipway(['install', '--agent-release', '0.0.239']);
  expect(error).toMatchObject({ code: 'agent-chart-unsafe', evidence: expect.stringContaining('ConfigMap') });
  expect(await theOnlyAgent()).toEqual(before);
  expect(changed(await must(['install', '--unset', 'agent-release']))).toEqual(['settings.remember']);
});

async function pushSilentAgent() {
  const program = '/usr/local/bin/pipeops-agent';
  const files = { [program]: '#!/bin/sh\ntrap exit TERM; sleep 86400 & wait\n' };
  await lab.registry.push(
    'example.com/agents/silent:1',
    await buildImage({ name: 'silent', entrypoint: [program], files }),
  );
  return 'example.com/agents/silent:1';
}

async function expectRolledBackFrom(broken: string, flags: string[] = []) {
  const latest = 'ghcr.io/pipeopshq/pipeops-k8-agent:latest';
  const [working, { cluster_id }] = [lab.registry.digest(latest), await theOnlyAgent()];
  lab.registry.tag(latest, `${latest}-that-works`);
  lab.registry.tag(broken, latest);
  onTestFinished(() => void lab.registry.tag(`${latest}-that-works`, latest));
  const { error, stderr } = await slipway(['upgrade', '--no-backup', ...flags]);
  expect(error?.message, stderr).toContain('the agent has registered again');
  expect(await inNamespace('get', 'pods', '-o', 'jsonpath={..imageID}')).toContain(working);
  expect(await theOnlyAgent()).toMatchObject({ cluster_id });
  expect(changed(await must(['install']))).not.toContain('agent.deploy');
}

test.runIf(fullRun)('Helm rolls back by digest when latest moves to a build that cannot start', () =>
  expectRolledBackFrom('docker.io/library/busybox:1.37'),
);

test.runIf(fullRun)('Helm rolls back when latest moves to a build that never registers', async () =>
  expectRolledBackFrom(await pushSilentAgent(), ['--timeout', '90s']),
);

test.runIf(fullRun)('Helm upgrades the image', async () => {
  const image = 'ghcr.io/pipeopshq/pipeops-k8-agent:main-90d1e8e';
  await must(['upgrade', '--version', 'main-90d1e8e']);
  expect(await inNamespace('get', 'pods', '-o', 'jsonpath={..spec.containers[0].image}')).toBe(image);
});

test.runIf(fullRun)('the manifest replaces Helm, and Helm replaces the manifest', async () => {
  const { cluster_id } = await theOnlyAgent();
  await must(['install', '--agent-via', 'manifest'], NO_TOKEN);
  expect(await inNamespace('get', 'secrets', '-l', 'owner=helm', '-o', 'name')).toBe('');
  expect(await theOnlyAgent()).toMatchObject({ cluster_id });
  await must(['install', '--agent-via', 'helm'], NO_TOKEN);
});

test.runIf(fullRun)('a change between Helm and the manifest is rolled back if the new agent fails', async () => {
  const { cluster_id, token } = await theOnlyAgent();
  const releases = () => inNamespace('get', 'secrets', '-l', 'owner=helm', '-o', 'name');
  for (const runtime of ['manifest', 'helm']) {
    const { error } = await slipway(['install', '--agent-via', runtime], { PIPEOPS_TOKEN: 'a-refused-token' });
    expect(error).toMatchObject({ code: 'agent-token-refused', message: expect.stringContaining('registered again') });
    expect(await theOnlyAgent()).toMatchObject({ cluster_id, token });
    expect((await releases()) !== '').toBe(runtime === 'manifest');
    expect(await inNamespace('get', 'secrets', '-o', 'name')).not.toMatch(/previous|replaced/);
    await must(['install', '--agent-via', runtime], NO_TOKEN);
  }
});

test.step('Docker replaces the agent in the cluster, and warns that it has no cluster access', async () => {
  const { stderr, agent } = await must(['install', '--agent-via', 'docker'], NO_TOKEN);
  expect(stderr).toContain('no cluster access');
  expect(agent).toEqual({ registered: true, via: 'docker', clusterAccess: false });
  expect(await inNamespace('get', 'deployments,pods,secrets', '-o', 'name')).toBe('');
  expect(await theOnlyAgent()).toMatchObject({ name: 'forms' });
  await expectTokenHidden();
  expect(await box.must('docker inspect pipeops-agent')).not.toContain(lab.settings.PIPEOPS_TOKEN);
  expect(changed(await must(['install'], NO_TOKEN, 'dev'))).toEqual([]);
});

test.step('an upgraded container keeps its ID, and a refused token is rolled back', async () => {
  const before = await theOnlyAgent();
  await must(['upgrade', '--version', 'main-90d1e8e']);
  expect(await box.must('docker ps --format {{.Image}}')).toContain(':main-90d1e8e');
  expect(await theOnlyAgent()).toMatchObject({ agent_id: before.agent_id });

  const { error } = await slipway(['install'], { PIPEOPS_TOKEN: 'a-refused-token' });
  expect(error).toMatchObject({ code: 'agent-token-refused', message: expect.stringContaining('registered again') });
  expect((await theOnlyAgent()).token).toBe(lab.settings.PIPEOPS_TOKEN);
});

test.runIf(fullRun)('a container that never registers is rolled back', async () => {
  const { error } = await slipway(['install', '--agent-image', await pushSilentAgent(), '--timeout', '40s']);
  expect(error).toMatchObject({ code: 'timed-out', message: expect.stringContaining('registered again') });
  await theOnlyAgent();
});

test.step('the binary replaces the container, and accepts a token with special characters', async () => {
  const before = await theOnlyAgent();
  await must(['install', '--agent-via', 'binary'], NO_TOKEN);
  expect(await box.must('docker ps --all --quiet')).toBe('');
  expect(await theOnlyAgent()).toMatchObject({ agent_id: before.agent_id, hostname: 'box' });
  await expectTokenHidden();
  expect(await box.must('ps -o uid= -p "$(systemctl show -P MainPID pipeops-agent)"')).not.toMatch(/^\s*0\s*$/);

  const odd = 'to"k\\e$n`%h\'#';
  await lab.pipeops.setTokens([lab.settings.PIPEOPS_TOKEN, odd]);
  await must(['upgrade', '--version', 'latest'], { PIPEOPS_TOKEN: odd });
  expect((await theOnlyAgent()).token).toBe(odd);
  expect(changed(await must(['install'], NO_TOKEN))).toEqual([]);
});

const BINARY = '/usr/local/bin/pipeops-agent';
const lastLineOfBinary = async () => (await box.must(`tail -n 1 ${BINARY}`)).trim();

/** The installed agent with one more line, in a layer above an older file. */
async function markedImage(mark: string) {
  const older = await buildImage({ name: 'older', busybox: false, files: { [BINARY]: '#!/bin/false' } });
  const files = { [BINARY]: `${await box.read(BINARY)}\n// ${mark}\n` };
  return buildImage({ name: mark, busybox: false, layers: older.layers, files });
}

test.step('the binary comes from the image, or from a release that has one', async () => {
  await must(['upgrade', '--version', '0.0.55'], NO_TOKEN);
  expect(await lastLineOfBinary()).toBe('// Release v0.0.55');

  await lab.registry.push('example.com/own/agent:1.0.0', await markedImage('first'));
  await must(['install', '--agent-image', 'example.com/own/agent:1.0.0'], NO_TOKEN);
  expect(await lastLineOfBinary()).toBe('// first');

  await lab.registry.push('example.com/own/agent:1.0.0', await markedImage('moved'));
  await must(['install', '--log-level', 'debug'], NO_TOKEN);
  expect(await lastLineOfBinary()).toBe('// first');
  await must(['upgrade', '--version', '1.0.0'], NO_TOKEN);
  expect(await lastLineOfBinary()).toBe('// moved');
  await must(['install', '--unset', 'agent-image', '--unset', 'log-level'], NO_TOKEN);
});

test('a release without a binary, a missing tag, an altered layer or a wrong image does not change the agent', async () => {
  const [signed, altered] = [await markedImage('signed'), await markedImage('forged')];
  signed.layers[1].file = altered.layers[1].file;
  await lab.registry.push('example.com/own/agent:altered', signed);
  const before = [await theOnlyAgent(), await box.must('systemctl show -P MainPID pipeops-agent')];
  const refusal = async (...args: string[]) => (await slipway(args, NO_TOKEN)).error;

  expect(await refusal('upgrade', '--version', PINNED.agent)).toMatchObject({
    code: 'download-not-found',
    fix: expect.stringContaining('after v0.0.55'),
  });
  expect(await refusal('upgrade', '--version', 'stable')).toMatchObject({
    code: 'image-pull-failed',
    fix: expect.stringContaining('latest, main or main-SHA7'),
  });
  expect(await refusal('install', '--agent-image', 'example.com/own/agent:altered')).toMatchObject({
    code: 'image-pull-failed',
    evidence: expect.stringContaining('checksum'),
  });
  expect(await refusal('install', '--agent-image', 'busybox')).toMatchObject({ code: 'download-not-found' });
  expect([await theOnlyAgent(), await box.must('systemctl show -P MainPID pipeops-agent')]).toEqual(before);
  expect(await box.must('ls /var/cache/slipway')).not.toContain('image-');
});

test.step('moving the agent into the cluster removes the binary, and uninstall removes the Helm release', async () => {
  await must(['install', '--agent-via', 'helm'], NO_TOKEN);
  expect((await theOnlyAgent()).hostname).toMatch(/^pipeops-agent-/);
  for (const path of ['/etc/pipeops', '/usr/local/bin/pipeops-agent', '/etc/systemd/system/pipeops-agent.service']) {
    expect(await box.exists(path), path).toBe(false);
  }
  const { steps } = await must(['uninstall', '--force']);
  expect(steps.map(({ id }) => id)).not.toContain('remove.note');
  await noAgent();
  expect(await cluster.kubectl(['get', 'clusterroles,secrets', '-A', '-o', 'name'])).not.toContain('pipeops');
});

test('check tests the requirements of the Docker and binary runtimes, and no cluster', async () => {
  const host = await lab.host('plain');
  const failures = async (...flags: string[]) => {
    const { findings, code } = await slipwayJson(host, ['check', '--agent-via', ...flags], { user: 'dev' });
    expect(findings.filter(({ id }) => !/^(agent|online)\./.test(id))).toEqual([]);
    return [code, ...findings.filter(({ level }) => level === 'fail').map(({ id }) => id)];
  };
  expect(await failures('docker')).toEqual([1, 'agent.form']);
  expect(await failures('binary')).toEqual([0]);
  await host.write('/usr/local/bin/pipeops-agent', 'mine');
  await host.must('systemd-run --unit taken --socket-property ListenStream=8099 true');
  expect(await failures('binary', '--agent-port', '8099')).toEqual([1, 'agent.other', 'agent.port']);
  await host.must('! ls -d /etc/pipeops /var/lib/slipway | grep .');
  await host.destroy();
});

test('a host with no cluster installs and uninstalls, and does not change an agent that Slipway did not install', async () => {
  await box.write('/usr/local/bin/pipeops-agent', 'mine');
  expect((await slipway(['install', '--agent-via', 'binary'])).error.code).toBe('agent-not-ours');
  expect(await box.read('/usr/local/bin/pipeops-agent')).toBe('mine');
  await box.must('rm /usr/local/bin/pipeops-agent');

  await must(['install', '--agent-via', 'binary', '--dry-run']);
  expect(await box.exists('/etc/pipeops')).toBe(false);
  await must(['install', '--agent-via', 'binary'], {}, 'dev');
  await theOnlyAgent();
  expect((await must(['check'])).findings).toContainEqual(expect.objectContaining({ id: 'agent.port', level: 'pass' }));
  expect((await must(['status'])).findings[0]).toMatchObject({ id: 'agent', level: 'pass' });
  expect((await must(['install', ...ON_CLUSTER, '--dry-run'])).settings.agent).toBe(false);
  await must(['uninstall', '--force'], {}, 'dev');
  await noAgent();
  expect(await filesWithToken('/etc /var/lib/slipway')).toBe('');
  expect(await box.exists('/var/lib/slipway/agent.json')).toBe(false);
});
