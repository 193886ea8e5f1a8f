import { createServer } from 'node:net';
import { SlipwayError } from '../../engine/errors.ts';
import { INGRESS_NODE_PORTS } from '../../host/facts/ports.ts';
import type { Settings } from '../../settings/table.ts';
import type { IngressPorts } from './tool.ts';

export const LOOPBACK = '127.0.0.1';
const PORTS_TO_TRY = 100;

/** Only a listener makes a port taken: the runtime may bind a low port that this user may not. */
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
    fix: 'Stop one of the programs that listen there, then run the same command.',
  });
}

export async function freeIngressPorts(settings: Settings): Promise<IngressPorts | undefined> {
  if (settings.ingress === false) return undefined;
  return { http: await firstFreePort(INGRESS_NODE_PORTS.http), https: await firstFreePort(INGRESS_NODE_PORTS.https) };
}
