import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { formatOf, withoutWebhook } from '../../../src/addons/alerts/webhook.ts';
import { planAddons, releasesFor } from '../../../src/addons/plan.ts';
import { DISTROS } from '../../../src/distros/list.ts';
import { stepsOf } from '../../../src/engine/plan.ts';
import { redact } from '../../../src/engine/redact.ts';
import { mergeValues } from '../../../src/engine/values.ts';
import { Cluster } from '../../../src/kube/cluster.ts';
import { parseSetting, readOverrides, resolveSettings, toRemember } from '../../../src/settings/resolve.ts';

const directory = mkdtempSync(join(tmpdir(), 'slipway-alerts-'));
afterAll(() => rmSync(directory, { recursive: true }));

const ADDRESS = 'https://alerts.example.com/hook/Zk3planted9?key=Qw7planted2';
const K3S = { ...DISTROS.k3s.capabilities, ours: true };

function file(text: string) {
  writeFileSync(join(directory, 'file'), text);
  return join(directory, 'file');
}
const fromFlag = (text: string) => readOverrides(['alertWebhook'], { alertWebhook: text }, {});
const withValues = (values: object) => ({ componentValues: [`kube-prometheus-stack=${file(JSON.stringify(values))}`] });
const valuesFor = (given: object, capabilities = K3S) =>
  mergeValues(releasesFor(resolveSettings(given), capabilities, 'small')[0].values);

describe("the webhook's address", () => {
  test.each([`\ufeff${ADDRESS}\r\n\r\n`, ` "${ADDRESS}" \n`, ADDRESS.replace('https://alerts', 'HTTPS://Alerts')])(
    'is the same when it is saved as %j',
    async (text) => expect(await fromFlag(file(text))).toEqual({ alertWebhook: ADDRESS }),
  );

  test.each([
    ['\n', 'is empty'],
    ['example.com/planted-1', 'begins with https://'],
    ['ftp://example.com/planted-2', 'begins with https://'],
    ['https://example.com/planted-3\nhttps://example.com/planted-4', 'one line'],
    ['SLIPWAY_ALERT_WEBHOOK=https://example.com/planted-5', "variable's name"],
    ['<https://example.com/planted-6>', 'angle bracket'],
    ['https://example.com/planted-7?key={{key}}', 'placeholder'],
    ['https://example.com/planted-100%', '%25'],
  ])('%j is refused without being shown', async (text, cause) => {
    const { code, message } = await fromFlag(file(text)).catch((error) => error);
    expect([code, message]).toEqual(['bad-setting', expect.stringContaining(cause)]);
    expect(message).not.toContain('planted');
  });

  test('is not shown when it is passed instead of its file', async () => {
    const { message } = await fromFlag('https://example.com/planted-8').catch((error) => error);
    expect(message).toBe('--alert-webhook-file must be the path of a file that contains the secret, not a URL.');
  });

  test('is masked in the pieces that a server or Alertmanager echoes, and plain words are not', () => {
    parseSetting('alertWebhook', ADDRESS, 'It');
    expect(redact('Cannot POST /hook/Zk3planted9, bad key Qw7planted2')).not.toContain('planted');
    expect(redact('a hook')).toBe('a hook');
    expect(withoutWebhook('lookup alert: no such host, alertmanager', 'http://alert/')).toBe(
      'lookup [redacted]: no such host, alertmanager',
    );
  });

  test('stays in force until it is unset, and no receipt gets it', () => {
    const previous = { alertWebhook: ADDRESS };
    expect(resolveSettings({}, previous).alertWebhook).toBe(ADDRESS);
    for (const name of ['alert-webhook', 'alert-webhook-file'])
      expect(resolveSettings({ unset: [name] }, previous).alertWebhook).toBeUndefined();
    for (const where of ['host', 'cluster'] as const)
      expect(toRemember(resolveSettings(previous), where)).not.toHaveProperty('alertWebhook');
  });

  test.each([
    ['https://hooks.slack.com/services/T0/B0/x', 'slack'],
    ['https://discord.com/api/webhooks/1/x', 'discord'],
    ['https://chat.example.com/hooks/abcdefghijklmnopqrstuvwxyz', 'mattermost'],
    ['https://example.westus.logic.azure.com:443/workflows/x', 'teams'],
    ['https://hooks.slack.com.example.com/slack', 'webhook'],
  ])('%s is for %s', (address, format) => expect(formatOf(address)).toBe(format));

  test("for Discord gets the suffix for Slack's format once", () => {
    const addressToCall = (text: string) => parseSetting('alertWebhook', text, 'It');
    const called = addressToCall('https://discord.com/api/webhooks/1/x/?thread_id=2');
    expect([called, addressToCall(called)]).toEqual(
      Array(2).fill('https://discord.com/api/webhooks/1/x/slack?thread_id=2'),
    );
  });
});

describe("the user's own values", () => {
  test('keep every entry of a list that Slipway adds to', () => {
    const route = { receiver: 'mail', routes: [{ receiver: 'pager', matchers: ['team = db'] }] };
    const containers = [{ name: 'alertmanager', env: [{ name: 'TZ', value: 'UTC' }] }];
    const values = valuesFor({
      alertWebhook: ADDRESS,
      caFile: '/ca.crt',
      ...withValues({
        alertmanager: {
          config: { route, receivers: [{ name: 'mail' }, { name: 'pager' }] },
          alertmanagerSpec: { secrets: ['smtp'], containers },
        },
        additionalPrometheusRules: [{ name: 'mine', groups: [] }],
        'prometheus-node-exporter': { extraArgs: ['--collector.systemd'] },
      }),
    });
    const names = (list) => list.map(({ name }) => name);
    const { config, alertmanagerSpec } = values.alertmanager;
    expect(names(config.receivers)).toEqual(['null', 'mail', 'pager', 'slipway-webhook', 'slipway-webhook-test']);
    expect(config.route.routes.at(-1)).toEqual(route);
    expect(alertmanagerSpec.secrets).toEqual(['smtp', 'slipway-alert-webhook']);
    expect(alertmanagerSpec.containers.map(({ env }) => names(env))).toEqual([['TZ', 'SSL_CERT_DIR']]);
    // The chart would ignore their list beside a map.
    expect([names(values.additionalPrometheusRules), values.additionalPrometheusRulesMap]).toEqual([
      ['mine', 'slipway'],
      undefined,
    ]);
    expect(values['prometheus-node-exporter'].extraArgs).toEqual([
      '--collector.systemd',
      expect.stringContaining('textfile'),
    ]);
    expect(JSON.stringify(values)).not.toMatch(/planted|example\.com/);
  });

  test('for Alertmanager are pointed to the release that contains it', () => {
    expect(() => parseSetting('componentValues', 'Alertmanager=alerts.yaml', 'It')).toThrow(
      /under the key alertmanager, and pass kube-prometheus-stack=FILE.*--alert-webhook-file/,
    );
  });
});

test("no rule expects an agent that is turned off, and no directory is created on someone else's nodes", () => {
  expect(JSON.stringify(valuesFor({ namespace: 'agents' }))).toContain('namespace=\\"agents\\"');
  expect(JSON.stringify(valuesFor({ agent: false }))).not.toContain('SlipwayAgent');
  expect(JSON.stringify(valuesFor({ monitoring: true }, { ...K3S, ours: false }))).not.toContain('hostPath');
});

describe('a setting that can have no effect is named', () => {
  const plan = (given: object, memoryMb = 4000) =>
    planAddons(
      new Cluster('k3s', { files: [join(directory, 'absent')] }, K3S),
      resolveSettings(given),
      { cpus: 2, memoryMb },
      new AbortController().signal,
    );
  const warnings = async (given: object, memoryMb?: number) =>
    (await plan(given, memoryMb)).findings
      .filter(({ id }) => /^(alerts|https)\./.test(id))
      .map(({ message }) => message);

  test.each([
    [{ alertWebhook: ADDRESS, monitoring: false }, 'monitoring is off'],
    [{ alertWebhook: 'http://localhost:9000/' }, 'loopback'],
    [{ acmeEmail: 'a@example.com', certManager: false }, 'cert-manager is off'],
    [{ acmeEmail: 'a@example.com', ingress: false }, 'no ingress controller'],
    [{ acmeServer: 'https://acme.example.com/directory' }, 'without --acme-email'],
  ])('%j', async (given, cause) => expect(await warnings(given)).toEqual([expect.stringContaining(cause)]));

  test.each([
    [{ enabled: false }, 'turn Alertmanager off'],
    [{ alertmanagerSpec: { useExistingSecret: true } }, 'alertmanagerSpec.useExistingSecret'],
    [{ tplConfig: true, stringConfig: 'route: {}' }, 'stringConfig'],
  ])('with the values %j', async (alertmanager, cause) => {
    const given = { alertWebhook: ADDRESS, ...withValues({ alertmanager }) };
    expect(await warnings(given)).toEqual([expect.stringContaining(cause)]);
    expect(JSON.stringify(valuesFor(given))).not.toContain('slipway-alert-webhook');
  });

  test('on a host too small for monitoring, where the address is not stored', async () => {
    expect(await warnings({ alertWebhook: ADDRESS }, 2000)).toEqual([expect.stringContaining('too small')]);
    expect(stepsOf((await plan({ alertWebhook: ADDRESS }, 2000)).plan).map(({ id }) => id)).not.toContain(
      'alerts.store',
    );
  });
});

describe('ACME', () => {
  test('turns cert-manager on in a cluster that Slipway did not create, and nothing else', () => {
    const releases = releasesFor(resolveSettings({ acmeEmail: 'a@example.com' }), { ...K3S, ours: false }, 'small');
    expect(releases.map(({ name }) => name)).toEqual(['cert-manager']);
  });

  test('takes an address and a server as people write them', () => {
    expect(parseSetting('acmeEmail', ' mailto:Ops+k8s@Example.COM\r', 'It')).toBe('Ops+k8s@example.com');
    expect(parseSetting('acmeServer', 'Staging', 'It')).toContain('//acme-staging-v02.');
  });

  test.each([
    ['acmeEmail', 'ops'],
    ['acmeEmail', 'ops@localhost'],
    ['acmeEmail', 'a@example.com,b@example.com'],
    ['acmeEmail', 'Ops <ops@example.com>'],
    ['acmeServer', 'stagin'],
    ['acmeServer', 'http://acme.example.com/directory'],
  ] as const)('refuses %s %s', (key, text) => expect(() => parseSetting(key, text, 'It')).toThrow('must be'));
});
