// What a server does when nodes are added and removed.
import { join } from 'node:path';
import { reconciler, unless } from '../provisioner/kube.ts';
import { etcd, members } from './datastore.ts';
import { familyOf, hostOf } from './families.ts';
import { readIfThere } from './files.ts';
import { log, retry } from './log.ts';
import { passwordSecret, SECRETS } from './supervisor.ts';

const ADVERTISED = 'lab.test/api-address';
/** As with the real k3s, this finalizer makes the deletion of a server's Node wait until its etcd member is removed. */
const ETCD_FINALIZER = 'wrangler.cattle.io/managed-etcd-controller';
/** A member is removed by this name, so a server that has joined again under a new name is kept. */
const MEMBER_NAME = 'etcd.k3s.cattle.io/node-name';
const LEASE_MS = 15_000;
const isReady = ({ status }) => status.conditions?.some(({ type, status }) => type === 'Ready' && status === 'True');
export const serverAddresses = (nodes) =>
  nodes.map(({ metadata }) => metadata.annotations?.[ADVERTISED]).filter(Boolean);

async function removeMember(name) {
  const member = (await members()).find((candidate) => candidate.name === name);
  if (!member) return;
  log.info(`Removing name=${member.name} id=${member.ID} from etcd`);
  await etcd('cluster/member/remove', { ID: member.ID });
}

async function forget({ kube, usesEtcd }, { name, annotations }) {
  await kube.remove(`${SECRETS}/${passwordSecret(name)}`);
  const member = usesEtcd && annotations?.[MEMBER_NAME];
  if (member && (await members()).length > 1) await removeMember(member);
}

async function finalize(server, { metadata }) {
  await forget(server, metadata);
  await server.kube.patch(`/api/v1/nodes/${metadata.name}`, { metadata: { finalizers: null } }).catch(unless(404));
}

async function publishEndpoints(kube, addresses, port) {
  const ips = addresses.map(hostOf);
  const ports = [{ name: 'https', port, protocol: 'TCP' }];
  await kube.apply('/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes', {
    apiVersion: 'discovery.k8s.io/v1',
    kind: 'EndpointSlice',
    metadata: { name: 'kubernetes', labels: { 'kubernetes.io/service-name': 'kubernetes' } },
    addressType: `IPv${familyOf(ips[0])}`,
    endpoints: ips.map((ip) => ({ addresses: [ip], conditions: { ready: true } })),
    ports,
  });
}

async function markAsServer({ kube, config, usesEtcd }, { metadata }, address) {
  const roles = ['control-plane', config.version.startsWith('v1.33.') && 'master', usesEtcd && 'etcd'].filter(Boolean);
  const labels = Object.fromEntries(roles.map((role) => [`node-role.kubernetes.io/${role}`, 'true']));
  const member = usesEtcd && readIfThere(join(config.data, 'server/db/etcd/name'))?.trim();
  const annotations = { [ADVERTISED]: address, ...(member && { [MEMBER_NAME]: member }) };
  const has = (wanted, present = {}) => Object.entries(wanted).every(([key, value]) => present[key] === value);
  if (has(annotations, metadata.annotations) && has(labels, metadata.labels)) return;
  await kube.patch(`/api/v1/nodes/${metadata.name}`, {
    metadata: { labels, annotations, ...(usesEtcd && { finalizers: [ETCD_FINALIZER] }) },
  });
}

export function watchMembership(server) {
  const { kube, node, settings, usesEtcd } = server;
  const [own] = server.addresses;
  let published = '';
  const sync = reconciler(async () => {
    const self = nodes().find(({ metadata }) => metadata.name === node.name);
    const leaving = nodes().filter(({ metadata }) => metadata.deletionTimestamp);
    // k3s does this on the server that holds a lease. Here it is always the server that leaves, which is the hardest
    // case: it removes its own member and can then no longer write, and the others take over when its lease expires.
    for (const each of leaving) {
      const { annotations, deletionTimestamp } = each.metadata;
      const leaseLeft = annotations?.[MEMBER_NAME] ? Date.parse(deletionTimestamp) + LEASE_MS - Date.now() : 0;
      if (each !== self && leaseLeft > 0) setTimeout(sync, leaseLeft);
      else if (each === self && usesEtcd && (await members()).length > 1) await forget(server, each.metadata);
      else await finalize(server, each);
    }
    if (self && !leaving.includes(self)) await markAsServer(server, self, own);
    server.addresses = [...new Set([own, ...(usesEtcd ? serverAddresses(nodes().filter(isReady)) : [])])].sort();
    if (published === server.addresses.join()) return;
    await publishEndpoints(kube, server.addresses, settings.HTTPSPort);
    published = server.addresses.join();
  });
  const nodes = kube.watch('/api/v1/nodes', ({ metadata }, event) => {
    if (event === 'DELETED') retry(() => forget(server, metadata), 1000);
    sync();
  });
  server.nodeAt = (ip) =>
    nodes().find(({ status }) => status.addresses?.some(({ address }) => address === ip))?.metadata.name;
  sync();
}
