import { createServer } from 'node:net';
import { SlipwayError } from '../../engine/errors.ts';
import { isMap, valueAt } from '../../engine/values.ts';
import { INGRESS_NODE_PORTS } from '../../host/facts/ports.ts';
import type { Settings } from '../../settings/table.ts';
import { readYamlMap } from '../../settings/yaml-file.ts';
import type { IngressPorts } from './tool.ts';

export type Config = Record<string, unknown>;

/**
 * Reads the `--distro-config` file. `lists` are the paths of the lists of maps to which Slipway adds its own entries.
 */
export function readDistroConfig({ distroConfig }: Settings, lists: string[][]): Config {
  if (!distroConfig) return {};
  const file = readYamlMap(distroConfig, 'distribution config');
  for (const path of lists) {
    const value = valueAt(file.data, ...path) ?? [];
    if (!Array.isArray(value) || !value.every(isMap)) {
      throw file.errorAt(path, `${path.join('.')} is not a list of maps.`, 'Write each entry as `- key: value`.');
    }
  }
  return file.data;
}

export function listAt(config: Config, ...path: string[]): Config[] {
  return [valueAt(config, ...path) ?? []].flat() as Config[];
}

export const LOOPBACK = '127.0.0.1';
const PORTS_TO_TRY = 100;

/** Only EADDRINUSE means that the port is in use, because the runtime can bind low ports that this user cannot. */
export function isFree(port: number): Promise<boolean> {
  return new Promise((resolve) => {
    const server = createServer();
    server.once('error', (error: NodeJS.ErrnoException) => resolve(error.code !== 'EADDRINUSE'));
    server.listen(port, LOOPBACK, () => server.close(() => resolve(true)));
  });
}

export async function firstFreePort(from: number): Promise<number> {
  for (let port = from; port < from + PORTS_TO_TRY; port++) if (await isFree(port)) return port;
  throw new SlipwayError('port-taken', `No port from ${from} to ${from + PORTS_TO_TRY - 1} is free on loopback.`, {
    fix: 'Stop one of the processes that listen on these ports, then run the same command.',
  });
}

export async function freeIngressPorts(settings: Settings): Promise<IngressPorts | undefined> {
  if (settings.ingress === false) return undefined;
  return { http: await firstFreePort(INGRESS_NODE_PORTS.http), https: await firstFreePort(INGRESS_NODE_PORTS.https) };
}
