import { addAbortListener } from 'node:events';
import { PassThrough } from 'node:stream';
import pRetry from 'p-retry';
import type { Role } from '../distros/k3s/layout.ts';
import { pollUntil } from '../engine/async.ts';
import { alreadyRunning, displaced } from '../engine/lock.ts';
import { commandFailed } from '../host/exec.ts';
import type { SshHost } from '../host/ssh.ts';
import { LOCK_FILE } from './lock-on-host.ts';

const BEAT_EVERY_MS = 3_000;
const LAPSES_AFTER_SECONDS = 30;
const ANSWER_POLL_MS = 10;
/** These retries allow time for the SSH sessions of a run that has just exited or was killed to close. */
const PATIENT_TRIES = 4;
/** These retries outlast a run that started at the same moment, which releases its locks after PATIENT_TRIES. */
const STUBBORN_TRIES = 12;
const EVERY_SECOND = { retries: Infinity, factor: 1, minTimeout: 1_000 };
/** These retries allow time for the network to recover, and for the server to close the session that we lost. */
const UNTIL_LAPSED = { ...EVERY_SECOND, maxRetryTime: (LAPSES_AFTER_SECONDS + 10) * 1_000 };
const BUSY = 75;

/**
 * Holds the flock until its input closes or heartbeats stop, because sshd may not notice a dead client for hours. The
 * file keeps the name of the last holder, so a run that reconnects can see whether another run had the lock in between.
 */
const HOLD = `umask 077; exec 9>>${LOCK_FILE}
refuse() { echo "holder $(cat ${LOCK_FILE})"; exit ${BUSY}; }
flock -n 9 || { [ $? = 1 ] || exit 1; refuse; }
[ "$2" = first ] || [ "$(cat ${LOCK_FILE})" = "$1" ] || refuse
echo "$1" >${LOCK_FILE}; echo locked
while timeout ${LAPSES_AFTER_SECONDS} sh -c 'read -r beat && echo "beat $beat"' 9>&-; do :; done`;

/**
 * Either the session that holds the lock, or the holder that is named in the file. After a reboot, that name is empty.
 */
type Attempt = { ended: Promise<unknown> } | { holder: string };

/**
 * Excludes other fleet runs, and Slipway commands that are run directly on a host. The lock is held on the hosts,
 * because the cluster may not exist or may be stopped. A run must lock every host that it reaches, so one locked server
 * is enough to exclude other runs.
 */
export class FleetLock {
  private readonly losing = new AbortController();
  private readonly releasing = new AbortController();
  /** The inputs of the sessions on servers. Checking every worker at each step too would take quadratic time. */
  private readonly inputs = new Set<PassThrough>();
  /** The number of servers on which the lock is held or is being reacquired. */
  private servers = 0;
  private holdsAny = false;
  /** Heartbeats are numbered, so that an old reply is not mistaken for a new one. */
  private asked = 0;
  private answered = 0;
  /** Aborts, with the error as its reason, when the lock is lost. */
  readonly lost = this.losing.signal;

  constructor(readonly holder: string) {}

  async take(ssh: SshHost, signal: AbortSignal, role: Role = 'server'): Promise<void> {
    // After the lock is acquired, Ctrl-C does not release it, because the run still has to clean up.
    using _interruption = addAbortListener(signal, () => this.release());
    let tries = 0;
    const isTaken = async (): Promise<boolean> => {
      const attempt = await this.hold(ssh, role, 'first');
      if ('ended' in attempt) void this.keep(ssh, role, attempt);
      // If the file lists a machine twice, the preflight checks report that.
      if ('ended' in attempt || attempt.holder === this.holder) return true;
      // Two runs may each have locked some of the hosts. The order of their names decides which one continues.
      const most = this.holdsAny && this.holder < attempt.holder ? STUBBORN_TRIES : PATIENT_TRIES;
      if (++tries < most) return false;
      throw alreadyRunning(attempt.holder);
    };
    await pollUntil(isTaken, this.releasing.signal, EVERY_SECOND.minTimeout);
  }

  /**
   * Waits for a server to confirm the lock, because after a suspend ssh may take a minute to notice that its session
   * has ended.
   */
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

  lose(): void {
    this.losing.abort(displaced('the fleet'));
  }

  private async hold(ssh: SshHost, role: Role, time: 'first' | 'again'): Promise<Attempt> {
    const input = new PassThrough();
    const locked = Promise.withResolvers<undefined>();
    const onLine = (line: string): void => {
      if (line === 'locked') locked.resolve(undefined);
      if (role === 'server') this.answered = Math.max(this.answered, Number(/^beat (\d+)$/.exec(line)?.[1] ?? 0));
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
    if (role === 'server') this.inputs.add(input);
    this.holdsAny = true;
    beat();
    return { ended: session.then(end, end) };
  }

  /**
   * Reacquires the lock whenever its session ends, until another run has held it or the host cannot confirm the last
   * holder.
   */
  private async keep(ssh: SshHost, role: Role, first: Attempt): Promise<void> {
    const { signal } = this.releasing;
    const takeAgain = async (): Promise<Attempt> => {
      const attempt = await this.hold(ssh, role, 'again');
      if ('holder' in attempt && attempt.holder === this.holder) throw alreadyRunning(this.holder);
      return attempt;
    };
    const isServer = role === 'server';
    if (isServer) this.servers++;
    let attempt = first;
    while ('ended' in attempt) {
      await attempt.ended;
      attempt = await pRetry(takeAgain, { ...UNTIL_LAPSED, signal }).catch(() => ({ holder: '' }));
    }
    const wasLastServer = isServer && --this.servers === 0;
    if ((attempt.holder || wasLastServer) && !signal.aborted) this.lose();
  }
}
