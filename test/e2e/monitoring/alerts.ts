// Real node-exporter, Prometheus and Alertmanager deliver to a webhook, on a k3s server.
import { expect } from 'vitest';
import { fullRun, type Host, type Lab, waitFor } from '../../lab/index.ts';
import { DEFAULTS, NAMESPACE, STACK, toolsOn } from '../support/monitoring.ts';
import { useSteps } from '../support/steps.ts';
import { testRules } from './rules.ts';
import { NO_ANSWER, startWebhook } from './webhook.ts';

const PATH = '/hook/Zk3planted9?key=Qw7planted2';
const SLACK_PATH = '/services/T0LAB/B0LAB/Xy5planted4';
const METRICS = '/var/lib/slipway/metrics';
const ALERTMANAGER = `/api/v1/namespaces/${NAMESPACE}/services/${STACK}-alertmanager:9093/proxy/api/v2`;

export function alertTests(lab: Lab, server: () => Host) {
  let on: ReturnType<typeof toolsOn>;
  let hook: Awaited<ReturnType<typeof startWebhook>>;
  const said: string[] = [];
  const slipway = async (args: string[], env = {}) => {
    const result = await on.slipway([...args, '--verbose'], env);
    said.push(JSON.stringify(result));
    return result;
  };
  const alertsAt = async (path: string) =>
    (await hook.received()).filter((each) => each.path === path).flatMap(({ body }) => body.alerts);

  const test = useSteps();

  test.step('one setting configures Alertmanager, and `alert test` proves the delivery', async () => {
    on = toolsOn(server());
    hook = await startWebhook(lab, server());
    await server().write('/run/hook/address', `\ufeff${hook.origin}${PATH}\r\n`);
    const route = { group_wait: '1s', group_interval: '1s' };
    const receivers = [{ name: 'theirs', webhook_configs: [{ url: `${hook.origin}/theirs` }] }];
    const values = await on.values(STACK, {
      alertmanager: { config: { route: { ...route, receiver: 'theirs' }, receivers } },
    });
    const installed = await slipway(['install', '--alert-webhook-file', '/run/hook/address', ...values]);
    expect(installed.code, installed.stderr).toBe(0);

    expect((await slipway(['alert', 'test', '--dry-run'])).delivered).toBe(false);
    const { code, stderr, delivered, alert } = await slipway(['alert', 'test']);
    expect([code, delivered], stderr).toEqual([0, true]);
    expect((await alertsAt(PATH)).map(({ labels }) => labels.test)).toEqual([alert.id]);
    expect(await on.kubectl('get', '--raw', `${ALERTMANAGER}/alerts`)).not.toContain(alert.id);
    expect((await slipway(['status'])).finding('alerts').level).toBe('pass');
    expect((await slipway(['install'])).changed).toEqual([]);
  });

  test("a failed backup's alert reaches the webhook and the user's own receiver, and Watchdog reaches neither", async () => {
    expect(await server().must(['stat', '-c', '%U %a', METRICS])).toBe('root 755\n');
    await server().write(`${METRICS}/test.prom`, 'slipway_backup_last_failure_timestamp_seconds 1\n');
    await waitFor(async () => (await on.kubectl('get', '--raw', `${ALERTMANAGER}/alerts`)).includes('Watchdog'));
    for (const path of [PATH, '/theirs']) {
      const { labels } = await waitFor(async () => (await alertsAt(path)).find(({ labels }) => !labels.test));
      expect(labels).toMatchObject({ alertname: 'SlipwayBackupFailed', cluster: 'default-cluster' });
    }
    await server().must(['rm', `${METRICS}/test.prom`]);
    await waitFor(async () => (await alertsAt(PATH)).some(({ status }) => status === 'resolved'));
    expect(JSON.stringify(await hook.received())).not.toContain('Watchdog');
  });

  test('promtool finds that each rule fires, and none on a healthy cluster', async () => {
    await testRules(server(), (await on.valuesOf(STACK)).additionalPrometheusRulesMap.slipway.groups);
  });

  test('a refusing webhook and a dead one each get their error, and nothing shows the address', async () => {
    await hook.refuseWith(404);
    const refused = await slipway(['alert', 'test']);
    expect(refused).toMatchObject({ code: 1, delivered: false, error: { code: 'webhook-refused' } });
    expect(refused.error.evidence).toContain('404: Cannot POST [redacted]');
    await hook.refuseWith();
    await hook.stop();
    const dead = await slipway(['alert', 'test']);
    expect(dead.error).toMatchObject({ code: 'webhook-unreachable', evidence: expect.stringContaining('refused') });
    await hook.start();

    await slipway(['config']);
    expect((await slipway(['diagnostics', '--output', '/run/hook/report.tar.gz'])).code).toBe(0);
    const left = await server().must('cat /var/lib/slipway/{logs,receipts}/*; tar -xzOf /run/hook/report.tar.gz');
    expect(left, "Alertmanager's log is in the report").toContain('Notify attempt failed');
    const objects = await on.kubectl('get', 'configmaps,pods,statefulsets', '-A', '-o', 'yaml');
    const everything = [left, objects, JSON.stringify(await on.valuesOf(STACK)), ...said].join('\n');
    expect(everything.split('\n').filter((line) => /planted[249]/.test(line))).toEqual([]);
  });

  test.runIf(fullRun)('a new address is in use as soon as the install ends, and Slack gets its format', async () => {
    const args = ['install', '--component-values', `${STACK}=none`];
    const { code, stdout, stderr } = await server().slipway(args, {
      user: 'dev',
      env: { ...DEFAULTS, SLIPWAY_ALERT_WEBHOOK: hook.origin + SLACK_PATH },
    });
    expect(code, stderr).toBe(0);
    expect(stdout).toContain('Alerts are sent to Slack');
    const { alert, error } = await slipway(['alert', 'test']);
    expect(error).toBeUndefined();
    const { path, body } = (await hook.received()).at(-1);
    expect(path).toBe(SLACK_PATH);
    expect(body.attachments[0]).toMatchObject({
      title: expect.stringContaining(alert.id),
      text: expect.stringContaining('This is a test'),
    });
  });

  test.runIf(fullRun)(
    'a server error, a redirect, a hang, a silence and a lost Secret each fail the test',
    async () => {
      for (const status of [503, 302, NO_ANSWER]) {
        await hook.refuseWith(status);
        expect((await slipway(['alert', 'test'])).error).toMatchObject(
          status === NO_ANSWER
            ? { code: 'webhook-unreachable', evidence: expect.stringContaining('deadline') }
            : { code: 'webhook-refused', evidence: expect.stringContaining(`${status}`) },
        );
      }
      await hook.refuseWith();

      const matchers = [{ name: 'severity', value: 'warning', isRegex: false }];
      const silence = {
        matchers,
        startsAt: new Date(),
        endsAt: new Date(Date.now() + 3_600_000),
        createdBy: 'a',
        comment: 'b',
      };
      const post = ['--header=Content-Type:application/json', `--post-data=${JSON.stringify(silence)}`];
      const pod = `alertmanager-${STACK}-alertmanager-0`;
      await on.kubectl('exec', pod, '--', 'wget', '-qO-', ...post, 'http://127.0.0.1:9093/api/v2/silences');
      expect((await slipway(['alert', 'test'])).error).toMatchObject({ code: 'alert-muted' });

      await on.kubectl('delete', 'secret', 'slipway-alert-webhook');
      expect((await slipway(['status'])).finding('alerts')).toMatchObject({ level: 'fail' });
      expect((await slipway(['alert', 'test'])).error).toMatchObject({ code: 'alertmanager-not-ready' });
      expect((await slipway(['install', '--alert-webhook-file', '/run/hook/address'])).code).toBe(0);
    },
  );

  test('the webhook can be removed', async () => {
    await on.install(['--unset', 'alert-webhook-file', '--component-values', `${STACK}=none`]);
    expect(await on.kubectl('get', 'secrets', '-o', 'name')).not.toContain('alert');
    expect((await on.slipway(['alert', 'test'])).error).toMatchObject({ code: 'alerts-off' });
  });
}
