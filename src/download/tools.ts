import { chmod } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { Activity } from '../engine/plan.ts';
import { which } from '../host/exec.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { inScratchFolder } from '../host/files.ts';
import { thisArch, thisOs } from '../host/platform.ts';
import type { Settings } from '../settings/table.ts';
import { admit, cachePath, isIntact, sha256OfFile, withEntry } from './cache.ts';
import { type Artifact, download } from './download.ts';
import type { NetworkSettings } from './http.ts';
import { PINNED } from './versions.ts';

export type ToolName = 'kind' | 'k3d' | 'minikube' | 'helm' | 'kubectl' | 'crane';
type ToolSettings = NetworkSettings & Partial<Pick<Settings, `${ToolName}Version`>>;
type Os = HostFacts['os'];
type Arch = HostFacts['arch'];

interface ToolRelease {
  url: string;
  /** A suffix of the file's own address, or the name of a file beside it. */
  checksums: `.${string}` | 'checksums.txt';
  /** The program's path in the archive, if it comes in one. */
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
  };
}

/** What is downloaded for a tool: the program, or the archive that holds it. The platform defaults to this one. */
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

/** The tool's path, if it is on PATH or in the cache. It contacts nothing. */
export async function findTool(name: ToolName, settings: ToolSettings): Promise<string | undefined> {
  return which(name) ?? (await fromCache(name, settings));
}

/** The tool's path: the host's own as it is, else ours, which stays in the cache and off PATH. */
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
  return program;
}

async function unpack(archive: string, member: string, program: string): Promise<void> {
  if (await isIntact(program)) return;
  const { extract } = await import('tar');
  await inScratchFolder(async (folder) => {
    await extract({ file: archive, cwd: folder, strict: true, preserveOwner: false }, [member]);
    const draft = join(folder, member);
    await admit(draft, program, await sha256OfFile(draft));
  }, `${program}.`);
}
