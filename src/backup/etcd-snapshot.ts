import { createReadStream, createWriteStream } from 'node:fs';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { createInflateRaw } from 'node:zlib';
import { localServerUrl, optionText, sourcedOptions } from '../distros/k3s/in-force.ts';
import { binary } from '../distros/k3s/layout.ts';
import { codeOf, messageOf, usageError } from '../engine/errors.ts';
import { yamlText } from '../engine/yaml.ts';
import { run } from '../host/exec.ts';
import { inScratchDirectory, pathsIn, removeFile, writeAtomically } from '../host/files.ts';

/** The command takes flags from k3s's configuration too, which would clash with these or upload to S3, so it gets its own. */
export async function snapshotEtcd(dataDir: string, into: string, signal: AbortSignal): Promise<void> {
  const options = sourcedOptions();
  const url = localServerUrl(options);
  // This flag came as `server` in 2024, and was then renamed. In a file, k3s skips a name that it does not know.
  const config = { 'etcd-server': url, server: url, 'node-name': optionText(options, 'node-name') };
  await inScratchDirectory(async (scratch) => {
    const file = join(scratch, 'config.yaml');
    await writeAtomically(file, yamlText(config));
    const argv = [binary(), 'etcd-snapshot', 'save', `--config=${file}`, '--name=slipway', `--data-dir=${dataDir}`];
    // The server still compresses as it was configured to, unless it is told not to.
    await run([...argv, `--etcd-snapshot-dir=${into}`, '--etcd-snapshot-compress=false'], {
      signal,
      env: { K3S_CONFIG_FILE: undefined, NO_PROXY: '*' },
    });
  });
}

const ZIP_HEADER_BYTES = 30;

/**
 * Older backups hold a zip where k3s was configured to compress. Some releases of k3s cannot restore from one, and
 * others leave its contents in the working directory. It has one deflated file, whose checksum etcd verifies.
 */
export async function unzipSnapshot(directory: string, signal: AbortSignal): Promise<void> {
  const zip = (await pathsIn(directory)).find((path) => path.endsWith('.zip'));
  if (!zip) return;
  const header = Buffer.alloc(ZIP_HEADER_BYTES);
  (await buffer(createReadStream(zip, { end: ZIP_HEADER_BYTES - 1 }))).copy(header);
  // The header ends with the lengths of the name and of the extra field, which come before the data.
  const start = ZIP_HEADER_BYTES + header.readUInt16LE(26) + header.readUInt16LE(28);
  try {
    const plain = createWriteStream(zip.replace(/\.zip$/, ''), { mode: 0o600 });
    await pipeline(createReadStream(zip, { start }), createInflateRaw(), plain, { signal });
  } catch (error) {
    if (!codeOf(error)?.startsWith('Z_')) throw error;
    throw usageError(
      'archive-damaged',
      `The backup's etcd snapshot cannot be unzipped: ${messageOf(error)}.`,
      'Use another backup.',
    );
  }
  await removeFile(zip);
}
