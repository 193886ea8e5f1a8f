import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:https';
import { expect, onTestFinished, test } from 'vitest';
import { judgePodNetwork, judgeServers } from '../../../src/distros/k3s/join/pod-network.ts';
import { probeServer, settingsOfCluster, sharedServerOptions } from '../../../src/distros/k3s/join/probe.ts';
import { parseJoinToken } from '../../../src/distros/k3s/join/token.ts';
import { caFile, scratch } from '../download/servers.ts';
import { server as plainHost } from '../preflight/hosts.ts';
import { check } from '../preflight/machine.ts';

const BOOTSTRAP = 'abcdef.0123456789abcdef';
const basic = (credentials: string) => `Basic ${btoa(credentials)}`;
const CONFIG = {
  ClusterIPRanges: [
    { IP: '10.42.0.0', Mask: '//8AAA==' },
    { IP: 'fd00:42::', Mask: '/////////wAAAAAAAAAAAA==' },
  ],
  EncryptProvider: 'secretbox',
};

/** Answers as k3s does: until its API server is up, a bootstrap token is refused and Kubernetes' paths give 503. */
async function k3sServer({ turnsAway = 0, advertises = [], ca = caFile, config = CONFIG } = {}) {
  const tls = { cert: readFileSync(scratch('server.crt')), key: readFileSync(scratch('server.key')) };
  const server = createServer(tls, ({ url, headers: { authorization } }, response) => {
    const send = (status: number, body = {}) => response.writeHead(status).end(JSON.stringify(body));
    if (url === '/cacerts') return response.end(readFileSync(ca));
    const isUp = turnsAway-- <= 0;
    if (url === '/v1-k3s/encrypt/status') return send(authorization === basic('server:of-servers') ? 200 : 401);
    if (!url.startsWith('/v1-k3s/') && !isUp) return send(503);
    if (![basic('node:of-workers'), isUp && `Bearer ${BOOTSTRAP}`].includes(authorization)) return send(401);
    send(200, url.endsWith('apiservers') ? advertises : config);
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => void server.close());
  return `127.0.0.1:${server.address().port}`;
}

const probe = (address: string, token: string, more = {}) =>
  probeServer(
    { server: `https://${address}`, token: parseJoinToken(token), role: 'worker', waived: [], ...more },
    AbortSignal.timeout(25_000),
  );

test('a server that is still starting is waited for, and a wrong token is not', async () => {
  const address = await k3sServer({ turnsAway: 2 });
  expect((await probe(address, BOOTSTRAP)).config).toEqual(CONFIG);
  await expect(probe(address, `${BOOTSTRAP.slice(0, -1)}0`)).rejects.toMatchObject({ code: 'join-token-expired' });
});

test("both families' ranges and the encryption provider are copied, also where workers have their own token", async () => {
  const address = await k3sServer();
  const { config } = await probe(address, 'of-servers', { role: 'server', agentToken: 'of-workers' });
  expect(settingsOfCluster(config).podCidr).toBe('10.42.0.0/16,fd00:42::/56');
  expect(sharedServerOptions(config)['secrets-encryption-provider']).toBe('secretbox');
  const { findings } = await probe(address, 'of-servers', { role: 'server' });
  expect(findings.at(-1)).toMatchObject({ id: 'join.options', level: 'fail' });
});

test('the addresses that the servers advertise are tested, and another cluster there is not accepted', async () => {
  const [ours, theirs] = [await k3sServer(), await k3sServer({ ca: scratch('other.crt') })];
  const levelWith = async (...advertises: string[]) => {
    const { servers } = await probe(await k3sServer({ advertises }), BOOTSTRAP);
    expect(servers).toHaveLength(advertises.length);
    return judgeServers('https://203.0.113.10:6443', servers, 'worker')[0].level;
  };
  expect([await levelWith(ours), await levelWith(ours, theirs), await levelWith(theirs)]).toEqual([
    'pass',
    'warn',
    'fail',
  ]);
});

test.each([
  [false, '127.0.0.1'],
  [true, 'localhost'],
])("with flannel-external-ip %s, pod traffic goes to the server's %s", async (FlannelExternalIP, podPeer) => {
  const external = (await k3sServer()).replace('127.0.0.1', 'localhost');
  const config = { ...CONFIG, PrivateIP: '127.0.0.1', FlannelExternalIP };
  const probed = await probe(await k3sServer({ advertises: [external], config }), BOOTSTRAP);
  expect(probed).toMatchObject({ podPeer, servers: [{ address: external }] });
});

test.each([
  ['10.0.1.2', 'host-gw', {}, undefined],
  ['10.9.0.2', 'host-gw', {}, 'fail'],
  ['10.9.0.2', 'vxlan', {}, undefined],
  ['203.0.113.10', 'vxlan', {}, 'fail'],
  ['203.0.113.10', 'wireguard-native', {}, 'warn'],
  ['203.0.113.10', 'wireguard-native', { nodeExternalIp: '198.51.100.7' }, undefined],
  ['203.0.113.10', 'none', {}, undefined],
])('from 10.0.1.20 to a server at %s with %s and %o', async (address, FlannelBackend, given, level) => {
  const probed = { podPeer: address, config: { FlannelBackend, FlannelExternalIP: true } };
  expect(judgePodNetwork(await check(plainHost, given), probed)[0]?.level).toBe(level);
});
