import { mountsIn } from '../../host/delete.ts';
import { exec, which } from '../../host/exec.ts';
import type { Site } from '../distro.ts';
import { isKubectlScript } from './kubectl-script.ts';
import { foreignToolLinks, isPolicyTheUsers } from './ownership.ts';

/** What removing k3s does to other software on the host, and what is shielded from it. */
export async function collateralOf(site: Site, signal: AbortSignal): Promise<{ removes: string[]; keeps: string[] }> {
  const { settings, facts } = site;
  const policy = facts.selinux?.hasK3sPolicy ? ['the package k3s-selinux'] : [];
  const save = which('iptables-save');
  const rules = save ? (await exec([save], { signal })).stdout.split('\n') : [];
  // A CNI network names itself in its rules, and k3s's is cbr0.
  const networks = new Set(
    rules.filter((rule) => rule.includes('CNI-')).flatMap((rule) => /name: \\?"([^"\\]+)/.exec(rule)?.[1] ?? []),
  );
  networks.delete('cbr0');
  const disks = (await mountsIn([settings.dataDir])).filter((point) => !/\/agent\//.test(point));
  const kubectl = which('kubectl');
  const hasOwnKubectl =
    !!kubectl &&
    !(await isKubectlScript(kubectl)) &&
    (kubectl in (await foreignToolLinks()) || !(await exec(['readlink', kubectl], { signal })).stdout);
  return {
    removes: [
      ...[...networks].map(
        (name) => `the firewall rules of the container network ${name}, which k3s's script drops with its own`,
      ),
      ...(isPolicyTheUsers(site) ? [] : policy),
      ...(which('tailscale') ? ["Tailscale's advertised routes, which k3s's script clears"] : []),
    ],
    keeps: [
      ...disks.map((point) => `the contents of the mount ${point}`),
      ...(isPolicyTheUsers(site) ? policy : []),
      ...(hasOwnKubectl ? [`your own ${kubectl}`] : []),
    ],
  };
}
