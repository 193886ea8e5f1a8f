import { SlipwayError } from '../../engine/errors.ts';
import { parseJson } from '../../engine/values.ts';
import { within } from '../../engine/wait.ts';
import { lastLines } from '../../host/exec.ts';
import type { Kube } from '../../kube/client.ts';
import { selector } from '../../kube/objects.ts';
import { type Deployment, PODS, type Pod } from '../../kube/resources.ts';
import { AGENT_PORT, REVISION } from './manifests.ts';

const PROBE_MS = 3_000;
const LOG_BYTES = 512_000;

/** `failed` is final for that pod: the agent dials once, and never again. */
export type Link =
  { state: 'registered' } | { state: 'pending'; detail: string } | { state: 'failed'; error: SlipwayError };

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

/** A Ready pod proves nothing: with its token refused, the agent still answers its probes with 200. */
export async function linkOfPod(kube: Kube, pod: Pod): Promise<Link> {
  const container = pod.status?.containerStatuses?.[0];
  const hasRun = !!(container?.state?.running ?? container?.state?.terminated ?? container?.lastState?.terminated);
  if (!hasRun) return { state: 'pending', detail: container?.state?.waiting?.reason ?? pod.status?.phase ?? 'Pending' };

  const base = `/api/v1/namespaces/${pod.metadata.namespace}/pods/${pod.metadata.name}`;
  const ask = (path: string, query?: Record<string, string>): Promise<string | undefined> =>
    kube.text({ path, query, noRetry: true, signal: within(PROBE_MS, kube.signal) }).catch(() => undefined);
  const health = container?.state?.running
    ? parseJson<Health>(await ask(`${base}:${AGENT_PORT}/proxy/health`))
    : undefined;
  if (isRegistered(health)) return { state: 'registered' };

  const log = (await ask(`${base}/log`, { container: container?.name ?? '', limitBytes: String(LOG_BYTES) })) ?? '';
  const error = failureIn(log);
  if (error) return { state: 'failed', error };
  if (!container?.state?.running) return { state: 'failed', error: stopped(log) };
  // Some clusters let the API server reach no pod. The log is then the only witness.
  if (!health && log.includes('Cluster registered successfully')) {
    const recent = await ask(`${base}/log`, { container: container.name, tailLines: '500' });
    const lastState = [...(recent ?? '').matchAll(/"new_state":\s*"(\w+)"/g)].at(-1)?.[1] ?? 'connected';
    if (recent !== undefined && lastState === 'connected') return { state: 'registered' };
  }
  return {
    state: 'pending',
    detail: health ? `The agent is ${health.connection_state}, not registered` : 'The agent is starting',
  };
}

export function failureIn(log: string): SlipwayError | undefined {
  const entries = log.split('\n').map((line) => parseJson<{ msg?: string; error?: string }>(line));
  const errorOf = (text: string): string | undefined => {
    const entry = entries.find((each) => each?.msg?.includes?.(text));
    return entry && (entry.error ?? entry.msg);
  };

  const dial = errorOf('Failed to create control plane client');
  const status = dial && /\(status (\d+)\)/.exec(dial)?.[1];
  if (status === '401' || status === '403') {
    return new SlipwayError('agent-token-refused', 'PipeOps refused the token.', {
      evidence: dial,
      fix: 'Get a new token from PipeOps, set PIPEOPS_TOKEN to it, and run the same command.',
    });
  }
  if (dial) {
    return new SlipwayError(
      'agent-api-unreachable',
      status
        ? `The PipeOps address answered the agent with status ${status}.`
        : 'The agent cannot reach the PipeOps API.',
      {
        evidence: dial,
        fix: 'Check --api-url, --ca-file, and that pods may connect out directly, since the agent uses no proxy. Then run the same command.',
      },
    );
  }
  const refusal = errorOf('Error message from control plane');
  return refusal
    ? new SlipwayError(
        'agent-registration-refused',
        'PipeOps accepted the connection but refused to register the cluster.',
        {
          evidence: refusal,
          fix: "Check the token's workspace and the cluster's name in PipeOps, then run the same command.",
        },
      )
    : undefined;
}

function stopped(log: string): SlipwayError {
  return new SlipwayError('agent-crashed', 'The agent stopped before it registered.', {
    evidence: lastLines(log, 3),
    fix: 'Check that --agent-image is the PipeOps agent, mend what it reports, and run the same command.',
  });
}
