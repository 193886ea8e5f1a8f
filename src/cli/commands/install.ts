import { planComponents } from '../../apps/components.ts';
import { usageError } from '../../engine/errors.ts';
import { installOnHost } from '../forms/on-host.ts';
import { leaveHost } from '../forms/switching.ts';
import { chooseTarget } from '../install/choose-target.ts';
import { describeChanges, describePlan, describeSettings } from '../install/overview.ts';
import { installPlan } from '../install/plan.ts';
import { checkTarget, permittedFixes, requirePassed } from '../install/preflight.ts';
import { summarize } from '../install/summary.ts';
import { obtainToken } from '../install/token.ts';
import type { Session } from '../session.ts';
import type { Target } from '../target/target.ts';

export async function run(session: Session): Promise<void> {
  if (session.settings.nodeType === 'agent') return (await import('./join-worker.ts')).run(session);
  if (await installOnHost(session)) return;
  const leaving = await leaveHost(session);
  const target = await chooseTarget(session, { changes: !session.settings.dryRun });
  const { cluster, settings, local, receipt } = target;
  if (local?.distro.type === 'k3s' && local.state === 'absent' && session.given.server) {
    throw usageError(
      'bad-setting',
      `K3S_URL or --server names ${session.given.server}, but install makes a new cluster.`,
      'To join that one, run `slipway join-worker` or `slipway join-server`. Otherwise unset K3S_URL.',
    );
  }
  keepWhatCannotChange(session, target);
  settings.token = await obtainToken(session, target);

  const isNew = local?.state === 'absent';
  const capacity = target.answers ? undefined : local?.site.facts;
  const [checked, components] = await Promise.all([
    checkTarget(session, target, settings.online || (isNew && !settings.dryRun)),
    planComponents(cluster, settings, capacity, session.signal),
  ]);
  checked.findings.push(...components.findings);
  session.report(checked.findings);
  const fixes = permittedFixes(session, checked);
  requirePassed(checked, fixes);

  const plan = [...(await installPlan(target, fixes, components.steps)), ...leaving];
  const isFirst = target.before.agent === undefined;
  const overview = isFirst || settings.dryRun ? describeSettings(target) : undefined;
  for (const text of [overview, describeChanges(target)]) if (text) session.note(`\n${text}\n`);
  if ((isFirst || fixes.length > 0) && session.interactive && !settings.yes && !settings.dryRun) {
    session.note(`${describePlan(await session.preview(plan, { receipt }))}\n`);
    await session.confirm('Go ahead?');
  }

  await session.run(plan, { receipt, cluster });
  if (settings.dryRun) return session.say('\nThis was a dry run: nothing was changed.');
  await summarize(session, target, await components.summary());
  if (local?.distro.type === 'k3s' && isFirst)
    await (await import('../join/invitation.ts')).showJoinLine(session, target);
}

function keepWhatCannotChange(session: Session, { settings, before, local }: Target): void {
  if (before.agentImage && before.token && before.namespace && before.namespace !== settings.namespace) {
    throw usageError(
      'bad-setting',
      `The agent is in the namespace ${before.namespace}, and a second one in ${settings.namespace} would take its rights.`,
      'Leave the namespace out, or run `slipway uninstall` first.',
    );
  }
  const installed = local?.distro.type === 'k3s' && local.state !== 'absent' ? before.kubernetesVersion : undefined;
  if (!installed || installed === settings.kubernetesVersion) return;
  if (!new RegExp(`^${settings.kubernetesVersion}[.+]`).test(installed)) {
    session.warn(`k3s ${installed} is installed, and stays. To change its version, run \`slipway upgrade\`.`);
  }
  settings.kubernetesVersion = installed;
}
