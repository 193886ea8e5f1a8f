import { boolean, imageName, oneOf, release, url } from '../parsers.ts';
import { filePath, type Setting, variableOnly } from '../setting.ts';

const toolVersion = (tool: string) =>
  ({
    help: `The ${tool} version to download if it is not installed`,
    parser: release,
    ...variableOnly(`${tool.toUpperCase()}_VERSION`),
    otherwise: 'Pinned',
    remember: 'host',
  }) as const satisfies Setting;

export const DOWNLOAD_SETTINGS = {
  mirror: {
    help: 'A download mirror that serves https://HOST/PATH at MIRROR/HOST/PATH',
    parser: url,
    value: 'url',
    variables: ['SLIPWAY_MIRROR'],
    remember: 'host',
  },
  registryMirror: {
    help: 'A registry that mirrors all other image registries',
    parser: url,
    value: 'url',
    variables: ['SLIPWAY_REGISTRY_MIRROR'],
    remember: 'host',
  },
  caFile: {
    ...filePath('A private CA for Slipway, the nodes and the agent to trust'),
    variables: ['SLIPWAY_CA_FILE'],
    remember: 'host',
  },
  releaseUrl: {
    help: 'The URL from which the join command downloads Slipway',
    parser: url,
    ...variableOnly('SLIPWAY_RELEASE_URL'),
    remember: 'host',
  },
  kindVersion: toolVersion('kind'),
  k3dVersion: toolVersion('k3d'),
  minikubeVersion: toolVersion('minikube'),
  helmVersion: toolVersion('helm'),
  kubectlVersion: toolVersion('kubectl'),
  craneVersion: toolVersion('crane'),
} as const satisfies Record<string, Setting>;

export const BUNDLE_SETTINGS = {
  bundle: {
    ...filePath('Install k3s, the charts and the images from this bundle, and download nothing'),
    variables: ['SLIPWAY_BUNDLE'],
  },
  offline: {
    help: 'Make pods use the images that are already on the nodes, whatever their tag',
    parser: boolean,
    otherwise: 'On with --bundle',
    remember: 'cluster',
  },
  arch: {
    help: 'The architecture of the hosts that the bundle is for: amd64 or arm64',
    parser: oneOf(['amd64', 'arm64'], { x86_64: 'amd64', 'x86-64': 'amd64', x64: 'amd64', aarch64: 'arm64' }),
    value: 'cpu',
    otherwise: "This machine's architecture",
  },
  extraImage: { help: 'Also add this image to the bundle', parser: imageName, value: 'image', repeats: 'commas' },
} as const satisfies Record<string, Setting>;
