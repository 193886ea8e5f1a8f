// Root acts for the user "nobody", as it does under sudo.
import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterEach, beforeEach, describe, expect, test, vi } from 'vitest';
import { readInputs } from '../../../src/apps/framework/values.ts';
import { writeArchive } from '../../../src/host/archive.ts';
import { run } from '../../../src/host/exec.ts';
import { exists } from '../../../src/host/files.ts';
import { Connection } from '../../../src/kube/connection.ts';
import { PLUGIN_V1BETA1 } from '../../../src/kube/context.ts';
import { KubeconfigFile } from '../../../src/kube/kubeconfig-entry.ts';
import { startApi } from '../kube/api-server.ts';

const { tls } = await startApi();
const { signal } = new AbortController();
let top: string;
beforeEach(() => {
  top = fs.mkdtempSync(join(tmpdir(), 'user-'));
  fs.chmodSync(top, 0o755);
});
afterEach(() => {
  vi.unstubAllEnvs();
  fs.rmSync(top, { recursive: true });
});

/** What a server of this test's own sees of one request with a kubeconfig that has this user. */
async function authorizationWith(file: string, user: object): Promise<string> {
  const server = Bun.serve({
    hostname: '127.0.0.1',
    port: 0,
    tls: { cert: tls.cert, key: tls.key },
    fetch: (request) => new Response(request.headers.get('authorization')),
  });
  const config = {
    clusters: [{ name: 'a', cluster: { server: server.url.origin, 'insecure-skip-tls-verify': true } }],
    users: [
      { name: 'a', user },
      { name: 'unused', user: { 'client-key': 'gone.key' } },
    ],
    contexts: [{ name: 'a', context: { cluster: 'a', user: 'a' } }],
    'current-context': 'a',
  };
  fs.writeFileSync(file, JSON.stringify(config), { mode: 0o644 });
  try {
    return await (await Connection.open({ files: [file] })).text({ path: '/' });
  } finally {
    server.stop(true);
  }
}

const pluginGiving = (token: string) => ({
  exec: {
    apiVersion: PLUGIN_V1BETA1,
    command: 'sh',
    args: ['-c', `echo '{"apiVersion": "${PLUGIN_V1BETA1}", "status": {"token": "'"${token}"'"}}'`],
    env: [{ name: 'PROFILE', value: 'work' }],
  },
});

test('no child inherits a secret variable, unless it is passed on purpose', async () => {
  for (const name of ['PIPEOPS_TOKEN', 'AGENT_TOKEN', 'K3S_TOKEN', 'SLIPWAY_SUDO_PASSWORD', 'SLIPWAY_KUBENEST_TOKEN'])
    vi.stubEnv(name, 'planted');
  vi.stubEnv('SLIPWAY_MIRROR', 'plain');
  vi.stubEnv('VENDOR_KEY', 'planted');
  const key = { help: 'A key', parser: String, secret: true, variables: ['VENDOR_KEY'] };
  readInputs([{ name: 'shop', inputs: { key } }], { set: [], values: [] }, process.env);
  const seen = (await run(['env'], { env: { K3S_TOKEN: 'passed' } })).split('\n');
  expect(seen.filter((line) => /=(planted|plain|passed)$/.test(line)).sort()).toEqual([
    'K3S_TOKEN=passed',
    'SLIPWAY_MIRROR=plain',
  ]);
  expect(await authorizationWith(join(top, 'config'), pluginGiving('$PROFILE$PIPEOPS_TOKEN'))).toBe('Bearer work');
});

test('a path that cannot be checked for another reason than permission is not treated as absent', async () => {
  fs.symlinkSync('loop', join(top, 'loop'));
  await expect(exists(join(top, 'loop/x'))).rejects.toThrow('ELOOP');
  expect(await exists(join(top, 'gone/x'))).toBe(false);
});

describe.runIf(process.getuid() === 0 && process.platform === 'linux')('under sudo', () => {
  let user: { name: string; uid: number; gid: number; home: string };
  let [theirs, roots] = ['', ''];
  const rootsFiles = () => fs.readdirSync(roots).map((name) => fs.readFileSync(join(roots, name), 'utf8'));
  beforeEach(() => {
    const [name, , uid, gid, , home] = String(execFileSync('getent', ['passwd', 'nobody'])).split(':');
    user = { name, uid: Number(uid), gid: Number(gid), home };
    for (const [variable, value] of Object.entries({ SUDO_USER: name, SUDO_UID: uid, SUDO_GID: gid }))
      vi.stubEnv(variable, value);
    [theirs, roots] = [join(top, 'theirs'), join(top, 'roots')];
    fs.mkdirSync(theirs);
    fs.chownSync(theirs, user.uid, user.gid);
    fs.mkdirSync(roots, { mode: 0o700 });
    fs.writeFileSync(join(roots, 'config'), 'kind: Config\n');
  });

  test.each([
    ['.kube/config.slipway-backup', 'config'],
    ['.kube/config', 'config'],
    ['.kube', ''],
  ])("a link at %s does not lead a kubeconfig's edit to root's file", async (link, target) => {
    const path = join(theirs, '.kube/config');
    fs.mkdirSync(join(theirs, '.kube'));
    fs.chownSync(join(theirs, '.kube'), user.uid, user.gid);
    fs.writeFileSync(path, 'kind: Config # theirs\n', { mode: 0o644 });
    fs.rmSync(join(theirs, link), { recursive: true, force: true });
    fs.symlinkSync(join(roots, target), join(theirs, link));
    const file = await KubeconfigFile.open(path, user);
    await expect(file.save({ backUp: true })).rejects.toMatchObject({ code: 'file-not-the-users' });
    expect(rootsFiles()).toEqual(['kind: Config\n']);
  });

  test("an archive is the user's wherever it goes, and follows no link of theirs to root's directory", async () => {
    const write = (path: string) =>
      writeArchive(path, [{ name: 'a', text: 'x'.repeat(1e6) }], { signal, owner: user, level: 0 });
    fs.symlinkSync(roots, join(theirs, 'link'));
    await expect(write(join(theirs, 'link/config'))).rejects.toMatchObject({ code: 'file-not-the-users' });
    expect(rootsFiles()).toEqual(['kind: Config\n']);
    for (const path of [join(theirs, 'a.tar.gz'), join(roots, 'a.tar.gz')]) {
      await write(path);
      expect(fs.statSync(path)).toMatchObject({ uid: user.uid, mode: 0o100600 });
      expect(execFileSync('tar', ['-xzOf', path]).length).toBe(1e6);
    }
  });

  test("a link put in an unfinished archive's place does not give root's file away", async () => {
    const check = async (written: string) => {
      fs.rmSync(written);
      fs.symlinkSync(join(roots, 'config'), written);
    };
    await writeArchive(join(theirs, 'a.tar.gz'), [], { signal, owner: user, check });
    expect(fs.statSync(join(roots, 'config')).uid).toBe(0);
  });

  /** A run opens one log, so each needs the modules anew. */
  async function logTo(path: string) {
    vi.resetModules();
    const { log } = await import('../../../src/engine/log.ts');
    const { openLog } = await import('../../../src/host/log-file.ts');
    log('first');
    const opened = openLog(join(top, 'logs'), path);
    log('second');
    expect(fs.readFileSync(opened, 'utf8')).toMatch(/first\n.*second\n$/s);
    return opened;
  }

  test("the log is the user's", async () => {
    const path = join(theirs, 'logs/run.log');
    expect(await logTo(path)).toBe(path);
    expect(fs.statSync(path)).toMatchObject({ uid: user.uid, mode: 0o100600 });
  });

  test("the log goes to the default directory in place of root's file, or a link to one", async () => {
    fs.symlinkSync(join(roots, 'config'), join(theirs, 'link'));
    fs.writeFileSync(join(theirs, 'roots.log'), '', { mode: 0o600 });
    for (const name of ['link', 'roots.log']) {
      const opened = await logTo(join(theirs, name));
      expect(opened).toContain(join(top, 'logs/'));
      expect(fs.readFileSync(opened, 'utf8')).toContain(join(theirs, name));
    }
    expect(rootsFiles()).toEqual(['kind: Config\n']);
  });

  test("a saved kubeconfig is the user's, and follows no link of theirs to root's file", async () => {
    const { writeAsUser } = await import('../../../src/host/users-files.ts');
    fs.symlinkSync(join(roots, 'config'), join(theirs, 'link'));
    await expect(writeAsUser(join(theirs, 'link'), 'new')).rejects.toMatchObject({ code: 'file-not-the-users' });
    await writeAsUser(join(theirs, 'saved'), 'new');
    expect(fs.statSync(join(theirs, 'saved')).uid).toBe(user.uid);
  });

  test("their kubeconfig's plugin runs as them, with their groups and home, and root's own as root", async () => {
    const plugin = pluginGiving('$(id -u):$(id -G):$HOME:$PROFILE');
    expect(await authorizationWith(join(theirs, 'config'), plugin)).toBe(
      `Bearer ${user.uid}:${user.gid}:${user.home}:work`,
    );
    expect(await authorizationWith(join(roots, 'config'), plugin)).toMatch(/^Bearer 0:/);
  });

  test('after Slipway has elevated itself, their plugin gets the PATH that they had', async () => {
    vi.stubEnv('SLIPWAY_USERS_PATH', '/their/tools:/usr/bin:/bin');
    expect(await authorizationWith(join(theirs, 'config'), pluginGiving('$PATH'))).toBe(
      'Bearer /their/tools:/usr/bin:/bin',
    );
  });

  test('the files that their kubeconfig names are read with their permissions', async () => {
    const withToken = (path: string) => authorizationWith(join(theirs, 'config'), { tokenFile: path });
    await expect(withToken(join(roots, 'config'))).rejects.toMatchObject({ code: 'file-unreadable' });
    fs.writeFileSync(join(theirs, 'token'), 'their-token\n', { mode: 0o644 });
    expect(await withToken('token')).toBe('Bearer their-token');
  });
});
