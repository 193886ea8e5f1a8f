// Alerts and HTTPS on a cluster that Slipway did not make, and through a fleet.
import { describe, expect, test } from 'vitest';
import { fullRun, type Host, useLab } from '../lab/index.ts';
import { register } from './monitoring/https.ts';
import { startWebhook } from './monitoring/webhook.ts';
import { allowSsh, writeFleet } from './support/fleet.ts';
import { toolsOn } from './support/monitoring.ts';
import { succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

describe.runIf(fullRun)('on the server of a k3s that someone else set up', () => {
  let host: Host;
  let on: ReturnType<typeof toolsOn>;
  useLab(async (lab) => {
    ({ host } = await lab.cluster());
    on = toolsOn(host);
  });
  const create = (object: object) => host.kubectl(['create', '-f', '-'], { input: JSON.stringify(object) });

  const test = useSteps();

  test.step('a webhook without monitoring is a warning; --acme-email installs cert-manager and finds the IngressClass', async () => {
    await host.kubectl(['annotate', 'ingressclass', 'traefik', 'ingressclass.kubernetes.io/is-default-class-']);
    await create({
      apiVersion: 'networking.k8s.io/v1',
      kind: 'IngressClass',
      metadata: { name: 'zeta', annotations: { 'ingressclass.kubernetes.io/is-default-class': 'true' } },
      spec: { controller: 'example.com/zeta' },
    });
    const { finding } = await on.install(['--no-agent', '--acme-email', 'a@lab.test'], {
      SLIPWAY_ALERT_WEBHOOK: 'https://hook.lab.test/',
    });
    expect(finding('alerts.webhook')).toMatchObject({
      level: 'warn',
      message: expect.stringContaining('monitoring is off'),
    });
    expect(await on.releases('cert-manager')).toEqual({ 'cert-manager': 'deployed' });
    expect((await on.slipway(['status'])).finding('https.issuer').message).toContain('not ready yet');
    expect((await register(host, 'a@lab.test')).spec.acme.solvers[0].http01.ingress.ingressClassName).toBe('zeta');
    expect((await on.install()).changed).toEqual([]);
  });

  test.step('an uninstall keeps the issuer only while an Ingress needs it, and leaves no webhook and no directory', async () => {
    await on.install(['--monitoring', '--environment', 'dev'], { SLIPWAY_ALERT_WEBHOOK: 'https://hook.lab.test/' });
    expect(await host.exists('/var/lib/slipway/metrics')).toBe(true);
    const annotation = '--annotation=cert-manager.io/cluster-issuer=letsencrypt';
    await host.kubectl(['create', 'ingress', 'shop', '--rule=shop.lab.test/*=shop:80', annotation]);
    const { keeps } = await on.slipway(['uninstall', '--dry-run']);
    expect(keeps).toContain('the ClusterIssuer letsencrypt, in use by Ingress default/shop');

    await host.kubectl(['delete', 'ingress', 'shop']);
    await succeed(host, ['uninstall', '--force']);
    expect(await host.kubectl(['get', 'clusterissuers,secrets', '-A', '-o', 'name'])).not.toMatch(
      /letsencrypt|webhook/,
    );
    expect(await host.exists('/var/lib/slipway/metrics')).toBe(false);
  });

  test("someone else's issuer of that name is neither changed nor removed", async () => {
    const spec = { selfSigned: {} };
    await create({ apiVersion: 'cert-manager.io/v1', kind: 'ClusterIssuer', metadata: { name: 'letsencrypt' }, spec });
    const { finding } = await on.install(['--no-agent', '--acme-email', 'a@lab.test']);
    expect(finding('https.issuer').message).toContain('was not created by Slipway and is not changed');
    await on.install(['--unset', 'acme-email']);
    await succeed(host, ['uninstall', '--force']);
    expect((await on.get('clusterissuer', 'letsencrypt')).spec).toEqual(spec);
  });
});

describe.runIf(fullRun)('a fleet', () => {
  const lab = useLab();

  test('reads the webhook from a file beside the fleet file, and stores the address on no host', async () => {
    const [control, server] = await Promise.all([lab.host('control'), lab.host('server')]);
    await allowSsh(control, [server]);
    const hook = await startWebhook(lab, control);
    await control.write('/root/webhook.txt', `${hook.origin}/Zk3planted9\n`);
    await writeFleet(control, { servers: [server.address], settings: { 'alert-webhook-file': 'webhook.txt' } });
    const applied = await succeed(control, ['fleet', 'apply', '--yes', '--no-agent', '--monitoring', '--verbose']);
    await succeed(server, ['alert', 'test']);
    expect(await hook.received()).toMatchObject([{ path: '/Zk3planted9' }]);
    expect(JSON.stringify(applied)).not.toContain('planted');
    for (const host of [control, server])
      expect((await host.run('grep -rIl planted9 /var/lib/slipway /tmp /run/slipway')).stdout).toBe('');
  });
});
