import { expect, test } from 'vitest';
import { componentRemovals } from '../../../src/addons/plan.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { leftoverRemoval } from '../../../src/uninstall/cleanup.ts';

test("someone else's Loki keeps its volume when Slipway's, in another namespace, goes", async () => {
  const ours = { name: 'loki', namespace: 'pipeops-monitoring', scope: 'app' };
  const theirs = { name: 'loki', namespace: 'logging' };
  const settings = resolveSettings({ monitoringNamespace: 'logging' });
  const cluster = { receipt: async () => ({ find: () => undefined }) };
  const releases = componentRemovals([theirs, ours], cluster, settings, 'app', false).map(({ release }) => release);
  expect(releases).toEqual([ours]);

  const claim = { kind: 'PersistentVolumeClaim', metadata: { name: 'storage-loki-0', namespace: 'logging' } };
  const goesWith = async (helmRecords) => {
    const list = async ({ kind }, { labels = '' }) =>
      kind === claim.kind ? [claim] : labels.startsWith('owner=helm') ? helmRecords : [];
    const going = { agent: { identity: [] }, adopted: false, releases };
    return (await leftoverRemoval({ cluster, settings }, { list, get: async () => undefined }, going)).removes;
  };
  expect(await goesWith([{ metadata: { namespace: 'logging', labels: { name: 'loki', version: '1' } } }])).toEqual([]);
  expect(await goesWith([])).toEqual(['volume logging/storage-loki-0']);
});
