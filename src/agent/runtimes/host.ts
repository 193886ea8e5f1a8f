import { randomBytes } from 'node:crypto';
import { dirname, join } from 'node:path';
import { pollUntil, withTimeout } from '../../engine/async.ts';
import { type Activity, doneIf, type Plan, type Step } from '../../engine/plan.ts';
import { Receipt } from '../../engine/receipt.ts';
import { secret } from '../../engine/redact.ts';
import { removeTree } from '../../host/delete.ts';
import { readText, removeFile, removeIfEmpty, writeAtomically } from '../../host/files.ts';
import { ROOT_STATE } from '../../host/paths.ts';
import { digestOf } from '../../kube/apply.ts';
import { type Overrides, resolveSettings, toRemember } from '../../settings/resolve.ts';
import type { Settings } from '../../settings/table.ts';
import {
  type Health,
  isRegistered,
  PROBE_MS,
  patience,
  type RegistrationStatus,
  registrationShownBy,
} from '../registration.ts';
import { type AgentDriver, rollout } from '../rollout.ts';
import { wantedRelease } from '../spec.ts';
import { SUPERVISOR_SCRIPT, wantedBusybox } from '../supervisor.ts';
import { BINARY } from './binary.ts';
import { DOCKER } from './docker.ts';
import { type AgentRuntime, CA_FILE, HOST_CONFIG, type HostSpec, type RuntimeState } from './runtime.ts';

export const HOST_RUNTIMES = { docker: DOCKER, binary: BINARY };
const IDENTITY = { kind: 'agent-identity', id: 'host', scope: 'app' } as const;
/** Its details name the revision that was last seen to register. */
const VERIFIED = { kind: 'agent', id: 'host', scope: 'app' } as const;
const RECORD = join(ROOT_STATE, 'agent.json');

/** The agent outside any cluster: what this host remembers of it, and what is really there. */
export interface HostAgent {
  receipt: Receipt;
  ours: (RuntimeState & { runtime: AgentRuntime })[];
  /** Runtimes in which someone else has put an agent here. */
  foreign: AgentRuntime[];
  /** The settings that last worked, with the token. */
  previous: Overrides;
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
  const found = await Promise.all(
    [DOCKER, BINARY].map(async (runtime) => ({ runtime, state: await runtime.find(signal) })),
  );
  const ours = found.flatMap(({ runtime, state }) => (typeof state === 'object' ? [{ ...state, runtime }] : []));
  const token = (await DOCKER.storedToken()) ?? (await BINARY.storedToken());
  return {
    receipt,
    ours,
    foreign: found.filter(({ state }) => state === 'foreign').map(({ runtime }) => runtime),
    previous: {
      ...receipt.settings,
      ...(ours[0] && { agentVia: ours[0].runtime.name }),
      token: token && secret(token),
    },
    ca: await readText(CA_FILE),
  };
}

/** Whether the very settings that the agent runs with have registered. */
export function hasHostRegistered({ receipt, ours: [found] }: HostAgent): boolean {
  return !!found && receipt.find(VERIFIED.kind, VERIFIED.id)?.details?.revision === found.revision;
}

/** Stops and removes Slipway's agent in every runtime, with the token. */
export async function removeFromHost(signal: AbortSignal): Promise<void> {
  await stopOnHost(signal);
  await removeTree(HOST_CONFIG, 'reserved');
  await removeIfEmpty(dirname(HOST_CONFIG));
}

export async function stopOnHost(signal: AbortSignal): Promise<void> {
  for (const runtime of [DOCKER, BINARY])
    if (typeof (await runtime.find(signal)) === 'object') await runtime.remove(signal);
}

/** By the same test as in a cluster. */
export async function getHostRegistration(
  runtime: AgentRuntime,
  spec: HostSpec,
  signal: AbortSignal,
): Promise<RegistrationStatus> {
  const found = await runtime.find(signal);
  if (typeof found !== 'object') return { state: 'pending', detail: `There is no ${runtime.description}` };
  const health = found.running ? await healthAt(await runtime.port(spec, signal), signal) : undefined;
  if (isRegistered(health)) return { state: 'registered' };

  const log = await runtime.log(signal);
  // A supervisor exits to be started again, which is no crash.
  const status = registrationShownBy(health, log, found.crashed && !found.supervised && !health);
  return status.state === 'pending' && !found.running ? { state: 'pending', detail: 'The agent is stopped' } : status;
}

async function healthAt(port: number | undefined, signal: AbortSignal): Promise<Health | undefined> {
  if (!port) return undefined;
  // Not Bun's fetch, which would send this through the user's proxy.
  const { request } = await import('undici/index.js');
  return request(`http://127.0.0.1:${port}/health`, { signal: withTimeout(PROBE_MS, signal), reset: true })
    .then(({ body }) => body.json() as Promise<Health>)
    .catch(() => undefined);
}

interface HostAgentOptions {
  runtime: AgentRuntime;
  agent: HostAgent;
  settings: Settings;
  ca?: string;
  /** Ask again what `latest` is. */
  refresh?: boolean;
  /** Runs once the image or program is at hand, and before the new agent starts. */
  leaveCluster?: Step;
}

export function hostSpecOf({ receipt }: HostAgent, settings: Settings, ca: string | undefined): HostSpec {
  const { clusterName, apiUrl, agentImage, agentPort, logLevel, token = '' } = settings;
  const noted = receipt.find(IDENTITY.kind, IDENTITY.id)?.details?.agentId as string | undefined;
  const agentId = noted ?? `agent-${randomBytes(8).toString('hex')}`;
  return {
    clusterName,
    apiUrl,
    agentImage,
    agentRelease: wantedRelease(settings),
    agentPort,
    logLevel,
    token,
    ca,
    registryMirror: settings.registryMirror,
    busyboxImage: wantedBusybox(settings),
    agentId,
  };
}

export function hostSpecInForce(agent: HostAgent): HostSpec {
  return hostSpecOf(agent, resolveSettings({ token: agent.previous.token }, agent.previous), agent.ca);
}

interface HostDeployment {
  runtime: AgentRuntime;
  spec: HostSpec;
  artifact: string;
}

/** Where an image came from is no reason for a restart. */
const revisionFor = ({ registryMirror: _, ...spec }: HostSpec): string => digestOf([spec, SUPERVISOR_SCRIPT]);

/** Installs, changes or upgrades the agent on this host. One that has worked is put back if the new one fails. */
export function hostAgentPlan({ runtime, agent, settings, ca, refresh = false, leaveCluster }: HostAgentOptions): Plan {
  const spec = hostSpecOf(agent, settings, ca);
  const revision = revisionFor(spec);
  const [old] = agent.ours;
  const oldSpec = hostSpecInForce(agent);
  const remembered = toRemember(settings, 'host');
  let artifact: string | undefined;
  let snapshot: HostDeployment | undefined;
  let current: Omit<HostDeployment, 'artifact'> = { runtime, spec };
  const start = async (deployment: HostDeployment, { signal }: Activity): Promise<void> => {
    current = deployment;
    await stopOnHost(signal);
    await deployment.runtime.start(deployment.spec, deployment.artifact, revisionFor(deployment.spec), signal);
  };

  const isSame = !refresh && old?.runtime === runtime && old.revision === revision;
  const isSound = async (signal: AbortSignal): Promise<boolean> =>
    isSame &&
    agent.ours.length === 1 &&
    old.running &&
    (old.supervised || !spec.busyboxImage) &&
    // An earlier failure says nothing of now, and the next try may be most of a minute away.
    (await getHostRegistration(runtime, spec, signal)).state !== 'failed';

  const fetch: Step = {
    id: 'agent.fetch',
    title: runtime.name === 'docker' ? "Fetch the agent's image" : "Fetch the agent's program",
    inspect: async ({ signal }) => doneIf(await isSound(signal)),
    async apply(context) {
      await runtime.requireRoom?.(spec, context.signal);
      artifact = await runtime.fetch(settings, context, refresh);
    },
  };
  const driver: AgentDriver<string> = {
    title: `Run the PipeOps agent as ${runtime.description}`,
    isDeployed: async () => !artifact,
    prepare: async () => artifact ?? '',
    async snapshot(_, { signal }) {
      if (!old) return;
      // The revision covers the tag and not the build, so with the same one only a live registration counts.
      const worked =
        (!isSame && hasHostRegistered(agent)) ||
        (await getHostRegistration(old.runtime, oldSpec, signal)).state === 'registered';
      const kept = worked && (await old.runtime.setAside(signal));
      if (kept) snapshot = { runtime: old.runtime, spec: oldSpec, artifact: kept };
    },
    hasSnapshot: async () => !!snapshot,
    async deploy(artifact, context) {
      await context.receipt.record({ ...IDENTITY, details: { agentId: spec.agentId } });
      if (!snapshot) await context.receipt.remember(remembered);
      await start({ runtime, spec, artifact }, context);
    },
    health: (context) => awaitHostRegistration(current.runtime, current.spec, context),
    restore: async (context) => snapshot && start(snapshot, context),
    commit: ({ receipt }) => receipt.record({ ...VERIFIED, details: { revision } }),
    isCommitted: async ({ signal }) =>
      !artifact &&
      hasHostRegistered(agent) &&
      (await getHostRegistration(runtime, spec, signal)).state === 'registered',
  };
  const remember: Step = {
    id: 'settings.remember',
    title: 'Remember the settings',
    inspect: async ({ receipt }) => doneIf(digestOf(receipt.settings) === digestOf(remembered)),
    apply: ({ receipt }) => receipt.remember(remembered),
  };
  const leave: Step | undefined = leaveCluster && {
    ...leaveCluster,
    async apply(context) {
      // The token, the CA and the settings may be nowhere but in what is about to go.
      await context.receipt.remember(remembered);
      await runtime.storeToken(spec);
      if (ca) await writeAtomically(CA_FILE, ca, { mode: 0o644 });
      await leaveCluster.apply(context);
    },
  };
  return [fetch, leave, rollout(driver, settings), remember];
}

async function awaitHostRegistration(
  runtime: AgentRuntime,
  spec: HostSpec,
  { signal, progress }: Activity,
): Promise<void> {
  const found = await runtime.find(signal);
  const isLasting = typeof found === 'object' && found.supervised ? patience() : () => true;
  await pollUntil(async () => {
    const status = await getHostRegistration(runtime, spec, signal);
    if (status.state === 'failed' && isLasting(status)) throw status.error;
    if (status.state !== 'registered') progress(status.state === 'pending' ? status.detail : status.error.message);
    return status.state === 'registered';
  }, signal);
}
