import pLimit, { type LimitFunction } from 'p-limit';
import { EXIT, SlipwayError, toSlipwayError } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import type { RunResult } from '../engine/runner.ts';
import type { Activity, Step } from '../engine/step.ts';
import { withTimeout } from '../engine/wait.ts';
import type { Ssh, SshTarget } from '../host/ssh.ts';
import type { Overrides } from '../settings/overrides.ts';
import type { Settings } from '../settings/table.ts';
import type { Fleet, FleetHost } from './file.ts';
import { Payloads } from './payloads.ts';
import { type HostInspection, RemoteSlipway } from './remote.ts';

/** A host's own steps have their deadlines, so this one is only for a host that has gone silent. */
const HOST_STEP_MS = 6 * 3_600_000;
const FAILURES_SHOWN = 20;

/** The command that is working on the fleet. */
export interface Driver {
  activity: Activity;
  note(text: string): void;
  attempt(plan: Step[]): Promise<RunResult>;
}

/** One run on a fleet: its connections, how many hosts it works on at once, and which of them have failed. */
export class FleetRun {
  readonly payloads: Payloads;
  readonly failures = new Map<string, SlipwayError>();
  /** For a dry run: what each host would do. */
  readonly plans = new Map<string, string[]>();
  readonly limit: LimitFunction;
  private readonly remotes: RemoteSlipway[] = [];

  constructor(
    readonly fleet: Fleet,
    /** What the command line and the variables say, over the file. */
    readonly given: Overrides,
    readonly settings: Settings,
    readonly driver: Driver,
    private readonly ssh: Ssh,
  ) {
    this.payloads = new Payloads(settings);
    this.limit = pLimit(settings.concurrency);
  }

  connect(target: SshTarget): RemoteSlipway {
    const remote = new RemoteSlipway(this.ssh.host(target), this.fleet.environment);
    this.remotes.push(remote);
    return remote;
  }

  /** Runs one step for a host once there is room, as a plan of its own, so that its failure stops nothing else. */
  attempt(hostId: string, step: Step): Promise<boolean> {
    return this.limit(async () => {
      const [failure] = (await this.driver.attempt([{ timeoutMs: HOST_STEP_MS, ...step }])).failures;
      this.driver.activity.signal.throwIfAborted();
      if (failure && !this.failures.has(hostId)) this.failures.set(hostId, failure.error);
      return !failure;
    });
  }

  plan(hostId: string, titles: string[]): void {
    if (titles.length > 0) this.plans.set(hostId, [...(this.plans.get(hostId) ?? []), ...titles]);
  }

  /** The one error for all that failed, if anything did. */
  failure(): SlipwayError | undefined {
    const failed = [...this.failures];
    const [first] = failed;
    if (!first) return undefined;
    const lines = failed
      .slice(0, FAILURES_SHOWN)
      .map(([id, { code, message, evidence, fix }]) =>
        [`${id}: ${message} [${code}]`, evidence, failed.length > 1 && fix].filter(Boolean).join('\n  '),
      );
    const more = failed.length > FAILURES_SHOWN ? ['--json lists the rest.'] : [];
    return new SlipwayError(
      'fleet-incomplete',
      `${failed.length === 1 ? first[0] : `${failed.length} hosts`} failed.`,
      {
        evidence: [...lines, ...more].join('\n'),
        fix: `${failed.length === 1 ? `${first[1].fix} ` : ''}The same fleet command then does only what is missing.`,
      },
    );
  }

  async close(): Promise<void> {
    await pLimit(this.settings.concurrency).map(this.remotes, (remote) => remote.close());
    this.ssh.close();
  }
}

const INSPECT_WITHIN_MS = 300_000;

export interface InspectedHost {
  host: FleetHost;
  report: HostInspection;
  clockAheadMs: number;
}

export interface FleetInspection {
  reached: InspectedHost[];
  missed: { host: FleetHost; error: SlipwayError }[];
  remoteOf(host: FleetHost): RemoteSlipway;
}

/** Asks every host what it is and what it has. It changes none of them. */
export async function survey(run: FleetRun, givenFor: (host: FleetHost) => Overrides): Promise<FleetInspection> {
  const { hosts } = run.fleet;
  const { signal, warn } = run.driver.activity;
  const remotes = new Map(hosts.map((host) => [host, run.connect(host.ssh)]));
  const remoteOf = (host: FleetHost): RemoteSlipway => remotes.get(host) as RemoteSlipway;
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
  return { reached: results.filter((each): each is InspectedHost => !!each.report), missed, remoteOf };
}
