import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/step.ts';
import { exec, lastLines } from '../../host/exec.ts';
import type { Site } from '../distro.ts';
import { runtime, runtimeOf } from './runtime.ts';

/** An image's name with its registry and tag written out, as containerd and Podman need it. */
export function fullImageName(image: string): string {
  const [first = '', ...rest] = image.split('/');
  const hasRegistry = rest.length > 0 && /[.:]|^localhost$/.test(first);
  const [registry, path] = hasRegistry ? [first, rest.join('/')] : ['docker.io', image];
  const library = registry === 'docker.io' && !path.includes('/') ? 'library/' : '';
  return `${registry}/${library}${path}${/[:@]/.test(path) ? '' : ':latest'}`;
}

export async function hasImage({ facts }: Site, image: string, signal: AbortSignal): Promise<boolean> {
  return (await exec([runtimeOf(facts), 'image', 'inspect', '--format', '{{.Id}}', image], { signal })).code === 0;
}

/** Pulls an image into the host's runtime: from the mirror if there is one, else or failing that from its registry. */
export async function pullNodeImage(site: Site, image: string, activity: Activity): Promise<void> {
  const { facts, settings } = site;
  const options = { signal: activity.signal, onLine: (line: string) => activity.progress(line) };
  const name = fullImageName(image);
  const problems: string[] = [];
  // An image that is named by its digest cannot be given that name by `tag`.
  const mirror = name.includes('@') ? undefined : settings.registryMirror?.replace(/^https?:\/\//, '');
  for (const source of new Set([mirror ? name.replace(/^[^/]+/, mirror) : name, name])) {
    const pulled = await exec([runtimeOf(facts), 'pull', source], options);
    if (pulled.code !== 0) {
      problems.push(lastLines(pulled.stderr, 2));
      continue;
    }
    if (source !== name) await runtime(facts, ['tag', source, name], options);
    return;
  }
  throw new SlipwayError('node-image-unavailable', `${runtimeOf(facts)} could not pull the node image ${image}.`, {
    evidence: problems.join('\n'),
    fix: `Check --kubernetes-version and --node-image. ${runtimeOf(facts)} pulls this image with its own proxy, CA and login, so make \`${runtimeOf(facts)} pull ${image}\` work, then run the same command.`,
  });
}
