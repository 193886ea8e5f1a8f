import { EXIT, type SlipwayError, toSlipwayError } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import type { Activity } from '../engine/step.ts';
import { withTimeout } from '../engine/wait.ts';
import type { Overrides } from '../settings/overrides.ts';
import type { FleetHost } from './file.ts';
import type { HostReport } from './host-report.ts';
import type { Remote } from './remote.ts';
import type { FleetRun } from './run.ts';

const INSPECT_WITHIN_MS = 300_000;

export interface Surveyed {
  host: FleetHost;
  report: HostReport;
  clockAheadMs: number;
}

export interface Survey {
  reached: Surveyed[];
  missed: { host: FleetHost; error: SlipwayError }[];
  remoteOf(host: FleetHost): Remote;
}

/** Asks every host what it is and what it has. It changes none of them. */
export async function survey(run: FleetRun, givenFor: (host: FleetHost) => Overrides): Promise<Survey> {
  const { hosts } = run.fleet;
  const { signal, warn } = run.driver.activity;
  const remotes = new Map(hosts.map((host) => [host, run.connect(host.ssh)]));
  const remoteOf = (host: FleetHost): Remote => remotes.get(host) as Remote;
  run.driver.note(`Checking ${hosts.length === 1 ? 'the host' : `${hosts.length} hosts`}.`);

  const results = await run.limit.map(hosts, async (host) => {
    let said: string | undefined;
    const progress = (text: string): void => {
      if (text !== said) run.driver.note(`     ${host.id}: ${text}`);
      said = text;
    };
    const activity: Activity = { signal, warn, progress };
    const remote = remoteOf(host);
    try {
      await remote.stage(run.payloads, givenFor(host), activity);
      const { token: _notYet, ...given } = givenFor(host);
      const report = await remote.inspect(given, { ...activity, signal: withTimeout(INSPECT_WITHIN_MS, signal) });
      return { host, report, clockAheadMs: remote.clockAheadMs };
    } catch (thrown) {
      signal.throwIfAborted();
      const error = toSlipwayError(thrown);
      log(`${host.id}: ${error.message}`);
      return { host, error };
    }
  });
  const missed = results.flatMap(({ host, error }) => (error ? [{ host, error }] : []));
  // What is wrong on this machine is not to be told once for each host.
  const local = missed.find(({ error }) => error.exitCode === EXIT.usage);
  if (local) throw local.error;
  return { reached: results.filter((each): each is Surveyed => !!each.report), missed, remoteOf };
}
