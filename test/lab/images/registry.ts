import { existsSync, mkdirSync, readFileSync, renameSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { sha256 } from '../build/cache.ts';
import { baseLayer, certificatesLayer } from '../build/system.ts';
import { quote } from '../process.ts';
import type { Sandbox } from '../sandbox.ts';
import { addresses } from '../services/addresses.ts';
import { waitFor } from '../wait.ts';
import { buildImage, type Image, type ImageSpec } from './build.ts';

/** The registry mirrors every upstream one, so a name's first part is dropped when it is a host. */
function parse(ref: string) {
  const [, path, tag = 'latest'] = /^(.*?)(?::([^:/]+))?$/.exec(ref) ?? [];
  const parts = path.split('/');
  const host = parts.length > 1 && /[.:]/.test(parts[0]) ? parts.shift() : 'docker.io';
  if (host === 'docker.io' && parts.length === 1) parts.unshift('library');
  return { repository: parts.join('/'), tag };
}

function replaceFile(path: string, text: string) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(`${path}.new`, text);
  renameSync(`${path}.new`, path);
}

/** Debian's docker-registry. Images are linked directly into its storage, which is faster than a push. */
export class Registry {
  readonly url = 'https://registry.lab.test';
  private readonly directory: string;
  private readonly storage: string;

  constructor(private readonly sandbox: Sandbox) {
    this.directory = join(sandbox.directory, 'registry');
    this.storage = join(this.directory, 'docker/registry/v2');
  }

  private blobPath(digest: string) {
    return join(this.storage, 'blobs/sha256', digest.slice(7, 9), digest.slice(7), 'data');
  }

  private tagDirectory(ref: string) {
    const { repository, tag } = parse(ref);
    return join(this.storage, 'repositories', repository, '_manifests/tags', tag);
  }

  private storeText(text: string) {
    const digest = `sha256:${sha256(text)}`;
    replaceFile(this.blobPath(digest), text);
    return { digest, size: Buffer.byteLength(text) };
  }

  private name(ref: string, digest: string) {
    const repository = join(this.storage, 'repositories', parse(ref).repository);
    const point = (directory: string, to: string) =>
      replaceFile(join(repository, directory, to.replace(':', '/'), 'link'), to);
    const { config, layers } = JSON.parse(readFileSync(this.blobPath(digest), 'utf8'));
    for (const blob of [config, ...layers]) point('_layers', blob.digest);
    point('_manifests/revisions', digest);
    replaceFile(join(this.tagDirectory(ref), 'current/link'), digest);
    return digest;
  }

  /** Stores an image under an upstream name, and returns its digest. */
  async push(ref: string, given: Image | ImageSpec) {
    const image = 'config' in given ? given : await buildImage(given);
    for (const { file, digest } of image.layers) {
      mkdirSync(dirname(this.blobPath(digest)), { recursive: true });
      if (!existsSync(this.blobPath(digest))) symlinkSync(file, this.blobPath(digest));
    }
    const oci = 'application/vnd.oci.image';
    const manifest = {
      schemaVersion: 2,
      mediaType: `${oci}.manifest.v1+json`,
      config: { mediaType: `${oci}.config.v1+json`, ...this.storeText(image.config) },
      layers: image.layers.map(({ digest, size }) => ({ mediaType: `${oci}.layer.v1.tar`, digest, size })),
    };
    return this.name(ref, this.storeText(JSON.stringify(manifest)).digest);
  }

  digest(ref: string) {
    return readFileSync(join(this.tagDirectory(ref), 'current/link'), 'utf8');
  }

  /** Tags the image `from` as `to`, and moves that tag if it exists. */
  tag(from: string, to: string) {
    return this.name(to, this.digest(from));
  }

  untag(ref: string) {
    rmSync(this.tagDirectory(ref), { recursive: true });
  }

  /** The requests so far, such as `GET /v2/library/busybox/manifests/latest?ns=docker.io`. */
  requests() {
    return readFileSync(join(this.directory, 'log'), 'utf8').match(/(?<=\] ")[A-Z]+ \S+/g) ?? [];
  }

  private async listening() {
    return Boolean(await this.sandbox.must(['ss', '-Htln', `src ${addresses.registry}:443`]));
  }

  async start() {
    if (await this.listening()) return;
    const [base, certificates] = await Promise.all([baseLayer(), certificatesLayer()]);
    const tls = { certificate: join(certificates, 'server.crt'), key: join(certificates, 'server.key') };
    const config = {
      version: '0.1',
      log: { level: 'error' },
      storage: { filesystem: { rootdirectory: this.directory } },
      http: { addr: `${addresses.registry}:443`, secret: 'lab', tls },
    };
    replaceFile(join(this.directory, 'config.yml'), JSON.stringify(config));
    // It uses the base layer's libraries, which may be newer than this machine's.
    const libraries = quote(join(base, 'usr/lib/x86_64-linux-gnu'));
    await this.sandbox.must(`cd ${quote(this.directory)}
      ${libraries}/ld-linux-x86-64.so.2 --library-path ${libraries} ${quote(base)}/usr/bin/docker-registry \\
        serve config.yml </dev/null >>log 2>&1 &
      echo $! >pid`);
    await waitFor(() => this.listening(), { what: `the registry (see ${this.directory}/log)` });
  }

  async stop() {
    if (await this.listening()) await this.sandbox.must(`kill -KILL "$(cat ${quote(this.directory)}/pid)"`);
    await waitFor(async () => !(await this.listening()));
  }
}
