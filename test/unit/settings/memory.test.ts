import { describe, expect, test, vi } from 'vitest';
import { readValuesFile } from '../../../src/addons/users-values.ts';
import { readManifest } from '../../../src/apps/framework/sources.ts';
import { mergeKubeconfigs } from '../../../src/kube/kubeconfig.ts';
import { fileWith } from '../apps/files.ts';

const host = vi.hoisted(() => ({ free: 0 }));
vi.mock('../../../src/engine/memory.ts', () => ({ freeMemory: () => host.free }));

const MB = 1e6;
const times = (count: number, line: (index: number) => string) =>
  Array.from({ length: count }, (_, n) => line(n)).join('');
const object = (name: string, data = 'b') =>
  `apiVersion: v1\nkind: ConfigMap\nmetadata: {name: ${name}}\ndata: ${data}\n`;
const tooLarge = { code: 'file-too-large', message: expect.stringMatching(/MB of memory that is free/) };

test.each([
  ['a list', () => readValuesFile(fileWith(`a: [${'a,'.repeat(20_000)}]`))],
  ['a value in quotes', () => readValuesFile(fileWith(`a: "${'a'.repeat(900_000)}"`))],
  ['aliases', () => readValuesFile(fileWith(`a: &a ${'a'.repeat(90_000)}\nb: [${'*a,'.repeat(50)}]`))],
  ['a manifest', () => readManifest(object('a', `[${'a,'.repeat(20_000)}]`), 'there')],
  ['a kubeconfig', () => mergeKubeconfigs([fileWith(`preferences: [${'a,'.repeat(60_000)}a]`)])],
])('%s is refused on a host with too little memory, and read on another', async (_, read) => {
  host.free = 64 * MB;
  await expect((async () => read())()).rejects.toMatchObject(tooLarge);
  host.free = 1000 * MB;
  await read();
});

test('an ordinary file is read however little is free', () => {
  host.free = 0;
  expect(Object.keys(readValuesFile(fileWith(times(2_000, (n) => `key${n}: value\n`))))).toHaveLength(2_000);
});

test('many documents need less than one of their size', () => {
  host.free = 64 * MB;
  const objects = Array.from({ length: 2_000 }, (_, n) => object(`c${n}`));
  expect(readManifest(objects.join('---\n'), 'there')).toHaveLength(2_000);
  const list = `kind: List\nitems:\n${objects.map((each) => `- ${each.replaceAll('\n', '\n  ')}\n`).join('')}`;
  expect(() => readManifest(list, 'there')).toThrow(expect.objectContaining(tooLarge));
});

test('a manifest may have many aliases, but they may not multiply or contain themselves', () => {
  host.free = 1000 * MB;
  expect(readManifest(object('a', `[&a b${', *a'.repeat(500)}]`), 'there')[0].data).toHaveLength(501);
  const bomb = times(30, (n) => `&k${n} [${n ? Array(9).fill(`*k${n - 1}`) : 'x'}], `);
  for (const data of [`[${bomb}]`, '&a [*a]'])
    expect(() => readManifest(object('a', data), 'there')).toThrow('limit of 100 YAML aliases');
});

describe('free memory', async () => {
  const { freeMemory } = await vi.importActual('../../../src/engine/memory.ts');
  const on = (files: object) =>
    freeMemory(
      (path) => ({ '/proc/meminfo': 'MemFree: 1 kB\nMemAvailable:  800 kB\nSwapFree: 200 kB\n', ...files })[path] ?? '',
    );

  test('of a host includes its cache and its swap', () => {
    expect(on({ '/proc/self/cgroup': '0::/\n' })).toBe(1000 * 1024);
  });

  test("under cgroup v2 is what the tightest group leaves, be it a parent's", () => {
    const files = {
      '/proc/self/cgroup': '0::/user.slice/session.scope\n',
      '/sys/fs/cgroup/user.slice/session.scope/memory.max': 'max\n',
      '/sys/fs/cgroup/user.slice/memory.max': '9000\n',
      '/sys/fs/cgroup/user.slice/memory.stat': 'anon 2000\nfile 6500\nshmem 500\nanon_thp 1000\n',
    };
    expect(on(files)).toBe(6500);
  });

  test('under cgroup v1 is found in a container, which sees its own group as the root', () => {
    const files = {
      '/proc/self/cgroup': '5:devices:/\n4:memory:/docker/abc\n0::/\n',
      '/sys/fs/cgroup/memory/memory.limit_in_bytes': '9000\n',
      '/sys/fs/cgroup/memory/memory.stat':
        'rss 1\ntotal_cache 5000\ntotal_rss 3000\ntotal_rss_huge 2000\ntotal_shmem 0\n',
    };
    expect(on(files)).toBe(6000);
  });
});
