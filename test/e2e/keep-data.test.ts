// The lab's provisioner really erases released volumes, and k3s's script really erases its directories.
import { describe, expect } from 'vitest';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';
import { claimSpec, DIGEST, idlePod, WRITE, workspace } from './support/volumes.ts';

const KEEP_ALL = ['uninstall', '--force', '--keep-data', '--uninstall-k3s'];
const LEDGER = {
  selector: { matchLabels: { app: 'ledger' } },
  template: { metadata: { labels: { app: 'ledger' } }, spec: idlePod() },
  volumeClaimTemplates: [{ metadata: { name: 'data' }, spec: claimSpec }],
};

describe.each([
  { type: 'k3s', doomed: '/var/lib/rancher/k3s/storage/by-hand' },
  ...(fullRun ? ['kind', 'k3d', 'minikube'].map((type) => ({ type, doomed: '/mnt/by-hand' })) : []),
])('on $type', ({ type, doomed }) => {
  let host: Host;
  const lab = useLab(async (lab) => {
    host = await lab.host('first', { docker: type !== 'k3s' });
  });
  const dev = { user: 'dev', env: type === 'k3d' || type === 'minikube' ? { SLIPWAY_NODE_IMAGE: undefined } : {} };
  const shop = () => workspace(host, 'shop', { user: 'dev' });
  const digests: Record<string, string> = {};
  let identity: object;
  const identityNow = async () => {
    const { cluster_id, agent_id, name } = (await lab.pipeops.connected()).at(-1);
    return { cluster_id, agent_id, name };
  };
  const ledger = async (script: string) => {
    await shop().apply('apps/v1', 'StatefulSet', 'ledger', LEDGER);
    return shop().inPod('ledger-0', script);
  };

  const test = useSteps();

  test.step('pods write to a PVC, to a StatefulSet, and to a static volume in a directory that uninstall deletes', async () => {
    await succeed(host, ['install', '--cluster-type', type, '--cluster-name', 'keeper'], dev);
    identity = await identityNow();
    digests.orders = await shop().fill('orders');
    const byHand = { capacity: { storage: '3Mi' }, accessModes: claimSpec.accessModes, storageClassName: '' };
    await shop().apply('v1', 'PersistentVolume', 'by-hand', { ...byHand, hostPath: { path: doomed } });
    [digests.manual, digests.ledger] = await Promise.all([
      shop().fill('manual', { spec: { storageClassName: '', volumeName: 'by-hand' } }),
      ledger(`${WRITE}; ${DIGEST}`),
    ]);
    expect(new Set(Object.values(digests)).size).toBe(3);
  });

  test.stepIf(type === 'k3s')('an uninstall that stops after moving a volume is undone by an install', async () => {
    const point = '/var/lib/rancher/k3s/server/busy';
    await host.must(`mkdir ${point} && mount -t tmpfs busy ${point}`);
    const holder = host.spawn('echo holding; exec cat', { cwd: point });
    await holder.waitForText('holding');
    expect((await slipwayJson(host, KEEP_ALL, dev)).error).toMatchObject({ code: 'still-mounted' });
    await holder.signal('SIGKILL');
    await holder.done;
    await host.must(`umount ${point} && rmdir ${point} && test ! -e ${doomed}`);
    await succeed(host, ['install'], dev);
    expect(await waitFor(() => shop().read('manual'))).toBe(digests.manual);
  });

  test.step('the cluster is removed, and the volumes that are kept are listed', async () => {
    if (type === 'k3s') await host.write('/var/lib/rancher/k3s/storage/no-volume-names-it/note', 'stray');
    const { keeps } = await succeed(host, KEEP_ALL, dev);
    if (type === 'k3s') expect(await host.read('/var/lib/slipway/volumes/k3s/no-volume-names-it/note')).toBe('stray');
    expect(keeps.join('\n')).toMatch(/volume shop\/orders/);
    await waitFor(async () => (await lab.pipeops.connected()).length === 0);
    expect(type === 'k3s' ? await host.exists('/var/lib/rancher') : (await host.must('docker ps -aq')) !== '').toBe(
      false,
    );
    expect((await host.run(['grep', '-r', lab.settings.PIPEOPS_TOKEN, '/var/lib/slipway', '/home/dev'])).stdout).toBe(
      '',
    );
    const [kept] = (await succeed(host, ['data', 'list'], dev)).kept;
    expect(kept.volumes.map(({ claim }) => claim).sort()).toEqual(['shop/data-ledger-0', 'shop/manual', 'shop/orders']);
  });

  test('an uninstall without --keep-data does not delete data that was kept earlier', async () => {
    const { removes } = await succeed(host, ['uninstall', '--force', '--uninstall-k3s', '--cluster-type', type], dev);
    expect(removes).toEqual([]);
  });

  test.step('the next install binds the same PVCs to the same data, on a renamed node, with the same identity', async () => {
    if (type === 'k3s') await host.must('hostname second && echo "127.0.1.1 second" >>/etc/hosts');
    await succeed(host, ['install'], dev);
    expect(await identityNow()).toEqual(identity);
    const [orders, manual, inLedger] = await Promise.all([
      shop().read('orders'),
      shop().read('manual'),
      ledger(DIGEST),
    ]);
    expect({ orders, manual, ledger: inLedger }).toEqual(digests);
    if (type === 'k3s')
      expect(await shop().kubectl(['get', 'pod/orders', '-o', 'jsonpath={.spec.nodeName}'])).toBe('second');
    expect((await succeed(host, ['data', 'list'], dev)).kept).toEqual([]);
  });

  test('a reattached volume has its own reclaim policy again, so deleting its PVC deletes it', async () => {
    const volume = await shop().kubectl(['get', 'pvc/data-ledger-0', '-o', 'jsonpath={.spec.volumeName}']);
    await shop().kubectl(['delete', 'statefulset/ledger', 'pvc/data-ledger-0']);
    await waitFor(async () => !(await shop().kubectl(['get', 'pv', '-o', 'name'])).includes(volume));
  });

  test('removing and reinstalling only the agent does not change the data', async () => {
    await succeed(host, ['uninstall', '--force', '--keep-data'], dev);
    expect(await shop().read('orders')).toBe(digests.orders);
    await succeed(host, ['install'], dev);
    expect(await identityNow()).toEqual(identity);
  });

  test.runIf(fullRun && type === 'k3s')(
    'the PVCs and the identity are kept even if the cluster can no longer start',
    async () => {
      await host.must('systemctl stop k3s && printf "#!/bin/sh\\nexit 1\\n" >/usr/local/bin/k3s');
      expect((await succeed(host, KEEP_ALL, dev)).stderr).toContain('PVC sizes and labels');
      await succeed(host, ['install'], dev);
      expect(await identityNow()).toEqual(identity);
      expect(await shop().read('orders')).toBe(digests.orders);
    },
  );

  test.runIf(fullRun)('--fresh moves the data aside, where a later uninstall does not delete it', async () => {
    await succeed(host, KEEP_ALL, dev);
    await succeed(host, ['install', '--fresh', '--cluster-type', type], dev);
    expect(await identityNow()).not.toMatchObject({ cluster_id: identity.cluster_id });
    expect(await shop().kubectl(['get', 'pv', '-o', 'name'])).toBe('');
    await succeed(host, ['uninstall', '--force', '--uninstall-k3s'], dev);
    const [kept] = (await succeed(host, ['data', 'list'], dev)).kept;
    const { where } = kept.volumes.find(({ claim }) => claim === 'shop/orders');
    expect(await host.must(['sha256sum', `${where}/private/file`])).toContain(digests.orders.slice(0, 64));
  });

  test("purge deletes the kept data, including root's files, but only with --force", async () => {
    await succeed(host, KEEP_ALL, dev);
    const files = () => host.must('find /var/lib /home -path "*/slipway/*" -name file');
    expect(await slipwayJson(host, ['data', 'purge'], dev)).toMatchObject({
      code: 1,
      error: { code: 'not-confirmed' },
    });
    expect(await files()).not.toBe('');
    await succeed(host, ['data', 'purge', '--force'], dev);
    expect(await files()).toBe('');
    expect((await succeed(host, ['data', 'list'], dev)).kept).toEqual([]);
  });
});

describe("a worker's volume", () => {
  let server: Host;
  let worker: Host;
  let digest: string;
  useLab(async (lab) => {
    [server, worker] = await Promise.all([lab.host('server'), lab.host('worker')]);
  });
  const shop = () => workspace(server, 'shop');
  const join = async (...flags: string[]) => {
    const { join } = await succeed(server, ['cluster-info']);
    return succeed(worker, ['join-worker', ...flags], { env: { K3S_URL: join.server, K3S_TOKEN: join.token } });
  };

  const test = useSteps();

  test.step('is kept on the worker when it leaves, and is reattached when it rejoins', async () => {
    await succeed(server, ['install', '--no-agent']);
    await join();
    digest = await shop().fill('orders', { node: 'worker' });
    await shop().kubectl(['delete', 'pod/orders']);
    expect((await succeed(worker, KEEP_ALL)).keeps.join()).toContain('volume shop/orders');
    await join();
    expect(await shop().read('orders')).toBe(digest);
  });

  test('survives the removal of the whole cluster', async () => {
    await succeed(worker, KEEP_ALL);
    expect((await succeed(server, KEEP_ALL)).keeps).toContain('volume shop/orders, on the worker worker');
    await succeed(server, ['install', '--no-agent']);
    await join();
    expect(await shop().read('orders')).toBe(digest);
  });

  test.step('is deleted with the worker without --keep-data', async () => {
    expect((await succeed(worker, ['uninstall', '--force', '--uninstall-k3s'])).removes).toContain(
      'volume shop/orders',
    );
    expect(await worker.exists('/var/lib/slipway/volumes')).toBe(false);
  });

  test.step('starts empty when the worker rejoins without it, for a pod that was waiting for the node', async () => {
    await shop().kubectl(['delete', 'pod/orders', '--force']);
    await server.kubectl(['delete', 'node/worker']);
    await shop().mount('orders');
    expect((await join()).stderr).toMatch(/empty.*shop\/orders/);
    expect(await shop().inPod('orders', `ls -A /data; stat -c %a /data; ${WRITE}`)).toBe('777\n');
  });

  test.runIf(fullRun)('starts empty after --fresh, which moves the old data aside', async () => {
    await succeed(worker, KEEP_ALL);
    expect((await join('--fresh')).stderr).toMatch(/empty.*shop\/orders/);
    expect(await waitFor(() => shop().inPod('orders', 'ls -A /data; echo end'))).toBe('end\n');
    await worker.must('test -s /var/lib/slipway/volumes/k3s/*_orders.kept-*/private/file');
  });
});
