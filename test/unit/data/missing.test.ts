import { existsSync, mkdirSync, mkdtempSync, rmSync, statSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { missingVolumesStep } from '../../../src/kept-data/missing.ts';

function setUp() {
  const root = mkdtempSync(join(tmpdir(), 'slipway-test-'));
  onTestFinished(() => rmSync(root, { recursive: true }));
  const warnings: string[] = [];
  const context = { signal: new AbortController().signal, progress() {}, warn: (_id, text) => warnings.push(text) };
  const path = (name = '') => join(root, 'storage', name);
  const volume = (name: string, { by = 'rancher.io/local-path', phase = 'Bound', type = 'local' } = {}) => ({
    metadata: { name, annotations: { 'pv.kubernetes.io/provisioned-by': by } },
    spec: { [type]: { path: path(name) }, claimRef: { namespace: 'shop', name } },
    status: { phase },
  });
  return { warnings, context, path, volume };
}
const modeOf = (path: string) => statSync(path).mode & 0o777;

test("only the provisioner's missing directories are created, behind a parent that keeps the host's users out", async () => {
  const { warnings, context, path, volume } = setUp();
  const volumes = [
    volume('lost'),
    volume('by-hand', { by: '' }),
    volume('released', { phase: 'Released' }),
    volume('host-path', { type: 'hostPath' }),
  ];
  const step = missingVolumesStep({ list: async () => volumes }, []);
  expect(await step.inspect(context)).toBe('needed');
  expect(existsSync(path())).toBe(false);

  await step.apply(context);
  expect([modeOf(path()), modeOf(path('lost'))]).toEqual([0o700, 0o777]);
  expect(['by-hand', 'released', 'host-path'].filter((name) => existsSync(path(name)))).toEqual([]);
  expect(warnings).toEqual([expect.stringMatching(/empty.*: shop\/lost\.$/), expect.stringContaining(path('by-hand'))]);
  expect(await step.inspect(context)).toBe('done');
});

test('a directory that is there keeps its mode, and is not called empty', async () => {
  const { warnings, context, path, volume } = setUp();
  mkdirSync(path('kept'), { recursive: true, mode: 0o700 });
  await missingVolumesStep({ list: async () => [volume('kept')] }, []).apply(context);
  expect([modeOf(path('kept')), warnings]).toEqual([0o700, []]);
});

test('a cluster that will not list the volumes is warned of, and fails nothing', async () => {
  const { warnings, context } = setUp();
  const step = missingVolumesStep({ list: () => Promise.reject(new Error('forbidden')) }, []);
  expect(await step.inspect(context)).toBe('done');
  expect(warnings).toEqual([expect.stringContaining('forbidden')]);
});
