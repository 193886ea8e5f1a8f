import type { Overrides } from '../settings/overrides.ts';
import { DOWNLOAD_SETTINGS } from '../settings/table/download.ts';
import { FLEET_SETTINGS } from '../settings/table/fleet.ts';
import type { FleetHost } from './file.ts';

const FOR_EVERY_HOST = [
  ...Object.keys(DOWNLOAD_SETTINGS),
  'dataDir',
  'skipCheck',
  'online',
  'timeout',
  'fresh',
  'unset',
  'bundle',
];
/** A worker refuses to start with a server's options, so the fleet's own k3s configuration is not for it. */
const FOR_SERVERS = ['publicAddress', 'distroConfig'];
/** The version is the plan's to give. */
const FOR_NO_HOST = [
  ...Object.keys(FLEET_SETTINGS),
  'dryRun',
  'config',
  'logFile',
  'verbose',
  'kubernetesVersion',
  'k3sVersion',
];

/** The settings that concern a host as a node. */
export function nodeGiven(host: Pick<FleetHost, 'role' | 'given'>, given: Overrides): Overrides {
  const keys = host.role === 'server' ? [...FOR_EVERY_HOST, ...FOR_SERVERS] : FOR_EVERY_HOST;
  return { ...Object.fromEntries(Object.entries(given).filter(([key]) => keys.includes(key))), ...host.given };
}

/** All that the server needs which deploys the agent and monitoring. No other host is sent the PipeOps token. */
export function clusterGiven(host: FleetHost, given: Overrides): Overrides {
  const shared = Object.entries(given).filter(([key]) => !FOR_NO_HOST.includes(key));
  return { ...Object.fromEntries(shared), ...host.given, clusterType: 'k3s' };
}
