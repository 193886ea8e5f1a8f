// Every minikube command except `start`.
import { spawnSync } from 'node:child_process';
import { existsSync, readFileSync, rmSync } from 'node:fs';
import { containers, docker, dockerSucceeds, importImage, putFiles } from '../k3d/docker.ts';
import { kubeconfigPaths, readKubeconfig } from '../k3d/kubeconfig.ts';
import { printTable } from '../k3s/token-command.ts';
import { applyStorageClasses, bootNode, RANCHER_MARKER } from './node.ts';
import {
  containersOf,
  dropContext,
  exit,
  home,
  loadProfile,
  profileNames,
  saveProfile,
  states,
  writeKubeconfig,
} from './profile.ts';
import { addNode } from './start.ts';

const userKubeconfig = () => readKubeconfig(kubeconfigPaths()[0]);

function status({ profile, flags }) {
  const listed = userKubeconfig().clusters.some(({ name }) => name === profile.Name);
  const nodes = states(profile).map(({ name, state }, index) => ({
    Name: name,
    Host: state,
    Kubelet: state,
    APIServer: index ? 'Irrelevant' : state,
    Kubeconfig: index ? 'Irrelevant' : state !== 'Running' ? state : listed ? 'Configured' : 'Misconfigured',
    Worker: index > 0,
  }));
  const asText = ({ Name, Host, Kubelet, APIServer, Kubeconfig }) =>
    `${Name}\nhost: ${Host}\nkubelet: ${Kubelet}\napiserver: ${APIServer}\nkubeconfig: ${Kubeconfig}\n`;
  const format = (node) => flags.format?.replace(/\{\{ *\.(\w+) *\}\}/g, (_match, key) => node[key]) ?? asText(node);
  console.log(
    flags.output === 'json' ? JSON.stringify(nodes.length > 1 ? nodes : nodes[0]) : nodes.map(format).join('\n'),
  );
  const bits = (node) =>
    (node.Host === 'Running' ? 0 : 3) | (/^(Configured|Irrelevant)$/.test(node.Kubeconfig) ? 0 : 4);
  process.exitCode = nodes.reduce((mask, node) => mask | bits(node), 0);
}

function listProfiles({ flags }) {
  const summary = (profile) => {
    if (!dockerSucceeds(['version'])) return 'Unknown';
    return { Running: 'OK', Stopped: 'Stopped' }[states(profile)[0].state] ?? 'Unknown';
  };
  const valid = profileNames()
    .map(loadProfile)
    .filter(Boolean)
    .map((profile) => ({
      Name: profile.Name,
      Status: summary(profile),
      Config: profile,
      Active: profile.Name === 'minikube',
      ActiveKubeContext: userKubeconfig()['current-context'] === profile.Name,
    }));
  if (flags.output === 'json') process.stdout.write(JSON.stringify({ invalid: [], valid }));
  else printTable([['PROFILE', 'STATUS'], ...valid.map(({ Name, Status }) => [Name, Status])]);
}

function stop({ profile, flags }) {
  docker(['stop', ...containersOf(profile)]);
  if (!flags['keep-context-active']) dropContext(profile.Name);
  console.log(`* ${profile.Nodes.length} node(s) stopped.`);
}

function remove({ name, flags }) {
  for (const doomed of flags.all ? profileNames() : [name]) {
    const profile = loadProfile(doomed);
    if (!profile) console.error(`! "${doomed}" profile does not exist, trying anyways.`);
    const nodes = profile
      ? containersOf(profile)
      : containers(`name.minikube.sigs.k8s.io=${doomed}`).map((node) => node.name);
    dockerSucceeds(['rm', '--force', '--volumes', ...nodes]);
    dockerSucceeds(['volume', 'rm', ...nodes]);
    if (nodes.length) dockerSucceeds(['network', 'rm', doomed]);
    rmSync(home('profiles', doomed), { recursive: true, force: true });
    dropContext(doomed);
    console.log(`* Removed all traces of the "${doomed}" cluster.`);
  }
  if (flags.purge) rmSync(home(), { recursive: true, force: true });
}

function loadImages({ profile, operands }) {
  for (const image of operands) {
    if (!existsSync(image) && !dockerSucceeds(['image', 'inspect', image])) docker(['pull', image]);
    importImage(containersOf(profile), image, existsSync(image));
  }
}

/** Only the storage addons do anything. */
function enableAddon({ profile, operands: [addon] }) {
  profile.Addons[addon] = true;
  saveProfile(profile);
  if (addon === 'storage-provisioner-rancher') {
    for (const node of containersOf(profile)) putFiles(node, { [RANCHER_MARKER]: '' });
  }
  applyStorageClasses(profile);
  console.log(`* The '${addon}' addon is enabled`);
}

function nodeNamed(profile, node) {
  const found = containersOf(profile).find((name) => !node || name === node || name === `${profile.Name}-${node}`);
  return found ?? exit('MK_USAGE', `Node ${node} does not exist.`);
}

function deleteNode({ profile, operands: [node] }) {
  const container = nodeNamed(profile, node);
  dockerSucceeds(['rm', '--force', '--volumes', container]);
  dockerSucceeds(['volume', 'rm', container]);
  profile.Nodes.splice(containersOf(profile).indexOf(container), 1);
  saveProfile(profile);
}

function ssh({ profile, flags, operands }) {
  const args = ['exec', '-i', nodeNamed(profile, flags.node), 'sh', '-c', operands.join(' ')];
  process.exitCode = spawnSync('docker', args, { stdio: 'inherit' }).status;
}

function copy({ profile, operands: [from, to] }) {
  const [, node, path] = to.match(/^(?:([^/]*):)?(.*)$/);
  putFiles(nodeNamed(profile, node), { [path]: readFileSync(from) });
}

/** Commands that need no profile. */
export const GENERAL = { delete: remove, 'profile list': listProfiles };

export const ON_PROFILE = { status, stop };

export const ON_RUNNING_PROFILE = {
  ssh,
  cp: copy,
  ip: ({ profile }) => console.log(profile.Nodes[0].IP),
  'update-context': ({ profile }) => writeKubeconfig({ ...profile, KeepContext: false }),
  'image load': loadImages,
  'addons enable': enableAddon,
  'node add': ({ profile }) => bootNode(profile, addNode(profile), 'Nonexistent', 360_000),
  'node delete': deleteNode,
  'node list': ({ profile }) => printTable(containersOf(profile).map((name, index) => [name, profile.Nodes[index].IP])),
};
