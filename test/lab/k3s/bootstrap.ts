// The cluster's CAs are stored in the datastore, encrypted with the server token.
import { createCipheriv, createDecipheriv, randomBytes } from 'node:crypto';
import { statSync } from 'node:fs';
import { join } from 'node:path';
import { parseToken } from './access.ts';
import { link } from './children.ts';
import { entriesUnder, putEntry } from './datastore.ts';
import { readIfThere, save } from './files.ts';
import { fatal } from './log.ts';
import { newAuthorities, readTls, sha256, tlsFile } from './pki.ts';

const CIPHER = 'aes-256-ctr';
const cipherKey = (password) => Buffer.from(sha256(`key:${password}`), 'hex');

function passwordOf(token) {
  const { password } = parseToken(token);
  if (password) return password;
  throw new Error(
    'failed to normalize server token; must be in format K10<CA-HASH>::<USERNAME>:<PASSWORD> or <PASSWORD>',
  );
}

export function passwords(config) {
  const token = config.token || readIfThere(join(config.data, 'server/token'))?.trim();
  const server = token ? passwordOf(token) : randomBytes(16).toString('hex');
  return { server, node: config.agentToken ? passwordOf(config.agentToken) : server };
}

async function loadOrCreate(config, password) {
  const key = `/bootstrap/${sha256(password).slice(0, 12)}`;
  const kvs = await entriesUnder('/bootstrap');
  const stored = kvs.find((entry) => atob(entry.key) === key);
  if (stored) {
    const bytes = Buffer.from(stored.value, 'base64');
    return JSON.parse(createDecipheriv(CIPHER, cipherKey(password), bytes.subarray(0, 16)).update(bytes.subarray(16)));
  }
  if (kvs.length)
    fatal('starting kubernetes: preparing server: bootstrap data already found and encrypted with different token');
  const files = newAuthorities();
  for (const name of Object.keys(files)) files[name] = readIfThere(tlsFile(config, name)) ?? files[name];
  const created = { files, time: Date.now() };
  const vector = randomBytes(16);
  const sealed = createCipheriv(CIPHER, cipherKey(password), vector).update(JSON.stringify(created));
  // The token is written first. Otherwise a kill between the two writes would leave a datastore that cannot be
  // decrypted.
  save(join(config.data, 'server/token'), `K10${sha256(files['server-ca.crt'])}::server:${password}\n`);
  await putEntry(key, Buffer.concat([vector, sealed]));
  return created;
}

export async function bootstrap(config, { server, node }) {
  const { files, time } = await loadOrCreate(config, server);
  const newer = Object.keys(files)
    .filter((name) => (readIfThere(tlsFile(config, name)) ?? files[name]) !== files[name])
    .map((name) => tlsFile(config, name))
    .filter((path) => statSync(path).mtimeMs > time);
  if (newer.length && !config.flags['cluster-reset']) {
    fatal(
      `${newer.join(', ')} newer than datastore and could cause a cluster outage. ` +
        'Remove the file(s) from disk and restart to be recreated from datastore.',
    );
  }
  for (const [name, content] of Object.entries(files)) save(tlsFile(config, name), content);

  const path = (name) => join(config.data, 'server', name);
  const hash = sha256(readTls(config, 'server-ca.crt'));
  save(path('token'), `K10${hash}::server:${server}\n`);
  link(path('token'), path('node-token'));
  if (node === server) link(path('token'), path('agent-token'));
  else save(path('agent-token'), `K10${hash}::node:${node}\n`);
  return files;
}
