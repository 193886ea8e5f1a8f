import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, expect, test } from 'vitest';
import { INPUTS } from '../../../src/apps/catalog/nvke/inputs.ts';
import { readCheckout, readStackConfig } from '../../../src/apps/catalog/nvke/site.ts';
import { sshTarget } from '../../../src/apps/catalog/nvke/staging.ts';
import { readImageArchive } from '../../../src/host/image-archive.ts';

const directory = mkdtempSync(join(tmpdir(), 'nvke-'));
afterAll(() => rmSync(directory, { recursive: true }));

const nico = { endpoint: 'https://nico.example.com', orgID: 'org-1', apiName: 'forge' };
const stackConfig = join(directory, 'stack.json');
function read(config: unknown, release?: string) {
  writeFileSync(stackConfig, typeof config === 'string' ? config : JSON.stringify(config));
  return readStackConfig({ stackConfig, release });
}

test('the staged names are filled in, except with a release', () => {
  expect(read({ nico, images: { controller: '', profiles: 'nvke.local/p:2' }, mirror: '' })).toEqual({
    nico,
    images: { controller: 'nvke.local/nke-controller:site', profiles: 'nvke.local/p:2' },
  });
  expect(read({ nico }, 'release.json').images).toEqual({});
  expect(() => read({ nico, images: { profiles: 'nvke.local/p:2' } }, 'release.json')).toThrow('leave them empty');
});

test.each([
  ['{"nico": ', 'is not JSON'],
  [[], 'not a JSON object'],
  [{}, 'nico.endpoint is required; nico.orgID is required; nico.apiName is required'],
  [{ nico: { ...nico, orgID: 'REPLACE_ORG' } }, 'nico.orgID is still a REPLACE_ placeholder'],
  [{ nico: { ...nico, orgId: 'x' } }, 'nico.orgId is not a known key (did you mean nico.orgID?)'],
  [{ nico: { ...nico, orgID: 7 } }, 'nico.orgID must be a string'],
  [{ nico: { ...nico, endpoint: 'nico.example.com' } }, 'an http or https address'],
  [{ nico: { ...nico, endpoint: 'https://me:pw@nico.example.com' } }, 'must not contain a user name or password'],
  [{ nico, images: { controller: 'a/b:latest' } }, 'a tag other than latest'],
  [{ nico, images: { controller: 'registry:5000/b' } }, 'needs a digest'],
  [{ nico, mirror: 'https://mirror.example.com' }, 'with no scheme'],
])('the stack config %j is refused', (config, problem) => {
  expect(() => read(config)).toThrow(problem);
});

test.each(['a"b', "a'b", 'a\\b', 'a\tb'])('the credential %j cannot go into the templates', (value) => {
  for (const input of [INPUTS.nicoToken, INPUTS.nodeUser, INPUTS.nodePassword]) {
    expect(() => input.parser(value)).toThrow('quotes, backslashes');
  }
});

test('only whole networks are admitted', () => {
  expect(['10.0.0.0/8', '10.1.2.3/32', 'FD00::/64'].map(INPUTS.admit.parser)).toEqual([
    '10.0.0.0/8',
    '10.1.2.3/32',
    'fd00::/64',
  ]);
  expect(() => INPUTS.admit.parser('10.1.2.3/16')).toThrow('write 10.1.0.0/16');
  for (const bad of ['10.1.2.3', '10.1/16', 'REPLACE_HOST_CIDR'])
    expect(() => INPUTS.admit.parser(bad)).toThrow('a network');
});

test('a node is read as ssh would, and can never be an option of it', () => {
  expect(sshTarget('ops@[fd00::1]:2222', { sshUser: 'dev' })).toEqual({ user: 'ops', host: 'fd00::1', port: 2222 });
  expect(sshTarget('fd00::1', { sshUser: 'dev' })).toEqual({ user: 'dev', host: 'fd00::1' });
  expect(() => INPUTS.nodes.parser('-oPort=1')).toThrow('[USER@]HOST[:PORT]');
});

test('a directory that is not a checkout, and a file that is not an archive, are reported', async () => {
  expect(() => readCheckout(directory)).toThrow('it has no deploy/check-site.sh');
  await expect(readImageArchive(join(directory, 'absent.tar'))).rejects.toThrow('it does not exist');
});
