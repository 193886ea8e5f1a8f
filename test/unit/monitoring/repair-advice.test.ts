import { expect, test, vi } from 'vitest';
import { addonFindings } from '../../../src/addons/status.ts';

vi.mock('../../../src/kube/helm/release.ts', async (original) => ({
  ...(await original()),
  listReleases: async () => [{ name: 'loki', namespace: 'watch', scope: 'app', status: 'failed' }],
  findRelease: async () => undefined,
  recordOf: () => ({ info: { description: 'timed out' } }),
}));

test.for([
  ['is on', true, '`slipway install`'],
  ['was only on while auto-install was', undefined, '`slipway install --monitoring`'],
])('status names a command that repairs an add-on that %s', async ([, monitoring, command]) => {
  const kube = { get: async () => undefined, list: async () => [] };
  const settings = { monitoring, monitoringNamespace: 'watch', monitoringSize: 'small', skipCheck: [] };
  const findings = await addonFindings(kube, { ours: false }, settings);
  expect(findings.find(({ id }) => id === 'component.loki')).toMatchObject({
    level: 'fail',
    fix: expect.stringContaining(command),
  });
});
