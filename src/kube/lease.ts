import { readlinkSync } from 'node:fs';
import { hostname } from 'node:os';
import { withTimeout } from '../engine/async.ts';
import { messageOf } from '../engine/errors.ts';
import { alreadyRunning, describeRun, displaced } from '../engine/lock.ts';
import { log } from '../engine/log.ts';
import { isAlive } from '../engine/pid.ts';
import type { Kube } from './client.ts';
import { hasStatus, type RequestSpec } from './connection.ts';
import { type KubeObject, LEASES, named, OURS } from './objects.ts';
import { waitForObject } from './watch.ts';

const LEASE = named(LEASES, 'slipway', 'kube-system');
const PATH = '/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/slipway';
const HOLDER = 'slipway/holder';
const DURATION_SECONDS = 15;
const RENEW_EVERY_MS = 3_000;
/** Another process waits for the full duration, so the Lease is certainly ours for this long after a renewal. */
const CERTAIN_FOR_MS = 10_000;
const RELEASE_WITHIN_MS = 2_000;

export interface Lease {
  /**
   * Throws if another process has taken the Lease. An unreachable API is not an error, because Slipway itself restarts
   * the API server.
   */
  confirm(): Promise<void>;
  release(): Promise<void>;
}

/**
 * Prevents Slipway processes on other machines from changing the cluster. The Lease of a dead process is taken over. If
 * another process takes our Lease, `lost` is aborted with the error, and the connection sends no more writes.
 */
export async function takeLease(
  kube: Kube,
  signal: AbortSignal,
  command: string,
  lost: AbortController,
): Promise<Lease> {
  const holderIdentity = `${processSpace()}/${process.pid}`;
  const asking = kube.until(signal);
  const ours = (resourceVersion?: string): KubeObject => ({
    ...LEASE,
    metadata: { ...LEASE.metadata, resourceVersion, labels: OURS, annotations: { [HOLDER]: describeRun(command) } },
    spec: { holderIdentity, leaseDurationSeconds: DURATION_SECONDS, renewTime: microTime() },
  });

  try {
    await asking.create(ours());
  } catch (error) {
    if (!hasStatus(error, 409)) throw error;
    const left = await awaitAbandonment(asking);
    await (left ? asking.replace(ours(left.metadata.resourceVersion)) : asking.create(ours())).catch((refusal) => {
      throw hasStatus(refusal, 409) ? alreadyRunning('one that has just started') : refusal;
    });
  }
  return keepRenewed(kube, holderIdentity, lost);
}

function keepRenewed({ connection }: Kube, holderIdentity: string, lost: AbortController): Lease {
  // This uses the wall clock, because the monotonic clock stops while a laptop sleeps.
  let renewedAt = Date.now();
  const renew = async (options: Pick<RequestSpec, 'signal' | 'noRetry'>): Promise<KubeObject> => {
    lost.signal.throwIfAborted();
    const askedAt = Date.now();
    // The patch tests the holder, not the resourceVersion, because a renewal that timed out may still have been stored.
    const body = [
      { op: 'test', path: '/spec/holderIdentity', value: holderIdentity },
      { op: 'replace', path: '/spec/renewTime', value: microTime() },
    ];
    try {
      const contentType = 'application/json-patch+json';
      const live = await connection.json<KubeObject>({ method: 'PATCH', path: PATH, contentType, body, ...options });
      renewedAt = askedAt;
      return live;
    } catch (error) {
      // 422 means that another process holds the Lease. 404 means that such a process has already released it.
      if (hasStatus(error, 404, 422)) lost.abort(displaced('the cluster'));
      throw lost.signal.reason ?? error;
    }
  };
  const tryToRenew = (): Promise<unknown> =>
    renew({ signal: withTimeout(RENEW_EVERY_MS), noRetry: true }).catch((error) =>
      log(`renewing the lease: ${messageOf(error)}`),
    );
  const isCertain = (): boolean => !lost.signal.aborted && Date.now() - renewedAt < CERTAIN_FOR_MS;
  const renewing = setInterval(tryToRenew, RENEW_EVERY_MS).unref();
  connection.beforeWrite = async ({ path, signal, noRetry }) => {
    if (path !== PATH && !isCertain()) await renew({ signal, noRetry });
  };
  return {
    async confirm() {
      if (!isCertain()) await tryToRenew();
      lost.signal.throwIfAborted();
    },
    async release() {
      clearInterval(renewing);
      const options = { signal: withTimeout(RELEASE_WITHIN_MS), noRetry: true };
      try {
        const { resourceVersion } = (await renew(options)).metadata;
        await connection.text({
          method: 'DELETE',
          path: PATH,
          body: { preconditions: { resourceVersion } },
          ...options,
        });
      } catch (error) {
        // The cluster may have been deleted, and a Lease that is not released expires anyway.
        log(`releasing the lease: ${messageOf(error)}`);
      }
    },
  };
}

function microTime(): string {
  return new Date().toISOString().replace('Z', '000Z');
}

/**
 * Waits until nobody holds the Lease. It watches for renewals instead of comparing timestamps, because clocks may
 * differ.
 */
async function awaitAbandonment(kube: Kube): Promise<KubeObject | undefined> {
  const seen = await kube.read(LEASE);
  if (!seen) return undefined;
  const holder = seen.metadata.annotations?.[HOLDER] ?? 'an unnamed run';
  const [, space, pid] = /^(.*)\/(\d+)$/.exec((seen.spec as { holderIdentity?: string }).holderIdentity ?? '') ?? [];
  if (space === processSpace() && !isAlive(Number(pid))) return seen;

  const expiry = Date.now() + DURATION_SECONDS * 1000;
  const { lease } = await waitForObject(
    kube,
    LEASES,
    LEASE.metadata,
    (live) => {
      if (live && live.metadata.resourceVersion !== seen.metadata.resourceVersion) throw alreadyRunning(holder);
      return (!live || Date.now() > expiry) && { lease: live };
    },
    { recheckMs: 500 },
  );
  return lease;
}

/** Identifies the PID namespace. The host name is not enough, because containers can share one. */
function processSpace(): string {
  return process.platform === 'linux' ? `${hostname()}/${readlinkSync('/proc/self/ns/pid')}` : hostname();
}
