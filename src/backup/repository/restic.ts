// Runs restic on one repository. Its output has no size limit, so it is read line by line instead of through `exec`.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import type { Readable } from 'node:stream';
import { setTimeout as delay } from 'node:timers/promises';
import { ensureTool } from '../../download/tools.ts';
import { codeOf, toSlipwayError } from '../../engine/errors.ts';
import { log } from '../../engine/log.ts';
import type { Activity } from '../../engine/plan.ts';
import { parseJson } from '../../engine/values.ts';
import { childEnvironment } from '../../host/environment.ts';
import { commandLine, killOnExit, signalGroup } from '../../host/exec.ts';
import { makeDirectory } from '../../host/files.ts';
import { cacheDirectory } from '../../host/paths.ts';
import { TIMER_VARIABLE } from '../../host/systemd.ts';
import type { Settings } from '../../settings/table.ts';
import type { Repository } from './access.ts';
import { isPermanentError, resticError } from './failures.ts';

/** The time allowed to open a repository, unless --timeout is set. */
const ANSWER_WITHIN_MS = 30_000;
/** How long restic may retry a failed request. */
const RETRY_FOR_MS = 60_000;
const READ_LINES_MS = 200;
const KILL_AFTER_MS = 3_000;
const LOCK_POLL_MS = 5_000;
const LOCK_WAIT_MS = { person: 15_000, timer: 600_000 };
const LINES_KEPT = 40;
/** restic's exit code when it has saved a snapshot without some files that it could not read. */
const INCOMPLETE = 3;

/**
 * restic reads its exclude file after it has derived the key and locked the repository, and before it reads any other
 * file. Here the exclude file is a pipe, so restic waits at that point. The comment lines are larger than the pipe's
 * buffer, so writing them finishes only when restic is reading. If the word `go` does not arrive, restic gets an
 * invalid pattern and exits.
 */
const GATE = `{ trap '' TERM; printf '#%60000s\\n' ${'. '.repeat(20)}2>/dev/null || exit; echo opened >&2
  read -r word; [ "$word" = go ] || echo '['; } | "$@" --exclude-file /dev/stdin`;

/** A line of restic's --json output. */
export interface ResticMessage {
  message_type?: string;
  message?: string;
  error?: { message?: string };
  item?: string;
  bytes_done?: number;
  bytes_restored?: number;
  total_bytes?: number;
  snapshot_id?: string;
  data_added_packed?: number;
  total_bytes_processed?: number;
}

interface ResticOptions {
  signal: AbortSignal;
  /** restic waits for `go` after it has opened the repository. */
  isGated?: boolean;
  /** The command does little more than open the repository, so the deadline for opening applies to all of it. */
  isQuick?: boolean;
  /** Files may vanish or be unreadable. */
  mayBeIncomplete?: boolean;
  stdoutFd?: number;
  onLine?(line: string): void;
  /** Called when restic cannot read or write one file and continues with the others. */
  onFileError?(text: string): void;
}

export interface ResticRun {
  /** Its process group. */
  pid?: number;
  /** Rejects with the same error as `ended`, if restic fails before it has opened the repository. */
  opened: Promise<void>;
  go(): void;
  ended: Promise<void>;
  /** Stops restic if it is still running, and waits until it has exited. */
  stop(): Promise<void>;
}

export class Restic {
  private constructor(
    private readonly program: string,
    readonly address: string,
    private readonly variables: Record<string, string | undefined>,
    private readonly answerWithinMs: number,
    private readonly sshOptions: string[],
  ) {}

  /** Downloads restic if necessary. It does not contact the repository. */
  static async of({ address, variables }: Repository, settings: Settings, activity: Activity): Promise<Restic> {
    const program = await ensureTool('restic', settings, activity);
    await makeDirectory(cacheDirectory());
    const defaults = {
      RESTIC_CACHE_DIR: join(cacheDirectory(), 'restic'),
      // Go adds this file to the system's directories of CAs, whereas RESTIC_CACERT would replace them.
      ...(settings.caFile && { SSL_CERT_FILE: settings.caFile }),
    };
    const fixed = {
      // restic stores pack files there until they are uploaded, and /tmp is often in memory.
      TMPDIR: cacheDirectory(),
      RESTIC_PROGRESS_FPS: '4',
      // RESTIC_HOST would hide the snapshots of every other host name.
      RESTIC_HOST: undefined,
    };
    const { sftpKey, sftpKnownHosts, timeout = ANSWER_WITHIN_MS } = settings;
    const sshOptions = [
      ...['BatchMode=yes', 'ServerAliveInterval=15'],
      ...(sftpKey ? [`IdentityFile=${sftpKey}`, 'IdentitiesOnly=yes'] : []),
      ...(sftpKnownHosts ? [`UserKnownHostsFile=${sftpKnownHosts}`] : []),
    ];
    return new Restic(program, address, { ...defaults, ...variables, ...fixed }, timeout, sshOptions);
  }

  async initialise({ signal, progress }: Activity): Promise<void> {
    progress('Creating a new repository');
    await this.run(['init'], { signal, isQuick: true }).catch((error) => {
      // Another host may have just created the repository.
      if (!/already (exists|initialized)/.test(toSlipwayError(error).evidence ?? '')) throw error;
    });
  }

  start(args: string[], options: ResticOptions): ResticRun {
    const { signal, isGated, isQuick, stdoutFd, onLine } = options;
    signal.throwIfAborted();
    const ssh = this.sshOptions.map((option) => `-o${option}`).join(' ');
    const general = ['--json', '--stuck-request-timeout=2m', `--option=sftp.args=${ssh}`];
    const [program = '', ...words] = [
      ...(isGated ? ['/bin/sh', '-c', GATE, 'sh'] : []),
      this.program,
      ...general,
      ...args,
    ];
    log(`run ${commandLine(['restic', ...args])}`);
    const child = spawn(program, words, {
      stdio: [isGated ? 'pipe' : 'ignore', stdoutFd ?? 'pipe', 'pipe'],
      env: childEnvironment(this.variables),
      cwd: '/',
      detached: true,
    });
    child.stdin?.on('error', () => {});
    const untie = child.pid ? killOnExit(child.pid) : undefined;

    let [isOver, wasStopped] = [false, false];
    let escalation: NodeJS.Timeout | undefined;
    // SIGTERM lets restic remove its lock.
    const terminate = (): void => {
      if (isOver || wasStopped) return;
      wasStopped = true;
      signalGroup(child.pid, 'SIGTERM');
      child.stdin?.end();
      escalation = setTimeout(() => signalGroup(child.pid, 'SIGKILL'), KILL_AFTER_MS);
    };
    signal.addEventListener('abort', terminate, { once: true });
    // Copying a large datastore blocks this process, so restic's output may still be unread when the deadline passes.
    const giveUp = (): void => {
      opening = setTimeout(terminate, READ_LINES_MS);
    };
    let opening = isGated || isQuick ? setTimeout(giveUp, this.answerWithinMs) : undefined;
    let retrying: NodeJS.Timeout | undefined;

    const opened = Promise.withResolvers<void>();
    const said: string[] = [];
    if (child.stdout) createInterface(child.stdout).on('line', (line) => onLine?.(line));
    createInterface(child.stderr as Readable).on('line', (line) => {
      if (line === 'opened') {
        clearTimeout(opening);
        return opened.resolve();
      }
      // Any further output is only about restic being stopped.
      if (wasStopped) return;
      const { message_type: type, message, error, item } = parseJson<ResticMessage | null>(line) ?? {};
      const text = message ?? (error?.message ? `${item}: ${error.message}` : line);
      said.push(...text.split('\n').filter(Boolean));
      said.splice(0, said.length - LINES_KEPT);
      if (type === 'error') options.onFileError?.(text);
      if (/operation successful after/.test(line)) {
        clearTimeout(retrying);
        [retrying, said.length] = [undefined, 0];
      } else if (/returned error, retrying/.test(line)) {
        if (isPermanentError(line)) terminate();
        retrying ??= setTimeout(terminate, RETRY_FOR_MS);
      }
    });

    const ended = (async (): Promise<void> => {
      const [code] = (await once(child, 'close').finally(() => {
        isOver = true;
        untie?.();
        signal.removeEventListener('abort', terminate);
        for (const timer of [opening, retrying, escalation]) clearTimeout(timer);
      })) as [number | null];
      if (code === 0 || (code === INCOMPLETE && options.mayBeIncomplete)) return;
      signal.throwIfAborted();
      log(`exit ${code} from restic: ${said.join('\n')}`);
      throw resticError({
        program: this.program,
        address: this.address,
        command: args[0] ?? '',
        code: wasStopped ? undefined : (code ?? 1),
        said,
      });
    })();
    ended.then(opened.resolve, opened.reject);
    opened.promise.catch(() => {});
    return {
      pid: child.pid,
      opened: opened.promise,
      go: () => void child.stdin?.end('go\n'),
      ended,
      stop() {
        terminate();
        return ended.catch(() => {});
      },
    };
  }

  run(args: string[], options: ResticOptions): Promise<void> {
    return this.start(args, options).ended;
  }

  /** Retries `work` while the repository is locked. `restic unlock` removes only stale locks. */
  async retryWhileLocked<T>({ signal, progress }: Activity, work: () => Promise<T>): Promise<T> {
    let until: number | undefined;
    for (;;) {
      try {
        return await work();
      } catch (error) {
        if (codeOf(error) !== 'repository-locked' || performance.now() > (until ?? Number.POSITIVE_INFINITY))
          throw error;
        progress('Waiting for another run to unlock the repository');
        // The delay is random, because hosts that retried at the same moment would keep blocking each other.
        if (until) await delay(LOCK_POLL_MS * (0.5 + Math.random()), undefined, { signal });
        until ??= performance.now() + LOCK_WAIT_MS[process.env[TIMER_VARIABLE] ? 'timer' : 'person'];
        await this.run(['unlock'], { signal, isQuick: true });
      }
    }
  }
}
