import { nodeAddresses } from '../../apps/catalog/nvke/site.ts';
import { lacking, sshTarget, stageOn } from '../../apps/catalog/nvke/staging.ts';
import { doneIf, type Step } from '../../engine/step.ts';
import { readImageArchive } from '../../host/image-archive.ts';
import { openSsh } from '../../host/ssh.ts';
import { path } from '../../settings/parsers.ts';
import { runningTarget } from '../apps/target.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import type { Session } from '../session.ts';

const STAGE_WITHIN_MS = 30 * 60_000;

export async function run(session: Session): Promise<void> {
  const { settings } = session;
  const archive = await readImageArchive(path(session.operands[0] ?? ''));
  const names = archive.images.map(({ name }) => name);
  const nodes = settings.node.length > 0 ? [...new Set(settings.node)] : await clusterNodes(session);
  Object.assign(session.result, { images: names, nodes });

  const ssh = openSsh({ acceptNewHostKeys: settings.acceptNewHostKeys });
  const steps = nodes.map((name): Step => {
    const node = ssh.host(sshTarget(name, settings));
    return {
      id: `image.stage.${name}`,
      title: `Stage the images on ${name}`,
      timeoutMs: STAGE_WITHIN_MS,
      inspect: async ({ signal }) =>
        doneIf((!settings.dryRun || settings.online) && (await lacking(node, archive.images, signal)).length === 0),
      apply: (context) => stageOn(node, archive, context),
    };
  });
  await session.run(steps, { keepGoing: true }).finally(ssh.close);
  if (settings.dryRun) return session.say(`\n${DRY_RUN_OVER}`);
  session.say(`\n${names.join(', ')}: in the k8s.io namespace of ${nodes.join(', ')}.`);
  if (names.some((name) => name.endsWith(':latest'))) {
    session.warn('A pod pulls a `latest` image anew, unless it sets imagePullPolicy: IfNotPresent.');
  }
}

async function clusterNodes(session: Session): Promise<string[]> {
  session.readOnly();
  return nodeAddresses(await (await runningTarget(session)).cluster.kube(session.signal));
}
