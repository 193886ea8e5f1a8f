// config.yaml, its drop-ins, variables and the command line, merged as k3s merges them.
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { isMap, parseAllDocuments } from 'yaml';
import { FLAGS, longName, parseFlags, VARIABLES } from './flags.ts';
import { log } from './log.ts';

export const DEFAULT_DATA_DIR = '/var/lib/rancher/k3s';
export const ADMIN_KUBECONFIG = '/etc/rancher/k3s/k3s.yaml';

function readConfigFiles(named, usual) {
  const main = named ?? usual;
  const dropIns = existsSync(`${main}.d`) ? readdirSync(`${main}.d`).filter((name) => /\.ya?ml$/i.test(name)) : [];
  const files = [...(existsSync(main) ? [main] : []), ...dropIns.sort().map((name) => join(`${main}.d`, name))];
  if (named && !files.length) throw new Error(`stat ${main}: no such file or directory`);
  const merged = new Map();
  for (const file of files) {
    // k3s reads the first document into a list of pairs, so every occurrence of a repeated key is used.
    const [document] = parseAllDocuments(readFileSync(file, 'utf8'), { version: '1.1', uniqueKeys: false });
    if (document?.errors[0]) throw new Error(`yaml: ${document.errors[0].message}`);
    if (!document?.toJS()) continue;
    if (!isMap(document.contents)) throw new Error(`yaml: unmarshal errors in ${file}`);
    for (const pair of document.contents.items) {
      const [key, value] = [String(pair.key), pair.value?.toJS(document)];
      const name = key.replace(/\+$/, '');
      merged.set(name, key !== name && merged.has(name) ? [merged.get(name) ?? [], value ?? []].flat() : value);
    }
  }
  return merged;
}

/**
 * `onUnknown` is called for a key that the command does not have. If it returns true, the key is kept and parsing
 * fails.
 */
export function loadFlags(args, table, onUnknown, usualFile = '/etc/rancher/k3s/config.yaml') {
  const fromFiles = [...readConfigFiles(process.env.K3S_CONFIG_FILE || parseFlags(args, table).config, usualFile)]
    .filter(([key]) => table.has(longName(key, table)) || onUnknown(key))
    .flatMap(([key, value]) => [value].flat().map((item) => `--${key}=${item ?? ''}`));
  const fromVariables = Object.entries(VARIABLES)
    .filter(([name, variable]) => table.has(name) && process.env[variable])
    .map(([name, variable]) => `--${name}=${process.env[variable]}`);
  return { ...parseFlags([...fromVariables, ...fromFiles, ...args], table), given: [...fromFiles, ...args] };
}

export const commaList = (values = []) => values.flatMap((value) => value.split(',')).map((value) => value.trim());

/** As Kubernetes' ParseTaints, which k3s calls before it starts the kubelet. */
export function nodeTaints(flags) {
  const taints = commaList(flags['node-taint']);
  const pairs = taints.map((taint) => taint.replace(/=[^:]*/, ''));
  const twice = taints.find((_, index) => pairs.indexOf(pairs[index]) < index);
  if (twice) throw new Error(`failed to parse node taints: duplicated taints with the same key and effect: ${twice}`);
  return taints;
}

export function loadConfig(role, args, version) {
  const flags = loadFlags(args, FLAGS[role], (key) => {
    if (role === 'server') log.warn(`Unknown flag --${key} found in config.yaml, skipping\n`);
    return role === 'agent';
  });
  for (const name of ['docker', 'rootless', 'container-runtime-endpoint']) {
    if (flags[name]) throw new Error(`the lab's stand-in for k3s does not imitate --${name}`);
  }
  if (flags['datastore-endpoint'] && flags['datastore-endpoint'] !== 'http://127.0.0.1:2379')
    throw new Error("the lab's stand-in for k3s takes only an etcd at http://127.0.0.1:2379 as --datastore-endpoint");
  const secret = (name) => (flags[`${name}-file`] ? readFileSync(flags[`${name}-file`], 'utf8').trim() : flags[name]);
  const data = flags['data-dir'] || DEFAULT_DATA_DIR;
  return { role, version, flags, data, token: secret('token'), agentToken: secret('agent-token') };
}
