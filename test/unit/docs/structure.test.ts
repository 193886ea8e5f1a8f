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
const folderOf = (path: string) => path.split('/')[1];
const depthOf = (path: string) => layers.findIndex((folders) => folders.includes(folderOf(path)));

const imports = source.flatMap(({ path, text }) =>
  [...text.matchAll(/(?:from |import\()'(\.[^']+\.ts)'/g)].map(([, to]) => ({
    from: path,
    to: join(dirname(path), to),
  })),
);

test('every folder has its place in the layout', () => {
  expect(source.map(({ path }) => path).filter((path) => path !== 'src/main.ts' && depthOf(path) < 0)).toEqual([]);
});

test('imports point one way, and an app knows no distribution', () => {
  const upwards = imports.filter(
    ({ from, to }) => depthOf(to) < depthOf(from) || (folderOf(from) === 'apps' && folderOf(to) === 'distros'),
  );
  expect(upwards).toEqual([]);
});

test('every file is imported, and every export is used', () => {
  expect(
    source.map(({ path }) => path).filter((path) => path !== 'src/main.ts' && !imports.some(({ to }) => to === path)),
  ).toEqual([]);
  const users = [...source, ...filesIn('scripts', '.ts')];
  const counts = new Map<string, number>();
  for (const { text } of users) for (const word of text.match(/\w+/g)) counts.set(word, (counts.get(word) ?? 0) + 1);
  const unused = source.flatMap(({ path, text }) =>
    [...text.matchAll(/^export (?:async )?(?:function\*?|const|class|interface|type) (\w+)/gm)].flatMap(([, name]) =>
      counts.get(name) === 1 ? `${path}: ${name}` : [],
    ),
  );
  expect(unused).toEqual([]);
});
