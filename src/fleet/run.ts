import { randomUUID } from 'node:crypto';
import pLimit, { type LimitFunction } from 'p-limit';
import { withTimeout } from '../engine/async.ts';
import { type Caller, withOverrides } from '../engine/caller.ts';
import { codeOf, EXIT, SlipwayError, toSlipwayError } from '../engine/errors.ts';
import { describeRun } from '../engine/lock.ts';
import { log } from '../engine/log.ts';
import type { Step } from '../engine/plan.ts';
import type { RunResult } from '../engine/runner.ts';
import { commandLine } from '../host/exec.ts';
import { openSsh, type Ssh, type SshTarget, type Vouch } from '../host/ssh.ts';
import type { Node } from '../kube/objects.ts';
import type { Overrides } from '../settings/resolve.ts';
import type { Settings } from '../settings/table.ts';
import { Control } from './control.ts';
import type { Fleet, FleetHost } from './file.ts';
import { takeLease } from './lease.ts';
import { FleetLock } from './lock.ts';
import { HOLDER_VARIABLE } from './lock-on-host.ts';
import { type BundledProgram, Payloads } from './payloads.ts';
import { type HostInspection, RemoteSlipway } from './remote.ts';

/** The steps on a host have their own timeouts, so this one only applies to a host that has stopped responding. */
const HOST_STEP_MS = 6 * 3_600_000;
const INSPECT_WITHIN_MS = 300_000;
const NODES_WITHIN_MS = 30_000;
const CLOSE_WITHIN_MS = 15_000;
const FAILURES_SHOWN = 20;

export interface InspectedHost {
  host: FleetHost;
  remote: RemoteSlipway;
  report: HostInspection;
  clockAheadMs: number;
}

export interface MissedHost {
  host: FleetHost;
  error: SlipwayError;
}

/** One run on a fleet: its lock, its connections, how many hosts it works on at once, and which of them have failed. */
export class FleetRun {
  /**
   * The caller's overrides take precedence over the fleet file's settings. Its signal also aborts when the lock is
   * lost.
   */
  readonly caller: Caller;
  readonly settings: Settings;
  readonly lock: FleetLock;
  readonly payloads: Payloads;
  readonly failures = new Map<string, SlipwayError>();
  /** For a dry run: what each host would do. */
  readonly plans = new Map<string, string[]>();
  private readonly limit: LimitFunction;
  private readonly ssh: Ssh;
  private readonly remotes: RemoteSlipway[] = [];
  private giveUpLease?: () => Promise<unknown>;
  private runPlan?: (step: Step) => Promise<RunResult>;

  constructor(
    caller: Caller,
    command: string,
    readonly fleet: Fleet,
    bundled?: BundledProgram,
  ) {
    // Two containers can have the same host name and process ID.
    this.lock = new FleetLock(`${describeRun(command)}, run ${randomUUID().slice(0, 8)}`);
    const signal = AbortSignal.any([caller.signal, this.lock.lost]);
    this.caller = { ...withOverrides(caller, { ...fleet.given, ...caller.overrides }), signal };
    // --timeout is for the steps on each host, not for all that a host does.
    this.settings = { ...this.caller.settings, timeout: undefined };
    const { acceptNewHostKeys, sudoPassword, concurrency } = this.settings;
    this.ssh = openSsh({
      acceptNewHostKeys,
      sudoPassword: async (host) =>
        sudoPassword ?? caller.prompts?.secret(`Password for sudo (first needed on ${host})`),
    });
    this.payloads = new Payloads(this.settings, bundled);
    this.limit = pLimit(concurrency);
  }

  connect(target: SshTarget, environment: Fleet['environment'], vouch?: Vouch): RemoteSlipway {
    const remote = new RemoteSlipway(this.ssh.host(target, vouch), {
      ...environment,
      [HOLDER_VARIABLE]: this.lock.holder,
    });
    this.remotes.push(remote);
    return remote;
  }

  /** Acquires the lock, then collects the facts and the state of every host. It changes no host. */
  async inspect(givenFor: (host: FleetHost) => Overrides): Promise<{ reached: InspectedHost[]; missed: MissedHost[] }> {
    const { hosts, environment } = this.fleet;
    const { signal, note } = this.caller;
    const missed = new Map<FleetHost, MissedHost>();
    const miss = (host: FleetHost, thrown: unknown): undefined => {
      const error = toSlipwayError(thrown);
      log(`${host.id}: ${error.message}`);
      missed.set(host, { host, error });
    };
    const requireOnlyHostsFailed = (): void => {
      signal.throwIfAborted();
      // An error on this machine, or one that affects the whole fleet, is reported once instead of once for each host.
      for (const { error } of missed.values()) {
        if (error.exitCode === EXIT.usage || error.code === 'already-running') throw error;
      }
    };
    note(`Checking ${hosts.length === 1 ? 'the host' : `${hosts.length} hosts`}.`);
    const connected = hosts.map((host) => ({ host, remote: this.connect(host.ssh, environment) }));

    // A dry run also takes the lock, because it stages its files in the same directory as any other run.
    await this.limit.map(connected, ({ host, remote }) =>
      this.lock.take(remote.ssh, signal, host.role).catch((error) => {
        // The other run may be waiting for the hosts that we hold.
        if (codeOf(error) === 'already-running') this.lock.release();
        miss(host, error);
      }),
    );
    requireOnlyHostsFailed();
    const reached = await this.limit.map(connected, ({ host, remote }) =>
      missed.has(host) ? undefined : this.inspectHost(host, remote, givenFor(host)).catch((error) => miss(host, error)),
    );
    requireOnlyHostsFailed();
    return { reached: reached.filter((each) => !!each), missed: hosts.flatMap((host) => missed.get(host) ?? []) };
  }

  private async inspectHost(host: FleetHost, remote: RemoteSlipway, given: Overrides): Promise<InspectedHost> {
    const { signal, warn, note } = this.caller;
    let said: string | undefined;
    const progress = (text: string): void => {
      if (text !== said) note(`     ${host.id}: ${text}`);
      said = text;
    };
    await remote.stage(this.payloads, given, { signal, warn, progress });
    const activity = { signal: withTimeout(INSPECT_WITHIN_MS, signal), warn, progress };
    const report = await remote.inspect({ ...given, token: undefined }, activity);
    return { host, remote, report, clockAheadMs: remote.clockAheadMs };
  }

  /**
   * Extends the lock to the cluster, and returns its nodes. The result is empty if the API on that server is
   * unreachable.
   */
  async lockCluster(server: InspectedHost, reached: InspectedHost[]): Promise<Map<string, Node>> {
    const { signal } = this.caller;
    const { report, remote, clockAheadMs } = server;
    if (!report.running || report.facts.k3sRole !== 'server') return new Map();
    const control = new Control(remote.ssh);
    const nodes = await control.nodes(withTimeout(NODES_WITHIN_MS, signal)).catch(() => signal.throwIfAborted());
    if (!nodes) return new Map();
    const locked = reached.map(({ report }) => report.held.nodeName ?? report.facts.hostname.toLowerCase());
    const { lock, settings } = this;
    const options = { control, lock, nodes: [...nodes.values()], locked, clockAheadMs, dryRun: settings.dryRun };
    this.giveUpLease = await takeLease(options, signal);
    return nodes;
  }

  /** Enables `attempt`, after the checks have passed and the user has confirmed. The missed hosts count as failed. */
  begin(runPlan: (step: Step) => Promise<RunResult>, missed: MissedHost[]): void {
    this.runPlan = runPlan;
    for (const { host, error } of missed) this.failures.set(host.id, error);
  }

  /**
   * Runs one step for a host, within the concurrency limit. The step is a separate plan, so its failure stops no other
   * step.
   */
  attempt(hostId: string, step: Step): Promise<boolean> {
    const apply: Step['apply'] = (context) =>
      step.apply({ ...context, signal: AbortSignal.any([context.signal, this.lock.lost]) });
    return this.limit(async () => {
      if (!this.runPlan) throw new Error('A step was attempted before the run began');
      // If this wait ends without the lock, the signal is also aborted.
      await this.lock.isHeld(this.caller.signal);
      this.caller.signal.throwIfAborted();
      const [failure] = (await this.runPlan({ timeoutMs: HOST_STEP_MS, ...step, apply })).failures;
      this.caller.signal.throwIfAborted();
      if (failure && !this.failures.has(hostId)) this.failures.set(hostId, failure.error);
      return !failure;
    });
  }

  /** Builds a fleet command for the same file. */
  commandLine(...words: string[]): string {
    const file = this.settings.fleetFile;
    return commandLine(['slipway', 'fleet', ...words, ...(file ? ['--file', file] : [])]);
  }

  plan(hostId: string, titles: string[]): void {
    if (titles.length > 0) this.plans.set(hostId, [...(this.plans.get(hostId) ?? []), ...titles]);
  }

  /** Returns one error that summarizes all failures, if there were any. */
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
    const [who, ownFix] = failed.length === 1 ? [first[0], `${first[1].fix} `] : [`${failed.length} hosts`, ''];
    return new SlipwayError('fleet-incomplete', `${who} failed.`, {
      evidence: [...lines, ...more].join('\n'),
      fix: `${ownFix}The same fleet command then does only what is missing.`,
    });
  }

  /** The `hosts` field of --json. It is evaluated when the document is written, however the run ended. */
  toJSON(): object[] {
    return this.fleet.hosts.map(({ id, role }) => {
      const { code, message, evidence, fix } = this.failures.get(id) ?? {};
      const plan = this.settings.dryRun ? (this.plans.get(id) ?? []) : undefined;
      return { host: id, role, plan, error: code && { code, message, evidence, fix } };
    });
  }

  async close(): Promise<void> {
    await this.giveUpLease?.();
    // Without the lock, the staged files may belong to another run.
    if (await this.lock.isHeld(withTimeout(CLOSE_WITHIN_MS)))
      await this.limit.map(this.remotes, (remote) => remote.close());
    this.lock.release();
    this.ssh.close();
  }
}
