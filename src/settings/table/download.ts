import { boolean, imageName, oneOf, release, url } from '../parsers.ts';
import { filePath, type Setting, variableOnly } from '../setting.ts';

const toolVersion = (tool: string) =>
  ({
    help: `The ${tool} to download when there is none`,
    parser: release,
    ...variableOnly(`${tool.toUpperCase()}_VERSION`),
    otherwise: 'Pinned',
    remember: 'host',
  }) as const satisfies Setting;

export const DOWNLOAD_SETTINGS = {
  mirror: {
    help: 'A server that has https://HOST/PATH at MIRROR/HOST/PATH',
    parser: url,
    value: 'url',
    variables: ['SLIPWAY_MIRROR'],
    remember: 'host',
  },
  registryMirror: {
    help: 'A registry that serves the images of all others',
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
    help: 'Where Slipway itself is served, for the join line',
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
    ...filePath('Take k3s, the charts and the images from this bundle, and download nothing'),
    variables: ['SLIPWAY_BUNDLE'],
  },
  offline: {
    help: 'Make pods use the images that the nodes hold, whatever their tag',
    parser: boolean,
    otherwise: 'On with --bundle',
    remember: 'cluster',
  },
  arch: {
    help: 'The CPU of the hosts that the bundle is for: amd64 or arm64',
    parser: oneOf(['amd64', 'arm64'], { x86_64: 'amd64', 'x86-64': 'amd64', x64: 'amd64', aarch64: 'arm64' }),
    value: 'cpu',
    otherwise: "This machine's",
  },
  extraImage: { help: 'Put this image in the bundle too', parser: imageName, value: 'image', repeats: 'commas' },
} as const satisfies Record<string, Setting>;
