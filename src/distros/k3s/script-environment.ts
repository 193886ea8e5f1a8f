import { bareHost } from '../../download/proxy.ts';
import { inFamily, listOf } from '../../host/facts/families.ts';
import { proxyEnvironment } from '../../host/proxy.ts';
import type { LocalCluster } from '../distro.ts';

const PRIVATE_RANGES = ['10.0.0.0/8', '172.16.0.0/12', '192.168.0.0/16'];

/**
 * Returns the environment for k3s's scripts. The install script copies every K3S_ and proxy variable into the service,
 * where a join token would be stored permanently. So only the proxy variables are passed.
 */
export function scriptEnvironment({ settings }: LocalCluster): Record<string, string | undefined> {
  const inherited = Object.keys(process.env).filter((name) =>
    /^(INSTALL_|UNINSTALL_|KILLALL_)?K3S_|_proxy$/i.test(name),
  );
  const cleared = {
    ...Object.fromEntries(inherited.map((name) => [name, undefined])),
    ...(settings.bundle && { INSTALL_K3S_SKIP_SELINUX_RPM: 'true' }),
  };
  const proxies = proxyEnvironment();
  if (!proxies.HTTP_PROXY && !proxies.HTTPS_PROXY) return cleared;

  // Private ranges bypass the proxy: other nodes' addresses are not known yet, and pod logs cannot be read through a
  // proxy.
  const direct = [
    proxies.NO_PROXY?.split(','),
    'localhost',
    '127.0.0.0/8',
    listOf(settings.nodeIp),
    listOf(settings.nodeExternalIp),
    settings.server && bareHost(new URL(settings.server).hostname),
    listOf(settings.podCidr),
    listOf(settings.serviceCidr),
    PRIVATE_RANGES,
    inFamily(settings.nodeIp, 'IPv6') && ['::1', 'fc00::/7'],
  ];
  return { ...cleared, ...proxies, NO_PROXY: [...new Set(direct.flat().filter(Boolean))].join(',') };
}
