import { SlipwayError } from '../../engine/errors.ts';
import type { Finding } from '../../engine/findings.ts';
import type { Step, StepContext } from '../../engine/step.ts';
import type { Values } from '../../engine/values.ts';
import { withDeadline, withTimeout } from '../../engine/wait.ts';
import type { Cluster } from '../../kube/cluster.ts';
import type { Settings } from '../../settings/table.ts';
import { type AppPart, type AppStep, type AppStepContext, isStep } from './app.ts';
import type { AppRecord } from './record.ts';

/** Less than the runner gives a step to wind down. */
const EXPLAIN_MS = 4_000;

/** One app or prerequisite on one cluster. */
export interface AppInstallation {
  cluster: Cluster;
  settings: Settings;
  record: AppRecord;
  learn?(values: Values): Promise<void>;
}

export const stepId = ({ kind, name }: Pick<AppRecord, 'kind' | 'name'>, id: string): string => `${kind}.${name}.${id}`;

/** `current` gives the action as it is when its turn comes, which may depend on what earlier ones learnt. */
export function toStep(action: AppStep, installation: AppInstallation, current: () => AppStep = () => action): Step {
  const { cluster, settings, record, learn = async () => {} } = installation;
  const contextOf = async (context: StepContext): Promise<AppStepContext> => ({
    ...context,
    ...{ cluster, settings, record, learn },
    kube: await cluster.kube(context.signal),
  });
  return {
    id: stepId(record, action.id),
    title: action.title,
    timeoutMs: action.timeoutMs,
    inspect: async (context) => current().inspect(await contextOf(context)),
    async apply(context) {
      const message = `"${action.title}" did not finish in time.`;
      try {
        await withDeadline(context, { message }, async (within) => current().apply(await contextOf(within)));
      } catch (error) {
        if (!(error instanceof SlipwayError)) throw error;
        const explanation = current().explain?.(error, await cluster.kube(withTimeout(EXPLAIN_MS)));
        throw (await explanation?.catch(() => undefined)) ?? error;
      }
    },
  };
}

/** The same steps, each of which waits for the one before. */
export function inTurn(steps: Step[]): Step[] {
  return steps.map((step, index) => ({
    ...step,
    needs: steps
      .slice(0, index)
      .slice(-1)
      .map(({ id }) => id),
  }));
}

export async function findingsOf(
  parts: AppPart[],
  installation: AppInstallation,
  signal: AbortSignal,
): Promise<Finding[]> {
  const context = { ...installation, signal, kube: await installation.cluster.kube(signal) };
  const findings = await Promise.all(parts.map((part) => (isStep(part) ? [] : part.findings(context))));
  return findings.flat().map((finding) => ({ ...finding, id: `${installation.record.name}.${finding.id}` }));
}
