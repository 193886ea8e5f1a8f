import { addAbortListener } from 'node:events';
import { PassThrough } from 'node:stream';
import pRetry from 'p-retry';
import { codeOf } from '../engine/errors.ts';
import { alreadyRunning, displaced } from '../engine/lock.ts';
import { commandFailed, lastLines } from '../host/exec.ts';
import type { SshHost } from '../host/ssh.ts';

const FILE = '/run/slipway-fleet.lock';
const BEAT_EVERY_MS = 3_000;
const LAPSES_AFTER_SECONDS = 30;
/** For a run that has just ended or been killed, whose sessions are still closing. */
const PATIENCE = { retries: 3, factor: 1, minTimeout: 1_000 };
const BUSY = 75;

/** Holds the kernel's lock until its input ends or falls silent, since sshd may not notice a dead client for hours. */
const HOLD = `umask 077; exec 9>>${FILE}
flock -n 9 || { [ $? = 1 ] || exit 1; echo; cat ${FILE}; exit ${BUSY}; }
echo "$1" >${FILE}; echo locked
while timeout ${LAPSES_AFTER_SECONDS} sh -c 'read -r beat' 9>&-; do :; done`;

/**
 * Keeps other fleet runs away. It is held on the servers and not in the cluster, which may be absent or stopped.
 * A run needs it on every server that it reaches, so any one that we still hold keeps the others out.
 */
export class FleetLock {
  private readonly losing = new AbortController();
  private readonly releasing = new AbortController();
  private held = 0;
  /** Fires with the error as its reason. */
  readonly lost = this.losing.signal;

  constructor(private readonly holder: string) {}

  async take(ssh: SshHost, signal: AbortSignal): Promise<void> {
    // Once it is held, it outlasts Ctrl-C, after which the run still cleans up.
    using _interruption = addAbortListener(signal, () => this.release());
    await pRetry(() => this.hold(ssh), {
      ...PATIENCE,
      shouldRetry: ({ error }) => codeOf(error) === 'already-running',
    });
  }

  release(): void {
    this.releasing.abort();
  }

  private async hold(ssh: SshHost): Promise<void> {
    const input = new PassThrough();
    const locked = Promise.withResolvers<undefined>();
    const onLine = (line: string): unknown => line === 'locked' && locked.resolve(undefined);
    const options = { asRoot: true, input, onLine, signal: this.releasing.signal };
    const session = ssh.exec(['sh', '-c', HOLD, 'sh', this.holder], options);
    const refusal = await Promise.race([locked.promise, session]);
    if (!refusal) return this.keepAlive(input, session);
    if (refusal.code !== BUSY) throw commandFailed(['ssh', ssh.target.host, 'flock'], refusal);
    const holder = lastLines(refusal.stdout, 1);
    // A machine that the file lists twice is for the checks to report.
    if (holder !== this.holder) throw alreadyRunning(holder);
  }

  private keepAlive(input: PassThrough, session: Promise<unknown>): void {
    const lose = (): void => this.losing.abort(displaced('the fleet'));
    let beatAt = Date.now();
    const beating = setInterval(() => {
      // After a sleep, ssh may take a minute to learn that the session has ended.
      if (Date.now() - beatAt > LAPSES_AFTER_SECONDS * 1_000) lose();
      beatAt = Date.now();
      input.write('\n');
    }, BEAT_EVERY_MS).unref();
    const end = (): void => {
      clearInterval(beating);
      if (--this.held === 0 && !this.releasing.signal.aborted) lose();
    };
    this.held++;
    session.then(end, end);
  }
}
