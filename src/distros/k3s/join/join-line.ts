import { isIPv6 } from 'node:net';
import { commandLine, shellQuote } from '../../../host/exec.ts';
import type { Settings } from '../../../settings/table.ts';
import { API_PORT, K3S_RANGES } from '../layout.ts';

type LineSettings = Pick<
  Settings,
  'kubernetesVersion' | 'releaseUrl' | 'mirror' | 'registryMirror' | 'caFile' | 'podCidr' | 'serviceCidr'
>;

export function serverUrl(address: string, port: number | string = API_PORT): string {
  return `https://${isIPv6(address) ? `[${address}]` : address}:${port}`;
}

/** One line of shell that joins a worker. The token is in a variable, so it is in no process's arguments. */
export function joinLine(server: string, token: string, settings: LineSettings): string {
  const { releaseUrl, caFile } = settings;
  const variables = Object.entries({
    K3S_URL: server,
    K3S_TOKEN: token,
    K3S_VERSION: settings.kubernetesVersion,
    SLIPWAY_RELEASE_URL: releaseUrl,
    SLIPWAY_MIRROR: settings.mirror,
    SLIPWAY_REGISTRY_MIRROR: settings.registryMirror,
    SLIPWAY_CA_FILE: caFile,
  }).flatMap(([name, value]) => (value ? `${name}=${shellQuote(value)}` : []));
  const unusual = (flag: string, range: string | undefined, usual: string): string[] =>
    range && range !== usual ? [flag, range] : [];
  const ranges = [
    ...unusual('--pod-cidr', settings.podCidr, K3S_RANGES.pods),
    ...unusual('--service-cidr', settings.serviceCidr, K3S_RANGES.services),
  ];
  const run = (...program: string[]): string =>
    [...variables, commandLine([...program, 'join-worker', ...ranges])].join(' ');
  if (!releaseUrl) return run('slipway');
  const trust = caFile && releaseUrl.startsWith('https:') ? ['--cacert', caFile] : [];
  return `${commandLine(['curl', '-fsSL', ...trust, `${releaseUrl}/install.sh`])} | ${run('bash', '-s', '--')}`;
}
