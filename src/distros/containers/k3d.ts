import { join } from 'node:path';
import { stringify } from 'yaml';
import { mirrorEndpoint } from '../../download/registry.ts';
import { pollUntil } from '../../engine/async.ts';
import { messageOf, SlipwayError } from '../../engine/errors.ts';
import { log } from '../../engine/log.ts';
import type { Activity } from '../../engine/plan.ts';
import { mergeConfig, valueAt } from '../../engine/values.ts';
import { yamlText } from '../../engine/yaml.ts';
import { removeTree } from '../../host/delete.ts';
import { makeDirectory } from '../../host/files.ts';
import { clusterDirectory, volumeDirectory } from '../../host/paths.ts';
import type { ProxyEnvironment } from '../../host/proxy.ts';
import type { Settings } from '../../settings/table.ts';
import type { Distro, LocalCluster } from '../distro.ts';
import { agentBringsTraefik } from '../k3s/config.ts';
import { containerDistro } from './container-distro.ts';
import {
  type Config,
  firstFreePort,
  freeIngressPorts,
  isFree,
  LOOPBACK,
  listAt,
  readDistroConfig,
} from './distro-config.ts';
import { nodeProxy } from './proxy.ts';
import { digestOf } from './record.ts';
import { CA_FILE, registryDirectory } from './registries.ts';
import {
  findCluster,
  hasImage,
  isRunning,
  listContainers,
  pullFromMirror,
  runtime,
  runtimeOf,
  withRole,
} from './runtime.ts';
import { type IngressPorts, runTool, type ToolOptions } from './tool.ts';

const DEFAULT_API_PORT = 6443;
const NODE_POLL_MS = 2_000;
const VOLUME_PATH = '/var/lib/rancher/k3s/storage';
const ROOTLESS_ARGUMENT = '--kubelet-arg=feature-gates=KubeletInUserNamespace=true';
/** k3s and its containerd trust every file in this directory. */
const CA_IN_NODES = '/etc/ssl/certs/slipway-ca.crt';
const SERVERS = ['server:*'];
const NODES = ['server:*', 'agent:*'];

export const k3d: Distro = containerDistro({
  type: 'k3d',
  capabilities: { ingress: true, metricsServer: true, loadBalancer: true },
  volumePathInNodes: VOLUME_PATH,
  workers: ({ settings }) => workersOf(settings),

  shape(site) {
    const { settings } = site;
    userConfig(settings);
    return {
      '--distro-config': digestOf(settings.distroConfig, 'distribution config'),
      '--ingress': settings.ingress !== false,
      '--metrics-server': settings.metricsServer !== false,
      K3D_SERVERS: settings.k3dServers ?? 1,
      K3D_API_PORT: settings.k3dApiPort,
    };
  },

  async cautions({ settings }) {
    if (!settings.registryMirror || !valueAt(userConfig(settings), 'registries', 'config')) return [];
    return [`registries.config in ${settings.distroConfig} overrides --registry-mirror in the nodes.`];
  },

  find: (site, signal) => findCluster('k3d', site, signal),

  async make(site, activity) {
    // Agents reach the servers by these names.
    const servers = Array.from({ length: site.settings.k3dServers ?? 1 }, (_, index) => `server-${index}`);
    const names = [...servers, 'serverlb'].map((node) => `k3d-${site.name}-${node}`);
    const proxy = await nodeProxy(site, activity.signal, names);
    const hasBalancer = !valueAt(userConfig(site.settings), 'options', 'k3d', 'disableLoadbalancer');
    const ports = hasBalancer ? await freeIngressPorts(site.settings) : undefined;
    const input = asK3dText(k3dConfig(site, { apiPort: await apiPortOf(site), ports, proxy }));
    await fetchFromMirror(site, activity);
    // k3d leaves a copy of its configuration, with any proxy password, in the temporary directory.
    const scratch = join(clusterDirectory(site.key), 'tmp');
    await makeDirectory(scratch, { mode: 0o700 });
    try {
      await runK3d(site, ['cluster', 'create', '--config', '-'], activity, {
        input,
        env: { ...DOLLAR, TMPDIR: scratch },
      });
    } finally {
      await removeTree(scratch, 'own');
    }
    return ports;
  },

  async addWorker(site, activity) {
    const taken = (await listContainers('k3d', site, activity.signal)).map(({ name }) => `${name}-`);
    // Node names must be unique across all clusters, so they include the cluster's name.
    const nameOf = (index: number): string => `${site.name}-agent-${index}`;
    let index = 0;
    while (taken.some((name) => name.startsWith(`k3d-${nameOf(index)}-`))) index++;
    const rootless = site.facts.runtime?.rootless ? [`--k3s-arg=${ROOTLESS_ARGUMENT}`] : [];
    await runK3d(
      site,
      ['node', 'create', nameOf(index), '--cluster', site.name, '--role', 'agent', ...rootless],
      activity,
    );
  },

  async removeWorker(site, node, activity) {
    if (withRole(await listContainers('k3d', site, activity.signal), 'agent').some(({ name }) => name === node))
      await runK3d(site, ['node', 'delete', node], activity);
  },

  importImage: (site, archive, activity) =>
    runK3d(site, ['image', 'import', archive, '--cluster', site.name, '--mode', 'direct'], activity),

  kubeconfig: (site, activity) => runK3d(site, ['kubeconfig', 'get', site.name], activity, { quiet: true }),
  start,
  stop: (site, activity) => runK3d(site, ['cluster', 'stop', site.name], activity),
  delete: (site, activity) => runK3d(site, ['cluster', 'delete', site.name], activity),
});

async function runK3d(
  site: LocalCluster,
  args: string[],
  activity: Activity,
  options: ToolOptions = {},
): Promise<string> {
  const env = {
    // k3d reads these two variables itself, unparsed, and they would override its configuration file.
    K3D_SERVERS: undefined,
    K3D_AGENTS: undefined,
    ...(await socketEnvironment(site, activity.signal)),
    ...options.env,
  };
  return runTool('k3d', site, args, activity, { ...options, env });
}

/** k3d supports only Docker's API, which Podman serves on a separate socket. */
async function socketEnvironment({ facts }: LocalCluster, signal: AbortSignal): Promise<Record<string, string>> {
  if (runtimeOf(facts) !== 'podman') return {};
  const ask = async (...args: string[]): Promise<string> =>
    (await runtime(facts, args, { signal })).trim().replace(/^unix:\/\//, '');
  const inside = await ask('info', '--format', '{{.Host.RemoteSocket.Path}}');
  if (process.env.DOCKER_HOST) return { DOCKER_SOCK: inside };
  const outside =
    facts.os === 'darwin'
      ? await ask('machine', 'inspect', '--format', '{{.ConnectionInfo.PodmanSocket.Path}}')
      : inside;
  return { DOCKER_HOST: `unix://${outside}`, DOCKER_SOCK: inside };
}

/**
 * A worker that was added later may reach its server only through the load balancer, but k3d starts the load balancer
 * only after every worker has registered. Here it still starts after the nodes, so that it does not take a node's IP
 * address.
 */
async function startBalancerEarly(site: LocalCluster, signal: AbortSignal): Promise<void> {
  const containers = await pollUntil(
    async () => {
      const found = await listContainers('k3d', site, signal);
      return withRole(found, 'server', 'agent').every(isRunning) && found;
    },
    signal,
    NODE_POLL_MS,
  );
  for (const { name } of withRole(containers, 'loadbalancer')) await runtime(site.facts, ['start', name], { signal });
}

async function start(site: LocalCluster, activity: Activity): Promise<void> {
  const ended = new AbortController();
  const balancer = startBalancerEarly(site, AbortSignal.any([activity.signal, ended.signal])).catch((error) =>
    log(`starting the load balancer early: ${messageOf(error)}`),
  );
  try {
    await runK3d(site, ['cluster', 'start', site.name], activity);
  } finally {
    ended.abort();
    await balancer;
  }
}

async function apiPortOf({ settings: { k3dApiPort } }: LocalCluster): Promise<number> {
  if (k3dApiPort === undefined) return firstFreePort(DEFAULT_API_PORT);
  if (await isFree(k3dApiPort)) return k3dApiPort;
  throw new SlipwayError('port-taken', `K3D_API_PORT is ${k3dApiPort}, and another process listens on that port.`, {
    fix: 'Stop that process, or set K3D_API_PORT to a free port.',
  });
}

/** k3d pulls missing images with the host's runtime, which does not use the mirror, so they are pulled here first. */
async function fetchFromMirror(site: LocalCluster, activity: Activity): Promise<void> {
  if (!site.settings.registryMirror) return;
  const [, version] = /k3d version v?(\S+)/.exec(await runK3d(site, ['version'], activity, { quiet: true })) ?? [];
  const helpers = version ? ['proxy', 'tools'].map((helper) => `ghcr.io/k3d-io/k3d-${helper}:${version}`) : [];
  const node = String(userConfig(site.settings).image ?? imageOf(site.settings) ?? '');
  const fetch = async (image: string): Promise<void> => {
    if (!(await hasImage(site, image, activity.signal))) await pullFromMirror(site, image, activity);
  };
  await Promise.all([...(node.includes(':') ? [node] : []), ...helpers].map(fetch));
}

/** k3d expands `$NAME` in its configuration, once and with no escape, so each `$` is written as this variable. */
export const DOLLAR = { SLIPWAY_DOLLAR: '$' };

export function asK3dText(config: Config): string {
  return yamlText(config).replaceAll('$', () => `\${SLIPWAY_DOLLAR}`);
}

const workersOf = (settings: Settings): number | undefined => settings.workers ?? settings.k3dAgents;

/** An image, or a release channel (`+stable`, `+v1.34`) that k3d looks up. */
export function imageOf({ nodeImage, kubernetesVersion: version }: Settings): string | undefined {
  if (nodeImage || !version) return nodeImage;
  if (!/^v\d+\.\d+\.\d/.test(version)) return `+${version}`;
  return `rancher/k3s:${version.includes('+') ? version.replace('+', '-') : `${version}-k3s1`}`;
}

function userConfig(settings: Settings): Config {
  return readDistroConfig(settings, [['volumes'], ['ports'], ['env'], ['options', 'k3s', 'extraArgs']]);
}

interface Chosen {
  apiPort: number;
  ports?: IngressPorts;
  proxy: ProxyEnvironment;
}

export function k3dConfig({ name, key, settings, facts }: LocalCluster, { apiPort, ports, proxy }: Chosen): Config {
  const merged = mergeConfig(
    {
      apiVersion: 'k3d.io/v1alpha5',
      kind: 'Simple',
      image: imageOf(settings),
      servers: settings.k3dServers ?? 1,
      agents: workersOf(settings) ?? 0,
      kubeAPI: { host: LOOPBACK, hostIP: LOOPBACK, hostPort: String(apiPort) },
      registries: registriesOf(settings),
    },
    userConfig(settings),
  );
  const serverArguments = [
    settings.podCidr && `--cluster-cidr=${settings.podCidr}`,
    settings.serviceCidr && `--service-cidr=${settings.serviceCidr}`,
    (settings.ingress === false || agentBringsTraefik(settings)) && '--disable=traefik',
    settings.metricsServer === false && '--disable=metrics-server',
  ].filter(Boolean);
  const volumes = [
    `${volumeDirectory(key)}:${VOLUME_PATH}`,
    ...(settings.caFile ? [`${join(registryDirectory(key), CA_FILE)}:${CA_IN_NODES}:ro`] : []),
  ];
  const mappings = ports ? [`${LOOPBACK}:${ports.http}:80`, `${LOOPBACK}:${ports.https}:443`] : [];

  // The user's lists are appended to Slipway's. The user cannot override the name or the kubeconfig options.
  return mergeConfig(merged, {
    metadata: { name },
    volumes: [...volumes.map((volume) => ({ volume, nodeFilters: NODES })), ...listAt(merged, 'volumes')],
    ports: [...mappings.map((port) => ({ port, nodeFilters: ['loadbalancer'] })), ...listAt(merged, 'ports')],
    env: [
      ...Object.entries(proxy).map(([variable, value]) => ({ envVar: `${variable}=${value}`, nodeFilters: NODES })),
      ...listAt(merged, 'env'),
    ],
    options: {
      kubeconfig: { updateDefaultKubeconfig: false, switchCurrentContext: false },
      k3s: {
        extraArgs: [
          ...serverArguments.map((arg) => ({ arg, nodeFilters: SERVERS })),
          ...(facts.runtime?.rootless ? [{ arg: ROOTLESS_ARGUMENT, nodeFilters: NODES }] : []),
          ...listAt(merged, 'options', 'k3s', 'extraArgs'),
        ],
      },
    },
  });
}

function registriesOf({ registryMirror, caFile }: Settings): Config | undefined {
  if (!registryMirror) return undefined;
  const configs = caFile && { [new URL(registryMirror).host]: { tls: { ca_file: CA_IN_NODES } } };
  return { config: stringify({ mirrors: { '*': { endpoint: [mirrorEndpoint(registryMirror)] } }, configs }) };
}
