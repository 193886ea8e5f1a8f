// Implements `slipway stop`, which lasts across reboots, and `slipway start` for k3s.

import { pollUntil, withTimeout } from '../../engine/async.ts';
import { toSlipwayError } from '../../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../../engine/plan.ts';
import { requireUnmounted } from '../../host/delete.ts';
import { exec } from '../../host/exec.ts';
import { pathsIn, readText } from '../../host/files.ts';
import { unitProperties } from '../../host/systemd.ts';
import { CLUSTER_STARTED, CLUSTER_STOPPED, type LocalCluster } from '../distro.ts';
import { installedRole, type Role, serviceName, usesOpenRc } from './layout.ts';
import { describeRestart } from './restart-reason.ts';
import { holdAtBoot, isHeldAtBoot, releaseAtBoot, serviceState, startsAtBoot, stopService } from './service.ts';
import { restartK3s, startTimeoutMs } from './start.ts';
import { hasOtherKubelet, killShims, podProcesses } from './stop.ts';

/** This is the default termination grace period of a pod. */
const GRACE_MS = 30_000;
const SIGTERM_BIT = 1n << 14n;

/**
 * Only `inactive` means stopped: a unit in a crash loop is not active either, and one that exited with an error is
 * `failed`.
 */
async function isInactive(role: Role, signal: AbortSignal): Promise<boolean> {
  if (usesOpenRc()) return !(await serviceState(role, signal)).active;
  return (await unitProperties(serviceName(role), ['ActiveState'], signal)).ActiveState === 'inactive';
}

export function stopK3sStep({ receipt, settings }: LocalCluster): Step {
  const role = installedRole() ?? 'server';
  return {
    id: CLUSTER_STOPPED,
    title: 'Stop k3s and its pods, and disable it at boot',
    inspect: async ({ signal }) =>
      doneIf(
        !receipt.isUnfinished(CLUSTER_STOPPED) &&
          (await isInactive(role, signal)) &&
          !(await startsAtBoot(role, signal)) &&
          (await podProcesses(settings.dataDir)).length === 0,
      ),
    async apply(context) {
      const { signal } = context;
      await holdAtBoot(receipt, signal);
      // Otherwise a later backup would perform the start that an interrupted run left pending.
      await receipt.finish(CLUSTER_STARTED);
      await stopService(role, signal);
      // The timers detect an intentional stop by an inactive unit, but k3s may exit with an error when it stops.
      if (!usesOpenRc()) await exec(['systemctl', 'reset-failed', serviceName(role)], { signal });
      await terminatePods(settings.dataDir, context);
      await killShims(settings.dataDir, signal);
      // If another kubelet runs here, the mounts may belong to its pods.
      if (await hasOtherKubelet()) return;
      await requireUnmounted(await pathsIn('/var/lib/kubelet'), context).catch((error) => {
        signal.throwIfAborted();
        context.warn('stop.mounts', `These pod volumes are still mounted: ${toSlipwayError(error).evidence}`);
      });
    },
  };
}

/** Sends SIGTERM to each container's first process, and waits for the processes that have a handler for it. */
async function terminatePods(dataDir: string, { signal, progress }: Activity): Promise<void> {
  const all = await podProcesses(dataDir);
  const shims = all.filter(({ parent }) => !all.some(({ pid }) => pid === parent)).map(({ pid }) => pid);
  for (const { pid } of all.filter(({ parent }) => shims.includes(parent))) {
    try {
      process.kill(pid, 'SIGTERM');
    } catch {
      // The process has already exited.
    }
  }
  const haveEnded = async (): Promise<boolean> => {
    const left = (await podProcesses(dataDir)).filter(({ pid }) => !shims.includes(pid));
    const statuses = await Promise.all(left.map(({ pid }) => readText(`/proc/${pid}/status`).catch(() => '')));
    const count = statuses.filter(
      (text) => BigInt(`0x${/^SigCgt:\s*(\w+)/m.exec(text ?? '')?.[1] ?? 0}`) & SIGTERM_BIT,
    );
    progress(`Waiting for the pods to shut down; processes left: ${count.length}`);
    return count.length === 0;
  };
  await pollUntil(haveEnded, withTimeout(GRACE_MS, signal)).catch(() => signal.throwIfAborted());
}

export function startK3sStep({ receipt, settings }: LocalCluster): Step {
  const role = installedRole() ?? 'server';
  // An interrupted install may have changed k3s's files, which k3s reads only at startup.
  const isOwed = receipt.isUnfinished(CLUSTER_STARTED);
  return {
    id: CLUSTER_STARTED,
    title: 'Start k3s',
    timeoutMs: startTimeoutMs(settings),
    inspect: async ({ signal }) =>
      doneIf(!isOwed && !isHeldAtBoot(receipt) && (await serviceState(role, signal)).active),
    describe: async ({ signal }) => (isOwed ? describeRestart(role, [], signal) : undefined),
    async apply(context) {
      await releaseAtBoot(receipt, role, context.signal);
      await receipt.finish(CLUSTER_STOPPED);
      if (isOwed || !(await serviceState(role, context.signal)).active) await restartK3s(role, context);
    },
  };
}
