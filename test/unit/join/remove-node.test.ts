import { describe, expect, test } from 'vitest';
import { removalFindings, requireRemovable } from '../../../src/actions/remove-node-checks.ts';
import { judgeWorker } from '../../../src/diagnostics/worker.ts';
import { SlipwayError } from '../../../src/engine/errors.ts';
import { contentsOf } from '../../../src/kube/node-contents.ts';

const HOSTNAME = 'kubernetes.io/hostname';
const READY = { conditions: [{ type: 'Ready', status: 'True' }] };
const SERVER = { 'node-role.kubernetes.io/control-plane': 'true', 'node-role.kubernetes.io/etcd': 'true' };
const node = (name: string, labels = {}) => ({
  metadata: { name, labels: { [HOSTNAME]: name, ...labels } },
  status: READY,
});
const names = (objects) => objects.map(({ metadata }) => metadata.name);

describe('which node may be removed', () => {
  const servers = (count: number) => Array.from({ length: count }, (_, index) => node(`s${index + 1}`, SERVER));
  test.for([
    ['the only server', 1, 's1', [], 'node-is-last-server'],
    ['this host', 3, 's1', [], 'node-is-this-host'],
    ['a running server while another is down', 3, 's2', ['s3'], 'node-quorum'],
    ['the server that is down', 3, 's3', ['s3'], undefined],
    ['the second of two', 2, 's2', [], undefined],
    ['a worker while a server is down', 3, 'w1', ['s3'], undefined],
  ])('%s', ([, count, name, down, code]) => {
    const nodes = [...servers(count), node('w1')];
    const target = { cluster: { type: 'k3s' }, settings: { nodeName: 's1' }, local: {} };
    const attempt = () =>
      requireRemovable(
        nodes.find(({ metadata }) => metadata.name === name),
        nodes,
        target,
        new Set(down),
      );
    if (code) expect(attempt).toThrow(expect.objectContaining({ code }));
    else expect(attempt).not.toThrow();
  });
});

describe('what is on a node', () => {
  const on = (key: string, ...values: string[]) => ({ matchExpressions: [{ key, operator: 'In', values }] });
  const local = { local: { path: '/data' } };
  const layouts = {
    'data-db-0': [local, on(HOSTNAME, 'w1')],
    uploads: [local, { matchFields: [{ key: 'metadata.name', operator: 'In', values: ['w1'] }] }],
    elsewhere: [local, on(HOSTNAME, 'w2')],
    shared: [local, on(HOSTNAME, 'w1', 'w2')],
    zonal: [{ csi: {} }, on('zone', 'a')],
    labelled: [local, on('zone', 'a')],
    plain: [{ hostPath: { path: '/data' } }],
  };
  const pod = (name: string, kind?: string, claimName?: string) => ({
    metadata: { name, namespace: 'shop', labels: { app: name }, ownerReferences: kind && [{ kind }] },
    spec: { nodeName: 'w1', volumes: [{ persistentVolumeClaim: { claimName } }] },
    status: READY,
  });
  const budget = (name: string, app: string, disruptionsAllowed: number) => ({
    metadata: { name, namespace: 'shop' },
    spec: { selector: { matchLabels: { app } } },
    status: { disruptionsAllowed },
  });
  const all = {
    nodes: [node('w1', { zone: 'a' }), node('w2', { zone: 'b' })],
    pods: [pod('db', 'StatefulSet', 'data-db-0'), pod('bare', undefined, 'plain'), pod('logs', 'DaemonSet')],
    volumes: Object.entries(layouts).map(([name, [source, term]]) => ({
      metadata: { name },
      spec: { ...source, claimRef: { uid: name }, nodeAffinity: term && { required: { nodeSelectorTerms: [term] } } },
    })),
    claims: Object.keys(layouts).map((name) => ({ metadata: { name, namespace: 'shop', uid: name } })),
    budgets: [
      budget('tight', 'db', 0),
      budget('loose', 'db', 1),
      budget('daemon', 'logs', 0),
      budget('other', 'web', 0),
    ],
    statefulSets: [
      { metadata: { name: 'db', namespace: 'shop' }, spec: { volumeClaimTemplates: [{ metadata: { name: 'data' } }] } },
    ],
  };

  test('only its own directories are deleted, and every other volume that would strand a pod is reported', () => {
    const contents = contentsOf('w1', all);
    expect(names(contents.volumes.map(({ volume }) => volume))).toEqual(['data-db-0', 'uploads']);
    expect(names(contents.lostClaims)).toEqual(['uploads']);
    expect(names(contents.stranded)).toEqual(['zonal', 'labelled']);
    expect(names(contents.unpinned)).toEqual(['plain']);
    expect(names(contents.unmanaged)).toEqual(['bare']);
    expect(names(contents.budgets)).toEqual(['tight']);
  });

  test('the volumes of a Node that was deleted by hand are still found, and a misspelt name finds none', () => {
    const rest = { ...all, nodes: all.nodes.slice(1) };
    expect(contentsOf('w1', rest).volumes).toHaveLength(2);
    expect(contentsOf('w11', rest).volumes).toEqual([]);
  });

  test('a PodDisruptionBudget does not block a dead node, and kept volumes are reported as stranded', () => {
    const dead = [{ ...all.nodes[0], status: {} }, all.nodes[1]];
    const findings = removalFindings('w1', dead, contentsOf('w1', all), true);
    expect(findings.map(({ id }) => id)).toEqual(['node.stranded', 'node.host-path']);
    expect(findings[0].message).toContain('shop/uploads');
  });
});

test.for([
  ['a stopped service', { service: { active: false } }, ['fail', 'pass', 'pass']],
  ['no server', { unreachable: true, answer: undefined }, ['pass', 'fail', 'skip']],
  ['only another server', { unreachable: true }, ['pass', 'warn', 'pass']],
  ['a refused certificate', { answer: { status: 401 } }, ['pass', 'pass', 'fail']],
])("a worker's status with %s", ([, change, levels]) => {
  const state = { service: { active: true }, answer: { status: 200, text: JSON.stringify(node('w1')) }, ...change };
  const unreachable = change.unreachable && new SlipwayError('join-unreachable', 'No answer.', { fix: 'Open it.' });
  const findings = judgeWorker({ server: 'https://s1:6443', nodeName: 'w1' }, { ...state, unreachable });
  expect(findings.map(({ level }) => level)).toEqual(levels);
});
