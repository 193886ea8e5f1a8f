import { expect, test } from 'vitest';
import { readOverrides, resolveSettings, toRemember } from '../../../src/settings/resolve.ts';
import { storedSettings } from '../../../src/settings/stored.ts';
import { keysOf, SETTINGS } from '../../../src/settings/table.ts';

const accepts = (settings: unknown) => storedSettings.safeParse(settings).success;

test('whatever was typed is accepted once it has been stored', async () => {
  const flags = {
    timeout: '1h30m',
    nodeLabel: ['disk=ssd,zone=a'],
    nodeTaint: ['gpu=true:NoSchedule'],
    minikubeMemory: '4g',
    minikubeCpus: 'MAX',
    workers: '02',
    logLevel: 'Warning',
    mirror: 'Mirror.example.com/a/',
    caFile: '~/ca.crt',
    kubernetesVersion: '1.34.3-k3s1',
    agentRelease: '0.0.55',
    publicAddress: '2001:db8::1',
    componentValues: ['loki=values.yaml'],
  };
  const overrides = await readOverrides(keysOf(SETTINGS), flags, {});
  const stored = JSON.parse(JSON.stringify({ ...overrides, ...toRemember(resolveSettings(overrides), 'host') }));
  expect(storedSettings.parse(stored)).toEqual(stored);
});

test.each([
  { podCidr: '10.42.0.0/25', serviceCidr: 'fd00:43::/112' },
  { dataDir: '/srv/k3s/', nodeName: 'Web_1', server: 'https://10.0.0.1:6443/' },
  { nodeIp: '', server: '', podCidr: '' },
  { kubernetesVersion: 'v1.34.3+k3s-1a2b3c4d' },
  { logLevel: 'trace', apiUrl: 'https://api.pipeops.io/', agentImage: 'Registry.example.com/agent' },
])("what a k3s or an agent of somebody else's ran with is accepted: %j", (settings) => {
  expect(accepts(settings)).toBe(true);
});

test("another version's key is kept", () => {
  expect(storedSettings.parse({ later: { a: [1] } })).toEqual({ later: { a: [1] } });
});

test.each([
  { podCidr: 5 },
  { podCidr: 'banana' },
  { podCidr: ['10.42.0.0/16'] },
  { nodeLabel: 'disk=ssd' },
  { nodeLabel: [5] },
  { wireguard: 'false' },
  { workers: '2' },
  { workers: -1 },
  { timeout: '5m' },
  { mirror: 'example.com' },
  { server: '10.0.0.1' },
  { caFile: 'ca.crt' },
  { agentVia: 'pigeon' },
])('%j is refused', (settings) => {
  expect(accepts(settings)).toBe(false);
});

test('no setting takes null or a map', () => {
  for (const value of [null, {}, { toString: 1 }, [[]]])
    expect(keysOf(SETTINGS).filter((key) => accepts({ [key]: value }))).toEqual([]);
});
