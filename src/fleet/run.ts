import pLimit, { type LimitFunction } from 'p-limit';
import { SlipwayError } from '../engine/errors.ts';
import type { RunResult } from '../engine/runner.ts';
import type { Activity, Step } from '../engine/step.ts';
import type { Ssh, SshTarget } from '../host/ssh.ts';
import type { Overrides } from '../settings/overrides.ts';
import type { Settings } from '../settings/table.ts';
import type { Fleet } from './file.ts';
import { Payloads } from './payloads.ts';
import { Remote } from './remote.ts';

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
  private readonly remotes: Remote[] = [];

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

  connect(target: SshTarget): Remote {
    const remote = new Remote(this.ssh.host(target), this.fleet.environment);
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
