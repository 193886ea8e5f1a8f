// Edits the user's kubeconfig as k3d and minikube do, without protecting existing entries.
import { mkdirSync, writeFileSync } from 'node:fs';
import { homedir } from 'node:os';
import { dirname, join } from 'node:path';
import { parse, stringify } from 'yaml';
import { readIfThere } from '../k3s/files.ts';

const SECTIONS = { clusters: 'cluster', contexts: 'context', users: 'user' };

export const kubeconfigPaths = () => (process.env.KUBECONFIG || join(homedir(), '.kube/config')).split(':');

export const entry = (name, userName, cluster, user) => ({
  apiVersion: 'v1',
  clusters: [{ cluster, name }],
  contexts: [{ context: { cluster: name, user: userName }, name }],
  'current-context': name,
  kind: 'Config',
  users: [{ name: userName, user }],
});

export const toYaml = (config) => stringify(config, { lineWidth: 0, indentSeq: false });

export function readKubeconfig(path) {
  const config = { apiVersion: 'v1', kind: 'Config', ...parse(readIfThere(path) ?? '') };
  for (const section of Object.keys(SECTIONS)) config[section] ??= [];
  return config;
}

export function editKubeconfig(path, edit) {
  const config = readKubeconfig(path);
  edit(config);
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, toYaml(config), { mode: 0o600 });
}

export function dropEntry(config, name, userName) {
  for (const section of Object.keys(SECTIONS)) {
    config[section] = config[section].filter((item) => item.name !== (section === 'users' ? userName : name));
  }
}

/** Entries of the same name are overwritten. */
export const mergeEntry = (path, added, makeCurrent) =>
  editKubeconfig(path, (config) => {
    dropEntry(config, added['current-context'], added.users[0].name);
    for (const section of Object.keys(SECTIONS)) config[section].push(...added[section]);
    if (makeCurrent) config['current-context'] = added['current-context'];
  });
