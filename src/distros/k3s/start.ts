import { readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { pollUntil, withTimeout } from '../../engine/async.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { DEFAULT_TIMEOUT_MS } from '../../engine/runner.ts';
import { lastLines, run } from '../../host/exec.ts';
import type { Kube } from '../../kube/client.ts';
import { LEASES } from '../../kube/objects.ts';
import type { StartWatch } from '../distro.ts';
import { NEW_JOIN_COMMAND } from './join/token.ts';
import { type Role, serviceName, usesOpenRc } from './layout.ts';
import { followServiceLog, logCommand, serviceState, startService, stopService } from './service.ts';

const RESTARTS_THAT_MEAN_A_LOOP = 3;
const LOOK_EVERY_MS = 1_000;
const LOOK_BACK_MS = 60_000;
const EXPLAIN_WITHIN_MS = 4_000;
const FATAL_LINE = /level=fatal|^Error: |^F\d{4} |^panic: /;
/** Before v1.34.2, k3s may read its Node before the new address is stored there. A later start can win that race. */
const OLD_ADDRESS = /network policy controller.*failed to find interface with specified node ip/;

/** The import speed of a slow SD card. */
const IMPORTED_BYTES_PER_MS = 1_000;

/**
 * At each start, k3s imports the archives in its image directory to restore pruned images, before it starts the
 * kubelet.
 */
export function startTimeoutMs({ dataDir, bundle }: { dataDir: string; bundle?: string }): number {
  const sizeOf = (path: string): number => {
    try {
      const status = statSync(path);
      return status.isDirectory()
        ? readdirSync(path).reduce((sum, name) => sum + sizeOf(join(path, name)), 0)
        : status.size;
    } catch {
      return 0;
    }
  };
  // A bundle's images are not yet in that directory when the plan is built.
  const bytes = Math.max(sizeOf(join(dataDir, 'agent/images')), bundle ? sizeOf(bundle) : 0);
  return DEFAULT_TIMEOUT_MS + 60_000 * Math.floor(bytes / IMPORTED_BYTES_PER_MS / 60_000);
}

/** Returns when k3s is ready. Pods keep running during the restart. */
export async function restartK3s(role: Role, activity: Activity): Promise<void> {
  await stopService(role, activity.signal);
  const logged = await followServiceLog(role);
  await startService(role, activity.signal);
  await awaitActive(role, logged, activity);
}

/** Restarts k3s with a single request to systemd, so that a run that is killed halfway does not leave k3s stopped. */
export async function restartRunningK3s(role: Role, activity: Activity): Promise<void> {
  if (usesOpenRc()) return restartK3s(role, activity);
  const { signal } = activity;
  const { pid } = await serviceState(role, signal);
  const logged = await followServiceLog(role);
  await run(['systemctl', 'reset-failed', serviceName(role)], { signal });
  await run(['systemctl', 'try-restart', '--no-block', serviceName(role)], { signal });
  await pollUntil(async () => (await serviceState(role, signal)).pid !== pid, signal);
  await awaitActive(role, logged, activity);
}

export async function awaitActive(
  role: Role,
  logged: (signal: AbortSignal) => Promise<string>,
  { signal, progress }: Activity,
): Promise<void> {
  let looks = 0;
  await pollUntil(async () => {
    const { active, restarts } = await serviceState(role, signal);
    if (active) return true;
    if (++looks % 5 !== 0) return false;
    const log = await logged(signal);
    const fault = knownStartError(log) ?? singleServerError(log);
    if (fault) throw fault;
    if (restarts >= RESTARTS_THAT_MEAN_A_LOOP) throw keepsStopping(role, log);
    progress(lastLines(log, 1), 'raw');
    return false;
  }, signal);
}

function keepsStopping(role: Role, log: string): SlipwayError {
  const lastWords = log.split('\n').findLast((line) => FATAL_LINE.test(line) || OLD_ADDRESS.test(line));
  if (lastWords && OLD_ADDRESS.test(lastWords)) {
    return new SlipwayError(
      'k3s-start-failed',
      'k3s cannot start: its Node has an address that this host does not have.',
      {
        evidence: lastWords,
        fix:
          role === 'server'
            ? 'Set `disable-network-policy: true` in /etc/rancher/k3s/config.yaml on every server, restart k3s, and run the same command. Once `kubectl get nodes -o wide` shows the new address, remove that line and restart k3s: until then no NetworkPolicy is enforced.'
            : `Run \`kubectl delete node NAME\` on a server, and join again. ${NEW_JOIN_COMMAND}`,
      },
    );
  }
  return new SlipwayError('k3s-start-failed', 'k3s keeps exiting during startup.', {
    evidence: lastWords ?? lastLines(log),
    fix: `See \`${logCommand(role)}\`, fix the error in the log, and run the same command.`,
  });
}

/**
 * A server reports that it is ready when its API is ready, so a kubelet that cannot start makes k3s exit only later.
 */
export const serverWatch: StartWatch = {
  async isNodeAlive(kube: Kube, nodeName: string, signal: AbortSignal): Promise<boolean> {
    const [{ startedAt }, lease] = await Promise.all([
      serviceState('server', signal),
      kube.get(LEASES, nodeName, 'kube-node-lease'),
    ]);
    // OpenRC does not report the start time, and the time is useless if the clock was set back.
    if (!startedAt || startedAt > Date.now()) return true;
    // The start time is rounded down to a whole second.
    return Date.parse(String((lease?.spec as { renewTime?: string })?.renewTime)) > startedAt + 1_000;
  },

  async during(wait, signal) {
    const first = await serviceState('server', signal);
    const logged = await followServiceLog('server', Math.max(first.startedAt ?? Date.now(), Date.now() - LOOK_BACK_MS));
    /**
     * k3s recovers from some of the known errors, so while it runs they are reported only after the wait has failed.
     */
    const fault = async (signal: AbortSignal, hasFailed: boolean): Promise<SlipwayError | undefined> => {
      const { active, restarts } = await serviceState('server', signal);
      const hasStopped = !active || restarts > first.restarts;
      if (!hasStopped && !hasFailed) return undefined;
      const log = await logged(signal);
      const isLoop = restarts - first.restarts >= RESTARTS_THAT_MEAN_A_LOOP || (hasFailed && hasStopped);
      return knownStartError(log) ?? (isLoop ? keepsStopping('server', log) : undefined);
    };

    const over = new AbortController();
    const both = AbortSignal.any([signal, over.signal]);
    const waiting = wait(both).catch(async (error) => {
      const namesCause = error instanceof SlipwayError && !error.code.startsWith('cluster-');
      if (namesCause || over.signal.aborted) throw error;
      throw (await fault(withTimeout(EXPLAIN_WITHIN_MS), true).catch(() => undefined)) ?? error;
    });
    // If the watch itself is aborted, the error of the wait gives the reason.
    const watching = pollUntil(() => fault(both, false), both, LOOK_EVERY_MS).then(
      (error) => Promise.reject(error),
      () => waiting,
    );
    await Promise.race([waiting, watching]).finally(() => over.abort());
  },
};

interface KnownStartError {
  /** The line that k3s logs. k3s often continues to retry afterwards, so this line is the only sign of the error. */
  line: RegExp;
  cause: string;
  fix: string;
  code?: string;
}

const KNOWN_START_ERRORS: KnownStartError[] = [
  {
    line: /failed to find (memory|cpu|cpuset) cgroup/,
    cause: 'a cgroup controller is disabled',
    fix: 'Run `slipway check --fix`.',
  },
  {
    line: /configured to not run on a host using cgroup v1/,
    cause: 'this Kubernetes version refuses cgroup v1',
    fix: 'Boot with cgroup v2, or uninstall and pass --kubernetes-version v1.34.',
  },
  {
    line: /Node password rejected/,
    code: 'join-name-taken',
    cause: 'the cluster already knows another machine by this name',
    fix: 'Pass --node-name. Or, if that machine no longer exists, run `kubectl delete node NAME` on the server.',
  },
  {
    line: /duplicate node name found/,
    code: 'join-name-taken',
    cause: 'etcd still has a member of this name',
    fix: 'Pass --node-name. Or, if that machine no longer exists, run `kubectl delete node NAME` on a server.',
  },
  { line: /token CA hash does not match/, cause: 'the token belongs to another cluster', fix: NEW_JOIN_COMMAND },
  {
    line: /invalid token (CA hash length|format)|token must not be empty/,
    cause: 'the token is damaged',
    fix: NEW_JOIN_COMMAND,
  },
  {
    line: /failed to retrieve configuration from server.*(not authorized|401 Unauthorized)/,
    cause: 'the server refused the token',
    fix: NEW_JOIN_COMMAND,
  },
  {
    line: /bootstrap data already found and encrypted with different token/,
    cause: 'its data was encrypted with another token',
    fix: 'Restore the original token to server/token in the data directory. For an external datastore, set it as `token` in /etc/rancher/k3s/config.yaml.',
  },
  {
    line: /critical configuration value mismatch/,
    cause: "its settings differ from the other servers'",
    fix: 'Set the same CIDR ranges and options on every server.',
  },
  {
    line: /not a member of the etcd cluster/,
    cause: "this server's address has changed",
    fix: 'Restore the previous IP address of this host.',
  },
  {
    line: /newer than datastore and could cause a cluster outage/,
    cause: 'its certificate files are newer than its datastore',
    fix: 'Move the files that are listed in the log line out of the data directory.',
  },
  { line: /no default routes found/, cause: 'the host has no default route', fix: 'Run `slipway check --fix`.' },
  {
    line: /snapshotter cannot be enabled/,
    cause: 'its data directory is on a file system that the containerd snapshotter does not support',
    fix: 'Uninstall, and pass --data-dir on ext4 or XFS.',
  },
  {
    line: /failed to (create|run) kubelet.*\/dev\/kmsg/i,
    cause: '/dev/kmsg is missing',
    fix: 'Run `slipway check --fix`.',
  },
  {
    line: /wrong number of fields/,
    cause: 'the kubelet cannot read a line of /proc/mounts',
    fix: 'Unmount the entry that has a space in it.',
  },
  {
    line: /unknown 'kubernetes.io' or 'k8s.io' labels/,
    cause: 'a node may not give itself a kubernetes.io label',
    fix: 'Remove the label from node-label, and set it with kubectl afterwards.',
  },
  {
    line: /duplicated taints with the same key and effect|taints must be unique by key and effect pair/,
    cause: 'a taint is set twice',
    fix: 'Keep it in only one of --node-taint, --distro-config, and the files in /etc/rancher/k3s.',
  },
  {
    line: /level=fatal.*creating storage endpoint/,
    cause: 'it cannot use its datastore',
    fix: 'Check that the datastore is running and accepts the credentials in datastore-endpoint.',
  },
  {
    line: /invalid (boolean )?value .* for (flag )?-|Cannot use two forms of the same flag/,
    cause: 'it rejects one of its options',
    fix: 'Correct that key in --distro-config or in /etc/rancher/k3s/config.yaml.',
  },
  {
    line: /flag provided but not defined/,
    cause: 'it does not know one of its options',
    fix: 'Correct that key in --distro-config or in /etc/rancher/k3s/config.yaml.',
  },
];

/** Returns the error for a log line from which k3s does not recover. */
export function knownStartError(log: string): SlipwayError | undefined {
  const lines = log.split('\n');
  for (const { line, cause, fix, code = 'k3s-start-failed' } of KNOWN_START_ERRORS) {
    const evidence = lines.findLast((each) => line.test(each));
    if (evidence) return new SlipwayError(code, `k3s cannot start: ${cause}.`, { evidence, fix });
  }
  return undefined;
}

/** Detects what a joining server logs if the first server uses SQLite. No safe request can detect that in advance. */
function singleServerError(log: string): SlipwayError | undefined {
  const evidence = log.split('\n').findLast((line) => /etcd disabled|server-bootstrap: 400/.test(line));
  if (!evidence) return undefined;
  return new SlipwayError('join-not-etcd', 'The cluster does not run etcd, so it can have only one server.', {
    evidence,
    fix: 'Run `slipway install --cluster-init` on that server, which keeps its data, then run the same command here. If it has an external datastore, set the same datastore-endpoint and token on this host, and run `slipway install` here.',
  });
}
