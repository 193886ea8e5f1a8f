// Saves one snapshot. While the pods are frozen, restic reads only what differs from an earlier snapshot. If a lot has
// changed, a temporary snapshot (the draft) is saved first, while the pods are running.

import { createHash } from 'node:crypto';
import { dirname, join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import * as z from 'zod/mini';
import { codeOf, SlipwayError, toSlipwayError } from '../../engine/errors.ts';
import { log } from '../../engine/log.ts';
import type { Activity } from '../../engine/plan.ts';
import { parseJson } from '../../engine/values.ts';
import { readText, writeAtomically } from '../../host/files.ts';
import { cacheDirectory } from '../../host/paths.ts';
import { beginLiveCopy, type Changes, type CopyTimes, exposeChanges } from '../changes.ts';
import { type Freeze, unsteady, whileFrozen } from '../freeze.ts';
import { pathsOf, type VolumeSet } from '../volumes.ts';
import type { Restic, ResticMessage, ResticRun } from './restic.ts';
import { describeBytes, markFlags, type SnapshotOwner } from './snapshots.ts';

/** Below the 21 s after which a liveness probe with Kubernetes' defaults has failed three times. */
const FREEZE_LIMIT_MS = 20_000;
/** restic reads this much in about half a second. */
const SMALL = { bytes: 64e6, files: 2_000 };
/** If a draft takes longer than this, the datastore's copy is outdated and the volumes may have changed a lot. */
const LONG_DRAFT_MS = 60_000;
const MOST_DRAFTS = 3;
const MOST_ATTEMPTS = 3;
/**
 * restic keeps reading until a few packs are waiting for upload, so with large packs a slow repository does not make
 * the freeze longer.
 */
const PACK_MIB = 128;

/** A snapshot whose unchanged files restic can reuse without reading them. */
interface Base extends CopyTimes {
  id: string;
}
const storedBase = z.object({ id: z.string(), since: z.number(), until: z.number(), mapped: z.array(z.number()) });

export interface SnapshotSource {
  owner: SnapshotOwner;
  withVolumes: boolean;
  findVolumes(): Promise<VolumeSet[]>;
  /** The PVCs whose directories `findVolumes` did not find. */
  lacking: Set<string>;
  /** The file that contains everything except the volumes. It must exist before restic starts. */
  archive: string;
  writeArchive(): Promise<unknown>;
  limitMs?: number;
  /**
   * False for a scheduled backup. Its repository was created with the schedule, so if it is missing, a disk is not
   * mounted or the repository is lost.
   */
  mayInitialise: boolean;
}

export interface SavedSnapshot {
  id: string;
  volumes: VolumeSet[];
  lacking: string[];
  freeze: Freeze;
  bytes?: number;
  addedBytes?: number;
}

export class SnapshotSaver {
  isRepositoryNew = false;
  /** Whether this is the host's first snapshot in this repository, according to its cache. */
  isFirst = false;
  hasDrafted = false;
  /** Whether this run may have saved a snapshot that was partly read from volumes that were changing. */
  mayHaveSavedInconsistent = false;
  private base?: Base;
  private needsDraft = false;

  constructor(
    private readonly restic: Restic,
    private readonly source: SnapshotSource,
    private readonly activity: Activity,
  ) {}

  async save(): Promise<SavedSnapshot> {
    const name = createHash('sha256').update(this.restic.address).digest('hex').slice(0, 16);
    const note = join(cacheDirectory(), 'snapshots', `${name}.json`);
    this.base = storedBase.safeParse(parseJson(await readText(note))).data;
    this.isFirst = !this.base;
    for (let attempts = 0; ; ) {
      try {
        const saved = await this.restic.retryWhileLocked(this.activity, () => this.attempt());
        const { at, mapped } = saved.freeze;
        const made = { id: saved.id, since: at, until: Date.now(), mapped };
        // A snapshot without volumes does not reduce what the next one must read, so the next one must not skip its
        // draft.
        const base = saved.volumes.length > 0 ? made : (this.base ?? { ...made, since: 0, until: 0 });
        await writeAtomically(note, JSON.stringify(base));
        return saved;
      } catch (error) {
        this.activity.signal.throwIfAborted();
        const { code, evidence = '' } = toSlipwayError(error);
        log(`an attempt at the snapshot ended with ${code}`);
        if (code === 'repository-missing' && this.source.mayInitialise && !this.isRepositoryNew)
          await this.initialise();
        else if (this.base && /no matching ID found/.test(evidence)) this.base = undefined;
        else if (code === 'freeze-too-long' && !this.hasDrafted) this.needsDraft = true;
        else if (code !== 'volumes-unsteady' || ++attempts === MOST_ATTEMPTS) throw error;
      }
    }
  }

  private async initialise(): Promise<void> {
    this.base = undefined;
    this.isRepositoryNew = true;
    await this.restic.initialise(this.activity);
  }

  /** Each restic process spends half a second deriving its key, so other work runs in parallel with that. */
  private async attempt(): Promise<SavedSnapshot> {
    const { source, activity } = this;
    let earlierBytes = Number.POSITIVE_INFINITY;
    for (let drafts = 1; ; drafts++) {
      const volumes = await source.findVolumes();
      const { files, bytes, largest } = await exposeChanges(pathsOf(volumes), this.base, activity.signal);
      const isSmall = files <= SMALL.files && bytes <= SMALL.bytes;
      const runs: ResticRun[] = [];
      const start = (isDraft: boolean, flags: string[]): Pass => {
        const pass = this.startPass(volumes, isDraft, flags);
        runs.push(pass.run);
        return pass;
      };
      // A shortened ID makes restic look for the parent in the repository, and not only in its cache.
      const parent = this.base ? [`--parent=${this.base.id.slice(0, 32)}`] : ['--force'];
      try {
        const first = start(this.needsDraft || !isSmall, parent);
        await source.writeArchive();
        activity.progress('Opening the repository');
        await first.run.opened;
        if (!first.isDraft) return await this.finish(first, volumes, largest);

        // restic uses the newest snapshot of these paths as the parent of this pass, and that will be the draft.
        const last = start(false, []);
        const tookMs = await this.draft(first, volumes);
        if (tookMs > LONG_DRAFT_MS && bytes < earlierBytes / 2 && drafts < MOST_DRAFTS) {
          earlierBytes = bytes;
          continue;
        }
        if (tookMs > LONG_DRAFT_MS) await source.writeArchive();
        const changes = await exposeChanges(pathsOf(volumes), this.base, activity.signal);
        await last.run.opened;
        return await this.finish(last, volumes, changes.largest);
      } finally {
        await Promise.all(runs.map((run) => run.stop()));
      }
    }
  }

  private startPass(volumes: VolumeSet[], isDraft: boolean, flags: string[]): Pass {
    const { owner, withVolumes, archive } = this.source;
    const lacking = [...this.source.lacking];
    const own = isDraft ? [] : ['--verbose=2', '--no-scan', `--pack-size=${PACK_MIB}`];
    const args = [
      'backup',
      ...markFlags(owner, { withVolumes, isDraft, isIncomplete: lacking.length > 0 }),
      ...flags,
      ...own,
      archive,
      ...pathsOf(volumes),
    ];
    const pass: Pass = {
      isDraft,
      lacking,
      run: this.restic.start(args, {
        signal: this.activity.signal,
        isGated: true,
        mayBeIncomplete: isDraft,
        onFileError: (text) => pass.onFileError?.(text),
        onLine: (line) => {
          const message = parseJson<ResticMessage | null>(line) ?? {};
          if (message.message_type === 'summary') pass.summary = message;
          else pass.onMessage?.(message);
        },
      }),
    };
    return pass;
  }

  /** Returns the time that it took. */
  private async draft(pass: Pass, volumes: VolumeSet[]): Promise<number> {
    const say = (message: ResticMessage): void =>
      this.activity.progress('Copying the volumes while the pods are running', {
        bytes: message.bytes_done ?? 0,
        total: message.total_bytes,
      });
    say({});
    pass.onMessage = say;
    const begun = await beginLiveCopy(pathsOf(volumes));
    [this.hasDrafted, this.needsDraft] = [true, false];
    pass.run.go();
    await pass.run.ended;
    this.base = { id: snapshotId(pass), ...begun, until: Date.now() };
    return Date.now() - begun.since;
  }

  private async finish(pass: Pass, volumes: VolumeSet[], largest: Changes['largest']): Promise<SavedSnapshot> {
    const { signal, progress } = this.activity;
    const { findVolumes, limitMs = FREEZE_LIMIT_MS } = this.source;
    if (!isDeepStrictEqual(await findVolumes(), volumes)) throw unsteady('A volume was created or deleted');
    progress('Reading the last changes while the pods are frozen');
    // Without a draft the limit is shorter. A long read shows that the estimate was wrong, and the retry then uses a
    // draft.
    const frozen = {
      paths: pathsOf(volumes),
      limitMs: this.hasDrafted ? limitMs : Math.ceil(limitMs / 4),
      reader: pass.run.pid,
      burden:
        largest &&
        `Every changed file is read in full, and the largest is ${JSON.stringify(largest.path)} (${describeBytes(largest.bytes)}).`,
    };
    const freeze = await whileFrozen({ ...frozen, signal }, (deadline, pods) =>
      this.read(pass, volumes, pods > 0 ? Math.max(limitMs, FREEZE_LIMIT_MS) / 4 : undefined, deadline),
    ).catch((error) => {
      this.mayHaveSavedInconsistent ||= codeOf(error) !== 'restic-failed';
      throw error;
    });
    progress('Uploading the last changes');
    await pass.run.ended.catch((error) => {
      throw pass.fileError ?? error;
    });
    const { total_bytes_processed: bytes, data_added_packed: addedBytes } = pass.summary ?? {};
    return { id: snapshotId(pass), volumes, lacking: pass.lacking, freeze, bytes, addedBytes };
  }

  /** Resolves when restic has read everything, which is before the upload finishes. */
  private read(pass: Pass, volumes: VolumeSet[], stallMs: number | undefined, deadline: AbortSignal): Promise<void> {
    deadline.throwIfAborted();
    const { promise, resolve, reject } = Promise.withResolvers<void>();
    // restic reports a directory after everything in it.
    const unread = new Set(
      [dirname(this.source.archive), ...volumes.map(({ directory }) => directory)].map((path) => `${path}/`),
    );
    const stalled = (): void => {
      const message = `The repository ${this.restic.address} stopped accepting data while the pods were frozen. The pods are running again, and no backup was created.`;
      const fix = 'Check its server and the network, then run the same command. A larger --max-freeze waits longer.';
      reject(new SlipwayError('repository-unreachable', message, { fix }));
    };
    const stall = stallMs ? setTimeout(stalled, stallMs) : undefined;
    let bytesDone = 0;
    pass.onMessage = ({ item, bytes_done: bytes = bytesDone }) => {
      if (item || bytes !== bytesDone) stall?.refresh();
      bytesDone = bytes;
      if (item && unread.delete(item) && unread.size === 0) resolve();
    };
    pass.onFileError = (evidence) => {
      const fix = 'Fix the error that restic reported, then run the same command.';
      const message = 'A file could not be read, so no backup was created.';
      pass.fileError ??= new SlipwayError('volume-unreadable', message, { evidence, fix });
      // restic saves a snapshot without that file, unless it is killed first.
      this.mayHaveSavedInconsistent = true;
      reject(pass.fileError);
    };
    deadline.addEventListener('abort', () => reject(deadline.reason), { once: true });
    pass.run.ended.then(resolve, reject);
    pass.run.go();
    return promise.finally(() => {
      pass.onMessage = undefined;
      clearTimeout(stall);
    });
  }
}

/** One run of `restic backup`. */
interface Pass {
  isDraft: boolean;
  lacking: string[];
  run: ResticRun;
  onMessage?(message: ResticMessage): void;
  onFileError?(text: string): void;
  fileError?: SlipwayError;
  summary?: ResticMessage;
}

function snapshotId({ summary }: Pass): string {
  if (summary?.snapshot_id) return summary.snapshot_id;
  throw new SlipwayError('restic-failed', 'restic exited without reporting the ID of the new snapshot.', {
    fix: 'Remove any restic from PATH, so that Slipway uses its own, then run the same command.',
  });
}
