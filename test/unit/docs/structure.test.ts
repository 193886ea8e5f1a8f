import { dirname, join } from 'node:path';
import { expect, test } from 'vitest';
import { filesIn, read } from './project.ts';

const source = filesIn('src', '.ts');

/** The rows of the layout table in docs/architecture.md, top first. */
const layers = [
  ...read('docs/architecture.md')
    .text.split('## Layout')[1]
    .split('\n## ')[0]
    .matchAll(/^\| (`.*?) \|/gm),
].map(([, cell]) => cell.match(/[\w-]+/g));
const directoryOf = (path: string) => path.split('/')[1];
const depthOf = (path: string) => layers.findIndex((directories) => directories.includes(directoryOf(path)));

const imports = source.flatMap(({ path, text }) =>
  [...text.matchAll(/(?:from |import\()'(\.[^']+\.ts)'/g)].map(([, to]) => ({
    from: path,
    to: join(dirname(path), to),
  })),
);

test('every directory has its place in the layout', () => {
  expect(source.map(({ path }) => path).filter((path) => path !== 'src/main.ts' && depthOf(path) < 0)).toEqual([]);
});

test('imports point one way, and what runs in a cluster knows no distribution', () => {
  const upwards = imports.filter(
    ({ from, to }) =>
      depthOf(to) < depthOf(from) ||
      (['apps', 'agent', 'addons'].includes(directoryOf(from)) && directoryOf(to) === 'distros'),
  );
  expect(upwards).toEqual([]);
});

test('no files import each other in a circle', () => {
  const finished = new Set<string>();
  const visit = (path: string, trail: string[]) => {
    expect(trail, 'a circle of imports').not.toContain(path);
    if (finished.has(path)) return;
    for (const { to } of imports.filter(({ from }) => from === path)) visit(to, [...trail, path]);
    finished.add(path);
  };
  visit('src/main.ts', []);
  expect(finished.size).toBe(source.length);
});

test('the command line defines no step, and alone runs a plan', () => {
  const having = (pattern: RegExp) => source.filter(({ text }) => pattern.test(text)).map(({ path }) => path);
  expect(having(/\bapply[:(]/).filter((path) => directoryOf(path) === 'cli')).toEqual([]);
  expect(having(/import {[^}]*\brunPlan\b/)).toEqual(['src/cli/session.ts']);
});

test('no type name has two meanings', () => {
  const names = source.flatMap(({ text }) =>
    [...text.matchAll(/^(?:export )?(?:interface|type|class) (\w+)/gm)].map(([, name]) => name),
  );
  expect(names.filter((name, index) => names.indexOf(name) !== index)).toEqual([]);
});
