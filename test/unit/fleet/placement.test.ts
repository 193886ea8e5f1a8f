import { expect, test } from 'vitest';
import { workloadsWaitForNodes } from '../../../src/fleet/apply.ts';
import { changedTaints } from '../../../src/fleet/host-steps.ts';
import { checkTaints, strandedClaims } from '../../../src/fleet/placement.ts';
import { pinnedTo } from '../../../src/kept-data/volumes.ts';
import { fleetOf, plainFacts, planAndCheck, surveyOf } from './simulated.ts';

const CRITICAL = 'CriticalAddonsOnly=true:NoExecute';
const CONTROL_PLANE = 'node-role.kubernetes.io/control-plane:NoSchedule';
const NO_ADDONS = { monitoring: false, vpa: false, 'cert-manager': false };
const NEW = { nodes: new Map(), record: new Map() };
const tainted = (host: string, ...taints: string[]) => ({ host, taints });

async function planOf(file: object, change = undefined) {
  const fleet = fleetOf(file);
  return planAndCheck(fleet, surveyOf(fleet, await plainFacts(), change)).plan;
}

test.for([
  { servers: [tainted('10.0.1.1', CRITICAL)], workers: ['10.0.1.2'], refused: undefined },
  { servers: [tainted('10.0.1.1', 'a=b:PreferNoSchedule')], refused: undefined },
  { servers: [tainted('10.0.1.1', CONTROL_PLANE)], settings: NO_ADDONS, refused: undefined },
  { servers: [tainted('10.0.1.1', CRITICAL)], settings: { ...NO_ADDONS, agent: false }, refused: undefined },
  { servers: [tainted('10.0.1.1', CONTROL_PLANE)], refused: 'run monitoring' },
  {
    servers: [tainted('10.0.1.1', CRITICAL)],
    workers: [tainted('10.0.1.2', 'gpu:NoSchedule')],
    refused: 'run the agent',
  },
  { servers: [tainted('10.0.1.1', 'a:NoSchedule')], settings: { ...NO_ADDONS, agent: false }, refused: 'cluster DNS' },
])('a new cluster needs a node for each workload: %j', async ({ refused, ...file }) => {
  const expected = refused ? [{ id: 'fleet.taints', level: 'fail', message: expect.stringContaining(refused) }] : [];
  expect(checkTaints(await planOf(file), NEW)).toMatchObject(expected);
});

test("a taint in the host's own k3s configuration counts as the file's do", async () => {
  const plan = await planOf({ servers: ['10.0.1.1'] }, ({ report }) => Object.assign(report, { taints: [CRITICAL] }));
  expect([workloadsWaitForNodes(plan), checkTaints(plan, NEW)]).toMatchObject([true, [{ level: 'fail' }]]);
  expect(workloadsWaitForNodes(await planOf({ servers: ['10.0.1.1'] }))).toBe(false);
});

test('a running cluster is refused a new taint that leaves no node, and only warned of an old one', async () => {
  const member = ({ report }) => Object.assign(report, { cluster: 'ours' });
  const levels = async (inFile: string[], onNode: object[], recorded: string[] = []) =>
    checkTaints(await planOf({ servers: [tainted('10.0.1.1', ...inFile)] }, member), {
      nodes: new Map([['host-0', { spec: { taints: onNode } }]]),
      record: new Map([['host-0', { taints: recorded }]]),
    }).map(({ level }) => level);
  const live = [{ key: 'a', value: 'b', effect: 'NoSchedule' }];
  expect(await levels(['a=b:NoSchedule'], [])).toEqual(['fail']);
  expect(await levels(['a=b:NoSchedule'], live)).toEqual(['warn']);
  expect(await levels([], live, ['a:NoSchedule'])).toEqual([]);
  expect(await levels([], [{ key: 'node.kubernetes.io/not-ready', effect: 'NoExecute' }])).toEqual([]);
});

test('a new taint strands the PVCs that are tied to the node and whose pods do not tolerate it', () => {
  const volume = (name: string, node?: string) => ({
    spec: { claimRef: { namespace: 'shop', name }, nodeAffinity: node && pinnedTo(node) },
  });
  const pod = (claimName: string, tolerations = [], phase = 'Running') => ({
    metadata: { namespace: 'shop' },
    spec: { tolerations, volumes: [{ persistentVolumeClaim: { claimName } }] },
    status: { phase },
  });
  const volumes = [volume('db', 'one'), volume('tolerant', 'one'), volume('done', 'one'), volume('nfs')];
  const pods = [pod('db'), pod('tolerant', [{ operator: 'Exists' }]), pod('done', [], 'Succeeded'), pod('nfs')];
  expect(strandedClaims({ metadata: { name: 'one' } }, [CRITICAL], volumes, pods)).toEqual(['shop/db']);
});

test("a host's own settings change only where they would undo the file's value of a taint", () => {
  const given = (...taints: string[]) =>
    changedTaints({ host: { taints }, report: { held: { nodeTaint: ['a=1:NoSchedule'] } } });
  expect([given(), given('a=1:NoSchedule', 'b:NoExecute')]).toEqual([{}, {}]);
  expect(given('a=2:NoSchedule')).toEqual({ nodeTaint: ['a=2:NoSchedule'] });
});
