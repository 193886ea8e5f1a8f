import { SlipwayError } from '../../engine/errors.ts';
import type { Step } from '../../engine/step.ts';
import { readImageArchive } from '../../host/image-archive.ts';
import { path } from '../../settings/parsers.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import type { Session } from '../session.ts';
import { requireRunning } from '../target/running.ts';
import { findTarget } from '../target/target.ts';

const IMPORT_WITHIN_MS = 20 * 60_000;

export async function run(session: Session): Promise<void> {
  const archive = path(session.operands[0] ?? '');
  const images = (await readImageArchive(archive)).images.map(({ name }) => name);
  const { local } = await findTarget(session);
  if (!local) {
    throw new SlipwayError('no-local-nodes', "That cluster's nodes are not on this host, so no image can be put in.", {
      fix: 'Push the image to a registry that the nodes reach, or name a cluster on this host with --cluster-type.',
    });
  }
  requireRunning(local);

  const step: Step = {
    id: 'image.import',
    title: `Import ${images.join(', ')}`,
    timeoutMs: IMPORT_WITHIN_MS,
    inspect: async () => 'needed',
    apply: (context) => local.distro.importImage(local.site, archive, context),
  };
  await session.run([step]);
  session.result.images = images;
  if (session.settings.dryRun) return session.say(`\n${DRY_RUN_OVER}`);
  session.say(`The nodes on this host now have ${images.join(', ')}.`);
  if (images.some((image) => image.endsWith(':latest'))) {
    session.say('A pod pulls a `latest` image anew, unless it sets imagePullPolicy: IfNotPresent.');
  }
}
