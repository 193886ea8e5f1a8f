import { boolean, imageName, oneOf, path } from '../kinds.ts';
import type { Setting } from '../setting.ts';

export const BUNDLE_SETTINGS = {
  bundle: {
    help: 'Take k3s, the charts and the images from this bundle, and download nothing',
    kind: path,
    value: 'file',
    variables: ['SLIPWAY_BUNDLE'],
  },
  offline: {
    help: 'Make pods use the images that the nodes hold, whatever their tag',
    kind: boolean,
    otherwise: 'On with --bundle',
    remember: 'cluster',
  },
  arch: {
    help: 'The CPU of the hosts that the bundle is for: amd64 or arm64',
    kind: oneOf(['amd64', 'arm64'], { x86_64: 'amd64', 'x86-64': 'amd64', x64: 'amd64', aarch64: 'arm64' }),
    value: 'cpu',
    otherwise: "This machine's",
  },
  extraImage: { help: 'Put this image in the bundle too', kind: imageName, value: 'image', repeats: 'commas' },
} as const satisfies Record<string, Setting>;
