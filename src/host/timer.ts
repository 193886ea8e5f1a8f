// A systemd timer that runs a copy of Slipway as root.

import { dirname, join } from 'node:path';
import { SlipwayError } from '../engine/errors.ts';
import { doneIf, type Step, type StepContext } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import { isCopyOf, stampOfCopy } from './copy.ts';
import { exec, run } from './exec.ts';
import { readDirectory } from './facts/directories.ts';
import { thisMachine } from './facts/machine.ts';
import {
  type Contents,
  draftOf,
  exists,
  filesAre,
  namesIn,
  pathsIn,
  placeProgram,
  placeText,
  putFiles,
  readText,
  removeFile,
  removeIfEmpty,
} from './files.ts';
import { ROOT_STATE } from './paths.ts';
import { TIMER_VARIABLE, unitProperties } from './systemd.ts';

const KIND = 'timer';
const UNIT_DIRECTORY = '/etc/systemd/system';
const SAVED_DIRECTORY = join(ROOT_STATE, 'timers');
const MARK = '# Made by Slipway, which replaces this file. Use `systemctl edit` for your own changes.';
/**
 * The copy is stored at the first usable path. Timers do not run the user's own binary, which the user may move or
 * delete.
 */
const PROGRAMS = [join(ROOT_STATE, 'bin/slipway'), '/usr/local/lib/slipway/slipway', '/opt/slipway/slipway'];

export interface Timer {
  /** The name of both units, such as `slipway-backup`. It must start with `slipway-`. */
  name: string;
  description: string;
  /** A value of `OnCalendar`. */
  calendar: string;
  /** Slipway's arguments. Every user can read them. */
  command: string[];
  /** Slipway's arguments for a command that follows each run, even one that was killed. It gets `SERVICE_RESULT`. */
  afterwards?: string[];
  /** Each run is delayed randomly by up to this long, so that hosts do not all start at once. */
  spreadSeconds?: number;
  /** Units that must start before a run. This matters when systemd starts a missed run at boot. */
  after?: string[];
  /**
   * The text of each `savedFile`, by its extension. Only root can read these files, and they are deleted with the
   * timer.
   */
  saved?: Record<string, string>;
}

export const savedFile = (name: string, ending = 'json'): string => join(SAVED_DIRECTORY, `${name}.${ending}`);

/** Lists the saved files that exist, including temporary files from killed runs. */
export async function savedFiles(name: string): Promise<string[]> {
  return (await pathsIn(SAVED_DIRECTORY)).filter((path) => path.startsWith(savedFile(name, ''))).sort();
}

const unitsOf = (name: string): [string, string] => [`${name}.service`, `${name}.timer`];
const unitFile = (unit: string): string => join(UNIT_DIRECTORY, unit);
const isOurUnit = async (unit: string): Promise<boolean> => !!(await readText(unitFile(unit)))?.includes(MARK);

/** This check does not need root. */
export const hasTimer = (name: string): Promise<boolean> => isOurUnit(`${name}.service`);

export const hasSystemd = (): Promise<boolean> => exists('/run/systemd/system');

/** Throws if this timer cannot be created. `instead` is the advice for a host without systemd. */
export async function requireTimerPossible(name: string, instead: string, signal: AbortSignal): Promise<void> {
  if (!(await hasSystemd()))
    throw new SlipwayError('no-systemd', `This host does not run systemd, which the timer ${name} needs.`, {
      fix: instead,
    });
  for (const unit of unitsOf(name)) {
    if (await isOurUnit(unit)) continue;
    const loaded = (await unitProperties(unit, ['FragmentPath'], signal)).FragmentPath;
    for (const path of [unitFile(unit), loaded]) {
      if (!path || !(await exists(path))) continue;
      throw new SlipwayError('timer-name-taken', `This host has a unit ${unit} that Slipway did not create.`, {
        evidence: path,
        fix: 'Rename, remove or unmask that unit, then run the same command.',
      });
    }
  }
}

/**
 * Runs `work` with the PATH that systemd sets for a timer's service. Nothing else in this process may run at the same
 * time.
 */
export async function withTimersPath<T>(signal: AbortSignal, work: () => Promise<T>): Promise<T> {
  const { stdout } = await exec(['systemctl', 'show-environment'], { signal });
  const own = process.env.PATH ?? '';
  process.env.PATH = /^PATH=(\/.*)$/m.exec(stdout)?.[1] ?? own;
  try {
    return await work();
  } finally {
    process.env.PATH = own;
  }
}

/** Creates the timer, or updates it and its copy of Slipway. The step's ID is `timer.NAME`. */
export function timerStep(timer: Timer, title: string): Step {
  const { name, saved = {} } = timer;
  const id = `timer.${name}`;
  const secrets = async (): Promise<Contents> =>
    Object.fromEntries([
      ...(await savedFiles(name)).map((path) => [path, undefined]),
      ...Object.entries(saved).map(([ending, text]) => [savedFile(name, ending), text]),
    ]);
  return {
    id,
    title,
    async inspect({ receipt, signal }) {
      await requireTimerPossible(name, `Run \`slipway ${timer.command.join(' ')}\` from cron instead.`, signal);
      const program = await programPath();
      return doneIf(
        !!receipt.find(KIND, name) &&
          !receipt.isUnfinished(id) &&
          (await filesAre({ ...unitFiles(timer, program), ...(await secrets()) })) &&
          (await isTimerOn(name, signal)) &&
          (await isThisProgram(program, receipt, signal)),
      );
    },
    async apply({ receipt, signal }) {
      await receipt.record({ kind: KIND, id: name, scope: 'cluster' });
      const program = await programPath();
      await updateProgram(program, receipt, signal);
      await putFiles(await secrets());
      for (const [path, text] of Object.entries(unitFiles(timer, program))) await placeText(path, text, 0o644);
      await run(['systemctl', 'enable', '--no-reload', `${name}.timer`], { signal });
      await run(['systemctl', 'daemon-reload'], { signal });
      await run(['systemctl', 'restart', `${name}.timer`], { signal });
    },
  };
}

/** The step's ID is `timer.NAME.remove`. A unit with that name that Slipway did not create is kept. */
export function removeTimerStep(name: string, title: string): Step {
  return {
    id: `timer.${name}.remove`,
    title,
    inspect: async ({ receipt }) => doneIf(!receipt.find(KIND, name) && !(await timersOnHost()).includes(name)),
    apply: (context) => removeTimer(name, context),
  };
}

/**
 * For a run that creates no timer: updates the binary of the other timers, so that it can read what this version
 * stores.
 */
export function refreshTimersStep(receipt: Receipt, without: string): Step | false {
  const step: Step = {
    id: 'timer.program',
    bookkeeping: true,
    title: 'Update the copy of Slipway that the timers run',
    kind: 'change',
    inspect: async ({ signal }) => doneIf(await isThisProgram(await programPath(), receipt, signal)),
    apply: async ({ signal }) => updateProgram(await programPath(), receipt, signal),
  };
  return receipt.made(KIND).some(({ id }) => id !== without) && step;
}

/** Lists the timers in the receipt, and also those found from their files in case the receipt is lost. */
export async function listTimers(receipt: Receipt): Promise<string[]> {
  return [...new Set([...receipt.made(KIND).map(({ id }) => id), ...(await timersOnHost())])].sort();
}

/** Whether the timer is active, and is enabled at boot. */
export async function isTimerOn(name: string, signal: AbortSignal): Promise<boolean> {
  const { ActiveState, UnitFileState } = await unitProperties(
    `${name}.timer`,
    ['ActiveState', 'UnitFileState'],
    signal,
  );
  return ActiveState === 'active' && UnitFileState === 'enabled';
}

async function timersOnHost(): Promise<string[]> {
  const names = (await namesIn(SAVED_DIRECTORY)).flatMap((file) => /^(slipway-[\w-]+)\./.exec(file)?.[1] ?? []);
  for (const unit of await namesIn(UNIT_DIRECTORY)) {
    const name = /^(slipway-[\w-]+)\.(service|timer)$/.exec(unit)?.[1];
    if (name && (await isOurUnit(unit))) names.push(name);
  }
  return names;
}

async function removeTimer(name: string, { receipt, signal }: StepContext): Promise<void> {
  for (const unit of unitsOf(name).reverse()) {
    await removeFile(draftOf(unitFile(unit)));
    if (!(await isOurUnit(unit))) continue;
    // The link is removed here, because systemctl would also remove its directory, which belongs to the system, if it
    // became empty.
    await removeFile(join(UNIT_DIRECTORY, 'timers.target.wants', unit));
    // These commands fail for a unit that was never loaded. `stop` also ends a run that is waiting for the lock.
    for (const verb of ['stop', 'disable', 'reset-failed']) await exec(['systemctl', verb, unit], { signal });
    // This file records the last run. A later timer with the same name would count missed runs from it.
    await removeFile(`/var/lib/systemd/timers/stamp-${unit}`);
    await removeFile(unitFile(unit));
  }
  await exec(['systemctl', 'daemon-reload'], { signal });
  for (const path of await savedFiles(name)) await removeFile(path);
  await removeIfEmpty(SAVED_DIRECTORY);
  if ((await timersOnHost()).length === 0) {
    for (const program of PROGRAMS) {
      for (const path of [program, draftOf(program)]) if (await exists(path)) await removeFile(path);
      await removeIfEmpty(dirname(program));
    }
  }
  await receipt.forget(KIND, name);
}

async function placedProgram(): Promise<string | undefined> {
  for (const program of PROGRAMS) if (await exists(program)) return program;
  return undefined;
}

async function programPath(): Promise<string> {
  const isUsable = (program: string): boolean => {
    const { options, obstacle, openToOthers } = readDirectory(thisMachine(), dirname(program));
    return !options.includes('ro') && !options.includes('noexec') && !obstacle && !openToOthers;
  };
  const program = (await placedProgram()) ?? PROGRAMS.find(isUsable);
  if (program) return program;
  throw new SlipwayError('timer-no-directory', 'No directory is suitable for the copy of Slipway that a timer runs.', {
    evidence: `Each of these is read-only, mounted noexec, or writable by users other than root: ${PROGRAMS.map(dirname).join(', ')}`,
    fix: 'Correct one of them, then run the same command.',
  });
}

function isThisProgram(program: string, receipt: Receipt, signal: AbortSignal): Promise<boolean> {
  const stamps = receipt.made(KIND).map(({ details }) => details?.copyStamp);
  return isCopyOf(process.execPath, program, stamps, signal);
}

async function updateProgram(program: string, receipt: Receipt, signal: AbortSignal): Promise<void> {
  if (!(await isThisProgram(program, receipt, signal))) await placeProgram(process.execPath, program);
  const copyStamp = await stampOfCopy(process.execPath, program).catch(() => undefined);
  const [timer] = receipt.made(KIND);
  if (timer && copyStamp) await receipt.record({ ...timer, details: { copyStamp } });
}

/** Quotes one argument of `ExecStart`, so that systemd expands nothing in it. */
function unitWord(word: string): string {
  if (/^[\w@+:,./=-]+$/.test(word)) return word;
  return JSON.stringify(word).replace(/[%$]/g, '$&$&');
}

function unitFiles(timer: Timer, program: string): Record<string, string> {
  const { name, description, calendar, command, afterwards, spreadSeconds, after = [] } = timer;
  // The command uses env, because SELinux lets systemd execute only files that are labelled as executables.
  const slipway = (words: string[]): string => ['/usr/bin/env', program, ...words].map(unitWord).join(' ');
  const text = (...lines: (string | undefined)[]): string =>
    `${[MARK, '[Unit]', `Description=${description}`, ...lines].filter(Boolean).join('\n')}\n`;
  const [service, timerUnit] = unitsOf(name);
  return {
    [unitFile(service)]: text(
      'Wants=network-online.target',
      `After=${['network-online.target', ...after].join(' ')}`,
      `RequiresMountsFor=${dirname(program)}`,
      '[Service]',
      'Type=oneshot',
      // Setting User makes systemd set HOME, which ssh and other tools need.
      'User=root',
      `Environment=${TIMER_VARIABLE}=${name}`,
      `ExecStart=${slipway(command)}`,
      afterwards && `ExecStopPost=${slipway(afterwards)}`,
      // Without a timeout, a run that hangs would block all later runs.
      'TimeoutStartSec=1d',
      `SyslogIdentifier=${name}`,
    ),
    [unitFile(timerUnit)]: text(
      '[Timer]',
      `OnCalendar=${calendar}`,
      'AccuracySec=1s',
      spreadSeconds ? `RandomizedDelaySec=${spreadSeconds}` : undefined,
      'Persistent=true',
      '[Install]',
      'WantedBy=timers.target',
    ),
  };
}
