// What a server does as nodes come and go.
import { reconciler, unless } from '../provisioner/kube.ts';
import { etcd, members, nodeOfMember } from './datastore.ts';
import { log, retry } from './log.ts';
import { passwordSecret, SECRETS } from './supervisor.ts';

const ADVERTISED = 'lab.test/api-address';
/** With it, as on the real one, deleting a server's Node returns only when its etcd member has gone. */
const ETCD_FINALIZER = 'wrangler.cattle.io/managed-etcd-controller';
const isReady = ({ status }) => status.conditions?.some(({ type, status }) => type === 'Ready' && status === 'True');
export const serverAddresses = (nodes) =>
  nodes.map(({ metadata }) => metadata.annotations?.[ADVERTISED]).filter(Boolean);

async function removeMember(name) {
  const member = (await members()).find((candidate) => nodeOfMember(candidate) === name);
  if (!member) return;
  log.info(`Removing name=${member.name} id=${member.ID} from etcd`);
  await etcd('cluster/member/remove', { ID: member.ID });
}

async function forget({ kube, usesEtcd }, name) {
  await kube.remove(`${SECRETS}/${passwordSecret(name)}`);
  if (usesEtcd && (await members()).length > 1) await removeMember(name);
}

async function finalize(server, { metadata }) {
  await forget(server, metadata.name);
  await server.kube.patch(`/api/v1/nodes/${metadata.name}`, { metadata: { finalizers: null } }).catch(unless(404));
}

async function publishEndpoints(kube, addresses, port) {
  const ips = addresses.map((address) => address.split(':')[0]);
  const ports = [{ name: 'https', port, protocol: 'TCP' }];
  await kube.apply('/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes', {
    apiVersion: 'discovery.k8s.io/v1',
    kind: 'EndpointSlice',
    metadata: { name: 'kubernetes', labels: { 'kubernetes.io/service-name': 'kubernetes' } },
    addressType: 'IPv4',
    endpoints: ips.map((ip) => ({ addresses: [ip], conditions: { ready: true } })),
    ports,
  });
}

async function markAsServer({ kube, config, usesEtcd }, { metadata }, address) {
  const roles = ['control-plane', config.version.startsWith('v1.33.') && 'master', usesEtcd && 'etcd'].filter(Boolean);
  const labels = Object.fromEntries(roles.map((role) => [`node-role.kubernetes.io/${role}`, 'true']));
  if (metadata.annotations?.[ADVERTISED] === address && Object.keys(labels).every((key) => metadata.labels[key]))
    return;
  await kube.patch(`/api/v1/nodes/${metadata.name}`, {
    metadata: { labels, annotations: { [ADVERTISED]: address }, ...(usesEtcd && { finalizers: [ETCD_FINALIZER] }) },
  });
}

export function watchMembership(server) {
  const { kube, node, settings, usesEtcd } = server;
  const [own] = server.addresses;
  let published = '';
  const sync = reconciler(async () => {
    const self = nodes().find(({ metadata }) => metadata.name === node.name);
    const leaving = nodes().filter(({ metadata }) => metadata.deletionTimestamp);
    // Another server does it where there is one, since a member that removes itself can write no more.
    for (const each of leaving) if (each !== self || (await members()).length === 1) await finalize(server, each);
    if (self && !leaving.includes(self)) await markAsServer(server, self, own);
    server.addresses = [...new Set([own, ...(usesEtcd ? serverAddresses(nodes().filter(isReady)) : [])])].sort();
    if (published === server.addresses.join()) return;
    await publishEndpoints(kube, server.addresses, settings.HTTPSPort);
    published = server.addresses.join();
  });
  const nodes = kube.watch('/api/v1/nodes', ({ metadata }, event) => {
    if (event === 'DELETED') retry(() => forget(server, metadata.name), 1000);
    sync();
  });
  sync();
}
