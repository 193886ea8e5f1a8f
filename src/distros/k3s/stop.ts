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

/** Stops this server and records a pending start, so that a later run starts k3s if this run is killed. */
export async function stopServer(site: LocalCluster, { pods }: { pods: boolean }, activity: Activity): Promise<void> {
  const { signal } = activity;
  await site.receipt.begin(CLUSTER_STARTED);
  activity.progress(pods ? 'Stopping k3s and its pods' : 'Stopping k3s; its pods keep running');
  await stopService('server', signal);
  if (pods) await stopPods(site, activity);
}

/**
 * Runs `work` while the server is stopped and its pods keep running. A server that was running is always started again.
 */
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
  // A server that was already in a crash loop may never become ready, so Slipway does not wait for it.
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
 * Stops the pods, which keep running after k3s has stopped. k3s's script is not used, because it also deletes other
 * software's firewall rules and Tailscale's routes.
 */
export async function stopPods({ settings }: LocalCluster, activity: Activity): Promise<void> {
  // This unmount has a timeout, which k3s's script does not have. Older scripts even delete files inside a volume that
  // is still mounted.
  await requireUnmounted(await pathsIn('/var/lib/kubelet'), activity);
  await killShims(settings.dataDir, activity.signal);
}

/**
 * This is next to the k3s binary, where files can be executed. On a noexec mount, the shell would skip the stubs and
 * run the real commands.
 */
export const standInDirectory = (): string => join(binDirectory(), '.slipway-scripts');

/** k3s's uninstall script removes k3s-selinux with one of these, depending on its version and on the host. */
const PACKAGE_MANAGERS = ['dnf', 'yum', 'rpm-ostree', 'zypper', 'transactional-update'];

/**
 * Runs one of k3s's scripts with an `rm` that does nothing, because the scripts delete whole directories, including
 * other people's files. The exit code is ignored: it comes from the last line, which fails on a host without ip6tables.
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

/** These files show kubeadm or RKE2 even while their kubelet is stopped. k3s creates none of them. */
const OTHER_KUBELETS = [
  '/var/lib/kubelet/kubeadm-flags.env',
  ...['server', 'agent'].map((role) => `/etc/systemd/system/multi-user.target.wants/rke2-${role}.service`),
];

/**
 * Whether this host is a node of another Kubernetes. A kubelet in a node container is ignored, as it has its own
 * /var/lib.
 */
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
 * Kills the containerd shims that run from k3s's data directory and their pods, and returns when they have exited.
 * k3s's own script searches the output of `ps`, and finds no shim if that directory's name contains a space.
 */
export async function killShims(dataDir: string, signal: AbortSignal): Promise<void> {
  let left = '';
  const areGone = async (): Promise<boolean> => {
    const doomed = await podProcesses(dataDir);
    for (const { pid } of doomed.reverse()) {
      try {
        process.kill(pid, 'SIGKILL');
      } catch {
        // The process has already exited.
      }
    }
    left = doomed.map(({ pid, program }) => `${basename(program)} (${pid})`).join(', ');
    return doomed.length === 0;
  };
  await explained(pollUntil(areGone, signal), signal, () => `These processes are still running after SIGKILL: ${left}`);
}

/** Returns k3s's containerd shims, followed by all their descendants. */
export async function podProcesses(dataDir: string): Promise<Process[]> {
  const all = await runningProcesses();
  const found = all.filter(
    ({ program }) => program.startsWith(`${dataDir}/data/`) && program.includes('/containerd-shim'),
  );
  for (const { pid } of found) found.push(...all.filter(({ parent }) => parent === pid));
  return found;
}

/** Returns an empty string if the process has exited. */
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
