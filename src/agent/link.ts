import { SlipwayError } from '../engine/errors.ts';
import { parseJson } from '../engine/values.ts';
import { withTimeout } from '../engine/wait.ts';
import type { Kube } from '../kube/client.ts';
import { isTrue, selector } from '../kube/objects.ts';
import { type Deployment, PODS, type Pod } from '../kube/resources.ts';
import { crashed, refusalOf, storyIn } from './link-failure.ts';
import { AGENT_PORT, REVISION } from './manifests.ts';

const PROBE_MS = 3_000;
const PATIENCE_MS = 20_000;
const LOG_BYTES = 512_000;
const LOG_LINES = 2_000;

/** `failures` counts the agent's failed tries since it was last registered. Only a supervisor makes it start again. */
export type Link =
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

export function podSelection({ metadata, spec }: Deployment): { namespace?: string; labels: string } {
  return { namespace: metadata.namespace, labels: selector(spec?.selector.matchLabels ?? {}) };
}

export function revisionOf(deployment: Deployment | undefined): string | undefined {
  return deployment?.spec?.template.metadata?.annotations?.[REVISION];
}

/** The pod that runs the Deployment's present settings. An old one, however healthy, proves nothing about them. */
export function currentPod(deployment: Deployment, pods: Pod[]): Pod | undefined {
  return pods.find(
    ({ metadata, status }) =>
      !metadata.deletionTimestamp &&
      status?.phase !== 'Failed' &&
      metadata.annotations?.[REVISION] === revisionOf(deployment),
  );
}

export async function agentPod(kube: Kube, deployment: Deployment): Promise<Pod | undefined> {
  return currentPod(deployment, await kube.list(PODS, podSelection(deployment)));
}

/** The state of the agent's link to PipeOps at this moment. */
export async function linkOf(kube: Kube, deployment: Deployment): Promise<Link> {
  const pod = await agentPod(kube, deployment);
  return pod ? linkOfPod(kube, pod) : { state: 'pending', detail: 'The agent has no pod' };
}

export function isSupervised(pod: Pod): boolean {
  return !!pod.spec?.initContainers?.some(({ name }) => name === 'supervisor');
}

/** Without a supervisor a Ready pod proves nothing: with its token refused, the agent answers its probes with 200. */
export async function linkOfPod(kube: Kube, pod: Pod): Promise<Link> {
  const container = pod.status?.containerStatuses?.[0];
  const isRunning = !!container?.state?.running;
  // A supervisor outlives the agent's crashes, so its container stops only for a restart, as after a reboot.
  const hasCrashed =
    !isRunning && !isSupervised(pod) && !!(container?.state?.terminated ?? container?.lastState?.terminated);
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
  // The one line about a first dial may be far back.
  const head = tail.split('\n').length > LOG_LINES ? await logPart({ limitBytes: String(LOG_BYTES) }) : '';
  const log = `${head}\n${tail}`;
  // Some clusters let the API server reach no pod. The supervisor's probe is then the witness, or else the log.
  if (!health && isRunning && tail) {
    const story = storyIn(log);
    const isRegistered = isSupervised(pod) ? isTrue(pod, 'Ready') && !story.failure : story.isRegistered;
    if (isRegistered) return { state: 'registered' };
  }
  return linkShownBy(health, log, hasCrashed);
}

/** The link of an agent that is not registered, in any form. */
export function linkShownBy(health: Health | undefined, log: string, hasCrashed: boolean): Link {
  const story = storyIn(log);
  const failed = (error: SlipwayError): Link => ({ state: 'failed', error, failures: story.failures });
  const pending = (detail: string): Link => ({ state: 'pending', detail, isRunning: true });
  if (health?.connected) {
    const refusal = health.connection_state === 'connecting' && story.refusal && refusalOf(story.refusal);
    if (refusal) return failed(refusal);
    const isForgotten = health.connection_state !== 'connecting' && story.refusal && !health.registered;
    if (isForgotten) return failed(gaveUp('PipeOps no longer knows this cluster.', story.refusal));
    // An earlier run's failure says nothing of this one, which has reached the API.
    return pending('The agent is registering');
  }
  if (story.failure) return failed(story.failure);
  if (hasCrashed) return failed(crashed(log));
  if (health?.connection_state !== 'connected') return pending('The agent is starting');
  if (health.registered) return pending('The agent has lost its connection, and is reconnecting');
  return failed(gaveUp('The agent could not connect to PipeOps as it started, and its log level hides the cause.'));
}

function gaveUp(message: string, evidence?: string): SlipwayError {
  return new SlipwayError('agent-gave-up', message, {
    evidence,
    fix: 'Run the same command, which starts the agent again. With --log-level warn it logs the cause.',
  });
}

/** Returns a function that says whether a failure of an agent that is started again has lasted too long to be passing. */
export function patience(): (link: Link & { state: 'failed' }) => boolean {
  let since: number | undefined;
  return ({ error, failures }) => {
    since ??= Date.now();
    if (error.code === 'agent-gave-up') return Date.now() - since > PATIENCE_MS;
    // On a cluster that has only just started, the pod network may be a moment late.
    if (!error.code.endsWith('-unreachable')) return true;
    return failures > 2 || (failures > 1 && Date.now() - since > PATIENCE_MS);
  };
}
