import { randomBytes } from 'node:crypto';
import { rm } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { SlipwayError } from '../../engine/errors.ts';
import type { Plan } from '../../engine/plan.ts';
import { Receipt } from '../../engine/receipt.ts';
import { secret } from '../../engine/redact.ts';
import { type Activity, doneIf, type Step } from '../../engine/step.ts';
import { pollUntil, withTimeout } from '../../engine/wait.ts';
import { readText, removeFile, removeIfEmpty, writeAtomically } from '../../host/files.ts';
import { ROOT_STATE } from '../../host/paths.ts';
import { digestOf } from '../../kube/apply.ts';
import type { Overrides } from '../../settings/overrides.ts';
import { resolveSettings, toRemember } from '../../settings/resolve.ts';
import type { Settings } from '../../settings/table.ts';
import { wantedRelease } from '../image.ts';
import { type Health, isRegistered, patience, type RegistrationStatus, registrationShownBy } from '../registration.ts';
import { withOutcome } from '../remove-agent.ts';
import { AGENT_DEPLOYED, registrationStep, withRollbackBudget } from '../rollout.ts';
import { SUPERVISOR_SCRIPT, wantedBusybox } from '../supervisor.ts';
import { BINARY } from './binary.ts';
import { DOCKER } from './docker.ts';
import { type AgentRuntime, CA_FILE, HOST_CONFIG, type HostSpec, type RuntimeState } from './runtime.ts';

export const HOST_RUNTIMES = { docker: DOCKER, binary: BINARY };
export const IDENTITY = { kind: 'agent-identity', id: 'host', scope: 'app' } as const;
/** Its details name the revision that was last seen to register. */
export const VERIFIED = { kind: 'agent', id: 'host', scope: 'app' } as const;
const RECORD = join(ROOT_STATE, 'agent.json');
const PROBE_MS = 3_000;

/** The agent outside any cluster: what this host remembers of it, and what is really there. */
export interface HostAgent {
  receipt: Receipt;
  ours: (RuntimeState & { runtime: AgentRuntime })[];
  /** Forms in which someone else has put an agent here. */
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

/** Stops and removes every runtime of Slipway's, with the token. */
export async function removeFromHost(signal: AbortSignal): Promise<void> {
  await stopOnHost(signal);
  await rm(HOST_CONFIG, { recursive: true, force: true });
  await removeIfEmpty(dirname(HOST_CONFIG));
}

export async function stopOnHost(signal: AbortSignal): Promise<void> {
  for (const runtime of [DOCKER, BINARY])
    if (typeof (await runtime.find(signal)) === 'object') await runtime.remove(signal);
}

/** The state of the link at this moment, by the same test as in a cluster. */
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
  const link = registrationShownBy(health, log, found.crashed && !found.supervised && !health);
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

const FALL_BACK_WITHIN_MS = 120_000;

export interface HostAgentOptions {
  runtime: AgentRuntime;
  agent: HostAgent;
  settings: Settings;
  ca?: string;
  /** Ask again what `latest` is. */
  refresh?: boolean;
  /** Runs once the image or program is at hand, and before the new agent starts. */
  leaveCluster?: Pick<Step, 'title' | 'apply'>;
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

/** Where an image came from is no reason for a restart. */
const revisionFor = ({ registryMirror: _, ...spec }: HostSpec): string => digestOf([spec, SUPERVISOR_SCRIPT]);

/** Installs, changes or upgrades the agent on this host. One that was registered is put back if the new one fails. */
export function hostAgentPlan({ runtime, agent, settings, ca, refresh = false, leaveCluster }: HostAgentOptions): Plan {
  const spec = hostSpecOf(agent, settings, ca);
  const revision = revisionFor(spec);
  const [old] = agent.ours;
  const oldSpec = hostSpecOf(agent, resolveSettings({ token: agent.previous.token }, agent.previous), agent.ca);
  let artifact: string | undefined;
  let oldArtifact: string | undefined;

  const isSound = async (signal: AbortSignal): Promise<boolean> =>
    !refresh &&
    agent.ours.length === 1 &&
    old?.runtime === runtime &&
    old.revision === revision &&
    old.running &&
    (old.supervised || !spec.busyboxImage) &&
    // An earlier failure says nothing of now, and the next try may be most of a minute away.
    (await getHostRegistration(runtime, spec, signal)).state !== 'failed';

  const afterFallingBack = async (error: unknown, activity: Activity): Promise<unknown> => {
    if (!old || !oldArtifact || !(error instanceof SlipwayError) || activity.signal.aborted) return error;
    const [signal, kept] = [withTimeout(FALL_BACK_WITHIN_MS, activity.signal), oldArtifact];
    activity.progress('Putting back the settings that worked');
    return withOutcome(error, async () => {
      await stopOnHost(signal);
      await old.runtime.start(oldSpec, kept, revisionFor(oldSpec), signal);
      await awaitLink(old.runtime, oldSpec, { ...activity, signal });
    });
  };

  const fetch: Step = {
    id: 'agent.fetch',
    title: runtime.name === 'docker' ? "Fetch the agent's image" : "Fetch the agent's program",
    inspect: async ({ signal }) => doneIf(await isSound(signal)),
    async apply(context) {
      await runtime.requireRoom?.(spec, context.signal);
      artifact = await runtime.fetch(settings, context, refresh);
    },
  };
  const deploy: Step = {
    id: AGENT_DEPLOYED,
    title: `Run the PipeOps agent as ${runtime.description}`,
    inspect: async () => doneIf(!artifact),
    async apply(context) {
      const { signal, receipt } = context;
      const worked = old && (await getHostRegistration(old.runtime, oldSpec, signal)).state === 'registered';
      if (worked) oldArtifact = await old.runtime.setAside(signal);
      await receipt.record({ ...IDENTITY, details: { agentId: spec.agentId } });
      if (!worked) await receipt.remember(toRemember(settings, 'host'));
      await stopOnHost(signal);
      await runtime.start(spec, artifact ?? '', revision, signal).catch(async (error) => {
        throw await afterFallingBack(error, context);
      });
    },
  };
  const verify = registrationStep(settings, {
    inspect: async ({ signal }) =>
      doneIf(!artifact && (await getHostRegistration(runtime, spec, signal)).state === 'registered'),
    async apply(context) {
      const wait = (activity: Activity): Promise<void> => awaitLink(runtime, spec, activity);
      await (oldArtifact ? withRollbackBudget(settings, context, wait) : wait(context)).catch(async (error) => {
        throw await afterFallingBack(error, context);
      });
      await context.receipt.record({ ...VERIFIED, details: { revision } });
    },
  });
  const remember: Step = {
    id: 'settings.remember',
    title: 'Remember the settings',
    inspect: async ({ receipt }) => doneIf(digestOf(receipt.settings) === digestOf(toRemember(settings, 'host'))),
    apply: ({ receipt }) => receipt.remember(toRemember(settings, 'host')),
  };
  const leave: Step | undefined = leaveCluster && {
    id: 'agent.leave-cluster',
    title: leaveCluster.title,
    inspect: async () => 'needed',
    async apply(context) {
      // The token, the CA and the settings may be nowhere but in what is about to go.
      await context.receipt.remember(toRemember(settings, 'host'));
      await runtime.storeToken(spec);
      if (ca) await writeAtomically(CA_FILE, ca, { mode: 0o644 });
      await leaveCluster.apply(context);
    },
  };
  return [fetch, leave, deploy, verify, remember];
}

async function awaitLink(runtime: AgentRuntime, spec: HostSpec, { signal, progress }: Activity): Promise<void> {
  const found = await runtime.find(signal);
  const isLasting = typeof found === 'object' && found.supervised ? patience() : () => true;
  await pollUntil(async () => {
    const link = await getHostRegistration(runtime, spec, signal);
    if (link.state === 'failed' && isLasting(link)) throw link.error;
    if (link.state !== 'registered') progress(link.state === 'pending' ? link.detail : link.error.message);
    return link.state === 'registered';
  }, signal);
}
