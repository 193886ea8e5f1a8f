import { createReadStream } from 'node:fs';
import { join } from 'node:path';
import { SlipwayError } from '../../../engine/errors.ts';
import { type Activity, doneIf, rawOutput } from '../../../engine/plan.ts';
import { run, which } from '../../../host/exec.ts';
import { inScratchDirectory } from '../../../host/files.ts';
import { type Archive, readImageArchive } from '../../../host/image-archive.ts';
import { fullImageName } from '../../../host/image-name.ts';
import { openSsh, type SshHost, type SshTarget } from '../../../host/ssh.ts';
import { mapConcurrent } from '../../../kube/apply.ts';
import { NODES } from '../../../kube/objects.ts';
import { type AppStep, type AppStepContext, isOffline } from '../../framework/app.ts';
import { badInput } from '../../framework/inputs.ts';
import { DRY_RUN } from '../../framework/parts/wait.ts';
import { imagesToStage, type NvkeSite, nodeAddresses, PROFILES } from './site.ts';

/**
 * sudo's PATH may not include /usr/local/bin. On a k3s host the default socket is Docker's, which the kubelet does not
 * use.
 */
const CTR = `PATH=$PATH:/usr/local/bin socket=/run/k3s/containerd/containerd.sock
[ ! -S "$socket" ] || export CONTAINERD_ADDRESS="$socket"; exec ctr "$@"`;
/** The only containerd namespace that the kubelet uses. */
const IMAGES = ['sh', '-c', CTR, 'ctr', '--namespace=k8s.io', 'images'];
const ARCHITECTURES: Record<string, string> = { x86_64: 'amd64', aarch64: 'arm64' };

/** Parses `[user@]host[:port]`, with the default user and the key for all nodes. */
export function sshTarget(node: string, { sshUser, sshKey }: { sshUser?: string; sshKey?: string }): SshTarget {
  const [, user = sshUser, bracketed, plain, port] = /^(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::(\d+))?$/.exec(node) ?? [];
  // A value that does not match is a bare IPv6 address, as a node reports it.
  return { host: bracketed ?? plain ?? node, user, port: port ? Number(port) : undefined, identityFile: sshKey };
}

async function ctr(node: SshHost, argv: string[], options: Parameters<SshHost['run']>[1]): Promise<string> {
  return node.run([...IMAGES, ...argv], { ...options, asRoot: true }).catch((error) => {
    if (!(error instanceof SlipwayError) || error.code !== 'command-failed') throw error;
    throw new SlipwayError('image-stage-failed', `On ${node.target.host}, \`ctr images ${argv[0]}\` failed.`, {
      evidence: error.evidence,
      fix: "Check that `sudo ctr -n k8s.io images ls` works on that node and connects to the kubelet's containerd.",
    });
  });
}

/** Returns the images that the node does not have, or has in a different build. */
export async function lacking(node: SshHost, images: Archive['images'], signal: AbortSignal): Promise<string[]> {
  const rows = (await ctr(node, ['ls'], { signal })).split('\n').map((line) => line.split(/\s+/));
  const digests = new Map(rows.map(([name, _type, digest]) => [name, digest]));
  // For the kubelet, containerd also lists each image under its ID.
  const isThere = ({ name, id }: Archive['images'][number]): boolean =>
    digests.has(name) && (!id || digests.get(id) === digests.get(name));
  return images.filter((image) => !isThere(image)).map(({ name }) => name);
}

/** Streams the archive into one node's containerd, and checks that the node then lists every image. */
export async function stageOn(node: SshHost, { file, images }: Archive, activity: Activity): Promise<void> {
  const { signal } = activity;
  const { host } = node.target;
  const machine = (await node.run(['uname', '-m'], { signal })).trim();
  const architecture = ARCHITECTURES[machine] ?? machine;
  const misfit = images.find((image) => image.architecture && image.architecture !== architecture);
  if (misfit) {
    throw new SlipwayError(
      'image-wrong-architecture',
      `${misfit.name} is built for ${misfit.architecture}, and ${host} is ${architecture}.`,
      { fix: `Build and save it with --platform linux/${architecture}.` },
    );
  }
  const names = images.map(({ name }) => ({ name }));
  const [absent, outdated] = [await lacking(node, names, signal), await lacking(node, images, signal)];
  for (const name of outdated.filter((each) => !absent.includes(each))) {
    activity.warn(
      'image.replaced',
      `${host} had a different build of ${name}. Running pods keep using that build, so use a new tag for each build.`,
    );
  }
  activity.progress(`Sending the images to ${host}`);
  await ctr(node, ['import', '-'], { signal, input: createReadStream(file) });
  const missing = await lacking(node, names, signal);
  if (missing.length === 0) return;
  throw new SlipwayError('image-stage-failed', `${host} does not list ${missing.join(', ')} after the import.`, {
    fix: `Check that the archive contains the image for linux/${architecture}.`,
  });
}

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
    throw badInput(
      `${values.images} does not contain ${absent}.`,
      'Name its images under `images` in the stack config.',
    );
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
        inScratchDirectory(async (directory) => {
          const ready = await given();
          const needy = await inNeed(nodes, ready, context.signal);
          const archive = ready ?? (await readImageArchive(await build(site, join(directory, 'images.tar'), context)));
          await mapConcurrent(needy, (node) => stageOn(node, archive, context));
        }),
      ),
  };
  return [action];
}

async function build(site: NvkeSite, file: string, { kube, signal, progress }: AppStepContext): Promise<string> {
  const { controller, profiles } = imagesToStage(site.stack, site.values);
  if (!which('nerdctl')) {
    const message = 'A node does not have the controller images, and nerdctl is not installed to build them.';
    throw new SlipwayError('nvke-images-missing', message, {
      fix: 'Run this on the bootstrap host, or pass --set images=ARCHIVE or --set release=FILE.',
    });
  }
  const platform = ['--platform', `linux/${(await kube.list(NODES))[0]?.metadata.labels?.['kubernetes.io/arch']}`];
  const nerdctl = (...argv: string[]): Promise<string> =>
    run(['nerdctl', ...argv], { signal, cwd: site.values.checkout, onLine: rawOutput({ progress }) });
  if (controller) await nerdctl('tag', site.values.controllerImage, controller);
  if (profiles) await nerdctl('build', ...platform, '-t', profiles, '-f', `${PROFILES}/Dockerfile`, PROFILES);
  await nerdctl('save', ...platform, '-o', file, ...[controller ?? [], profiles ?? []].flat());
  return file;
}
