import { SlipwayError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import type { Activity } from '../engine/step.ts';
import type { Kube } from '../kube/client.ts';
import type { Deployment } from '../kube/resources.ts';
import type { Settings } from '../settings/table.ts';
import { putBack } from './adoption.ts';
import { fallBack } from './fallback.ts';
import { agentObjects } from './manifests.ts';
import { guardInForce } from './monitoring-guard.ts';
import { awaitRegistration } from './registration.ts';
import { withRollbackBudget } from './rollout.ts';
import { PREVIOUS, REPLACED } from './snapshots.ts';
import { wantedBusybox } from './supervisor.ts';

/** Whether the agent in this namespace has yet to prove itself, with an earlier one ready to take its place. */
export async function isOnTrial(kube: Kube, namespace: string): Promise<boolean> {
  return (await Promise.all([PREVIOUS.read(kube, namespace), REPLACED.read(kube, namespace)])).some(Boolean);
}

/** Waits for the agent to register. If it does not, the one before it is put back, and the failure says so. */
export async function tryAgent(
  kube: Kube,
  deployment: Deployment,
  settings: Settings,
  activity: Activity,
): Promise<void> {
  if (!(await isOnTrial(kube, settings.namespace))) return awaitRegistration(kube, deployment, activity);
  try {
    await withRollbackBudget(settings, activity, (trial) =>
      awaitRegistration(kube.until(trial.signal), deployment, trial),
    );
  } catch (error) {
    if (activity.signal.aborted || !(error instanceof SlipwayError)) throw error;
    throw await goBack(kube, deployment, settings, error, activity);
  }
}

async function goBack(
  kube: Kube,
  failed: Deployment,
  settings: Settings,
  failure: SlipwayError,
  activity: Activity,
): Promise<SlipwayError> {
  const ours = agentObjects({ ...settings, token: '', busyboxImage: wantedBusybox(settings) });
  const restored = await putBack(kube, failed, [...ours, ...(await guardInForce(kube))], activity);
  if (restored) {
    const outcome = await awaitRegistration(kube, restored, activity).then(
      () => 'and has registered again',
      () => 'but has not registered either',
    );
    return new SlipwayError(
      failure.code,
      `${failure.message} The agent that was there was put back, ${outcome}.`,
      failure,
    );
  }
  const previous = await PREVIOUS.read(kube, settings.namespace);
  if (!previous) return failure;
  secret(previous.token);
  return fallBack(kube, previous, failed, failure, activity);
}
