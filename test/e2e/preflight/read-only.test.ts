import { describe, expect, test } from 'vitest';
import { fullRun, useLab } from '../../lab/index.ts';
import { allowSsh, writeFleet } from '../support/fleet.ts';
import { succeed } from '../support/slipway.ts';

describe.runIf(fullRun)('a host whose /usr is read-only', () => {
  const lab = useLab();

  test('gets k3s and Slipway in /opt/bin, and a reset removes k3s', { timeout: 600_000 }, async () => {
    const [control, server] = await Promise.all([lab.host('control'), lab.host('server')]);
    await server.must('mount --bind /usr/local /usr/local; mount -o remount,bind,ro /usr/local');
    await allowSsh(control, [server], 'dev');
    await writeFleet(control, { servers: [`dev@${server.address}`] });

    await succeed(control, ['fleet', 'apply', '--yes', '--no-agent']);
    expect(await server.must('/opt/bin/kubectl get nodes')).toMatch(/server +Ready/);
    await succeed(server, ['check'], { user: 'dev' });

    await succeed(control, ['fleet', 'reset', '--yes']);
    expect(await server.must('ls -A /opt/bin')).toBe('slipway\n');
  });
});
