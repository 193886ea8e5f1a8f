import { expect, test } from 'vitest';
import { parseManifest, skimManifest } from '../../../src/kube/helm/manifest.ts';

const object = (name: string, more = '') => `apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: ${name}\n${more}`;

test.each([
  ['no documents', '', []],
  ['one document', object('a'), ['a']],
  ['empty documents', `---\n# Source: x\n---\n${object('a')}---\n\n---\n${object('"1"')}`, ['a', '1']],
  ['a List', `kind: List\nitems:\n- ${JSON.stringify({ kind: 'Pod', metadata: { name: 'a' } })}`, ['a']],
  ['a repeated key', object('a', '  name: b\n'), ['b']],
  ['a merge key', 'kind: Pod\nx: &x {name: a}\nmetadata:\n  <<: *x\n', ['a']],
  ['a marker inside a value', object('a', 'data:\n  rules: |\n    ---\n    kind: Pod\n'), ['a']],
  ['a line that only a lenient parser reads', object('a', 'data:\n  list: [\n1]\n'), ['a']],
])('both parsers find the same objects in a manifest with %s', (_, text, names) => {
  expect(skimManifest(text).map(({ metadata }) => metadata.name)).toEqual(names);
  expect(skimManifest(text)).toEqual(parseManifest(text));
});
