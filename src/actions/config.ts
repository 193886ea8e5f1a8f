// `config`: shows the settings that an install would use, and the source of each.

import { isDeepStrictEqual } from 'node:util';
import { VERSION_SETTINGS } from '../distros/complete.ts';
import { listRecords } from '../distros/records.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { codeOf, messageOf } from '../engine/errors.ts';
import { type Overrides, resolveSettings, type SettingSources } from '../settings/resolve.ts';
import { defaultOf, nameOf, typedAs } from '../settings/setting.ts';
import { JOIN_SETTINGS } from '../settings/table/cluster.ts';
import { RUN_SETTINGS } from '../settings/table/run.ts';
import { INSTALLATION, keysOf, SETTINGS, type SettingKey, type Settings } from '../settings/table.ts';
import { WHY_ROOT } from '../target/host-agent.ts';
import { isAboutHostAgent, locate } from '../target/known.ts';
import { openTarget } from '../target/open.ts';
import { describeHost, describeTarget } from '../target/target.ts';
import type { Report } from './action.ts';

const HIDDEN = '[redacted]';

interface Configured {
  /** The cluster or agent that the settings belong to. */
  owner?: string;
  settings: Settings;
  previous: Overrides;
}

interface ConfigEntry {
  /** Null if the setting is not set. */
  value: unknown;
  source: 'flag' | 'variable' | 'file' | 'remembered' | 'detected' | 'default';
  /** The name of the flag, variable or file. */
  from?: string;
  /** The value that is in effect until the next install, if it differs. */
  inForce?: unknown;
}

export async function run(given: Caller): Promise<Report> {
  const caller = withoutLocks(given);
  const configured = await readConfigured(caller);
  const { owner, settings } = configured;
  const versionKey = VERSION_SETTINGS[settings.clusterType as keyof typeof VERSION_SETTINGS];
  const sources = { kubernetesVersion: caller.sources[versionKey], ...caller.sources };
  const entries = [...new Set([...INSTALLATION, ...keysOf(JOIN_SETTINGS)])]
    .filter((key) => !(key in RUN_SETTINGS) || sources[key])
    .map((key) => ({ key, name: nameOf(key, SETTINGS[key]), entry: entryOf(key, configured, sources) }));
  // A setting without a flag applies to only one distribution or tool, so it is hidden while it has its default value.
  const rows = entries
    .filter(({ key, entry }) => SETTINGS[key].flag !== false || entry.source !== 'default')
    .map(({ key, name, entry }) => [name, entry.source, describeEntry(key, entry)]);
  return {
    settings,
    json: { target: owner, config: Object.fromEntries(entries.map(({ name, entry }) => [name, entry])) },
    text: [
      owner
        ? `The settings of ${owner}:\n`
        : 'Slipway has no record of a cluster here. An install would use these settings:\n',
      { table: [['SETTING', 'SOURCE', 'VALUE'], ...rows] },
    ],
  };
}

async function readConfigured(caller: Caller): Promise<Configured> {
  const from = (previous: Overrides, owner?: string): Configured => ({
    owner,
    previous,
    settings: resolveSettings(caller.overrides, previous),
  });
  if (await isAboutHostAgent(caller)) {
    await caller.requireRoot(WHY_ROOT);
    const { readHostAgent } = await import('../agent/runtimes/host.ts');
    return from((await readHostAgent(caller.signal)).previous, `the agent on ${describeHost()}`);
  }
  const ref = await locate(caller.settings);
  if (!ref) return from({});
  const warn = (cause: unknown): void =>
    caller.warn('config.unread', `${messageOf(cause)} Only the settings that are saved on this host are shown.`);
  try {
    const target = await openTarget(caller, ref);
    if (target.apiError) warn(target.apiError);
    return { ...target, owner: describeTarget(target) };
  } catch (error) {
    const isDown = ['cluster-unreachable', 'runtime-unreachable'].includes(codeOf(error) ?? '');
    const record = (await listRecords()).find(({ cluster }) => cluster.type === ref.type && cluster.name === ref.name);
    if (!isDown || !record) throw error;
    warn(error);
    return from(record.settings, `the ${ref.type} cluster ${ref.context ?? ref.name}`);
  }
}

function entryOf(key: SettingKey, { settings, previous }: Configured, sources: SettingSources): ConfigEntry {
  const setting = SETTINGS[key];
  const [value, before] = [setting.secret ? (settings[key] ?? previous[key]) : settings[key], previous[key]];
  const shown = (each: unknown): unknown => (each === undefined ? null : setting.secret ? HIDDEN : each);
  const isSame = isDeepStrictEqual(value, before);
  // A receipt also stores default values, so the default is checked first.
  const source = isDeepStrictEqual(value, defaultOf(setting)) ? 'default' : isSame ? 'remembered' : 'detected';
  return {
    value: shown(value),
    source,
    ...sources[key],
    ...(before !== undefined && !isSame && { inForce: shown(before) }),
  };
}

function describeEntry(key: SettingKey, { value, from, inForce }: ConfigEntry): string {
  const setting = SETTINGS[key];
  const textOf = (each: unknown): string =>
    [each ?? []]
      .flat()
      .map((item) => typedAs(setting, item))
      .join(', ');
  const notes = [
    from,
    !textOf(value) && setting.otherwise?.replaceAll('`', ''),
    inForce !== undefined && `currently: ${setting.secret ? 'a different value' : textOf(inForce)}`,
  ].filter(Boolean);
  return `${textOf(value) || '-'}${notes.length > 0 ? ` (${notes.join('; ')})` : ''}`;
}
