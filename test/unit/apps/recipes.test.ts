import { readFileSync } from 'node:fs';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { parse, stringify } from 'yaml';
import { readManifest } from '../../../src/apps/framework/sources.ts';
import { loadRecipe } from '../../../src/apps/recipes/load.ts';
import { jsonSchema } from '../../../src/apps/recipes/schema.ts';
import { fillUrl, substitute } from '../../../src/apps/recipes/substitute.ts';
import { renderApp, toYaml } from '../../../src/apps/render/render.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { fileWith, fixture } from './files.ts';

const input = (inside: string) => `\${{ ${inside} }}`;
const load = (text: string) => loadRecipe(fileWith(text), ['kleym']);
const SEEDED = { seed: 20_261_225, numRuns: 300 };
const SYNTAX = [
  '\n',
  '\n---\n',
  ': ',
  ' #',
  '"',
  "'",
  '- ',
  '{',
  '}',
  '&a',
  '*a',
  '!!',
  '$&',
  '$(id)',
  '`',
  '\\',
  input('other'),
  'no',
  '0644',
  '/',
  '..',
  '?',
  '%',
];
const anyText = fc
  .array(fc.oneof(fc.constantFrom(...SYNTAX), fc.string({ unit: 'grapheme', maxLength: 4 })), {
    minLength: 1,
    maxLength: 6,
  })
  .map((bits) => bits.join(''));

test('the published JSON Schema is current', () => {
  const published = JSON.parse(readFileSync(new URL('../../../docs/apps/recipe.schema.json', import.meta.url), 'utf8'));
  expect(published, 'Run: npx bun scripts/recipe-schema.ts').toEqual(jsonSchema());
});

test('whatever an input contains, it arrives as that value and changes nothing around it', async () => {
  const app = loadRecipe(fixture('recipe-1.yaml'), []);
  const property = fc.asyncProperty(anyText.filter(Boolean), async (site) => {
    const printed = toYaml(await renderApp(app, { site }, resolveSettings(), undefined));
    const [, { data }, ...more] = readManifest(printed, 'the rendering');
    expect(more).toEqual([]);
    expect(data).toEqual({ site, size: '2', debug: 'false', 'config.yaml': expect.any(String) });
    expect(parse(data['config.yaml'])).toEqual({ site, tier: 'Gold' });
  });
  await fc.assert(property, SEEDED);
});

test('an input is filled in once, and stays within its part of an address', () => {
  const property = fc.property(anyText, (word) => {
    const values = { word, other: 'leaked', base: 'https://example.com/v1' };
    expect(substitute([input('word'), `<${input('word')}>`], values)).toEqual([word, `<${word}>`]);
    const url = new URL(fillUrl(`${input('base')}/find?q=${input('word')}&last=1`, values));
    expect([url.pathname, ...url.searchParams]).toEqual(['/v1/find', ['q', word], ['last', '1']]);
  });
  fc.assert(property, SEEDED);
});

test('a whole value keeps its type, an unset one is left out, and other dollars are left alone', () => {
  const template = {
    n: input('n'),
    gone: input('unset'),
    list: [input('unset'), 'x'],
    kept: `$(replica) $HOME $${input('n')}`,
  };
  expect(substitute(template, { n: 3 })).toStrictEqual({ n: 3, list: ['x'], kept: `$(replica) $HOME ${input('n')}` });
});

const HEAD = 'name: demo\ninputs:\n  site: {}\n  token: { secret: true }\nsteps:\n';

test.for([
  ['name: demo\nstepz: []', 2, 'stepz is not a field. Did you mean steps?'],
  ['name: kleym\nsteps: [{check: {program: sh}}]', 1, 'built-in app'],
  ['format: 2\nname: demo', 1, 'needs a newer Slipway'],
  ['name: demo\ninputs:\n  v:\n    default: 1.10\nsteps: [{check: {program: sh}}]', 4, 'is read as a number'],
  ['name: demo\ninputs:\n  v:\n    pattern: "("\nsteps: [{check: {program: sh}}]', 4, 'not a regular expression'],
  [`${HEAD}  - title: Nothing`, 6, 'needs one of check, apply'],
  [
    `${HEAD}  - helm:\n      release: a\n      namespace: b\n      chart: c\n      version: 1.10`,
    10,
    'steps[0].helm.version must be a string',
  ],
  [`${HEAD}  - helm:\n      release: a\n      chart: c`, 6, 'namespace is missing'],
  [`${HEAD}  - check: {program: sh}\n  - aply:\n      file: a`, 7, 'Did you mean apply?'],
  [`${HEAD}  - apply:\n      file: a\n      url: b`, 8, 'cannot be combined with file'],
  [`${HEAD}  - apply:\n      file: ${input('sit')}`, 7, 'Did you mean site?'],
  [`${HEAD}  - apply:\n      file: ${input('site + 1')}`, 7, 'is not a valid placeholder'],
  [`${HEAD}  - when: sight\n    check: {program: sh}`, 6, 'not an input'],
  [`${HEAD}  - http:\n      url: https://example.com/${input('token')}`, 7, 'would show the secret input token'],
  [`${HEAD}  - exec:\n      command:\n        - echo\n        - ${input('token')}`, 9, 'would show the secret'],
  [
    `${HEAD}  - apply:\n      objects:\n        - {apiVersion: v1, kind: ConfigMap, metadata: {name: a}, data: {a: '${input('token')}'}}`,
    8,
    'would show the secret',
  ],
  [
    `${HEAD}  - exec:\n      command: [sudo, /bin/bash, -eo, pipefail, -c, 'echo ${input('site')}']`,
    7,
    'into a shell script',
  ],
  [`${HEAD}  - exec:\n      command: [sh]\n      input: echo ${input('site')}`, 8, 'into a shell script'],
  [`${HEAD}  - check: {program: sh}\n\t- x`, 7, 'Tab'],
])('an invalid recipe is refused with its line: %#', ([text, line, problem]) => {
  expect(() => load(text)).toThrow(`line ${line}: `);
  expect(() => load(text)).toThrow(problem);
});

test('a value that does not fit its field is refused with the line, before any step', () => {
  const app = load(`${HEAD}  - helm:\n      release: ${input('site')}\n      namespace: a\n      chart: ./chart`);
  expect(() => app.validate({ site: '--post-renderer=x' }, {})).toThrow(
    'line 7: steps[0].helm.release is "--post-renderer=x"',
  );
  expect(() => app.validate({}, {})).toThrow('is an input unset?');
});

test('rendering leaves Secrets out, and has Flux read secret Helm values from one', async () => {
  const secret = { apiVersion: 'v1', kind: 'Secret', metadata: { name: 'agent' }, stringData: { KEY: input('token') } };
  const helm = {
    release: 'a',
    namespace: 'ns',
    chart: 'oci://example.com/charts/a:1.2.3',
    values: { auth: { key: input('token') }, size: 1 },
  };
  const steps = [{ apply: { namespace: 'ns', objects: [secret] } }, { helm }];
  const app = load(stringify({ name: 'demo', inputs: { token: { secret: true, required: true } }, steps }));
  const rendered = await renderApp(app, { token: 'the-real-token' }, resolveSettings({ format: 'flux' }), undefined);
  expect(toYaml(rendered)).not.toContain('the-real-token');
  expect(rendered.notes[0]).toContain('Secret ns/agent yourself, with KEY (the input token)');
  expect(rendered.objects.map(({ kind }) => kind)).toEqual(['Namespace', 'HelmRepository', 'HelmRelease']);
  expect(rendered.objects[2].spec.values).toEqual({ size: 1 });
  expect(rendered.objects[2].spec.valuesFrom).toEqual([
    { kind: 'Secret', name: 'demo-values', valuesKey: 'token', targetPath: 'auth.key' },
  ]);
});

const SITE = input('site');
const running = (command: string[]) => load(`${HEAD}  - exec: ${JSON.stringify({ command })}`);

test.for([
  ['su', '-c', `echo ${SITE}`],
  ['ssh', 'host', 'echo', SITE],
  ['python3', '-W', 'ignore', '-c', `print("${SITE}")`],
  ['perl', '-e', '1;', '-e', SITE],
  ['env', SITE],
  ['sudo', '-u', 'app', 'env', 'A=b', SITE],
  ['sudo', '-E', 'ssh', 'host', SITE],
  ['kubectl', 'exec', 'pod', '--', 'awk', SITE],
  [SITE, 'x'],
])('an input that would be run is refused: %j', (command) => {
  expect(() => running(command)).toThrow(/puts an input into|takes the command name from/);
});

test.for([
  ['sh', '-c', 'echo "$1"', 'sh', SITE],
  ['python3', 'tool.py', '-c', SITE],
  ['sudo', 'kubectl', 'label', 'node', SITE, 'a=b'],
  ['env', 'A=b', 'echo', SITE],
])('an input that stays an argument is accepted: %j', (command) => {
  expect(running(command).parts({ site: 'edge' }, 'install')[0].command).toContain('edge');
});

test('an unset input never shortens an argument', () => {
  const app = running(['ls', `/srv/app/${SITE}`]);
  expect(() => app.validate({}, {})).toThrow('command[1] needs the input site, which is unset');
  expect(running(['ls', SITE]).parts({}, 'install')[0].command).toBe('ls');
});
