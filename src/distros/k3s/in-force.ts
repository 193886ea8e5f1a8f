import { join } from 'node:path';
import { secret } from '../../engine/redact.ts';
import { exec } from '../../host/exec.ts';
import { exists, namesIn, readText } from '../../host/files.ts';
import type { Overrides } from '../../settings/resolve.ts';
import { NODE_SETTINGS } from '../../settings/table/cluster.ts';
import { readYamlMap } from '../../settings/yaml-file.ts';
import {
  binary,
  CONFIG_FOLDER,
  DROP_IN_FOLDER,
  environmentFile,
  installedRole,
  K3S_RANGES,
  type Role,
  serviceFile,
} from './layout.ts';

/** k3s's options by flag name. Each is a list, since many may be repeated. */
export type K3sOptions = Map<string, string[]>;

const VARIABLES = { K3S_URL: 'server', K3S_NODE_NAME: 'node-name', K3S_DATA_DIR: 'data-dir' };

/** What k3s on this host runs with, from its files, its variables and its command line, whoever wrote them. */
export async function optionsInForce(role: Role | undefined = installedRole()): Promise<K3sOptions> {
  const options: K3sOptions = new Map();
  const dropIns = (await namesIn(DROP_IN_FOLDER)).filter((name) => /\.ya?ml$/.test(name)).sort();
  for (const file of [join(CONFIG_FOLDER, 'config.yaml'), ...dropIns.map((name) => join(DROP_IN_FOLDER, name))]) {
    if (!(await exists(file))) continue;
    for (const [key, value] of Object.entries(readYamlMap(file, 'k3s configuration', { asText: true }).data)) {
      const name = key.replace(/\+$/, '');
      options.set(name, [...(name === key ? [] : (options.get(name) ?? [])), ...[value].flat().map(String)]);
    }
  }
  if (!role) return options;

  const environment = (await readText(environmentFile(role))) ?? '';
  for (const [variable, name] of Object.entries(VARIABLES)) {
    const value = new RegExp(`^${variable}=["']?([^"'\n]+)`, 'm').exec(environment)?.[1]?.trim();
    if (value) options.set(name, [value]);
  }
  for (const [name, values] of flagsOf((await readText(serviceFile(role))) ?? '')) options.set(name, values);
  return options;
}

/** The flags in a service file that k3s's install script wrote, which puts each word in single quotes. */
export function flagsOf(service: string): K3sOptions {
  const command = /^(?:ExecStart|command_args)=((?:.*\\\n)*.*)/m.exec(service)?.[1] ?? '';
  const words = [...command.matchAll(/'([^']*)'|([^\s\\'"]+)/g)].map(([, quoted, bare]) => quoted ?? bare ?? '');
  const flags: K3sOptions = new Map();
  words.forEach((word, index) => {
    const [, name, attached] = /^--([\w-]+)(?:=(.*))?$/s.exec(word) ?? [];
    const next = words[index + 1];
    if (name)
      flags.set(name, [...(flags.get(name) ?? []), attached ?? (next && !next.startsWith('-') ? next : 'true')]);
  });
  return flags;
}

export async function installedVersion(signal: AbortSignal): Promise<string | undefined> {
  if (!(await exists(binary()))) return undefined;
  return /version (v\S+)/.exec((await exec([binary(), '--version'], { signal })).stdout)?.[1];
}

/** The same as Slipway's settings. They outrank the receipt, and stand in for one that is lost. */
export async function settingsInForce(signal: AbortSignal): Promise<Overrides> {
  const role = installedRole();
  const [options, version] = await Promise.all([optionsInForce(role), role && installedVersion(signal)]);
  const first = (name: string): string | undefined => options.get(name)?.at(-1)?.split(',')[0];
  return {
    kubernetesVersion: version,
    dataDir: options.get('data-dir')?.at(-1) ?? (role && NODE_SETTINGS.dataDir.default),
    nodeName: first('node-name'),
    nodeIp: first('node-ip'),
    server: first('server'),
    // Before k3s is installed, a config.yaml that the user has prepared counts all the same.
    ...(!role && { podCidr: first('cluster-cidr'), serviceCidr: first('service-cidr') }),
    ...(role === 'server' && {
      podCidr: first('cluster-cidr') ?? K3S_RANGES.pods,
      serviceCidr: first('service-cidr') ?? K3S_RANGES.services,
      wireguard: first('flannel-backend') === 'wireguard-native',
    }),
  };
}

/** The tokens that k3s on this host is told to use, by option, file or variable. */
export async function configuredTokens(options: K3sOptions): Promise<string[]> {
  const role = installedRole();
  const variables = role && (await readText(environmentFile(role)));
  const file = options.get('token-file')?.at(-1);
  const tokens = [
    options.get('token')?.at(-1),
    file && (await readText(file)),
    /^K3S_TOKEN=["']?([^"'\n]+)/m.exec(variables ?? '')?.[1],
  ];
  return tokens.flatMap((token) => (token?.trim() ? secret(token.trim()) : []));
}

const SECRET_OPTION = /token$|secret(-key)?$|password|access-key|datastore-endpoint|vpn-auth$/;
/** As in `--kube-apiserver-arg=some-secret=value`. */
const SECRET_ARGUMENT = /^[\w-]*(?:secret|password|token)=(.+)$/;

/** The part of one of k3s's options that is secret, if any is. */
export function secretIn(name: string, value: string): string | undefined {
  return SECRET_OPTION.test(name) ? value : SECRET_ARGUMENT.exec(value)?.[1];
}
