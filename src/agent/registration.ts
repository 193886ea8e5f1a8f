import { withTimeout } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { parseJson } from '../engine/values.ts';
import type { Kube } from '../kube/client.ts';
import { condition, type Deployment, isTrue, PODS, type Pod } from '../kube/objects.ts';
import { troubleOf, troubleWatcher } from '../kube/pod-trouble.ts';
import { podSelection } from '../kube/rollout.ts';
import { waitFor } from '../kube/watch.ts';
import { crashed, gaveUp, refusalOf, summariseLog } from './log.ts';
import { AGENT_PORT, REVISION, revisionOf } from './manifests.ts';
import { busyboxOf } from './supervisor.ts';

export const PROBE_MS = 3_000;
const PATIENCE_MS = 20_000;
const LOG_BYTES = 512_000;
const LOG_LINES = 2_000;
const RECHECK_MS = 150;
/** This is longer than the Deployment's retry interval, so that a temporary rejection is not reported. */
const POD_REFUSAL_PATIENCE_MS = 5_000;

/**
 * Returns when the pod with the Deployment's current settings has registered, and throws as soon as it cannot register.
 */
export async function awaitRegistration(kube: Kube, deployment: Deployment, { progress }: Activity): Promise<void> {
  const troubleWith = troubleWatcher(kube);
  const started = Date.now();
  const isPersistent = persistentFailureCheck();
  /** The unsupervised pod that was deleted so that the agent tries to connect a second time. */
  let replaced: Pod | undefined;

  const decide = async (pods: Pod[]): Promise<boolean> => {
    const candidates = pods.filter(({ metadata }) => metadata.uid !== replaced?.metadata.uid);
    const pod = currentPod(deployment, candidates);
    if (!pod) {
      if (Date.now() - started > POD_REFUSAL_PATIENCE_MS) await throwIfPodRefused(kube, deployment);
      progress(pods.length > 0 ? 'The old pod is stopping' : 'The pod is being created');
      return false;
    }
    const status = await getPodRegistration(kube, pod);
    if (status.state === 'registered') return true;
    if (status.state === 'pending') {
      progress((await troubleWith(pod)) ?? status.detail);
      return false;
    }
    if (busyboxOf(pod)) {
      if (isPersistent(status)) throw status.error;
      progress(status.error.message);
      return false;
    }
    if (!status.error.code.endsWith('-unreachable') || replaced) throw status.error;
    progress('Restarting the agent, since it does not retry a failed connection');
    replaced = pod;
    await kube.remove(pod);
    return false;
  };
  await waitFor(kube, PODS, podSelection(deployment), decide, { recheckMs: RECHECK_MS });
}

/** A pod that failed in an earlier run is replaced, since the token, network or registry may have been fixed since. */
export async function replaceFailedPod(
  kube: Kube,
  deployment: Deployment,
  prepare: () => Promise<void>,
): Promise<void> {
  const pod = await findAgentPod(kube, deployment);
  if (!pod || !(troubleOf(pod) || (await getPodRegistration(kube, pod)).state === 'failed')) return;
  await prepare();
  await kube.remove(pod);
}

async function throwIfPodRefused(kube: Kube, deployment: Deployment): Promise<void> {
  const failure = condition(await kube.read(deployment), 'ReplicaFailure');
  if (failure?.status !== 'True') return;
  throw new SlipwayError('pod-refused', "The cluster does not allow the agent's pod.", {
    evidence: failure.message,
    fix: 'Fix the quota or policy named above, then run the same command.',
  });
}

/** `failures` counts the failed attempts since the agent was last registered. Only a supervisor restarts the agent. */
export type RegistrationStatus =
  | { state: 'registered' }
  | { state: 'pending'; detail: string; isRunning?: boolean }
  | { state: 'failed'; error: SlipwayError; failures: number };

export interface Health {
  connected?: boolean;
  registered?: boolean;
  connection_state?: string;
}

export function isRegistered(health: Health | undefined): boolean {
  return !!health?.connected && !!health.registered && health.connection_state === 'connected';
}

/** The pod that runs the Deployment's current settings. A healthy old pod does not show that these settings work. */
export function currentPod(deployment: Deployment, pods: Pod[]): Pod | undefined {
  return pods.find(
    ({ metadata, status }) =>
      !metadata.deletionTimestamp &&
      status?.phase !== 'Failed' &&
      metadata.annotations?.[REVISION] === revisionOf(deployment),
  );
}

export async function findAgentPod(kube: Kube, deployment: Deployment): Promise<Pod | undefined> {
  return currentPod(deployment, await kube.list(PODS, podSelection(deployment)));
}

/** Whether the agent is registered with PipeOps at this moment. */
export async function getRegistration(kube: Kube, deployment: Deployment): Promise<RegistrationStatus> {
  const pod = await findAgentPod(kube, deployment);
  return pod ? getPodRegistration(kube, pod) : { state: 'pending', detail: 'The agent has no pod' };
}

/** Without a supervisor, Ready does not mean registered: the probes return 200 even if the token was refused. */
async function getPodRegistration(kube: Kube, pod: Pod): Promise<RegistrationStatus> {
  const container = pod.status?.containerStatuses?.[0];
  const isRunning = !!container?.state?.running;
  // The supervisor keeps running when the agent crashes, so its container stops only to restart, as after a reboot.
  const hasCrashed =
    !isRunning && !busyboxOf(pod) && !!(container?.state?.terminated ?? container?.lastState?.terminated);
  if (!container || !(isRunning || hasCrashed))
    return { state: 'pending', detail: container?.state?.waiting?.reason ?? pod.status?.phase ?? 'Pending' };

  const base = `/api/v1/namespaces/${pod.metadata.namespace}/pods/${pod.metadata.name}`;
  const ask = (path: string, query?: Record<string, string>): Promise<string | undefined> =>
    kube.text({ path, query, noRetry: true, signal: withTimeout(PROBE_MS, kube.signal) }).catch(() => undefined);
  const health = isRunning ? parseJson<Health>(await ask(`${base}:${AGENT_PORT}/proxy/health`)) : undefined;
  if (isRegistered(health)) return { state: 'registered' };

  const logPart = (limit: Record<string, string>): Promise<string | undefined> =>
    ask(`${base}/log`, { container: container.name, ...limit });
  const tail = (await logPart({ tailLines: String(LOG_LINES) })) ?? '';
  // The only line about the first connection attempt may be near the start of a long log.
  const head = tail.split('\n').length > LOG_LINES ? await logPart({ limitBytes: String(LOG_BYTES) }) : '';
  const log = `${head}\n${tail}`;
  // In some clusters the API server cannot reach pods. Then the supervisor's readiness probe is used, or else the log.
  if (!health && isRunning && tail) {
    const summary = summariseLog(log);
    const isRegistered = busyboxOf(pod) ? isTrue(pod, 'Ready') && !summary.failure : summary.isRegistered;
    if (isRegistered) return { state: 'registered' };
  }
  return registrationShownBy(health, log, hasCrashed);
}

/** The status of an agent that is not registered, in any runtime. */
export function registrationShownBy(health: Health | undefined, log: string, hasCrashed: boolean): RegistrationStatus {
  const summary = summariseLog(log);
  const failed = (error: SlipwayError): RegistrationStatus => ({
    state: 'failed',
    error,
    failures: summary.failures,
  });
  const pending = (detail: string): RegistrationStatus => ({ state: 'pending', detail, isRunning: true });
  if (health?.connected) {
    const refusal = health.connection_state === 'connecting' && summary.refusal && refusalOf(summary.refusal);
    if (refusal) return failed(refusal);
    const isForgotten = health.connection_state !== 'connecting' && summary.refusal && !health.registered;
    if (isForgotten) return failed(gaveUp('PipeOps no longer knows this cluster.', summary.refusal));
    // A failure of an earlier run is ignored, since this run has reached the API.
    return pending('The agent is registering');
  }
  if (summary.failure) return failed(summary.failure);
  if (hasCrashed) return failed(crashed(log));
  if (health?.connection_state !== 'connected') return pending('The agent is starting');
  if (health.registered) return pending('The agent has lost its connection, and is reconnecting');
  return failed(gaveUp('The agent could not connect to PipeOps at startup, and its log level hides the cause.'));
}

/**
 * Returns a function that decides whether a restarted agent has failed for too long for the failure to be temporary.
 */
export function persistentFailureCheck(): (status: RegistrationStatus & { state: 'failed' }) => boolean {
  let since: number | undefined;
  return ({ error, failures }) => {
    since ??= Date.now();
    if (error.code === 'agent-gave-up') return Date.now() - since > PATIENCE_MS;
    // In a cluster that has just started, the pod network may not be ready yet.
    if (!error.code.endsWith('-unreachable')) return true;
    return failures > 2 || (failures > 1 && Date.now() - since > PATIENCE_MS);
  };
}
