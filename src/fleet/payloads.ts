import { createReadStream, createWriteStream } from 'node:fs';
import { readdir, rename } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { createGzip } from 'node:zlib';
import { sha256OfFile } from '../download/cache.ts';
import { download, publishedChecksum } from '../download/download.ts';
import { SlipwayError, usageError } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import { run } from '../host/exec.ts';
import { exists, makeDirectory, removeFile } from '../host/files.ts';
import { cacheDirectory } from '../host/paths.ts';
import type { Settings } from '../settings/table.ts';

/** Prints a line that `platformOf` reads. */
export const PLATFORM_SCRIPT = 'echo "platform $(uname -sm) $(ldd --version 2>&1 | grep -o musl | head -n 1)"';

/** A file for the hosts. */
export interface Payload {
  name: string;
  /** The digest of the file on the host, after any decompression. */
  sha256: string;
  /** This is called only if a host does not have the file. */
  open(activity: Activity): Promise<{ path: string; gzipped?: boolean }>;
}

/** The Slipway binary in a bundle, which makes a download from the release unnecessary. */
export interface BundledProgram {
  platform: string;
  unpack(): Promise<{ path: string; sha256: string }>;
}

/** Returns the platform as it is written in release file names, such as `linux-x64` or `linux-arm64-musl`. */
export function platformOf(output: string): string {
  const [, system = '', machine = '', libc] = /^platform (\S+) (\S+) ?(musl)?/m.exec(output) ?? [];
  const cpu = { x86_64: 'x64', amd64: 'x64', aarch64: 'arm64' }[machine] ?? machine;
  return [system.toLowerCase(), cpu, libc ?? []].flat().join('-');
}

export const readOwnPlatform = async (): Promise<string> => platformOf(await run(['sh', '-c', PLATFORM_SCRIPT]));

/** The files for the hosts. Each file is downloaded, hashed and compressed once, for any number of hosts. */
export class Payloads {
  private readonly made = new Map<string, Promise<unknown>>();

  constructor(
    private readonly settings: Settings,
    private readonly bundled?: BundledProgram,
  ) {}

  file(path: string): Promise<Payload> {
    return this.once(`file ${path}`, async () => {
      if (!(await exists(path))) {
        throw usageError('file-unreadable', `Cannot read ${path}: it does not exist.`, 'Check the path.');
      }
      return { name: basename(path), sha256: await sha256OfFile(path), open: async () => ({ path }) };
    });
  }

  /**
   * Returns the running binary if the host has the same platform, and otherwise the release build for that platform.
   */
  program(platform: string, activity: Activity): Promise<Payload> {
    return this.once(`program ${platform}`, async () => {
      if (!/^linux-(x64|arm64)(-musl)?$/.test(platform)) {
        throw new SlipwayError('fleet-platform', `The host is ${platform}, but fleet hosts must run 64-bit Linux.`, {
          fix: 'Remove it from the fleet file.',
        });
      }
      if (platform === (await readOwnPlatform())) return this.ownProgram();
      if (platform !== this.bundled?.platform) return this.releasedProgram(platform, activity);
      const { path, sha256 } = await this.bundled.unpack();
      return { name: 'Slipway', sha256, open: async () => ({ path, gzipped: true }) };
    });
  }

  once<T>(key: string, make: () => Promise<T>): Promise<T> {
    if (!this.made.has(key)) this.made.set(key, make());
    return this.made.get(key) as Promise<T>;
  }

  private async ownProgram(): Promise<Payload> {
    const sha256 = await sha256OfFile(process.execPath);
    const open = async () => ({ path: await this.once('packed', () => packed(sha256)), gzipped: true });
    return { name: 'Slipway', sha256, open };
  }

  private async releasedProgram(platform: string, { signal }: Activity): Promise<Payload> {
    const { releaseUrl } = this.settings;
    if (!releaseUrl) {
      const message = `The host needs Slipway's ${platform} build, and no release URL is set.`;
      const fix = 'Set SLIPWAY_RELEASE_URL to the URL from which this version of Slipway can be downloaded.';
      throw new SlipwayError('fleet-platform', message, { fix });
    }
    const direct = { ...this.settings, mirror: undefined };
    const [name, url] = [`Slipway for ${platform}`, `${releaseUrl}/slipway-${platform}.gz`];
    const listed = (entry: string): Promise<string> =>
      publishedChecksum({ name, url, checksum: { url: `${releaseUrl}/checksums.txt`, entry } }, direct, signal);
    const fetchIt = async (activity: Activity): Promise<string> =>
      download({ name, url, checksum: { sha256: await listed(basename(url)) } }, direct, activity);
    return {
      name,
      sha256: await listed(`slipway-${platform}`),
      open: async (activity) => ({ path: await this.once(url, () => fetchIt(activity)), gzipped: true }),
    };
  }
}

async function packed(sha256: string): Promise<string> {
  const directory = join(cacheDirectory(), 'fleet');
  const path = join(directory, `slipway-${sha256}.gz`);
  if (await exists(path)) return path;
  await makeDirectory(directory);
  for (const old of await readdir(directory)) if (!old.includes(sha256)) await removeFile(join(directory, old));
  const draft = `${path}.${process.pid}`;
  await pipeline(createReadStream(process.execPath), createGzip({ level: 2 }), createWriteStream(draft));
  await rename(draft, path);
  return path;
}
