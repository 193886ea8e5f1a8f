// A point-in-time copy of the volumes. They are copied while the pods run, and the copy is updated while the pods are
// frozen.

import { renameSync } from 'node:fs';
import { appendFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { codeOf } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { commandFailed, commandLine, exec } from '../host/exec.ts';
import { makeDirectory } from '../host/files.ts';
import { beginLiveCopy, bytesOfPath, changeTest, lstatIfPresent, pacer, rawNamesIn, rawPath, walk } from './changes.ts';
import { type Freeze, whileFrozen } from './freeze.ts';
import { findTar, pathsOf, type VolumeSet } from './volumes.ts';

const ATTEMPTS = 3;
/** tar's messages about a file that changes while it is read. The update during the freeze copies such files again. */
const OF_A_CHANGE =
  /changed as we read|removed before we read|shrank by|No such file or directory|socket ignored|Exiting with failure/;

interface VolumeCopy extends VolumeSet {
  /** The directory that contains the copies of the entries. */
  copy: string;
}

/** `find` is called again before the freeze, because a volume may have been created or deleted in the meantime. */
export async function copyVolumes(
  find: () => Promise<VolumeSet[]>,
  { staging, limitMs }: { staging: string; limitMs?: number },
  { signal, progress }: Activity,
): Promise<{ copies: VolumeCopy[]; freeze: Freeze }> {
  const roots: string[] = [];
  const place = async (set: VolumeSet): Promise<VolumeCopy> => {
    if (!roots.includes(set.directory)) roots.push(set.directory);
    const copy = join(staging, `copy-${roots.indexOf(set.directory)}`);
    await makeDirectory(copy, { mode: 0o700 });
    return { ...set, copy };
  };
  const tar = await findTar(signal);
  const list = join(staging, 'names');
  const transfer = async (
    { directory, copy }: VolumeCopy,
    names: string[],
    flags: string[],
    until: AbortSignal,
  ): Promise<void> => {
    if (names.length === 0) return;
    await writeFile(list, bytesOfPath(names.map((name) => `.${name}${tar.separator}`).join('')));
    const reading = [...tar.argv, '-c', '-f', '-', '-C', directory, ...flags, ...tar.namesIn(list)];
    const writing = [...tar.argv, '-x', '-p', '-f', '-', '-C', copy];
    // A pipeline returns only the exit code of its last command, so the errors of the reading tar go to standard
    // output.
    const script = `{ { ${commandLine(reading)} 2>&3 || echo "tar ended with $?" >&3; } | ${commandLine(writing)}; } 3>&1`;
    const { code, stdout, stderr } = await exec(['sh', '-c', script], { signal: until, env: { LC_ALL: 'C' } });
    if (code !== 0) {
      // tar may report a full disk only as a short write. Writing again makes the system report the real error.
      await appendFile(list, Buffer.alloc(64 * 1024));
      throw commandFailed(writing, { code, stdout, stderr });
    }
    const faults = stdout.split('\n').filter((line) => line && !OF_A_CHANGE.test(line) && !/ with [12]$/.test(line));
    if (faults.length > 0) throw commandFailed(reading, { code: 2, stdout: faults.join('\n'), stderr: '' });
  };

  const sets = await find();
  const mayDiffer = changeTest(await beginLiveCopy(pathsOf(sets)));
  // Inodes are recorded because two directories can swap names without changing the timestamp of any file in them.
  const directories = new Map<string, number>();
  await walk(pathsOf(sets), signal, (raw, status) => status.isDirectory() && directories.set(raw, status.ino));
  for (const set of sets) {
    progress(`Copying ${set.directory} while the pods are running`);
    await transfer(
      await place(set),
      set.entries.map((entry) => `/${rawPath(entry)}`),
      [],
      signal,
    );
  }

  const outdated = join(staging, 'outdated');
  await makeDirectory(outdated, { mode: 0o700 });
  let dropped = 0;
  // Outdated entries are renamed instead of deleted, because a rename is fast however large the directory is.
  const drop = (raw: string): void => renameSync(bytesOfPath(raw), join(outdated, `${dropped++}`));
  const correct = async (volumes: VolumeCopy, until: AbortSignal): Promise<void> => {
    const [from, to] = [rawPath(volumes.directory), rawPath(volumes.copy)];
    const pace = pacer(until);
    const names: string[] = [];
    /** Returns true if it changed the copy of the directory, whose own timestamp must then be set again. */
    const compareAll = async (directory: string, children: string[]): Promise<boolean> => {
      const before = [names.length, dropped].join();
      const present = new Set(children);
      for (const name of rawNamesIn(to + directory)) if (!present.has(name)) drop(`${to}${directory}/${name}`);
      for (const name of children) await compare(`${directory}/${name}`);
      return before !== [names.length, dropped].join();
    };
    const compare = async (name: string): Promise<void> => {
      await pace();
      const [live, copied] = [lstatIfPresent(from + name), lstatIfPresent(to + name)];
      if (!live) return;
      const isKept = live.isDirectory()
        ? copied?.isDirectory() && directories.get(from + name) === live.ino
        : copied?.mode === live.mode && copied.size === live.size && !mayDiffer(live);
      if (copied && !isKept) drop(to + name);
      const hasChanges = live.isDirectory() && (await compareAll(name, rawNamesIn(from + name)));
      if (!live.isSocket() && (!isKept || hasChanges || mayDiffer(live))) names.push(name);
    };
    await compareAll('', volumes.entries.map(rawPath));
    await transfer(volumes, names, ['--no-recursion'], until);
  };

  for (let attempt = 1; ; attempt++) {
    const copies = await Promise.all((await find()).map(place));
    progress('Copying the last changes while the pods are frozen');
    try {
      const freeze = await whileFrozen({ paths: pathsOf(copies), limitMs, signal }, async (frozen) => {
        for (const volumes of copies) await correct(volumes, frozen);
      });
      return { copies, freeze };
    } catch (error) {
      if (codeOf(error) !== 'volumes-unsteady' || attempt === ATTEMPTS) throw error;
    }
  }
}
