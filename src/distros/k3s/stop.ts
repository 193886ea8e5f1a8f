import { readdir, readFile, stat } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { explained, pollUntil, withTimeout } from '../../engine/async.ts';
import type { Activity } from '../../engine/plan.ts';
import { removeTree, requireUnmounted } from '../../host/delete.ts';
import { exec } from '../../host/exec.ts';
import { exists, ifPresent, pathsIn, writeAtomically } from '../../host/files.ts';
import { CLUSTER_STARTED, type LocalCluster } from '../distro.ts';
import { binDirectory } from './layout.ts';
import { scriptEnvironment } from './script-environment.ts';
import { serviceState, startService, stopService } from './service.ts';
import { restartK3s } from './start.ts';

const START_WITHIN_MS = 4_000;

/** Stops this server, noting that a start is owed, which any later run makes good if this one is killed. */
export async function stopServer(site: LocalCluster, { pods }: { pods: boolean }, activity: Activity): Promise<void> {
  const { signal } = activity;
  await site.receipt.begin(CLUSTER_STARTED);
  activity.progress(pods ? 'Stopping k3s and its pods' : 'Stopping k3s; its pods run on');
  await stopService('server', signal);
  if (pods) await stopPods(site, activity);
}

/** Does `work` with the server stopped, while its pods run on. One that was running is started again, whatever happens. */
export async function whileStopped(site: LocalCluster, activity: Activity, work: () => Promise<void>): Promise<void> {
  const { active, pid } = await serviceState('server', activity.signal);
  const shouldRun = active || !!pid || site.receipt.isUnfinished(CLUSTER_STARTED);
  try {
    await stopServer(site, { pods: false }, activity);
    await work();
  } catch (error) {
    if (shouldRun) await startService('server', withTimeout(START_WITHIN_MS));
    throw error;
  }
  // A server that was crashing as it started cannot be waited for.
  if (active) await restartK3s('server', activity);
  else if (shouldRun) await startService('server', activity.signal);
  await site.receipt.finish(CLUSTER_STARTED);
}

interface Process {
  pid: number;
  parent: number;
  program: string;
}

/**
 * Ends the pods of a k3s that has been stopped, which they outlive. It does without k3s's script, which also drops
 * other software's firewall rules and Tailscale's routes.
 */
export async function stopPods({ settings }: LocalCluster, activity: Activity): Promise<void> {
  // With a deadline, which k3s's script lacks. Older ones even delete through a mount that stays.
  await requireUnmounted(await pathsIn('/var/lib/kubelet'), activity);
  await endShims(settings.dataDir, activity.signal);
}

/** Beside k3s, where programs are sure to run. On a noexec mount the shell would pass over them to the real ones. */
export const standInDirectory = (): string => join(binDirectory(), '.slipway-scripts');

/** Those with which k3s's uninstall script removes k3s-selinux. Which it takes depends on its version and on the host. */
const PACKAGE_MANAGERS = ['dnf', 'yum', 'rpm-ostree', 'zypper', 'transactional-update'];

/**
 * Runs one of k3s's scripts with an `rm` that does nothing: they erase whole directories, whoever's
 * files are in them. Their exit code is only that of their last line, which fails on a host without ip6tables.
 */
export async function runWithoutDeleting(
  script: string,
  site: LocalCluster,
  signal: AbortSignal,
  { keepPackages = false } = {},
): Promise<void> {
  if (!(await exists(script))) return;
  const first = standInDirectory();
  const idle = keepPackages ? ['rm', ...PACKAGE_MANAGERS] : ['rm'];
  try {
    for (const name of idle) await writeAtomically(join(first, name), '#!/bin/sh\n', { mode: 0o755 });
    const env = {
      ...scriptEnvironment(site),
      K3S_DATA_DIR: site.settings.dataDir,
      PATH: `${first}:${process.env.PATH}`,
    };
    await exec([script], { signal, env });
  } finally {
    await removeTree(first, 'reserved');
  }
}

/** What kubeadm and RKE2 have on a host while their kubelet is stopped. k3s makes none of these. */
const OTHER_KUBELETS = [
  '/var/lib/kubelet/kubeadm-flags.env',
  ...['server', 'agent'].map((role) => `/etc/systemd/system/multi-user.target.wants/rke2-${role}.service`),
];

/** Whether this host is a node of another Kubernetes. The kubelet of a node container has a /var/lib of its own. */
export async function hasOtherKubelet(): Promise<boolean> {
  for (const path of OTHER_KUBELETS) if (await exists(path)) return true;
  const identify = async (root: string): Promise<string | undefined> => {
    const status = await ifPresent(stat(`${root}/var/lib/kubelet`));
    return status && `${status.dev}:${status.ino}`;
  };
  for (const { pid, program } of await runningProcesses()) {
    if (basename(program) !== 'kubelet' || /\/k3s(-agent)?\.service/.test(await read(pid, 'cgroup'))) continue;
    if ((await identify(`/proc/${pid}/root`)) === (await identify(''))) return true;
  }
  return false;
}

/**
 * Ends the shims that run from k3s's data directory, and the pods below them, and returns once they are gone.
 * k3s's own script looks for them in the text of `ps`, and misses them all if that directory's name has a space.
 */
export async function endShims(dataDir: string, signal: AbortSignal): Promise<void> {
  let left = '';
  const areGone = async (): Promise<boolean> => {
    const doomed = await podProcesses(dataDir);
    for (const { pid } of doomed.reverse()) {
      try {
        process.kill(pid, 'SIGKILL');
      } catch {
        // It has ended already.
      }
    }
    left = doomed.map(({ pid, program }) => `${basename(program)} (${pid})`).join(', ');
    return doomed.length === 0;
  };
  await explained(pollUntil(areGone, signal), signal, () => `These processes outlast SIGKILL: ${left}`);
}

/** k3s's shims, and then all that runs below them. */
export async function podProcesses(dataDir: string): Promise<Process[]> {
  const all = await runningProcesses();
  const found = all.filter(
    ({ program }) => program.startsWith(`${dataDir}/data/`) && program.includes('/containerd-shim'),
  );
  for (const { pid } of found) found.push(...all.filter(({ parent }) => parent === pid));
  return found;
}

/** Empty for a process that has ended. */
const read = (pid: number, file: string): Promise<string> => readFile(`/proc/${pid}/${file}`, 'utf8').catch(() => '');

async function runningProcesses(): Promise<Process[]> {
  const pids = (await readdir('/proc')).filter((name) => /^\d+$/.test(name)).map(Number);
  return Promise.all(
    pids.map(async (pid) => ({
      pid,
      parent: Number(/^PPid:\s*(\d+)/m.exec(await read(pid, 'status'))?.[1]),
      program: (await read(pid, 'cmdline')).split('\0')[0] ?? '',
    })),
  );
}
