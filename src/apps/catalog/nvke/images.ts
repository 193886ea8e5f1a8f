import { join } from 'node:path';
import { SlipwayError } from '../../../engine/errors.ts';
import { doneIf } from '../../../engine/step.ts';
import { run, which } from '../../../host/exec.ts';
import { inScratchFolder } from '../../../host/files.ts';
import { type Archive, readImageArchive } from '../../../host/image-archive.ts';
import { fullImageName } from '../../../host/image-name.ts';
import { openSsh, type SshHost } from '../../../host/ssh.ts';
import { mapConcurrent } from '../../../kube/apply.ts';
import { NODES } from '../../../kube/resources.ts';
import { type AppStep, type AppStepContext, isOffline } from '../../framework/app.ts';
import { badInput } from '../../framework/inputs.ts';
import { DRY_RUN } from './api.ts';
import { PROFILES } from './checkout.ts';
import { type NvkeSite, nodeAddresses } from './site.ts';
import { imagesToStage } from './stack-config.ts';
import { lacking, sshTarget, stageOn } from './staging.ts';

const STAGE_WITHIN_MS = 30 * 60_000;

/** Without a release, puts the two images that no registry serves on every node. */
export function stageImages(site: NvkeSite): AppStep[] {
  const { values } = site;
  const names = Object.values(imagesToStage(site.stack, values)).map(fullImageName);
  if (names.length === 0) return [];

  const onNodes = async <T>(context: AppStepContext, work: (nodes: SshHost[]) => Promise<T>): Promise<T> => {
    const nodes = values.nodes.length > 0 ? values.nodes : await nodeAddresses(context.kube);
    const ssh = openSsh({ acceptNewHostKeys: context.settings.acceptNewHostKeys });
    return work(nodes.map((node) => ssh.host(sshTarget(node, values)))).finally(ssh.close);
  };
  const given = async (): Promise<Archive | undefined> => {
    const archive = values.images ? await readImageArchive(values.images) : undefined;
    const absent = archive && names.find((name) => !archive.images.some((image) => image.name === name));
    if (!absent) return archive;
    throw badInput(`${values.images} does not hold ${absent}.`, 'Name its images under `images` in the stack config.');
  };
  const inNeed = async (nodes: SshHost[], archive: Archive | undefined, signal: AbortSignal): Promise<SshHost[]> => {
    const images = archive?.images ?? names.map((name) => ({ name }));
    const missing = await mapConcurrent(nodes, (node) => lacking(node, images, signal));
    return nodes.filter((_, index) => missing[index]?.length);
  };

  const action: AppStep = {
    id: 'images',
    title: 'Stage the controller images on every node',
    timeoutMs: STAGE_WITHIN_MS,
    async inspect(context) {
      const archive = await given();
      if (isOffline(context.settings)) {
        return context.record.details.state === 'installed' ? DRY_RUN : 'needed';
      }
      return doneIf((await onNodes(context, (nodes) => inNeed(nodes, archive, context.signal))).length === 0);
    },
    apply: (context) =>
      onNodes(context, (nodes) =>
        inScratchFolder(async (folder) => {
          const ready = await given();
          const needy = await inNeed(nodes, ready, context.signal);
          const archive = ready ?? (await readImageArchive(await build(site, join(folder, 'images.tar'), context)));
          await mapConcurrent(needy, (node) => stageOn(node, archive, context));
        }),
      ),
  };
  return [action];
}

async function build(site: NvkeSite, file: string, { kube, signal, progress }: AppStepContext): Promise<string> {
  const { controller, profiles } = imagesToStage(site.stack, site.values);
  if (!which('nerdctl')) {
    throw new SlipwayError(
      'nvke-images-missing',
      'A node lacks the controller images, and there is no nerdctl to make them.',
      {
        fix: 'Run this on the host of the bootstrap, or give --set images=ARCHIVE or --set release=FILE.',
      },
    );
  }
  const platform = ['--platform', `linux/${(await kube.list(NODES))[0]?.metadata.labels?.['kubernetes.io/arch']}`];
  const nerdctl = (...argv: string[]): Promise<string> =>
    run(['nerdctl', ...argv], { signal, cwd: site.values.checkout, onLine: (line) => progress(line) });
  if (controller) await nerdctl('tag', site.values.controllerImage, controller);
  if (profiles) await nerdctl('build', ...platform, '-t', profiles, '-f', `${PROFILES}/Dockerfile`, PROFILES);
  await nerdctl('save', ...platform, '-o', file, ...[controller ?? [], profiles ?? []].flat());
  return file;
}
