import { pollUntil } from '../../../engine/async.ts';
import { SlipwayError } from '../../../engine/errors.ts';
import { doneIf } from '../../../engine/plan.ts';
import { valueAt } from '../../../engine/values.ts';
import { explainBlockers, explainWait } from '../../../kube/blockers.ts';
import type { Kube } from '../../../kube/client.ts';
import { hasStatus } from '../../../kube/connection.ts';
import { type Condition, condition, describe, type KubeObject, PODS, type Pod } from '../../../kube/objects.ts';
import { unreadyWorkloads } from '../../../kube/rollout.ts';
import { type AppStep, type AppStepContext, isOffline, nameOfStep, type StepName } from '../app.ts';

const POLL_MS = 500;
const LOG_BYTES = 8_000_000;

/** Why the awaited state has not been reached. At the deadline this becomes the error. */
export interface NotReady {
  message: string;
  code?: string;
  evidence?: string;
  fix?: string;
}

export type Probe = (context: AppStepContext) => Promise<NotReady | undefined>;

export const DRY_RUN = { skip: 'a dry run contacts only the cluster' };

/** Waits until the probe reports no problem. Set `online` for a probe that contacts anything other than the cluster. */
export function wait(spec: StepName & { until: Probe; online?: boolean }): AppStep {
  return {
    ...nameOfStep(spec),
    source: 'nothing',
    inspect: async (context) =>
      spec.online && isOffline(context.settings) ? DRY_RUN : doneIf(!(await spec.until(context))),
    apply: (context) => waitForProbe(spec.until, context),
  };
}

export async function waitForProbe(probe: Probe, context: AppStepContext): Promise<void> {
  let last: NotReady | undefined;
  const look = async (): Promise<boolean> => {
    last = await probe(context);
    if (last) context.progress(last.message);
    return !last;
  };
  await pollUntil(look, context.signal, POLL_MS).catch((error) => {
    if (!context.signal.aborted || !last) throw error;
  });
  if (!last) return;
  throw new SlipwayError(last.code ?? 'app-not-ready', `${last.message}.`, {
    evidence: last.evidence,
    fix: last.fix ?? 'Fix that problem or increase --timeout, then run the same command.',
  });
}

/** Returns a condition, unless it describes an earlier generation of the object. */
export function currentCondition(object: KubeObject | undefined, type: string): Condition | undefined {
  const found: (Condition & { observedGeneration?: number }) | undefined = condition(object, type);
  const isStale = (found?.observedGeneration ?? Number.POSITIVE_INFINITY) < (object?.metadata.generation ?? 0);
  return isStale ? undefined : found;
}

export function hasCondition(target: KubeObject, type: string): Probe {
  return async ({ kube }) => {
    const live = await kube.read(target);
    const found = currentCondition(live, type);
    if (found?.status === 'True') return undefined;
    const evidence = found?.message ?? (live && (await explainBlockers(kube, live)));
    return { message: `${describe(target)} ${live ? `is not ${type}` : 'does not exist'}`, evidence };
  };
}

/** `path` is dotted: `status.phase`. */
export function hasField(target: KubeObject, path: string, wanted: unknown): Probe {
  return async ({ kube }) => {
    const live = await kube.read(target);
    const found = valueAt(live, ...path.split('.'));
    if (found !== undefined && String(found) === String(wanted)) return undefined;
    const evidence = live && (await explainBlockers(kube, live));
    return { message: `${path} of ${describe(target)} is ${found ?? 'not set'}, not ${wanted}`, evidence };
  };
}

export function hasRolledOut(...workloads: KubeObject[]): Probe {
  return async ({ kube }) => {
    const [message] = await unreadyWorkloads(kube, workloads);
    return message ? { message } : undefined;
  };
}

interface LogSpec extends StepName {
  namespace: string;
  /** A label selector. */
  selector: string;
  /** The wait ends when any one of these texts is logged. */
  texts: string[];
  /** A match of this pattern also ends the wait. */
  pattern?: RegExp;
  /** The cause, read from the log. */
  diagnose?(log: string): NotReady;
}

/** Waits until a pod has logged a text. The result is recorded for the current containers, since logs are rotated. */
export function waitForLog(spec: LogSpec): AppStep {
  const runsOf = (pods: Pod[]): unknown =>
    pods.flatMap(({ status }) => status?.containerStatuses?.map(({ containerID }) => containerID) ?? []).sort();
  const probe: Probe = async ({ kube, record }) => {
    const pods = await livePods(kube, spec.namespace, spec.selector);
    if (pods.length > 0 && record.isMarked(spec.id, [spec.texts, runsOf(pods)])) return undefined;
    const log = await readLogs(kube, pods);
    if (spec.texts.some((text) => log.includes(text)) || spec.pattern?.test(log)) return undefined;
    if (spec.diagnose) return spec.diagnose(log);
    const evidence = await explainWait(kube, PODS, { namespace: spec.namespace, labels: spec.selector }, pods);
    return { message: `No pod with ${spec.selector} has logged "${spec.texts[0]}"`, evidence };
  };
  return {
    ...wait({ ...spec, until: probe }),
    async apply(context) {
      await waitForProbe(probe, context);
      const pods = await livePods(context.kube, spec.namespace, spec.selector);
      await context.record.mark(spec.id, [spec.texts, runsOf(pods)]);
    },
  };
}

export async function livePods(kube: Kube, namespace: string, labels: string): Promise<Pod[]> {
  return (await kube.list(PODS, { namespace, labels })).filter(({ metadata }) => !metadata.deletionTimestamp);
}

/** The logs of all containers of the pods. A container that has not started has no log. */
export async function readLogs(kube: Kube, pods: Pod[]): Promise<string> {
  const logs = pods.flatMap(({ metadata, spec }) =>
    (spec?.containers ?? []).map(async ({ name }) => {
      const path = `${await kube.pathOf(PODS, metadata.namespace, metadata.name)}/log`;
      const query = { container: name, limitBytes: String(LOG_BYTES) };
      return kube.text({ path, query, noRetry: true }).catch((error) => {
        if (hasStatus(error, 400, 404, 500)) return '';
        throw error;
      });
    }),
  );
  return (await Promise.all(logs)).join('\n');
}

/** A controller-runtime operator logs a stack trace after each error, so the last lines do not show the error. */
export function lastErrorIn(log: string): string | undefined {
  return [...log.matchAll(/"error": ?"((?:[^"\\]|\\.)*)"/g)].at(-1)?.[1]?.replaceAll('\\"', '"');
}
