import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { chooseSize, neededFor, SIZE_NAMES, SIZES, totalRequests } from '../../../src/addons/monitoring/sizes.ts';
import { planAddons, releasesFor, wantsMonitoring } from '../../../src/addons/plan.ts';
import { givenValues, parseStoredValues } from '../../../src/addons/users-values.ts';
import { isPublicAddress } from '../../../src/agent/routing.ts';
import { DISTROS } from '../../../src/distros/list.ts';
import { redact } from '../../../src/engine/redact.ts';
import { mergeValues } from '../../../src/engine/values.ts';
import { Cluster } from '../../../src/kube/cluster.ts';
import { crdsIn, parseManifest } from '../../../src/kube/helm/manifest.ts';
import { quantity } from '../../../src/kube/objects.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { SETTINGS } from '../../../src/settings/table.ts';

const directory = mkdtempSync(join(tmpdir(), 'slipway-components-'));
afterAll(() => rmSync(directory, { recursive: true }));

const ours = (type) => ({ ...DISTROS[type].capabilities, ours: true });
const existing = { ...DISTROS.kind.capabilities, ours: false };
const names = (given, offers) => releasesFor(resolveSettings(given), offers, 'small').map(({ name }) => name);
const plan = (given, capacity = { cpus: 2, memoryMb: 4000 }) =>
  planAddons(
    new Cluster('kind', { files: [join(directory, 'absent')] }, ours('kind')),
    resolveSettings(given),
    capacity,
    new AbortController().signal,
  );

describe('what is installed', () => {
  const monitoring = ['kube-prometheus-stack', 'loki', 'alloy'];

  test('only what the distribution does not have, and on an existing cluster only what is asked for', () => {
    expect(names({}, ours('k3s'))).toEqual([...monitoring, 'vpa', 'cert-manager']);
    expect(names({}, ours('kind'))).toEqual([...monitoring, 'metrics-server', 'vpa', 'traefik', 'cert-manager']);
    expect(names({}, existing)).toEqual([]);
    expect(names({ monitoring: true }, existing)).toEqual(monitoring);
    expect(wantsMonitoring(resolveSettings({ monitoring: false }), ours('k3s'))).toBe(false);
  });

  test.each([
    ['monitoring', monitoring],
    ['ingress', ['traefik']],
    ['metricsServer', ['metrics-server']],
    ['vpa', ['vpa']],
    ['certManager', ['cert-manager']],
  ])('%s can be turned off alone, but not beside auto-install', async (setting, gone) => {
    const left = names({ [setting]: false }, ours('kind'));
    expect(names({}, ours('kind')).filter((name) => !left.includes(name))).toEqual(gone);
    await expect(plan({ [setting]: false, autoInstall: true })).rejects.toMatchObject({ exitCode: 64 });
  });

  test('the ingress controller is left to auto-install, with a warning', async () => {
    const { names, findings } = await plan({ autoInstall: true });
    expect(names).not.toContain('traefik');
    expect(findings).toContainEqual(expect.objectContaining({ id: 'auto-install', level: 'warn' }));
  });
});

describe('sizes', () => {
  test.each([
    [undefined, 2, 3900, 'small'],
    [undefined, 2, 32_000, 'small'],
    [undefined, 4, 7800, 'medium'],
    [undefined, 16, 64_000, 'large'],
    ['dev', 16, 64_000, 'small'],
    ['production', 2, 7800, 'large'],
    ['production', 2, 3800, 'small'],
  ])('environment %s on %d CPUs and %d MiB is %s', (environment, cpus, memoryMb, size) => {
    expect(chooseSize({ environment }, { cpus, memoryMb })).toBe(size);
  });

  test('a host too small can be overruled', async () => {
    const { names, findings } = await plan({ skipCheck: ['monitoring.size'] }, { cpus: 1, memoryMb: 2000 });
    expect(findings).toMatchObject([{ id: 'monitoring.size', level: 'warn' }]);
    expect(names).toContain('loki');
  });

  test.each(SIZE_NAMES)('the docs give the figures of %s', (size) => {
    const { millicores, mebibytes } = totalRequests(size);
    const { cpus, memoryMb } = neededFor(size);
    const row = readFileSync('docs/monitoring.md', 'utf8').match(new RegExp(`^\\| ${size} \\|.*`, 'm'))?.[0];
    expect(row).toContain(`| ${millicores}m, ${mebibytes} MiB | ${cpus} CPU${cpus > 1 ? 's' : ''}, ${memoryMb} MiB |`);
    expect(row).toContain(`| ${SIZES[size].retentionDays} days | ${Object.values(SIZES[size].volumes).join(', ')} |`);
  });

  test('quantities', () => {
    expect(['250m', '2', '1.5Gi', '16384Ki', '5G', '1e3', undefined, 'much'].map(quantity)).toEqual([
      0.25, 2, 1610612736, 16777216, 5e9, 1000, 0, 0,
    ]);
  });
});

describe("users' values", () => {
  const given = (...entries) =>
    givenValues(resolveSettings({ componentValues: entries.map(SETTINGS.componentValues.parser) }));
  const file = (name, text) => {
    writeFileSync(join(directory, name), text);
    return join(directory, name);
  };

  test('files are merged in order, however the flag is typed', () => {
    const [a, b] = [
      file('a=1.yaml', 'x: {p: 1, list: [1]}'),
      file('b.yaml', '\ufeffx:\r\n  list: [2]\r\n  q: off\r\n'),
    ];
    expect(given(`loki=${a}`, `Loki = "${b}"`).get('loki')).toEqual({ x: { p: 1, list: [2], q: false } });
    expect(given(`loki=${a}`, 'loki=None').get('loki')).toEqual({});
  });

  test('mistakes are named', () => {
    expect(() => given('values.yaml')).toThrow('RELEASE=FILE');
    expect(() => given('lokki=x.yaml')).toThrow('Did you mean loki?');
    expect(() => given(`loki=${directory}/absent.yaml`)).toThrow('does not exist');
    expect(() => given(`loki=${file('list.yaml', '- a')}`)).toThrow('not a map');
    expect(() => given(`loki=${file('bad.yaml', 'a: 1\nb: [')}`)).toThrow('line 2');
  });

  test('a password in them is masked in all output', () => {
    given(`alloy=${file('secret.yaml', 'smtp: [{auth_password: correct-horse}]')}`);
    expect(redact('got correct-horse')).toBe('got [redacted]');
  });

  test('format 1 is read, and a later one is refused', () => {
    const release = { name: 'loki', namespace: 'pipeops-monitoring' };
    const stored = readFileSync('test/fixtures/component-values/format-1.json', 'utf8');
    expect(parseStoredValues(stored, release)).toMatchObject({ singleBinary: { persistence: { size: '50Gi' } } });
    expect(() => parseStoredValues('{"format":2,"values":{}}', release)).toThrow('newer Slipway');
  });

  test('a null reaches Helm, for which it deletes a default', () => {
    expect(
      mergeValues([
        { a: { b: 1 }, c: 1 },
        { a: null, c: undefined },
      ]),
    ).toEqual({ a: null, c: 1 });
  });
});

describe('what Helm renders', () => {
  const object = (name) => `apiVersion: v1\nkind: CustomResourceDefinition\nmetadata: {name: ${name}}\n`;

  test('is read as Kubernetes reads it', () => {
    const [read] = parseManifest(`---\n# empty\n---\n${object('a')}data: [0644, 2024-04-01, 12:30, =, yes]`);
    expect(read.data).toEqual([0o644, '2024-04-01', '12:30', '=', true]);
  });

  test('only the CRDs that Helm would never upgrade are taken out', () => {
    const files = {
      'c/crds/a.yaml': `${object('a')}---\n${object('b')}`,
      'c/charts/crds/crds/c.yaml': object('c'),
      'c/charts/crds/templates/d.yaml': object('d'),
      'c/templates/crds/e.yaml': object('e'),
    };
    const rendered = Object.entries(files).map(([path, text]) => `---\n# Source: ${path}\n${text}`);
    expect(crdsIn(rendered.join('')).map(({ metadata }) => metadata.name)).toEqual(['a', 'b', 'c']);
  });
});

test('only an address that the internet can reach makes a cluster public', () => {
  const open = ['8.8.8.8', '2606:4700::1', 'a1.elb.example.com'];
  const closed = [
    '10.0.0.1',
    '192.168.1.9',
    '100.64.0.1',
    '127.0.0.1',
    'fd00::1',
    'localhost',
    'internal-a1.example.com',
  ];
  expect([...open, ...closed].filter(isPublicAddress)).toEqual(open);
});
