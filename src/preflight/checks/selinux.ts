import { fail, pass, skip, warn } from '../../engine/findings.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import type { Check, Situation } from '../check.ts';

export function hasNoK3sPolicyPackage({ release }: HostFacts): boolean {
  return ['azurelinux', 'mariner'].includes(release.id);
}

/** Whether k3s's install script will have to fetch container-selinux, on which its own policy depends. */
export function needsContainerPolicy({ type, facts }: Pick<Situation, 'type' | 'facts'>): boolean {
  const { selinux } = facts;
  if (type !== 'k3s' || !selinux || hasNoK3sPolicyPackage(facts)) return false;
  return !selinux.hasK3sPolicy && !selinux.hasContainerPolicy;
}

export const selinux: Check = (situation) => {
  const id = 'host.selinux';
  const { type, facts, probes, settings } = situation;
  if (type !== 'k3s' || !facts.selinux) return undefined;
  const state = `SELinux is ${facts.selinux.mode}`;
  if (hasNoK3sPolicyPackage(facts)) {
    const message = `${state}, and k3s has no policy package for ${facts.release.name}, so it goes without.`;
    return facts.selinux.mode === 'enforcing'
      ? warn(id, message, 'If pods are denied, look at `ausearch -m avc`.')
      : pass(id, message);
  }
  if (facts.selinux.mode === 'enforcing' && /\s/.test(settings.dataDir)) {
    const message = `${state}, and its file-context rules cannot name a path with a space, such as ${settings.dataDir}.`;
    return (situation.present ? warn : fail)(id, message, 'Choose a --data-dir with no space in it.');
  }
  if (facts.selinux.hasK3sPolicy) return pass(id, `${state}, and k3s's policy is installed.`);
  if (!needsContainerPolicy(situation) || probes.containerPolicyAvailable) {
    return pass(id, `${state}. k3s's install script adds its policy.`);
  }
  if (probes.containerPolicyAvailable === undefined) {
    return skip(id, `${state}. Whether container-selinux can be installed is not known; --online asks.`);
  }
  return fail(
    id,
    `${state}, and the package manager cannot find container-selinux, which k3s's policy needs.`,
    'Enable the repository that has it (AppStream on RHEL), or install it by hand. SELinux can stay on.',
  );
};
