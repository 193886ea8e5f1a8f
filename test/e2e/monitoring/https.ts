// The ClusterIssuer. No cert-manager runs, so these tests write the status that it would.
import { expect, test } from 'vitest';
import { type Host, waitFor } from '../../lab/index.ts';
import { NO_REAL_MANIFESTS, realManifest } from '../apps/bench.ts';
import { DEFAULTS, toolsOn } from '../support/monitoring.ts';

const ISSUER = 'clusterissuer/letsencrypt';

/** Gives the verdict for which an install waits, once the issuer has this email address. */
export async function register(host: Host, email: string, status = 'True', message = 'Registered') {
  const issuer = await waitFor(async () => {
    const live = JSON.parse(await host.kubectl(['get', ISSUER, '-o', 'json']));
    return live.spec.acme.email === email && live;
  });
  const patch = (more: object, ...flags: string[]) => {
    const conditions = [{ type: 'Ready', status, message, reason: 'Test', ...more }];
    return host.kubectl(['patch', ISSUER, ...flags, '--type=merge', '-p', JSON.stringify({ status: { conditions } })]);
  };
  // The stand-in's CRD has no status subresource.
  await patch({ observedGeneration: issuer.metadata.generation }, '--subresource=status').catch(() => patch({}));
  return issuer;
}

export function httpsTests(server: () => Host) {
  const issuers = () => server().kubectl(['get', 'clusterissuers', '-o', 'name']);

  test("https: the ClusterIssuer passes cert-manager's real CRD", async ({ skip }) => {
    skip(!!NO_REAL_MANIFESTS, NO_REAL_MANIFESTS);
    const input = realManifest('cert-manager/cert-manager.io_clusterissuers.yaml');
    await server().kubectl(['delete', 'crd', 'clusterissuers.cert-manager.io']);
    await server().kubectl(['create', '-f', '-'], { input });
    await waitFor(async () => (await issuers()) === '');
    // Slipway applies strictly, so the API server would refuse a field that the CRD lacks.
    const [, { spec }] = await Promise.all([
      toolsOn(server()).install(['--acme-email', 'a@lab.test', '--acme-server', 'https://acme.lab.test/dir']),
      register(server(), 'a@lab.test'),
    ]);
    expect(atob(spec.acme.caBundle)).toContain('BEGIN CERTIFICATE');
  });

  test('https: the summary shows the annotation, status follows the issuer, and unsetting removes it', async () => {
    const on = toolsOn(server());
    const [{ code, stdout, stderr }, { spec }] = await Promise.all([
      server().slipway(['install', '--acme-email', 'b@lab.test', '--unset', 'acme-server'], { env: DEFAULTS }),
      register(server(), 'b@lab.test'),
    ]);
    expect(code, stderr).toBe(0);
    expect(stdout).toContain('cert-manager.io/cluster-issuer: letsencrypt');
    expect(spec.acme).toEqual({
      email: 'b@lab.test',
      server: 'https://acme-v02.api.letsencrypt.org/directory',
      privateKeySecretRef: { name: 'slipway-acme-account' },
      solvers: [{ http01: { ingress: { ingressClassName: 'traefik' } } }],
    });
    expect((await on.slipway(['status'])).finding('https.issuer').level).toBe('pass');
    await register(server(), 'b@lab.test', 'False', 'The contact is refused');
    expect((await on.slipway(['status'])).finding('https.issuer')).toMatchObject({
      level: 'fail',
      message: expect.stringContaining('The contact is refused'),
    });

    expect((await on.install(['--unset', 'acme-email'])).changed).toContain('https.remove-issuer');
    expect(await issuers()).toBe('');
  });
}
