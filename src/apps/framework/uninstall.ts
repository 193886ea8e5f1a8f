import type { Finding } from '../../engine/findings.ts';
import { stepsOf } from '../../engine/plan.ts';
import { doneIf, type Step } from '../../engine/step.ts';
import { whyStillNeeded } from '../prerequisites.ts';
import { type App, type AppInstallation, isStep } from './app.ts';
import { withDefaults } from './inputs.ts';
import { AppRecord, recorded } from './record.ts';
import { removeCustomResources, removeData, removeEntries } from './removal.ts';
import { markClaims } from './sharing.ts';
import { findingsOf, stepId, toStep } from './steps.ts';
import { markLeavings } from './unlabelled-objects.ts';

/** Built from the cluster's record, so `app` is unknown for a recipe whose file is not on this machine. */
export async function planAppRemoval(
  app: App | undefined,
  installation: AppInstallation,
  signal: AbortSignal,
): Promise<{ findings: Finding[]; steps: Step[] }> {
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
  const purging = [
    step('purge.resources', `Delete the custom resources of ${record.name}`, (context) =>
      removeCustomResources(installation, context),
    ),
    step('purge.data', `Delete the CRDs, volumes and namespaces of ${record.name}`, (context) =>
      removeData(installation, context),
    ),
  ] as const;
  const marking: Step = {
    ...step('mark', `Mark what ${record.name} itself has made`, async (context) =>
      markLeavings(await installation.cluster.kube(context.signal), record, app?.leaves?.(values) ?? []),
    ),
    inspect: async () => doneIf(record.details.state === 'removed' && !purge),
  };
  const removal = removalStep(installation);
  return {
    findings: await findingsOf(parts, installation, signal),
    steps: stepsOf([
      ...parts.filter(isStep).map((action) => toStep(action, installation)),
      marking,
      ...(purge ? [purging[0], removal, purging[1]] : [removal]),
      ...(await sharedRemovals(installation, signal)),
      ...(purge ? [step('forget', `Forget the inputs of ${record.name}`, () => record.discard())] : []),
    ]),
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
      await markClaims(await cluster.kube(context.signal), record);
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
  const others = recorded(receipt, 'app').filter(({ name, state }) => name !== record.name && state !== 'removed');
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
          const user = others.find(({ prerequisites }) => prerequisites.includes(name));
          if (user) return { skip: `${user.name} needs it` };
          const reason = await whyStillNeeded(name, await cluster.kube(context.signal), settings);
          return reason ? { skip: reason } : 'needed';
        },
      };
    }),
  );
}
