import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { reviewReset } from '../../../src/actions/reset-settings.ts';
import { settingsOf } from '../../../src/cli/command.ts';
import { parseArguments } from '../../../src/cli/parse.ts';
import { Session } from '../../../src/cli/session.ts';
import { unknownVariables } from '../../../src/cli/unknown-variables.ts';
import { independent, parallel } from '../../../src/engine/plan.ts';
import { readOverrides, resolveSettings } from '../../../src/settings/resolve.ts';
import { filesIn, read } from '../docs/project.ts';

const step = (id: string, state: string, more = {}) => ({
  id,
  title: id,
  inspect: async () => state,
  async apply() {},
  ...more,
});

async function sessionAfter(plan, overrides = {}) {
  const spy = vi.spyOn(process.stderr, 'write').mockImplementation(() => true);
  onTestFinished(() => spy.mockRestore());
  const session = new Session(new AbortController().signal, true);
  session.begin({ command: 'install', argv: [], keys: [] }, { logFile: join(directory, 'log'), ...overrides }, false);
  await session.runPlan(plan, {});
  return session;
}

const directory = mkdtempSync(join(tmpdir(), 'slipway-test-'));
afterAll(() => rmSync(directory, { recursive: true }));

describe.each([false, true])('changed, with dryRun %s', (dryRun) => {
  test.for([
    ['nothing is needed', step('a', 'done'), false],
    ['only a wait is needed', step('a', 'needed', { bookkeeping: true }), false],
    ['a step is needed', step('a', 'needed'), true],
    ['a step fails halfway', step('a', 'needed', { apply: () => Promise.reject(new Error('half')) }), true],
    ['a step fails before it begins', step('a', '', { inspect: () => Promise.reject(new Error('early')) }), false],
  ])('%s', async ([, plan, changed]) => {
    expect((await sessionAfter(plan, { dryRun })).changed).toBe(changed);
  });
});

test('a dry run inspects an independent part after a planned step, but not what follows a planned step within it', async () => {
  const parts = parallel([step('b', 'done'), step('b2', 'done')], [step('c', 'needed'), step('c2', 'done')]);
  const { steps } = await sessionAfter([step('a', 'needed'), independent(parts)], { dryRun: true });
  expect(steps.flatMap(({ id, outcome }) => (outcome === 'planned' ? id : []))).toEqual(['a', 'c', 'c2']);
});

describe('--reset-settings', () => {
  async function review(text: string, previous: object, more: string[] = [], ours = true) {
    const config = join(directory, crypto.randomUUID());
    writeFileSync(config, text);
    const { command, flags } = parseArguments(['install', '--config', config, ...more]);
    const overrides = await readOverrides(settingsOf(command), flags, {});
    const settings = resolveSettings(overrides, previous);
    const warnings: string[] = [];
    const caller = { overrides, warn: (id: string) => warnings.push(id) };
    return { settings, warnings, ...reviewReset(caller, { settings, previous, cluster: { capabilities: { ours } } }) };
  }
  const previous = {
    logLevel: 'debug',
    clusterName: 'web',
    nodeLabel: ['a=b'],
    podCidr: '10.50.0.0/16',
    dataDir: '/srv/k3s',
  };

  test('a deleted key returns to its default, unless the cluster depends on it', async () => {
    const { settings, json, warnings, consent } = await review('cluster-name: web\nreset-settings: yes\n', previous);
    expect(settings).toMatchObject({ ...previous, logLevel: 'info', nodeLabel: [] });
    expect([json.reset, warnings, consent]).toEqual([['log-level', 'node-label'], ['setting.data-dir'], undefined]);
  });

  test('without it, or with a flag for the key, the value is kept', async () => {
    expect((await review('cluster-name: web\n', previous)).settings).toMatchObject(previous);
    const { settings } = await review('', previous, ['--reset-settings', '--log-level', 'debug']);
    expect(settings.logLevel).toBe('debug');
  });

  test('a reset that loses data needs consent', async () => {
    const { consent } = await review('', { monitoringNamespace: 'watch' }, ['--reset-settings']);
    expect(consent).toMatchObject({
      destructive: true,
      refusal: { evidence: expect.stringContaining('empty volumes') },
    });
  });

  test.for([
    [{ publicAddress: 'vps.example.com' }, true, true],
    [{ nodeExternalIp: '192.0.2.1' }, true, true],
    [{ registryMirror: 'https://mirror.example.com' }, true, true],
    [{ caFile: '/etc/ca.crt' }, true, true],
    [{ autoRenew: true }, false, true],
    [{ autoRenew: true }, true, false],
    [{ autoRenew: false }, false, false],
    [{ autoRenew: false }, true, false],
  ])('a reset of %j, where the cluster is ours (%s), needs consent: %s', async ([previous, ours, asks]) => {
    expect(!!(await review('', previous, ['--reset-settings'], ours)).consent).toBe(asks);
  });

  test.for(['--reset-settings', '--exit-code'])('%s alone is refused', async (flag) => {
    const { command, flags } = parseArguments(['install', flag]);
    await expect(readOverrides(settingsOf(command), flags, {})).rejects.toMatchObject({ exitCode: 64 });
  });
});

describe('an unknown variable', () => {
  test.for([
    ['SLIPWAY_MONITORING', 'Did you mean INSTALL_MONITORING?'],
    ['SLIPWAY_TOKEN', 'Did you mean PIPEOPS_TOKEN?'],
    ['SLIPWAY_INGRES', 'Did you mean SLIPWAY_INGRESS?'],
    ['slipway_mirror', 'Did you mean SLIPWAY_MIRROR?'],
    ['SLIPWAY_WIREGUARD', 'Did you mean --wireguard?'],
    ['SLIPWAY_KLEYM_IMAGES', 'Did you mean SLIPWAY_KLEYM_IMAGE?'],
    ['SLIPWAY_FOO', 'lists the variables'],
  ])('%s', async ([name, hint]) => {
    const [warning] = await unknownVariables({ [name]: 'its-value' }, []);
    expect(warning).toContain(hint);
    expect(warning).not.toContain('its-value');
  });

  test("is not an empty one, nor a recipe's input", async () => {
    expect(await unknownVariables({ SLIPWAY_FOO: ' ', SLIPWAY_SHOP_PASSWORD: 'x' }, ['./shop.yaml'])).toEqual([]);
  });

  test('is none that the source or the scripts use', async () => {
    const files = [...filesIn('src', '.ts'), read('install.sh'), read('scripts/test.sh'), read('scripts/build')];
    const code = files.map(({ text }) => text.replace(/^\s*(\/\*\*|\/\/|\*|#).*/gm, '')).join('\n');
    const names = code.match(/\bSLIPWAY_[A-Z\d_]+/g);
    expect(await unknownVariables(Object.fromEntries(names.map((name) => [name, 'x'])), [])).toEqual([]);
  });
});
