import { mkdir, realpath, writeFile } from 'node:fs/promises';
import { join, relative } from 'node:path';
import { ensureTool } from '../../download/tools.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/step.ts';
import { exec, lastLines } from '../../host/exec.ts';
import { exists, inScratchFolder } from '../../host/files.ts';
import { parseImage } from '../../host/image-name.ts';
import type { KubeObject } from '../../kube/objects.ts';
import type { Settings } from '../../settings/table.ts';
import { fetchRemote, type PublishedFile } from './fetch.ts';
import { type ImageOverrides, readManifest } from './manifest.ts';

export interface Kustomization {
  /** Without it, `path` is a folder on this machine. */
  git?: { repository: string; ref: string };
  path: string;
  namespace?: string;
  images?: ImageOverrides;
  /** Each is a strategic merge patch, or a list of JSON patch operations. */
  patches?: { target: { kind: string; name?: string }; patch: unknown }[];
}

export function kindOfRef(ref: string): 'commit' | 'tag' | 'branch' {
  if (/^[0-9a-f]{7,40}$/.test(ref)) return 'commit';
  return /^v?\d+\.\d+\.\d+/.test(ref) ? 'tag' : 'branch';
}

/** GitHub serves any ref as an archive, which needs no git and goes through the mirror and the cache. */
export function archiveOf({ git }: Kustomization): PublishedFile | undefined {
  if (!git?.repository.startsWith('https://github.com/')) return undefined;
  const url = `${git.repository.replace(/\.git$/, '')}/archive/${git.ref}.tar.gz`;
  return { url, pinned: kindOfRef(git.ref) !== 'branch' };
}

/** The fields that a kustomization.yaml and Flux's Kustomization have in common. */
export function overlayOf({ images, patches }: Kustomization): { images?: object[]; patches?: object[] } {
  return {
    images:
      images &&
      Object.entries(images).map(([name, image]) => {
        const { name: newName, tag, digest } = parseImage(image);
        return { name, newName: newName === name ? undefined : newName, newTag: tag, digest };
      }),
    patches: patches?.map(({ target, patch }) => ({ target, patch: JSON.stringify(patch) })),
  };
}

export async function buildKustomization(
  kustomization: Kustomization,
  settings: Settings,
  activity: Activity,
): Promise<KubeObject[]> {
  const { git, path, namespace } = kustomization;
  const what = git ? `${git.repository}//${path}?ref=${git.ref}` : path;
  const failure = (evidence: string): SlipwayError =>
    new SlipwayError('kustomize-failed', `The kustomization ${what} cannot be built.`, {
      evidence,
      fix: 'Check the ref and the path, and that the patches fit that version.',
    });
  const kubectl = await ensureTool('kubectl', settings, activity);
  const archive = archiveOf(kustomization);

  return inScratchFolder(async (scratch) => {
    const [checkout, overlay] = [join(scratch, 'checkout'), join(scratch, 'overlay')];
    await Promise.all([mkdir(checkout), mkdir(overlay)]);
    if (archive) {
      const { extract } = await import('tar');
      const file = await fetchRemote(archive, settings, activity);
      await extract({ file, cwd: checkout, strip: 1, preserveOwner: false });
    }
    const folder = archive ? join(checkout, path) : git ? undefined : path;
    if (folder && !(await exists(folder))) throw failure(`There is no folder ${path}.`);
    // kustomize refuses an absolute path.
    const base = folder ? relative(await realpath(overlay), await realpath(folder)) : what;
    const content = { resources: [base], namespace, ...overlayOf(kustomization) };
    await writeFile(join(overlay, 'kustomization.yaml'), JSON.stringify(content));
    const { code, stdout, stderr } = await exec([kubectl, 'kustomize', overlay], { signal: activity.signal });
    if (code !== 0) throw failure(lastLines(stderr));
    return readManifest(stdout, what);
  });
}
