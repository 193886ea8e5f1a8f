import { identityObject, readIdentity } from '../../agent/identity.ts';
import type { Backup } from '../../backup/format.ts';
import { usageError } from '../../engine/errors.ts';
import { doneIf, type Step } from '../../engine/step.ts';
import { ensureNamespace } from '../../kube/apply.ts';
import { CLUSTER_READY } from '../../kube/cluster.ts';
import { resolveSettings, toRemember } from '../../settings/resolve.ts';
import { describeCluster } from '../../target/target.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import { chooseTarget } from '../install/choose-target.ts';
import { describeChanges, describeSettings } from '../install/overview.ts';
import { awaken, prepareInstall } from '../install/prepare.ts';
import { summarize } from '../install/summary.ts';
import type { Session } from '../session.ts';

/** A backup without a datastore: an install with its settings, which starts from its identity. */
export async function restoreAgent(session: Session, { settings: saved, identity }: Backup): Promise<void> {
  session.overrides = { ...toRemember(resolveSettings({}, saved), 'cluster'), ...session.overrides };
  session.settings = resolveSettings(session.overrides);
  const target = await awaken(session, await chooseTarget(session, { changes: !session.settings.dryRun }));
  const { cluster, settings, receipt, apiReachable } = target;
  const present = apiReachable ? await readIdentity(await cluster.kube(session.signal), settings.namespace) : undefined;
  if (identity && present?.data.cluster_id && present.data.cluster_id !== identity.data.cluster_id) {
    throw usageError(
      'restore-wrong-host',
      `The agent on ${describeCluster(target)} has another identity than the backup. Nothing was changed.`,
      'Name another cluster with --context, or first remove that agent with `slipway uninstall`.',
    );
  }

  const step: Step = {
    id: 'data.restore',
    title: "Put back the agent's identity",
    needs: [CLUSTER_READY],
    inspect: async () => doneIf(!identity || !!present?.data.cluster_id),
    async apply({ signal }) {
      const kube = await cluster.kube(signal);
      await ensureNamespace(kube, settings.namespace);
      await kube.apply(identityObject({ namespace: settings.namespace, data: identity?.data ?? {} }));
    },
  };
  const prepared = await prepareInstall(session, target);
  for (const text of [describeSettings(target), describeChanges(target)]) if (text) session.note(`\n${text}\n`);
  if (session.interactive && !settings.yes && !settings.force && !settings.dryRun) await session.confirm('Go ahead?');
  await session.run([step, ...prepared.plan], { receipt, cluster });
  if (settings.dryRun) return session.say(`\n${DRY_RUN_OVER}`);
  await summarize(session, target, prepared.summary);
}
