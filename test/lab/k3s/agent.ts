import { join } from 'node:path';
import { authorization, get, parseToken, trustedCa } from './access.ts';
import { startBalancer } from './balancer.ts';
import { extendNoProxy, notifyReady } from './children.ts';
import { startContainerd } from './containerd.ts';
import { readIfThere } from './files.ts';
import { DIRECT_NAME } from './front.ts';
import { checkHost, identify } from './host.ts';
import { fatal, log, retry } from './log.ts';
import { serverAddresses } from './membership.ts';
import { startNode } from './node.ts';
import { splitPair } from './pki.ts';
import { fromWire } from './settings.ts';
import { keepTunnels } from './tunnel.ts';

const CERTIFICATES = ['serving-kubelet', 'client-kubelet', 'client-kube-proxy', 'client-k3s-controller'];
const PASSWORD_REJECTED =
  "Node password rejected, duplicate hostname or contents of '/etc/rancher/node/password' may not match " +
  'server node-passwd entry, try enabling a unique node name with the --with-node-id flag';

async function enrol(node, url, options) {
  const ask = (name) => get(`${url}/v1-k3s/${name}`, options);
  const settings = await ask('config').catch((error) => {
    const reason = error.status === 401 ? `${error.message}: not authorized` : error.message;
    throw new Error(`failed to retrieve configuration from server: ${reason}`);
  });
  const pairs = {};
  for (const kind of CERTIFICATES) {
    const pem = await ask(`${kind}.crt`).catch((error) => {
      throw new Error(`${kind}.crt of ${node.name}: ${error.status === 403 ? PASSWORD_REJECTED : error.message}`);
    });
    pairs[kind] = splitPair(pem);
  }
  return { settings: fromWire(JSON.parse(settings)), pairs, clientCa: await ask('client-ca.crt') };
}

export async function runAgent(config) {
  // The certificate of an earlier join remains valid after the join token has expired.
  const [cert, key] = ['crt', 'key'].map((end) => readIfThere(join(config.data, `agent/client-kubelet.${end}`)));
  if (!config.token && !cert) fatal('--token is required');
  if (!config.flags.server) fatal('--server is required');
  if (!config.flags.server.startsWith('https://'))
    fatal(`only https:// URLs are supported, invalid scheme: ${config.flags.server}`);
  const node = identify(config);
  checkHost(config);
  const { url, learn } = await startBalancer(config);

  const validate = async () => {
    const token = config.token ? parseToken(config.token) : {};
    return { token, ca: await trustedCa(url, token) };
  };
  const { token, ca } = await retry(validate, 2000, ({ message }) =>
    log.error(`Failed to validate connection to cluster at ${config.flags.server}: ${message}`),
  );
  const headers = {
    authorization: authorization(token, 'node'),
    'k3s-Node-Name': node.name,
    'k3s-Node-Password': node.password,
    'k3s-Node-IP': node.ips.join(),
  };
  const { settings, ...issued } = await retry(
    () => enrol(node, url, { ca, cert, key, headers }),
    2000,
    ({ message }) => log.info(`Waiting to retrieve agent configuration; server is not ready: ${message}`),
  );

  extendNoProxy(settings);
  await startContainerd(config);
  const credentials = { url, ca, serverName: DIRECT_NAME, ...issued };
  const tunnelTo = keepTunnels({ ca, ...issued.pairs['client-kubelet'] });
  await startNode(config, settings, node, credentials, (nodes) => {
    learn(serverAddresses(nodes));
    if (settings.EgressSelectorMode !== 'disabled') tunnelTo(serverAddresses(nodes));
  });
  log.info('k3s agent is up and running');
  notifyReady();
}
