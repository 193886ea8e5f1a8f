// `image import` and `image stage`.

import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { nodeAddresses } from '../apps/catalog/nvke/site.ts';
import { lacking, sshTarget, stageOn } from '../apps/catalog/nvke/staging.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import { doneIf, parallel, type Step } from '../engine/plan.ts';
import { makeScratch } from '../host/delete.ts';
import { makeDirectory } from '../host/files.ts';
import { readImageArchive } from '../host/image-archive.ts';
import { fullImageName, parseImage } from '../host/image-name.ts';
import { findImageStore, saveImage, saveStandardInput } from '../host/image-source.ts';
import { cacheDirectory } from '../host/paths.ts';
import { openSsh } from '../host/ssh.ts';
import { imageName, path } from '../settings/parsers.ts';
import { findRunningTarget, findTarget } from '../target/open.ts';
import { commandForTarget, describeTarget, requireRunning } from '../target/target.ts';
import { type Action, localDataDir } from './action.ts';
import { recoveryOf } from './recovery.ts';

const IMPORT_WITHIN_MS = 20 * 60_000;
const STAGE_WITHIN_MS = 30 * 60_000;

const namesIn = async (archive: string, what?: string): Promise<string[]> =>
  (await readImageArchive(archive, what)).images.map(({ name }) => name);

/** Returns the image that the argument names, or undefined if it is an existing file or has an archive's extension. */
export function imageNamed(typed: string, isFile: boolean): string | undefined {
  if (isFile || /\.(tar|tgz|gz)$/i.test(typed)) return undefined;
  try {
    const { tag, digest } = parseImage(imageName(typed));
    // `docker save` would save every tag of a name that has no tag.
    return tag || digest ? typed : `${typed}:latest`;
  } catch {
    return undefined;
  }
}

export async function importImage(caller: Caller, [typed = '']: string[]): Promise<Action> {
  const { signal } = caller;
  const isPiped = typed === '-';
  if (isPiped && process.stdin.isTTY) {
    const fix = 'Pipe an archive to this command: `docker save NAME:TAG | slipway image import -`.';
    throw usageError('image-archive-invalid', 'Standard input is a terminal, and not an image archive.', fix);
  }
  // Only a regular file is treated as an archive, because a project's directory often has the same name as its image.
  const image = imageNamed(typed, !!(await stat(path(typed)).catch(() => undefined))?.isFile());
  const file = isPiped || image ? undefined : path(typed);
  let images = file ? await namesIn(file) : image ? [fullImageName(image)] : [];
  const target = await findTarget(caller);
  const { local, settings } = target;
  if (!local) {
    throw new SlipwayError(
      'no-local-nodes',
      "That cluster's nodes are not on this host, so no image can be imported.",
      {
        fix: 'Push the image to a registry that the nodes can reach, or select a cluster on this host with --cluster-type.',
      },
    );
  }
  requireRunning(local);
  const store = image && (await findImageStore(image, typed, signal));
  // The cache directory is used because /tmp is often in memory, and may be too small for an image.
  if (!file) await makeDirectory(cacheDirectory());
  const scratch = file ? undefined : makeScratch(join(cacheDirectory(), 'image-'));
  const archive = file ?? join(scratch?.path ?? '', 'image.tar');
  try {
    if (isPiped) images = await saveStandardInput(archive, signal).then(() => namesIn(archive, 'standard input'));
  } catch (error) {
    scratch?.remove();
    throw error;
  }
  return {
    target: describeTarget(target),
    settings,
    recovery: recoveryOf(target.receipt, target.transactions),
    dataDir: localDataDir(target),
    json: { images },
    plan: {
      id: 'image.import',
      title: `Import ${images.join(', ')}`,
      timeoutMs: IMPORT_WITHIN_MS,
      async apply(context) {
        if (image && store) {
          context.progress(`Saving ${image} from ${store.description}`);
          await saveImage(store, image, archive, context.signal);
          // Podman puts `localhost/` before the name of an image that it built.
          images = await namesIn(archive, `the archive that ${store.description} saved`);
        }
        await local.distro.importImage(local.site, archive, context);
      },
    },
    cleanUp: async () => scratch?.remove(),
    nextCommands: [[commandForTarget(target, 'kubectl', 'get', 'pods', '-A'), 'Show the pods']],
    report: async () => ({
      json: { images },
      text: [`The nodes on this host now have ${images.join(', ')}.`, cautionAbout(images)],
    }),
  };
}

export async function stageImage(caller: Caller, [file = '']: string[]): Promise<Action> {
  const { settings, signal } = caller;
  const archive = await readImageArchive(path(file));
  const images = archive.images.map(({ name }) => name);
  const cluster = settings.node.length === 0 && (await findRunningTarget(withoutLocks(caller))).cluster;
  const nodes = cluster ? await nodeAddresses(await cluster.kube(signal)) : [...new Set(settings.node)];
  const targets = nodes.map((name) => ({ name, address: sshTarget(name, settings) }));
  const ssh = openSsh({ acceptNewHostKeys: settings.acceptNewHostKeys });
  const steps = targets.map(({ name, address }): Step => {
    const node = ssh.host(address);
    return {
      id: `image.stage.${name}`,
      title: `Stage the images on ${name}`,
      timeoutMs: STAGE_WITHIN_MS,
      inspect: async ({ signal }) =>
        doneIf((!settings.dryRun || settings.online) && (await lacking(node, archive.images, signal)).length === 0),
      apply: (context) => stageOn(node, archive, context),
    };
  });
  return {
    target: `the nodes ${nodes.join(', ')}`,
    json: { images, nodes },
    plan: parallel(...steps),
    keepGoing: true,
    cleanUp: async () => ssh.close(),
    nextCommands: [['kubectl get pods -A', 'Show the pods']],
    async report() {
      const caution = cautionAbout(images);
      if (caution) caller.warn('image.tag', caution);
      return { text: [`\nStaged ${images.join(', ')} in the k8s.io containerd namespace of ${nodes.join(', ')}.`] };
    },
  };
}

function cautionAbout(images: string[]): string | false {
  return (
    images.some((name) => name.endsWith(':latest')) &&
    'A pod pulls a `latest` image again, unless it sets imagePullPolicy: IfNotPresent.'
  );
}
