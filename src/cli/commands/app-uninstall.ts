import { describeEntry } from '../../apps/framework/inventory.ts';
import { AppRecord, recorded } from '../../apps/framework/record.ts';
import { planRemoval } from '../../apps/framework/uninstall.ts';
import { builtInApp, findApp, isRecipePath } from '../../apps/list.ts';
import { waive } from '../../preflight/check.ts';
import { suggest, unwrap } from '../../settings/input.ts';
import { runningTarget } from '../apps/target.ts';
import { requirePassed } from '../install/preflight.ts';
import type { Session } from '../session.ts';
import { confirmRemoval } from '../uninstall/removal.ts';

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
  const plan = await planRemoval(app, { cluster, settings, record }, session.signal);
  const findings = waive(plan.findings, settings);
  session.report(findings);
  requirePassed({ findings, fixes: [] }, []);
  session.note(`Using the cluster of context ${(await cluster.kube(session.signal)).connection.context}.`);
  await confirmRemoval(session, outline(record, settings.purge));
  await session.run(plan.steps, { cluster });
  if (settings.dryRun) return session.say('\nThis was a dry run: nothing was changed.');

  const kept = record.exists ? record.details.inventory.map(describeEntry) : [];
  session.result.kept = kept;
  session.say(`\n${name} is removed${settings.purge ? ', with its data' : ''}.`);
  if (settings.purge) return;
  session.say(`Kept:\n${[...kept, 'its inputs'].map((line) => `  ${line}`).join('\n')}`);
  session.say(`To delete those too: slipway app uninstall ${name} --purge`);
}

function outline({ details: { inventory } }: AppRecord, purge: boolean): { goes: string[]; stays: string[] } {
  const [goes, stays] = [false, true].map((kept) =>
    inventory.filter(({ keep }) => (!!keep && !purge) === kept).map(describeEntry),
  ) as [string[], string[]];
  const more = ['All that its releases kept, and every object of those CRDs and in those namespaces', 'Its inputs'];
  return { goes: purge ? [...goes, ...more] : goes, stays };
}
