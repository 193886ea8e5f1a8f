// In a host with little memory, no input gets Slipway killed: it is read, or refused by name.
import { expect, test } from 'vitest';
import { fullRun, type Host, useLab } from '../lab/index.ts';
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

const times = (count: number, line: (index: number) => string) =>
  Array.from({ length: count }, (_, n) => line(n)).join('');
const configMap = (name: string, value = 'b') =>
  `---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: ${name}}\ndata: {a: ${value}}\n`;
const RENDER = 'app render ./applying.yaml';

async function runOn(text: string, command: string) {
  await host.write('/root/applying.yaml', JSON.stringify({ name: 'big', steps: [{ apply: { file: 'input.yaml' } }] }));
  await host.write('/root/input.yaml', text);
  return slipwayJson(host, command.split(' '));
}

// Each input needs more than the host's whole memory, so the result does not depend on how much is free.
test.each([
  ['a list', 'detect --config input.yaml', () => `cluster-name: [${'a,'.repeat(499_000)}]`],
  ['brackets', 'detect --config input.yaml', () => `a: [${']'.repeat(900_000)}`],
  ['bad escapes', 'detect --config input.yaml', () => `a: "${'\\q'.repeat(490_000)}"`],
  ['hosts', 'fleet apply --file input.yaml', () => `servers: [s]\nworkers:\n${'- w\n'.repeat(240_000)}`],
  ['values', 'app render kleym --values input.yaml', () => times(170_000, (n) => `${n.toString(36)}:\n`)],
  ['contexts', 'status --kubeconfig input.yaml', () => `contexts:\n${times(300_000, (n) => `- name: c${n}\n`)}`],
  ['text', RENDER, () => times(60, (n) => configMap(`c${n}`, 'x'.repeat(1e6)))],
  ['aliases', RENDER, () => configMap('c', `[&a ${'x'.repeat(900_000)}${', *a'.repeat(99)}]`)],
])('too much of %s within the limits: slipway %s', async (_, command, text) => {
  const { code, error } = await runOn(text(), command);
  expect([code, error]).toMatchObject([64, { code: 'file-too-large', message: expect.stringContaining('memory') }]);
});

test('a file with very many syntax errors gives one error, without exhausting memory', async () => {
  const { error } = await runOn(`a: [${']'.repeat(230_000)}`, 'detect --config input.yaml');
  expect(error.code).toMatch(/^file-(invalid|too-large)$/);
});

test.runIf(fullRun)('a manifest of many small objects is read whole, or refused', async () => {
  const manifest = (count: number) => times(count, (n) => configMap(`c${n}`));
  expect((await runOn(manifest(20_000), RENDER)).objects).toHaveLength(20_000);
  expect([0, 64]).toContain((await runOn(manifest(60_000), RENDER)).code);
});

test('sudo works from a directory that the user may not enter, and a relative path keeps its meaning', async () => {
  await host.must('cd /root; echo junk >junk.gz; chmod 700 /root');
  const { stdout } = await host.run(`cd /root; su dev -c '/opt/lab/dist/slipway restore junk.gz --json'`);
  expect(JSON.parse(stdout).error.message).toContain('/root/junk.gz is not a valid backup');
});

test('an output on a read-only file system is refused at once', async () => {
  await host.must('mkdir /mnt/fixed; mount -t tmpfs -o ro none /mnt/fixed');
  const { error } = await slipwayJson(host, ['diagnostics', '--output', '/mnt/fixed']);
  expect(error).toMatchObject({ code: 'bad-output', message: '/mnt/fixed is on a read-only file system.' });
});
