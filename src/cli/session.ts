import { existsSync } from 'node:fs';
import { chmod } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import type { Action, Text } from '../actions/action.ts';
import type { Caller } from '../engine/caller.ts';
import { EXIT, NOTHING_CHANGED, type SlipwayError } from '../engine/errors.ts';
import type { Finding } from '../engine/findings.ts';
import { log } from '../engine/log.ts';
import type { Plan, StepResult } from '../engine/plan.ts';
import { Receipt } from '../engine/receipt.ts';
import { redact } from '../engine/redact.ts';
import { type RunResult, runPlan } from '../engine/runner.ts';
import { makeFolder } from '../host/files.ts';
import { openLog } from '../host/log-file.ts';
import { isRoot, logFolder, stateFolder } from '../host/paths.ts';
import { type Overrides, resolveSettings, toShow } from '../settings/resolve.ts';
import type { SettingKey, Settings } from '../settings/table.ts';
import { elevate } from './elevate.ts';
import { describeError, describeFinding, describeText, Progress, write, writeUnredacted } from './output.ts';
import { terminalPrompts } from './prompts.ts';

function lockPath(name = 'host'): string {
  return join(isRoot() && process.platform === 'linux' ? '/run/slipway' : join(stateFolder(), 'locks'), `${name}.lock`);
}

/** One run of one command: what it has said and done so far, and what it holds until it ends. */
export class Session {
  private command = '';
  argv: string[] = [];
  /** Those in force, as far as they are known. */
  settings: Settings = resolveSettings();
  /** Further fields of the --json document. */
  readonly result: Record<string, unknown> = {};
  /** The same, for the join command, which the redactor must let through. */
  readonly unredacted: Record<string, unknown> = {};
  readonly findings: Finding[] = [];
  readonly steps: StepResult[] = [];
  private keys: SettingKey[] = [];
  private readonly changing = new AbortController();
  private readonly progress = new Progress();
  private readonly cleanUps = new Map<unknown, () => unknown>();

  constructor(
    readonly signal: AbortSignal,
    private json: boolean,
  ) {}

  /** Returns all that the code below the command line gets to see of this run. */
  begin(
    invocation: { command: string; argv: string[]; keys: SettingKey[] },
    overrides: Overrides,
    isElevated: boolean,
  ): Caller {
    Object.assign(this, invocation, { json: overrides.json ?? false, settings: resolveSettings(overrides) });
    const warned = new Set<string>();
    const caller: Caller = {
      intent: 'change',
      overrides,
      settings: this.settings,
      signal: this.signal,
      firstChange: this.changing.signal,
      prompts: terminalPrompts(this.signal),
      startedUnderSudo: isRoot() && !!process.env.SUDO_USER && !isElevated,
      progress: log,
      note: (text) => this.note(describeText('stderr', text)),
      noteSettings: (settings) => void Object.assign(this, { settings }),
      // A later stage may come to the same warning.
      warn: (text) => warned.has(text) || (warned.add(text) && this.warn(text)),
      lock: (name) => this.lock(name),
      isLocked: async (name) => (await import('../engine/lock.ts')).hasLiveHolder(lockPath(name)),
      requireRoot: async (why, decided, environment) => {
        const handoff = { overrides: { ...overrides, ...decided }, environment: { ...process.env, ...environment } };
        if (!isRoot()) await elevate(caller, why, this.argv, handoff);
      },
    };
    return caller;
  }

  /** A result, on standard output. With --json, the document takes its place. */
  say(text: Text): void {
    if (this.json || text === false || text === undefined) return;
    const out = typeof text === 'object' && 'unredacted' in text ? writeUnredacted : write;
    out('stdout', `${describeText('stdout', text)}\n`);
  }

  /** Progress, on standard error. */
  note(text = ''): void {
    this.progress.print(text);
  }

  warn(text: string): void {
    log(`warning: ${text}`);
    this.progress.warn(text);
  }

  /** Adds findings to the result. As the result of the command all are shown; on the way to more, only the troubling. */
  report(findings: Finding[], { asResult = false } = {}): void {
    for (const finding of findings.filter((each) => !this.findings.some((seen) => isDeepStrictEqual(seen, each)))) {
      this.findings.push(finding);
      log(`${finding.level} ${finding.id}: ${finding.message}`);
      if (asResult) this.say({ verbatim: describeFinding('stdout', finding) });
      else if (finding.level === 'warn' || finding.level === 'fail') this.note(describeFinding('stderr', finding));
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
      emit: (event) => this.progress.show(event),
      beforeChange: async (signal) => {
        this.changing.abort();
        this.openLog();
        await cluster?.guard(signal, this.command);
      },
    });
    this.steps.push(...result.steps);
    // Not even a rollback may follow, since the cluster is another run's now.
    cluster?.leaseLost.throwIfAborted();
    return result;
  }

  async end(error?: SlipwayError): Promise<void> {
    for (const cleanUp of [...this.cleanUps.values()].reverse()) await cleanUp();
    this.cleanUps.clear();
    if (error) {
      const hasChanged = this.steps.some(({ outcome }) => outcome === 'changed');
      // A refusal does not know of the stages before its own.
      if (hasChanged) error.message = error.message.replace(NOTHING_CHANGED, 'Only the steps above were done.');
      log(`${error.code}: ${error.message} ${error.evidence ?? ''}`);
      // A run that has changed nothing leaves nothing, not even a log.
      const worthALog =
        hasChanged || this.steps.some(({ outcome }) => outcome === 'failed') || error.code === 'internal-error';
      const logFile = worthALog && !this.settings.dryRun && error.exitCode !== EXIT.usage ? this.openLog() : undefined;
      // A rollback may have taken the log with it.
      this.note(describeError(error, logFile && existsSync(logFile) ? logFile : undefined));
    }
    if (this.json)
      writeUnredacted('stdout', `${JSON.stringify({ ...this.document(error), ...this.unredacted }, null, 2)}\n`);
  }

  /** A dry run needs no lock. */
  private async lock(name = 'host'): Promise<void> {
    if (this.settings.dryRun || this.cleanUps.has(name)) return;
    const { takeLock } = await import('../engine/lock.ts');
    const folder = dirname(lockPath(name));
    await makeFolder(folder);
    // Whoever can read a lock's file can hold it.
    await chmod(folder, 0o700);
    this.cleanUps.set(name, takeLock(lockPath(name), this.command).release);
  }

  private openLog(): string | undefined {
    return openLog(logFolder(), this.settings.logFile);
  }

  private document(error?: SlipwayError): object {
    const document = {
      ok: !error,
      settings: toShow(this.settings, this.keys),
      findings: this.findings,
      steps: this.steps,
      ...this.result,
      error: error && { code: error.code, message: error.message, evidence: error.evidence, fix: error.fix },
    };
    return JSON.parse(JSON.stringify(document, (_, value) => (typeof value === 'string' ? redact(value) : value)));
  }
}
