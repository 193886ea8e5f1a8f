import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { troubleWatcher } from '../../../src/kube/pod-trouble.ts';

const UNINITIALIZED = { key: 'node.cloudprovider.kubernetes.io/uninitialized', value: 'true', effect: 'NoSchedule' };
const NOT_READY = { key: 'node.kubernetes.io/not-ready', effect: 'NoSchedule' };
const CORDON = { key: 'node.kubernetes.io/unschedulable', effect: 'NoSchedule' };
const DEDICATED = { key: 'example.com/not-ready', value: '1', effect: 'NoSchedule' };

/** Asks about a pod that the scheduler has refused in the words of Kubernetes 1.34, some seconds after the last time. */
function watch(taints: object[], tolerations: object[] = []) {
  const message = '0/1 nodes are available: 1 node(s) had untolerated taint(s).';
  const pod = {
    metadata: { namespace: 'kube-system', name: 'coredns', uid: 'one' },
    spec: { tolerations },
    status: { conditions: [{ type: 'PodScheduled', status: 'False', reason: 'Unschedulable', message }] },
  };
  const list = async ({ kind }) => (kind === 'Node' ? [{ metadata: { name: 'pi' }, spec: { taints } }] : []);
  const troubleWith = troubleWatcher({ list });
  return (seconds: number) => {
    vi.setSystemTime(Date.now() + seconds * 1000);
    return troubleWith(pod);
  };
}

beforeEach(() => void vi.useFakeTimers({ toFake: ['Date'] }));
afterEach(() => void vi.useRealTimers());

test.each([
  ['no cloud controller has seen it', [UNINITIALIZED], []],
  ['it is not ready', [NOT_READY], [{ ...NOT_READY, operator: 'Exists', effect: 'NoExecute' }]],
  ['its lasting taint is tolerated', [DEDICATED, NOT_READY], [{ key: DEDICATED.key, value: '1' }]],
])('a node is waited for while %s', async (_, taints, tolerations) => {
  const after = watch(taints, tolerations);
  await after(0);
  expect(await after(200)).toBe(`The node pi still has the taint ${taints.at(-1).key}`);
});

test.each([
  ['a cordon', [CORDON]],
  ["a user's taint", [DEDICATED]],
  ['a cordon on a node that is starting', [NOT_READY, CORDON]],
])('%s is not waited for', async (_, taints) => {
  const after = watch(taints);
  await after(0);
  await expect(after(13)).rejects.toMatchObject({ code: 'pod-unschedulable' });
});

test('the scheduler has its full time after the taint has gone', async () => {
  const taints = [UNINITIALIZED];
  const after = watch(taints);
  await after(0);
  await after(60);
  taints.pop();
  expect(await after(5)).toContain('No node can take pod');
  await expect(after(8)).rejects.toMatchObject({ code: 'pod-unschedulable' });
});
