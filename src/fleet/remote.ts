import { createReadStream } from 'node:fs';
import { stat } from 'node:fs/promises';
import { basename, dirname, join, relative } from 'node:path';
import { PassThrough } from 'node:stream';
import pRetry from 'p-retry';
import { cachePath } from '../download/cache.ts';
import { withTimeout } from '../engine/async.ts';
import { codeOf, SlipwayError } from '../engine/errors.ts';
import type { Finding } from '../engine/findings.ts';
import type { Activity, RunEvent, StepResult } from '../engine/plan.ts';
import { parseJson } from '../engine/values.ts';
import { VERSION } from '../engine/version.ts';
import { removeCommand } from '../host/delete.ts';
import { lastLines } from '../host/exec.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { OWN_MARK, SYSTEM_COMMAND } from '../host/own-command.ts';
import { cacheDirectory, ROOT_CACHE, ROOT_STATE } from '../host/paths.ts';
import type { SshHost } from '../host/ssh.ts';
import type { Probes } from '../preflight/check.ts';
import type { Overrides } from '../settings/resolve.ts';
import { type Payload, type Payloads, PLATFORM_SCRIPT, platformOf } from './payloads.ts';

/** Where the program goes on a host whose /usr is read-only, as k3s does. */
const OTHER_COMMAND = '/opt/bin/slipway';
const READ_ONLY_SCRIPT = '[ ! -d /usr/local/bin ] || [ -w /usr/local/bin ] || echo read-only';
/** Where things wait until the host is to be changed. Beside the program, since temporary directories may be noexec. */
const stageFor = (command: string): string => join(dirname(command), '.slipway-fleet');
const FILES = `${ROOT_STATE}/fleet`;
/** Settings that name files on this machine, which a host needs copies of. */
const FILE_SETTINGS = ['caFile', 'distroConfig', 'componentValues', 'bundle'];
const WHILE_BUSY = { retries: Number.POSITIVE_INFINITY, factor: 1, minTimeout: 1_000, maxRetryTime: 120_000 };
const CLEAN_UP_MS = 15_000;
const PROGRESS_EVERY_MS = 200;

/** Its arguments are the path, the digest, the mode and the program that unpacks. Only a verified file gets its name. */
const RECEIVE = `draft=$1.part.$$; trap 'rm -f "$draft"' EXIT; trap 'exit 1' HUP INT TERM PIPE
mkdir -p "\${1%/*}"; umask 077
$4 >"$draft"
[ "$(sha256sum <"$draft" | cut -c1-64)" = "$2" ] || { echo "$1 arrived damaged" >&2; exit 1; }
chmod "$3" "$draft"; mv -f "$draft" "$1"`;

/** Prints the digests of those of its arguments that exist, for `digestsIn`. */
const DIGESTS_SCRIPT = 'for file; do [ ! -f "$file" ] || echo "digest $(sha256sum <"$file" | cut -c1-64) $file"; done';

/**
 * Runs Slipway with settings from the first line of standard input, so that secrets are in no command line.
 * The end of that input means that the controller has gone, and interrupts it as Ctrl-C would.
 */
const CALL = `program=$1; shift; file=$(mktemp) || exit
IFS= read -r line; printf %s "$line" >"$file"; exec 3<&0
SLIPWAY_PROGRESS=json "$program" --handoff "$file" "$@" </dev/null 3<&- & pid=$!
{ read -r line <&3; kill "$pid"; } >/dev/null 2>&1 & watcher=$!
wait "$pid"; status=$?; kill "$watcher" 2>/dev/null; rm -f "$file"; exit "$status"`;

/** Another program of the same name is not ours to replace. */
const activation = (
  command: string,
): string => `if [ -e ${stageFor(command)}/slipway ] && [ -e ${command} ] && ! grep -q ${OWN_MARK} ${command}; then
  echo '${command} is some other program: move it away' >&2; exit 1
fi
while [ $# -gt 0 ]; do mkdir -p "\${2%/*}"; mv -f "$1" "$2"; shift 2; done; ${removeCommand(stageFor(command), 'reserved').join(' ')}`;

/** What a command printed with --json. */
export interface RemoteResult {
  steps: StepResult[];
  findings: Finding[];
  error?: { code: string; message: string; evidence?: string; fix: string };
  [field: string]: unknown;
}

/** What Slipway on a host says of it. Plain data, from which the whole fleet is checked and planned in one place. */
export interface HostInspection {
  slipway: string;
  facts: HostFacts;
  probes: Probes;
  /** The settings in force there, or else those that come back with kept data. */
  held: Overrides;
  /** Whether anything of a k3s, or of Slipway's record of one, is there. */
  hasK3s: boolean;
  /** The hash of the CA of the cluster that it belongs to, if it belongs to one. */
  cluster?: string;
  /** A k3s whose certificates have expired counts as stopped, since it too has to be started. */
  running: boolean;
  /** Its certificates have expired, so a worker needs a token again. */
  expired?: boolean;
  /** Whether an uninstall has kept data there for the next install. */
  hasKept: boolean;
  /** Those that the user's own k3s configuration gives a new node there. */
  taints?: string[];
  /** The port of a server's API, by that configuration. */
  apiPort?: number;
  /** The address of the repository to which it has backups scheduled. */
  backsUpTo?: string;
}

/** Slipway on another host, as root. Until `activate`, the host has gained nothing but a directory that `close` removes. */
export class RemoteSlipway {
  /** How far its clock is ahead of this machine's. */
  clockAheadMs = 0;
  private command = SYSTEM_COMMAND;
  /** Where each file is to go on the host, by its path here. */
  private readonly homes = new Map<string, string>();
  /** Where a file waits, by where it is to go. */
  private readonly staged = new Map<string, string>();

  constructor(
    readonly ssh: SshHost,
    private readonly environment: Record<string, string>,
  ) {}

  get hasStagedFiles(): boolean {
    return this.staged.size > 0;
  }

  /** Sends the program, and the files that the settings name, unless the host has them already. */
  async stage(payloads: Payloads, given: Overrides, activity: Activity): Promise<void> {
    withFiles(given, (path, label) => {
      this.homes.set(path, `${FILES}/${label}-${basename(path).replace(/[^\w.-]/g, '_')}`);
      return path;
    });
    const stageOf = (home: string): string => join(stageFor(this.command), basename(home));
    const places = [SYSTEM_COMMAND, ...this.homes.values()].flatMap((home) => [home, stageOf(home)]);
    places.push(OTHER_COMMAND);
    const look = `${PLATFORM_SCRIPT}; ${READ_ONLY_SCRIPT}; ${DIGESTS_SCRIPT}; echo "time $(date +%s)"`;
    const seen = await this.ssh.run(['sh', '-c', look, 'sh', ...places], { asRoot: true, signal: activity.signal });
    this.clockAheadMs = Number(/^time (\d+)/m.exec(seen)?.[1]) * 1000 - Date.now();
    if (/^read-only$/m.test(seen)) this.command = OTHER_COMMAND;

    const there = digestsIn(seen);
    const wanted: [string, Payload][] = [[this.command, await payloads.program(platformOf(seen), activity)]];
    for (const [path, home] of this.homes) wanted.push([home, await payloads.file(path)]);
    for (const [home, payload] of wanted) {
      if (there.get(home) === payload.sha256) continue;
      this.staged.set(home, stageOf(home));
      if (there.get(stageOf(home)) === payload.sha256) continue;
      await this.send(payload, stageOf(home), home === this.command ? '755' : '600', activity);
    }
  }

  async inspect(given: Overrides, activity: Activity): Promise<HostInspection> {
    const report = (await this.call(['fleet', 'inspect-host'], given, activity)).host as HostInspection;
    if (report.slipway === VERSION) return report;
    throw new SlipwayError('fleet-platform', `The release has Slipway ${report.slipway}, and this is ${VERSION}.`, {
      fix: 'Update Slipway here, or set SLIPWAY_RELEASE_URL to where this version is served.',
    });
  }

  /** Moves what was staged to where it stays. */
  async activate(signal: AbortSignal): Promise<void> {
    if (!this.hasStagedFiles) return;
    const moves = [...this.staged].flatMap(([home, staged]) => [staged, home]);
    await this.ssh.run(['sh', '-ec', activation(this.command), 'sh', ...moves], { asRoot: true, signal });
    this.staged.clear();
  }

  /** Puts downloads, by their publishers' addresses, into the host's cache, so that it fetches none of them itself. */
  async seedCache(downloads: Map<string, Payload>, activity: Activity): Promise<void> {
    const options = { asRoot: true, signal: activity.signal };
    const there = (url: string): string => join(ROOT_CACHE, relative(cacheDirectory(), cachePath(url)));
    const entries = new Map([...downloads].map(([url, payload]) => [there(url), payload]));
    const digests = digestsIn(await this.ssh.run(['sh', '-c', DIGESTS_SCRIPT, 'sh', ...entries.keys()], options));
    for (const [path, payload] of entries) {
      if (digests.get(path) !== payload.sha256) await this.send(payload, path, '644', activity);
    }
    const admit = 'while [ $# -gt 0 ]; do echo "$2" >"$1.sha256"; shift 2; done';
    const pairs = [...entries].flatMap(([path, { sha256 }]) => [path, sha256]);
    await this.ssh.run(['sh', '-ec', admit, 'sh', ...pairs], options);
  }

  /** Runs one command, and throws its error as our own. A run that a killed controller left is waited out. */
  call(command: string[], given: Overrides, activity: Activity, variables = {}): Promise<RemoteResult> {
    return pRetry(() => this.callOnce(command, given, activity, variables), {
      ...WHILE_BUSY,
      signal: activity.signal,
      shouldRetry({ error }) {
        if (codeOf(error) !== 'already-running') return false;
        activity.progress('Waiting for another run on this host to end');
        return true;
      },
    });
  }

  /** Takes k3s off the host, and sees that it has gone. */
  async removeK3s(command: string[], given: Overrides, activity: Activity): Promise<void> {
    await this.call(command, { ...given, clusterType: 'k3s', force: true, uninstallCluster: true }, activity);
    if ((await this.inspect({}, activity)).facts.k3sRole) {
      throw new SlipwayError('not-removed', 'k3s there was not set up by Slipway, and stays.', {
        fix: 'Remove it with its own uninstall script, if you mean to.',
      });
    }
    // Kept settings may name the files that were sent.
    if (!given.keepData) await this.ssh.run(removeCommand(FILES, 'own'), { asRoot: true, signal: activity.signal });
  }

  async close(): Promise<void> {
    if (!this.hasStagedFiles) return;
    await this.ssh
      .exec(removeCommand(stageFor(this.command), 'reserved'), { asRoot: true, signal: withTimeout(CLEAN_UP_MS) })
      .catch(() => {});
  }

  /** Streams a file to the host, as root. */
  private async send(payload: Payload, to: string, mode: string, activity: Activity): Promise<void> {
    const { path, gzipped } = await payload.open(activity);
    const { size: total } = await stat(path);
    const input = createReadStream(path);
    const show = (): void => activity.progress(`Sending ${payload.name}`, { bytes: input.bytesRead, total });
    const ticker = setInterval(show, PROGRESS_EVERY_MS);
    try {
      const argv = ['sh', '-ec', RECEIVE, 'sh', to, payload.sha256, mode, gzipped ? 'gzip -dc' : 'cat'];
      await this.ssh.run(argv, { asRoot: true, input, signal: activity.signal });
    } finally {
      clearInterval(ticker);
      input.destroy();
    }
  }

  private async callOnce(
    command: string[],
    given: Overrides,
    activity: Activity,
    variables: object,
  ): Promise<RemoteResult> {
    const { signal, progress, warn } = activity;
    const now = (home: string): string => this.staged.get(home) ?? home;
    const copyOf = (path: string): string => now(this.homes.get(path) ?? path);
    const overrides = { ...withFiles(given, copyOf), json: true };
    const input = new PassThrough();
    input.write(`${JSON.stringify({ overrides, environment: { ...this.environment, ...variables } })}\n`);
    const otherLines: string[] = [];
    const onLine = (line: string): void => {
      const event = parseJson<RunEvent | null>(line);
      if (!event?.type) otherLines.push(line);
      else if (event.type === 'warning') warn(event.id, `${this.ssh.target.host}: ${event.text}`);
      else if (event.type === 'start') progress(event.title);
      else if (event.type === 'progress') progress(event.text, event.transfer);
    };
    const argv = ['sh', '-c', CALL, 'sh', now(this.command), ...command];
    const { code, stdout } = await this.ssh
      .exec(argv, { asRoot: true, input, signal, onLine })
      .finally(() => input.end());

    // A job that the login left in the background may print while the command runs.
    const answer = parseJson<RemoteResult>(/\{\n {2}"ok".*\n\}/s.exec(stdout)?.[0] ?? '');
    if (answer && !answer.error) return answer;
    if (!answer?.error) {
      throw new SlipwayError('fleet-no-answer', `Slipway there ended with exit code ${code}, and gave no result.`, {
        evidence: lastLines(otherLines.join('\n')),
        fix: 'Mend what it reports, then run the same command.',
      });
    }
    const failed = answer.findings
      .filter(({ level }) => level === 'fail')
      .map(({ message, fix }) => `${message} ${fix}`);
    const { code: cause, message, evidence = failed.join('\n'), fix } = answer.error;
    throw new SlipwayError(cause, message, { evidence, fix });
  }
}

function digestsIn(output: string): Map<string, string> {
  return new Map([...output.matchAll(/^digest (\w{64}) (.+)$/gm)].map(([, digest = '', path = '']) => [path, digest]));
}

/** The settings with the path of each file replaced. It is absolute, and may follow a name, as in `loki=/values.yaml`. */
function withFiles(given: Overrides, replace: (path: string, label: string) => string): Overrides {
  const replaced = Object.entries(given).map(([key, value]) => {
    if (!FILE_SETTINGS.includes(key) || !value) return [key, value];
    const one = (text: unknown, index = 0): string =>
      String(text).replace(/\/.*/s, (path) => replace(path, `${key}-${index}`));
    return [key, Array.isArray(value) ? value.map(one) : one(value)];
  });
  return Object.fromEntries(replaced);
}
