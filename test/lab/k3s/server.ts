import { chmodSync, existsSync, mkdirSync, rmSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { connect } from '../provisioner/kube.ts';
import { authorization, get, parseToken, trustedCa } from './access.ts';
import { bootstrap, passwords } from './bootstrap.ts';
import { extendNoProxy, link, notifyReady, run, stopChildren } from './children.ts';
import { ADMIN_KUBECONFIG, commaList } from './config.ts';
import { startContainerd } from './containerd.ts';
import { adminKubeconfig, apiserverUrl, startApiserver, startControllers } from './control-plane.ts';
import { forgetRemovedMember, hasEtcdData, joinEtcd, resetEtcd, startEtcd, startSingleStore } from './datastore.ts';
import { familyOf, hostPort } from './families.ts';
import { readIfThere, save } from './files.ts';
import { startFront } from './front.ts';
import { checkHost, identify } from './host.ts';
import { fatal, log, retry } from './log.ts';
import { deployManifests } from './manifests.ts';
import { watchMembership } from './membership.ts';
import { startNode } from './node.ts';
import { issueServing, keptPair, kubeconfig, readTls, tlsFile } from './pki.ts';
import { CRITICAL, clusterSettings, nthAddress } from './settings.ts';
import { ensureNodePassword, nodeCertificates } from './supervisor.ts';
import { serveTunnels } from './tunnel.ts';

async function joinCluster({ config, settings, node }) {
  if (!config.token) fatal('starting kubernetes: preparing server: token is required to join a cluster');
  const token = parseToken(config.token);
  const url = new URL(config.flags.server).origin;
  const ca = await trustedCa(url, token);
  const headers = { authorization: authorization(token, 'server') };
  const reply = await get(`${url}/v1-k3s/server-bootstrap`, { ca, headers }).catch((error) => {
    const reason = error.body ? JSON.parse(error.body).message : '';
    throw new Error(
      `starting kubernetes: preparing server: failed to bootstrap cluster data: ${error.message}: ${reason}`,
    );
  });
  const cluster = JSON.parse(reply);
  const differing = Object.entries(CRITICAL).filter(([, field]) => cluster.settings[field] !== settings[field]);
  for (const [flag] of differing) log.warn(`critical configuration mismatched: ${flag}`);
  if (differing.length)
    fatal('failed to validate server configuration: critical configuration value mismatch between servers');
  for (const [name, content] of Object.entries(cluster.files)) save(tlsFile(config, name), content);
  await joinEtcd(config, node, cluster.etcd);
}

/** Returns whether the cluster runs on etcd, as k3s would see it. */
async function startDatastore(server) {
  const { config, node } = server;
  const { flags } = config;
  forgetRemovedMember(config);
  if (flags['cluster-reset']) resetEtcd(config, node);
  if (flags['datastore-endpoint'] && !hasEtcdData(config)) return false;
  if (!hasEtcdData(config) && flags.server) await joinCluster(server);
  else if (hasEtcdData(config) || flags['cluster-init'] || flags['cluster-reset']) await startEtcd(config, node);
  else await startSingleStore(config);
  return hasEtcdData(config);
}

function checkReset({ flags }, marker) {
  if (flags['cluster-reset-restore-path'] && !flags['cluster-reset']) {
    fatal('invalid flag use; --cluster-reset required with --cluster-reset-restore-path');
  }
  if (!flags['cluster-reset']) return rmSync(marker, { force: true });
  if (flags.server) {
    fatal('cannot perform cluster-reset while server URL is set - remove server from configuration before resetting');
  }
  if (existsSync(marker) && !flags['cluster-reset-restore-path']) {
    fatal(
      `Managed etcd cluster membership was previously reset, please remove the cluster-reset flag and start k3s normally. If you need to perform another cluster reset, you must first manually delete the file at ${marker}`,
    );
  }
}

/** Names are never removed from the certificate, as with k3s's listener. */
function servingCertificate({ config, settings, node }) {
  const remembered = tlsFile(config, 'dynamic-cert.json');
  const services = ['kubernetes', 'kubernetes.default', 'kubernetes.default.svc'];
  const service = nthAddress(settings.ServiceIPRange.split(',')[0], 1);
  const names = new Set([
    ...JSON.parse(readIfThere(remembered) ?? '[]'),
    ...[...services, `kubernetes.default.svc.${settings.ClusterDomain}`, service],
    ...[node.name, hostname().toLowerCase(), ...node.ips, ...node.externalIps, config.flags['advertise-address']],
    ...[config.flags['bind-address'], ...commaList(config.flags['tls-san'])],
  ]);
  save(remembered, JSON.stringify([...names]));
  const wanted = [...names].filter(Boolean);
  return keptPair(config, 'serving-kube-apiserver', 'server', () => issueServing(config, 'k3s', wanted), wanted);
}

function writeKubeconfig({ config, settings, admin }) {
  const { flags } = config;
  const loopback = familyOf(settings.ServiceIPRange.split(',')[0]) === 6 ? '::1' : '127.0.0.1';
  const host = [undefined, '0.0.0.0', '::'].includes(flags['bind-address']) ? loopback : flags['bind-address'];
  const content = kubeconfig(`https://${hostPort(host, settings.HTTPSPort)}`, readTls(config, 'server-ca.crt'), admin);
  const path = save(flags['write-kubeconfig'] || ADMIN_KUBECONFIG, content);
  if (path !== ADMIN_KUBECONFIG) link(path, ADMIN_KUBECONFIG);
  const mode = flags['write-kubeconfig-mode'] || '600';
  if (/^[0-7]+$/.test(mode)) chmodSync(path, Number.parseInt(mode, 8));
  else log.error(`Failed to set ${path} to mode ${mode}: invalid syntax`);
  if (flags['write-kubeconfig-group']) run('chgrp', [flags['write-kubeconfig-group'], path]);
  log.info(`Wrote kubeconfig ${path}`);
}

/** Unlike the server's certificates, a node's are issued at every start. */
function ownCredentials({ config, settings, node }) {
  const pairs = Object.entries(nodeCertificates(config)).map(([kind, issue]) => [kind, issue(node.name, node.ips)]);
  const [ca, clientCa] = [readTls(config, 'server-ca.crt'), readTls(config, 'client-ca.crt')];
  return { url: apiserverUrl(settings), ca, clientCa, pairs: Object.fromEntries(pairs) };
}

export async function runServer(config) {
  const resetMarker = join(config.data, 'server/db/reset-flag');
  checkReset(config, resetMarker);
  const node = identify(config);
  const settings = clusterSettings(config, node);
  const advertised = config.flags['advertise-address'] || node.externalIps[0] || node.ip;
  const [services] = settings.ServiceIPRange.split(',');
  // The API server reports this error only when it publishes its own address, which it does not do here.
  if (familyOf(advertised) !== familyOf(services))
    fatal(`service IP family "${services}" must match public address family "${advertised}"`);
  const server = {
    config,
    settings,
    node,
    passwords: passwords(config),
    addresses: [hostPort(advertised, settings.HTTPSPort)],
  };
  checkHost(config);
  extendNoProxy(settings);
  mkdirSync(join(config.data, 'server'), { recursive: true, mode: 0o700 });

  const runtime = config.flags['cluster-reset'] || startContainerd(config);
  server.usesEtcd = await startDatastore(server);
  server.authorities = await bootstrap(config, server.passwords);
  if (config.flags['cluster-reset']) {
    save(resetMarker, '');
    await stopChildren();
    log.info(
      'Managed etcd cluster membership has been reset, restart without --cluster-reset flag now. Backup and delete the server/db directory on each peer etcd server and rejoin the nodes',
    );
    process.exit(0);
  }

  const serving = servingCertificate(server);
  Object.assign(server, adminKubeconfig(config, settings));
  if (settings.EgressSelectorMode !== 'disabled') server.tunnels = serveTunnels((address) => server.nodeAt?.(address));
  await startFront(server, serving);
  startApiserver(server);
  writeKubeconfig(server);
  const credentials = ownCredentials(server);
  server.kube = connect(server.adminPath);
  await retry(() => server.kube.get('/readyz'), 100);
  server.ready = true;
  log.info('Kube API server is now running');

  startControllers(server);
  watchMembership(server);
  const deployed = deployManifests(server);
  ensureNodePassword(server.kube, node.name, node.password).catch(({ message }) => log.warn(message));
  await deployed;
  // k3d waits for this line.
  log.info('Cluster dns configmap has been set successfully');
  // As with k3s, the unit is active before the kubelet has run.
  log.info('k3s is up and running');
  await notifyReady();
  await runtime;
  await startNode(config, settings, node, credentials);
}
