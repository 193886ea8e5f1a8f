import { readdir, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import pLimit from 'p-limit';
import { create } from 'tar';
import { wantedRelease } from '../agent/spec.ts';
import { wantedBusybox } from '../agent/supervisor.ts';
import { type Artifacts, fetchArtifacts } from '../apps/framework/artifacts.ts';
import { loadObjects } from '../apps/framework/sources.ts';
import { fileNameOf } from '../download/cache.ts';
import { type OciLayout, openCrane } from '../download/crane.ts';
import { download } from '../download/download.ts';
import { downloadImages, k3sArtifacts, resolveK3sVersion } from '../download/k3s.ts';
import { pullFix } from '../download/registry.ts';
import { toolArtifact } from '../download/tools.ts';
import { PINNED } from '../download/versions.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import { type Activity, type Plan, parallel, type Step } from '../engine/plan.ts';
import { VERSION } from '../engine/version.ts';
import { Payloads, readOwnPlatform } from '../fleet/payloads.ts';
import { listMembers, type MemberDigest, writeArchive } from '../host/archive.ts';
import { makeScratch, removeTree } from '../host/delete.ts';
import type { User } from '../host/facts/types.ts';
import { makeDirectory } from '../host/files.ts';
import { nameOnNode } from '../host/image-name.ts';
import { cacheDirectory } from '../host/paths.ts';
import { renderChart } from '../kube/helm/helm.ts';
import { imagesNeededBy } from '../kube/images.ts';
import type { KubeObject } from '../kube/objects.ts';
import type { Settings } from '../settings/table.ts';
import { agentChartFor, componentsFor } from './contents.ts';
import { BUNDLE, BUNDLE_FORMAT, type Bundle, type BundleFile } from './open.ts';

const TIMEOUT_MS = 120 * 60_000;
const PULLS_AT_ONCE = 3;

type Unlisted<File> = File extends unknown ? Omit<File, 'size' | 'sha256'> : never;
/** A file of the bundle, with its path on this machine. */
type LocalFile = Unlisted<BundleFile> & { file: string };

/** Creates one bundle. */
export class BundleMaker {
  /** This is set after the steps have run. */
  made?: Bundle;
  private readonly members = new Map<string, LocalFile>();
  private scratch?: ReturnType<typeof makeScratch>;
  private k3s = '';
  private platform = '';

  constructor(
    private readonly arch: Bundle['arch'],
    private readonly settings: Settings,
    private readonly contents: Artifacts,
    private readonly apps: string[],
  ) {}

  plan({ path, owner }: { path: string; owner?: User }): Plan {
    const step = (id: string, title: string, apply: Step['apply']): Step => ({
      id,
      title,
      apply,
      timeoutMs: TIMEOUT_MS,
    });
    return [
      parallel(step('bundle.program', `Pack Slipway for ${this.arch}`, this.addProgram.bind(this)), [
        step('bundle.downloads', 'Download k3s, the tools, the charts and the manifests', this.addDownloads.bind(this)),
        step('bundle.pull', 'Pull the images', this.addImages.bind(this)),
      ]),
      step('bundle.write', `Write ${path}`, ({ signal }) => this.write(path, owner, signal)),
    ];
  }

  async cleanUp(): Promise<void> {
    this.scratch?.remove();
  }

  private async addProgram(activity: Activity): Promise<void> {
    const own = await readOwnPlatform();
    const wanted = this.arch === 'amd64' ? 'linux-x64' : 'linux-arm64';
    this.platform = own.startsWith(wanted) ? own : wanted;
    if (this.platform !== own && !this.settings.releaseUrl) {
      throw usageError(
        'bundle-unsuitable',
        `The bundle needs Slipway's ${wanted} build, and no release URL is set.`,
        'Set SLIPWAY_RELEASE_URL to the URL from which this version of Slipway can be downloaded.',
      );
    }
    const program = await new Payloads(this.settings).program(this.platform, activity);
    const { path: file } = await program.open(activity);
    this.members.set('program', { kind: 'program', name: 'slipway.gz', file, unpackedSha256: program.sha256 });
  }

  private async addDownloads(activity: Activity): Promise<void> {
    const { settings, arch, contents } = this;
    const asked = settings.kubernetesVersion ?? settings.k3sVersion ?? PINNED.k3s;
    this.k3s = await resolveK3sVersion(asked, settings, activity.signal);
    const { binary, script, images } = k3sArtifacts(this.k3s, arch);
    const add = (address: string, file: string): void => {
      const name = `downloads/${this.members.size}-${fileNameOf(address).replace(/[^\w.-]/g, '_')}`;
      if (!this.members.has(address)) this.members.set(address, { kind: 'download', name, address, file });
    };
    const tools = contents.tools.map((name) => toolArtifact(name, settings, 'linux', arch));
    for (const artifact of [binary, script, ...tools]) {
      add(artifact.url, await download(artifact, settings, activity));
    }
    for (const { address, path } of await fetchArtifacts(contents, settings, activity)) add(address, path);
    const file = await downloadImages(images, settings, activity);
    this.members.set(images.url, { kind: 'system-images', name: `images/${fileNameOf(images.url)}`, file });
  }

  private async addImages(activity: Activity): Promise<void> {
    const { settings, arch } = this;
    const objects: KubeObject[] = [];
    for (const source of this.contents.sources) {
      const rendering =
        source.kind === 'helm'
          ? renderChart(source.release, settings, activity, { kubeVersion: this.k3s })
          : loadObjects(source, settings, activity);
      objects.push(...(await rendering));
    }
    const named = [
      ...(settings.agent ? [settings.agentImage, wantedBusybox(settings) ?? []].flat() : []),
      ...settings.extraImage,
    ].map(nameOnNode);
    const images = [...new Set([...named, ...imagesNeededBy(objects)])];

    await makeDirectory(cacheDirectory());
    this.scratch = makeScratch(join(cacheDirectory(), 'bundle-'));
    const failed = new AbortController();
    const signal = AbortSignal.any([activity.signal, failed.signal]);
    const options = { arch, scratch: this.scratch.path, unavailable: unavailable.bind(undefined, arch) };
    const crane = await openCrane(options, settings, { ...activity, signal });
    const pull = async (image: string) => archiveImage(image, await crane(image));
    const limit = pLimit(PULLS_AT_ONCE);
    const pulls = images.map(async (image, index) => {
      const name = `images/${index}-${image.replace(/^.*\/|@.*/g, '').replace(/[^\w.-]/g, '_')}.tar`;
      this.members.set(image, { kind: 'image', name, image, ...(await limit(pull, image)) });
    });
    try {
      await Promise.all(pulls);
    } finally {
      // Every pull must have stopped before the temporary directory is removed.
      failed.abort();
      await Promise.allSettled(pulls);
    }
  }

  private async write(path: string, owner: User | undefined, signal: AbortSignal): Promise<void> {
    const { settings, arch, k3s, platform, apps } = this;
    const members = [...this.members.values()].sort((a, b) => a.name.localeCompare(b.name, 'en', { numeric: true }));
    const listed = await listMembers(members, signal);
    const bundle: Bundle = {
      format: BUNDLE_FORMAT,
      slipway: VERSION,
      createdAt: new Date().toISOString(),
      arch,
      platform,
      k3s,
      helm: settings.helmVersion ?? PINNED.helm,
      kubectl: this.contents.tools.includes('kubectl') ? (settings.kubectlVersion ?? PINNED.kubectl) : undefined,
      agent: settings.agent
        ? { image: settings.agentImage, release: agentChartFor(settings) && wantedRelease(settings) }
        : undefined,
      components: componentsFor(settings).map(({ name }) => name),
      apps,
      files: members.map(({ file: _file, ...member }, index) => ({ ...member, ...(listed[index] as MemberDigest) })),
    };
    const manifest = { name: BUNDLE.manifestName, text: `${JSON.stringify(bundle, null, 2)}\n` };
    // Almost all files in the bundle are already compressed.
    await writeArchive(path, [manifest, ...members], { signal, owner, level: 0 });
    this.made = bundle;
  }
}

function unavailable(arch: string, image: string, evidence: string): SlipwayError {
  const fix = 'Check its name, --registry-mirror and --ca-file. For a private image, run `docker login` first.';
  const message = `The image ${image} cannot be pulled for ${arch}.`;
  return new SlipwayError('bundle-image-unavailable', message, { evidence, fix: pullFix(image, fix) });
}

/** Packs a pulled image into an archive that containerd imports under exactly this image name. */
async function archiveImage(
  image: string,
  { directory, published, manifest, config }: OciLayout,
): Promise<{ file: string; digest: string; aliases: string[] }> {
  const { mediaType, size, digest } = manifest;
  const named = { mediaType, size, digest, annotations: { 'io.containerd.image.name': image } };
  await writeFile(join(directory, 'index.json'), JSON.stringify({ schemaVersion: 2, manifests: [named] }));
  const blobs = (await readdir(join(directory, 'blobs/sha256'))).sort().map((name) => `blobs/sha256/${name}`);
  // The archive is reproducible, so a node that has the same image from an earlier bundle keeps its file.
  const file = `${directory}.tar`;
  const options = { file, cwd: directory, portable: true, mtime: new Date(0), jobs: 1, maxReadSize: 2 ** 18 };
  await create(options, ['oci-layout', 'index.json', ...blobs]);
  await removeTree(directory, 'own');
  // A node that pulled the image identifies it by its config digest, or by the registry's multi-platform digest.
  return { file, digest, aliases: [config.digest, published].filter((each) => each !== digest) };
}
