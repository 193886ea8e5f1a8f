import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { parseRecord, recordText } from '../../../src/fleet/control.ts';
import { addresses, fleetOf } from './simulated.ts';

test('the example in the docs is a fleet', () => {
  const [, example] = /```yaml\n([\s\S]*?)```/.exec(readFileSync('docs/fleets.md', 'utf8'));
  const { hosts, given } = fleetOf(example);
  expect(given).toMatchObject({
    kubernetesVersion: 'v1.34.3+k3s1',
    publicAddress: 'k8s.example.com',
    clusterName: 'shop',
  });
  expect(hosts.map(({ role }) => role)).toEqual(['server', 'server', 'server', 'worker', 'worker']);
  expect(hosts[4]).toMatchObject({
    ssh: { user: 'ml', port: 2222 },
    labels: { disk: 'ssd' },
    given: { nodeName: 'gpu-1' },
  });
});

test('a file as people save it means the same as a clean one', () => {
  const messy = fleetOf(
    '\uFEFFVersion: 1.30\r\nServers: " admin@[fd00::1]:22 "\r\nworkers:\r\n- Host: b\r\n  nodeIP: 10.0.0.2\r\n  labels: {gpu: true}\r\n',
  );
  expect(messy.given.kubernetesVersion).toBe('v1.30');
  expect(messy.hosts).toMatchObject([
    { id: 'fd00::1', ssh: { user: 'admin', host: 'fd00::1' } },
    { id: 'b', given: { nodeIp: '10.0.0.2' }, labels: { gpu: 'true' } },
  ]);
});

test.for([
  ['workers: [a]', /servers must list at least one host/],
  ['servers: [a]\nworker: [b]', /line 2: worker is not a valid key here. Did you mean workers\?/],
  ['servers: [a]\nworkers:\n- b\n- root@A', /line 4: an entry of workers lists A a second time/],
  ['servers: [-oProxyCommand=id]', /must be an address/],
  ['servers: ["-l x@a"]', /must be a user name/],
  ['servers: [{name: a}]', /has no host/],
  ['servers: [{host: a, taints: [gpu]}]', /must be a taint/],
  ['servers: [{host: a, labels: {"--all": x}}]', /must be a Kubernetes label/],
  ['servers: [{host: a, labels: {"a b": }}]', /must be a Kubernetes label/],
  ['servers: [a]\nsettings: {token: hunter22}', /token is not a setting. Did you mean token-file/],
  ['servers: [a]\nsettings: {node-name: a}', /cannot be set for a whole fleet/],
  ['servers: [a]\nenvironment: {LD_PRELOAD: x}', /is not HTTP_PROXY/],
  [JSON.stringify({ servers: ['a'], workers: addresses(1000) }), /over the limit of 1,000 hosts/],
])('a bad file is refused with its cause (%$)', ([text, cause]) => {
  expect(() => fleetOf(text)).toThrow(expect.objectContaining({ exitCode: 64, message: expect.stringMatching(cause) }));
});

test('the record of format 1 is still read, a damaged one is empty, and a newer one is refused', () => {
  const text = readFileSync('test/fixtures/fleet-record/format-1.json', 'utf8');
  const record = parseRecord(text);
  expect(record.get('db-1')).toMatchObject({
    role: 'worker',
    ssh: { host: '10.0.0.21', port: 2222 },
    labels: ['disk'],
  });
  expect(JSON.parse(recordText(record))).toEqual(JSON.parse(text));
  expect(parseRecord(text.slice(0, 40)).size).toBe(0);
  expect(() => parseRecord('{"format":2}')).toThrow(/newer Slipway/);
});

test.each([
  ['--all', { host: '10.0.0.9' }],
  ['w9', { host: '-oProxyCommand=id' }],
  ['w9', { host: 'a b' }],
  ['w9', { host: '10.0.0.9', user: '$(id)' }],
  ['w9', { host: '10.0.0.9', port: 0.5 }],
  ['w9', { host: '10.0.0.9', identityFile: 'key' }],
])('an entry of the record that no fleet file could give is left out: %s %j', (name, ssh) => {
  const entry = (target: object) => ({ role: 'worker', ssh: target, labels: [], taints: [] });
  const hosts = { [name]: entry(ssh), 'w1.example': entry({ host: 'fd00::21', user: 'me@corp' }) };
  const warnings: string[] = [];
  const record = parseRecord(JSON.stringify({ format: 1, hosts }), (_id, text) => warnings.push(text));
  expect([...record.keys()]).toEqual(['w1.example']);
  expect(warnings).toEqual([expect.stringContaining(name)]);
});

test("the file of a component's values is found from the fleet file's directory", () => {
  const { path, given } = fleetOf({ servers: ['a'], settings: { 'component-values': ['loki=l.yaml', 'loki=none'] } });
  expect(given.componentValues).toEqual([`loki=${path.replace('fleet.yaml', 'l.yaml')}`, 'loki=none']);
});
