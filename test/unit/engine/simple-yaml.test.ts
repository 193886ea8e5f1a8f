import fc from 'fast-check';
import { expect, test } from 'vitest';
import { parse, stringify } from 'yaml';
import { readSimpleYaml } from '../../../src/engine/simple-yaml.ts';
import { KUBE_YAML } from '../../../src/engine/yaml.ts';

test.each([true, false])('a generated kubeconfig is read, with indented lists: %s', (indentSeq) => {
  const cluster = { server: 'https://127.0.0.1:6443', 'certificate-authority-data': 'LS0t+/A==' };
  const config = { clusters: [{ name: 'default', cluster }], preferences: {}, users: [] };
  expect(readSimpleYaml(stringify(config, { indentSeq }))).toEqual(config);
});

test.each(['a: yes', 'on: a', 'a: 0600', 'a: &x b', 'a: !!str b', 'a: "b"', 'a: b\n---\nc: d', 'a: b\n  c: d'])(
  '%j is left to the library',
  (text) => expect(readSimpleYaml(text)).toBeUndefined(),
);

test('whatever is read is the same as the library reads', () => {
  const word = fc.constantFrom(
    'a',
    'b',
    'No',
    'y',
    'null',
    'NULL',
    'true',
    'e5',
    'E+1',
    'NaN',
    'a:b',
    '/a',
    '{}',
    '[]',
  );
  const line = fc
    .tuple(
      fc.constantFrom('', '', '  ', '- ', '  - ', '    '),
      fc.constantFrom('a', 'b', 'c', 'n'),
      fc.option(word, { freq: 2 }),
    )
    .map(([start, key, value]) => `${start}${key}:${value ? ` ${value}` : ''}`);
  fc.assert(
    fc.property(fc.array(line, { minLength: 1, maxLength: 4 }), (lines) => {
      const text = lines.join('\n');
      const read = readSimpleYaml(text);
      if (read !== undefined) expect(read).toEqual(parse(text, KUBE_YAML));
    }),
    { numRuns: 5_000 },
  );
});
