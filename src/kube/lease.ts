import { readlinkSync } from 'node:fs';
import { hostname } from 'node:os';
import { codeOf, messageOf } from '../engine/errors.ts';
import { alreadyRunning, describeRun } from '../engine/lock.ts';
import { log } from '../engine/log.ts';
import { withTimeout } from '../engine/wait.ts';
import type { Kube } from './client.ts';
import { hasStatus } from './connection.ts';
import { type KubeObject, named, OURS } from './objects.ts';
import { LEASES } from './resources.ts';
import { waitForObject } from './watch.ts';

const LEASE = named(LEASES, 'slipway', 'kube-system');
const HOLDER = 'slipway/holder';
const DURATION_SECONDS = 15;
const RENEW_EVERY_MS = 3_000;
const RELEASE_WITHIN_MS = 2_000;

export interface Lease {
  release(): Promise<void>;
}

/** Keeps runs on other machines off the cluster. A dead run's lease is taken over. */
export async function takeLease(kube: Kube, signal: AbortSignal, command: string): Promise<Lease> {
  const asking = kube.until(signal);
  const ours = (resourceVersion?: string): KubeObject => ({
    ...LEASE,
    metadata: { ...LEASE.metadata, resourceVersion, labels: OURS, annotations: { [HOLDER]: describeRun(command) } },
    spec: {
      holderIdentity: `${processSpace()}/${process.pid}`,
      leaseDurationSeconds: DURATION_SECONDS,
      renewTime: new Date().toISOString().replace('Z', '000Z'),
    },
  });

  try {
    await asking.create(ours());
  } catch (error) {
    if (!hasStatus(error, 409)) throw error;
    const left = await awaitAbandonment(asking);
    await (left ? asking.replace(ours(left.metadata.resourceVersion)) : asking.create(ours())).catch((lost) => {
      throw hasStatus(lost, 409) ? alreadyRunning('one that has just started') : lost;
    });
  }

  const renewing = setInterval(async () => {
    try {
      // By holder and not by version, since a renewal that timed out may have been stored all the same.
      const { holderIdentity, renewTime } = ours().spec as Record<string, string>;
      const patch = [
        { op: 'test', path: '/spec/holderIdentity', value: holderIdentity },
        { op: 'replace', path: '/spec/renewTime', value: renewTime },
      ];
      await kube.until(withTimeout(RENEW_EVERY_MS)).patch(LEASE, patch, 'json');
    } catch (error) {
      log(`renewing the lease: ${messageOf(error)}`);
    }
  }, RENEW_EVERY_MS).unref();
  return {
    async release() {
      clearInterval(renewing);
      const path = await kube.pathOf(LEASES, LEASE.metadata.namespace, LEASE.metadata.name);
      // The cluster may be gone by now, and a lease that is left expires by itself.
      await kube
        .request({ method: 'DELETE', path: path ?? '', signal: withTimeout(RELEASE_WITHIN_MS), noRetry: true })
        .catch(() => {});
    },
  };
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

function isAlive(pid: number): boolean {
  try {
    return pid !== process.pid && process.kill(pid, 0);
  } catch (error) {
    return codeOf(error) === 'EPERM';
  }
}
