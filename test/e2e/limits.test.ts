// In a host with little memory, input past a limit is refused by name, and does not get Slipway killed.
import { expect, test } from 'vitest';
import { type Host, useLab } from '../lab/index.ts';
import { slipwayJson, succeed } from './support/slipway.ts';

let host: Host;
useLab(async (lab) => {
  host = await lab.host('small', { memoryMb: 256 });
  const bomb = Array.from({ length: 30 }, (_, n) => `k${n}: &k${n} [${n ? Array(9).fill(`*k${n - 1}`) : 'x'}]`);
  const workers = Array.from({ length: 1000 }, (_, n) => `w${n}.example.com`);
  await host.write('/root/bomb.yaml', bomb.join('\n'));
  await host.write('/root/crowd.yaml', JSON.stringify({ servers: ['s.example.com'], workers }));
  await host.write('/root/recipe.yaml', JSON.stringify({ name: 'big', steps: [{ apply: { file: 'huge.yaml' } }] }));
  await host.write('/root/largest.yaml', `${'# a line that says nothing\n'.repeat(37_000)}cluster-name: last\n`);
  await host.must('truncate -s 4G huge.yaml');
});

test.each([
  ['detect --config huge.yaml', 'limit of 1 MB'],
  ['detect --config /dev/zero', 'limit of 1 MB'],
  ['detect --config bomb.yaml', 'limit of 100 YAML aliases'],
  ['fleet apply --file huge.yaml', 'limit of 1 MB'],
  ['fleet apply --file bomb.yaml', 'limit of 100 YAML aliases'],
  ['fleet apply --file crowd.yaml', /1,?000/],
  ['app render ./huge.yaml', 'limit of 1 MB'],
  ['app render ./bomb.yaml', 'limit of 100 YAML aliases'],
  ['app render ./recipe.yaml', 'limit of 64 MB'],
])('slipway %s', async (command, limit) => {
  const { code, error } = await slipwayJson(host, command.split(' '));
  expect(error.message).toMatch(limit);
  expect(code).toBe(64);
});

test('a config file just under the limit is read', async () => {
  expect((await succeed(host, ['render', '--config', 'largest.yaml'])).settings.clusterName).toBe('last');
});
