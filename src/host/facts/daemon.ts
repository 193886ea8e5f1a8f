// Which daemon Docker or Podman is set to use, and whether it is on this machine.

import { parseJson } from '../../engine/values.ts';
import { commandLine } from '../exec.ts';
import { type Machine, rows } from './machine.ts';
import type { ContainerRuntime, Daemon } from './types.ts';

type Program = ContainerRuntime['program'];

export const RUNTIME_DEADLINE_MS = 15_000;

const SELECTORS = {
  docker: { address: 'DOCKER_HOST', context: 'DOCKER_CONTEXT', use: ['docker', 'context', 'use'] },
  podman: {
    address: 'CONTAINER_HOST',
    context: 'CONTAINER_CONNECTION',
    use: ['podman', 'system', 'connection', 'default'],
  },
};

/**
 * The Docker CLI is asked, because it knows the precedence of its variables and files. This does not contact the
 * daemon.
 */
export async function dockersDaemon(machine: Machine): Promise<Daemon> {
  const answer = await machine.run(['docker', 'context', 'inspect'], RUNTIME_DEADLINE_MS);
  const inspected = parseJson<{ Name?: string; Endpoints?: { docker?: { Host?: string } } }[]>(answer?.stdout)?.[0];
  const { DOCKER_HOST } = machine.env;
  const address = inspected?.Endpoints?.docker?.Host ?? (DOCKER_HOST || undefined);
  const context = DOCKER_HOST && inspected?.Name === 'default' ? undefined : inspected?.Name;
  // The link is resolved, because Docker Desktop, OrbStack and Rancher Desktop each point the same link at their own
  // socket.
  const socket = address?.startsWith('unix://') && machine.resolve(address.slice('unix://'.length));
  return { address: socket ? `unix://${socket}` : address, context };
}

/** On Linux, the default connection is used only if Podman is configured as a remote client. */
export async function podmansDaemon(machine: Machine, program: Program, isClient: boolean): Promise<Daemon> {
  const { CONTAINER_CONNECTION: named, CONTAINER_HOST: address } = machine.env;
  if (!named && (address || !isClient)) return { address: address || undefined };
  const answer = await machine.run([program, 'system', 'connection', 'list', '--format', 'json'], RUNTIME_DEADLINE_MS);
  const connections = parseJson<{ Name: string; URI: string; Default?: boolean }[] | null>(answer?.stdout);
  const chosen = connections?.find(({ Name, Default }) => (named ? Name === named : Default));
  return { address: chosen?.URI, context: chosen?.Name };
}

/** A virtual machine behind a socket or a loopback port counts as this machine, since it shares its ports and files. */
export async function isElsewhere(machine: Machine, { address }: Daemon): Promise<boolean> {
  if (!address) return false;
  // On macOS the daemon inside a minikube node is also on a loopback port, but it shares neither ports nor files.
  if (machine.env.MINIKUBE_ACTIVE_DOCKERD && machine.env.DOCKER_HOST) return true;
  const url = URL.parse(address.includes('://') ? address : `tcp://${address}`);
  if (!url?.hostname || !['tcp:', 'ssh:', 'http:', 'https:'].includes(url.protocol)) return false;
  const own = [machine.hostname, ...machine.addresses().map((each) => each.address)].map((each) => each.toLowerCase());
  const isOwn = (host = ''): boolean =>
    /^(127(\.\d+){3}|0\.0\.0\.0|::1?|(.+\.)?localhost)$/i.test(host) || own.includes(host.toLowerCase());
  const ask = async (...argv: string[]): Promise<string[][]> => rows((await machine.run(argv))?.stdout);

  let host = url.hostname.replace(/^\[|\]$/g, '');
  if (isOwn(host)) return false;
  if (url.protocol === 'ssh:')
    host = (await ask('ssh', '-G', '--', host)).find(([option]) => option === 'hostname')?.[1] ?? host;
  return !isOwn(host) && !isOwn((await ask('getent', 'ahosts', '--', host))[0]?.[0]);
}

/**
 * A container that mounts its host's Docker socket has its own loopback interface, unless it also uses the host's
 * network.
 */
export function isOutsideContainer(machine: Machine, daemonsHostname: string | undefined): boolean {
  const has = (path: string): boolean => !!machine.resolve(path);
  // A WSL distribution that was created from a container image still has the marker file.
  const isInContainer = (has('/.dockerenv') || has('/run/.containerenv')) && !has('/run/WSL');
  return isInContainer && !!daemonsHostname && daemonsHostname !== machine.hostname && !has('/sys/class/net/docker0');
}

export function describeDaemon(program: Program, { address, context }: Daemon): string {
  const word = program === 'docker' ? 'context' : 'connection';
  return `${program} ${address ? `at ${address}` : 'on this host'}${context ? ` (${word} ${context})` : ''}`;
}

/** Returns the shell command that selects this daemon, or the local daemon if `wanted` is not set. */
export function howToSelect(program: Program, wanted?: Daemon, env: Machine['env'] = process.env): string {
  if (!wanted && env.MINIKUBE_ACTIVE_DOCKERD && env.DOCKER_HOST) return 'eval $(minikube docker-env --unset)';
  const { address, context, use } = SELECTORS[program];
  const set = [address, context].filter((name) => env[name]);
  const unset = set.length > 0 && `unset ${set.join(' ')}`;
  if (!wanted) return unset || commandLine([...use, program === 'docker' ? 'default' : 'podman-machine-default']);
  const select = wanted.context
    ? commandLine([...use, wanted.context])
    : wanted.address && `export ${address}=${commandLine([wanted.address])}`;
  return [unset, select].filter(Boolean).join('; ') || `${program} info`;
}
