// Monitoring on one k3s host: an install, failures, and turning monitoring off and on.
import { describe, expect } from 'vitest';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { alertTests } from './monitoring/alerts.ts';
import { httpsTests } from './monitoring/https.ts';
import { DEFAULTS, MONITORING, NAMESPACE, STACK, toolsOn } from './support/monitoring.ts';
import { useSteps } from './support/steps.ts';

const GRAFANA = `deployment/${STACK}-grafana`;
const PROMETHEUS = `prometheus-${STACK}-prometheus`;
const CRD = 'prometheuses.monitoring.coreos.com';
const DEPLOYED = Object.fromEntries(MONITORING.map((name) => [name, 'deployed']));

let host: Host;
let on: ReturnType<typeof toolsOn>;
let claims: Record<string, string>;
let password: string;

const lab = useLab(async (lab) => {
  host = await lab.host('server');
  on = toolsOn(host);
});

const readPassword = async () => atob((await on.get('secret', 'grafana-admin')).data['admin-password']);
const read = (workload: string, path: string) => on.kubectl('exec', workload, '--', 'cat', path);

/** Kills Slipway and its Helm while a hook holds Loki's release pending, as a power cut would. */
async function killDuringHelm(args: string[], pending: string) {
  const hook = await on.values('loki', { standIn: { hook: { script: 'sleep 100000' } } });
  const running = host.spawnSlipway(['install', ...args, ...hook], { env: DEFAULTS });
  await waitFor(() => on.get('job', 'loki-hook'));
  await waitFor(async () => (await on.releases())[STACK] === 'deployed' && (await on.releases()).alloy === 'deployed');
  const helm = await host.must(`ps -eo pid,args | awk '/[h]elm upgrade --install loki/ { print $1 }'`);
  // Stopped first, so that neither sees the other die.
  await running.signal('STOP');
  await host.must(`kill -KILL ${helm.trim()}`);
  await running.signal('KILL');
  await running.done;
  await on.kubectl('delete', 'job', 'loki-hook');
  expect((await on.releases()).loki).toBe(pending);
}

const test = useSteps();

test('a mistyped token stops the first run without waiting for the charts', async () => {
  const hook = await on.values('loki', { standIn: { hook: { script: 'sleep 100000' } } });
  const { error, steps } = await on.slipway(['install', '--environment', 'dev', ...hook], {
    PIPEOPS_TOKEN: 'mistyped',
  });
  expect(error.code).toBe('agent-token-refused');
  expect(steps.filter(({ outcome }) => outcome === 'failed').map(({ id }) => id)).toEqual(['agent.verify']);
  const done = steps.filter(({ outcome }) => outcome === 'changed').map(({ id }) => id);
  expect(done).toEqual(expect.arrayContaining(['component.download', 'agent.prefetch']));
  await on.kubectl('delete', 'job', 'loki-hook', '--ignore-not-found');
});

test.step('a new cluster gets monitoring under the names that the agent looks for, and the essential add-ons', async () => {
  const { code, stdout, stderr } = await host.slipway(['install', '--environment', 'dev'], { env: DEFAULTS });
  expect(code, stderr).toBe(0);
  expect(await on.releases()).toEqual(DEPLOYED);
  const files = (await lab.mirror.requests()).map(({ path }) => path).filter((path) => /(gz|\.yaml)$/.test(path));
  const blobs = lab.registry.requests().filter((request) => /^GET .*pipeops-k8-agent\/blobs\//.test(request));
  expect(files, 'Helm, and five charts with their indexes').toHaveLength(11);
  expect(blobs.length).toBeGreaterThan(0);
  expect(blobs, 'the kubelet does not download a prefetched layer again').toEqual([...new Set(blobs)]);
  expect(await on.releases('kube-system')).toEqual({ vpa: 'deployed' });
  expect(await on.releases('cert-manager')).toEqual({ 'cert-manager': 'deployed' });
  const services = (await on.get('services')).items.map(({ metadata, spec }) => [metadata.name, spec.ports[0].port]);
  expect(Object.fromEntries(services)).toEqual({
    [`${STACK}-prometheus`]: 9090,
    [`${STACK}-grafana`]: 3000,
    loki: 3100,
  });

  const proxy = `/api/v1/namespaces/${NAMESPACE}/services/${STACK}-prometheus:9090/proxy`;
  const answer = JSON.parse(await on.kubectl('get', '--raw', `${proxy}/api/v1/query?query=up`));
  expect(answer.data.result[0].value[1]).toBe('1');
  expect(stdout).toContain('Prometheus has 1 live target.');
  expect(stdout).toContain('Routing is off, so apps get no PipeOps address');
  expect(stdout, 'the first run that succeeds shows how to join').toContain('K3S_TOKEN');

  password = await readPassword();
  expect(stderr).toMatch(/^ {2}slipway dashboard +# Open Grafana/m);
  expect(password).toHaveLength(24);
  expect(stdout + stderr + (await host.must('cat /var/lib/slipway/logs/*'))).not.toContain(password);

  claims = await on.claims();
  expect(Object.keys(claims).sort()).toEqual([
    `${STACK}-grafana`,
    `${PROMETHEUS}-db-${PROMETHEUS}-0`,
    'storage-loki-0',
  ]);
  await on.kubectl('exec', 'loki-0', '--', 'sh', '-c', 'echo logs >/var/loki/mark');
  await on.kubectl('exec', GRAFANA, '--', 'sh', '-c', 'echo dashboards >/var/lib/grafana/mark');
});

test("the agent reports monitoring's addresses and exposes nothing, and PipeOps' internal names resolve", async () => {
  const { prometheus_url } = await waitFor(async () => {
    const heartbeat = await lab.pipeops.lastHeartbeat();
    return heartbeat?.loki_url && heartbeat;
  });
  const inPod = (...command: string[]) => on.kubectl('exec', 'loki-0', '--', ...command);
  expect(await inPod('wget', '-qO-', `${prometheus_url}/-/ready`)).toContain('Ready');
  const agentLog = () => host.kubectl(['-n', 'pipeops-system', 'logs', 'deployment/pipeops-agent']);
  await waitFor(async () => (await agentLog()).includes('the agent only reports it'));
  expect((await on.get('ingresses')).items).toEqual([]);

  // CoreDNS would reload by itself within two minutes.
  await host.kubectl(['-n', 'kube-system', 'delete', 'pods', '-l', 'k8s-app=kube-dns']);
  for (const name of [`${STACK}-prometheus.${NAMESPACE}`, `${STACK}-prometheus.${NAMESPACE}.svc`])
    await waitFor(() => inPod('wget', '-qO-', `http://${name}.pipeops.internal:9090/-/ready`));
});

test('on k3s, components that cannot be scraped are not monitored', async () => {
  const off = { enabled: false };
  const expected = { kubeScheduler: off, kubeControllerManager: off, kubeEtcd: off, kubeProxy: off };
  expect(await on.valuesOf(STACK)).toMatchObject(expected);
});

test('a rerun changes nothing, starts no Helm and downloads nothing, even with no cache', async () => {
  await host.must('mv /var/cache/slipway /var/cache/away');
  await lab.mirror.clearRequests();
  const { changed, stderr } = await on.install(['--verbose']);
  await host.must('rm -rf /var/cache/slipway; mv /var/cache/away /var/cache/slipway');
  expect(changed).toEqual([]);
  expect(stderr).toContain('step component.loki: unchanged');
  expect(stderr).not.toMatch(/run \S*helm/);
  expect(await lab.mirror.requests()).toEqual([]);
});

test('a dry run plans only what a real run would change, and its exit code says whether there is any', async () => {
  const planned = async (...args: string[]) => {
    const { code, steps } = await on.slipway(['install', '--dry-run', '--exit-code', ...args]);
    return [code, ...steps.flatMap(({ id, outcome }) => (outcome === 'planned' ? id : []))];
  };
  expect.soft(await planned()).toEqual([0]);
  expect.soft(await planned('--log-level', 'debug')).toEqual([4, 'settings.remember', 'agent.deploy', 'agent.verify']);
  expect.soft(await planned('--no-vpa')).toEqual([4, 'settings.remember', 'component.remove.vpa.kube-system']);
  const restart = ['k3s.config', 'cluster.start', 'cluster.api', 'settings.remember'];
  expect.soft(await planned('--public-address', 'k8s.lab.test')).toEqual([4, ...restart]);
});

test('status passes, names drift and an open Ingress, and a rerun repairs the drift', async () => {
  const healthy = await on.slipway(['status']);
  expect(healthy).toMatchObject({ code: 0, routing: 'private' });
  expect(healthy.findings.filter(({ level }) => level === 'warn')).toEqual([]);
  for (const id of ['nodes', 'agent', 'agent.monitoring', 'drift.agent', 'component.loki', 'monitoring.targets']) {
    expect(healthy.finding(id).level).toBe('pass');
  }

  await on.kubectl('scale', GRAFANA, '--replicas=0');
  await on.kubectl('delete', 'service', 'loki');
  await on.kubectl('create', 'ingress', 'loki-ingress', '--rule=loki.local/*=loki:3100');
  await on.kubectl('create', 'ingress', 'grafana-ingress', `--rule=grafana.local/*=${STACK}-grafana:3000`);
  await on.kubectl('delete', 'clusterrolebinding', 'pipeops-agent');
  await on.kubectl('delete', 'validatingadmissionpolicybinding', 'pipeops-agent-no-auto-install');
  const broken = await on.slipway(['status']);
  expect(broken).toMatchObject({ code: 1, error: { code: 'unhealthy' } });
  expect(broken.finding(`drift.${STACK}`).message).toContain('grafana was scaled to 0');
  expect(broken.finding('drift.loki').message).toContain(`Service ${NAMESPACE}/loki was deleted`);
  expect(broken.finding('drift.agent').message).toContain('ClusterRoleBinding pipeops-agent');
  expect(broken.finding('agent.monitoring').level).toBe('fail');
  expect(broken.finding('exposed.loki-ingress').level).toBe('warn');
  expect(broken.finding('exposed.grafana-ingress')).toBeUndefined();

  await on.kubectl('delete', 'ingress', '--all');
  await on.install();
  expect((await on.slipway(['status'])).code).toBe(0);
});

test("a user's values are read as Helm reads them, remembered without the file, and can be forgotten", async () => {
  const flag = await on.values('alloy', '\ufeffextra:\r\n  enabled: no\r\n  password: hunter2-planted\r\n');
  const { changed, stderr } = await on.install([...flag, '--verbose']);
  expect(changed).toEqual(['component.alloy']);
  expect((await on.valuesOf('alloy')).extra).toEqual({ enabled: false, password: 'hunter2-planted' });
  expect(stderr + (await on.kubectl('get', 'configmaps', '-A', '-o', 'yaml'))).not.toContain('hunter2-planted');

  await host.must('rm /root/alloy*');
  expect((await on.install()).changed).toEqual([]);
  await host.write('/root/slipway.yaml', 'environment: dev\nreset-settings: yes\n');
  const reset = await on.slipway(['install', '--config', '/root/slipway.yaml']);
  expect
    .soft(reset.error)
    .toMatchObject({ code: 'not-confirmed', evidence: expect.stringContaining('values for alloy') });
  await on.install(['--component-values', 'alloy=none']);
  expect((await on.valuesOf('alloy')).extra).toBeUndefined();
});

describe('alerts', () => alertTests(lab, () => host));
httpsTests(() => host);

test('values that the chart refuses change nothing', async () => {
  const { code, error } = await on.slipway(['install', ...(await on.values('loki', { loki: { schemaConfig: null } }))]);
  expect(code).toBe(1);
  expect(error).toMatchObject({ code: 'helm-failed', evidence: expect.stringContaining('schemaConfig is required') });
  expect(await on.releases()).toEqual(DEPLOYED);
});

test('a pull rate limit is reported as such, and a rerun replaces the stuck pod', async () => {
  const refuse = `require('http').createServer((_, answer) => answer.writeHead(429).end(
    '{"errors":[{"code":"TOOMANYREQUESTS","message":"You have reached your pull rate limit"}]}')).listen(5001)`;
  await host.must(['systemd-run', 'node', '-e', refuse]);
  await waitFor(() => host.must('curl -s localhost:5001'));
  const flag = await on.values('loki', { standIn: { image: 'localhost:5001/loki:1' } });
  const { error } = await on.slipway(['install', ...flag]);
  expect(error).toMatchObject({ code: 'image-rate-limited', fix: expect.stringContaining('--registry-mirror') });
  expect((await on.slipway(['status'])).finding('component.loki').message).toContain('limiting pulls');

  await on.install();
  expect(await read('loki-0', '/var/loki/mark')).toBe('logs\n');
});

test.runIf(fullRun)('a release left pending-upgrade is recovered', async () => {
  await killDuringHelm([], 'pending-upgrade');
  expect((await on.slipway(['status'])).error.message).toContain('loki is pending-upgrade');
  expect((await on.install()).changed).toEqual(['component.loki']);
  expect(await on.releases()).toEqual(DEPLOYED);
});

test.step('turning monitoring off removes its releases and keeps its volumes, even ones that Helm would delete', async () => {
  await on.install([
    ...(await on.values(STACK, { grafana: { persistence: { annotations: null } } })),
    ...(await on.values('loki', { singleBinary: { persistence: { enableStatefulSetAutoDeletePVC: true } } })),
  ]);
  await waitFor(async () => (await on.get('pvc', 'storage-loki-0')).metadata.ownerReferences);
  const { code, stdout, stderr } = await host.slipway(['install', '--no-monitoring'], { env: DEFAULTS });
  expect(code, stderr).toBe(0);
  expect(stdout).toContain('Its volumes are kept');
  expect((await on.get('validatingadmissionpolicies,ingresses')).items).toEqual([]);
  expect(await on.releases()).toEqual({});
  expect((await on.get('deployments,statefulsets,daemonsets,services')).items).toEqual([]);
  expect(await on.claims()).toEqual(claims);
  expect(await on.releases('cert-manager')).toEqual({ 'cert-manager': 'deployed' });

  const both = await on.slipway(['install', '--auto-install']);
  expect(both).toMatchObject({ code: 64, error: { message: expect.stringContaining('cannot skip a component') } });
});

test.step('monitoring is reinstalled with its data, despite an old CRD and a first revision left pending', async () => {
  const schema = '/spec/versions/0/schema/openAPIV3Schema';
  const old = { type: 'object', properties: { spec: { type: 'object' } } };
  await on.kubectl(
    'patch',
    'crd',
    CRD,
    '--type=json',
    '-p',
    JSON.stringify([{ op: 'replace', path: schema, value: old }]),
  );
  await killDuringHelm(['--monitoring'], 'pending-install');
  await on.install(['--monitoring', '--environment', 'staging']);

  expect(await on.releases()).toEqual(DEPLOYED);
  expect(JSON.stringify((await on.get('crd', CRD)).spec).length).toBeGreaterThan(262_144);
  expect((await on.get('prometheus', `${STACK}-prometheus`)).spec.retention).toMatch(/^\d+d$/);
  expect(await on.claims()).toEqual(claims);
  expect(await read('loki-0', '/var/loki/mark')).toBe('logs\n');
  expect(await read(GRAFANA, '/var/lib/grafana/mark')).toBe('dashboards\n');
  expect(await readPassword()).toBe(password);
});

test.step('uninstall --keep-data and an install restore the same PVCs and password', async () => {
  const { code, stderr } = await on.slipway(['uninstall', '--force', '--keep-data']);
  expect(code, stderr).toBe(0);
  expect(await on.releases()).toEqual({});
  await on.install(['--no-agent']);
  expect(await on.claims()).toEqual(claims);
  expect(await read(GRAFANA, '/var/lib/grafana/mark')).toBe('dashboards\n');
  expect(await readPassword()).toBe(password);
});

test("monitoring's namespace is kept if it contains an object whose owner is kept", async () => {
  const [{ apiVersion, kind, metadata: node }] = (await on.get('nodes')).items;
  const metadata = { name: 'theirs', ownerReferences: [{ apiVersion, kind, name: node.name, uid: node.uid }] };
  const input = JSON.stringify({ apiVersion: 'v1', kind: 'ConfigMap', metadata });
  await host.kubectl(['-n', NAMESPACE, 'create', '-f', '-'], { input });
  const { keeps } = await on.slipway(['uninstall', '--dry-run']);
  await on.kubectl('delete', 'configmap', 'theirs');
  expect(keeps).toEqual([
    `namespace ${NAMESPACE}, which also contains ConfigMap ${NAMESPACE}/theirs`,
    expect.stringContaining('the timer slipway-renew'),
  ]);
});

test('a plain uninstall removes all of monitoring, and keeps the essential add-ons', async () => {
  const { code, stderr } = await on.slipway(['uninstall', '--force']);
  expect(code, stderr).toBe(0);
  expect(await on.kubectl('get', 'namespaces,crds,pv', '-o', 'name')).not.toMatch(/monitoring|persistentvolume/);
  expect(await on.kubectl('get', 'validatingadmissionpolicies,configmaps', '-A', '-o', 'name')).not.toMatch(
    /pipeops|custom/,
  );
  expect(await on.releases('kube-system')).toEqual({ vpa: 'deployed' });
  expect(await on.releases('cert-manager')).toEqual({ 'cert-manager': 'deployed' });
});

test('a host that is too small continues without monitoring, unless it was asked for', async () => {
  const small = toolsOn(await lab.host('small', { memoryMb: 2048 }));
  const { steps, finding } = await small.install(['--dry-run']);
  expect(finding('monitoring.size')).toMatchObject({
    level: 'warn',
    message: expect.stringContaining('Continuing without monitoring'),
  });
  expect(steps.map(({ id }) => id)).not.toContain('component.loki');

  const asked = await small.slipway(['install', '--monitoring']);
  expect(asked).toMatchObject({ code: 1, changed: [] });
  expect(asked.finding('monitoring.size').level).toBe('fail');
});
