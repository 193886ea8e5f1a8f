import { join } from 'node:path';
import { stringify } from 'yaml';
import { mirrorEndpoint } from '../../../download/registry.ts';
import { mergeConfig } from '../../../engine/values.ts';
import { yamlText } from '../../../engine/yaml.ts';
import { volumeFolder } from '../../../host/paths.ts';
import type { ProxyEnvironment } from '../../../host/proxy.ts';
import type { Settings } from '../../../settings/table.ts';
import type { LocalCluster } from '../../distro.ts';
import { agentBringsTraefik } from '../../k3s/bundled-traefik.ts';
import { type Config, LOOPBACK, listAt, readDistroConfig } from '../distro-config.ts';
import { CA_FILE, registryFolder } from '../registries.ts';
import type { IngressPorts } from '../tool.ts';

export const VOLUME_PATH = '/var/lib/rancher/k3s/storage';
export const ROOTLESS_ARGUMENT = '--kubelet-arg=feature-gates=KubeletInUserNamespace=true';
/** k3s and its containerd trust every file in this folder. */
const CA_IN_NODES = '/etc/ssl/certs/slipway-ca.crt';
const SERVERS = ['server:*'];
const NODES = ['server:*', 'agent:*'];

/** k3d expands `$NAME` in its configuration, once and with no escape, so each `$` is written as this variable. */
export const DOLLAR = { SLIPWAY_DOLLAR: '$' };

export function asK3dText(config: Config): string {
  return yamlText(config).replaceAll('$', () => `\${SLIPWAY_DOLLAR}`);
}

export const workersOf = (settings: Settings): number | undefined => settings.workers ?? settings.k3dAgents;

/** An image, or a release channel (`+stable`, `+v1.34`) that k3d looks up. */
export function imageOf({ nodeImage, kubernetesVersion: version }: Settings): string | undefined {
  if (nodeImage || !version) return nodeImage;
  if (!/^v\d+\.\d+\.\d/.test(version)) return `+${version}`;
  return `rancher/k3s:${version.includes('+') ? version.replace('+', '-') : `${version}-k3s1`}`;
}

export function userConfig(settings: Settings): Config {
  return readDistroConfig(settings, [['volumes'], ['ports'], ['env'], ['options', 'k3s', 'extraArgs']]);
}

interface Chosen {
  apiPort: number;
  ports?: IngressPorts;
  proxy: ProxyEnvironment;
}

export function k3dConfig({ name, key, settings, facts }: LocalCluster, { apiPort, ports, proxy }: Chosen): Config {
  const merged = mergeConfig(
    {
      apiVersion: 'k3d.io/v1alpha5',
      kind: 'Simple',
      image: imageOf(settings),
      servers: settings.k3dServers ?? 1,
      agents: workersOf(settings) ?? 0,
      kubeAPI: { host: LOOPBACK, hostIP: LOOPBACK, hostPort: String(apiPort) },
      registries: registriesOf(settings),
    },
    userConfig(settings),
  );
  const serverArguments = [
    settings.podCidr && `--cluster-cidr=${settings.podCidr}`,
    settings.serviceCidr && `--service-cidr=${settings.serviceCidr}`,
    (settings.ingress === false || agentBringsTraefik(settings)) && '--disable=traefik',
    settings.metricsServer === false && '--disable=metrics-server',
  ].filter(Boolean);
  const volumes = [
    `${volumeFolder(key)}:${VOLUME_PATH}`,
    ...(settings.caFile ? [`${join(registryFolder(key), CA_FILE)}:${CA_IN_NODES}:ro`] : []),
  ];
  const mappings = ports ? [`${LOOPBACK}:${ports.http}:80`, `${LOOPBACK}:${ports.https}:443`] : [];

  // The user's lists add to ours, and the name and the kubeconfig options are not theirs to change.
  return mergeConfig(merged, {
    metadata: { name },
    volumes: [...volumes.map((volume) => ({ volume, nodeFilters: NODES })), ...listAt(merged, 'volumes')],
    ports: [...mappings.map((port) => ({ port, nodeFilters: ['loadbalancer'] })), ...listAt(merged, 'ports')],
    env: [
      ...Object.entries(proxy).map(([variable, value]) => ({ envVar: `${variable}=${value}`, nodeFilters: NODES })),
      ...listAt(merged, 'env'),
    ],
    options: {
      kubeconfig: { updateDefaultKubeconfig: false, switchCurrentContext: false },
      k3s: {
        extraArgs: [
          ...serverArguments.map((arg) => ({ arg, nodeFilters: SERVERS })),
          ...(facts.runtime?.rootless ? [{ arg: ROOTLESS_ARGUMENT, nodeFilters: NODES }] : []),
          ...listAt(merged, 'options', 'k3s', 'extraArgs'),
        ],
      },
    },
  });
}

function registriesOf({ registryMirror, caFile }: Settings): Config | undefined {
  if (!registryMirror) return undefined;
  const configs = caFile && { [new URL(registryMirror).host]: { tls: { ca_file: CA_IN_NODES } } };
  return { config: stringify({ mirrors: { '*': { endpoint: [mirrorEndpoint(registryMirror)] } }, configs }) };
}
