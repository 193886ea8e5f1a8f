// Computes Slipway's drop-in from the user's own k3s options, and reports which of their values it overrides.

import { resolve } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { type Finding, fail, pass, warn } from '../../engine/findings.ts';
import {
  effectiveOptions,
  isAdditive,
  isBeforeDropIn,
  isOn,
  isSlipways,
  itemsOf,
  type OptionValue,
  optionText,
  type SourcedOptions,
  secretIn,
  withoutSlipway,
} from './in-force.ts';
import { DROP_IN, DROP_IN_DIRECTORY } from './layout.ts';
import { isSameNetwork } from './network-options.ts';
import { isK3sOption, type OptionLine, type OptionSources } from './option-sources.ts';

export type K3sConfig = Record<string, unknown>;

export interface Wishes {
  /** The options that the settings require. They equal the user's options unless a flag or the live cluster differs. */
  demanded: K3sConfig;
  distroConfig: OptionLine[];
  /** The options that apply only if the user has not set them. */
  defaults: K3sConfig;
}

/** Changing one of these would orphan the node, its pods or its data. */
export const FIXED_OPTIONS = {
  dataDir: 'data-dir',
  nodeName: 'node-name',
  podCidr: 'cluster-cidr',
  serviceCidr: 'service-cidr',
} as const;
export const FIXED_SETTINGS = Object.keys(FIXED_OPTIONS) as (keyof typeof FIXED_OPTIONS)[];
const IDENTITY = [...Object.values(FIXED_OPTIONS), 'node-ip'];

/** A cluster's volumes, images, pods and other nodes depend on these defaults once it runs. */
const LASTING = ['default-local-storage-path', 'snapshotter', 'cluster-dns', 'flannel-backend', 'flannel-iface'];

const textsOf = (name: string, value: unknown): string[] => itemsOf(name, [value ?? []].flat().map(String));

/**
 * Two items with the same identity conflict. k3s rejects conflicting taints. For other options it uses the later item.
 */
export function identityOf(name: string, item: string): string {
  if (name === 'node-taint') return item.replace(/=[^:]*/, '');
  const bare = item.replace(/^--/, '');
  // Kubernetes merges the feature gates of several such arguments.
  return bare.startsWith('feature-gates=') ? bare.replace(/=(true|false)$/, '') : bare.replace(/=.*/s, '');
}

function isSame(name: string, one: string | undefined, other: string | undefined): boolean {
  if (/-(ip|cidr|dns)$/.test(name)) return isSameNetwork(one, other);
  if (name === 'data-dir' && one && other) return resolve('/', one) === resolve('/', other);
  return name === 'node-name' ? one?.toLowerCase() === other?.toLowerCase() : one === other;
}

export function decideDropIn(wishes: Wishes, sources: OptionSources, isInstalled: boolean): K3sConfig {
  const { demanded, distroConfig, defaults } = wishes;
  const own = withoutSlipway(sources);
  const [theirs, present] = [effectiveOptions(own), effectiveOptions(sources)];
  const config: K3sConfig = {};
  for (const name of new Set([...Object.keys({ ...demanded, ...defaults }), ...distroConfig.map(({ name }) => name)])) {
    if (isAdditive(name)) {
      Object.assign(config, decideList(name, wishes, own));
      continue;
    }
    const given = distroConfig.findLast((line) => line.name === name)?.values;
    const insisted = demanded[name] ?? (given?.length === 1 ? given[0] : given);
    const value = insisted ?? defaults[name];
    const [text, theirText] = [textsOf(name, value).join(), optionText(theirs, name)];
    const lasts =
      isInstalled &&
      LASTING.includes(name) &&
      present.get(name)?.at(-1)?.source === DROP_IN &&
      optionText(present, name) === text;
    if (value === undefined || isSame(name, text, theirText)) continue;
    if (theirText === undefined || insisted !== undefined || lasts)
      config[[...own.files, ...own.flags].find((line) => line.name === name)?.spelling ?? name] = value;
  }
  return config;
}

/** Writes a list as `key+`, which appends to the user's list, unless one of the user's taints must be removed. */
function decideList(name: string, { demanded, distroConfig, defaults }: Wishes, own: OptionSources): K3sConfig {
  const identity = (item: string): string => identityOf(name, item);
  const has = (list: string[], item: string): boolean => list.some((each) => identity(each) === identity(item));
  const valuesOf = (sources: OptionSources): string[] =>
    (effectiveOptions(sources).get(name) ?? []).map(({ value }) => value);
  const theirs = valuesOf(own);
  const flagged = textsOf(name, demanded[name]);
  const given = distroConfig.flatMap((line) => (line.name === name ? itemsOf(name, line.values) : []));
  const insisted = [...flagged, ...given.filter((item) => !has(flagged, item))];
  const usual = textsOf(name, defaults[name]).filter((item) => !has([...theirs, ...insisted], item));
  let added = [...new Set([...insisted, ...usual])].filter((item) => !theirs.includes(item));
  if (name === 'node-taint') {
    const files = own.files.filter(({ source }) => isBeforeDropIn(source, own));
    const earlier = valuesOf({ ...own, files, flags: [] });
    const later = valuesOf({ ...own, files: own.files.filter((line) => !files.includes(line)) });
    // The drop-in cannot override anything that k3s reads after it.
    added = added.filter((item, index) => !has(later, item) && !has(added.slice(index + 1), item));
    const staying = earlier.filter((item) => !has(added, item));
    if (staying.length < earlier.length) return { [name]: [...staying, ...added] };
  }
  return added.length > 0 ? { [`${name}+`]: added } : {};
}

/** Whether k3s would behave the same with both sets of options. */
export function areSameOptions(one: SourcedOptions, other: SourcedOptions): boolean {
  // Order matters only among conflicting items. A duplicate matters only for a taint, because k3s rejects it.
  const listed = (name: string, items: OptionValue[]): unknown => {
    const lastFirst = items.map(({ value }) => value).reverse();
    return Map.groupBy(name === 'node-taint' ? lastFirst : new Set(lastFirst), (item) => identityOf(name, item));
  };
  const outline = (options: SourcedOptions): unknown =>
    new Map(
      [...options].map(([name, items]) => [name, isAdditive(name) ? listed(name, items) : optionText(options, name)]),
    );
  return isDeepStrictEqual(outline(one), outline(other));
}

function shown(name: string, items: OptionValue[] = []): string {
  const hide = ({ value }: OptionValue): string => value.replace(secretIn(name, value) ?? /$^/, '[redacted]');
  return items.map(hide).join() || 'none';
}

const idOf = (name: string): string => `k3s.option.${name}`;

function howToApply(name: string): string {
  if (name in FLAGS) return `To use your value, ${FLAGS[name]}.`;
  if (Object.values<string>(FIXED_OPTIONS).includes(name) || LASTING.includes(name))
    return `Slipway keeps this option once a cluster runs with it. To change it anyway, remove that key from ${DROP_IN}, restart k3s, and run \`slipway install\`.`;
  return 'To use your value, remove the other value from --distro-config if it is there, and run `slipway install`.';
}

const FLAGS: Record<string, string> = {
  'node-ip': 'pass it to --node-ip',
  'flannel-iface': "pass that interface's address to --node-ip, on every node",
  'node-external-ip': 'pass --unset node-external-ip',
  'node-label': 'change --node-label, or pass --unset node-label',
  'node-taint': 'change --node-taint, or pass --unset node-taint',
  'private-registry': 'run `slipway install` after each edit of your file, which merges it into the generated file',
  server: 'pass it to --server when you join',
  'token-file': 'pass it to --join-token-file when you join',
};

/** Returns a warning for each value in `theirs` that is overridden in `final`. */
export function overruledFindings(theirs: SourcedOptions, final: SourcedOptions, fix = howToApply): Finding[] {
  const findings = [...theirs].flatMap(([name, items]) => {
    const now = final.get(name) ?? [];
    const rivalsOf = ({ value }: OptionValue): OptionValue[] =>
      now.filter((each) => identityOf(name, each.value) === identityOf(name, value));
    const isLost = (item: OptionValue): boolean => {
      const last = rivalsOf(item).at(-1);
      return !last || !items.some(({ value }) => value === last.value);
    };
    const isKept = isSame(name, optionText(theirs, name), optionText(final, name));
    const lost = isAdditive(name) ? items.filter(isLost) : isKept ? [] : items;
    if (lost.length === 0) return [];
    const instead = isAdditive(name) ? lost.flatMap((item) => rivalsOf(item).slice(-1)) : now;
    const by = (instead[0] ?? now[0])?.source ?? DROP_IN;
    const message = `${name} is ${shown(name, lost)} in ${lost.at(-1)?.source}, and ${by} overrides it with ${shown(name, instead)}.`;
    return warn(idOf(name), message, fix(name));
  });
  const [token, file] = [theirs.get('token')?.at(-1), final.get('token-file')?.at(-1)];
  if (!token || !file || !isSlipways(file.source)) return findings;
  const message = `The token in ${token.source} is not used, since the join token in ${file.value} takes precedence.`;
  return [...findings, warn(idOf('token'), message)];
}

export interface DropInChange {
  wishes: Wishes;
  /** The user's options: `decided` includes --distro-config, and `theirs` does not. */
  decided: SourcedOptions;
  theirs: SourcedOptions;
  present: SourcedOptions;
  final: SourcedOptions;
}

/** Reports every conflict between the user's values and Slipway's. */
export function changeFindings({ wishes, decided, theirs, present, final }: DropInChange): Finding[] {
  const overruled = [...overruledFindings(theirs, final), ...overruledFindings(decided, final)].filter(
    ({ message }, index, all) => all.findIndex((each) => each.message === message) === index,
  );
  const released = [...theirs].flatMap(([name, items]) => {
    const wasOverruled = present.get(name)?.at(-1)?.source === DROP_IN && !isAdditive(name);
    const text = optionText(theirs, name);
    if (!wasOverruled || isSame(name, text, optionText(present, name)) || text !== optionText(final, name)) return [];
    const message = `${name} becomes ${shown(name, items)}, as set in ${items.at(-1)?.source}. Until now Slipway overrode that value with ${shown(name, present.get(name))}.`;
    return warn(idOf(name), message);
  });
  const kept = [...theirs.keys()].filter((name) => isK3sOption(name) && !overruled.some(({ id }) => id === idOf(name)));
  const grown = kept.filter((name) => (final.get(name)?.length ?? 0) > (theirs.get(name)?.length ?? 0));
  const adds = grown.length > 0 ? ` Slipway adds to ${grown.join(', ')}.` : '';
  return [
    ...(kept.length > 0 ? [pass('k3s.options', `k3s keeps your own ${kept.join(', ')}.${adds}`)] : []),
    ...overruled,
    ...released,
    ...ineffectiveFindings(wishes, final),
  ];
}

const EMPTIED = `an empty value in a later file of ${DROP_IN_DIRECTORY}`;

/** Reports settings that cannot take effect, because a later file or the service's command line takes precedence. */
function ineffectiveFindings({ demanded }: Wishes, final: SourcedOptions): Finding[] {
  return Object.entries(demanded).flatMap(([name, value]) => {
    const [wanted, now = []] = [textsOf(name, value), final.get(name)];
    const counts = (item: string): boolean =>
      now.findLast((each) => identityOf(name, each.value) === identityOf(name, item))?.value === item;
    const missing = isAdditive(name) ? wanted.filter((item) => !counts(item)) : wanted;
    const isMet = value === true ? isOn(final, name) : isSame(name, wanted.join(), optionText(final, name));
    const source = now.length > 0 ? now.findLast((each) => !isSlipways(each.source))?.source : EMPTIED;
    if (missing.length === 0 || isMet || !source) return [];
    const message = `Slipway needs ${name} to have ${missing.join()}, but ${source} takes precedence over Slipway's drop-in, and k3s gets ${shown(name, now)}.`;
    const fix = isAdditive(name)
      ? `Remove the conflicting value from that file, and write the key there as \`${name}+\`.`
      : 'Remove the key from that file, or set the same value in both places.';
    return (IDENTITY.includes(name) ? fail : warn)(idOf(name), message, fix);
  });
}
