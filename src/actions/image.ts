// `image import` and `image stage`.

import { nodeAddresses } from '../apps/catalog/nvke/site.ts';
import { lacking, sshTarget, stageOn } from '../apps/catalog/nvke/staging.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import { doneIf, parallel, type Step } from '../engine/plan.ts';
import { readImageArchive } from '../host/image-archive.ts';
import { openSsh } from '../host/ssh.ts';
import { path } from '../settings/parsers.ts';
import { findRunningTarget, findTarget } from '../target/open.ts';
import { describeTarget, requireRunning } from '../target/target.ts';
import type { Action } from './action.ts';
import { recoveryOf } from './recovery.ts';

const IMPORT_WITHIN_MS = 20 * 60_000;
const STAGE_WITHIN_MS = 30 * 60_000;

export async function importImage(caller: Caller, [file = '']: string[]): Promise<Action> {
  const archive = path(file);
  const images = (await readImageArchive(archive)).images.map(({ name }) => name);
  const target = await findTarget(caller);
  const { local, settings } = target;
  if (!local) {
    throw new SlipwayError('no-local-nodes', "That cluster's nodes are not on this host, so no image can be put in.", {
      fix: 'Push the image to a registry that the nodes reach, or name a cluster on this host with --cluster-type.',
    });
  }
  requireRunning(local);
  return {
    target: describeTarget(target),
    settings,
    recovery: recoveryOf(target.receipt, target.transactions),
    json: { images },
    plan: {
      id: 'image.import',
      title: `Import ${images.join(', ')}`,
      timeoutMs: IMPORT_WITHIN_MS,
      apply: (context) => local.distro.importImage(local.site, archive, context),
    },
    report: async () => ({ text: [`The nodes on this host now have ${images.join(', ')}.`, cautionAbout(images)] }),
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
    async report() {
      const caution = cautionAbout(images);
      if (caution) caller.warn(caution);
      return { text: [`\n${images.join(', ')}: in the k8s.io namespace of ${nodes.join(', ')}.`] };
    },
  };
}

function cautionAbout(images: string[]): string | false {
  return (
    images.some((name) => name.endsWith(':latest')) &&
    'A pod pulls a `latest` image anew, unless it sets imagePullPolicy: IfNotPresent.'
  );
}
