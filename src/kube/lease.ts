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
/** A rival waits out the whole duration, so for this long after a renewal the Lease is certainly ours. */
const CERTAIN_FOR_MS = 10_000;
const RELEASE_WITHIN_MS = 2_000;

export interface Lease {
  /** Throws if another run has taken it. An API that is down is no fault, since Slipway itself restarts it. */
  confirm(): Promise<void>;
  release(): Promise<void>;
}

/**
 * Keeps runs on other machines off the cluster. A dead run's lease is taken over.
 * Once another run has taken ours, `lost` is aborted with the error, and the connection sends no more writes.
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
  // By the wall clock, since the monotonic one stops while a laptop sleeps.
  let renewedAt = Date.now();
  const renew = async (options: Pick<RequestSpec, 'signal' | 'noRetry'>): Promise<KubeObject> => {
    lost.signal.throwIfAborted();
    const askedAt = Date.now();
    // By holder and not by version, since a renewal that timed out may have been stored all the same.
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
      // With 422 another run holds it, and with 404 that run has ended since.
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
        // The cluster may be gone by now, and a lease that is left expires by itself.
        log(`releasing the lease: ${messageOf(error)}`);
      }
    },
  };
}

function microTime(): string {
  return new Date().toISOString().replace('Z', '000Z');
}

/** The lease once nobody holds it, judged by whether it is still renewed, since clocks may differ. */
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

/** Where process ids mean the same: containers can share a host name. */
function processSpace(): string {
  return process.platform === 'linux' ? `${hostname()}/${readlinkSync('/proc/self/ns/pid')}` : hostname();
}
