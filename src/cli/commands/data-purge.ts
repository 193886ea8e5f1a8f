import { keyOf, listRecords } from '../../distros/records.ts';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import type { Step } from '../../engine/step.ts';
import { gatherFacts } from '../../host/facts/gather.ts';
import { eraseEntries } from '../../kept-data/erase.ts';
import { forgetKept, type KeptSet } from '../../kept-data/kept-store.ts';
import { describeVolume } from '../../kept-data/volumes.ts';
import { clusterWithKeptData, IN_CLUSTER, keptOnHost } from '../kept-data.ts';
import type { Session } from '../session.ts';
import { confirmRemoval } from '../uninstall/removal.ts';
import { uninstall } from './uninstall.ts';

export async function run(session: Session): Promise<void> {
  const sets = await keptOnHost(session);
  const [wanted] = session.operands;
  const target = !wanted || wanted === IN_CLUSTER ? await clusterWithKeptData(session) : undefined;
  const names = [...sets.map(({ name }) => name), ...(target ? [IN_CLUSTER] : [])];
  if (names.length === 0 && !wanted) return session.say('No data is kept.');
  const name = wanted ?? (names.length === 1 ? names[0] : undefined);
  if (target && name === IN_CLUSTER) return uninstall(session, target);
  const set = sets.find((each) => each.name === name);
  if (!set) {
    const problem = wanted ? `No data is kept as ${wanted}.` : 'More than one set of data is kept.';
    throw usageError(
      'bad-usage',
      problem,
      names.length > 0 ? `Name one of: ${names.join(', ')}.` : 'See `slipway data list`.',
    );
  }

  await session.lock();
  if (set.reattach && (await listRecords()).some(({ cluster }) => keyOf(cluster) === set.name)) {
    throw new SlipwayError(
      'kept-data-in-use',
      `An install or uninstall of ${set.name} is unfinished, and its cluster may be using this data.`,
      {
        fix: 'Run that command again first.',
      },
    );
  }
  const here = set.volumes.filter(({ folder }) => folder !== undefined);
  const stays = set.volumes
    .filter((each) => !here.includes(each))
    .map((each) => `${describeVolume(each)}, whose bytes lie elsewhere`);
  await confirmRemoval(session, {
    goes: [...here.map(describeVolume), `the identity and settings kept as ${set.name}`],
    stays,
  });
  await session.run([purgeStep(session, set)]);
  if (!session.settings.dryRun) session.say(`\nErased ${set.name}.`);
}

function purgeStep({ settings }: Session, set: KeptSet): Step {
  return {
    id: 'data.purge',
    title: `Erase the data kept as ${set.name}`,
    timeoutMs: 3_600_000,
    inspect: async () => 'needed',
    async apply({ signal }) {
      await eraseEntries(
        keyOf(set.cluster),
        set.entries,
        await gatherFacts(settings),
        signal,
        set.settings.nodeImage as string | undefined,
      );
      await forgetKept(set.name);
    },
  };
}
