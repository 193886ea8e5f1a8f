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
/** For a run that has just ended or been killed, whose sessions are still closing. */
const PATIENT_TRIES = 4;
/** For a run that started at the same moment, and gives way once its own patience has ended. */
const STUBBORN_TRIES = 12;
const EVERY_SECOND = { retries: Infinity, factor: 1, minTimeout: 1_000 };
/** For the network to come back, and for the server to let go of the session that we lost. */
const UNTIL_LAPSED = { ...EVERY_SECOND, maxRetryTime: (LAPSES_AFTER_SECONDS + 10) * 1_000 };
const BUSY = 75;

/**
 * Holds the kernel's lock until its input ends or falls silent, since sshd may not notice a dead client for hours.
 * The file goes on naming the last holder, which tells a run that comes again whether another has had the lock since.
 */
const HOLD = `umask 077; exec 9>>${LOCK_FILE}
refuse() { echo "holder $(cat ${LOCK_FILE})"; exit ${BUSY}; }
flock -n 9 || { [ $? = 1 ] || exit 1; refuse; }
[ "$2" = first ] || [ "$(cat ${LOCK_FILE})" = "$1" ] || refuse
echo "$1" >${LOCK_FILE}; echo locked
while timeout ${LAPSES_AFTER_SECONDS} sh -c 'read -r beat && echo "beat $beat"' 9>&-; do :; done`;

/** The session that holds the lock; or else the holder that the file names, which after a reboot is none. */
type Attempt = { ended: Promise<unknown> } | { holder: string };

/**
 * Keeps other fleet runs away, and the commands that are typed on a host. It is held on the hosts, since the cluster may
 * be absent or stopped. A run needs it on every host that it reaches, so any server that we still hold keeps others out.
 */
export class FleetLock {
  private readonly losing = new AbortController();
  private readonly releasing = new AbortController();
  /** Of the sessions on servers. Asking every worker too at each step would grow with the square of the fleet. */
  private readonly inputs = new Set<PassThrough>();
  /** The servers on which it is held, or is being taken again. */
  private servers = 0;
  private holdsAny = false;
  /** Beats are numbered, so that an old answer proves nothing. */
  private asked = 0;
  private answered = 0;
  /** Fires with the error as its reason. */
  readonly lost = this.losing.signal;

  constructor(readonly holder: string) {}

  async take(ssh: SshHost, signal: AbortSignal, role: Role = 'server'): Promise<void> {
    // Once it is held, it outlasts Ctrl-C, after which the run still cleans up.
    using _interruption = addAbortListener(signal, () => this.release());
    let tries = 0;
    const isTaken = async (): Promise<boolean> => {
      const attempt = await this.hold(ssh, role, 'first');
      if ('ended' in attempt) void this.keep(ssh, role, attempt);
      // A machine that the file lists twice is for the checks to report.
      if ('ended' in attempt || attempt.holder === this.holder) return true;
      // Two runs may each hold some of the hosts. Their names decide which one goes on.
      const most = this.holdsAny && this.holder < attempt.holder ? STUBBORN_TRIES : PATIENT_TRIES;
      if (++tries < most) return false;
      throw alreadyRunning(attempt.holder);
    };
    await pollUntil(isTaken, this.releasing.signal, EVERY_SECOND.minTimeout);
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

  /** Takes it again whenever its session ends, until another run has had it or the host cannot tell. */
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
