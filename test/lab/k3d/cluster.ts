// As with k3d, all of a cluster's state is in the labels of its containers.
import { parse } from 'yaml';
import { containers, docker, dockerSucceeds, startNode } from './docker.ts';
import { dropEntry, editKubeconfig, entry, kubeconfigPaths } from './kubeconfig.ts';

const began = Date.now();
export const logLine = (level, message) =>
  `${level}[${`${Math.floor((Date.now() - began) / 1000)}`.padStart(4, '0')}] ${message}`;
export const info = (message) => console.log(logLine('INFO', message));
export const withRole = (nodes, ...roles) => nodes.filter(({ labels }) => roles.includes(labels['k3d.role']));
export const namesOf = (nodes) => nodes.map(({ name }) => name);

export function findNodes(cluster?) {
  try {
    return containers(cluster ? `k3d.cluster=${cluster}` : 'app=k3d');
  } catch ({ message }) {
    throw new Error(`runtime failed to list nodes: docker failed to get containers: ${message}`);
  }
}

export function nodesOf(cluster = 'k3s-default') {
  const nodes = findNodes(cluster);
  if (!nodes.length) throw new Error(`failed to get cluster '${cluster}': No nodes found for given cluster`);
  return nodes;
}

export const describeNode = ({ name, labels, Config, HostConfig, State, Created }) => ({
  name,
  role: labels['k3d.role'],
  image: Config.Image,
  volumes: HostConfig.Binds,
  env: Config.Env,
  cmd: Config.Cmd,
  portMappings: HostConfig.PortBindings ?? {},
  created: Created,
  runtimeLabels: labels,
  Networks: [HostConfig.NetworkMode],
  State: { Running: State.Running, Status: State.Status, Started: State.StartedAt },
});

export function describeCluster(nodes) {
  const { labels } = nodes[0];
  const running = (role) => withRole(nodes, role).filter(({ State }) => State.Running).length;
  return {
    name: labels['k3d.cluster'],
    network: { name: labels['k3d.cluster.network'] },
    nodes: nodes.map(describeNode),
    imageVolume: labels['k3d.cluster.imageVolume'],
    serversRunning: running('server'),
    serversCount: withRole(nodes, 'server').length,
    agentsRunning: running('agent'),
    agentsCount: withRole(nodes, 'agent').length,
    hasLoadbalancer: withRole(nodes, 'loadbalancer').length > 0 || undefined,
  };
}

/** Servers start in parallel, because none of them becomes ready without a quorum. */
export async function startNodes(nodes, timeoutMs) {
  const stopped = nodes.filter(({ State }) => !State.Running);
  for (const role of ['server', 'agent']) {
    await Promise.all(namesOf(withRole(stopped, role)).map((name) => startNode(name, timeoutMs)));
  }
  for (const name of namesOf(withRole(stopped, 'loadbalancer'))) {
    docker(['start', name]);
    docker(['exec', name, 'timeout', '60', 'sh', '-c', 'until nc 127.0.0.1 6443 -e true; do sleep 0.05; done']);
  }
}

export function kubeconfigOf(cluster = 'k3s-default') {
  const [{ name, labels }] = withRole(nodesOf(cluster), 'server');
  // `docker cp` also works on a stopped node. Its output is a tar of one file.
  const [content] = docker(['cp', `${name}:/output/kubeconfig.yaml`, '-']).match(/apiVersion[^\0]*/);
  const { clusters, users } = parse(content);
  const server = `https://${labels['k3d.server.api.host']}:${labels['k3d.server.api.port']}`;
  return entry(`k3d-${cluster}`, `admin@k3d-${cluster}`, { ...clusters[0].cluster, server }, users[0].user);
}

export function defaultKubeconfig() {
  if (kubeconfigPaths().length === 1) return kubeconfigPaths()[0];
  throw new Error(
    'multiple kubeconfigs specified via KUBECONFIG env var: Please reduce to one entry, unset KUBECONFIG or explicitly choose an output',
  );
}

export function removeCluster(cluster) {
  const names = namesOf(findNodes(cluster));
  if (names.length) docker(['rm', '--force', '--volumes', ...names]);
  dockerSucceeds(['network', 'rm', `k3d-${cluster}`]);
  dockerSucceeds(['volume', 'rm', `k3d-${cluster}-images`]);
}

export function deleteCluster(cluster) {
  if (!findNodes(cluster).length) return info('No clusters found');
  info(`Deleting cluster '${cluster}'`);
  removeCluster(cluster);
  info('Removing cluster details from default kubeconfig...');
  if (kubeconfigPaths().length === 1) {
    editKubeconfig(defaultKubeconfig(), (config) => {
      dropEntry(config, `k3d-${cluster}`, `admin@k3d-${cluster}`);
      if (config['current-context'] === `k3d-${cluster}`)
        config['current-context'] = config.contexts.at(-1)?.name ?? '';
    });
  }
  info(`Successfully deleted cluster ${cluster}!`);
}
