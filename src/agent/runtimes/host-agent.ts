import { rm } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { Receipt } from '../../engine/receipt.ts';
import { secret } from '../../engine/redact.ts';
import { withTimeout } from '../../engine/wait.ts';
import { readText, removeFile, removeIfEmpty, writeAtomically } from '../../host/files.ts';
import { ROOT_STATE } from '../../host/paths.ts';
import type { Overrides } from '../../settings/overrides.ts';
import { type Health, isRegistered, type Link, linkShownBy } from '../link.ts';
import { BINARY } from './binary.ts';
import { DOCKER } from './docker.ts';
import { CA_FILE, type Found, HOST_CONFIG, type HostForm, type HostSpec } from './host-form.ts';

export const HOST_FORMS = { docker: DOCKER, binary: BINARY };
export const IDENTITY = { kind: 'agent-identity', id: 'host', scope: 'app' } as const;
/** Its details name the revision that was last seen to register. */
export const VERIFIED = { kind: 'agent', id: 'host', scope: 'app' } as const;
const RECORD = join(ROOT_STATE, 'agent.json');
const PROBE_MS = 3_000;

/** The agent outside any cluster: what this host remembers of it, and what is really there. */
export interface HostAgent {
  receipt: Receipt;
  ours: (Found & { form: HostForm })[];
  /** Forms in which someone else has put an agent here. */
  foreign: HostForm[];
  /** The settings that last worked, with the token. */
  before: Overrides;
  ca?: string;
}

export async function readHostAgent(signal: AbortSignal): Promise<HostAgent> {
  const store = {
    where: RECORD,
    read: () => readText(RECORD),
    write: (text: string) => writeAtomically(RECORD, text),
    remove: () => removeFile(RECORD),
  };
  const receipt = await Receipt.open(store, { type: 'host', name: 'agent' });
  const found = await Promise.all([DOCKER, BINARY].map(async (form) => ({ form, state: await form.find(signal) })));
  const ours = found.flatMap(({ form, state }) => (typeof state === 'object' ? [{ ...state, form }] : []));
  const token = (await DOCKER.storedToken()) ?? (await BINARY.storedToken());
  return {
    receipt,
    ours,
    foreign: found.filter(({ state }) => state === 'foreign').map(({ form }) => form),
    before: { ...receipt.settings, ...(ours[0] && { agentVia: ours[0].form.name }), token: token && secret(token) },
    ca: await readText(CA_FILE),
  };
}

/** Stops and removes every form of Slipway's, with the token. */
export async function removeFromHost(signal: AbortSignal): Promise<void> {
  await stopOnHost(signal);
  await rm(HOST_CONFIG, { recursive: true, force: true });
  await removeIfEmpty(dirname(HOST_CONFIG));
}

export async function stopOnHost(signal: AbortSignal): Promise<void> {
  for (const form of [DOCKER, BINARY]) if (typeof (await form.find(signal)) === 'object') await form.remove(signal);
}

/** The state of the link at this moment, by the same test as in a cluster. */
export async function linkOnHost(form: HostForm, spec: HostSpec, signal: AbortSignal): Promise<Link> {
  const found = await form.find(signal);
  if (typeof found !== 'object') return { state: 'pending', detail: `There is no ${form.description}` };
  const health = found.running ? await healthAt(await form.port(spec, signal), signal) : undefined;
  if (isRegistered(health)) return { state: 'registered' };

  const log = await form.log(signal);
  // A supervisor exits to be started again, which is no crash.
  const link = linkShownBy(health, log, found.crashed && !found.supervised && !health);
  return link.state === 'pending' && !found.running ? { state: 'pending', detail: 'The agent is stopped' } : link;
}

async function healthAt(port: number | undefined, signal: AbortSignal): Promise<Health | undefined> {
  if (!port) return undefined;
  // Not Bun's fetch, which would send this through the user's proxy.
  const { request } = await import('undici/index.js');
  return request(`http://127.0.0.1:${port}/health`, { signal: withTimeout(PROBE_MS, signal), reset: true })
    .then(({ body }) => body.json() as Promise<Health>)
    .catch(() => undefined);
}
