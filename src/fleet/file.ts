import { dirname, resolve } from 'node:path';
import type { Role } from '../distros/k3s/layout.ts';
import type { SlipwayError } from '../engine/errors.ts';
import { isMap, withoutUnset } from '../engine/values.ts';
import type { SshTarget } from '../host/ssh.ts';
import { readUserFile, suggest, unwrap, workingDirectory } from '../settings/input.ts';
import * as kinds from '../settings/parsers.ts';
import { refuseAddressAsFile } from '../settings/read.ts';
import { type Overrides, parseSetting, settingNamed, suggestSetting } from '../settings/resolve.ts';
import { CORRECT_IT, isBlank, plainName, refusalOf } from '../settings/setting.ts';
import { label, taint } from '../settings/table/cluster.ts';
import { NO_VALUES } from '../settings/table/monitoring.ts';
import { FLEET_INSTALLATION, SETTINGS } from '../settings/table.ts';
import { readYamlMap, type YamlFile } from '../settings/yaml-file.ts';
import { SSH_USER } from './control.ts';

const MOST_HOSTS = 1_000;
const SSH_KEYS = ['user', 'port', 'identity-file'] as const;
const HOST_KEYS = [
  'host',
  ...SSH_KEYS,
  'name',
  'node-ip',
  'node-external-ip',
  'data-dir',
  'distro-config',
  'labels',
  'taints',
] as const;

const BACKUP_KEYS = {
  schedule: 'schedule',
  repository: 'repository',
  'password-file': 'passwordFile',
  keep: 'keep',
  'with-volumes': 'withVolumes',
  'max-freeze': 'maxFreeze',
  'sftp-key': 'sftpKey',
  'sftp-known-hosts': 'sftpKnownHosts',
} as const;

const sshUser = kinds.matching(SSH_USER, 'a user name');
const sshPort = kinds.integer(1, 65_535);

export interface FleetHost {
  /** The host's name in messages. It is unique in the file. */
  id: string;
  role: Role;
  ssh: SshTarget;
  /** Settings for this host alone. */
  given: Overrides;
  labels: Record<string, string>;
  /** As `key=value:Effect`. */
  taints: string[];
}

export interface Fleet {
  path: string;
  /** The servers come first, then the workers, each in the order of the file. */
  hosts: FleetHost[];
  ssh: Omit<SshTarget, 'host'>;
  /** The settings of the whole cluster, with its version and shared address. */
  given: Overrides;
  /** Proxy variables for Slipway on the hosts. */
  environment: Record<string, string>;
  /** The settings of `backup --schedule` for every host. */
  backup?: Overrides;
}

export function readFleet(path = resolve(workingDirectory(), 'fleet.yaml')): Fleet {
  const file = readYamlMap(path, 'fleet file', { asText: true });
  const root = new YamlValue({ ...file, path }, file.data);
  const top = root.fields(['version', 'address', 'ssh', 'settings', 'environment', 'backup', 'servers', 'workers']);
  const [servers, workers] = [top.servers.list(), top.workers.list()];
  if (servers.length === 0) throw top.servers.error('must list at least one host.');
  if (servers.length + workers.length > MOST_HOSTS) throw root.error('is over the limit of 1,000 hosts.');

  const shared = top.ssh.fields([...SSH_KEYS, 'config-file']);
  const ssh = { ...readSsh(shared, {}), configFile: shared['config-file'].as(kinds.path) };
  const seen = new Set<string>();
  const readUnique = (entry: YamlValue, role: Role): FleetHost => {
    const host = readHost(entry, role, ssh);
    if (seen.has(host.id.toLowerCase())) throw entry.error(`lists ${host.id} a second time.`);
    seen.add(host.id.toLowerCase());
    return host;
  };
  return {
    path,
    hosts: [...servers.map((each) => readUnique(each, 'server')), ...workers.map((each) => readUnique(each, 'worker'))],
    ssh,
    given: {
      ...readSettings(top.settings),
      ...withoutUnset({
        kubernetesVersion: top.version.as(kinds.kubernetesVersion),
        publicAddress: top.address.as(kinds.hostOrAddress),
      }),
    },
    environment: Object.fromEntries(top.environment.entries().map(readProxyVariable)),
    backup: top.backup.isEmpty ? undefined : readBackup(top.backup),
  };
}

export function hostId({ host, port }: SshTarget): string {
  return port && port !== 22 ? `${host}:${port}` : host;
}

function readSsh(fields: Record<(typeof SSH_KEYS)[number], YamlValue>, usual: Fleet['ssh']): Fleet['ssh'] {
  return {
    ...usual,
    user: fields.user.as(sshUser) ?? usual.user,
    port: fields.port.as(sshPort) ?? usual.port,
    identityFile: fields['identity-file'].as(kinds.path) ?? usual.identityFile,
  };
}

/** `[user@]host[:port]`. An IPv6 address needs brackets only when it has a port. */
const destination: kinds.Parser<SshTarget> = (text) => {
  const [, user, bracketed, plain, port] =
    /^(?:(.+)@)?(?:\[([\da-f:]+)\]|(\w[\w.-]*|[\da-f]*:[\da-f]*:[\da-f:]*))(?::(\d+))?$/i.exec(text) ?? [];
  const host = bracketed ?? plain;
  if (!host) throw new kinds.InvalidValue('must be an address, a name or an ssh alias, as in admin@10.0.0.5:22');
  return { host, ...(user && { user: sshUser(user) }), ...(port && { port: sshPort(port) }) };
};

function readHost(entry: YamlValue, role: Role, usual: Fleet['ssh']): FleetHost {
  const fields = entry.isText ? undefined : entry.fields(HOST_KEYS);
  const written = (fields?.host ?? entry).as(destination);
  if (!written) throw entry.error('has no host.');
  const ssh = { ...(fields ? readSsh(fields, usual) : usual), ...written };
  const labels = fields?.labels.entries().map(([key, value]) => {
    const text = value.as(kinds.text) ?? '';
    value.as(label, `${key}=${text}`) ?? entry.as(label, `${key}=`);
    return [key, text];
  });
  return {
    id: hostId(ssh),
    role,
    ssh,
    given: withoutUnset({
      nodeName: fields?.name.as(kinds.dnsName),
      nodeIp: fields?.['node-ip'].as(kinds.ipAddresses),
      nodeExternalIp: fields?.['node-external-ip'].as(kinds.ipAddresses),
      dataDir: fields?.['data-dir'].as(kinds.path),
      distroConfig: fields?.['distro-config'].as(kinds.path),
    }),
    labels: Object.fromEntries(labels ?? []),
    taints: fields?.taints.list().flatMap((each) => each.as(taint) ?? []) ?? [],
  };
}

function readSettings(settings: YamlValue): Overrides {
  const given: Record<string, unknown> = {};
  for (const [name, entry] of settings.entries()) {
    const key = settingNamed(name);
    if (!key)
      throw entry.error(`is not a setting.${name === 'token' ? ' Did you mean token-file?' : suggestSetting(name)}`);
    if (!FLEET_INSTALLATION.includes(key)) throw entry.error('cannot be set for a whole fleet.');
    if (key in given) throw entry.error('is set twice.');
    const { parser, repeats, secret } = SETTINGS[key];
    if (entry.isEmpty) continue;
    if (secret) {
      refuseAddressAsFile(entry.as(String) ?? '', (problem) => entry.error(problem));
      const path = String(entry.as(kinds.path));
      given[key] = parseSetting(key, readUserFile(path, name.replaceAll('-', ' ')), `The text in ${path}`);
    } else if (key === 'componentValues') given[key] = entry.list().flatMap((each) => each.asNamedFile(parser) ?? []);
    else given[key] = repeats ? entry.list().flatMap((each) => each.as(parser) ?? []) : entry.as(parser);
  }
  return given;
}

function readBackup(backup: YamlValue): Overrides {
  const names = Object.keys(BACKUP_KEYS) as (keyof typeof BACKUP_KEYS)[];
  const fields = backup.fields(names);
  const given: Overrides = withoutUnset(
    Object.fromEntries(
      names.map((name) => {
        const { parser, value } = SETTINGS[BACKUP_KEYS[name]];
        return [BACKUP_KEYS[name], fields[name].as(value === 'file' ? kinds.path : parser)];
      }),
    ),
  );
  if (!given.schedule) throw backup.error('has no schedule. Set one such as daily, or off.');
  if (!given.repository && given.schedule !== 'off') throw backup.error('has no repository.');
  // A relative directory would be resolved from this machine's working directory.
  if (given.repository?.startsWith('/') && !/^(local:)?\//.test(fields.repository.as(kinds.text) ?? ''))
    throw fields.repository.error('must be a repository URL, or an absolute path on the hosts.');
  return given;
}

function readProxyVariable([name, entry]: [string, YamlValue]): [string, string] {
  if (!/^(https?|no)_proxy$/i.test(name)) throw entry.error('is not HTTP_PROXY, HTTPS_PROXY or NO_PROXY.');
  return [name, entry.as(kinds.text) ?? ''];
}

/** One value of a YAML file that was parsed with `asText`. It knows its position, so its errors include the line. */
class YamlValue {
  constructor(
    private readonly file: YamlFile & { path: string },
    private readonly value: unknown,
    private readonly at: (string | number)[] = [],
  ) {}

  get isText(): boolean {
    return typeof this.value === 'string';
  }

  get isEmpty(): boolean {
    return isBlank(this.value);
  }

  error(problem: string): SlipwayError {
    const name = this.at.findLast((part) => typeof part === 'string') ?? 'it';
    const subject = typeof this.at.at(-1) === 'number' ? `an entry of ${name}` : name;
    return this.file.errorAt(this.at, `${subject} ${problem}`, CORRECT_IT);
  }

  as<T>(kind: kinds.Parser<T>, text = this.value): T | undefined {
    if (this.isEmpty) return undefined;
    if (typeof text !== 'string') throw this.error('takes one plain value.');
    try {
      return kind === kinds.path ? (this.pathOf(unwrap(text)) as T) : kind(unwrap(text));
    } catch (error) {
      throw this.error(refusalOf(error, text));
    }
  }

  /** For `NAME=FILE`. */
  asNamedFile<T>(kind: kinds.Parser<T>): T | undefined {
    const placed = (file: string): string => (file.toLowerCase() === NO_VALUES ? file : this.pathOf(file));
    return this.as((text) => kind(text.replace(/(?<==).*\S.*/, (file) => placed(unwrap(file)))));
  }

  /** A single value is treated as a list of one item. */
  list(): YamlValue[] {
    if (this.isEmpty) return [];
    if (!Array.isArray(this.value)) return [this];
    return this.value.map((item, index) => new YamlValue(this.file, item, [...this.at, index]));
  }

  entries(): [string, YamlValue][] {
    if (this.isEmpty) return [];
    if (!isMap(this.value)) throw this.error('must be lines of `key: value`.');
    return Object.entries(this.value).map(([key, item]) => [key, new YamlValue(this.file, item, [...this.at, key])]);
  }

  /** Reads a map that may have only these keys. Letter case and word separators in the keys do not matter. */
  fields<const Key extends string>(keys: readonly Key[]): Record<Key, YamlValue> {
    const found = new Map<string, YamlValue>();
    for (const [written, entry] of this.entries()) {
      const key = keys.find((known) => plainName(known) === plainName(written));
      if (!key)
        throw entry.error(`is not a valid key here.${suggest(written, keys) || ` The keys are ${keys.join(', ')}.`}`);
      if (found.has(key)) throw entry.error('is set twice.');
      found.set(key, entry);
    }
    const fields = keys.map((key) => [key, found.get(key) ?? new YamlValue(this.file, undefined, [...this.at, key])]);
    return Object.fromEntries(fields) as Record<Key, YamlValue>;
  }

  /** Resolves a path from the fleet file's directory, so that it does not depend on the working directory. */
  private pathOf(text: string): string {
    return kinds.path(text.startsWith('~') ? text : resolve(dirname(this.file.path), text));
  }
}
