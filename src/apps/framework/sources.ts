import { createWriteStream } from 'node:fs';
import { mkdir, realpath, writeFile } from 'node:fs/promises';
import { join, relative } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { LineCounter } from 'yaml';
import { cachePath, fileNameOf, isIntact, sha256OfFile } from '../../download/cache.ts';
import { download, retried, seedCache } from '../../download/download.ts';
import { badStatus, shown } from '../../download/failures.ts';
import { chunksOf, httpStream, mirrored, type NetworkSettings } from '../../download/http.ts';
import { ensureTool, findTool } from '../../download/tools.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { isMap } from '../../engine/values.ts';
import { KUBE_YAML } from '../../engine/yaml.ts';
import { documentsIn } from '../../engine/yaml-documents.ts';
import { exec, lastLines } from '../../host/exec.ts';
import { exists, inScratchDirectory } from '../../host/files.ts';
import { parseImage } from '../../host/image-name.ts';
import { renderChart } from '../../kube/helm/helm.ts';
import type { Release } from '../../kube/helm/release.ts';
import { type KubeObject, NAMESPACES, named } from '../../kube/objects.ts';
import { CONTAINER_LISTS } from '../../kube/pull-policy.ts';
import { LIMITS, readUserBytes, userText } from '../../settings/input.ts';
import type { Settings } from '../../settings/table.ts';
import { describeYamlError } from '../../settings/yaml-file.ts';
import { unquotedIndicatorIn } from '../../settings/yaml-lint.ts';

export interface ManifestSource {
  kind: 'manifest';
  /** Where it is published, or a path on this machine. */
  from: PublishedFile | string;
  images?: ImageOverrides;
  /** The namespace for objects that do not specify one. */
  namespace?: string;
  /** The same objects in a Git repository, for Flux and Argo CD to follow. */
  inGit?: Kustomization;
}

/** Where a part's objects come from. */
export type ObjectSource =
  | { kind: 'objects'; objects: KubeObject[]; namespace?: string }
  | ManifestSource
  | ({ kind: 'kustomize' } & Kustomization)
  | { kind: 'helm'; release: Release };

/** Loads the objects without contacting a cluster. */
export async function loadObjects(source: ObjectSource, settings: Settings, activity: Activity): Promise<KubeObject[]> {
  switch (source.kind) {
    case 'objects':
      return source.objects;
    case 'kustomize':
      return buildKustomization(source, settings, activity);
    case 'helm':
      return renderChart(source.release, settings, activity);
    case 'manifest': {
      const { from, images } = source;
      const file = typeof from === 'string' ? from : await fetchRemote(from, settings, activity);
      const text = userText(readUserBytes(file, 'manifest', LIMITS.manifestBytes), file, 'manifest');
      return withImages(readManifest(text, typeof from === 'string' ? from : from.url), images);
    }
  }
}

/** The namespace for objects that do not specify one. */
export function namespaceOf(source: ObjectSource): string | undefined {
  return source.kind === 'helm' ? source.release.namespace : source.namespace;
}

/** The source's default namespace as an object, unless the source already lists it. */
export function impliedNamespace(source: ObjectSource, objects: KubeObject[]): KubeObject[] {
  const namespace = namespaceOf(source);
  const isListed = objects.some(({ kind, metadata }) => kind === NAMESPACES.kind && metadata.name === namespace);
  return namespace && !isListed ? [named(NAMESPACES, namespace)] : [];
}

/** The file that must be downloaded for the source, other than a chart. */
export function remoteOf(source: ObjectSource): PublishedFile | undefined {
  if (source.kind === 'kustomize') return archiveOf(source);
  return source.kind === 'manifest' && typeof source.from !== 'string' ? source.from : undefined;
}

export async function needsNetwork(source: ObjectSource, settings: Settings): Promise<boolean> {
  const remote = remoteOf(source);
  if (remote && !(await isCached(remote))) return true;
  return source.kind === 'kustomize' && ((!!source.git && !remote) || !(await findTool('kubectl', settings)));
}

/** A manifest or an archive that is published without a checksum file. */
export interface PublishedFile {
  url: string;
  sha256?: string;
  /** The URL names a release or a commit, so the cached copy stays valid. */
  pinned?: boolean;
}

// A source that can change, such as a branch, is fetched once per run, so that every step sees the same content.
const fetched = new Map<string, string>();

const isCached = ({ url, sha256 }: PublishedFile): Promise<boolean> => isIntact(cachePath(url), sha256);

/** Returns the file's path in the download cache. */
export async function fetchRemote(
  remote: PublishedFile,
  settings: NetworkSettings,
  activity: Activity,
): Promise<string> {
  const { url, sha256, pinned } = remote;
  const name = fileNameOf(url);
  if (sha256) return download({ name, url, checksum: { sha256 } }, settings, activity);
  const known = (await isCached(remote)) ? cachePath(url) : fetched.get(url);
  if (known) return known;

  activity.progress(`Downloading ${shown(url)}`);
  const entry = await inScratchDirectory(async (directory) => {
    const temporary = join(directory, 'download');
    await retried(() => save(mirrored(url, settings), temporary, settings, activity.signal), settings, activity.signal);
    const digest = await sha256OfFile(temporary);
    const address = pinned ? url : `${url}#${digest}`;
    return (await isIntact(cachePath(address), digest)) ? cachePath(address) : seedCache(address, temporary, digest);
  });
  fetched.set(url, entry);
  return entry;
}

async function save(url: string, file: string, settings: NetworkSettings, signal: AbortSignal): Promise<void> {
  const { statusCode, headers, body } = await httpStream(url, {}, settings, signal);
  const refusal = (code: string, problem: string): SlipwayError =>
    new SlipwayError(code, `${shown(url)} ${problem}.`, { fix: 'Check that the URL is correct.' });
  if (statusCode !== 200 || String(headers['content-type']).startsWith('text/html')) {
    await body.dump();
    throw statusCode === 200
      ? refusal('manifest-invalid', 'is a web page, not a file')
      : badStatus(fileNameOf(url), url, statusCode);
  }
  async function* limited(): AsyncIterable<Buffer> {
    let bytes = 0;
    for await (const chunk of chunksOf(body, url, signal)) {
      bytes += chunk.length;
      if (bytes > LIMITS.manifestBytes) {
        throw refusal('download-too-large', `is over the limit of ${LIMITS.manifestBytes / 1e6} MB`);
      }
      yield chunk;
    }
  }
  await pipeline(limited(), createWriteStream(file));
}

export interface Kustomization {
  /** Without it, `path` is a directory on this machine. */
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
function archiveOf({ git }: Kustomization): PublishedFile | undefined {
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

async function buildKustomization(
  kustomization: Kustomization,
  settings: Settings,
  activity: Activity,
): Promise<KubeObject[]> {
  const { git, path, namespace } = kustomization;
  const what = git ? `${git.repository}//${path}?ref=${git.ref}` : path;
  const failure = (evidence: string): SlipwayError =>
    new SlipwayError('kustomize-failed', `The kustomization ${what} cannot be built.`, {
      evidence,
      fix: 'Check the ref and the path, and that the patches apply to that version.',
    });
  const kubectl = await ensureTool('kubectl', settings, activity);
  const archive = archiveOf(kustomization);

  return inScratchDirectory(async (scratch) => {
    const [checkout, overlay] = [join(scratch, 'checkout'), join(scratch, 'overlay')];
    await Promise.all([mkdir(checkout), mkdir(overlay)]);
    if (archive) {
      const { extract } = await import('tar');
      const file = await fetchRemote(archive, settings, activity);
      await extract({ file, cwd: checkout, strip: 1, preserveOwner: false });
    }
    const directory = archive ? join(checkout, path) : git ? undefined : path;
    if (directory && !(await exists(directory))) throw failure(`There is no directory ${path}.`);
    // kustomize refuses an absolute path.
    const base = directory ? relative(await realpath(overlay), await realpath(directory)) : what;
    const content = { resources: [base], namespace, ...overlayOf(kustomization) };
    await writeFile(join(overlay, 'kustomization.yaml'), JSON.stringify(content));
    const { code, stdout, stderr } = await exec([kubectl, 'kustomize', overlay], { signal: activity.signal });
    if (code !== 0) throw failure(lastLines(stderr));
    return readManifest(stdout, what);
  });
}

/** Maps an image name, with any tag, to the image that replaces it. */
type ImageOverrides = Record<string, string>;

/** Parses the objects in a manifest. Any other content is an error, so that a manifest is never partly applied. */
export function readManifest(text: string, where: string): KubeObject[] {
  const invalid = (problem: string): SlipwayError =>
    new SlipwayError('manifest-invalid', `The manifest ${where} ${problem}.`, {
      fix: 'Check that it is the correct file, and that `kubectl apply --dry-run=client` accepts it.',
    });
  const lineCounter = new LineCounter();
  const lineAt = (offset: number): number => lineCounter.linePos(offset).line;
  const objects = Array.from(documentsIn(text, `manifest ${where}`, { ...KUBE_YAML, lineCounter }), (document) => {
    const [error] = document.errors;
    if (error) throw invalid(`is not valid YAML at line ${lineAt(error.pos[0])}: ${describeYamlError(error)}`);
    const sign = unquotedIndicatorIn(document, text);
    if (sign === undefined) return document.toJS({ maxAliasCount: -1 }) as KubeObject | null;
    throw invalid(`has a value at line ${lineAt(sign)} that begins with ${text[sign]} and is not quoted`);
  })
    .filter((document) => document !== null)
    .flatMap((object) => (object.kind === 'List' ? ((object.items ?? []) as KubeObject[]) : [object]));
  const odd = objects.findIndex((object) => !object?.apiVersion || !object.kind || !object.metadata?.name);
  if (odd >= 0) throw invalid(`has a document without apiVersion, kind or metadata.name (number ${odd + 1})`);
  if (objects.length === 0) throw invalid('contains no objects');
  return objects;
}

/** Changes the objects in place, since a copy of a large manifest may not fit in memory. */
function withImages(objects: KubeObject[], images: ImageOverrides = {}): KubeObject[] {
  const overrides = new Map(Object.entries(images));
  for (const container of containersIn(objects)) {
    container.image = overrides.get(parseImage(container.image).name) ?? container.image;
  }
  return objects;
}

function containersIn(value: unknown): { image: string }[] {
  return Object.entries(typeof value === 'object' ? (value ?? {}) : {}).flatMap(([key, inner]) =>
    CONTAINER_LISTS.includes(key) && Array.isArray(inner)
      ? inner.filter((container) => isMap(container) && typeof container.image === 'string')
      : containersIn(inner),
  );
}
