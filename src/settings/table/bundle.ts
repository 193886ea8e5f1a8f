import { boolean, imageName, oneOf, path } from '../parsers.ts';
import type { Setting } from '../setting.ts';

export const BUNDLE_SETTINGS = {
  bundle: {
    help: 'Take k3s, the charts and the images from this bundle, and download nothing',
    parser: path,
    value: 'file',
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
