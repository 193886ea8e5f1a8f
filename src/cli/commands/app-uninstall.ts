import { describeEntry } from '../../apps/framework/inventory.ts';
import { AppRecord, recorded } from '../../apps/framework/record.ts';
import { planAppRemoval, readOwned } from '../../apps/framework/uninstall.ts';
import { builtInApp, findApp, isRecipePath } from '../../apps/list.ts';
import { stepsOf } from '../../engine/plan.ts';
import { describe } from '../../kube/objects.ts';
import { NAMESPACES } from '../../kube/resources.ts';
import { waive } from '../../preflight/check.ts';
import { suggest, unwrap } from '../../settings/input.ts';
import { confirmRemoval, DRY_RUN_OVER, passChecks, runningTarget } from '../legacy.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  const [written = ''] = session.operands;
  const app = isRecipePath(written) ? await findApp(written) : builtInApp(written);
  const name = app?.name ?? unwrap(written).toLowerCase();
  const { cluster, settings } = await runningTarget(session);
  const installed = recorded(await cluster.receipt(), 'app').map((each) => each.name);
  if (!installed.includes(name)) {
    return session.say(`${name} was not installed by Slipway here: nothing to remove.${suggest(name, installed)}`);
  }

  const record = await AppRecord.open(cluster, 'app', name, session.signal);
  const plan = await planAppRemoval(app, { cluster, settings, record }, session.signal);
  const findings = waive(plan.findings, settings);
  passChecks(session, { findings });
  session.note(`Using the cluster of context ${(await cluster.kube(session.signal)).connection.context}.`);
  await confirmRemoval(session, { goes: plan.removes, stays: plan.keeps });
  const namespaces = record.details.inventory.filter(({ kind }) => kind === NAMESPACES.kind);
  await session.run(stepsOf(plan.plan), { cluster });
  if (settings.dryRun) return session.say(`\n${DRY_RUN_OVER}`);

  const kube = await cluster.kube(session.signal);
  const kept = settings.purge
    ? (await readOwned(kube, namespaces, record.owner)).map(describe)
    : record.details.inventory.map(describeEntry);
  session.result.kept = kept;
  session.say(`\n${name} is removed${settings.purge ? ', with its data' : ''}.`);
  const lines = settings.purge ? kept.map((line) => `${line}, for what else is in it`) : [...kept, 'its inputs'];
  if (lines.length > 0) session.say(`Kept:\n${lines.map((line) => `  ${line}`).join('\n')}`);
  if (settings.purge) return;
  session.say(`To delete those too: slipway app uninstall ${name} --purge`);
}
