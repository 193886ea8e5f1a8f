import { execFile } from 'node:child_process';
import { existsSync } from 'node:fs';
import { basename, join } from 'node:path';
import { promisify } from 'node:util';
import { addresses } from './addresses.ts';
import { FileSite } from './files.ts';
import type { Certificate } from './site.ts';

/** `pack` prints a directory with the binary's release files. It is slow, so it runs only when one is asked for. */
export type ReleaseSource = { directory: string } | { installScript: string; pack: string[] };

/** Slipway's own release. A file that a test publishes replaces the real one. */
export class Releases extends FileSite {
  constructor(
    certificate: Certificate,
    private readonly source: ReleaseSource,
  ) {
    super(addresses.releases, certificate);
  }

  private async locate(name: string) {
    if ('directory' in this.source) return join(this.source.directory, name);
    if (name === 'install.sh') return this.source.installScript;
    const [program, ...args] = this.source.pack;
    return join((await promisify(execFile)(program, args)).stdout.trim(), name);
  }

  protected override async find(path: string) {
    const published = await super.find(path);
    if (published || !path || path !== basename(path)) return published;
    const file = await this.locate(path);
    return existsSync(file) ? { file } : undefined;
  }
}
