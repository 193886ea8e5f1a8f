import { withDeadline, withTimeout } from '../../engine/async.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Finding } from '../../engine/findings.ts';
import type { Step, StepContext } from '../../engine/plan.ts';
import type { Values } from '../../engine/values.ts';
import { type AppInstallation, type AppPart, type AppStep, type AppStepContext, isStep } from './app.ts';
import type { AppRecord } from './record.ts';

/** This is less than the time that the runner gives a step to stop. */
const EXPLAIN_MS = 4_000;

/** What the steps of one install share. */
export interface AppRun extends AppInstallation {
  /** Returns all current steps, which may depend on values that earlier steps captured. */
  steps?(): AppStep[];
  learn?(values: Values): Promise<void>;
}

export const stepId = ({ kind, name }: Pick<AppRecord, 'kind' | 'name'>, id: string): string => `${kind}.${name}.${id}`;

export function toStep(step: AppStep, run: AppRun): Step {
  const { cluster, settings, record, steps = () => [step], learn = async () => {} } = run;
  const { id, title, timeoutMs } = step;
  const prepare = async (context: StepContext): Promise<[AppStep, AppStepContext]> => {
    const all = steps();
    const current = all.find((each) => each.id === id) ?? step;
    const earlier = all.slice(0, Math.max(0, all.indexOf(current)));
    return [
      current,
      { ...context, cluster, settings, record, learn, earlier, kube: await cluster.kube(context.signal) },
    ];
  };
  return {
    ...{ id: stepId(record, id), title, timeoutMs },
    inspect: (context) => prepare(context).then(([current, within]) => current.inspect(within)),
    async apply(context) {
      const [current, within] = await prepare(context);
      try {
        await withDeadline(within, { message: `"${title}" did not finish in time.` }, (each) => current.apply(each));
      } catch (error) {
        if (!(error instanceof SlipwayError)) throw error;
        const explanation = current.explain?.(error, await cluster.kube(withTimeout(EXPLAIN_MS)));
        throw (await explanation?.catch(() => undefined)) ?? error;
      }
    },
  };
}

export async function runChecks(
  parts: AppPart[],
  installation: AppInstallation,
  signal: AbortSignal,
): Promise<Finding[]> {
  const context = { ...installation, signal, kube: await installation.cluster.kube(signal) };
  const findings = await Promise.all(parts.map((part) => (isStep(part) ? [] : part.findings(context))));
  return findings.flat().map((finding) => ({ ...finding, id: `${installation.record.name}.${finding.id}` }));
}
