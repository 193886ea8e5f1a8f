import { addAbortListener } from 'node:events';
import { PassThrough } from 'node:stream';
import pRetry from 'p-retry';
import { pollUntil } from '../engine/async.ts';
import { codeOf } from '../engine/errors.ts';
import { alreadyRunning, displaced } from '../engine/lock.ts';
import { commandFailed } from '../host/exec.ts';
import type { SshHost } from '../host/ssh.ts';

const LOCK_FILE = '/run/slipway-fleet.lock';
const BEAT_EVERY_MS = 3_000;
const LAPSES_AFTER_SECONDS = 30;
const ANSWER_POLL_MS = 10;
/** For a run that has just ended or been killed, whose sessions are still closing. */
const PATIENCE = { retries: 3, factor: 1, minTimeout: 1_000 };
/** For the network to come back, and for the server to let go of the session that we lost. */
const UNTIL_LAPSED = { ...PATIENCE, retries: Infinity, maxRetryTime: (LAPSES_AFTER_SECONDS + 10) * 1_000 };
const BUSY = 75;

/**
 * Holds the kernel's lock until its input ends or falls silent, since sshd may not notice a dead client for hours.
 * The file goes on naming the last holder, which tells a run that comes again whether another has had the lock since.
 */
const HOLD = `umask 077; exec 9>>${LOCK_FILE}
refuse() { echo; echo "holder $(cat ${LOCK_FILE})"; exit ${BUSY}; }
flock -n 9 || { [ $? = 1 ] || exit 1; refuse; }
[ "$2" = first ] || [ "$(cat ${LOCK_FILE})" = "$1" ] || refuse
echo "$1" >${LOCK_FILE}; echo locked
while timeout ${LAPSES_AFTER_SECONDS} sh -c 'read -r beat && echo "beat $beat"' 9>&-; do :; done`;

/** The session that holds the lock; or else the holder that the file names, which after a reboot is none. */
type Attempt = { ended: Promise<unknown> } | { holder: string };

/**
 * Keeps other fleet runs away. It is held on the servers and not in the cluster, which may be absent or stopped.
 * A run needs it on every server that it reaches, so any one that we still hold keeps the others out.
 */
export class FleetLock {
  private readonly losing = new AbortController();
  private readonly releasing = new AbortController();
  private readonly inputs = new Set<PassThrough>();
  /** The servers on which it is held, or is being taken again. */
  private servers = 0;
  /** Beats are numbered, so that an old answer proves nothing. */
  private asked = 0;
  private answered = 0;
  /** Fires with the error as its reason. */
  readonly lost = this.losing.signal;

  constructor(private readonly holder: string) {}

  async take(ssh: SshHost, signal: AbortSignal): Promise<void> {
    // Once it is held, it outlasts Ctrl-C, after which the run still cleans up.
    using _interruption = addAbortListener(signal, () => this.release());
    const take = async (): Promise<void> => {
      const attempt = await this.hold(ssh, 'first');
      if ('ended' in attempt) void this.keep(ssh, attempt);
      // A machine that the file lists twice is for the checks to report.
      else if (attempt.holder !== this.holder) throw alreadyRunning(attempt.holder);
    };
    await pRetry(take, { ...PATIENCE, shouldRetry: ({ error }) => codeOf(error) === 'already-running' });
  }

  /** Waits for a server to say so, since after a sleep ssh may take a minute to learn that its session has ended. */
  async isHeld(signal: AbortSignal): Promise<boolean> {
    const beat = ++this.asked;
    for (const input of this.inputs) input.write(`${beat}\n`);
    const isSettled = async (): Promise<boolean> => this.answered >= beat || this.servers === 0;
    return pollUntil(isSettled, AbortSignal.any([signal, this.lost]), ANSWER_POLL_MS).then(
      () => !this.lost.aborted,
      () => false,
    );
  }

  release(): void {
    this.releasing.abort();
  }

  private async hold(ssh: SshHost, time: 'first' | 'again'): Promise<Attempt> {
    const input = new PassThrough();
    const locked = Promise.withResolvers<undefined>();
    const onLine = (line: string): void => {
      if (line === 'locked') locked.resolve(undefined);
      this.answered = Math.max(this.answered, Number(/^beat (\d+)$/.exec(line)?.[1] ?? 0));
    };
    const options = { asRoot: true, input, onLine, signal: this.releasing.signal };
    const session = ssh.exec(['sh', '-c', HOLD, 'sh', this.holder, time], options);
    const refusal = await Promise.race([locked.promise, session]);
    if (refusal?.code === BUSY) return { holder: /^holder (.*)$/m.exec(refusal.stdout)?.[1] ?? '' };
    if (refusal) throw commandFailed(['ssh', ssh.target.host, 'flock'], refusal);

    const beat = (): unknown => input.write(`${this.asked}\n`);
    const beating = setInterval(beat, BEAT_EVERY_MS).unref();
    const end = (): void => {
      clearInterval(beating);
      this.inputs.delete(input);
    };
    this.inputs.add(input);
    beat();
    return { ended: session.then(end, end) };
  }

  /** Takes it again whenever its session ends, until another run has had it or the server cannot tell. */
  private async keep(ssh: SshHost, first: Attempt): Promise<void> {
    const { signal } = this.releasing;
    const takeAgain = async (): Promise<Attempt> => {
      const attempt = await this.hold(ssh, 'again');
      if ('holder' in attempt && attempt.holder === this.holder) throw alreadyRunning(this.holder);
      return attempt;
    };
    this.servers++;
    let attempt = first;
    while ('ended' in attempt) {
      await attempt.ended;
      attempt = await pRetry(takeAgain, { ...UNTIL_LAPSED, signal }).catch(() => ({ holder: '' }));
    }
    this.servers--;
    if ((attempt.holder || this.servers === 0) && !signal.aborted) this.losing.abort(displaced('the fleet'));
  }
}
