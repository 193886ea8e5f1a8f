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
  persistentFailureCheck,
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

/** The agent outside any cluster: what is recorded on this host, and what is actually installed. */
export interface HostAgent {
  receipt: Receipt;
  ours: (RuntimeState & { runtime: AgentRuntime })[];
  /** The runtimes that have an agent which Slipway did not install. */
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

/** Whether the agent has registered with exactly the settings that it runs with now. */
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

/** Uses the same check as for an agent in a cluster. */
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
  // A supervisor exits in order to be restarted, so that does not count as a crash.
  const status = registrationShownBy(health, log, found.crashed && !found.supervised && !health);
  return status.state === 'pending' && !found.running ? { state: 'pending', detail: 'The agent is stopped' } : status;
}

async function healthAt(port: number | undefined, signal: AbortSignal): Promise<Health | undefined> {
  if (!port) return undefined;
  // Bun's fetch is not used, since it would send this request through the user's proxy.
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
  /** Resolve `latest` again in the registry. */
  refresh?: boolean;
  /** Runs after the image or binary has been fetched, and before the new agent starts. */
  leaveCluster?: Step;
}

export function hostSpecOf({ receipt }: HostAgent, settings: Settings, ca: string | undefined): HostSpec {
  const { clusterName, apiUrl, agentImage, agentPort, logLevel, token = '' } = settings;
  const recorded = receipt.find(IDENTITY.kind, IDENTITY.id)?.details?.agentId as string | undefined;
  const agentId = recorded ?? `agent-${randomBytes(8).toString('hex')}`;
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

/** The registry mirror is excluded, since a change of mirror does not require a restart. */
const revisionFor = ({ registryMirror: _, ...spec }: HostSpec): string => digestOf([spec, SUPERVISOR_SCRIPT]);

/** Installs, changes or upgrades the agent on this host. If the new agent fails, an agent that worked is restored. */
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
  const isUpToDate = async (signal: AbortSignal): Promise<boolean> =>
    isSame &&
    agent.ours.length === 1 &&
    old.running &&
    (old.supervised || !spec.busyboxImage) &&
    // A failed agent is restarted, since the cause may be fixed and its next retry may be almost a minute away.
    (await getHostRegistration(runtime, spec, signal)).state !== 'failed';

  const fetch: Step = {
    id: 'agent.fetch',
    kind: 'download',
    title: runtime.name === 'docker' ? "Fetch the agent's image" : "Fetch the agent's binary",
    inspect: async ({ signal }) => doneIf(await isUpToDate(signal)),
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
      // The revision includes the tag but not the build, so for an unchanged revision only a current registration is
      // trusted.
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
      // The objects that are about to be deleted may have the only copy of the token, the CA and the settings.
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
  const isPersistent = typeof found === 'object' && found.supervised ? persistentFailureCheck() : () => true;
  await pollUntil(async () => {
    const status = await getHostRegistration(runtime, spec, signal);
    if (status.state === 'failed' && isPersistent(status)) throw status.error;
    if (status.state !== 'registered') progress(status.state === 'pending' ? status.detail : status.error.message);
    return status.state === 'registered';
  }, signal);
}
