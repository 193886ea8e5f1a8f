import { imageInMirror } from '../../download/registry.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/step.ts';
import { type ExecResult, exec, lastLines } from '../../host/exec.ts';
import { fullImageName } from '../../host/image-name.ts';
import type { Site } from '../distro.ts';
import { runtime, runtimeOf } from './runtime.ts';

export async function hasImage({ facts }: Site, image: string, signal: AbortSignal): Promise<boolean> {
  return (await exec([runtimeOf(facts), 'image', 'inspect', '--format', '{{.Id}}', image], { signal })).code === 0;
}

function pull({ facts }: Site, image: string, { signal, progress }: Activity): Promise<ExecResult> {
  return exec([runtimeOf(facts), 'pull', image], { signal, onLine: (line) => progress(line) });
}

/** Puts the mirror's copy of an image into the host's runtime under its usual name. Returns why not, if it failed. */
export async function pullFromMirror(site: Site, image: string, activity: Activity): Promise<string | undefined> {
  const { registryMirror } = site.settings;
  const name = fullImageName(image);
  // `tag` cannot give an image a name that holds a digest.
  if (!registryMirror || name.includes('@')) return '';
  const source = imageInMirror(name, registryMirror);
  const { code, stderr } = await pull(site, source, activity);
  if (code !== 0) return lastLines(stderr, 2);
  await runtime(site.facts, ['tag', source, name], { signal: activity.signal });
  return undefined;
}

/** From the mirror if that has it, else from the image's own registry. */
export async function pullNodeImage(site: Site, image: string, activity: Activity): Promise<void> {
  const mirrorProblem = await pullFromMirror(site, image, activity);
  if (mirrorProblem === undefined) return;
  const { code, stderr } = await pull(site, fullImageName(image), activity);
  if (code === 0) return;
  const program = runtimeOf(site.facts);
  throw new SlipwayError('node-image-unavailable', `${program} could not pull the node image ${image}.`, {
    evidence: `${mirrorProblem}\n${lastLines(stderr, 2)}`.trim(),
    fix: `Check --kubernetes-version and --node-image. ${program} pulls this image with its own proxy, CA and login, so make \`${program} pull ${image}\` work, then run the same command.`,
  });
}
