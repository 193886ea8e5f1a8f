// Monitoring on a cluster that Slipway did not create.
import { readFile } from 'node:fs/promises';
import { expect } from 'vitest';
import { chartArchive } from '../lab/charts/publish.ts';
import { fullRun, type Host, useLab, versions } from '../lab/index.ts';
import { DEFAULTS, NAMESPACE, STACK, toolsOn } from './support/monitoring.ts';
import { useSteps } from './support/steps.ts';

const ASKED = ['--no-agent', '--monitoring', '--environment', 'dev'];
const DEFAULT_CLASS = 'storageclass.kubernetes.io/is-default-class';

let host: Host;
let on: ReturnType<typeof toolsOn>;

const lab = useLab(async (lab) => {
  const { kubeconfigText } = await lab.cluster();
  host = await lab.host('laptop');
  await host.write('/root/.kube/config', kubeconfigText, { mode: 0o600 });
  await host.write('/root/stack.tgz', await readFile(await chartArchive(STACK)));
  on = toolsOn(host, ['--cluster-type', 'existing']);
});

const helm = (...args: string[]) => host.must(['/opt/lab/bin/helm', '-n', NAMESPACE, ...args]);
const spawnInstall = (args: string[]) =>
  host.spawnSlipway(['install', ...ASKED, '--cluster-type', 'existing', ...args], { env: DEFAULTS });
const componentSteps = ({ steps }) => steps.filter(({ id }) => id.startsWith('component.'));

const test = useSteps();

test.step('nothing is installed unless asked, and an existing ingress controller is not changed', async () => {
  expect(componentSteps(await on.install(['--no-agent']))).toEqual([]);
  expect(componentSteps(await on.install(['--ingress']))).toMatchObject([
    { id: 'component.traefik', outcome: 'skipped', reason: 'IngressClass traefik already exists' },
  ]);
  expect((await on.get('secrets', '-A', '-l', 'owner=helm')).items).toEqual([]);
});

test.step("someone else's monitoring is found, and neither changed nor removed", async () => {
  await helm('install', STACK, '/root/stack.tgz', '--create-namespace');
  const before = await helm('history', STACK);

  // What is left alone needs no volume.
  await on.kubectl('annotate', 'storageclass', 'local-path', `${DEFAULT_CLASS}-`);
  const asked = await on.install(ASKED);
  await on.kubectl('annotate', 'storageclass', 'local-path', `${DEFAULT_CLASS}=true`);
  expect(asked.finding('monitoring.existing').message).toContain(`Helm release ${NAMESPACE}/${STACK}`);
  const beside = await on.install([...ASKED, '--monitoring-namespace', 'other', '--dry-run']);
  expect(beside.finding('monitoring.existing').message).toContain(`prometheus-${STACK}-prometheus`);
  await on.install(['--no-monitoring']);
  expect(await helm('history', STACK)).toBe(before);
  expect(await on.releases()).toEqual({ [STACK]: 'deployed' });
  await helm('uninstall', STACK);
});

test('a chart that does not match the digest in its index is not used', async () => {
  await lab.mirror.fault('.tgz', { corrupt: true });
  const { error } = await on.slipway(['install', ...ASKED]);
  await lab.mirror.clearFaults();
  expect(error.code).toBe('checksum-mismatch');
  expect(await on.releases()).toEqual({});
});

test.step('with no default storage class, only an install that needs volumes is refused', async () => {
  await on.kubectl('annotate', 'storageclass', 'local-path', `${DEFAULT_CLASS}-`);
  const refused = await on.slipway(['install', ...ASKED]);
  expect(refused).toMatchObject({ code: 1, changed: [] });
  expect(refused.findings.filter(({ level }) => level === 'fail')).toMatchObject([
    { id: 'cluster.storage', fix: expect.stringMatching(/local-path.*--no-monitoring-persistence/) },
  ]);
  await on.install([...ASKED, '--skip-check', 'cluster.storage', '--dry-run']);

  await on.install([...ASKED, '--no-monitoring-persistence']);
  expect(await on.claims()).toEqual({});
});

test.step('a Prometheus that is ready but has no live target is not a success', async () => {
  const dead = await on.values(STACK, { standIn: { target: 'localhost:1' } });
  const running = spawnInstall(dead);
  await running.waitForText('Prometheus has no live target');
  await running.signal('INT');
  expect((await running.done).code).toBe(130);
  expect((await on.slipway(['status'])).finding('monitoring.targets').level).toBe('fail');
});

test.step('while a PVC is Pending, the event that blocks it is shown', async () => {
  const stuck = { apiVersion: 'storage.k8s.io/v1', kind: 'StorageClass', metadata: { name: 'stuck' } };
  await host.kubectl(['apply', '-f', '-'], { input: JSON.stringify({ ...stuck, provisioner: 'example.com/absent' }) });
  const persistent = ['--monitoring-persistence', '--monitoring-storage-class', 'stuck'];
  // Unlike the operator, the stand-in cannot change its StatefulSet's volumes.
  await on.kubectl('delete', 'statefulset', `prometheus-${STACK}-prometheus`);
  const running = spawnInstall(persistent);
  await running.waitForText(/PVC storage-loki-0 is not bound \(.*example.com\/absent/);
  await running.signal('INT');
  await running.done;
  await on.install(['--no-monitoring', '--unset', 'monitoring-storage-class']);
  await on.kubectl('delete', 'pvc', '--all');
});

test.stepIf(fullRun)('Helm 3 installs, replaces a manual revision, and removes', async () => {
  const env = { HELM_VERSION: `v${versions.helm3}` };
  const asked = [...ASKED, '--monitoring-storage-class', 'local-path', '--component-values', `${STACK}=none`];
  const { stderr } = await on.install([...asked, '--verbose'], env);
  expect(stderr).toContain(`helm-v${versions.helm3}`);
  expect(stderr).not.toContain('--server-side');
  expect((await on.install(asked, env)).changed).toEqual([]);

  await helm('rollback', 'alloy', '1');
  expect((await on.slipway(['status'])).finding('revision.alloy').level).toBe('warn');
  expect((await on.install([], env)).changed).toEqual(['component.alloy']);

  const claims = await on.claims();
  await on.install(['--no-monitoring'], env);
  expect(await on.releases()).toEqual({});
  expect(await on.claims()).toEqual(claims);
  expect(Object.keys(claims)).toHaveLength(3);
});

test.stepIf(fullRun)('with auto-install, it warns, and every release is deployed before the agent is', async () => {
  await on.kubectl('annotate', 'storageclass', 'local-path', `${DEFAULT_CLASS}=true`, '--overwrite');
  const { finding, stderr } = await on.install(['--agent', '--monitoring', '--auto-install']);
  expect(finding('auto-install').message).toContain('no authentication');
  expect(await on.releases('pipeops-system')).toEqual({ vpa: 'deployed' });
  const [before, after] = stderr.split('started Deploy the PipeOps agent');
  const release = /^changed (Install|Update) /m;
  expect([release.test(before), release.test(after)]).toEqual([true, false]);
});

test.runIf(fullRun)(
  "what auto-install created is removed with its agent, keeping Grafana's PVC and password",
  async () => {
    expect((await on.slipway(['uninstall', '--force'])).code).toBe(0);
    await helm(
      'install',
      STACK,
      '/root/stack.tgz',
      '--create-namespace',
      '--server-side=false',
      '--set=grafana.persistence.enabled=true',
    );
    await host.kubectl(['-n', 'pipeops-system', 'create', 'deployment', 'pipeops-agent', '--image=busybox:1.37']);
    const claims = await on.claims();
    const { data } = await on.get('secret', `${STACK}-grafana`);

    const { code, stderr } = await on.slipway(['uninstall', '--force', '--keep-data']);
    expect(code, stderr).toBe(0);
    expect(await on.releases()).toEqual({});
    await on.install(ASKED);
    expect(await on.claims()).toMatchObject(claims);
    expect((await on.get('secret', 'grafana-admin')).data).toEqual(data);
  },
);
