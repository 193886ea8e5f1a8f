// Which k3s and which build of the agent an upgrade goes to.

import { readAgent } from '../agent/live.ts';
import { digestRunBy, pullAnew, pullOnNode } from '../agent/node-images.ts';
import { findAgentPod } from '../agent/registration.ts';
import { ownNode, serverVersion } from '../distros/k3s/join/membership.ts';
import { installedRole, type Role } from '../distros/k3s/layout.ts';
import { requireNextVersion, requireNoneLeftBehind, requireServerFirst } from '../distros/k3s/version-skew.ts';
import { resolveK3sVersion } from '../download/k3s.ts';
import { SlipwayError, withEvidence } from '../engine/errors.ts';
import type { Step } from '../engine/plan.ts';
import { isLatest } from '../host/image-name.ts';
import { NODES } from '../kube/objects.ts';
import type { Target } from '../target/target.ts';

export interface K3sUpgrade {
  role: Role;
  /** The version that runs. */
  from: string;
  to: string;
}

/** The full version to go to, unless Kubernetes forbids it. */
export async function resolveUpgrade(target: Target, signal: AbortSignal): Promise<K3sUpgrade> {
  const { settings, previous, cluster, apiReachable } = target;
  const role = installedRole() ?? 'server';
  const installed = previous.kubernetesVersion;
  if (!installed) {
    throw new SlipwayError('nothing-to-upgrade', "k3s's service is here, but its binary is not.", {
      fix: 'Run `slipway restore` with a backup, which brings back the version that it names.',
    });
  }
  const requested = settings.kubernetesVersion ?? installed;
  // A bare minor means its newest release, or failing that what is here: never a step back to Slipway's pin.
  const to = installed.startsWith(`${requested}.`) ? installed : await resolveK3sVersion(requested, settings, signal);
  const [server, node] = await Promise.all([serverVersion(role, settings, signal), ownNode(role, settings, signal)]);
  const kubelet = typeof node === 'object' ? node.status?.nodeInfo?.kubeletVersion : undefined;
  const from = (role === 'server' ? server : kubelet) ?? installed;
  for (const present of [installed, from]) requireNextVersion(present, to);
  if (to === from) return { role, from, to };

  if (role === 'worker' && server) requireServerFirst(server, to);
  if (role === 'worker' && !server && to !== installed) {
    throw new SlipwayError('cluster-unreachable', 'The server does not answer, so its version cannot be compared.', {
      fix: 'Start the server and k3s on this worker, then run the same command.',
    });
  }
  const nodes = apiReachable ? await (await cluster.kube(signal)).list(NODES) : [];
  const others = nodes.filter(({ metadata }) => metadata.name !== settings.nodeName);
  requireNoneLeftBehind(others, to);
  return { role, from, to };
}

interface LatestBuildCheck {
  step: Step;
  /** What the step found, once it has run. */
  result(): { moved?: { digest: string; description: string }; isUnchecked: boolean };
}

const shortened = (digest: string | undefined): string => digest?.slice(0, 'sha256:'.length + 12) ?? 'unknown';

/** For an agent that runs `latest`: pulls that on its node, to see whether it has moved since the agent started. */
export async function latestBuildCheck(
  { cluster, settings, apiReachable }: Target,
  signal: AbortSignal,
): Promise<LatestBuildCheck | undefined> {
  const image = settings.agentImage;
  if (!settings.agent || settings.offline || !apiReachable || !isLatest(image)) return undefined;
  const kube = await cluster.kube(signal);
  const { deployment } = await readAgent(kube, settings.namespace);
  const pod = deployment && (await findAgentPod(kube, deployment));
  if (!deployment || !pod) return undefined;

  const running = digestRunBy(pod);
  let digest = running;
  let isUnchecked = false;
  const step: Step = {
    id: 'agent.image',
    title: `See whether ${image} has moved`,
    async apply(context) {
      const pulled = await pullOnNode(kube.until(context.signal), deployment, pullAnew(image), context);
      isUnchecked = pulled instanceof SlipwayError;
      // The other upgrades need no registry, and a restart now would leave the agent without an image.
      if (pulled instanceof SlipwayError) context.warn(`The agent stays on its present build. ${withEvidence(pulled)}`);
      else digest = digestRunBy(pulled);
    },
  };
  const result: LatestBuildCheck['result'] = () => {
    const description = `${image} has moved: ${shortened(running)} -> ${shortened(digest)}`;
    return { isUnchecked, moved: digest && digest !== running ? { digest, description } : undefined };
  };
  return { step, result };
}
