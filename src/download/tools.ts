import { access, chmod, constants, readFile, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { exec, which } from '../host/exec.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { inScratchDirectory } from '../host/files.ts';
import { thisArch, thisOs } from '../host/platform.ts';
import { admit, cachePath, isIntact, sha256OfFile, withEntry } from './cache.ts';
import { type Artifact, download } from './download.ts';
import type { NetworkSettings } from './http.ts';
import { PINNED } from './versions.ts';

export type ToolName = 'kind' | 'k3d' | 'minikube' | 'helm' | 'kubectl' | 'crane' | 'restic';
type ToolSettings = NetworkSettings & Partial<Record<`${ToolName}Version`, string>>;
type Os = HostFacts['os'];
type Arch = HostFacts['arch'];

interface ToolRelease {
  url: string;
  /** Either a suffix for the download URL, or the name of a file in the same directory. */
  checksums: `.${string}` | 'checksums.txt' | 'SHA256SUMS';
  /** The path of the binary inside the archive, if the download is an archive. */
  member?: string;
}

function releases(version: string, os: Os, arch: Arch): Record<ToolName, ToolRelease> {
  const github = (repository: string): string => `https://github.com/${repository}/releases/download/${version}`;
  const cranesPlatform = `${os === 'darwin' ? 'Darwin' : 'Linux'}_${arch === 'amd64' ? 'x86_64' : arch}`;
  return {
    kind: { url: `${github('kubernetes-sigs/kind')}/kind-${os}-${arch}`, checksums: '.sha256sum' },
    k3d: { url: `${github('k3d-io/k3d')}/k3d-${os}-${arch}`, checksums: 'checksums.txt' },
    minikube: { url: `${github('kubernetes/minikube')}/minikube-${os}-${arch}`, checksums: '.sha256' },
    kubectl: { url: `https://dl.k8s.io/release/${version}/bin/${os}/${arch}/kubectl`, checksums: '.sha256' },
    helm: {
      url: `https://get.helm.sh/helm-${version}-${os}-${arch}.tar.gz`,
      checksums: '.sha256sum',
      member: `${os}-${arch}/helm`,
    },
    crane: {
      url: `${github('google/go-containerregistry')}/go-containerregistry_${cranesPlatform}.tar.gz`,
      checksums: 'checksums.txt',
      member: 'crane',
    },
    restic: {
      url: `${github('restic/restic')}/restic_${version.slice(1)}_${os}_${arch}.bz2`,
      checksums: 'SHA256SUMS',
      member: 'restic',
    },
  };
}

/** The download for a tool: its binary, or an archive that contains the binary. The default platform is this host's. */
export function toolArtifact(
  name: ToolName,
  settings: ToolSettings,
  os: Os = thisOs(),
  arch: Arch = thisArch(),
): Artifact & Pick<ToolRelease, 'member'> {
  const version = settings[`${name}Version`] ?? PINNED[name];
  const { url, checksums, member } = releases(version, os, arch)[name];
  const checksum = { url: checksums.startsWith('.') ? `${url}${checksums}` : new URL(checksums, url).href };
  return { name: `${name} ${version}`, url, checksum, member };
}

/** Returns the tool's path if it is on PATH or in the cache. This does not use the network. */
export async function findTool(name: ToolName, settings: ToolSettings): Promise<string | undefined> {
  const own = which(name);
  return own && (name !== 'restic' || (await isRecentRestic(own))) ? own : fromCache(name, settings);
}

/**
 * Linux distributions still ship restic versions that cannot wait for a lock and use one exit code for every failure.
 */
async function isRecentRestic(program: string): Promise<boolean> {
  const version = /^restic (\d+\.\d+\.\d+)/.exec((await exec([program, 'version'])).stdout)?.[1];
  return !!version && Bun.semver.satisfies(version, '>=0.17.1');
}

/**
 * Returns the path of the host's own copy of the tool. Otherwise it downloads one, which stays in the cache and is not
 * added to PATH.
 */
export async function ensureTool(name: ToolName, settings: ToolSettings, activity: Activity): Promise<string> {
  const found = await findTool(name, settings);
  if (found) return found;
  const file = await download(toolArtifact(name, settings), settings, activity);
  return (await fromCache(name, settings)) ?? file;
}

async function fromCache(name: ToolName, settings: ToolSettings): Promise<string | undefined> {
  const { url, member } = toolArtifact(name, settings);
  const file = cachePath(url);
  const program = member ? join(dirname(file), name) : file;
  if (!(await isIntact(program))) {
    if (!member || !(await isIntact(file))) return undefined;
    await withEntry(program, () => unpack(file, member, program));
  }
  await chmod(program, 0o755);
  await access(program, constants.X_OK).catch(() => {
    throw new SlipwayError('permission-denied', `${program} cannot be run, since its file system is mounted noexec.`, {
      fix: `Mount it with exec, or install ${name} on PATH, then run the same command.`,
    });
  });
  return program;
}

async function unpack(archive: string, member: string, program: string): Promise<void> {
  if (await isIntact(program)) return;
  await inScratchDirectory(async (directory) => {
    const draft = join(directory, member);
    if (archive.endsWith('.bz2')) await writeFile(draft, (await import('./bzip2.ts')).bunzip2(await readFile(archive)));
    else
      await (await import('tar')).extract({ file: archive, cwd: directory, strict: true, preserveOwner: false }, [
        member,
      ]);
    await admit(draft, program, await sha256OfFile(draft));
  }, `${program}.`);
}
