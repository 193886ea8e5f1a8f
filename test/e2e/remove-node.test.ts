// Servers and dead machines. The removal of a running worker is in join.test.ts, and of containers in contract.test.ts.
import { describe, expect } from 'vitest';
import { fullRun, type Host, useLab } from '../lab/index.ts';
import { populate } from './support/node-workloads.ts';
import { nodesOf } from './support/nodes.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';
import { workspace } from './support/volumes.ts';

describe.runIf(fullRun)('remove-node among three servers', { timeout: 900_000 }, () => {
  let s1: Host;
  let s2: Host;
  let s3: Host;
  useLab(async (lab) => {
    [s1, s2, s3] = await Promise.all(['s1', 's2', 's3'].map((name) => lab.host(name)));
    await succeed(s1, ['install', '--yes', '--no-agent', '--cluster-type', 'k3s', '--cluster-init']);
    const env = {
      K3S_URL: `https://${s1.address}:6443`,
      K3S_TOKEN: await s1.read('/var/lib/rancher/k3s/server/token'),
    };
    await succeed(s2, ['join-server', '--yes', '--data-dir', '/srv/k3s'], { env });
    await succeed(s3, ['join-server', '--yes'], { env });
  });
  const members = async () => (await s1.must('etcdctl member list')).trim().split('\n').length;
  const refusal = async (name: string) => (await slipwayJson(s1, ['remove-node', name, '--yes'])).error?.code;

  const test = useSteps();

  test.step('with one server down, removing another is refused for quorum, and the dead one can be removed with its volumes', async () => {
    expect(await refusal('s1')).toBe('node-is-this-host');
    const shop = await populate(s1, 's3');
    await s3.stop();
    expect(await refusal('s2')).toBe('node-quorum');

    const result = await succeed(s1, ['remove-node', 's3', '--yes']);
    expect(changed(result)).toEqual(['node.delete', 'node.release']);
    expect(result.findings.map(({ id }) => id)).toEqual(expect.arrayContaining(['node.quorum', 'node.silent']));
    expect(await members()).toBe(2);
    await shop.inPod('db-0', 'true');
    expect(await shop.nodeOfDatabase()).not.toBe('s3');
  });

  test.step('the second of two servers is removed while it runs, and does not join again', async () => {
    const planned = await succeed(s2, ['uninstall', '--uninstall-k3s', '--dry-run']);
    expect.soft(planned.findings.map(({ id }) => id)).toContain('uninstall.quorum');

    expect(changed(await succeed(s1, ['remove-node', 's2', '--yes']))).toContain('node.stop');
    expect((await s2.run('systemctl is-active k3s')).stdout).toMatch(/inactive|deactivating|failed/);
    await succeed(s2, ['uninstall', '--uninstall-k3s', '--yes']);
    expect([Object.keys(await nodesOf(s1)), await members()]).toEqual([['s1'], 1]);
    await s1.kubectl(['create', 'configmap', 'has-quorum']);
  });

  test('a worker that was just uninstalled, and still reads Ready, is removed with its volumes kept', async () => {
    const { join } = await succeed(s1, ['cluster-info']);
    await succeed(s2, ['join-worker', '--yes'], { env: { K3S_URL: join.server, K3S_TOKEN: join.token } });
    const shop = workspace(s1, 'shop');
    await shop.fill('photos', { node: 's2' });
    const { stdout } = await s2.slipway(['uninstall', '--uninstall-k3s', '--keep-data', '--yes']);
    expect.soft(stdout).toContain('slipway remove-node s2');

    const { findings } = await succeed(s1, ['remove-node', 's2', '--yes', '--keep-data']);
    expect(findings).toMatchObject([{ id: 'node.stranded', message: expect.stringContaining('shop/photos') }]);
    expect(Object.keys(await nodesOf(s1))).toEqual(['s1']);

    expect(changed(await succeed(s1, ['remove-node', 's2', '--yes']))).toEqual(['node.release']);
    expect(await shop.kubectl(['get', 'pv,pvc'])).not.toContain('photos');
  });
});
