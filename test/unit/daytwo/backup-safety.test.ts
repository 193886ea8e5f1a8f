import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { chosenRepository } from '../../../src/actions/backup.ts';
import { exposeChanges } from '../../../src/backup/changes.ts';
import { findBackup } from '../../../src/backup/find.ts';
import { findRepository } from '../../../src/backup/repository/access.ts';
import { resticError } from '../../../src/backup/repository/failures.ts';
import { outdatedSnapshots, snapshotWarnings } from '../../../src/backup/repository/snapshots.ts';
import { draftRemoval } from '../../../src/backup/repository/steps.ts';
import { judgeBackups } from '../../../src/backup/schedule/outcome.ts';
import { refuseIgnoredCredentials } from '../../../src/backup/schedule/saved.ts';
import { volumesToPack } from '../../../src/backup/volumes.ts';
import { COMMANDS } from '../../../src/cli/commands.ts';
import { childEnvironment } from '../../../src/host/environment.ts';
import { pinnedTo } from '../../../src/kept-data/volumes.ts';
import { runPlugin } from '../../../src/kube/credential-plugin.ts';
import { readOverrides, resolveSettings } from '../../../src/settings/resolve.ts';

const own = { node: 'web-one', cluster: 'aaa', role: 'server' };
const empty = (id: string) => ({ id, time: '', ...own, withVolumes: true, isDraft: false, paths: ['/backup.tar.gz'] });
const full = (id: string) => ({ ...empty(id), paths: ['/backup.tar.gz', '/data/pvc-1'] });

function scratch() {
  const directory = mkdtempSync(join(tmpdir(), 'backup-safety-'));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  return directory;
}

test('backups that find no volumes do not displace those that contain volumes', () => {
  const all = [empty('new'), empty('a'), empty('b'), full('c'), full('d')];
  const outdated = (isEmpty: boolean) => outdatedSnapshots(all, { ...all[0], isEmpty }, 2).map(({ id }) => id);
  expect(outdated(true)).toEqual(['b']);
  expect(outdated(false)).toEqual(['b', 'c', 'd']);
});

test('a PVC whose directory is not on the host is named', async () => {
  const directory = scratch();
  const volume = (name: string, node: string) => ({
    metadata: { annotations: { 'pv.kubernetes.io/provisioned-by': 'rancher.io/local-path' } },
    spec: {
      local: { path: join(directory, name) },
      claimRef: { namespace: 'shop', name },
      nodeAffinity: pinnedTo(node),
    },
  });
  const said = [];
  await volumesToPack(
    { dataDir: join(directory, 'k3s'), nodeName: 'one' },
    new Map([['default-local-storage-path', [directory]]]),
    [volume('db', 'one'), volume('files', 'two')],
    (...words) => said.push(words),
  );
  expect(said).toEqual([[expect.stringContaining('does not include the PVC shop/db'), 'shop/db']]);
});

test("the newest backup gets a warning if it is another node's, or has none of the volumes of an older one", () => {
  expect(snapshotWarnings(full('a'), [full('a'), full('b')], own)).toEqual([]);
  expect(snapshotWarnings(empty('a'), [empty('a'), { ...full('b'), node: 'web-two' }], own)).toEqual([]);
  expect(snapshotWarnings(empty('a'), [empty('a'), full('bbbb'), full('c')])).toEqual([
    expect.stringContaining('bbbb'),
  ]);
  expect(snapshotWarnings(full('a'), [full('a')], { ...own, cluster: 'new' })).toEqual([
    expect.stringContaining('no backup of this node'),
  ]);
});

test("a cluster's credential plugin keeps the cloud's variables that a repository uses too", async () => {
  onTestFinished(() => void vi.unstubAllEnvs());
  for (const name of ['AWS_PROFILE', 'AWS_ACCESS_KEY_ID', 'RESTIC_PASSWORD']) vi.stubEnv(name, 'for-the-shop');
  await findRepository({ settings: resolveSettings({ repository: 's3:https://s3.example.com/r' }), warn() {} });
  const apiVersion = 'client.authentication.k8s.io/v1';
  const answer = JSON.stringify({ apiVersion, kind: 'ExecCredential', status: { token: '%s' } });
  const args = ['-c', 'printf "$0" "$AWS_PROFILE,$RESTIC_PASSWORD"', answer];
  const context = { name: 'eks', user: { file: join(scratch(), 'config') } };
  const { token } = await runPlugin(context, { apiVersion, command: 'sh', args, interactiveMode: 'Never' });
  expect(token).toBe('for-the-shop,');
  expect(childEnvironment()).toMatchObject({ AWS_ACCESS_KEY_ID: undefined });
});

test('backups with a missing PVC never displace complete ones, also after the PVC is restored', () => {
  const lacking = (id: string) => ({ ...full(id), isIncomplete: true });
  const outdated = (...all) => outdatedSnapshots(all, all[0], 2).map(({ id }) => id);
  expect(outdated(lacking('new'), lacking('a'), lacking('b'), full('c'), full('d'))).toEqual(['b']);
  expect(outdated(full('new'), lacking('a'), lacking('b'), full('c'), full('d'))).toEqual(['b', 'd']);
  expect(snapshotWarnings(lacking('a'), [lacking('a'), lacking('b'), full('cccc')])).toEqual([
    expect.stringMatching(/does not include a PVC.*cccc/),
  ]);
});

test('status names the PVCs that are missing from the last backup', () => {
  expect(judgeBackups({ success: { at: 1, to: '/r', tookMs: 1 }, lacking: ['shop/db'] }, undefined, 2)).toContainEqual(
    expect.objectContaining({ id: 'backup.incomplete', level: 'warn', message: expect.stringContaining('shop/db') }),
  );
});

test('a failure leaves at most one temporary snapshot, and prunes only if --keep is set', () => {
  expect(draftRemoval('freeze-too-long', true, true)).toEqual(expect.arrayContaining(['--keep-last=1', '--prune']));
  for (const code of ['freeze-too-long', 'repository-full'])
    expect(draftRemoval(code, true, false)).not.toContain('--prune');
  expect(draftRemoval('repository-unreachable', true, true)).toBeUndefined();
});

test('the largest changed file is known by its name', async () => {
  const directory = scratch();
  for (const [name, size] of Object.entries({ a: 1, 'bücher.db': 9, z: 2 }))
    writeFileSync(join(directory, name), Buffer.alloc(size));
  const { largest } = await exposeChanges([directory], undefined, new AbortController().signal);
  expect(largest).toEqual({ path: join(directory, 'bücher.db'), bytes: 9 });
});

test('a schedule refuses new credentials that it would not use', () => {
  const saved = {
    address: 's3:https://s3.example.com/r',
    variables: { RESTIC_PASSWORD: 'the password', AWS_ACCESS_KEY_ID: 'the old key' },
    files: {},
  };
  const offer = (variables: Record<string, string>) => () => refuseIgnoredCredentials(saved, variables);
  expect(offer({ AWS_ACCESS_KEY_ID: 'the new key' })).toThrow('AWS_ACCESS_KEY_ID');
  expect(offer({ RESTIC_PASSWORD: 'another password' })).toThrow('RESTIC_PASSWORD');
  expect(offer({ ...saved.variables, AWS_PAGER: 'less', AZURE_ACCOUNT_KEY: 'for other work' })).not.toThrow();
});

test('the advice for a full repository has commands that free space', () => {
  const failure = { program: '/cache/restic', address: '/srv/back ups', command: 'backup', code: 1 };
  expect(resticError({ ...failure, said: ['no space left on device'] }).fix).toMatch(
    /`\/cache\/restic -r '\/srv\/back ups' forget ID`.* prune --max-repack-size 0`/,
  );
});

test.each(['backup list', 'backup verify'])('%s takes --name', (command) => {
  expect(COMMANDS.find(({ name }) => name === command).settings).toContain('name');
});

test("an archive is written and read, whatever restic's variables say", async () => {
  const environment = { RESTIC_REPOSITORY: 's3:https://s3.example.com/r', RESTIC_PASSWORD_FILE: '/no/such/file' };
  const callerWith = async (flags: object) => {
    const sources = {};
    const overrides = await readOverrides(['output', 'repository', 'passwordFile'], flags, environment, sources);
    return { settings: resolveSettings(overrides), sources, signal: new AbortController().signal };
  };
  expect(await chosenRepository(await callerWith({ output: 'shop.tar.gz' }))).toBeUndefined();
  const archive = join(import.meta.dirname, '../../fixtures/backup/format-1.tar.gz');
  expect((await findBackup(await callerWith({}), archive)).source.origin).toEqual({ archive });
});
