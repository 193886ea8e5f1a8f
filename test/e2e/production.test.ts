// Runs the shell blocks of docs/production.md and docs/recovery.md, with the lab's values in place of the examples.
import { readFileSync } from 'node:fs';
import { describe, expect, test } from 'vitest';
import { startS3 } from '../lab/backups.ts';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { settings } from '../lab/settings.ts';
import { register } from './monitoring/https.ts';
import { startWebhook } from './monitoring/webhook.ts';
import { DEFAULTS } from './support/monitoring.ts';
import { succeed } from './support/slipway.ts';

const setUp = readFileSync('docs/production.md', 'utf8');
const recovery = readFileSync('docs/recovery.md', 'utf8');

describe.runIf(fullRun)('the pages "Run it in production" and "Recover a dead server"', () => {
  const lab = useLab();

  test('lead to an app with backups and alerts, and back from a lost server', async () => {
    const [server, outside, s3] = await Promise.all([lab.host('first'), lab.host('outside'), startS3(lab)]);
    const hook = await startWebhook(lab, outside);
    const examples = {
      'your-token': settings.PIPEOPS_TOKEN,
      'https://hooks.slack.com': hook.origin,
      's3:https://s3.example.com/shop-backups': s3.repository('shop-backups'),
      'your-key-id': s3.env.AWS_ACCESS_KEY_ID,
      'your-secret-key': s3.env.AWS_SECRET_ACCESS_KEY,
    };
    const follow = async (host: Host, text: string) => {
      let script = [...text.matchAll(/^```sh\n(.*?)^```/gms)].map(([, block]) => block).join('');
      for (const [example, value] of Object.entries(examples)) script = script.replaceAll(example, () => `'${value}'`);
      // A lab host has no checkout, so it runs the released copy of the same script.
      script = script.replaceAll('./install.sh', `curl -fsSL ${settings.SLIPWAY_RELEASE_URL}/install.sh | bash -s --`);
      const env = { ...settings, ...DEFAULTS, PIPEOPS_TOKEN: undefined };
      const { code, stdout, stderr } = await host.run(`set -o pipefail\n${script}`, { user: 'dev', env });
      expect(code, stdout + stderr).toBe(0);
    };
    const pageOn = async (host: Host) => {
      const address = await host.kubectl(['get', 'service/shop', '-o', 'jsonpath={.spec.clusterIP}']);
      return host.must(['curl', '-fsS', '--max-time', '3', `http://${address}/`]);
    };

    // No cert-manager runs in the lab, so the test gives the issuer its verdict.
    await Promise.all([
      follow(server, setUp),
      waitFor(() => register(server, 'ops@your-company.com'), { timeoutMs: 300_000 }),
    ]);
    expect(JSON.stringify(await hook.received())).toContain('SlipwayTestAlert');
    const page = await waitFor(() => pageOn(server));
    expect(page).toMatch(/^Open since /);
    const ingress = JSON.parse(await server.kubectl(['get', 'ingress/shop', '-o', 'json']));
    await server.kubectl(['get', 'clusterissuer', ingress.metadata.annotations['cert-manager.io/cluster-issuer']]);
    const { cluster_id } = (await lab.pipeops.registrations()).at(-1);

    await server.destroy();
    const before = (await lab.pipeops.registrations()).length;
    const second = await lab.host('second');
    await follow(second, recovery);
    expect(await waitFor(() => pageOn(second))).toBe(page);
    expect((await lab.pipeops.registrations()).slice(before).at(-1)).toMatchObject({ cluster_id });
    await second.must('systemctl is-active slipway-backup.timer slipway-renew.timer');
    await succeed(second, ['alert', 'test']);
  });
});
