import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { expect, test } from 'vitest';
import { generated } from '../../../scripts/configuration-doc.ts';
import { parseArguments } from '../../../src/cli/parse.ts';
import { filesIn, ROOT, read } from './project.ts';

const pages = [read('README.md'), ...filesIn('docs', '.md')];
const source = filesIn('src', '.ts');

/** The arguments of each `slipway …` and `bash -s -- …` in a page's shell blocks and inline code. */
function commandLines(text: string) {
  const blocks = [...text.matchAll(/^ *```(?:sh|console)\n(.*?)^ *```/gms)].flatMap(([, block]) =>
    block.replaceAll('\\\n', ' ').split('\n'),
  );
  const inline = [...text.replace(/^ *```.*?^ *```/gms, '').matchAll(/`([^`\n]+)`/g)].map(([, span]) =>
    span.replaceAll('\\|', '|'),
  );
  return [...blocks, ...inline].flatMap((line) => {
    const rest = /(?:(?:^|[\s(]|dist\/)slipway|bash -s --|\.\/install\.sh) ([^|>#;&)]*)/.exec(line)?.[1];
    const words = rest?.match(/(?:'[^']*'|"[^"]*"|\S)+/g)?.map((word) => word.replace(/['"]/g, ''));
    // A placeholder for the command itself names no command line.
    return words && !/^([A-Z]+|…|<.*)$/.test(words[0])
      ? [{ words: words.filter((word) => word !== '…'), isInline: !blocks.includes(line) }]
      : [];
  });
}

test('every command line in the README and the docs parses', () => {
  const lines = pages.flatMap(({ path, text }) => commandLines(text).map((line) => ({ path, ...line })));
  expect(lines.length).toBeGreaterThan(30);
  const refused = lines.flatMap(({ path, words, isInline }) => {
    try {
      // The vendor's uninstall script is piped to bash with uninstall's flags.
      parseArguments(/^--(force|keep-data)$/.test(words[0]) ? ['uninstall', ...words] : words);
      return [];
    } catch (error) {
      // Prose may name a command or a flag without its operand.
      if (isInline && /missing|needs a subcommand/i.test(error.message)) return [];
      return `${path}: slipway ${words.join(' ')}: ${error.message}`;
    }
  });
  expect(refused).toEqual([]);
});

const documented = filesIn('docs/errors', '.md').flatMap(({ text }) =>
  [...text.matchAll(/^\| `([a-z0-9-]+)` +\|/gm)].map(([, code]) => code),
);

test('every error code has its entry', () => {
  const thrown =
    /(?:(?:Slipway|Registration)Error\(|usageError\(|\btrouble\(|\bcode(?::| =) )\s*'([a-z0-9]+(?:-[a-z0-9]+)*)'/g;
  const codes = new Set(source.flatMap(({ text }) => [...text.matchAll(thrown)].map(([, code]) => code)));
  expect(codes.size).toBeGreaterThan(50);
  expect([...codes].filter((code) => !documented.includes(code))).toEqual([]);
});

test('every entry is of a code that exists, on a page that the index links to', () => {
  expect(documented.filter((code) => !source.some(({ text }) => text.includes(`'${code}'`)))).toEqual([]);
  const index = read('docs/troubleshooting.md').text;
  expect(
    filesIn('docs/errors', '.md')
      .filter(({ path }) => !index.includes(path.replace('docs/', '(')))
      .map(({ path }) => path),
  ).toEqual([]);
});

test('the configuration page is what the settings table gives', () => {
  expect(read('docs/configuration.md').text, 'Run: npx bun scripts/configuration-doc.ts').toBe(generated());
});

test('every link to a section leads to its heading', () => {
  const anchorsOf = (path: string) =>
    [...read(path).text.matchAll(/^#+ (.*)/gm)].map(([, heading]) =>
      heading
        .toLowerCase()
        .replace(/[^\w -]/g, '')
        .replaceAll(' ', '-'),
    );
  const broken = pages.flatMap(({ path, text }) =>
    [...text.matchAll(/\]\((?!https?:)([^)#]*)#([^)]+)/g)]
      .filter(([, to, anchor]) => !anchorsOf(to ? join(dirname(path), to) : path).includes(anchor))
      .map(([link]) => `${path}: ${link}`),
  );
  expect(broken).toEqual([]);
});

test('every link between pages has a target', () => {
  const links = pages.flatMap(({ path, text }) =>
    [...text.matchAll(/\]\((?!https?:)([^)#]+)/g)].map(([, to]) => join(dirname(path), to)),
  );
  expect(links.filter((path) => !existsSync(join(ROOT, path)))).toEqual([]);
});
