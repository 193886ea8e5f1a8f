import { readdirSync, readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { MINIMUM } from '../../../src/preflight/checks/resources.ts';

const root = new URL('../../../', import.meta.url);
const read = (path: string) => readFileSync(new URL(path, root), 'utf8');
const manual = read('docs/checks.md');

test('the manual lists every check, each with a fix, and no other', () => {
  const checks = readdirSync(new URL('src/preflight/checks', root)).map((name) => `checks/${name}`);
  const files = [
    ...checks,
    'cluster.ts',
    'host.ts',
    'nodes.ts',
    'workloads.ts',
    '../addons/monitoring/storage.ts',
    '../actions/host-agent.ts',
  ];
  const source = files.map((file) => read(`src/preflight/${file}`)).join('\n');
  const written = source.matchAll(
    /(?:\b(?:id|CHECK) = |(?<!caller\.)\b(?:pass|warn|skip|fail|mendable|attempt)\(\s*(?:'\w+', )?)['`](\w+\.[^'`]+)/g,
  );
  const inCode = [...written].flatMap(([, id]) =>
    id.endsWith('-range') && id.includes('$')
      ? ['network.pod-range', 'network.service-range']
      : [id.replace(/^port\.\$.*/, 'port.<number>').replace(/\$.*/, '<name>')],
  );

  const tables = manual.slice(manual.indexOf('## Host checks'), manual.indexOf('## Fixes'));
  const rows = tables
    .split('\n')
    .filter((line) => line.startsWith('| `'))
    .map((line) => line.split('|').slice(1, -1));
  const inManual = rows.flatMap(([ids]) => [...ids.matchAll(/`(.+?)`/g)].map(([, id]) => id));
  expect(new Set(inManual)).toEqual(new Set(inCode));
  for (const row of rows) expect(row.at(-1)?.trim()).toBeTruthy();
});

test.each(Object.entries(MINIMUM))("the manual gives %s's real needs", (type, { cpus, memoryMb, diskMb }) => {
  expect(manual).toContain(`| ${type} | ${cpus} | ${memoryMb} MB | ${diskMb / 1024} GB |`);
});
