import { ownNode, serverVersion } from '../../distros/k3s/join/membership.ts';
import type { Role } from '../../distros/k3s/layout.ts';
import { requireNextVersion, requireNoneLeftBehind, requireServerFirst } from '../../distros/k3s/version-skew.ts';
import { resolveK3sVersion } from '../../download/k3s.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { NODES } from '../../kube/resources.ts';
import type { Target } from '../../target/target.ts';
import type { Session } from '../session.ts';

/** Puts the full k3s version to go to in the settings, unless Kubernetes forbids it. Returns the one that runs. */
export async function settleK3sVersion(session: Session, target: Target, role: Role): Promise<string> {
  const { settings, previous, cluster, apiReachable } = target;
  const { signal } = session;
  const installed = previous.kubernetesVersion;
  if (!installed) {
    throw new SlipwayError('nothing-to-upgrade', "k3s's service is here, but its binary is not.", {
      fix: 'Run `slipway restore` with a backup, which brings back the version that it names.',
    });
  }
  const requested = settings.kubernetesVersion ?? installed;
  // A bare minor means its newest release, or failing that what is here: never a step back to Slipway's pin.
  const resolved = installed.startsWith(`${requested}.`)
    ? installed
    : await resolveK3sVersion(requested, settings, signal);
  settings.kubernetesVersion = resolved;

  const [server, node] = await Promise.all([serverVersion(role, settings, signal), ownNode(role, settings, signal)]);
  const kubelet = typeof node === 'object' ? node.status?.nodeInfo?.kubeletVersion : undefined;
  const running = (role === 'server' ? server : kubelet) ?? installed;
  for (const present of [installed, running]) requireNextVersion(present, resolved);
  if (resolved === running) return running;

  if (role === 'worker' && server) requireServerFirst(server, resolved);
  if (role === 'worker' && !server && resolved !== installed) {
    throw new SlipwayError('cluster-unreachable', 'The server does not answer, so its version cannot be compared.', {
      fix: 'Start the server and k3s on this worker, then run the same command.',
    });
  }
  const nodes = apiReachable ? await (await cluster.kube(signal)).list(NODES) : [];
  requireNoneLeftBehind(
    nodes.filter(({ metadata }) => metadata.name !== settings.nodeName),
    resolved,
  );
  return running;
}
