import { podResolverFile } from '../../host/facts/addresses.ts';
import { RESOLVER_FILES } from '../../host/facts/network.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import { isFirstServer } from '../../preflight/check.ts';
import { refusesCgroupV1 } from '../../preflight/checks/cgroups.ts';
import { hasFaultyIptables, lacksModule } from '../../preflight/checks/kernel.ts';
import { otherSnapshotter } from '../../preflight/checks/resources.ts';
import { hasNoK3sPolicyPackage } from '../../preflight/checks/selinux.ts';
import type { Settings } from '../../settings/table.ts';

interface K3sQuirks {
  config: Record<string, unknown>;
  installEnv: Record<string, string>;
}

/** What this host needs in k3s's configuration, and in the environment of its install script. */
export function k3sQuirks(facts: HostFacts, settings: Settings, role: 'server' | 'worker'): K3sQuirks {
  const kubeletArgs = [
    facts.container?.unprivileged && 'feature-gates=KubeletInUserNamespace=true',
    // Reached only when the user has waived the check of the cgroup version.
    facts.cgroupVersion === 1 && refusesCgroupV1(settings.kubernetesVersion) && 'fail-cgroupv1=false',
  ].filter(Boolean);
  const resolverFile = podResolverFile(facts);
  const config = {
    'kubelet-arg': kubeletArgs.length > 0 && kubeletArgs,
    // The size of the connection table is the host kernel's, and kube-proxy exits if it cannot set it.
    'kube-proxy-arg': facts.container && ['conntrack-max-per-core=0'],
    'flannel-backend':
      isFirstServer({ role, settings }) && !settings.wireguard && lacksModule('vxlan', facts) && 'host-gw',
    snapshotter: otherSnapshotter(facts),
    'prefer-bundled-bin': hasFaultyIptables(facts),
    selinux: facts.selinux?.mode === 'enforcing' && !hasNoK3sPolicyPackage(facts),
    // k3s finds the first two by itself.
    'resolv-conf': RESOLVER_FILES.slice(2).find((file) => file === resolverFile),
  };
  return {
    config: Object.fromEntries(Object.entries(config).filter(([, value]) => value)),
    installEnv: selinuxEnvironment(facts),
  };
}

function selinuxEnvironment(facts: HostFacts): Record<string, string> {
  const withoutPolicy = { INSTALL_K3S_SKIP_SELINUX_RPM: 'true', INSTALL_K3S_SELINUX_WARN: 'true' };
  if (hasNoK3sPolicyPackage(facts)) return withoutPolicy;
  if (facts.selinux?.hasK3sPolicy) return { INSTALL_K3S_SKIP_SELINUX_RPM: 'true' };
  if (facts.selinux) return facts.selinux.mode === 'enforcing' ? {} : { INSTALL_K3S_SELINUX_WARN: 'true' };
  return withoutPolicy;
}
