import { mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { afterEach, beforeEach, expect, test } from 'vitest';
import { replaceDatastore } from '../../../src/backup/datastore.ts';
import { flagsForReset } from '../../../src/backup/restore/data-steps.ts';

const OWN = { token: 'own', 'tls/ca.crt': 'own', 'cred/passwd': 'own', 'db/state.db': 'own' };
const RESTORED = { token: 'new', 'tls/other.crt': 'new', 'db/etcd/member': 'new', 'db/state.db-wal': 'new' };

let server: string;
beforeEach(() => {
  server = mkdtempSync(join(tmpdir(), 'restore-'));
});
afterEach(() => rmSync(server, { recursive: true }));

function write(files) {
  for (const [name, text] of Object.entries(files)) {
    mkdirSync(dirname(join(server, name)), { recursive: true });
    writeFileSync(join(server, name), text);
  }
}
const filesIn = (directory: string) =>
  Object.fromEntries(
    readdirSync(directory, { recursive: true })
      .filter((name) => statSync(join(directory, name)).isFile())
      .map((name) => [name, readFileSync(join(directory, name), 'utf8')]),
  );

async function replace(failure?: Error) {
  const events = [];
  const place = async () => {
    events.push('placing');
    write(RESTORED);
    if (failure) throw failure;
  };
  const onRollback = async () => void events.push('put back');
  await replaceDatastore(
    { server, aside: join(server, 'aside'), place, onRollback },
    { warn: (_id, text) => events.push(text) },
  ).catch((error) => events.push(error));
  return events;
}

test('what is replaced is kept, at a path that is shown first', async () => {
  write(OWN);
  expect(await replace()).toEqual([expect.stringContaining(join(server, 'aside')), 'placing']);
  expect(filesIn(join(server, 'aside'))).toEqual(OWN);
});

test('a failure leaves the earlier datastore, keys and token, and nothing of the backup', async () => {
  write(OWN);
  const failure = new Error('no space left');
  expect(await replace(failure)).toEqual(expect.arrayContaining(['put back', failure]));
  expect(filesIn(server)).toEqual(OWN);
});

test('a failure on a new host leaves no partial datastore', async () => {
  const failure = new Error('no space left');
  expect(await replace(failure)).toEqual(['placing', failure]);
  expect(filesIn(server)).toEqual({ token: 'new' });
});

test("the reset of etcd gets the service's options, less the secret ones", () => {
  const flags = [
    ...['--secrets-encryption', '--token=a', '--etcd-s3-access-key=b', '--etcd-s3-secret-key=c'],
    ...['--vpn-auth=name=tailscale,joinKey=d', '--server=https://other:6443'],
    ...['--kube-apiserver-arg=client-secret=e', '--kube-apiserver-arg=v=2'],
  ];
  expect(flagsForReset(`ExecStart=/usr/local/bin/k3s server '${flags.join("' '")}'\n`)).toEqual([
    '--secrets-encryption=true',
    '--kube-apiserver-arg=v=2',
  ]);
});
