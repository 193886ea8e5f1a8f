// Profiles under MINIKUBE_HOME, and their entries in the user's kubeconfig.
import { existsSync, readdirSync } from 'node:fs';
import { homedir } from 'node:os';
import { basename, join } from 'node:path';
import { parse } from 'yaml';
import { containers, docker } from '../k3d/docker.ts';
import { dropEntry, editKubeconfig, entry, kubeconfigPaths, mergeEntry } from '../k3d/kubeconfig.ts';
import { readIfThere, save } from '../k3s/files.ts';

const EXIT_CODES = {
  MK_USAGE: 14,
  RSRC_INSUFFICIENT_REQ_MEMORY: 23,
  RSRC_OVER_ALLOC_MEM: 23,
  RSRC_INSUFFICIENT_CORES: 29,
  DRV_UNSUPPORTED_OS: 56,
  DRV_AS_ROOT: 57,
  PROVIDER_DOCKER_NOT_RUNNING: 63,
  GUEST_START: 80,
  GUEST_MOUNT_CONFLICT: 81,
  K8S_INSTALL_FAILED: 100,
  K8S_DOWNGRADE_UNSUPPORTED: 106,
};

export function exit(reason, message) {
  console.error(`\nX Exiting due to ${reason}: ${message}`);
  process.exit(EXIT_CODES[reason]);
}

export function home(...path) {
  const directory = process.env.MINIKUBE_HOME || homedir();
  return join(directory, basename(directory) === '.minikube' ? '' : '.minikube', ...path);
}

export const loadProfile = (name) => JSON.parse(readIfThere(home('profiles', name, 'config.json')) ?? 'null');
export const saveProfile = (profile) => save(home('profiles', profile.Name, 'config.json'), JSON.stringify(profile));
export const profileNames = () => (existsSync(home('profiles')) ? readdirSync(home('profiles')) : []);
export const containerOf = (profile, node) => [profile.Name, node.Name].filter(Boolean).join('-');
export const containersOf = (profile) => profile.Nodes.map((node) => containerOf(profile, node));

/** Each node's container: Running, Stopped or Nonexistent. */
export function states(profile) {
  const all = containers('created_by.minikube.sigs.k8s.io=true');
  return containersOf(profile).map((name) => {
    const state = all.find((container) => container.name === name)?.State;
    return { name, state: state ? (state.Running ? 'Running' : 'Stopped') : 'Nonexistent' };
  });
}

export const kubectl = (profile, args, input?) => docker(['exec', '-i', profile.Name, 'kubectl', ...args], input);

export function writeKubeconfig(profile) {
  const { Name, EmbedCerts, KeepContext, Nodes, APIServerPort } = profile;
  const { clusters, users } = parse(docker(['exec', Name, 'cat', '/etc/kubernetes/admin.conf']));
  const credential = (source, key, path) => {
    const data = source[`${key}-data`];
    save(path, Buffer.from(data, 'base64'));
    return EmbedCerts ? { [`${key}-data`]: data } : { [key]: path };
  };
  const cluster = {
    ...credential(clusters[0].cluster, 'certificate-authority', home('profiles', Name, 'ca.crt')),
    server: `https://${Nodes[0].IP}:${APIServerPort}`,
  };
  const user = {
    ...credential(users[0].user, 'client-certificate', home('profiles', Name, 'client.crt')),
    ...credential(users[0].user, 'client-key', home('profiles', Name, 'client.key')),
  };
  mergeEntry(kubeconfigPaths()[0], entry(Name, Name, cluster, user), !KeepContext);
}

export function dropContext(name) {
  if (!existsSync(kubeconfigPaths()[0])) return;
  editKubeconfig(kubeconfigPaths()[0], (config) => {
    dropEntry(config, name, name);
    if (config['current-context'] === name) config['current-context'] = '';
  });
}
