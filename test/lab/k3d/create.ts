import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { milliseconds } from '../k3s/flags.ts';
import { K3S_VERSIONS } from '../k3s/launcher.ts';
import {
  defaultKubeconfig,
  findNodes,
  info,
  kubeconfigOf,
  logLine,
  nodesOf,
  removeCluster,
  startNodes,
  withRole,
} from './cluster.ts';
import { resolveConfig, valuesFor } from './config.ts';
import {
  BORROWED,
  docker,
  dockerSucceeds,
  ensureImage,
  k3sFiles,
  labelFlags,
  nodeFlags,
  PREPARE_NODE,
  putFiles,
  repeat,
  startNode,
} from './docker.ts';
import { mergeEntry } from './kubeconfig.ts';

const REGISTRIES = '/etc/rancher/k3s/registries.yaml';
const ENTRYPOINT = '/bin/k3d-entrypoint.sh';
const PROXY_IMAGE = 'ghcr.io/k3d-io/k3d-proxy:5.9.0';
const ANONYMOUS_VOLUMES = ['/var/lib/rancher/k3s', '/var/lib/kubelet', '/var/lib/cni', '/var/log'];

/** Forwards each port to the first node that responds on it. */
const PROXY = `const net = require('node:net');
const [nodes, ports] = process.argv.slice(1).map((list) => list.split(','));
function forward(client, port, [node, ...others]) {
  if (!node) return client.destroy();
  const next = () => forward(client, port, others);
  const server = net.connect({ port, host: node, noDelay: true }, () => {
    server.off('error', next).on('error', () => client.destroy());
    client.on('close', () => server.destroy()).pipe(server).pipe(client);
  }).on('error', next);
}
for (const port of ports) {
  net.createServer({ noDelay: true }, (client) => forward(client.on('error', () => {}), port, nodes)).listen(port);
}`;

/** With k3d, a server drains its node when it is stopped, and uncordons the node when it starts. */
const RUN_NODE = `[ "$1" = server ] || exec /bin/k3s "$@"
set +e
/bin/k3s "$@" &
k3s=$!
node=$(hostname)
stop() {
  kubectl drain "$node" --disable-eviction --ignore-daemonsets --delete-emptydir-data --force
  kill $k3s
  wait $k3s
}
while kill -0 $k3s && ! kubectl uncordon "$node" >/dev/null 2>&1; do sleep 3; done
trap stop TERM
wait $k3s
`;

function pullImage(image) {
  const version = K3S_VERSIONS.find((candidate) => image.endsWith(`:${candidate.replace('+', '-')}`));
  if (!version)
    throw new Error(`docker failed to pull image '${image}': manifest unknown (the lab has ${K3S_VERSIONS})`);
  ensureImage(image, '/bin/k3s', { ...k3sFiles(version), [ENTRYPOINT]: PREPARE_NODE + RUN_NODE });
}

function createNode({ name, image, network, labels, volumes, env, command, registries, extra = [] }) {
  pullImage(image);
  docker([
    ...['create', ...nodeFlags(name), '--restart=unless-stopped', '--network', network, '--entrypoint', ENTRYPOINT],
    ...[
      ...labelFlags(labels),
      ...repeat('--volume', [
        ...volumes,
        ...ANONYMOUS_VOLUMES.filter((path) => !volumes.some((volume) => volume.split(':')[1] === path)),
      ]),
    ],
    ...[...repeat('--env', env), '--add-host=host.k3d.internal:host-gateway', ...extra, image, ...command],
  ]);
  if (registries) putFiles(name, { [REGISTRIES]: registries });
}

async function freePort() {
  const probe = createServer().listen(0);
  await once(probe, 'listening');
  const { port } = probe.address();
  probe.close();
  return port;
}

async function createContainers(config) {
  const { name, api } = config;
  const prefix = `k3d-${name}`;
  const network = config.network ?? prefix;
  const token = config.token ?? randomBytes(10).toString('hex');
  const port = api.port && api.port !== 'random' ? api.port : await freePort();
  const url = `https://${prefix}-server-0:6443`;
  const labels = {
    app: 'k3d',
    'k3d.version': 'v5.9.0',
    'k3d.cluster': name,
    'k3d.cluster.network': network,
    'k3d.cluster.imageVolume': `${prefix}-images`,
    'k3d.cluster.token': token,
    'k3d.cluster.url': url,
  };
  const apiLabels = {
    'k3d.server.api.host': api.host,
    'k3d.server.api.hostIP': api.hostIP,
    'k3d.server.api.port': port,
  };
  const apiPort = `${api.hostIP}:${port}:6443`;
  if (!dockerSucceeds(['network', 'inspect', network])) {
    const subnet = config.subnet && config.subnet !== 'auto' ? ['--subnet', config.subnet] : [];
    docker(['network', 'create', '--label=app=k3d', ...subnet, network]);
  }
  docker(['volume', 'create', ...labelFlags({ app: 'k3d', 'k3d.cluster': name }), `${prefix}-images`]);

  const nodes = ['server', 'agent'].flatMap((role) =>
    Array.from({ length: config[`${role}s`] }, (_, index) => ({ role, index, name: `${prefix}-${role}-${index}` })),
  );
  const isDirect = ({ filters }) => filters.some((filter) => filter.endsWith(':direct'));
  for (const { role, index, name: node } of nodes) {
    const own = (items) => valuesFor(items, role, index);
    const first = node === nodes[0].name;
    const serverArgs = [
      '--tls-san',
      api.host,
      '--tls-san',
      `${prefix}-serverlb`,
      ...(first && config.servers > 1 ? ['--cluster-init'] : []),
    ];
    const published = [...own(config.ports.filter(isDirect)), ...(first && !config.balancer ? [apiPort] : [])];
    info(`Creating node '${node}'`);
    createNode({
      name: node,
      image: config.image,
      network,
      labels: { ...labels, 'k3d.role': role, ...(role === 'server' && apiLabels) },
      volumes: [`${prefix}-images:/k3d/images`, ...own(config.volumes)],
      env: [
        `K3S_TOKEN=${token}`,
        'K3S_KUBECONFIG_OUTPUT=/output/kubeconfig.yaml',
        ...(first ? [] : [`K3S_URL=${url}`]),
        ...own(config.env),
      ],
      command: [
        role,
        ...(role === 'server' ? serverArgs : []),
        ...own(config.args),
        ...repeat('--node-label', own(config.nodeLabels)),
      ],
      registries: config.registries,
      extra: [
        ...[
          ...repeat('--publish', published),
          ...repeat('--label', own(config.labels)),
          ...repeat('--add-host', config.aliases),
        ],
        ...(config.memory[role] ? ['--memory', config.memory[role]] : []),
      ],
    });
  }

  const proxied = config.ports.filter((item) => !isDirect(item)).map(({ value }) => value);
  if (!config.balancer && proxied.length)
    throw new Error("port-mapping of type 'proxy' specified, but loadbalancer is disabled");
  if (!config.balancer) return;
  ensureImage(PROXY_IMAGE, '/usr/bin/node');
  const ports = [apiPort, ...proxied];
  docker([
    ...['create', '--name', `${prefix}-serverlb`, '--init', '--restart=unless-stopped', '--network', network],
    ...[
      ...labelFlags({ ...labels, 'k3d.role': 'loadbalancer' }),
      ...repeat('--volume', BORROWED),
      ...repeat('--publish', ports),
    ],
    ...[PROXY_IMAGE, '-e', PROXY, nodes.map((node) => node.name).join()],
    [...new Set(ports.map((mapping) => Number.parseInt(mapping.split(':').at(-1), 10)))].join(),
  ]);
}

export async function createCluster({ flags, operands }) {
  const config = resolveConfig(flags, operands[0]);
  const timeout = milliseconds(config.timeout);
  if (findNodes(config.name).length) {
    throw new Error(`Failed to create cluster '${config.name}' because a cluster with that name already exists`);
  }
  try {
    await createContainers(config);
    info(`Starting cluster '${config.name}'`);
    for (const { name } of withRole(nodesOf(config.name), 'server')) await startNode(name, timeout);
    await startNodes(nodesOf(config.name), timeout);
  } catch ({ message }) {
    console.error(logLine('ERRO', message));
    if (!config.rollBack) throw new Error('Cluster creation FAILED, rollback deactivated.');
    removeCluster(config.name);
    throw new Error('Cluster creation FAILED, all changes have been rolled back!');
  }
  info(`Cluster '${config.name}' created successfully!`);
  if (config.updateKubeconfig) mergeEntry(defaultKubeconfig(), kubeconfigOf(config.name), config.switchContext);
}

/**
 * A new node is copied from a node of the same role, or else from a server. If it inherits no server address, it joins
 * through the load balancer.
 */
export async function addNodes({ flags, operands: [base] }) {
  if (!base) throw new Error('accepts 1 arg(s), received 0');
  const role = flags.role ?? 'agent';
  if (!['agent', 'server'].includes(role)) throw new Error(`Unknown node role '${role}'`);
  const nodes = nodesOf(flags.cluster);
  const [model] = [...withRole(nodes, role), ...withRole(nodes, 'server')];
  const { labels, Config, HostConfig } = model;
  const [entrance] = [...withRole(nodes, 'loadbalancer'), ...withRole(nodes, 'server')];
  const hasUrl = Config.Env.some((variable) => variable.startsWith('K3S_URL='));
  const registries = docker(['exec', model.name, 'sh', '-c', `cat ${REGISTRIES} 2>/dev/null || true`]);
  for (let index = 0; index < Number(flags.replicas ?? 1); index++) {
    const name = `k3d-${base}-${index}`;
    createNode({
      name,
      image: flags.image ?? Config.Image,
      network: labels['k3d.cluster.network'],
      labels: { ...labels, 'k3d.role': role },
      volumes: HostConfig.Binds.filter((bind) => !BORROWED.includes(bind)),
      env: [...Config.Env, ...(hasUrl ? [] : [`K3S_URL=https://${entrance.name}:6443`])],
      command: [
        ...(labels['k3d.role'] === role ? Config.Cmd.filter((arg) => arg !== '--cluster-init') : [role]),
        ...[...(flags['k3s-arg'] ?? []), ...repeat('--node-label', flags['k3s-node-label'])],
      ],
      registries,
      extra: flags.memory ? ['--memory', flags.memory] : [],
    });
    await startNode(name, milliseconds(flags.timeout));
  }
  info(`Successfully created ${flags.replicas ?? 1} node(s)!`);
}
