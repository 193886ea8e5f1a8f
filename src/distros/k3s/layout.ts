import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { BIN_DIRECTORIES, k3sBinDirectory } from '../../host/facts/directories.ts';
import { thisMachine } from '../../host/facts/machine.ts';

export { BIN_DIRECTORIES };

export type Role = 'server' | 'worker';

export const CONFIG_DIRECTORY = '/etc/rancher/k3s';
export const ADMIN_KUBECONFIG = `${CONFIG_DIRECTORY}/k3s.yaml`;
export const DROP_IN_DIRECTORY = `${CONFIG_DIRECTORY}/config.yaml.d`;
export const DROP_IN = `${DROP_IN_DIRECTORY}/50-slipway.yaml`;
/** This is separate from the main drop-in, so that an install or upgrade on this host does not change it. */
export const JOIN_DROP_IN = `${DROP_IN_DIRECTORY}/51-slipway-join.yaml`;
export const USERS_REGISTRIES = `${CONFIG_DIRECTORY}/registries.yaml`;
export const REGISTRIES = `${CONFIG_DIRECTORY}/slipway-registries.yaml`;
export const REGISTRY_CA = `${CONFIG_DIRECTORY}/slipway-ca.crt`;
export const JOIN_TOKEN_FILE = `${CONFIG_DIRECTORY}/slipway-join-token`;
/** k3s's own uninstall script does not delete this directory. */
export const NODE_IDENTITY_DIRECTORY = '/etc/rancher/node';
export const NODE_ID_FILE = `${NODE_IDENTITY_DIRECTORY}/id`;
/** What k3s creates in its data directory. Anything else there is the user's. */
export const DATA_ENTRIES = ['agent', 'server', 'data', 'storage'];
export const API_PORT = 6443;
export const K3S_RANGES = { pods: '10.42.0.0/16', services: '10.43.0.0/16' };

export function serviceName(role: Role): string {
  return role === 'server' ? 'k3s' : 'k3s-agent';
}

export function binDirectory(): string {
  // Under sudo, thisMachine queries the user database. The usual case avoids that query.
  return existsSync(join(BIN_DIRECTORIES[0], 'k3s')) ? BIN_DIRECTORIES[0] : k3sBinDirectory(thisMachine());
}

export function binary(): string {
  return join(binDirectory(), 'k3s');
}

export function uninstallScript(role: Role): string {
  return join(binDirectory(), `${serviceName(role)}-uninstall.sh`);
}

export function killallScript(): string {
  return join(binDirectory(), 'k3s-killall.sh');
}

export function usesOpenRc(): boolean {
  return existsSync('/sbin/openrc-run');
}

export function serviceFile(role: Role): string {
  return usesOpenRc() ? `/etc/init.d/${serviceName(role)}` : `/etc/systemd/system/${serviceName(role)}.service`;
}

export function serviceDropIn(role: Role): string {
  return `${serviceFile(role)}.d/slipway.conf`;
}

export function environmentFile(role: Role): string {
  return usesOpenRc() ? `${CONFIG_DIRECTORY}/${serviceName(role)}.env` : `${serviceFile(role)}.env`;
}

/** Returns the role in which k3s is installed on this host, if any. This does not need root. */
export function installedRole(): Role | undefined {
  return (['server', 'worker'] as const).find((role) => existsSync(serviceFile(role)));
}
