// k3d's "Simple" configuration, from a file and from flags.
import { existsSync, readFileSync } from 'node:fs';
import { parse } from 'yaml';
import { z } from 'zod/mini';

const [text, flag, count] = [z.string(), z.boolean(), z.number()];
const some = (shape) => z.partial(z.strictObject(shape));
const filtered = (key) => z.array(some({ [key]: text, nodeFilters: z.array(text) }));

const schema = z.extend(
  some({
    metadata: some({ name: text }),
    servers: count.check(z.gte(1)),
    agents: count.check(z.gte(0)),
    kubeAPI: some({ host: text, hostIP: z.ipv4(), hostPort: text }),
    image: text,
    network: text,
    subnet: text,
    token: text,
    volumes: filtered('volume'),
    ports: filtered('port'),
    env: filtered('envVar'),
    registries: some({ config: text }),
    hostAliases: z.array(some({ ip: text, hostnames: z.array(text) })),
    options: some({
      k3d: some({
        wait: flag,
        timeout: text,
        disableLoadbalancer: flag,
        disableImageVolume: flag,
        disableRollback: flag,
      }),
      k3s: some({ extraArgs: filtered('arg'), nodeLabels: filtered('label') }),
      kubeconfig: some({ updateDefaultKubeconfig: flag, switchCurrentContext: flag }),
      runtime: some({ serversMemory: text, agentsMemory: text, labels: filtered('label') }),
    }),
  }),
  { apiVersion: z.literal('k3d.io/v1alpha5'), kind: z.literal('Simple') },
);

function readConfig(path) {
  const expand = (_match, braced, bare) => process.env[braced ?? bare] ?? '';
  const content = readFileSync(path === '-' ? 0 : path, 'utf8').replace(/\$(?:\{([^}]*)\}|([\d*#$@!?-]|\w+))/g, expand);
  const { data, error } = schema.safeParse(parse(content));
  if (data) return data;
  const describe = ({ path: where, keys, code }) =>
    `- ${where.join('.') || '(root)'}: ${keys ? `Additional property ${keys} is not allowed` : code}`;
  throw new Error(`Schema Validation failed for config file ${path}: ${error.issues.map(describe).join('\n')}`);
}

export const CREATE_FLAGS = `config/c servers/s agents/a image/i api-port network subnet token volume/v* port/p* env/e*
  k3s-arg* k3s-node-label* runtime-label* registry-config servers-memory agents-memory wait? timeout no-lb?
  no-rollback? no-image-volume? kubeconfig-update-default? kubeconfig-switch-context?`;

/** A list from the file and its flag together, as `{ value, filters }`. */
const targeted = (key, fromFile = [], fromFlags = []) => [
  ...fromFile.map((item) => ({ value: item[key], filters: item.nodeFilters ?? [] })),
  ...fromFlags.map((item) => ({ value: item.split('@')[0], filters: item.split('@')[1]?.split(';') ?? [] })),
];

function registriesText(flags, inFile) {
  if (flags['registry-config']) return readFileSync(flags['registry-config'], 'utf8');
  if (!inFile || inFile.includes('\n')) return inFile;
  if (!existsSync(inFile))
    throw new Error(`failed to open registry config file at ${inFile}: no such file or directory`);
  return readFileSync(inFile, 'utf8');
}

function checkName(name) {
  if (name.length > 32) throw new Error(`Cluster name must be <= 32 characters, but has ${name.length}`);
  if (!/^[a-z\d]([a-z\d.-]*[a-z\d])?$/i.test(name))
    throw new Error(`Invalid cluster name. '${name}' is no valid host name`);
  return name;
}

export function resolveConfig(flags, name) {
  const file = flags.config ? readConfig(flags.config) : {};
  const { k3d = {}, k3s = {}, kubeconfig = {}, runtime = {} } = file.options ?? {};
  const [, apiHost, apiPort] = flags['api-port']?.match(/^(?:(.*):)?(.*)$/) ?? [];
  const hostIP = apiHost ?? file.kubeAPI?.hostIP ?? '0.0.0.0';
  return {
    name: checkName(name ?? file.metadata?.name ?? 'k3s-default'),
    servers: Number(flags.servers ?? file.servers ?? 1),
    agents: Number(flags.agents ?? file.agents ?? 0),
    image: flags.image ?? file.image ?? 'docker.io/rancher/k3s:v1.34.3-k3s1',
    api: { hostIP, host: file.kubeAPI?.host ?? hostIP, port: apiPort ?? file.kubeAPI?.hostPort },
    network: flags.network ?? file.network,
    subnet: flags.subnet ?? file.subnet,
    token: flags.token ?? file.token,
    volumes: targeted('volume', file.volumes, flags.volume),
    ports: targeted('port', file.ports, flags.port),
    env: targeted('envVar', file.env, flags.env),
    args: targeted('arg', k3s.extraArgs, flags['k3s-arg']),
    nodeLabels: targeted('label', k3s.nodeLabels, flags['k3s-node-label']),
    labels: targeted('label', runtime.labels, flags['runtime-label']),
    aliases: (file.hostAliases ?? []).flatMap(({ ip, hostnames }) => hostnames.map((host) => `${host}:${ip}`)),
    memory: {
      server: flags['servers-memory'] ?? runtime.serversMemory,
      agent: flags['agents-memory'] ?? runtime.agentsMemory,
    },
    registries: registriesText(flags, file.registries?.config),
    timeout: flags.timeout ?? k3d.timeout,
    balancer: !(flags['no-lb'] ?? k3d.disableLoadbalancer),
    rollBack: !(flags['no-rollback'] ?? k3d.disableRollback),
    updateKubeconfig: flags['kubeconfig-update-default'] ?? kubeconfig.updateDefaultKubeconfig ?? true,
    switchContext: flags['kubeconfig-switch-context'] ?? kubeconfig.switchCurrentContext ?? true,
  };
}

function matches(filter, role, index) {
  const [, group, subset] =
    filter.match(/^(servers?|agents?|loadbalancer|all)(?::([\d,*-]+))?(?::(?:direct|proxy))?$/) ?? [];
  if (!group) throw new Error(`Failed to parse node filters: invalid format or empty subset in '${filter}'`);
  if (group === 'all') return true;
  if (!group.startsWith(role)) return false;
  if (!subset || subset === '*') return true;
  const inRange = ([from, to = from]) => index >= Number(from || 0) && index <= Number(to || index);
  return subset.split(',').some((part) => inRange(part.split('-')));
}

export const valuesFor = (items, role, index = 0) =>
  items
    .filter(({ filters }) =>
      filters.length ? filters.some((filter) => matches(filter, role, index)) : role !== 'loadbalancer',
    )
    .map(({ value }) => value);
