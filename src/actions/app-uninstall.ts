import { describeEntry } from '../apps/framework/inventory.ts';
import { AppRecord, recorded } from '../apps/framework/record.ts';
import { planAppRemoval, readOwned } from '../apps/framework/uninstall.ts';
import { builtInApp, findApp, isRecipePath } from '../apps/list.ts';
import type { Caller } from '../engine/caller.ts';
import { describe } from '../kube/objects.ts';
import { NAMESPACES } from '../kube/resources.ts';
import { waive } from '../preflight/check.ts';
import { suggest, unwrap } from '../settings/input.ts';
import { findRunningTarget } from '../target/open.ts';
import { describeTarget } from '../target/target.ts';
import type { Action, Report } from './action.ts';

export async function run(caller: Caller, [written = '']: string[]): Promise<Action | Report> {
  const app = isRecipePath(written) ? await findApp(written) : builtInApp(written);
  const name = app?.name ?? unwrap(written).toLowerCase();
  const target = await findRunningTarget(caller);
  const { cluster, settings } = target;
  const installed = recorded(await cluster.receipt(), 'app').map((each) => each.name);
  if (!installed.includes(name)) {
    const text = [`${name} was not installed by Slipway here: nothing to remove.${suggest(name, installed)}`];
    return { settings, text };
  }

  const record = await AppRecord.open(cluster, 'app', name, caller.signal);
  const { findings, ...removal } = await planAppRemoval(app, { cluster, settings, record }, caller.signal);
  const namespaces = record.details.inventory.filter(({ kind }) => kind === NAMESPACES.kind);
  const { purge } = settings;
  return {
    ...{ target: describeTarget(target), settings, cluster },
    ...removal,
    findings: waive(findings, settings),
    async report() {
      const kept = purge
        ? (await readOwned(await cluster.kube(caller.signal), namespaces, record.owner)).map(describe)
        : record.details.inventory.map(describeEntry);
      const lines = purge ? kept.map((line) => `${line}, for what else is in it`) : [...kept, 'its inputs'];
      const text = [
        { headline: `${name} is removed${purge ? ', with its data' : ''}.` },
        lines.length > 0 && `Kept:\n${lines.map((line) => `  ${line}`).join('\n')}`,
        !purge && `To delete those too: slipway app uninstall ${name} --purge`,
      ];
      return { text, json: { kept } };
    },
  };
}
