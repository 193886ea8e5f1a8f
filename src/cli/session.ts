import { join } from 'node:path';
import { EXIT, type SlipwayError } from '../engine/errors.ts';
import type { Finding } from '../engine/findings.ts';
import { log, openLog } from '../engine/log.ts';
import { Receipt } from '../engine/receipt.ts';
import { redact } from '../engine/redact.ts';
import { type RunResult, runPlan } from '../engine/runner.ts';
import type { Activity, Step, StepResult } from '../engine/step.ts';
import { makeFolder } from '../host/files.ts';
import { isRoot, logFolder, stateFolder } from '../host/paths.ts';
import type { Cluster } from '../kube/cluster.ts';
import type { Overrides } from '../settings/overrides.ts';
import { resolveSettings, toShow } from '../settings/resolve.ts';
import type { SettingKey, Settings } from '../settings/table.ts';
import { Progress } from './output/progress.ts';
import { write, writeUnredacted } from './output/streams.ts';
import { describeError, describeFinding } from './output/text.ts';
import { askYesOrNo, cancelled, hasTerminal } from './prompts.ts';

export interface PlanOptions {
  /** The host's record of the cluster. Left out for a plan that leaves nothing on this host. */
  receipt?: Receipt;
  /** Its lease is taken before the first change. */
  cluster?: Cluster;
  keepGoing?: boolean;
}

/** One run of one command: its settings, its way of talking to the user, and its way of running plans. */
export class Session {
  command = '';
  argv: string[] = [];
  operands: string[] = [];
  /** What the user said for this run. */
  overrides: Overrides = {};
  /** What was given over the defaults, until a command adds what is remembered. */
  settings: Settings = resolveSettings();
  /** Further fields of the --json document. */
  readonly result: Record<string, unknown> = {};
  /** The same, for the join line, which the redactor must let through. */
  readonly revealed: Record<string, unknown> = {};
  readonly findings: Finding[] = [];
  readonly steps: StepResult[] = [];

  private onlyLooks = false;
  private keys: SettingKey[] = [];
  private readonly changing = new AbortController();
  private readonly progress = new Progress();
  private readonly cleanUps = new Map<unknown, () => unknown>();

  constructor(
    readonly signal: AbortSignal,
    private json: boolean,
  ) {}

  begin(invocation: Pick<Session, 'command' | 'argv' | 'operands'> & { keys: SettingKey[] }, given: Overrides): void {
    Object.assign(this, invocation, { given, json: given.json ?? false });
    this.settings = resolveSettings(given);
  }

  get interactive(): boolean {
    return hasTerminal();
  }

  /** Fires just before a plan makes this run's first change. */
  get firstChange(): AbortSignal {
    return this.changing.signal;
  }

  /** For work outside a plan. */
  get activity(): Activity {
    return { signal: this.signal, progress: log, warn: (text) => this.warn(text) };
  }

  /** A result, on standard output. With --json, the document takes its place. */
  say(text = ''): void {
    if (!this.json) write('stdout', `${text}\n`);
  }

  /** The same without redaction, for the join line and for manifests that the user asked for. */
  reveal(text: string): void {
    if (!this.json) writeUnredacted('stdout', `${text}\n`);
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
    this.findings.push(...findings);
    for (const finding of findings) {
      log(`${finding.level} ${finding.id}: ${finding.message}`);
      if (asResult) this.say(describeFinding('stdout', finding));
      else if (finding.level === 'warn' || finding.level === 'fail') this.note(describeFinding('stderr', finding));
    }
  }

  /** Asks on the terminal, and throws on a no. */
  async confirm(question: string, usualAnswer = true): Promise<void> {
    if (!(await askYesOrNo(question, usualAnswer, this.signal))) throw cancelled();
  }

  /** For a command that only looks: it takes no lock, so it also works while another run is at work. */
  readOnly(): void {
    this.onlyLooks = true;
  }

  /** Keeps other runs off `name` (the host, or one cluster) until this one ends. A dry run needs no lock. */
  async lock(name = 'host'): Promise<void> {
    if (this.onlyLooks || this.settings.dryRun || this.cleanUps.has(name)) return;
    const { takeLock } = await import('../engine/lock.ts');
    const folder = isRoot() && process.platform === 'linux' ? '/run/slipway' : join(stateFolder(), 'locks');
    await makeFolder(folder);
    this.cleanUps.set(name, takeLock(join(folder, `${name}.lock`), this.command).release);
  }

  /** What a plan would do, found quietly. */
  async preview(plan: Step[], { receipt = Receipt.unsaved() }: PlanOptions = {}): Promise<StepResult[]> {
    const { steps, failures } = await runPlan(plan, { receipt, signal: this.signal, emit: () => {}, dryRun: true });
    if (failures[0]) throw failures[0].error;
    return steps;
  }

  /** Runs a plan, or with --dry-run shows it, and throws its first failure. */
  async run(plan: Step[], options: PlanOptions = {}): Promise<StepResult[]> {
    const { steps, failures } = await this.attempt(plan, options);
    if (failures[0]) throw failures[0].error;
    return steps;
  }

  /** The same, for a caller that weighs the failures itself. */
  async attempt(
    plan: Step[],
    { receipt = Receipt.unsaved(), cluster, keepGoing }: PlanOptions = {},
  ): Promise<RunResult> {
    if (cluster) this.cleanUps.set(cluster, () => cluster.release());
    const result = await runPlan(plan, {
      receipt,
      keepGoing,
      signal: this.signal,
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
    return result;
  }

  async end(error?: SlipwayError): Promise<void> {
    for (const cleanUp of [...this.cleanUps.values()].reverse()) await cleanUp();
    this.cleanUps.clear();
    if (error) {
      log(`${error.code}: ${error.message} ${error.evidence ?? ''}`);
      // A run that has changed nothing leaves nothing, not even a log.
      const worthALog =
        this.steps.some(({ outcome }) => outcome === 'changed' || outcome === 'failed') ||
        error.code === 'internal-error';
      const logFile = worthALog && !this.settings.dryRun && error.exitCode !== EXIT.usage ? this.openLog() : undefined;
      this.note(describeError(error, logFile));
    }
    if (this.json)
      writeUnredacted('stdout', `${JSON.stringify({ ...this.document(error), ...this.revealed }, null, 2)}\n`);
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
