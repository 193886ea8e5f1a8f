import { expect } from 'vitest';
import type { Host, RunOptions } from '../../lab/index.ts';

/** Runs Slipway with --json, and returns its document with the exit code and standard error. */
export async function slipwayJson(host: Host, args: string[], options?: RunOptions) {
  const { code, stdout, stderr } = await host.slipway([...args, '--json'], options);
  expect(stdout, stderr).toMatch(/^\{/);
  return { ...JSON.parse(stdout), code, stderr };
}

export async function succeed(host: Host, args: string[], options?: RunOptions) {
  const result = await slipwayJson(host, args, options);
  expect(result.code, result.stderr).toBe(0);
  return result;
}

export const changed = ({ steps }) => steps.filter(({ outcome }) => outcome === 'changed').map(({ id }) => id);

/** The paths that a full uninstall keeps, according to docs/uninstall.md. */
const DOCUMENTED = [
  '/var/lib/slipway',
  '/var/lib/slipway/receipts',
  '/var/lib/slipway/uninstalled.json',
  '/var/lib/slipway/logs*',
  '/var/cache/slipway*',
  '/var/log/pods*',
  '/var/log/containers*',
  '*/.kube/config.slipway-backup',
];
const SYSTEM_NOISE = ['/var/log/journal*', '/var/lib/systemd*', '/var/log/wtmp*', '/var/lib/sudo*'];

/** Lists a host's files, the digests of those in /etc, and its network interfaces, mounts, rules and units. */
export function hostState(host: Host) {
  const left = [...DOCUMENTED, ...SYSTEM_NOISE].map((path) => `! -path '${path}'`).join(' ');
  return host.must(`find /etc /usr/local /usr/libexec /var/lib /var/cache /var/log /root /home /srv /mnt ${left} | sort
    find /etc -type f -exec md5sum {} + | sort -k2
    ip -brief link | cut -d' ' -f1; ip route; cut -d' ' -f5 /proc/self/mountinfo | grep -v '^/run/\\(user\\|credentials\\)' | sort
    iptables-save | grep '^-' || true
    systemctl list-units --all --plain --no-legend 'k3s*' 'slipway*'; pgrep -l 'containerd|kube|etcd|k3s' || true`);
}
