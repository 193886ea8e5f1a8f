import { createReadStream } from 'node:fs';
import { SlipwayError } from '../../../engine/errors.ts';
import type { Activity } from '../../../engine/step.ts';
import type { Archive } from '../../../host/image-archive.ts';
import type { SshHost, SshTarget } from '../../../host/ssh.ts';

/** sudo's PATH may lack /usr/local/bin, and beside k3s the usual socket is Docker's, which the kubelet never asks. */
const CTR = `PATH=$PATH:/usr/local/bin socket=/run/k3s/containerd/containerd.sock
[ ! -S "$socket" ] || export CONTAINERD_ADDRESS="$socket"; exec ctr "$@"`;
/** The only containerd namespace that the kubelet looks in. */
const IMAGES = ['sh', '-c', CTR, 'ctr', '--namespace=k8s.io', 'images'];
const ARCHITECTURES: Record<string, string> = { x86_64: 'amd64', aarch64: 'arm64' };

/** `[user@]host[:port]`, with the user and the key that hold for all nodes. */
export function sshTarget(node: string, { sshUser, sshKey }: { sshUser?: string; sshKey?: string }): SshTarget {
  const [, user = sshUser, bracketed, plain, port] = /^(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::(\d+))?$/.exec(node) ?? [];
  // What does not fit is a bare IPv6 address, as a node reports it.
  return { host: bracketed ?? plain ?? node, user, port: port ? Number(port) : undefined, identityFile: sshKey };
}

async function ctr(node: SshHost, argv: string[], options: Parameters<SshHost['run']>[1]): Promise<string> {
  return node.run([...IMAGES, ...argv], { ...options, asRoot: true }).catch((error) => {
    if (!(error instanceof SlipwayError) || error.code !== 'command-failed') throw error;
    throw new SlipwayError('image-stage-failed', `On ${node.target.host}, \`ctr images ${argv[0]}\` failed.`, {
      evidence: error.evidence,
      fix: "Make `sudo ctr -n k8s.io images ls` work on that node, and reach the kubelet's containerd.",
    });
  });
}

/** Those of the images that the node lacks, or has from another build. */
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
    activity.warn(`${host} had another ${name}. Running pods keep that one: give each build a new tag.`);
  }
  activity.progress(`Sending the images to ${host}`);
  await ctr(node, ['import', '-'], { signal, input: createReadStream(file) });
  const missing = await lacking(node, names, signal);
  if (missing.length === 0) return;
  throw new SlipwayError('image-stage-failed', `${host} does not list ${missing.join(', ')} after the import.`, {
    fix: `Check that the archive holds the image for linux/${architecture}.`,
  });
}
