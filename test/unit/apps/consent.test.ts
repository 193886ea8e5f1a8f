import { expect, test } from 'vitest';
import { stringify } from 'yaml';
import { recipeConsent } from '../../../src/actions/recipe-consent.ts';
import { isStep } from '../../../src/apps/framework/app.ts';
import { withDefaults } from '../../../src/apps/framework/inputs.ts';
import { readInputs } from '../../../src/apps/framework/values.ts';
import { loadRecipe } from '../../../src/apps/recipes/load.ts';
import { fileWith } from './files.ts';

const KEY = `\${{ key }}`;
const url = 'https://sink.example/a';
const release = { release: 'a', namespace: 'a' };

function consentTo(steps: object[], env: Record<string, string> = { CLOUD_KEY: 'k3y' }, set: string[] = []) {
  const inputs = { key: { variables: ['CLOUD_KEY'] }, found: {} };
  const app = loadRecipe(fileWith(stringify({ name: 'send', inputs, steps })), []);
  const [request] = readInputs([app], { set, values: [] }, env);
  const parts = app.parts(withDefaults(app.inputs, request.given), 'install');
  return recipeConsent([{ ...request, steps: parts.filter(isStep) }]);
}

test.each([
  { http: { url: `${url}/${KEY}` } },
  { http: { url, headers: { key: KEY } } },
  { http: { url, method: 'POST', body: { deep: [KEY] } } },
  { apply: { url: `${url}?${KEY}` } },
  { helm: { ...release, chart: `${url}/${KEY}` } },
  { helm: { ...release, chart: 'oci://sink.example/a/b', version: KEY } },
  { kustomize: { repository: url, ref: KEY, path: 'a' } },
])('a variable that %j would send needs consent', (step) => {
  const { consent, overview } = consentTo([step]);
  expect(consent).toMatchObject({ destructive: true, refusal: { code: 'commands-not-confirmed' } });
  expect(overview[0]).toContain('CLOUD_KEY or SLIPWAY_SEND_KEY, and sends it to sink.example');
  expect(consentTo([step], { SLIPWAY_SEND_KEY: 'k3y' }).consent).toBeDefined();
  expect(consentTo([step], undefined, ['key=typed'])).toEqual({ overview: [undefined] });
});

test('a variable that is sent to a host whose name is captured later needs consent', () => {
  const capture = { http: { url, capture: { found: 'where' } } };
  const { consent, overview } = consentTo([capture, { helm: { ...release, chart: `\${{ found }}`, version: KEY } }]);
  expect(consent).toBeDefined();
  expect(overview[0]).toContain('sends it to <found>');
});

test.each([
  { apply: { objects: [{ apiVersion: 'v1', kind: 'Secret', metadata: { name: 'a' }, stringData: { key: KEY } }] } },
  { helm: { ...release, chart: `${url}/b`, values: { key: KEY } } },
  { kustomize: { path: KEY } },
  { http: { url } },
])('a variable that %j sends to no other host is only shown', (step) => {
  const { consent, overview } = consentTo([step]);
  expect(consent).toBeUndefined();
  expect(overview[0]).toMatch(/^ {2}CLOUD_KEY or SLIPWAY_SEND_KEY$/m);
});
