// The plans of commands on a k3s host. The host and its cluster are replaced here.

import { afterEach, describe, expect, test, vi } from 'vitest';
import { test as alertTest } from '../../../src/actions/alert.ts';
import { kubectl } from '../../../src/actions/kubectl.ts';
import { run as removeNode } from '../../../src/actions/remove-node.ts';
import { start, stop } from '../../../src/actions/stop-start.ts';
import { parseArguments } from '../../../src/cli/parse.ts';
import { reportHost } from '../../../src/diagnostics/host.ts';
import { CLUSTER_STARTED } from '../../../src/distros/distro.ts';
import { stepsOf } from '../../../src/engine/plan.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { timerRemoval } from '../../../src/uninstall/timers.ts';

const host = vi.hoisted(() => ({ target: undefined, pods: [], timers: [], nodes: [], isUsers: false }));

vi.mock('../../../src/target/open.ts', async (original) => ({
  ...(await original()),
  findTarget: async () => host.target,
  openTarget: async () => host.target,
}));
vi.mock('../../../src/target/name.ts', () => ({ locateKnown: async () => ({ type: 'k3s', name: 'k3s' }) }));
vi.mock('../../../src/target/aim.ts', () => ({
  withAim: (_caller, _ref, work) => work({ access: { files: [] }, isUsers: host.isUsers }, '/nowhere'),
}));
vi.mock('../../../src/distros/records.ts', async (original) => ({
  ...(await original()),
  listRecords: async () => [],
}));
vi.mock('../../../src/download/tools.ts', async (original) => ({
  ...(await original()),
  findTool: async () => 'tool',
}));
vi.mock('../../../src/host/foreground.ts', () => ({ runInForeground: async () => 0 }));
vi.mock('../../../src/kube/kubeconfig.ts', async (original) => ({
  ...(await original()),
  loadKubeconfig: async () => ({ server: 'https://cluster.test' }),
}));
vi.mock('../../../src/distros/k3s/stop.ts', async (original) => ({
  ...(await original()),
  podProcesses: async () => host.pods,
}));
vi.mock('../../../src/host/timer.ts', async (original) => ({
  ...(await original()),
  listTimers: async () => host.timers,
  hasTimer: async (name: string) => host.timers.includes(name),
}));
vi.mock('../../../src/addons/alerts/alertmanager.ts', () => ({
  readAlerting: async () => ({ state: 'wired', format: 'slack' }),
}));
vi.mock('../../../src/distros/k3s/join/reach.ts', () => ({ reach: () => Promise.reject(new Error('No answer')) }));
vi.mock('../../../src/kube/node-contents.ts', async (original) => ({
  ...(await original()),
  listPlacement: async () => ({ nodes: host.nodes, pods: [], volumes: [], claims: [], budgets: [], statefulSets: [] }),
}));
// Time passes forty times as fast.
vi.mock('../../../src/engine/async.ts', async (original) => {
  const real = await original();
  return {
    ...real,
    withTimeout: (ms: number, signal) => real.withTimeout(ms / 40, signal),
    pollUntil: (look, signal) => real.pollUntil(look, signal, 10),
  };
});

const { signal } = new AbortController();
const callerWith = (overrides = {}, sources = {}) => ({
  signal,
  overrides,
  sources,
  settings: resolveSettings(overrides),
  warn() {},
  note() {},
});

function k3s({ state = 'running', ours = true, kube = {} } = {}) {
  const [receipt, settings] = [Receipt.unsaved(), resolveSettings({ nodeName: 's1' })];
  const site = { receipt, settings, name: 'k3s', key: 'k3s', facts: { user: { home: '/nowhere' } } };
  const cluster = {
    type: 'k3s',
    access: { files: [] },
    capabilities: { ours },
    kube: async () => kube,
    readWithin: (_ms, _signal, read) => read(kube),
  };
  const distro = { type: 'k3s', stop() {}, start() {} };
  host.target = { cluster, receipt, settings, previous: {}, transactions: [], local: { distro, site, state } };
  return host.target;
}
const idsOf = (plan) => stepsOf(plan).map(({ id }) => id);

afterEach(() => void Object.assign(host, { pods: [], timers: [], isUsers: false }));

describe('remove-node, of a Ready server whose API is unreachable', () => {
  const labels = { 'node-role.kubernetes.io/control-plane': 'true', 'node-role.kubernetes.io/etcd': 'true' };
  const status = { conditions: [{ type: 'Ready', status: 'True' }] };
  async function planWith(renewTime: () => number) {
    host.nodes = ['s1', 's2', 's3'].map((name) => ({ metadata: { name, labels }, status }));
    host.nodes[2].status = { ...status, addresses: [{ type: 'InternalIP', address: '192.0.2.3' }] };
    const kube = { until: () => kube, get: async () => ({ spec: { renewTime: String(renewTime()) } }) };
    k3s({ kube });
    const { plan, findings } = await removeNode(callerWith(), ['s3']);
    return [idsOf(plan), findings.some(({ id }) => id === 'node.silent')];
  }

  test('drains and stops it while its kubelet reports', async () => {
    expect(await planWith(Math.random)).toEqual([['node.drain', 'node.stop', 'node.delete', 'node.release'], false]);
  });

  test('warns that it does neither when its kubelet is silent too', async () => {
    expect(await planWith(() => 1)).toEqual([['node.delete', 'node.release'], true]);
  });
});

describe('a plain uninstall', () => {
  test.for([true, false])('keeps the timers only on a k3s that Slipway created: %s', async (ours) => {
    host.timers = ['slipway-backup', 'slipway-renew'];
    const { removes = [], keeps = [], plan, last } = await timerRemoval(k3s({ ours }));
    const steps = ['timer.slipway-backup.remove', 'timer.slipway-renew.remove', 'metrics.remove'];
    expect([idsOf(plan), last]).toEqual([ours ? [] : steps, undefined]);
    expect((ours ? keeps : removes).join()).toMatch(/timer slipway-backup.*timer slipway-renew/);
  });

  test("plans nothing on someone else's k3s that has no timer", async () => {
    const { removes, plan, last } = await timerRemoval(k3s({ ours: false }));
    expect([removes, idsOf([plan, last])]).toEqual([[], []]);
  });
});

describe('kubectl', () => {
  const run = async (line: string, caller = callerWith()) => (await kubectl(caller, line.split(' '))).afterwards();

  test('refuses an edit of the private copy, which would be lost', async () => {
    const edit = 'config set-context --current --namespace shop';
    await expect(run(edit)).rejects.toMatchObject({ code: 'no-own-context' });
    expect(await run('config view --minify')).toBe(0);
    host.isUsers = true;
    expect(await run(edit)).toBe(0);
  });

  test("refuses --name with kubectl's own --context, which overrides only the variable", async () => {
    const named = (source: string) => callerWith({ name: 'web' }, { name: { source } });
    await expect(run('get pods --context prod', named('flag'))).rejects.toMatchObject({ code: 'ambiguous-cluster' });
    expect(await run('get pods --context prod', named('variable'))).toBe(0);
    expect(await run('exec a -- ls --context prod', named('flag'))).toBe(0);
  });
});

test('renew takes --name', () => {
  expect(parseArguments(['renew', '--name', 'web']).flags).toEqual({ name: 'web' });
});

test.for([0, 1])('stop asks about a stopped k3s only if pods outlived it: %s', async (count) => {
  host.pods = Array(count).fill({ pid: 2 });
  k3s({ state: 'stopped' });
  expect(!!(await stop(callerWith())).consent).toBe(count > 0);
});

test.for([true, false])('start asks and says so if it restarts k3s after an interrupted run: %s', async (isOwed) => {
  const { receipt } = k3s();
  if (isOwed) await receipt.begin(CLUSTER_STARTED);
  const { consent, report } = await start(callerWith());
  expect([!!consent, (await report()).text.join()]).toEqual([
    isOwed,
    expect.stringContaining(isOwed ? 'Restarted' : 'already running'),
  ]);
});

test('diagnostics have the journal of the renewal timer', async () => {
  host.timers = ['slipway-renew'];
  const files: string[] = [];
  await reportHost({ attempt: async () => undefined, add: (name: string) => files.push(name) }, '/nowhere');
  expect(files).toContain('slipway/slipway-renew.log');
});

test('a test alert is no change', async () => {
  k3s();
  expect((await alertTest(callerWith())).plan.bookkeeping).toBe(true);
});
