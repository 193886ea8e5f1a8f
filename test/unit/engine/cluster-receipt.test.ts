import { randomBytes } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { parseReceipt } from '../../../src/engine/receipt-format.ts';
import { fromReceiptData, toReceiptData } from '../../../src/kube/cluster.ts';

const fixture = (name: string) => readFileSync(new URL(`../../fixtures/receipt/${name}`, import.meta.url), 'utf8');
const listing = (count: number, nameOf: (index: number) => string) =>
  Array.from({ length: count }, (_, index) => ({
    part: 'apply-1',
    apiVersion: 'v1',
    kind: 'ConfigMap',
    name: nameOf(index),
    namespace: 'shop',
  }));

test('the compressed form of format 1 is read', () => {
  const text = fromReceiptData(JSON.parse(fixture('format-1-packed.json')));
  expect(parseReceipt(text, 'fixture')).toEqual(JSON.parse(fixture('format-1.json')));
});

test('a small receipt stays readable, and 50,000 objects with unrelated names fit', () => {
  expect(toReceiptData(fixture('format-1.json'))).toEqual({ data: { 'receipt.json': fixture('format-1.json') } });
  const large = listing(50_000, () => `item-${randomBytes(10).toString('hex')}`);
  expect(JSON.parse(fromReceiptData(toReceiptData(JSON.stringify(large, null, 2))))).toEqual(large);
});

test('one that cannot fit is refused by name, and damaged bytes read as a damaged receipt', () => {
  const huge = JSON.stringify(listing(9_000, () => randomBytes(125).toString('hex')));
  expect(() => toReceiptData(huge)).toThrow(expect.objectContaining({ code: 'receipt-full' }));
  const damaged = fromReceiptData({ binaryData: { 'receipt.json.gz': btoa('not gzip') } });
  expect([typeof damaged, parseReceipt(damaged, 'there')]).toEqual(['string', undefined]);
});
