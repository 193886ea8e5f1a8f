import type { SettingKey } from '../../settings/table.ts';
import type { Command } from '../command.ts';
import { CHANGING, INSTALLATION, TARGET } from '../setting-groups.ts';

const CONNECTING: SettingKey[] = ['fleetFile', 'concurrency', 'acceptNewHostKeys', 'sudoPassword'];
const OF_ONE_HOST: SettingKey[] = ['nodeName', 'nodeIp'];
const OF_OTHER_DISTRIBUTIONS =
  /^(kind|k3d|minikube|macos)[A-Z]|^(workers|nodeImage|autoDetect|allowDevClustersAsRoot)$/;

/** What describes the whole cluster. The fleet file's `settings` takes the same. */
export const FLEET_INSTALLATION: SettingKey[] = INSTALLATION.filter(
  (key) => ![...TARGET, ...OF_ONE_HOST].includes(key) && !OF_OTHER_DISTRIBUTIONS.test(key),
);

export const FLEET_COMMANDS: Command[] = [
  {
    name: 'fleet apply',
    summary: 'Make the hosts in a file one k3s cluster, over SSH',
    settings: [...CONNECTING, 'prune', 'upgradeBatch', 'saveKubeconfig', ...FLEET_INSTALLATION, ...CHANGING],
    legacy: true,
    load: async () => (await import('../commands/fleet-apply.ts')).run,
  },
  {
    name: 'fleet reset',
    summary: 'Take k3s off all the hosts in a file',
    settings: [...CONNECTING, 'force', 'keepData', 'releaseUrl', 'caFile', 'dryRun'],
    legacy: true,
    load: async () => (await import('../commands/fleet-reset.ts')).run,
  },
  {
    name: 'fleet inspect-host',
    internal: true,
    summary: 'Describe this host as JSON; a fleet runs it on each host',
    settings: ['dataDir'],
    load: async () => (await import('../../actions/fleet-inspect-host.ts')).run,
  },
  {
    name: 'fleet leave-host',
    internal: true,
    summary: 'Take k3s off this host without asking its cluster; a fleet runs it',
    settings: ['force', 'keepData', 'dryRun'],
    load: async () => (await import('../../actions/uninstall.ts')).leaveFleet,
  },
];
