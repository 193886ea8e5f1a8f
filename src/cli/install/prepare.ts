import { planAddons } from '../../addons/plan.ts';
import { adoptionFinding } from '../../agent/adoption.ts';
import { readAgent } from '../../agent/live.ts';
import { isForeign } from '../../agent/manifests.ts';
import { getRegistration, type RegistrationStatus } from '../../agent/registration.ts';
import { usageError } from '../../engine/errors.ts';
import type { Finding } from '../../engine/findings.ts';
import type { Step } from '../../engine/step.ts';
import type { Target } from '../../target/target.ts';
import type { Session } from '../session.ts';
import { openTarget } from '../target/target.ts';
import { passChecks } from './gates.ts';
import { installPlan } from './plan.ts';
import { checkTarget, hostCapacity } from './preflight.ts';
import { obtainToken } from './token.ts';

export interface Prepared {
  plan: Step[];
  /** The part of the plan that changes the host's own settings. */
  fixes: Step[];
  /** For after the plan has run. */
  summary(kubectl: string): Promise<string[]>;
}

/** What install and upgrade share: the token, the checks, and the plan. */
export async function prepareInstall(session: Session, target: Target): Promise<Prepared> {
  const { cluster, settings, local } = target;
  refuseSecondAgent(target);
  settings.token = await obtainToken(session, target, () => linkInForce(target, session.signal));

  const isNew = local?.state === 'absent';
  const capacity = target.apiReachable ? undefined : local && hostCapacity(local);
  const [checked, components, adoption] = await Promise.all([
    checkTarget(session, target, settings.online || (isNew && !settings.dryRun && !settings.bundle)),
    planAddons(cluster, settings, capacity, session.signal),
    adoptionFindings(target, session.signal),
  ]);
  checked.findings.push(...components.findings, ...adoption);
  const fixes = passChecks(session, checked);
  return { plan: await installPlan(target, fixes, components), fixes, summary: components.summary };
}

/** Starts a cluster that does not answer, and looks again: only then are the settings in force known. */
export async function awaken(session: Session, target: Target): Promise<Target> {
  const { local, apiReachable, receipt, cluster, settings } = target;
  if (!local || apiReachable || local.state === 'absent' || receipt.cluster.role === 'worker' || settings.dryRun)
    return target;
  const { wakingSteps } = await import('../../distros/readiness.ts');
  await session.run(wakingSteps(local.distro, local.site, cluster), { receipt });
  return openTarget(session, { type: local.distro.type, name: local.site.name }, local.site.facts);
}

async function linkInForce(
  { cluster, settings, apiReachable }: Target,
  signal: AbortSignal,
): Promise<RegistrationStatus | undefined> {
  if (!apiReachable) return undefined;
  const kube = await cluster.kube(signal);
  const { deployment } = await readAgent(kube, settings.namespace);
  return deployment && getRegistration(kube, deployment);
}

async function adoptionFindings({ cluster, settings, previous }: Target, signal: AbortSignal): Promise<Finding[]> {
  if (!previous.token || !settings.agent || settings.agentVia !== 'manifest') return [];
  const { deployment } = await readAgent(await cluster.kube(signal), settings.namespace);
  return deployment && isForeign(deployment) ? [adoptionFinding(deployment)] : [];
}

function refuseSecondAgent({ settings, previous }: Target): void {
  if (!previous.agentImage || !previous.token || !previous.namespace || previous.namespace === settings.namespace)
    return;
  throw usageError(
    'bad-setting',
    `The agent is in the namespace ${previous.namespace}, and a second one in ${settings.namespace} would take its rights.`,
    'Leave the namespace out, or run `slipway uninstall` first.',
  );
}
