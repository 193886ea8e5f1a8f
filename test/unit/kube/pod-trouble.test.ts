import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { troubleWatcher } from '../../../src/kube/pod-trouble.ts';

const UNINITIALIZED = { key: 'node.cloudprovider.kubernetes.io/uninitialized', value: 'true', effect: 'NoSchedule' };
const NOT_READY = { key: 'node.kubernetes.io/not-ready', effect: 'NoSchedule' };
const CORDON = { key: 'node.kubernetes.io/unschedulable', effect: 'NoSchedule' };
const DEDICATED = { key: 'example.com/not-ready', value: '1', effect: 'NoSchedule' };

/** Asks about a pod that the scheduler has refused in the words of Kubernetes 1.34, some seconds after the last time. */
function watch(taints: object[], tolerations: object[] = [], others: object[] = [], status = {}) {
  const message = '0/1 nodes are available: 1 node(s) had untolerated taint(s).';
  const pod = {
    metadata: { namespace: 'kube-system', name: 'coredns', uid: 'one' },
    spec: { tolerations },
    status: { conditions: [{ type: 'PodScheduled', status: 'False', reason: 'Unschedulable', message }], ...status },
  };
  const objects = [{ kind: 'Node', metadata: { name: 'pi' }, spec: { taints } }, ...others];
  const list = async ({ kind }) => objects.filter((each) => each.kind === kind);
  const get = async (resource) => (await list(resource))[0];
  const troubleWith = troubleWatcher({ list, get, request: async () => ({ groups: [] }) });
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
  expect(await after(5)).toContain('cannot be scheduled on any node');
  await expect(after(8)).rejects.toMatchObject({ code: 'pod-unschedulable' });
});

const inSeconds = (seconds: number) => new Date(Date.now() + seconds * 1000).toISOString();
const event = (reason: string, seconds = 0) => ({ kind: 'Event', reason, lastTimestamp: inSeconds(seconds) });
const AUTOSCALER = { kind: 'ConfigMap' };

test.each([
  ['an old pod is stopping', () => [{ kind: 'Pod', metadata: { name: 'old', deletionTimestamp: inSeconds(30) } }]],
  ['an autoscaler has not looked yet', () => [AUTOSCALER]],
])('free capacity is waited for while %s, and not for ever', async (_, others) => {
  const after = watch([], [], others());
  await after(0);
  expect(await after(35)).toContain('cannot be scheduled on any node');
  await expect(after(60)).rejects.toMatchObject({ code: 'pod-unschedulable' });
});

const waiting = (reason: string, message: string) => ({
  conditions: [],
  containerStatuses: [{ image: 'a', state: { waiting: { reason, message } } }],
});
const SLOW_PULL = waiting('ErrImagePull', 'net/http: TLS handshake timeout');

test.each([
  ['the autoscaler has declined', [AUTOSCALER, event('NotTriggerScaleUp')], {}, 'pod-unschedulable'],
  ['other pods are evicted for it', [], { nominatedNodeName: 'pi' }, undefined],
  ['a pull failed, and the next is under way', [event('Pulling', 9), event('Failed')], SLOW_PULL, undefined],
  ['a pull failed again', [event('Pulling'), event('Failed', 9)], SLOW_PULL, 'image-pull-failed'],
  ['the disk is slow', [], waiting('CreateContainerError', 'context deadline exceeded'), undefined],
  ['a Secret is missing', [], waiting('CreateContainerConfigError', 'secret "a" not found'), 'pod-cannot-start'],
])('after 30 s, when %s', async (_, others, status, code) => {
  const after = watch([], [], others, status);
  await after(0);
  expect((await after(30).catch((error) => error)).code).toBe(code);
});
