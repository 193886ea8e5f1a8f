import { readHostAgent, removeFromHost } from '../../agent/runtimes/host.ts';
import { HOST_CONFIG } from '../../agent/runtimes/runtime.ts';
import { EXIT } from '../../engine/errors.ts';
import type { Step } from '../../engine/step.ts';
import { exists } from '../../host/files.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import { requireRoot } from '../elevate.ts';
import type { Session } from '../session.ts';
import { locate } from '../target/locate.ts';
import { confirmRemoval, withExitCode } from '../uninstall/removal.ts';
import { WHY_ROOT } from './on-host.ts';

/** Removes the agent in Docker or as a service. Returns false if this host also knows a cluster, which is next. */
export async function uninstall(session: Session): Promise<boolean> {
  await requireRoot(session, WHY_ROOT);
  await session.lock();
  const { keepData, dryRun } = session.settings;
  const { ours, foreign, receipt } = await readHostAgent(session.signal);
  const identity = receipt.state === 'new' ? [] : ["the agent's identity"];
  const goes = [
    ...ours.map(({ runtime }) => `the PipeOps agent in ${runtime.description}`),
    ...((await exists(HOST_CONFIG)) ? [`its token and settings in ${HOST_CONFIG}`] : []),
    ...(keepData ? [] : identity),
  ];
  const stays = [
    ...foreign.map(({ description }) => `${description}, which Slipway did not make`),
    ...(keepData ? identity : []),
  ];
  await confirmRemoval(session, { goes, stays });

  const step: Step = {
    id: 'remove.agent',
    title: 'Remove the PipeOps agent',
    inspect: async () => (goes.length > 0 ? 'needed' : 'done'),
    async apply({ signal }) {
      await removeFromHost(signal);
      if (!keepData) await receipt.discard();
    },
  };
  const [failure] = (await session.attempt([step])).failures;
  if (failure) throw withExitCode(failure.error, EXIT.appRemoval);
  if (!session.overrides.agentVia && (await locate(session.settings))) return false;

  const removed = `Removed.${keepData ? '' : ' The agent does not deregister: delete it in the PipeOps dashboard too.'}`;
  session.say(`\n${dryRun ? DRY_RUN_OVER : goes[0] ? removed : 'Nothing to remove.'}`);
  return true;
}
