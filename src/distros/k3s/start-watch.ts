import { pollUntil, withTimeout } from '../../engine/async.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { lastLines } from '../../host/exec.ts';
import type { Kube } from '../../kube/client.ts';
import { LEASES } from '../../kube/objects.ts';
import type { StartWatch } from '../distro.ts';
import { knownFault } from './known-faults.ts';
import type { Role } from './layout.ts';
import { followServiceLog, logCommand, serviceState } from './service.ts';

export const RESTARTS_THAT_MEAN_A_LOOP = 3;
const LOOK_EVERY_MS = 1_000;
const LOOK_BACK_MS = 60_000;
const EXPLAIN_WITHIN_MS = 4_000;
const LAST_WORDS = /level=fatal|^Error: |^F\d{4} |^panic: /;

export function keepsStopping(role: Role, log: string): SlipwayError {
  const lastWords = log.split('\n').findLast((line) => LAST_WORDS.test(line));
  return new SlipwayError('k3s-start-failed', 'k3s keeps stopping as it starts.', {
    evidence: lastWords ?? lastLines(log),
    fix: `See \`${logCommand(role)}\`, fix what it reports, and run the same command.`,
  });
}

/** A server says that it is ready once its API is, so a kubelet that cannot start stops it only afterwards. */
export const serverWatch: StartWatch = {
  async isNodeAlive(kube: Kube, nodeName: string, signal: AbortSignal): Promise<boolean> {
    const [{ startedAt }, lease] = await Promise.all([
      serviceState('server', signal),
      kube.get(LEASES, nodeName, 'kube-node-lease'),
    ]);
    // OpenRC does not tell the time of the start, and a clock that was set back makes it useless.
    if (!startedAt || startedAt > Date.now()) return true;
    // That time is cut to the second.
    return Date.parse(String((lease?.spec as { renewTime?: string })?.renewTime)) > startedAt + 1_000;
  },

  async during(wait, signal) {
    const first = await serviceState('server', signal);
    const logged = await followServiceLog('server', Math.max(first.startedAt ?? Date.now(), Date.now() - LOOK_BACK_MS));
    /** k3s recovers from some of the known lines, so while it runs they count only once the wait has failed. */
    const fault = async (signal: AbortSignal, hasFailed: boolean): Promise<SlipwayError | undefined> => {
      const { active, restarts } = await serviceState('server', signal);
      const hasStopped = !active || restarts > first.restarts;
      if (!hasStopped && !hasFailed) return undefined;
      const log = await logged(signal);
      const isLoop = restarts - first.restarts >= RESTARTS_THAT_MEAN_A_LOOP || (hasFailed && hasStopped);
      return knownFault(log) ?? (isLoop ? keepsStopping('server', log) : undefined);
    };

    const over = new AbortController();
    const both = AbortSignal.any([signal, over.signal]);
    const waiting = wait(both).catch(async (error) => {
      const namesCause = error instanceof SlipwayError && !error.code.startsWith('cluster-');
      if (namesCause || over.signal.aborted) throw error;
      throw (await fault(withTimeout(EXPLAIN_WITHIN_MS), true).catch(() => undefined)) ?? error;
    });
    // When the watch itself is ended, the wait says why.
    const watching = pollUntil(() => fault(both, false), both, LOOK_EVERY_MS).then(
      (error) => Promise.reject(error),
      () => waiting,
    );
    await Promise.race([waiting, watching]).finally(() => over.abort());
  },
};
