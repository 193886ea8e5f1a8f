import semver from 'semver';
import { minorOf } from '../../download/versions.ts';
import { usageError } from '../../engine/errors.ts';
import type { Node } from '../../kube/objects.ts';

/** How many minor versions Kubernetes lets a kubelet, and another API server, lag behind. */
const LAG_ALLOWED = { worker: 3, server: 1 };

const k3sBuild = (version: string): number => Number(/\+k3s(\d+)$/.exec(version)?.[1] ?? 0);

/** Why k3s cannot go from one version straight to another, if it cannot. */
export function upgradeObstacle(from: string, to: string): 'downgrade' | 'skips-minor' | undefined {
  if ((semver.compare(to, from) || k3sBuild(to) - k3sBuild(from)) < 0) return 'downgrade';
  return minorOf(to) > minorOf(from) + 1 ? 'skips-minor' : undefined;
}

/** Why a node of this version cannot work with that server, if it cannot. */
export function versionSkew(onNode: string, onServer: string): string | undefined {
  const lag = minorOf(onServer) - minorOf(onNode);
  if (lag < 0) return `k3s ${onNode} is newer than the server's ${onServer}, which Kubernetes does not support.`;
  return lag > LAG_ALLOWED.worker ? `k3s ${onNode} is too old for the server's ${onServer}.` : undefined;
}

/**
 * Neither k3s nor its script checks this, and a datastore may not recover from a downgrade or a skipped minor version.
 */
export function requireNextVersion(from: string, to: string): void {
  const obstacle = upgradeObstacle(from, to);
  if (obstacle === 'downgrade') {
    throw usageError(
      'upgrade-downgrade',
      `k3s ${from} is installed, and Kubernetes cannot be downgraded to ${to}. Nothing was changed.`,
      'Remove --kubernetes-version and K3S_VERSION. To roll back an upgrade, run `slipway restore` with the backup taken before it.',
    );
  }
  if (obstacle === 'skips-minor') {
    throw usageError(
      'upgrade-skips-minor',
      `k3s ${from} is installed, and upgrading to ${to} would skip a minor version. Nothing was changed.`,
      `Run \`slipway upgrade --kubernetes-version v1.${minorOf(from) + 1}\` first, on every server.`,
    );
  }
}

export function requireServerFirst(server: string, to: string): void {
  if (minorOf(to) <= minorOf(server)) return;
  throw usageError(
    'upgrade-out-of-order',
    `The server runs ${server}, and a worker must not be newer than the server. Nothing was changed.`,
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
