import { expect, test } from 'vitest';
import { containerDistro } from '../../../src/distros/containers/container-distro.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { clusterRemoval } from '../../../src/uninstall/cluster.ts';

const { signal } = new AbortController();
const VOLUMES = '/tmp/hostpath-provisioner';

/** A minikube with one volume, of which this host has no file. A virtual machine's has no mark. */
function removalOf({
  marked = undefined,
  keepData = true,
  apiReachable = true,
  path = `${VOLUMES}/shop/orders`,
  ...more
}) {
  const objects = {
    PersistentVolume: [{ metadata: { name: 'one' }, spec: { hostPath: { path } }, ...more }],
    PersistentVolumeClaim: [{ metadata: { namespace: 'shop', name: 'orders' }, spec: { volumeName: 'one' } }],
  };
  const find = async () => ({ state: 'running', marked });
  const distro = containerDistro({ type: 'minikube', volumePathInNodes: VOLUMES, find } as never);
  const settings = resolveSettings({ keepData });
  const site = { name: 'unit-test', key: 'minikube-unit-test', settings, receipt: Receipt.unsaved() };
  const cluster = { kube: async () => ({ list: async ({ kind }) => objects[kind] ?? [] }) };
  const target = { cluster, settings, apiReachable, previous: {}, local: { distro, site, state: 'running' } };
  return clusterRemoval(target as never, signal);
}

test.for([{}, { path: '/mnt/by-hand' }, { apiReachable: false }])(
  '--keep-data is refused for volumes inside a virtual machine: %o',
  (facts) => expect(removalOf(facts)).rejects.toMatchObject({ code: 'volume-not-saved' }),
);

test('--keep-data is refused for a driver that may store data in the nodes, and for a volume whose disk is not mounted', async () => {
  const csi = (driver: string) => ({ marked: true, spec: { csi: { driver } } });
  const provisioned = {
    marked: true,
    metadata: { name: 'one', annotations: { 'pv.kubernetes.io/provisioned-by': 'x' } },
  };
  for (const facts of [csi('hostpath.csi.k8s.io'), provisioned])
    await expect(removalOf(facts)).rejects.toMatchObject({ code: 'volume-not-saved' });
  expect((await removalOf({ ...csi('hostpath.csi.k8s.io'), keepData: false })).removes).toContain('volume shop/orders');
  expect((await removalOf(csi('nfs.csi.k8s.io'))).keeps).toEqual(['volume shop/orders, on its own storage']);
});

test('without --keep-data, such volumes are listed for removal', async () => {
  expect((await removalOf({ keepData: false })).removes).toContain('volume shop/orders');
});

test('a volume whose files are gone is not said to be kept in the volume directory', async () => {
  expect((await removalOf({ marked: true })).keeps).toEqual([
    'the record of volume shop/orders, which has no files on this host',
  ]);
});
