import { existsSync } from 'node:fs';
import { mkdir, writeFile } from 'node:fs/promises';
import { connect } from 'node:net';
import { join, resolve } from 'node:path';
import { text } from 'node:stream/consumers';
import { once, sha256 } from '../build/cache.ts';
import { bundle } from '../build/standins.ts';
import { certificatesLayer } from '../build/system.ts';
import type { Files } from '../mirror/publisher.ts';
import { bun, labSource, repoRoot } from '../paths.ts';
import { quote } from '../process.ts';
import type { Sandbox } from '../sandbox.ts';
import { settings } from '../settings.ts';
import { waitFor } from '../wait.ts';
import type { Entry, FileSite } from './files.ts';
import type { ReleaseSource } from './releases.ts';

type Remote<T> = {
  [K in keyof T]: T[K] extends (...args: infer A) => infer R ? (...args: A) => Promise<Awaited<R>> : never;
};

const socketOf = (sandbox: Sandbox) => join(sandbox.directory, 'services.sock');
const program = once(() => bundle('services/main.ts'));

export async function startServices(sandbox: Sandbox) {
  const given = process.env.SLIPWAY_TEST_RELEASE;
  const release: ReleaseSource = given
    ? { directory: resolve(given) }
    : { installScript: join(repoRoot, 'install.sh'), pack: [bun, join(labSource, 'cli.ts'), 'pack'] };
  const socket = socketOf(sandbox);
  const config = { certificates: await certificatesLayer(), socket, token: settings.PIPEOPS_TOKEN, release };
  // `bun --bun` puts itself on PATH as node, but fault injection requires Node's own HTTP server.
  const path = String(process.env.PATH).replace(/[^:]*\/bun-node[^:]*:/g, '');
  await writeFile(join(sandbox.directory, 'services.mjs'), await program());
  await sandbox.must(`cd ${quote(sandbox.directory)}
    PATH=${quote(path)} node services.mjs ${quote(JSON.stringify(config))} </dev/null >services.log 2>&1 &`);
  await waitFor(() => existsSync(socket), { what: `the services (see ${sandbox.directory}/services.log)` });
}

/** Returns a client for one of the services in main.ts, with the `local` methods added. */
export function remote<T, Local extends object = object>(sandbox: Sandbox, service: string, local = {} as Local) {
  const call = async (method: string, args: unknown[]) => {
    const socket = connect(socketOf(sandbox));
    socket.write(`${JSON.stringify({ service, method, args })}\n`);
    const { value, error } = JSON.parse(await text(socket));
    if (error) throw new Error(error);
    return value;
  };
  return new Proxy(local, {
    get: (_, key: string) => (key in local || key === 'then' ? local[key] : (...args: unknown[]) => call(key, args)),
  }) as Remote<T> & Local;
}

export function remoteFiles(sandbox: Sandbox, service: string, url: string) {
  async function toEntry(content: Files[string]): Promise<Entry> {
    if (typeof content !== 'string' && !(content instanceof Uint8Array)) return content;
    const file = join(sandbox.directory, 'published', sha256(content));
    await mkdir(join(sandbox.directory, 'published'), { recursive: true });
    if (!existsSync(file)) await writeFile(file, content);
    return { file };
  }
  const local = {
    url,
    async publish(files: Files) {
      const entries: Record<string, Entry> = {};
      for (const [path, content] of Object.entries(files)) entries[path] = await toEntry(content);
      await remote<FileSite>(sandbox, service).add(entries);
    },
  };
  return remote<FileSite, typeof local>(sandbox, service, local);
}
