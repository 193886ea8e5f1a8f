// A start of a k3s that is already running is a restart. This file describes it, with the options that caused it.

import { basename } from 'node:path';
import type { Restart, StepDescription } from '../../engine/plan.ts';
import { type Contents, filesAre } from '../../host/files.ts';
import { listed } from '../../preflight/check.ts';
import { areSameOptions } from './drop-in.ts';
import { effectiveOptions, type SourcedOptions } from './in-force.ts';
import { installedRole, type Role } from './layout.ts';
import { readSources } from './option-sources.ts';
import { serviceState } from './service.ts';
import { unappliedFiles } from './unapplied.ts';

const MOST_NAMED = 4;

export const restartOf = (role: Role): Restart => (role === 'server' ? 'api' : 'kubelet');

/** Names the k3s options that `files` would change, or else the files. Call it before they are written. */
export async function pendingChanges(role: Role, files: Contents, signal: AbortSignal): Promise<string[]> {
  if (!installedRole()) return [];
  const [before, after] = [effectiveOptions(readSources(role)), effectiveOptions(readSources(role, files))];
  const only = (options: SourcedOptions, name: string): SourcedOptions =>
    new Map([...options].filter(([each]) => each === name));
  const options = [...new Set([...before.keys(), ...after.keys()])].filter(
    (name) => !areSameOptions(only(before, name), only(after, name)),
  );
  const paths = await unappliedFiles(signal);
  for (const [path, text] of options.length > 0 ? [] : Object.entries(files))
    if (!(await filesAre({ [path]: text }))) paths.push(path);
  return [...options, ...paths.map((path) => basename(path))];
}

/** Returns undefined if k3s is not running. */
export async function describeRestart(
  role: Role,
  changes: string[],
  signal: AbortSignal,
): Promise<StepDescription | undefined> {
  if (!installedRole() || !(await serviceState(role, signal)).active) return undefined;
  const named = changes.length > MOST_NAMED ? [...changes.slice(0, MOST_NAMED - 1), 'more'] : changes;
  return { title: `Restart k3s${named.length > 0 ? ` to apply ${listed(named)}` : ''}`, restarts: restartOf(role) };
}
