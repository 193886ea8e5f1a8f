import { minorOf } from '../../download/versions.ts';
import { fail, pass, warn } from '../../engine/findings.ts';
import { type Check, listed } from '../check.ts';

export const fapolicyd: Check = ({ type, facts, settings, present }) => {
  const id = 'host.fapolicyd';
  const rules = facts.guards?.fapolicyd;
  if (type !== 'k3s' || !rules) return undefined;
  const isAllowed = (path: string): boolean => !!rules.allowed?.some((prefix) => path.startsWith(prefix));
  const needed = [
    `${facts.directories?.find(({ use }) => use === 'binary')?.path}/k3s`,
    `${settings.dataDir}/`,
    '/run/k3s/',
    '/var/lib/kubelet/',
    '/var/cache/slipway/',
  ];
  if (needed.every(isAllowed)) return pass(id, "fapolicyd allows k3s's binaries.");
  const lacking = needed.filter((path) => !isAllowed(path));
  const fix = `Put "allow perm=any all : dir=${lacking.join(',')}" in /etc/fapolicyd/rules.d/80-k3s.rules, then run \`sudo fagenrules --load\`.`;
  // A single file may be in fapolicyd's trust database, but not all the files that k3s unpacks.
  const isSure = !!rules.allowed && !isAllowed(`${settings.dataDir}/data/`) && !present;
  const message = `fapolicyd is running, and ${isSure ? 'denies' : 'may deny'} the binaries in ${listed(lacking)}.`;
  return (isSure ? fail : warn)(id, message, fix);
};

export const securityAgents: Check = ({ type, facts, settings, present }) => {
  const agents = facts.guards?.securityAgents ?? [];
  if (type !== 'k3s' || present || agents.length === 0) return undefined;
  return warn(
    'host.security-agent',
    `This host runs ${listed(agents)}, which may stop or slow containers, or drop their traffic.`,
    `If pods fail, configure that software to exclude ${settings.dataDir}, /var/lib/kubelet and /run/k3s.`,
  );
};

export const cloudSetup: Check = ({ type, facts: { guards, release }, settings, present }) => {
  const id = 'host.nm-cloud-setup';
  if (type !== 'k3s' || !guards?.hasCloudSetup) return undefined;
  const fix = 'Run `sudo systemctl disable --now nm-cloud-setup.service nm-cloud-setup.timer`, then reboot.';
  if ([release.id, ...release.like].includes('rhel') && /^(7\b|8\.[0-3]$)/.test(release.version)) {
    const message = 'nm-cloud-setup is enabled, and its routing rules send pod traffic out of the host.';
    return (present ? warn : fail)(id, message, fix);
  }
  // Until September 2025, k3s's script wrote a service that refuses to start while nm-cloud-setup is enabled.
  if (present || !(minorOf(settings.kubernetesVersion ?? '') < 34)) return undefined;
  return warn(id, 'nm-cloud-setup is enabled, and the service of a k3s before 1.34 may then refuse to start.', fix);
};
