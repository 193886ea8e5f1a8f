import type { HostFacts } from '../host/facts/types.ts';
import { unmetNeeds } from '../preflight/host.ts';
import { DISTRO_TYPES, type DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';

interface Candidate {
  type: DistroType;
  eligible: boolean;
  /** Why it was chosen or rejected. */
  reasons: string[];
}

interface DistroChoice {
  /** This is not set if no cluster type can run on this host. */
  choice?: { type: DistroType; reasons: string[] };
  /** The type that suits this host is first, whether or not it can run. */
  candidates: Candidate[];
}

const CONTAINER_TYPES = ['kind', 'k3d', 'minikube'] as const;

export function chooseDistro(facts: HostFacts, settings: Settings): DistroChoice {
  const named = DISTRO_TYPES.find((type) => type === settings.clusterType);
  const forContainers = whyContainers(facts);
  const containers = containerOrder(facts, settings);
  const suited: DistroType[] = forContainers ? [...containers, 'k3s'] : ['k3s', ...containers];
  const ranked = [...new Set(named ? [named, ...suited] : suited)].map((type) => ({
    type,
    unmet: unmetNeeds(type, facts, settings),
  }));
  const chosen = named ?? ranked.find(({ unmet }) => unmet.length === 0)?.type;

  const whyChosen = (type: DistroType): string[] => {
    if (named) return [`The settings ask for ${type}.`];
    if (type === 'k3s') {
      const rights = facts.privilege === 'root' ? 'root' : 'sudo';
      return forContainers
        ? ['No container cluster can run here.', `k3s can run as a service, with ${rights}.`]
        : [`This is a Linux server with ${rights}.`, 'k3s runs as a service, starts at boot, and lets workers join.'];
    }
    return [forContainers ?? 'k3s cannot run here.', whyThisTool(type, facts, settings)];
  };
  const whyNot = (type: DistroType, winner: DistroType): string => {
    if (named) return `The settings ask for ${named}.`;
    if (winner === 'k3s') return `${type} is intended for development, and k3s suits a server better.`;
    return type === 'k3s' ? `${forContainers}` : `It could run, but ${winner} is preferred.`;
  };
  return {
    choice: chosen && { type: chosen, reasons: whyChosen(chosen) },
    candidates: ranked.map(({ type, unmet }) => ({
      type,
      eligible: unmet.length === 0,
      reasons: unmet.length > 0 || !chosen ? unmet : type === chosen ? whyChosen(type) : [whyNot(type, chosen)],
    })),
  };
}

/** Returns why a container cluster suits this host better than a system service, or undefined on a server. */
function whyContainers({ os, wsl, ci, container, personal, privilege, user }: HostFacts): string | undefined {
  if (os === 'darwin') return 'macOS can run Kubernetes only in containers or a VM.';
  if (container && container.type !== 'lxc') return `This is inside a ${container.type} container.`;
  if (privilege === 'none') return `${user.name} may not use sudo, and a cluster in containers does not need root.`;
  const where = ci ? `a ${ci} job` : wsl ? 'WSL' : personal && `a ${personal}`;
  return where && `This is ${where}, where a cluster in containers does not change the system.`;
}

function containerOrder({ os, tools }: HostFacts, settings: Settings): DistroType[] {
  const installed = CONTAINER_TYPES.filter((type) => tools.includes(type));
  return [...new Set([...(os === 'darwin' ? [settings.macosClusterDefault] : []), ...installed, ...CONTAINER_TYPES])];
}

function whyThisTool(type: DistroType, { os, tools }: HostFacts, settings: Settings): string {
  if (os === 'darwin' && type === settings.macosClusterDefault) {
    return `${type} is the default on macOS; MACOS_CLUSTER_DEFAULT changes that.`;
  }
  if (tools.includes(type)) return `${type} is already installed.`;
  return `${type} is the first of kind, k3d and minikube that can run here.`;
}
