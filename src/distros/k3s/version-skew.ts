import semver from 'semver';
import { minorOf } from '../../download/versions.ts';
import { usageError } from '../../engine/errors.ts';
import type { Node } from '../../kube/resources.ts';

/** How many minor versions Kubernetes lets a kubelet, and another API server, lag behind. */
const LAG_ALLOWED = { worker: 3, server: 1 };

const k3sBuild = (version: string): number => Number(/\+k3s(\d+)$/.exec(version)?.[1] ?? 0);

function compareVersions(a: string, b: string): number {
  return semver.compare(a, b) || k3sBuild(a) - k3sBuild(b);
}

/** Neither k3s nor its script checks this, and a datastore that has gone either way may not come back. */
export function requireNextVersion(from: string, to: string): void {
  if (compareVersions(to, from) < 0) {
    throw usageError(
      'upgrade-downgrade',
      `k3s ${from} is installed, and Kubernetes cannot go back to ${to}. Nothing was changed.`,
      'Leave out --kubernetes-version and K3S_VERSION. To undo an upgrade, `slipway restore` the backup taken before it.',
    );
  }
  if (minorOf(to) > minorOf(from) + 1) {
    throw usageError(
      'upgrade-skips-minor',
      `k3s ${from} is installed, and going to ${to} would skip a minor version. Nothing was changed.`,
      `Run \`slipway upgrade --kubernetes-version v1.${minorOf(from) + 1}\` first, on every server.`,
    );
  }
}

export function requireServerFirst(server: string, to: string): void {
  if (minorOf(to) <= minorOf(server)) return;
  throw usageError(
    'upgrade-out-of-order',
    `The server runs ${server}, and a worker must not be ahead of it. Nothing was changed.`,
    `Upgrade the servers to ${to} first.`,
  );
}

export function requireNoneLeftBehind(others: Node[], to: string): void {
  const behind = others.filter(({ metadata, status }) => {
    const role = metadata.labels?.['node-role.kubernetes.io/control-plane'] === undefined ? 'worker' : 'server';
    return minorOf(to) - minorOf(status?.nodeInfo?.kubeletVersion ?? to) > LAG_ALLOWED[role];
  });
  if (behind.length === 0) return;
  const names = behind.map(({ metadata, status }) => `${metadata.name} (${status?.nodeInfo?.kubeletVersion})`);
  throw usageError(
    'upgrade-out-of-order',
    `${to} would be too far ahead of ${names.join(', ')}. Nothing was changed.`,
    'Run `slipway upgrade` on those nodes first.',
  );
}
