import type { HostFacts } from './facts/types.ts';

export const thisOs = (): HostFacts['os'] => (process.platform === 'darwin' ? 'darwin' : 'linux');
export const thisArch = (): HostFacts['arch'] => (process.arch === 'arm64' ? 'arm64' : 'amd64');
