// Reads every source of k3s's options, in the same way as k3s and its service manager do.

import { existsSync, readdirSync, statSync } from 'node:fs';
import { basename, join, resolve } from 'node:path';
import { isMap, isNode, LineCounter } from 'yaml';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import { KUBE_YAML } from '../../engine/yaml.ts';
import { documentsIn } from '../../engine/yaml-documents.ts';
import type { Contents } from '../../host/files.ts';
import { LIMITS, readUserBytes, userText } from '../../settings/input.ts';
import { describeYamlError } from '../../settings/yaml-file.ts';
import { noBreakSpaceIn } from '../../settings/yaml-lint.ts';
import {
  CONFIG_DIRECTORY,
  environmentFile,
  installedRole,
  type Role,
  serviceFile,
  serviceName,
  usesOpenRc,
} from './layout.ts';

/** One key of a file, one flag or one variable. */
export interface OptionLine {
  name: string;
  /** The name as it was written. k3s rejects an option that is set under two of its names. */
  spelling: string;
  values: string[];
  /** Whether the values are appended to the earlier ones, as with `key+` and with a flag. */
  adds: boolean;
  /** The file that sets the option. */
  source: string;
}

export interface OptionSources {
  variables: OptionLine[];
  files: OptionLine[];
  flags: OptionLine[];
  /** Its drop-ins are in a directory of the same name with `.d`. */
  configFile: string;
  /** Every file that was read. */
  paths: string[];
  /** One error for each file that could not be read and was skipped. */
  faults: SlipwayError[];
}

export const usualConfigFile = (): string => join(CONFIG_DIRECTORY, 'config.yaml');

const ALIASES = new Map(
  Object.entries({ c: 'config', d: 'data-dir', i: 'node-ip', o: 'write-kubeconfig', s: 'server', t: 'token' }),
);

/** The patterns match groups of options, so that they also cover most options of later releases. */
const OPTIONS = [
  /^(config|debug|v|vmodule|l|log|alsologtostderr|server|(agent-)?token(-file)?|data-dir|docker|rootless|selinux)$/,
  /^(node-(name|label|taint|ip|(in|ex)ternal-(ip|dns))|with-node-id|tls-san(-security)?|resolv-conf|snapshotter)$/,
  /^(cluster-(cidr|dns|domain|init|reset.*)|service-(cidr|node-port-range)|write-kubeconfig(-mode|-group)?)$/,
  /^(flannel-(iface|backend|conf|cni-conf|external-ip|ipv6-masq)|default-(runtime|local-storage-path))$/,
  /^(disable|secrets-encryption|vpn-auth|nonroot-devices|prefer-bundled-bin|protect-kernel-defaults)/,
  /^(etcd|datastore|image|supervisor|servicelb|egress|enable|helm)-|-(port|address|registry|image|endpoint)$/,
  /^(kubelet|kube-(proxy|apiserver|scheduler|(cloud-)?controller(-manager)?))-arg$/,
];

export const isK3sOption = (name: string): boolean =>
  /^[a-z\d-]+$/.test(name) && OPTIONS.some((each) => each.test(name));

const IRREGULAR_VARIABLES = new Map(
  Object.entries({ URL: 'server', KUBECONFIG_OUTPUT: 'write-kubeconfig', CONFIG_FILE: 'config' }),
);
const REGULAR_VARIABLES =
  /^((AGENT_)?TOKEN(_FILE)?|VPN_AUTH(_FILE)?|DATASTORE_(ENDPOINT|(CA|CERT|KEY)FILE)|KUBECONFIG_(MODE|GROUP)|CLUSTER_(INIT|RESET)|DATA_DIR|NODE_NAME|RESOLV_CONF|SELINUX|LB_SERVER_PORT|SYSTEM_DEFAULT_REGISTRY|DEBUG)$/;

/** The option for which k3s reads this variable, if it reads it. */
export function optionOfVariable(variable: string): string | undefined {
  const rest = /^K3S_(.+)/.exec(variable)?.[1] ?? '';
  if (!REGULAR_VARIABLES.test(rest)) return IRREGULAR_VARIABLES.get(rest);
  return rest
    .toLowerCase()
    .replaceAll('_', '-')
    .replace(/^kubeconfig/, 'write-kubeconfig');
}

export function lineOf(key: string, values: string[], source: string): OptionLine {
  const spelling = key.replace(/\+$/, '');
  return { name: ALIASES.get(spelling) ?? spelling, spelling, values, adds: spelling !== key, source };
}

/** `planned` are files that are about to be written or removed. Before k3s is installed, `role` is its future role. */
export function readSources(role: Role = installedRole() ?? 'server', planned: Contents = {}): OptionSources {
  const [paths, faults]: [string[], SlipwayError[]] = [[], []];
  const attempt = <T>(work: () => T): T | undefined => {
    try {
      return work();
    } catch (error) {
      if (!(error instanceof SlipwayError)) throw error;
      faults.push(error);
    }
  };
  const read = (path: string, decode = serviceText): string => {
    if (path in planned) return planned[path] ?? '';
    if (!existsSync(path) || statSync(path).isDirectory()) return '';
    paths.push(path);
    return attempt(() => decode(readUserBytes(path, 'k3s configuration'), path)) ?? '';
  };

  const { environment, flags } = usesOpenRc() ? openRcService(role, read) : systemdService(role, read);
  const variables = [...environment].flatMap(([variable, { value, source }]) => {
    const name = optionOfVariable(variable);
    return name && value ? lineOf(name, [value], source) : [];
  });
  const named = [...variables, ...flags].find(({ name }) => name === 'config')?.values[0];
  const configFile = named ? resolve('/', named) : usualConfigFile();
  const dropIns = new Set([
    ...pathsAmong(`${configFile}.d`),
    ...Object.keys(planned).filter((path) => path.startsWith(`${configFile}.d/`)),
  ]);
  const files = [configFile, ...[...dropIns].filter((path) => /\.ya?ml$/i.test(path)).sort()].flatMap(
    (path) => attempt(() => knownFileLines(read(path, yamlFileText), path)) ?? [],
  );
  return { variables, files, flags, configFile, paths, faults };
}

/** A service manager ignores comments in any encoding, so invalid bytes are not an error. */
const serviceText = (bytes: Buffer, _path: string): string => new TextDecoder().decode(bytes).replace(/\r\n?/g, '\n');

/**
 * A file that cannot be decoded is invalid: sudo does not help, and an install that skipped it would override its
 * values.
 */
function yamlFileText(bytes: Buffer, path: string): string {
  try {
    return userText(bytes, path, 'k3s configuration');
  } catch (error) {
    throw error instanceof SlipwayError ? usageError('file-invalid', error.message, String(error.fix)) : error;
  }
}

/** The placeholder for a map where k3s expects text. The map's content may be secret. */
export const A_MAP = '{...}';

function pathsAmong(directory: string): string[] {
  try {
    return readdirSync(directory).map((name) => join(directory, name));
  } catch {
    return [];
  }
}

const parsed = new Map<string, OptionLine[]>();

/** A run reads the files dozens of times, so that it always sees their present text, but parses each text once. */
function knownFileLines(text: string, path: string): OptionLine[] {
  const key = `${path}\0${text}`;
  const lines = parsed.get(key) ?? fileLines(text, path);
  parsed.set(key, lines);
  return structuredClone(lines);
}

/**
 * k3s reads the first document as YAML 1.1, uses every occurrence of a repeated key, and converts all values to text.
 */
function fileLines(text: string, path: string): OptionLine[] {
  const lineCounter = new LineCounter();
  const source = `k3s configuration ${path}`;
  const [document] = documentsIn(text, source, { ...KUBE_YAML, lineCounter, intAsBigInt: true }, LIMITS.depth);
  const invalid = (offset: number, problem: string): SlipwayError =>
    usageError(
      'file-invalid',
      `The ${source}, line ${lineCounter.linePos(offset).line || 1}: ${problem}.`,
      'Correct the YAML there: k3s does not start with it.',
    );
  const [error] = document?.errors ?? [];
  const fence = error ? text.search(/^```/m) : -1;
  if (fence >= 0) throw invalid(fence, 'this is a Markdown fence, not YAML');
  const space = error && document && noBreakSpaceIn(document, text);
  if (space !== undefined) throw invalid(space, 'it has a no-break space, which YAML does not treat as a space');
  if (error) throw invalid(error.pos[0], describeYamlError(error));
  if (!document?.contents || document.contents.toJSON() === null) return [];
  if (!isMap(document.contents)) throw invalid(0, 'it is not a map of keys and values');
  return document.contents.items.map(({ key, value }) => {
    try {
      const values = [isNode(value) ? value.toJS(document, { maxAliasCount: LIMITS.aliases }) : null].flat();
      const texts = values.map((each) => (each && typeof each === 'object' ? A_MAP : String(each ?? '').trim()));
      return lineOf(String(key), texts, path);
    } catch {
      throw invalid(value?.range[0] ?? 0, 'an alias cannot be resolved');
    }
  });
}

type ServiceEnvironment = Map<string, { value: string; source: string }>;

interface K3sService {
  environment: ServiceEnvironment;
  flags: OptionLine[];
}

/** Splits a command or an assignment into words, with the quoting rules that systemd and sh have in common. */
function wordsOf(text: string): string[] {
  const words = text.replaceAll('\\\n', ' ').match(/(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\])+/gs) ?? [];
  return words.map((word) =>
    word.replace(
      /'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)/gs,
      (_, single, double, escaped) => single ?? double?.replace(/\\(["\\$`])/g, '$1') ?? escaped,
    ),
  );
}

function addVariables(environment: ServiceEnvironment, text: string, source: string): void {
  for (const [, name = '', value = ''] of text.matchAll(/^[ \t]*(?:export +)?(\w+)[ \t]*=(.*)$/gm))
    environment.set(name, { value: wordsOf(value).join(' '), source });
}

function flagLines(words: string[], source: string): OptionLine[] {
  const takesFlag = (word = ''): boolean => /^--[\w-]+-arg$/.test(word);
  return words.flatMap((word, index) => {
    if (takesFlag(words[index - 1])) return [];
    const [, name, attached] = /^--?([a-z][\w-]*)(?:=(.*))?$/s.exec(word) ?? [];
    const next = words[index + 1];
    const value = attached ?? (next === undefined || (next.startsWith('-') && !takesFlag(word)) ? 'true' : next);
    return name ? { ...lineOf(name, [value], source), adds: true } : [];
  });
}

/** The flags in a service file that k3s's install script wrote, for either service manager. */
export function serviceFlags(text: string, source: string): OptionLine[] {
  const inOpenRc = /^command_args="((?:\\.|[^"\\])*)"/ms.exec(text)?.[1];
  const words = wordsOf(inOpenRc ?? /^ExecStart=((?:.*\\\n)*.*)/m.exec(text)?.[1] ?? '');
  return flagLines(
    words.filter((word) => !/^\d?>/.test(word)),
    source,
  );
}

function openRcService(role: Role, read: (path: string) => string): K3sService {
  const environment: ServiceEnvironment = new Map();
  // A shell reads these files, and unlike systemd it allows a comment after a value.
  for (const path of ['/etc/environment', ...(installedRole() ? [environmentFile(role)] : [])])
    addVariables(environment, read(path).replace(/[ \t]#[^'"\n]*$/gm, ''), path);
  return { environment, flags: serviceFlags(read(serviceFile(role)), serviceFile(role)) };
}

/** Before k3s is installed, this assumes the unit that k3s's install script will write. */
function systemdService(role: Role, read: (path: string) => string): K3sService {
  const [name, unit] = [serviceName(role), serviceFile(role)];
  const directories = [...['/usr/lib', '/run'].map((root) => `${root}/systemd/system/${name}.service.d`), `${unit}.d`];
  // If two drop-ins have the same name, the one in /etc is used.
  const dropIns = new Map(directories.flatMap(pathsAmong).map((path) => [basename(path), path]));
  const inOrder = [...dropIns.keys()].filter((each) => each.endsWith('.conf')).sort();

  const environment: ServiceEnvironment = new Map();
  let files = existsSync(unit) ? [] : [`/etc/default/${name}`, `/etc/sysconfig/${name}`];
  let command = { text: '', source: unit };
  for (const source of [unit, ...inOrder.flatMap((each) => dropIns.get(each) ?? [])]) {
    const text = read(source)
      .replace(/^[ \t]*[#;].*\n/gm, '')
      .replaceAll('\\\n', ' ')
      .replace(/%[Np]/g, name);
    for (const [, key, value = ''] of text.matchAll(/^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t]*$/gm)) {
      if (key === 'ExecStart') command = { text: value, source };
      if (key === 'EnvironmentFile') files = value ? [...files, value.replace(/^-/, '')] : [];
      if (key !== 'Environment') continue;
      if (!value) environment.clear();
      for (const [variable = '', ...rest] of wordsOf(value).map((word) => word.split('=')))
        environment.set(variable, { value: rest.join('='), source });
    }
  }
  for (const path of files) addVariables(environment, read(path), path);
  const expanded = (variable: string): string => environment.get(variable)?.value ?? '';
  const words = wordsOf(command.text).flatMap((word) =>
    /^\$\w+$/.test(word)
      ? wordsOf(expanded(word.slice(1)))
      : word.replace(/\$\{(\w+)\}/g, (_, variable) => expanded(variable)),
  );
  return { environment, flags: flagLines(words, command.source) };
}
