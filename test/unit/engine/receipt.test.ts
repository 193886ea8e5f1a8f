import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { userEntries } from '../../../src/distros/user-kubeconfig.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const FORMAT_1 = readFileSync(new URL('../../fixtures/receipt/format-1.json', import.meta.url), 'utf8');

async function open(text?: string) {
  const writes: string[] = [];
  const store = {
    where: 'the test',
    read: async () => text,
    write: async (next) => void writes.push(next),
    remove: async () => void writes.splice(0),
  };
  return { receipt: await Receipt.open(store, { type: 'k3s', name: 'k3s' }), writes };
}

test('a receipt in format 1 is read completely', async () => {
  const { receipt, writes } = await open(FORMAT_1);
  expect(resolveSettings({}, receipt.settings)).toMatchObject({
    clusterName: 'web',
    podCidr: '10.44.0.0/16',
    dataDir: '/srv/k3s',
  });
  expect(userEntries(receipt)).toEqual([{ file: '/home/dev/.kube/config', context: 'slipway-k3s' }]);
  await receipt.finish('agent.verify');
  expect(JSON.parse(writes[0])).toEqual({ ...JSON.parse(FORMAT_1), slipway: expect.any(String), unfinished: [] });
});

test('a receipt that is truncated at any length is damaged, not fatal', async () => {
  for (let length = 0; length < FORMAT_1.trimEnd().length; length++) {
    expect((await open(FORMAT_1.slice(0, length))).receipt.state).toBe('damaged');
  }
  expect((await open()).receipt.state).toBe('new');
});

test('a newer format is refused, not overwritten', async () => {
  await expect(open('{"format": 99}')).rejects.toMatchObject({ code: 'receipt-too-new' });
});

test('recording what it already contains writes nothing, and nothing recreates a discarded receipt', async () => {
  const { receipt, writes } = await open(FORMAT_1);
  await receipt.record(receipt.made()[0]);
  await receipt.remember(receipt.settings);
  expect(writes).toEqual([]);
  await receipt.discard();
  await receipt.finish('agent.verify');
  expect(writes).toEqual([]);
});
