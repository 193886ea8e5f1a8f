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

/**
 * `k3s etcd-snapshot` gets its own config file, because options in k3s's configuration could conflict with these flags
 * or upload to S3.
 */
export async function snapshotEtcd(dataDir: string, into: string, signal: AbortSignal): Promise<void> {
  const options = sourcedOptions();
  const url = localServerUrl(options);
  // This flag was added as `server` in 2024, and later renamed. In a config file, k3s ignores names that it does not
  // know.
  const config = { 'etcd-server': url, server: url, 'node-name': optionText(options, 'node-name') };
  await inScratchDirectory(async (scratch) => {
    const file = join(scratch, 'config.yaml');
    await writeAtomically(file, yamlText(config));
    const argv = [binary(), 'etcd-snapshot', 'save', `--config=${file}`, '--name=slipway', `--data-dir=${dataDir}`];
    // The server compresses the snapshot if it is configured to, unless this flag turns that off.
    await run([...argv, `--etcd-snapshot-dir=${into}`, '--etcd-snapshot-compress=false'], {
      signal,
      env: { K3S_CONFIG_FILE: undefined, NO_PROXY: '*' },
    });
  });
}

const ZIP_HEADER_BYTES = 30;

/**
 * Older backups contain a zip file if k3s was configured to compress snapshots. Some k3s releases cannot restore from a
 * zip, and others leave its contents in the working directory. The zip has one deflated file, whose checksum etcd
 * verifies.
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
