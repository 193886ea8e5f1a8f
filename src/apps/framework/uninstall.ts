import { isAskedFor, whyStillNeeded } from '../../addons/addon.ts';
import { ADDONS } from '../../addons/plan.ts';
import type { Finding } from '../../engine/findings.ts';
import type { Removal } from '../../engine/removal.ts';
import { doneIf, type Step } from '../../engine/step.ts';
import { USED_BY } from '../prerequisites.ts';
import { type App, type AppInstallation, isStep } from './app.ts';
import { withDefaults } from './inputs.ts';
import { describeEntry } from './inventory.ts';
import { AppRecord, recorded } from './record.ts';
import type { InventoryEntry } from './record-format.ts';
import { removeCustomResources, removeData, removeEntries } from './removal.ts';
import { findingsOf, stepId, toStep } from './steps.ts';
import { labelOwnClaims, labelOwnObjects } from './unlabelled-objects.ts';

/** Built from the cluster's record, so `app` is unknown for a recipe whose file is not on this machine. */
export async function planAppRemoval(
  app: App | undefined,
  installation: AppInstallation,
  signal: AbortSignal,
): Promise<Removal & { findings: Finding[] }> {
  const { record, settings } = installation;
  const { purge } = settings;
  const values = app ? withDefaults(app.inputs, record.inputs) : {};
  const parts = app?.beforeRemoval?.(values, { purge }) ?? [];
  const step = (id: string, title: string, apply: Step['apply']): Step => ({
    id: stepId(record, id),
    title,
    inspect: async () => 'needed',
    apply,
  });
  const marking: Step = {
    ...step('mark', `Mark what ${record.name} itself has made`, async (context) =>
      labelOwnObjects(await installation.cluster.kube(context.signal), record, app?.leaves?.(values) ?? []),
    ),
    inspect: async () => doneIf(record.details.state === 'removed' && !purge),
  };
  return {
    findings: await findingsOf(parts, installation, signal),
    ...describeRemoval(record.details.inventory, purge),
    plan: [
      parts.filter(isStep).map((action) => toStep(action, installation)),
      marking,
      purge &&
        step('purge.resources', `Delete the custom resources of ${record.name}`, (context) =>
          removeCustomResources(installation, context),
        ),
      removalStep(installation),
      purge &&
        step('purge.data', `Delete the CRDs, volumes and namespaces of ${record.name}`, (context) =>
          removeData(installation, context),
        ),
      await sharedRemovals(installation, signal),
      purge && step('forget', `Forget the inputs of ${record.name}`, () => record.discard()),
    ],
  };
}

/** The steps work from the same inventory. */
function describeRemoval(inventory: InventoryEntry[], purge: boolean): Omit<Removal, 'plan'> {
  const listed = (kept: boolean): string[] =>
    inventory.filter(({ keep }) => (!!keep && !purge) === kept).map(describeEntry);
  if (!purge) return { removes: listed(false), keeps: listed(true) };
  return {
    removes: [
      ...listed(false),
      'All that its releases and its operator left, and every object of those CRDs',
      'Its inputs',
    ],
    keeps: ["Any of those namespaces that holds something of someone else's"],
  };
}

/** Part by part, last first: a resource must go while its operator is still there. */
function removalStep(installation: AppInstallation): Step {
  const { cluster, record } = installation;
  return {
    id: stepId(record, 'remove'),
    title: `Remove ${record.name}`,
    inspect: async () => (record.details.state === 'removed' ? 'done' : 'needed'),
    async apply(context) {
      await record.clearMarks();
      await labelOwnClaims(await cluster.kube(context.signal), record);
      const { parts, inventory } = record.details;
      const byPart = Map.groupBy(
        inventory.filter(({ keep }) => !keep),
        ({ part }) => part,
      );
      for (const part of [...new Set([...parts, ...byPart.keys()])].reverse()) {
        await removeEntries(byPart.get(part) ?? [], installation, context);
      }
      await record.update({ state: 'removed' });
    },
  };
}

/** The prerequisites that Slipway installed and that no other app needs. Their CRDs stay, even in a purge. */
async function sharedRemovals({ cluster, settings, record }: AppInstallation, signal: AbortSignal): Promise<Step[]> {
  const receipt = await cluster.receipt();
  const ours = recorded(receipt, 'prerequisite').filter(
    ({ state, inventory }) => state !== 'removed' && inventory.some(({ keep }) => !keep),
  );
  return Promise.all(
    ours.reverse().map(async ({ name }): Promise<Step> => {
      const shared = { cluster, settings, record: await AppRecord.open(cluster, 'prerequisite', name, signal) };
      return {
        ...removalStep(shared),
        title: `Remove the prerequisite ${name}`,
        async inspect(context) {
          const addon = ADDONS.find((each) => each.name === name);
          const reason =
            (await whyStillNeeded(addon ?? { name, usedBy: USED_BY[name] }, cluster, context.signal, record.name)) ??
            (addon && isAskedFor(addon, settings, cluster.capabilities) && 'it is turned on for the cluster');
          return reason ? { skip: reason } : 'needed';
        },
      };
    }),
  );
}
