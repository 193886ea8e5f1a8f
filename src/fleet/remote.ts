import { createReadStream } from 'node:fs';
import { stat } from 'node:fs/promises';
import { basename, dirname, join, relative } from 'node:path';
import { PassThrough } from 'node:stream';
import pRetry from 'p-retry';
import { cachePath } from '../download/cache.ts';
import { withTimeout } from '../engine/async.ts';
import { codeOf, SlipwayError } from '../engine/errors.ts';
import type { Finding } from '../engine/findings.ts';
import { type Activity, type RunEvent, type StepResult, worthListing } from '../engine/plan.ts';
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

/** The path of the binary on a host whose /usr is read-only. k3s uses the same directory. */
const OTHER_COMMAND = '/opt/bin/slipway';
const READ_ONLY_SCRIPT = '[ ! -d /usr/local/bin ] || [ -w /usr/local/bin ] || echo read-only';
/**
 * Files are staged here until the host is changed. It is next to the binary, because temporary directories may be
 * noexec.
 */
const stageFor = (command: string): string => join(dirname(command), '.slipway-fleet');
const FILES = `${ROOT_STATE}/fleet`;
/** These settings refer to files on this machine, which must be copied to the hosts. */
const FILE_SETTINGS = ['caFile', 'distroConfig', 'componentValues', 'bundle'];
const WHILE_BUSY = { retries: Number.POSITIVE_INFINITY, factor: 1, minTimeout: 1_000, maxRetryTime: 120_000 };
const CLEAN_UP_MS = 15_000;
const PROGRESS_EVERY_MS = 200;

/**
 * The arguments are the path, the digest, the mode and the decompression command. The file is renamed only after it is
 * verified.
 */
const RECEIVE = `draft=$1.part.$$; trap 'rm -f "$draft"' EXIT; trap 'exit 1' HUP INT TERM PIPE
mkdir -p "\${1%/*}"; umask 077
$4 >"$draft"
[ "$(sha256sum <"$draft" | cut -c1-64)" = "$2" ] || { echo "$1 was corrupted in transfer" >&2; exit 1; }
chmod "$3" "$draft"; mv -f "$draft" "$1"`;

/** Prints the digests of those of its arguments that exist, for `digestsIn`. */
const DIGESTS_SCRIPT = 'for file; do [ ! -f "$file" ] || echo "digest $(sha256sum <"$file" | cut -c1-64) $file"; done';

/**
 * Runs Slipway with settings from the first line of standard input, so that no secret appears on a command line. If
 * that input closes, the controlling machine has disconnected, and Slipway is interrupted as by Ctrl-C.
 */
const CALL = `program=$1; shift; file=$(mktemp) || exit
IFS= read -r line; printf %s "$line" >"$file"; exec 3<&0
SLIPWAY_PROGRESS=json "$program" --handoff "$file" "$@" </dev/null 3<&- & pid=$!
{ read -r line <&3; kill "$pid"; } >/dev/null 2>&1 & watcher=$!
wait "$pid"; status=$?; kill "$watcher" 2>/dev/null; rm -f "$file"; exit "$status"`;

/** The script refuses to replace a different binary that has the same name. */
const activation = (
  command: string,
): string => `if [ -e ${stageFor(command)}/slipway ] && [ -e ${command} ] && ! grep -q ${OWN_MARK} ${command}; then
  echo '${command} is not a Slipway binary: move it to another path' >&2; exit 1
fi
while [ $# -gt 0 ]; do mkdir -p "\${2%/*}"; mv -f "$1" "$2"; shift 2; done; ${removeCommand(stageFor(command), 'reserved').join(' ')}`;

/** What a command printed with --json. */
export interface RemoteResult {
  steps: StepResult[];
  findings: Finding[];
  error?: { code: string; message: string; evidence?: string; fix: string };
  [field: string]: unknown;
}

/**
 * What Slipway on a host reports about that host. It is plain data, so the whole fleet is checked and planned in one
 * place.
 */
export interface HostInspection {
  slipway: string;
  facts: HostFacts;
  probes: Probes;
  /** The host's current settings, or else the settings that would be restored with kept data. */
  held: Overrides;
  /** Whether the host has any part of k3s, or a Slipway receipt for k3s. */
  hasK3s: boolean;
  /** The hash of the CA of the cluster that it belongs to, if it belongs to one. */
  cluster?: string;
  /** A k3s whose certificates have expired counts as stopped, since it too has to be started. */
  running: boolean;
  /** Its certificates have expired, so a worker needs a token again. */
  expired?: boolean;
  /** Whether an uninstall has kept data there for the next install. */
  hasKept: boolean;
  /** The taints that the user's own k3s configuration on the host sets for a new node. */
  taints?: string[];
  /** The API port of a server, from the same configuration. */
  apiPort?: number;
  /** The address of the repository to which it has backups scheduled. */
  backsUpTo?: string;
}

/**
 * Runs Slipway as root on another host. Before `activate`, the only change on the host is a directory that `close`
 * removes.
 */
export class RemoteSlipway {
  /** How far its clock is ahead of this machine's. */
  clockAheadMs = 0;
  private command = SYSTEM_COMMAND;
  /** The destination of each file on the host, by its local path. */
  private readonly homes = new Map<string, string>();
  /** The staging path of each file, by its destination. */
  private readonly staged = new Map<string, string>();

  constructor(
    readonly ssh: SshHost,
    private readonly environment: Record<string, string>,
  ) {}

  get hasStagedFiles(): boolean {
    return this.staged.size > 0;
  }

  /** Uploads the binary and the files that the settings refer to, unless the host already has them. */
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
      fix: 'Update Slipway here, or set SLIPWAY_RELEASE_URL to the URL from which this version can be downloaded.',
    });
  }

  /** Moves the staged files to their destinations. */
  async activate(signal: AbortSignal): Promise<void> {
    if (!this.hasStagedFiles) return;
    const moves = [...this.staged].flatMap(([home, staged]) => [staged, home]);
    await this.ssh.run(['sh', '-ec', activation(this.command), 'sh', ...moves], { asRoot: true, signal });
    this.staged.clear();
  }

  /** Copies downloads into the host's cache under their upstream URLs, so that the host does not download them. */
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

  /**
   * Runs one command, and rethrows its error here. It waits for any process that a killed fleet run left on the host.
   */
  call(command: string[], given: Overrides, activity: Activity, variables = {}): Promise<RemoteResult> {
    return pRetry(() => this.callOnce(command, given, activity, variables), {
      ...WHILE_BUSY,
      signal: activity.signal,
      shouldRetry({ error }) {
        if (codeOf(error) !== 'already-running') return false;
        activity.progress('Waiting for another slipway process on this host to exit');
        return true;
      },
    });
  }

  /** Removes k3s from the host, and verifies that it was removed. */
  async removeK3s(command: string[], given: Overrides, activity: Activity): Promise<void> {
    await this.call(command, { ...given, clusterType: 'k3s', force: true, uninstallCluster: true }, activity);
    if ((await this.inspect({}, activity)).facts.k3sRole) {
      throw new SlipwayError('not-removed', 'k3s on that host was not installed by Slipway, so it was not removed.', {
        fix: 'To remove it, run its own uninstall script.',
      });
    }
    // With kept data, the kept settings may refer to the uploaded files.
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

    // A background job from the login scripts may print while the command runs.
    const answer = parseJson<RemoteResult>(/\{\n {2}"ok".*\n\}/s.exec(stdout)?.[0] ?? '');
    if (answer && !answer.error) return answer;
    if (!answer?.error) {
      throw new SlipwayError(
        'fleet-no-answer',
        `Slipway on that host exited with code ${code}, and returned no result.`,
        {
          evidence: lastLines(otherLines.join('\n')),
          fix: 'Fix the error above, then run the same command.',
        },
      );
    }
    const failed = answer.findings
      .filter(({ level }) => level === 'fail')
      .map(({ message, fix }) => `${message} ${fix}`);
    const { code: cause, message, evidence = failed.join('\n'), fix } = answer.error;
    throw new SlipwayError(cause, message, { evidence, fix });
  }
}

/** The plan in the result of a remote dry run. A fleet skips a host whose plan is empty, so records count too. */
export function plannedTitles(steps: StepResult[]): string[] {
  const listed = worthListing(steps);
  const planned = listed.length > 0 ? listed : steps.filter(({ outcome }) => outcome === 'planned');
  return planned.map(({ title, conditional }) => (conditional ? `${title}, if needed` : title));
}

function digestsIn(output: string): Map<string, string> {
  return new Map([...output.matchAll(/^digest (\w{64}) (.+)$/gm)].map(([, digest = '', path = '']) => [path, digest]));
}

/** Replaces each file path in the settings. A path is absolute, and may follow a name, as in `loki=/values.yaml`. */
function withFiles(given: Overrides, replace: (path: string, label: string) => string): Overrides {
  const replaced = Object.entries(given).map(([key, value]) => {
    if (!FILE_SETTINGS.includes(key) || !value) return [key, value];
    const one = (text: unknown, index = 0): string =>
      String(text).replace(/\/.*/s, (path) => replace(path, `${key}-${index}`));
    return [key, Array.isArray(value) ? value.map(one) : one(value)];
  });
  return Object.fromEntries(replaced);
}
