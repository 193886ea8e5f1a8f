import fc from 'fast-check';
import { beforeAll, expect, test } from 'vitest';
import { quorumWithout } from '../../../src/distros/k3s/join/membership.ts';
import { SlipwayError } from '../../../src/engine/errors.ts';
import { platformOf } from '../../../src/fleet/payloads.ts';
import { clusterOverrides, missedFindings, nodeOverrides } from '../../../src/fleet/plan.ts';
import { addresses, fleetOf, plainFacts, planAndCheck, surveyOf } from './simulated.ts';

let facts: object;
beforeAll(async () => {
  facts = await plainFacts();
});

function plan(change?, file = {}) {
  const fleet = fleetOf({ servers: addresses(3), workers: addresses(2, 3), ...file });
  return planAndCheck(fleet, surveyOf(fleet, facts, change));
}
const onLast = (change) => (surveyed, index) => index === 4 && change(surveyed);
function member({ host, report }, cluster = 'ours') {
  Object.assign(report, { cluster, running: true, held: { kubernetesVersion: 'v1.34.3+k3s1' } });
  report.facts.k3sRole = host.role;
}

test('the ranges and the version suit every host, not only the first', () => {
  const { plan: planned, failed } = plan(
    onLast(({ report }) => {
      report.facts.network.routes.push({ to: '10.42.0.0/23', interface: 'eth1' });
      report.facts.cgroupVersion = 1;
    }),
  );
  expect(failed).toEqual([]);
  expect(planned.version).toMatch(/^v1\.34\./);
  expect(new Set(planned.hosts.map(({ settings }) => settings.podCidr))).toEqual(new Set(['10.44.0.0/16']));
});

test("a new worker whose network overlaps a running cluster's range fails", () => {
  const { failed } = plan((surveyed, index) =>
    index < 4 ? member(surveyed) : surveyed.report.facts.network.routes.push({ to: '10.42.0.0/23', interface: 'eth1' }),
  );
  expect(failed).toMatchObject([{ id: 'network.pod-range', message: expect.stringMatching(/^10\.0\.1\.5: /) }]);
});

test('a clock that differs from the first server fails, and can be waived', () => {
  const late = onLast((surveyed) => Object.assign(surveyed, { clockAheadMs: -600_000 }));
  expect(plan(late).failed).toMatchObject([
    { id: 'fleet.clock', message: expect.stringContaining('10 minutes behind') },
  ]);
  expect(plan(late, { settings: { 'skip-check': 'fleet.clock' } }).failed).toEqual([]);
});

test('a cluster that exists is joined, though a new server is listed first', () => {
  const { plan: planned, failed } = plan((surveyed, index) => index === 1 && member(surveyed));
  expect([planned.primary.host.id, planned.version, failed]).toEqual(['10.0.1.2', 'v1.34.3+k3s1', []]);
});

test.for([
  ['fleet.cluster', {}, (surveyed, index) => member(surveyed, index === 4 ? 'theirs' : 'ours')],
  ['fleet.version', { version: 'v1.34.2+k3s1' }, (surveyed) => member(surveyed)],
  ['fleet.version', { version: 'v1.36.5+k3s1' }, (surveyed) => member(surveyed)],
  ['fleet.pod-range', { workers: addresses(254, 3) }, undefined],
])('%s fails (%$)', ([id, file, change]) => {
  expect(new Set(plan(change, file).failed.map((finding) => finding.id))).toEqual(new Set([id]));
});

test('a patch release with two digits is an upgrade', () => {
  const { plan: planned, failed } = plan((surveyed) => member(surveyed), { version: 'v1.34.12+k3s1' });
  expect([failed, planned.hosts.map(({ upgradeFrom }) => upgradeFrom)]).toEqual([[], Array(5).fill('v1.34.3+k3s1')]);
});

test('no new cluster is created while a server is unreachable', () => {
  const { hosts } = fleetOf({ servers: ['a'], workers: ['b'] });
  const missed = hosts.map((host) => ({ host, error: new SlipwayError('ssh-unreachable', 'No.', { fix: '' }) }));
  expect(missedFindings(missed, false).map(({ level }) => level)).toEqual(['fail', 'warn']);
  expect(missedFindings(missed, true).map(({ level }) => level)).toEqual(['warn', 'warn']);
});

test('the PipeOps token is sent only with the install, and the sudo password never', () => {
  const [first] = fleetOf({ servers: ['a'] }).hosts;
  const given = { token: 'token', sudoPassword: 'password', mirror: 'https://mirror.example' };
  expect(nodeOverrides(first, given)).toEqual({ mirror: given.mirror });
  expect(clusterOverrides(first, given)).toEqual({ token: 'token', mirror: given.mirror, clusterType: 'k3s' });
});

test('a server is pruned only if the remaining healthy servers are a majority', () => {
  const node = (isUp: boolean, index: number) => ({
    metadata: { name: `s${index}`, labels: { 'node-role.kubernetes.io/etcd': 'true' } },
    status: { conditions: [{ type: 'Ready', status: isUp ? 'True' : 'Unknown' }] },
  });
  const property = fc.property(fc.array(fc.boolean(), { minLength: 1, maxLength: 7 }), (up) => {
    const working = up.slice(1).filter(Boolean).length;
    const verdict = quorumWithout('s0', up.map(node), new Set());
    expect(verdict !== 'lost').toBe(working * 2 > up.length - 1);
    expect(verdict === 'kept').toBe(working * 2 > up.length);
  });
  fc.assert(property, { seed: 7 });
});

test('each host gets the build for its platform', () => {
  expect(['Linux x86_64 ', 'Linux aarch64 musl'].map((line) => platformOf(`Welcome!\nplatform ${line}\n`))).toEqual([
    'linux-x64',
    'linux-arm64-musl',
  ]);
});
