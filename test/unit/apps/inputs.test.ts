import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { JUMPSTARTER } from '../../../src/apps/catalog/jumpstarter/jumpstarter.ts';
import { KLEYM } from '../../../src/apps/catalog/kleym.ts';
import { KUBENEST } from '../../../src/apps/catalog/kubenest/kubenest.ts';
import { APP_DETAILS, APP_SECRETS, parseStored } from '../../../src/apps/framework/record-format.ts';
import { chooseValues, readInputs } from '../../../src/apps/framework/values.ts';
import { redact } from '../../../src/engine/redact.ts';
import { fileWith, fixture } from './files.ts';

const read = (apps, { set = [], values = [], env = {} }) =>
  readInputs(apps, { set, values }, env).map(({ given }) => given);

test('a flag takes precedence over a variable, and a variable over a file, however they are typed', () => {
  const values = [
    fileWith('\uFEFFTrust_Domain: "File.org"\r\nref: 0.11.0\r\nclassName: file\r\nservice-monitor: Yes\r\n'),
  ];
  const env = { SLIPWAY_KLEYM_CLASS_NAME: ' "edge"\r', SLIPWAY_KLEYM_TRUST_DOMAIN: 'env.org', SLIPWAY_KLEYM_IMAGE: '' };
  expect(read([KLEYM], { set: ["trust-domain = 'flag.org'"], values, env })).toEqual([
    { trustDomain: 'flag.org', ref: 'v0.11.0', className: 'edge', serviceMonitor: true },
  ]);
});

test('with several apps, an input name that two of them have must include the app', () => {
  const apps = [KLEYM, JUMPSTARTER];
  const values = [fileWith('jumpstarter:\n  oidc-audiences: [a, b]')];
  expect(read(apps, { set: ['kleym.image=a/b:1', 'routers=2'], values })).toEqual([
    { image: 'a/b:1' },
    { oidcAudiences: ['a', 'b'], routers: 2 },
  ]);
  expect(() => read(apps, { set: ['image=a/b:1'] })).toThrow('write kleym.image or jumpstarter.image');
});

test.for([
  [KLEYM, 'trust-domian=x', 'Did you mean trust-domain?'],
  [KLEYM, 'ref', 'NAME=VALUE'],
  [KLEYM, 'ref=v0.6.0', 'v0.7.2 or later'],
  [KLEYM, 'ref=../../other', 'a branch, a tag or a commit'],
  [KUBENEST, 'release=kubenest-operator', '8 characters at most'],
  [KUBENEST, 'hub-url=https://hub.example.com', 'wss://'],
  [KUBENEST, 'git-repository=https://me:pw@example.com/r.git', 'must not contain credentials'],
  [JUMPSTARTER, 'base-domain=a`b.example.com', 'a host name'],
])('a bad input is refused: %#', ([app, flag, problem]) => {
  expect(() => read([app], { set: [flag] })).toThrow(problem);
});

test('an error in a values file names its line', () => {
  expect(() => read([JUMPSTARTER], { values: [fileWith('name: a\nrouters: none')] })).toThrow(
    'line 2: routers is "none"',
  );
});

test('a secret is hidden from the moment that it is read', () => {
  read([KUBENEST], {
    set: [`git-token-file=${fileWith('from-a-file\n')}`],
    env: { SLIPWAY_KUBENEST_API_TOKEN: 'Bearer from-a-variable' },
  });
  expect(redact('from-a-file from-a-variable')).toBe('[redacted] [redacted]');
});

test('a value that is set replaces the remembered one, an empty value clears it, and the rest is asked for', async () => {
  const [given] = read([KLEYM], { set: ['ref=main', 'class-name='] });
  const remembered = { ref: 'v0.9.0', className: 'old', serviceMonitor: true, noLongerAnInput: 1 };
  await expect(chooseValues(KLEYM, { given, remembered })).rejects.toThrow('kleym needs trust-domain');
  const chosen = await chooseValues(KLEYM, { given, remembered, prompts: { text: async () => ' Example.org ' } });
  expect(chosen).toEqual({ ref: 'main', serviceMonitor: true, trustDomain: 'example.org' });
});

test("kubenest's remembered JWT is not used for another cluster", async () => {
  const remembered = { clusterId: 'first', hubUrl: 'wss://hub/ws', token: 'e30.e30.x' };
  await expect(chooseValues(KUBENEST, { given: { clusterId: 'second' }, remembered })).rejects.toThrow(
    'belongs to the cluster first',
  );
});

test('a record of format 1 is read, and a newer one is refused', () => {
  const { details, secret } = JSON.parse(readFileSync(fixture('record-1.json'), 'utf8'));
  expect(parseStored(APP_DETAILS, details, 'It')).toEqual(details);
  expect(parseStored(APP_SECRETS, JSON.stringify(secret), 'It')).toEqual(secret);
  expect(() => parseStored(APP_DETAILS, { ...details, format: 2 }, 'It')).toThrow('newer Slipway');
});
