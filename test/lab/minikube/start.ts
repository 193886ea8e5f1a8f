import { randomUUID } from 'node:crypto';
import { availableParallelism, totalmem } from 'node:os';
import { docker } from '../k3d/docker.ts';
import { milliseconds } from '../k3s/flags.ts';
import { K3S_VERSIONS } from '../k3s/launcher.ts';
import { applyStorageClasses, bootNode, ensureNetwork } from './node.ts';
import { exit, loadProfile, saveProfile, states, writeKubeconfig } from './profile.ts';

const RESERVED = ['start', 'stop', 'status', 'delete', 'config', 'open', 'profile', 'addons', 'cache', 'logs'];
const VERSIONS = K3S_VERSIONS.map((version) => version.split('+')[0]);
const list = (values = []) => values.flatMap((value) => value.split(','));

function checkHost(name, flags) {
  if (!/^[a-z\d][a-z\d-]*[a-z\d]$/i.test(name)) exit('MK_USAGE', `Profile name '${name}' is not valid`);
  if (RESERVED.includes(name)) exit('MK_USAGE', `Profile name "${name}" is reserved keyword`);
  const driver = flags.driver ?? flags['vm-driver'] ?? 'docker';
  if (driver !== 'docker') exit('DRV_UNSUPPORTED_OS', `The driver '${driver}' is not supported by the lab's stand-in`);
  try {
    docker(['version']);
  } catch ({ message }) {
    exit('PROVIDER_DOCKER_NOT_RUNNING', message);
  }
  if (process.getuid() === 0 && !flags.force) {
    exit('DRV_AS_ROOT', 'The "docker" driver should not be used with root privileges.');
  }
}

function resources({ cpus = '2', memory = '3072', force }) {
  const machine = { cpus: availableParallelism(), memory: Math.floor(totalmem() / 2 ** 20) };
  const words = (value, all) => ({ max: all, 'no-limit': 0 })[value];
  const CPUs = words(cpus, machine.cpus) ?? Number(cpus);
  const [, amount, unit] = memory.match(/^([\d.]+) ?([kmg]?)i?b?$/i) ?? [];
  const Memory =
    words(memory, machine.memory - 1024) ?? Math.floor(amount * ({ k: 1 / 1024, g: 1024 }[unit?.toLowerCase()] ?? 1));
  if (Number.isNaN(Memory)) exit('MK_USAGE', `Unable to parse memory '${memory}'`);
  const refuse = (reason, message) => (force ? console.error(`X ${message}`) : exit(reason, message));
  const [asked, megabytes] = [`Requested cpu count ${CPUs} is`, `Requested memory allocation ${Memory}MiB is`];
  if (CPUs !== 0 && !(CPUs >= 2)) refuse('RSRC_INSUFFICIENT_CORES', `${asked} less than the minimum allowed of 2`);
  if (CPUs > machine.cpus)
    refuse('RSRC_INSUFFICIENT_CORES', `${asked} greater than the available cpus of ${machine.cpus}`);
  if (Memory && Memory < 1800)
    refuse('RSRC_INSUFFICIENT_REQ_MEMORY', `${megabytes} less than the usable minimum of 1800MB`);
  if (Memory > machine.memory)
    refuse('RSRC_OVER_ALLOC_MEM', `${megabytes} more than your system limit ${machine.memory}MB.`);
  return { CPUs, Memory };
}

function kubernetesVersion(flags, existing) {
  const current = existing?.KubernetesConfig.KubernetesVersion;
  const wanted = (flags['kubernetes-version'] || current || 'stable')
    .replace(/^(?=\d)/, 'v')
    .replace(/^(stable|latest)$/, 'v1.35.1');
  if (current && wanted.localeCompare(current, 'en', { numeric: true }) < 0) {
    exit('K8S_DOWNGRADE_UNSUPPORTED', `Unable to safely downgrade existing Kubernetes ${current} cluster to ${wanted}`);
  }
  if (!VERSIONS.includes(wanted))
    exit('K8S_INSTALL_FAILED', `Failed to download Kubernetes ${wanted}: the lab has ${VERSIONS}`);
  return wanted;
}

function newProfile(name, flags) {
  const defaults = flags['install-addons'] === false ? [] : ['default-storageclass', 'storage-provisioner'];
  return {
    Name: name,
    UUID: randomUUID(),
    Driver: 'docker',
    ...resources(flags),
    APIServerPort: Number(flags['apiserver-port'] ?? 8443),
    ListenAddress: flags['listen-address'] ?? '',
    ExposedPorts: list(flags.ports),
    MountString: flags['mount-string'] ?? '',
    Addons: Object.fromEntries([...defaults, ...list(flags.addons)].map((addon) => [addon, true])),
    KubernetesConfig: {
      ClusterName: name,
      ContainerRuntime: flags['container-runtime'] || 'docker',
      ServiceCIDR: flags['service-cluster-ip-range'] ?? '10.96.0.0/12',
      DNSDomain: flags['dns-domain'] ?? 'cluster.local',
      APIServerNames: list(flags['apiserver-names']),
      APIServerIPs: list(flags['apiserver-ips']),
      ExtraOptions: flags['extra-config'] ?? [],
    },
    Nodes: [],
  };
}

export function addNode(profile) {
  const number = profile.Nodes.length + 1;
  const Name = number === 1 ? '' : `m${`${number}`.padStart(2, '0')}`;
  profile.Nodes.push({
    Name,
    IP: `${ensureNetwork(profile.Name)}.${number + 1}`,
    ControlPlane: number === 1,
    Worker: true,
  });
  saveProfile(profile);
  return profile.Nodes.at(-1);
}

function checkChanges(profile, flags) {
  if (flags['mount-string'] && flags['mount-string'] !== profile.MountString) {
    exit(
      'GUEST_MOUNT_CONFLICT',
      `Sorry, docker does not allow mounts to be changed after container creation (previous mount: '${profile.MountString}', new mount: '${flags['mount-string']})'`,
    );
  }
  for (const fixed of ['nodes', 'cpus', 'memory'].filter((flag) => flags[flag])) {
    console.error(
      `! You cannot change the ${fixed} for an existing minikube cluster. Please first delete the cluster.`,
    );
  }
}

export async function start({ name, flags }) {
  checkHost(name, flags);
  const existing = loadProfile(name);
  if (existing) checkChanges(existing, flags);
  const profile = existing ?? newProfile(name, flags);
  profile.KubernetesConfig.KubernetesVersion = kubernetesVersion(flags, existing);
  profile.KeepContext = flags['keep-context'] ?? profile.KeepContext ?? false;
  profile.EmbedCerts = flags['embed-certs'] ?? profile.EmbedCerts ?? false;
  if (flags['dry-run']) return console.log('* dry-run validation complete!');

  while (!existing && profile.Nodes.length < Number(flags.nodes ?? 1)) addNode(profile);
  ensureNetwork(name);
  saveProfile(profile);
  for (const [index, { name: node, state }] of states(profile).entries()) {
    console.log(`* Starting "${node}" node in "${name}" cluster`);
    await bootNode(profile, profile.Nodes[index], state, milliseconds(flags['wait-timeout'] ?? '6m'));
  }
  applyStorageClasses(profile);
  writeKubeconfig(profile);
  console.log(`* Done! kubectl is now configured to use "${name}" cluster and "default" namespace by default`);
}
