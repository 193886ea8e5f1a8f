// Two fleet files can list different hosts of one cluster. Their runs share no host lock, so a Lease keeps them apart.

import { setTimeout as delay } from 'node:timers/promises';
import { isServerNode } from '../distros/k3s/join/membership.ts';
import { withTimeout } from '../engine/async.ts';
import { codeOf } from '../engine/errors.ts';
import { alreadyRunning } from '../engine/lock.ts';
import { parseJson } from '../engine/values.ts';
import { type KubeObject, LEASES, type Node, named, OURS } from '../kube/objects.ts';
import type { Control } from './control.ts';
import type { FleetLock } from './lock.ts';

const NAME = 'slipway-fleet';
const WHERE = ['lease', NAME, '--namespace=kube-system', '--ignore-not-found'];
const LOCKED = 'slipway/locked-servers';
const RENEW_EVERY_MS = 15_000;
const LAPSES_AFTER_SECONDS = 60;

type LeaseObject = KubeObject & { spec?: { holderIdentity?: string; renewTime?: string } };

export interface LeaseOptions {
  control: Control;
  lock: FleetLock;
  nodes: Node[];
  /** The names of the nodes on whose hosts the lock is held. */
  locked: string[];
  /** The clock offset of the server. Its clock is used, because the clocks of two operators may differ. */
  clockAheadMs: number;
  dryRun: boolean;
}

/**
 * Returns the function that releases the Lease. A run that has locked every server needs no Lease, because any other
 * run must lock one of those servers.
 */
export async function takeLease(options: LeaseOptions, signal: AbortSignal): Promise<() => Promise<unknown>> {
  const { control, lock, nodes, locked, clockAheadMs, dryRun } = options;
  const servers = nodes.filter(isServerNode).map(({ metadata }) => metadata.name);
  const ours = servers.filter((name) => locked.includes(name));
  const nothing = async (): Promise<void> => {};
  if (ours.length === servers.length) return nothing;

  const now = (): number => Date.now() + clockAheadMs;
  const read = async (signal: AbortSignal): Promise<LeaseObject | undefined> =>
    parseJson<LeaseObject>(await control.kubectl(['get', ...WHERE, '--output=json'], { signal }));
  const write = (live: LeaseObject | undefined, signal: AbortSignal): Promise<string> => {
    const lease = named(LEASES, NAME, 'kube-system');
    const { resourceVersion } = live?.metadata ?? {};
    const metadata = { ...lease.metadata, resourceVersion, labels: OURS, annotations: { [LOCKED]: ours.join() } };
    const renewTime = new Date(now()).toISOString().replace('Z', '000Z');
    const spec = { holderIdentity: lock.holder, leaseDurationSeconds: LAPSES_AFTER_SECONDS, renewTime };
    const input = JSON.stringify({ ...lease, metadata, spec });
    return control.kubectl([live ? 'replace' : 'create', '--filename=-'], { signal, input });
  };
  const requireFree = async (): Promise<LeaseObject | undefined> => {
    const live = await read(signal);
    const isFresh = now() - Date.parse(live?.spec?.renewTime ?? '') < LAPSES_AFTER_SECONDS * 1_000;
    // If we hold the lock on one of the holder's servers, the holder is no longer running.
    const hasGone = live?.metadata.annotations?.[LOCKED]?.split(',').some((name) => ours.includes(name));
    if (isFresh && !hasGone) throw alreadyRunning(String(live?.spec?.holderIdentity));
    return live;
  };

  const free = await requireFree();
  if (dryRun) return nothing;
  await write(free, signal).catch(async (error) => {
    if (codeOf(error) === 'command-failed') await requireFree();
    throw error;
  });

  const ending = new AbortController();
  const renew = async (signal: AbortSignal): Promise<unknown> => {
    const live = await read(signal);
    return live?.spec?.holderIdentity === lock.holder ? write(live, signal) : lock.lose();
  };
  const keep = async (): Promise<void> => {
    while (!lock.lost.aborted) {
      await delay(RENEW_EVERY_MS, undefined, { signal: ending.signal });
      // Errors are ignored, because the API is unavailable while the run restarts its server.
      await renew(withTimeout(RENEW_EVERY_MS * 2, ending.signal)).catch(nothing);
    }
  };
  const kept = keep().catch(nothing);
  return async () => {
    ending.abort();
    await kept;
    if (lock.lost.aborted) return;
    await control.kubectl(['delete', ...WHERE], { signal: withTimeout(RENEW_EVERY_MS) }).catch(nothing);
  };
}
