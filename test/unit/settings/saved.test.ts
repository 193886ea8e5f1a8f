import { X509Certificate } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { rootCertificates } from 'node:tls';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { parse, stringify } from 'yaml';
import { readValuesFile } from '../../../src/addons/users-values.ts';
import { loadRecipe } from '../../../src/apps/recipes/load.ts';
import { configFiles } from '../../../src/distros/k3s/config.ts';
import { DROP_IN } from '../../../src/distros/k3s/layout.ts';
import { readCaFile } from '../../../src/download/trust.ts';
import { readFleet } from '../../../src/fleet/file.ts';
import { mergeKubeconfigs } from '../../../src/kube/kubeconfig.ts';
import { entryFrom, KubeconfigFile } from '../../../src/kube/kubeconfig-entry.ts';
import { readOverrides, resolveSettings } from '../../../src/settings/resolve.ts';
import { fileWith, fixture } from '../apps/files.ts';

const SEEDED = { seed: 8, numRuns: 150 };
const config = (content) => readOverrides(['config', 'clusterName', 'token'], { config: fileWith(content) }, {});

const SAVED = {
  'CRLF and a BOM': (text: string) => `\uFEFF${text.replaceAll('\n', '\r\n')}\r\n\r\n`,
  'CR alone': (text: string) => text.replaceAll('\n', '\r'),
};

const KUBECONFIG = `# Zürich office
apiVersion: v1
kind: Config
clusters:
- name: prod
  cluster:
    server: https://prod.example.com
users:
- name: rené
  user:
    token: abc
contexts:
- name: prod
  context:
    cluster: prod
    user: rené
current-context: prod
`;

async function addEntry(path: string) {
  const file = await KubeconfigFile.open(path);
  file.put(entryFrom(KUBECONFIG, 'slipway-k3s'), false);
  await file.save({ backUp: true });
  return `${path}.slipway-backup`;
}

async function dropEntry(path: string) {
  const file = await KubeconfigFile.open(path);
  file.drop('slipway-k3s');
  await file.save({ backUp: false });
}

describe.each(Object.entries(SAVED))('saved with %s', (_, saved) => {
  test('a config file that starts with a comment', async () => {
    expect((await config(saved('# Ours\ncluster-name: web\n'))).clusterName).toBe('web');
  });

  test('Helm values with a block of text', () => {
    expect(readValuesFile(fileWith(saved('ini: |\n  a\n  b\n')))).toEqual({ ini: 'a\nb\n' });
  });

  test('a CA file', () => {
    const pem = new X509Certificate(rootCertificates[0]).toString();
    expect(readCaFile(fileWith(saved(pem)))).toBe(pem);
  });

  test('a kubeconfig gains and loses our entry, and its backup is the same bytes', async () => {
    const path = fileWith(saved(KUBECONFIG));
    expect(readFileSync(await addEntry(path), 'utf8')).toBe(saved(KUBECONFIG));
    expect((await mergeKubeconfigs([path])).contexts.map(({ name }) => name)).toEqual(['prod', 'slipway-k3s']);
    await dropEntry(path);
    expect(readFileSync(path, 'utf8')).toBe(KUBECONFIG);
  });
});

test.each([Buffer.from(KUBECONFIG, 'latin1'), Buffer.from(`\uFEFF${KUBECONFIG}`, 'utf16le')])(
  'a kubeconfig that is not UTF-8 is refused and left alone (%$)',
  async (bytes) => {
    const path = fileWith(bytes);
    await expect(addEntry(path)).rejects.toThrow('is not UTF-8 text');
    expect(readFileSync(path)).toEqual(bytes);
  },
);

test.each(['', '\n', '# Nothing yet\n', JSON.stringify(parse(KUBECONFIG))])(
  'the kubeconfig %j takes an entry',
  async (text) => {
    const path = fileWith(text);
    await addEntry(path);
    expect((await mergeKubeconfigs([path])).contexts.at(-1).fields.cluster).toBe('slipway-k3s');
  },
);

test('a binary certificate is told how to become PEM', () => {
  const file = fileWith(new X509Certificate(rootCertificates[0]).raw);
  expect(() => readCaFile(file)).toThrow(expect.objectContaining({ fix: expect.stringContaining('-inform der') }));
});

test.each([
  ['grafana:\n\u00a0\u00a0enabled: false\n', /line 2: it has a no-break space/],
  ['a: 1\nb:\u00a02\nc: 3\n', /line 2: it has a no-break space/],
  ['a:\n  -\u00a0b\n', /line 2: it has a no-break space/],
  ['```yaml\na: 1\n```\n', /line 1: this is a Markdown fence/],
  ['a:\n  b: 1\n  c: 1\n  b: 2\n', /line 4: this key is set twice/],
  [`a: ${'[1, '.repeat(101)}`, /over the limit of 100 levels of nesting/],
  ['a: 1\n---\na: 2\n', /line 2: a second document starts here/],
])('the pasted YAML %j is refused with its cause', (text, cause) => {
  expect(() => readValuesFile(fileWith(text))).toThrow(cause);
});

test.each(['!hunter22', '!a!hunter22', '*hunter22', '|hunter22', '>hunter22', '"\\Uhunter22"'])(
  'the unquoted secret %s is refused with its line, and not repeated',
  async (token) => {
    const path = fileWith(KUBECONFIG.replace('abc', token));
    for (const read of [() => mergeKubeconfigs([path]), () => addEntry(path), async () => readValuesFile(path)]) {
      const { message } = await read().catch((error) => error);
      expect(message).toContain('line 11: ');
      expect(message).not.toContain('hunter');
    }
  },
);

test('anchors, aliases and merge keys still work', () => {
  expect(readValuesFile(fileWith('a: &a {b: 1}\nc: {<<: *a, d: !!str 2}\n')).c).toEqual({ b: 1, d: '2' });
});

test('a no-break space or a fence within a value is text', () => {
  const values = readValuesFile(fileWith('a: x\u00a0y\nb: "\u00a0"\nc: |\n  ```\n  Note:\u00a0z\n'));
  expect(values).toEqual({ a: 'x\u00a0y', b: '\u00a0', c: '```\nNote:\u00a0z\n' });
});

test("a token under its variable's name is pointed to token-file", async () => {
  await expect(config('PIPEOPS_TOKEN: hunter22\n')).rejects.toThrow('Did you mean token-file?');
});

test('a switch in a k3s configuration reaches k3s as true or false, and a mode as it was typed', () => {
  const distroConfig = fileWith(
    'secrets-encryption: Yes\nselinux: off\nnode-name: "no"\nwrite-kubeconfig-mode: 0640\n',
  );
  const files = configFiles({ settings: resolveSettings({ distroConfig }), key: 'k3s', facts: {} }, { role: 'server' });
  expect(parse(files[DROP_IN], { version: '1.1' })).toMatchObject({
    'secrets-encryption': 'true',
    selinux: 'false',
    'node-name': 'no',
    'write-kubeconfig-mode': '0640',
  });
});

test.each([
  ['recipe', readFileSync(fixture('recipe-1.yaml'), 'utf8'), (path: string) => loadRecipe(path, [])],
  [
    'fleet file',
    'ssh: {user: a}\nsettings: {vpa: no}\nservers: [a]\nworkers: [{host: b, labels: {c: d}, taints: ["e:NoExecute"]}]',
    (path: string) => readFleet(path),
  ],
])(
  'a %s with any one value replaced is read, or refused with a line',
  (_, text, read) => {
    const pathsIn = (value, at = []) =>
      typeof value === 'object'
        ? Object.keys(value).flatMap((key) => [[...at, key], ...pathsIn(value[key], [...at, key])])
        : [];
    const property = fc.property(
      fc.constantFrom(...pathsIn(parse(text))),
      fc.jsonValue({ maxDepth: 2 }),
      (at, value) => {
        const data = parse(text);
        at.slice(0, -1).reduce((holder, key) => holder[key], data)[at.at(-1)] = value;
        try {
          read(fileWith(stringify(data)));
        } catch (error) {
          expect(error).toMatchObject({ exitCode: 64, message: expect.stringMatching(/, line \d+: /) });
        }
      },
    );
    fc.assert(property, SEEDED);
  },
  60_000,
);

test(
  "the entries of a kubeconfig survive the removal of Slipway's, whatever their names",
  { timeout: 60_000 },
  async () => {
    const name = fc.oneof(
      fc.string({ unit: 'grapheme', minLength: 1 }),
      fc.constantFrom('no', '1.30', '0640', 'a: #b'),
    );
    const property = fc.asyncProperty(name, async (user) => {
      const theirs = { ...parse(KUBECONFIG), users: [{ name: user, user: { token: user } }] };
      const path = fileWith(stringify(theirs, { version: '1.1', defaultStringType: 'QUOTE_DOUBLE' }));
      await addEntry(path);
      await dropEntry(path);
      expect(parse(readFileSync(path, 'utf8'), { version: '1.1' })).toEqual(theirs);
    });
    await fc.assert(property, { ...SEEDED, numRuns: 40 });
  },
  90_000,
);
