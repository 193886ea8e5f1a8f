import { existsSync } from 'node:fs';
import { chmod } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import type { Action, NextCommand, Report, Text } from '../actions/action.ts';
import { pollUntil } from '../engine/async.ts';
import type { Caller } from '../engine/caller.ts';
import { codeOf, EXIT, messageOf, NOTHING_CHANGED, type SlipwayError } from '../engine/errors.ts';
import type { Finding } from '../engine/findings.ts';
import { log, logWarning } from '../engine/log.ts';
import type { Plan, StepResult } from '../engine/plan.ts';
import { Receipt } from '../engine/receipt.ts';
import { maskSecrets, redact } from '../engine/redact.ts';
import { plansChange, type RunResult, runPlan } from '../engine/runner.ts';
import { workingMs } from '../engine/terminal.ts';
import { commandLine } from '../host/exec.ts';
import { makeDirectory } from '../host/files.ts';
import { openLog } from '../host/log-file.ts';
import { isRoot, logDirectory, stateDirectory } from '../host/paths.ts';
import { TIMER_VARIABLE } from '../host/systemd.ts';
import { type Overrides, resolveSettings, type SettingSources, toShow } from '../settings/resolve.ts';
import type { SettingKey, Settings } from '../settings/table.ts';
import { elevate } from './elevate.ts';
import {
  describeError,
  describeFinding,
  describeNextCommands,
  describeText,
  write,
  writeUnredacted,
} from './output.ts';
import { Progress } from './progress.ts';
import { terminalPrompts } from './prompts.ts';
import { describePlan, describeTotals } from './step-text.ts';

const PROSE = ['message', 'evidence', 'fix', 'reason', 'problem'];
const FROM_TIMER = ' from the timer ';
const LOCK_WAITS = { byTimer: { waitMs: 6 * 3_600_000, pollMs: 5_000 }, forTimer: { waitMs: 240_000, pollMs: 50 } };

function lockPath(name = 'host'): string {
  return join(
    isRoot() && process.platform === 'linux' ? '/run/slipway' : join(stateDirectory(), 'locks'),
    `${name}.lock`,
  );
}

/** One run of one command: its output and steps so far, and the locks that it holds until it ends. */
export class Session {
  private command = '';
  argv: string[] = [];
  /** The settings in force, as far as they are known. */
  settings: Settings = resolveSettings();
  /** Further fields of the --json document. */
  readonly result: Record<string, unknown> = {};
  /** Fields that contain the join command, which must not be redacted. */
  readonly unredacted: Record<string, unknown> = {};
  readonly findings: Finding[] = [];
  readonly steps: StepResult[] = [];
  /** Whether a step has begun more than bookkeeping, or in a dry run would. */
  changed = false;
  private sources: SettingSources = {};
  /** True with --quiet, unless a question may follow that needs the notes as context. */
  private omitsNotes = false;
  afterwards: Report['afterwards'];
  nextCommands: NextCommand[] = [];
  private keys: SettingKey[] = [];
  private readonly changing = new AbortController();
  private readonly progress = new Progress();
  private readonly cleanUps = new Map<unknown, () => unknown>();

  constructor(
    readonly signal: AbortSignal,
    private json: boolean,
  ) {}

  /** Returns the only view of this run that code outside `cli` gets. */
  begin(
    invocation: { command: string; argv: string[]; keys: SettingKey[]; sources?: SettingSources },
    overrides: Overrides,
    isElevated: boolean,
  ): Caller {
    Object.assign(this, invocation, { json: overrides.json ?? false, settings: resolveSettings(overrides) });
    const prompts = terminalPrompts(this.signal);
    const { quiet, verbose, yes } = this.settings;
    this.progress.level = verbose ? 'verbose' : quiet ? 'quiet' : 'normal';
    this.omitsNotes = this.progress.level === 'quiet' && (yes || !prompts);
    const caller: Caller = {
      intent: 'change',
      overrides,
      sources: this.sources,
      settings: this.settings,
      signal: this.signal,
      firstChange: this.changing.signal,
      prompts,
      startedUnderSudo: isRoot() && !!process.env.SUDO_USER && !isElevated,
      progress: log,
      note: (text) => this.note(describeText('stderr', text)),
      noteSettings: (settings) => void Object.assign(this, { settings }),
      warn: (id, text) => this.warn(id, text),
      lock: (name) => this.lock(name),
      isLocked: async (name) => (await import('../engine/lock.ts')).hasLiveHolder(lockPath(name)),
      requireRoot: async (why, decided, environment) => {
        const handoff = {
          overrides: { ...overrides, ...decided },
          sources: this.sources,
          environment: { ...process.env, ...environment },
        };
        if (!isRoot()) await elevate(caller, !this.keys.includes('yes'), why, this.argv, handoff);
      },
    };
    return caller;
  }

  /** Prints a result on standard output. With --json, the document replaces it. */
  say(text: Text): void {
    if (this.json || text === false || text === undefined) return;
    const out = typeof text === 'object' && 'unredacted' in text ? writeUnredacted : write;
    out('stdout', `${describeText('stdout', text)}\n`);
    this.progress.noteOtherOutput();
  }

  /** Shows what a dry run of these steps found, even with --quiet. */
  showPlan(steps: StepResult[]): void {
    const plan = describePlan(steps);
    if (plan && !this.progress.asJson) this.progress.print(`\n${plan}`);
  }

  /** Prints progress on standard error. */
  note(text = ''): void {
    if (!this.omitsNotes) this.progress.print(text);
  }

  /** Warns only once, even if a later stage or step repeats the warning. */
  private warn(id: string, text: string): void {
    if (this.findings.some((seen) => seen.id === id && seen.message === text)) return;
    this.findings.push({ id, level: 'warn', message: text });
    logWarning(id, text);
    this.progress.show({ type: 'warning', id, text });
  }

  /** Adds findings to the result. With `asResult` all are shown; otherwise only warnings and failures are. */
  report(findings: Finding[], { asResult = false } = {}): void {
    for (const finding of findings.filter((each) => !this.findings.some((seen) => isDeepStrictEqual(seen, each)))) {
      this.findings.push(finding);
      log(`${finding.level} ${finding.id}: ${finding.message}`);
      const isTroubling = finding.level === 'warn' || finding.level === 'fail';
      if (finding.off && this.progress.level !== 'verbose') continue;
      if (asResult && (isTroubling || this.progress.level !== 'quiet'))
        this.say({ verbatim: describeFinding('stdout', finding) });
      else if (isTroubling) this.progress.print(describeFinding('stderr', finding));
    }
  }

  /** Runs a plan, or with --dry-run shows it. */
  async runPlan(
    plan: Plan,
    { receipt = Receipt.unsaved(), cluster, keepGoing }: Pick<Action, 'receipt' | 'cluster' | 'keepGoing'>,
  ): Promise<RunResult> {
    if (cluster) this.cleanUps.set(cluster, () => cluster.release());
    const result = await runPlan(plan, {
      receipt,
      keepGoing,
      signal: cluster ? AbortSignal.any([this.signal, cluster.leaseLost]) : this.signal,
      dryRun: this.settings.dryRun,
      timeoutMs: this.settings.timeout,
      emit: (event) => (event.type === 'warning' ? this.warn(event.id, event.text) : this.progress.show(event)),
      beforeChange: async (signal, step) => {
        this.changing.abort();
        this.openLog();
        await cluster?.guard(signal, this.command);
        // A step that fails later may have done part of its work.
        this.changed ||= !step.bookkeeping;
      },
    });
    this.steps.push(...result.steps);
    this.changed ||= plansChange(plan, result.steps);
    // Not even a rollback may follow, since another run now holds the cluster's Lease.
    cluster?.leaseLost.throwIfAborted();
    return result;
  }

  async end(error?: SlipwayError): Promise<void> {
    for (const cleanUp of [...this.cleanUps.values()].reverse()) await cleanUp();
    this.cleanUps.clear();
    this.showEnding(!!error);
    if (error) {
      const hasChanged = this.steps.some(({ outcome }) => outcome === 'changed');
      // The code that refused does not know what earlier stages changed.
      if (hasChanged) error.message = error.message.replace(NOTHING_CHANGED, 'Only the steps above were done.');
      log(`${error.code}: ${error.message} ${error.evidence ?? ''}`);
      // A run that has changed nothing leaves nothing, not even a log.
      const worthALog =
        hasChanged || this.steps.some(({ outcome }) => outcome === 'failed') || error.code === 'internal-error';
      const logFile = worthALog && !this.settings.dryRun && error.exitCode !== EXIT.usage ? this.openLog() : undefined;
      // A rollback may have deleted the log.
      this.progress.print(describeError(error, logFile && existsSync(logFile) ? logFile : undefined));
    }
    if (this.json)
      writeUnredacted('stdout', `${JSON.stringify({ ...this.document(error), ...this.unredacted }, null, 2)}\n`);
  }

  /** Every command that has steps ends with their count, the time, and the commands that are likely to be next. */
  private showEnding(hasFailed: boolean): void {
    const { level, asJson } = this.progress;
    if (this.steps.length === 0 || level === 'quiet' || asJson) return;
    const { dryRun, verbose } = this.settings;
    const totals = describeTotals(this.steps, workingMs(), { dryRun, verbose, hasFailed });
    // A dry run's last sentence starts this paragraph.
    this.progress.print(dryRun && !hasFailed ? totals : `\n${totals}`);
    const next = dryRun ? this.commandsAfterDryRun() : this.nextCommands;
    if (next.length > 0 && !hasFailed && !this.json && !process.env[TIMER_VARIABLE])
      this.progress.print(describeNextCommands(next));
  }

  private commandsAfterDryRun(): NextCommand[] {
    const argv = this.argv.filter((word) => !/^--(dry-run|exit-code)(=|$)/.test(word));
    const isRepeatable = argv.length < this.argv.length && this.steps.some(({ outcome }) => outcome === 'planned');
    return isRepeatable ? [[commandLine(['slipway', ...argv]), 'Apply this plan']] : [];
  }

  /** A dry run needs no lock. */
  private async lock(name = 'host'): Promise<void> {
    if (this.settings.dryRun || this.cleanUps.has(name)) return;
    const { takeLock } = await import('../engine/lock.ts');
    const directory = dirname(lockPath(name));
    await makeDirectory(directory);
    // Whoever can read a lock's file can hold it.
    await chmod(directory, 0o700);
    const timer = process.env[TIMER_VARIABLE];
    const noFleetRun = async (): Promise<void> => {
      if (name === 'host' && isRoot()) await (await import('../fleet/lock-on-host.ts')).requireNoFleetRun(this.signal);
    };
    const take = async (): Promise<true> => {
      // A timer that took the lock at each try would block the commands of the fleet run that it waits for.
      if (timer) await noFleetRun();
      const { release } = takeLock(lockPath(name), timer ? `${this.command}${FROM_TIMER}${timer}` : this.command);
      try {
        await noFleetRun();
      } catch (error) {
        release();
        throw error;
      }
      this.cleanUps.set(name, release);
      return true;
    };
    // A timer's next chance may be a day away, and a person or a script cannot know when a timer is about to run.
    const { waitMs, pollMs } = timer ? LOCK_WAITS.byTimer : LOCK_WAITS.forTimer;
    let since: number | undefined;
    const wait = (error: unknown): false => {
      if (codeOf(error) !== 'already-running') throw error;
      if (since === undefined && (timer || messageOf(error).includes(FROM_TIMER))) {
        since = performance.now();
        this.note(`${messageOf(error)} Waiting for it to finish.`);
      }
      if (since === undefined || performance.now() - since > waitMs) throw error;
      return false;
    };
    await pollUntil(() => take().catch(wait), this.signal, pollMs);
  }

  private openLog(): string | undefined {
    return openLog(logDirectory(), this.settings.logFile);
  }

  private document(error?: SlipwayError): object {
    const document = {
      ok: !error,
      settings: toShow(this.settings, this.keys),
      findings: this.findings,
      steps: this.steps,
      ...this.result,
      changed: this.changed,
      error: error && { code: error.code, message: error.message, evidence: error.evidence, fix: error.fix },
    };
    // The other fields are data, such as a manifest, and keep every byte.
    const safe = (key: string, text: string): string => (PROSE.includes(key) ? redact : maskSecrets)(text);
    return JSON.parse(JSON.stringify(document, (key, value) => (typeof value === 'string' ? safe(key, value) : value)));
  }
}
