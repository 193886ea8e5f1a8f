// The stand-in for k3d.
import { existsSync } from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';
import { milliseconds } from '../k3s/flags.ts';
import { printTable } from '../k3s/token-command.ts';
import {
  defaultKubeconfig,
  deleteCluster,
  describeCluster,
  describeNode,
  findNodes,
  info,
  kubeconfigOf,
  logLine,
  namesOf,
  nodesOf,
  startNodes,
  withRole,
} from './cluster.ts';
import { CREATE_FLAGS } from './config.ts';
import { addNodes, createCluster } from './create.ts';
import { docker, dockerSucceeds, importImage } from './docker.ts';
import { mergeEntry, toYaml } from './kubeconfig.ts';
import { parseOptions } from './options.ts';

const allClusters = () => [...new Set(findNodes().map(({ labels }) => labels['k3d.cluster']))];
const chosen = ({ flags, operands }) => (flags.all ? allClusters() : operands.length ? operands : ['k3s-default']);

function print({ output, 'no-headers': bare }, items, header, row) {
  if (output === 'json') console.log(JSON.stringify(items));
  else if (output === 'yaml') console.log(toYaml(items));
  else if (items.length || !bare) printTable([...(bare ? [] : [header]), ...items.map(row)]);
}

function listClusters({ flags, operands }) {
  const clusters = (operands.length ? operands : allClusters()).map((name) => describeCluster(nodesOf(name)));
  print(flags, clusters, ['NAME', 'SERVERS', 'AGENTS', 'LOADBALANCER'], (cluster) => [
    cluster.name,
    `${cluster.serversRunning}/${cluster.serversCount}`,
    `${cluster.agentsRunning}/${cluster.agentsCount}`,
    Boolean(cluster.hasLoadbalancer),
  ]);
}

function listNodes({ flags }) {
  const row = ({ name, role, runtimeLabels, State }) => [name, role, runtimeLabels['k3d.cluster'], State.Status];
  print(flags, findNodes().map(describeNode), ['NAME', 'ROLE', 'CLUSTER', 'STATUS'], row);
}

function importImages({ flags, operands }) {
  if (!['auto', 'direct', 'tools-node'].includes(flags.mode ?? 'auto'))
    throw new Error(`Unknown image import mode '${flags.mode}'`);
  const images = operands.filter((image) => existsSync(image) || dockerSucceeds(['image', 'inspect', image]));
  if (!images.length) throw new Error('Failed to import image(s): No valid images specified');
  for (const cluster of flags.cluster ?? ['k3s-default']) {
    const nodes = namesOf(withRole(nodesOf(cluster), 'server', 'agent'));
    for (const image of images) importImage(nodes, image, existsSync(image));
  }
  info(`Successfully imported ${images.length} image(s)`);
}

function mergeKubeconfig(name, flags) {
  const own = join(homedir(), `.config/k3d/kubeconfig-${name}.yaml`);
  const path = flags.output ?? (flags['kubeconfig-merge-default'] ? defaultKubeconfig() : own);
  mergeEntry(path, kubeconfigOf(name), flags['kubeconfig-switch-context'] ?? true);
  console.log(path);
}

const forEach = (act) => async (command) => {
  for (const name of chosen(command)) await act(name, command.flags);
};

const COMMANDS = {
  'cluster create': [createCluster, CREATE_FLAGS],
  'cluster list': [listClusters, 'output/o no-headers? token?'],
  'cluster start': [
    forEach((name, flags) => startNodes(nodesOf(name), milliseconds(flags.timeout))),
    'all/a? wait? timeout',
  ],
  'cluster stop': [forEach((name) => docker(['stop', ...namesOf(nodesOf(name))])), 'all/a?'],
  'cluster delete': [forEach(deleteCluster), 'all/a?'],
  'kubeconfig get': [forEach((name) => process.stdout.write(`---\n${toYaml(kubeconfigOf(name))}`)), 'all/a?'],
  'kubeconfig merge': [
    forEach(mergeKubeconfig),
    'all/a? output/o kubeconfig-merge-default/d? kubeconfig-switch-context/s?',
  ],
  'node create': [addNodes, 'cluster/c role replicas image/i memory wait? timeout k3s-arg* k3s-node-label*'],
  'node list': [listNodes, 'output/o no-headers?'],
  'node delete': [({ operands }) => docker(['rm', '--force', '--volumes', ...operands]), ''],
  'image import': [importImages, 'cluster/c* mode/m keep-tarball/k? keep-tools/t?'],
};

async function main([noun, verb, ...args]) {
  if (noun === 'version' || noun === '--version')
    return console.log('k3d version v5.9.0\nk3s version v1.34.3-k3s1 (default)');
  const [command, spec] = COMMANDS[`${noun} ${{ ls: 'list', rm: 'delete', write: 'merge' }[verb] ?? verb}`] ?? [];
  if (!command) throw new Error(`unknown command "${noun} ${verb}" for "k3d"`);
  await command(parseOptions(args, `${spec} verbose? trace? timestamps?`));
}

await main(process.argv.slice(2)).catch(({ message }) => {
  console.error(logLine('FATA', message));
  process.exit(1);
});
