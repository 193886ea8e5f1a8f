// For tests that need a k3s which Slipway did not install.
import { source } from '../build/cache.ts';
import type { Host } from '../host/host.ts';
import { K3S_VERSIONS, launcher } from './launcher.ts';

export const putK3s = (host: Host, version = K3S_VERSIONS[0]) =>
  host.write('/usr/local/bin/k3s', launcher(version), { mode: 0o755 });

/** Runs k3s's install script. It returns once the unit is ready, so it never returns if a join fails. */
export async function installK3s(host: Host, { version = K3S_VERSIONS[0], args = [], env = {} } = {}) {
  await putK3s(host, version);
  const input = await source('k3s/install.sh');
  await host.must(['sh', '-s', '-', ...args], { input, env: { INSTALL_K3S_SKIP_DOWNLOAD: 'true', ...env } });
}
