// Computes the options that k3s runs with, by k3s's own precedence rules, and the source of each value.

import { isIPv6 } from 'node:net';
import { secret } from '../../engine/redact.ts';
import { exec } from '../../host/exec.ts';
import { exists, readText } from '../../host/files.ts';
import { readYamlMap } from '../../settings/yaml-file.ts';
import { API_PORT, binary, DROP_IN, JOIN_DROP_IN, type Role } from './layout.ts';
import { lineOf, type OptionLine, type OptionSources, readSources, serviceFlags } from './option-sources.ts';

/** k3s's options by flag name. Each is a list, since many may be repeated. */
export type K3sOptions = Map<string, string[]>;

export interface OptionValue {
  value: string;
  source: string;
}

/** k3s's options, with the file that each value comes from. */
export type SourcedOptions = Map<string, OptionValue[]>;

const COMMA_LIST = /^(tls-san|disable|node-(label|taint|ip|external-ip|(in|ex)ternal-dns)|cluster-dns|\w+-cidr)$/;

/** Whether the option is a list of independent items, so that Slipway can append to the user's list. */
export const isAdditive = (name: string): boolean => /^(tls-san|disable|node-(label|taint))$|-arg$/.test(name);

export function itemsOf(name: string, values: string[] = []): string[] {
  const items = COMMA_LIST.test(name) ? values.flatMap((value) => value.split(',')) : values;
  return items.map((item) => item.trim()).filter(Boolean);
}

/**
 * k3s turns files into flags and puts them before the command line. So a flag replaces a file's single value and
 * appends to its list, and a variable is used only if neither sets the option. Empty options are omitted.
 */
export function effectiveOptions({
  variables,
  files,
  flags,
}: Pick<OptionSources, 'variables' | 'files' | 'flags'>): SourcedOptions {
  const options: SourcedOptions = new Map();
  const given = [...files, ...flags];
  const unopposed = variables.filter(({ name }) => !given.some((line) => line.name === name));
  for (const line of [...unopposed, ...given]) {
    const { name, values, adds, source } = line;
    const appends = adds && (COMMA_LIST.test(name) || isAdditive(name) || !flags.includes(line));
    const items = itemsOf(name, values).map((value) => ({ value, source }));
    options.set(name, [...((appends && options.get(name)) || []), ...items]);
  }
  return new Map([...options].filter(([, items]) => items.length > 0));
}

export const isSlipways = (source: string): boolean => source === DROP_IN || source === JOIN_DROP_IN;

/** Returns the sources as they would be without Slipway's drop-ins. */
export function withoutSlipway(sources: OptionSources): OptionSources {
  return { ...sources, files: sources.files.filter(({ source }) => !isSlipways(source)) };
}

export const isBeforeDropIn = (source: string, { configFile, files }: OptionSources): boolean =>
  source === configFile || (source < DROP_IN && files.some((line) => line.source === source));

export const QUOTE_COLONS = 'Write an item as `- name=value`, and quote one that ends in a colon or has `: ` in it.';

/** Reads the --distro-config file. Its lists are appended to the lists of other files. */
export function distroConfigLines(path: string | undefined): OptionLine[] {
  if (!path) return [];
  // k3s reads an unquoted `yes` as true, but it would be written to the drop-in in quotes, which k3s does not accept.
  const { data, errorAt } = readYamlMap(path, 'k3s configuration', { asText: true, switches: true });
  return Object.entries(data).map(([key, value]) => {
    if ([value].flat().some((item) => item && typeof item === 'object'))
      throw errorAt([key], `${key} contains a map, but k3s accepts only text or a list.`, QUOTE_COLONS);
    const texts = [value].flat().map((item) => String(item ?? ''));
    const line = lineOf(key, texts, path);
    return { ...line, adds: isAdditive(line.name) };
  });
}

/**
 * Returns all options that the user has set. --distro-config is read at the position of the drop-in that contains it.
 */
export function usersOptions(sources: OptionSources, distroConfig: OptionLine[]): SourcedOptions {
  const { before = [], after = [] } = Object.groupBy(withoutSlipway(sources).files, ({ source }) =>
    isBeforeDropIn(source, sources) ? 'before' : 'after',
  );
  return effectiveOptions({ ...sources, files: [...before, ...distroConfig, ...after] });
}

/** Returns a list option, such as the CIDR ranges, joined by commas. For any other option, returns its last value. */
export function optionText(options: SourcedOptions, name: string): string | undefined {
  const values = options.get(name)?.map(({ value }) => value);
  return COMMA_LIST.test(name) || isAdditive(name) ? values?.join() : values?.at(-1);
}

export const isOn = (options: SourcedOptions, name: string): boolean =>
  /^(1|t|true)$/i.test(optionText(options, name) ?? '');

export const isDisabled = (options: SourcedOptions, component: string): boolean =>
  !!options.get('disable')?.some(({ value }) => value === component);

/** Reads the options of k3s on this host from its files, variables and command line, whoever wrote them. */
export const sourcedOptions = (role?: Role): SourcedOptions => effectiveOptions(readSources(role));

/** Like `sourcedOptions`, but without the sources. */
export async function optionsInForce(role?: Role): Promise<K3sOptions> {
  return new Map([...sourcedOptions(role)].map(([name, items]) => [name, items.map(({ value }) => value)]));
}

export function flagsOf(service: string): K3sOptions {
  const byName = Map.groupBy(serviceFlags(service, ''), ({ name }) => name);
  return new Map([...byName].map(([name, lines]) => [name, lines.flatMap(({ values }) => values)]));
}

/** Lists the files that arguments of Kubernetes components refer to, as in `audit-policy-file=/etc/audit.yaml`. */
export function filesNamedIn(options: [string, string[]][]): { option: string; argument: string; path: string }[] {
  return options.flatMap(([option, values]) =>
    values.flatMap((value) => {
      const [, argument, path] = /^(?:--)?([\w-]*(?:file|config))=(\/[^,]+)$/.exec(value) ?? [];
      return option.endsWith('-arg') && argument && path ? { option, argument, path } : [];
    }),
  );
}

export const apiPortOf = (options: SourcedOptions): number =>
  Number(optionText(options, 'https-listen-port')) || API_PORT;

/** Where this host's own server listens. */
export function localServerUrl(options: SourcedOptions = sourcedOptions()): string {
  const bound = optionText(options, 'bind-address')?.replace(/^(0\.0\.0\.0|::)$/, '') || '127.0.0.1';
  return `https://${isIPv6(bound) ? `[${bound}]` : bound}:${apiPortOf(options)}`;
}

export async function installedVersion(signal: AbortSignal): Promise<string | undefined> {
  if (!(await exists(binary()))) return undefined;
  return /version (v\S+)/.exec((await exec([binary(), '--version'], { signal })).stdout)?.[1];
}

/** Returns the tokens that k3s on this host is configured with, by option, file or variable. */
export async function configuredTokens(options: K3sOptions): Promise<string[]> {
  const file = options.get('token-file')?.at(-1);
  const tokens = [options.get('token')?.at(-1), file && (await readText(file))];
  return tokens.flatMap((token) => (token?.trim() ? secret(token.trim()) : []));
}

const SECRET_OPTION = /token$|secret(-key)?$|password|access-key|datastore-endpoint|vpn-auth$/;
/** This matches the value in `--kube-apiserver-arg=some-secret=value`. */
const SECRET_ARGUMENT = /^[\w-]*(?:secret|password|token)=(.+)$/;

/** The part of one of k3s's options that is secret, if any is. */
export function secretIn(name: string, value: string): string | undefined {
  return SECRET_OPTION.test(name) ? value : SECRET_ARGUMENT.exec(value)?.[1];
}
