import { notedIdentity } from '../../agent/identity.ts';
import { isVersionOf } from '../../download/versions.ts';
import { usageError } from '../../engine/errors.ts';
import type { Target } from '../../target/target.ts';
import type { AppsWithInstall } from '../apps/with-install.ts';
import { takeBundle } from '../bundle/take.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import { installOnHost } from '../forms/on-host.ts';
import { keepOneAgent, leaveHost } from '../forms/switching.ts';
import { chooseTarget } from '../install/choose-target.ts';
import { confirmPlan } from '../install/gates.ts';
import { describeChanges, describeSettings } from '../install/overview.ts';
import { awaken, prepareInstall } from '../install/prepare.ts';
import { summarize } from '../install/summary.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  if (session.settings.nodeType === 'agent') return (await import('./join-worker.ts')).run(session);
  const apps = await appsOf(session);
  const bundle = await takeBundle(session);
  if (!apps && !session.settings.bundle && (await installOnHost(session))) return;
  const leaving = await leaveHost(session);
  const chosen = await chooseTarget(session, { changes: !session.settings.dryRun });
  // Of a k3s that someone else set up, nothing but the cluster itself knows the agent's settings.
  const isUnknown =
    chosen.cluster.type === 'k3s' && !chosen.cluster.capabilities.ours && chosen.previous.agent === undefined;
  const target = isUnknown ? await awaken(session, chosen) : chosen;
  const { cluster, settings, local, receipt } = target;
  if (local?.distro.type === 'k3s' && local.state === 'absent' && session.overrides.server) {
    throw usageError(
      'bad-setting',
      `K3S_URL or --server names ${session.overrides.server}, but install makes a new cluster.`,
      'To join that one, run `slipway join-worker` or `slipway join-server`. Otherwise unset K3S_URL.',
    );
  }
  keepK3sVersion(session, target);
  await keepOneAgent(session, target);
  await bundle.fit(target);
  const prepared = await prepareInstall(session, target);
  const plan = bundle.into([...prepared.plan, ...leaving], local?.site);
  await apps?.check(target, plan);
  const isFirst = target.previous.agent === undefined;
  const overview = isFirst || settings.dryRun ? describeSettings(target) : undefined;
  for (const text of [overview, describeChanges(target)]) if (text) session.note(`\n${text}\n`);
  if (isFirst || prepared.fixes.length > 0) await confirmPlan(session, [...plan, ...(apps?.outline ?? [])], receipt);

  // A first run that failed at the agent has not shown the join command yet.
  const showsJoin = isFirst || (settings.agent && settings.verify && !notedIdentity(receipt));
  await session.run(plan, { receipt, cluster });
  if (settings.dryRun) {
    await apps?.install(target);
    return session.say(`\n${DRY_RUN_OVER}`);
  }
  await summarize(session, target, prepared.summary);
  if (local?.distro.type === 'k3s' && showsJoin)
    await (await import('../join/invitation.ts')).showJoinLine(session, target);
  await apps?.install(target);
}

/** Read first of all, since a bad input must stop the run before it becomes root or changes anything. */
async function appsOf(session: Session): Promise<AppsWithInstall | undefined> {
  const { app, set, values } = session.settings;
  if ([...app, ...set, ...values].length === 0) return undefined;
  return (await import('../apps/with-install.ts')).AppsWithInstall.read(session);
}

function keepK3sVersion(session: Session, { settings, previous, local }: Target): void {
  const installed = local?.distro.type === 'k3s' && local.state !== 'absent' ? previous.kubernetesVersion : undefined;
  if (!installed || installed === settings.kubernetesVersion) return;
  if (!isVersionOf(installed, String(settings.kubernetesVersion))) {
    session.warn(`k3s ${installed} is installed, and stays. To change its version, run \`slipway upgrade\`.`);
  }
  settings.kubernetesVersion = installed;
}
