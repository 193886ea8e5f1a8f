import { isIPv6 } from 'node:net';
import { commandLine, shellQuote } from '../../../host/exec.ts';
import type { Settings } from '../../../settings/table.ts';
import { API_PORT } from '../layout.ts';

const DEFAULT_RANGES = ['10.42.0.0/16', '10.43.0.0/16'];

export type LineSettings = Pick<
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
  const ranges = Object.entries({ '--pod-cidr': settings.podCidr, '--service-cidr': settings.serviceCidr }).flatMap(
    ([flag, range], index) => (range && range !== DEFAULT_RANGES[index] ? [flag, range] : []),
  );
  const run = (...program: string[]): string =>
    [...variables, commandLine([...program, 'join-worker', ...ranges])].join(' ');
  if (!releaseUrl) return run('slipway');
  const trust = caFile && releaseUrl.startsWith('https:') ? ['--cacert', caFile] : [];
  return `${commandLine(['curl', '-fsSL', ...trust, `${releaseUrl}/install.sh`])} | ${run('bash', '-s', '--')}`;
}
