// Conditions that block an install, on a real host and a real API server.
import { expect, onTestFinished, test } from 'vitest';
import { fullRun, type Host, useLab, waitFor } from '../../lab/index.ts';
import { slipwayJson } from '../support/slipway.ts';
import { slipway } from './checking.ts';

const AGENT = 'pipeops-system';
const MONITORING = ['--no-agent', '--monitoring', '--environment', 'dev', '--skip-check', 'monitoring.size'];

let host: Host;
let laptop: Host;

useLab(async (lab) => {
  host = await lab.host('hardened');
  if (!fullRun) return;
  const { kubeconfigText } = await lab.cluster();
  laptop = await lab.host('laptop');
  await laptop.write('/root/.kube/config', kubeconfigText, { mode: 0o600 });
});

const kubectl = (line: string) => laptop.kubectl(line.split(' '));
const apply = (object: object) => laptop.kubectl(['apply', '-f', '-'], { input: JSON.stringify(object) });
const existing = (...args: string[]) => slipwayJson(laptop, [...args, '--cluster-type', 'existing']);
const alarms = async (...args: string[]) =>
  (await existing('check', ...args)).findings
    .filter(({ id, level }) => id.startsWith('cluster.') && level !== 'pass')
    .map(({ level, id, message }) => `${level} ${id} ${message}`)
    .join('\n');
/** Admission takes a moment to learn of a change. */
const alarm = (pattern: RegExp, ...args: string[]) =>
  expect.poll(() => alarms(...args), { timeout: 30_000 }).toMatch(pattern);

test('mount options are found behind a link and a bind mount, and a plain host has no warning', async () => {
  const plain = await slipway(host, ['install', '--dry-run', '--cluster-init']);
  expect(plain.findings.filter(({ id, level }) => level === 'warn' && id !== 'disk.latency')).toEqual([]);
  expect(plain.finding['disk.latency'].message).toMatch(/\d ms/);

  await host.must(`mkdir -p /srv/disk /var/cache/slipway; ln -s /srv/disk /var/lib/rancher
    for path in /srv/disk /var/cache/slipway; do mount --bind $path $path; mount -o remount,bind,noexec $path; done`);
  const { error, failed, finding } = await slipway(host, ['install', '--yes', '--cert-manager']);
  expect([error.code, ...failed]).toEqual(['preflight-failed', 'disk.mounts', 'disk.cache']);
  expect(finding['disk.mounts'].fix).toContain('remount,exec /srv/disk');

  await host.must('rm /var/lib/rancher');
  await host.write('/etc/rancher/k3s/config.yaml', 'kubelet-arg: [root-dir=/srv/disk/kubelet]\n');
  expect((await slipway(host, ['check'])).finding['disk.mounts'].message).toContain('/srv/disk/kubelet/pods');
});

test.runIf(fullRun)('a cordon, a quota and Pod Security are found before anything is created', async () => {
  expect(await alarms('--monitoring')).toBe('');
  const { steps } = await existing('install', ...MONITORING, '--dry-run');
  expect(steps.map(({ title }) => title).join()).toContain('privileged for Pod Security');

  await kubectl('cordon cluster');
  expect(await alarms()).toMatch(/^fail cluster.nodes .*cordoned/);
  await kubectl('uncordon cluster');

  await kubectl('create namespace tight');
  await kubectl('label namespace tight pod-security.kubernetes.io/enforce=restricted');
  await alarm(/^$/, '--namespace', 'tight');
  await alarm(/^fail cluster.admission .*PodSecurity/, ...MONITORING, '--monitoring-namespace', 'tight');
  await kubectl('-n tight create quota small --hard=limits.memory=64Mi');
  await alarm(/^fail cluster.admission .*exceeded quota: small/, '--namespace', 'tight');
});

test.runIf(fullRun)('a dead webhook is reported only if it covers the namespace', async () => {
  const exempt = { key: 'kubernetes.io/metadata.name', operator: 'NotIn', values: [AGENT] };
  const webhook = {
    apiVersion: 'admissionregistration.k8s.io/v1',
    kind: 'ValidatingWebhookConfiguration',
    metadata: { name: 'dead' },
    webhooks: [
      {
        name: 'dead.example.com',
        admissionReviewVersions: ['v1'],
        sideEffects: 'None',
        clientConfig: { service: { name: 'gone', namespace: 'default' } },
        rules: [{ apiGroups: [''], apiVersions: ['v1'], operations: ['CREATE'], resources: ['pods'] }],
        namespaceSelector: { matchExpressions: [exempt] },
      },
    ],
  };
  onTestFinished(async () => void (await kubectl('delete validatingwebhookconfiguration dead')));
  await apply(webhook);
  await alarm(/^fail cluster.admission .*dead.example.com/, '--namespace', 'other');
  expect(await alarms()).toBe('');
});

test.runIf(fullRun)('an APIService without a Service is named by uninstall, and by an install meanwhile', async () => {
  expect((await existing('install', '--yes', '--no-verify')).error).toBeFalsy();
  const service = { name: 'gone', namespace: 'default' };
  await apply({
    apiVersion: 'apiregistration.k8s.io/v1',
    kind: 'APIService',
    metadata: { name: 'v1.example.com' },
    spec: { group: 'example.com', version: 'v1', groupPriorityMinimum: 100, versionPriority: 100, service },
  });
  await kubectl('wait apiservice/v1.example.com --for=condition=Available=False');
  const { error } = await existing('uninstall', '--yes', '--timeout', '90s');
  expect(error).toMatchObject({ code: 'namespace-stuck', fix: expect.stringContaining('apiservice v1.example.com') });
  expect((await existing('install', '--yes')).findings).toContainEqual(
    expect.objectContaining({ id: 'cluster.namespace', level: 'fail', message: expect.stringContaining('v1.example') }),
  );

  await kubectl('delete apiservice v1.example.com');
  expect((await existing('uninstall', '--yes')).error).toBeFalsy();
  await waitFor(async () => (await kubectl(`get namespace ${AGENT} --ignore-not-found`)) === '');
});

test.runIf(fullRun)("a chart whose pods a quota refuses stops with the quota's name", async () => {
  await kubectl('create namespace cert-manager');
  await kubectl('-n cert-manager create quota none --hard=pods=0');
  const { error } = await existing('install', '--yes', '--no-agent', '--cert-manager', '--timeout', '90s');
  expect(error).toMatchObject({ code: 'pod-refused', evidence: expect.stringContaining('exceeded quota: none') });
});
