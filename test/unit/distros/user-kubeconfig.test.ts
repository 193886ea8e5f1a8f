// A kubectl that worked before an install works after it, and after the uninstall.
import { execFileSync } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir, userInfo } from 'node:os';
import { join } from 'node:path';
import { afterEach, beforeEach, describe, expect, test, vi } from 'vitest';
import { stringify } from 'yaml';
import { addEntryStep, entryFindings, removeEntrySteps } from '../../../src/distros/user-kubeconfig.ts';
import { Receipt } from '../../../src/engine/receipt.ts';

const configOf = (name: string) =>
  stringify(
    {
      clusters: [{ name, cluster: { server: `https://${name}`, 'certificate-authority-data': name } }],
      users: [{ name, user: { token: name } }],
      contexts: [{ name, context: { cluster: name, user: name } }],
      'current-context': name,
    },
    { indentSeq: false },
  );
// Under sudo, each look at a file starts Slipway from its source.
vi.setConfig({ testTimeout: 120_000 });
const isRoot = process.getuid() === 0;

describe.runIf(process.platform === 'linux').each(['themselves', ...(isRoot ? ['sudo'] : [])])('run by %s', (by) => {
  let [home, admin] = ['', ''];
  let site: Parameters<typeof addEntryStep>[0];
  let warnings: string[];
  const sh = (script: string) => String(execFileSync('sh', ['-ec', script], { cwd: home }));
  const state = (path: string) => sh(`stat -c '%N %F %U:%G %a %h' ${path}; stat -Lc '%U:%G %a' ${path}`);
  const own = () => sh(`chown -hR ${site.facts.user.uid} .`);
  const run = async (step) => {
    const context = { warn: (_, text) => warnings.push(text) };
    if ((await step.inspect(context)) === 'needed') await step.apply(context);
  };
  const install = () => run(addEntryStep(site, admin));
  const uninstall = async () => Promise.all((await removeEntrySteps(site, admin)).map(run));

  beforeEach(() => {
    home = mkdtempSync(join(tmpdir(), 'slipway-home-'));
    admin = join(home, 'admin.yaml');
    writeFileSync(admin, configOf('default'), { mode: 0o644 });
    writeFileSync(join(home, 'theirs'), configOf('prod'), { mode: 0o600 });
    sh('mkdir .kube; chmod 755 . .kube');
    const { username: name, uid, gid } = userInfo();
    const nobody = () => ({ name: 'nobody', uid: Number(sh('id -u nobody')), gid: Number(sh('id -g nobody')) });
    const user = { ...(by === 'sudo' ? nobody() : { name, uid, gid }), home };
    site = { key: 'k3s', settings: {}, facts: { user }, receipt: Receipt.unsaved() };
    warnings = [];
    sh(`chown -hR ${user.uid}:${user.gid} .`);
    vi.stubEnv('KUBECONFIG', '');
  });
  afterEach(() => {
    vi.unstubAllEnvs();
    rmSync(home, { recursive: true });
  });

  test.each([
    ['a link', 'ln -s ../admin.yaml .kube/config'],
    ['a hard link', 'ln admin.yaml .kube/config'],
    ['a link to its directory', 'rmdir .kube; ln -s . .kube; ln -s admin.yaml config'],
  ])("the cluster's own file is left alone behind %s", async (_, arrange) => {
    sh(arrange);
    own();
    const look = () => state('.kube/config') + sh('ls -A . .kube/; cat admin.yaml .kube/config');
    const before = look();
    for (const command of [install, uninstall]) {
      await command();
      expect([look(), warnings]).toEqual([before, []]);
    }
  });

  test.each([
    ['a file that a group reads', 'mv theirs .kube/config; chmod 640 .kube/config; ln -s .kube/config theirs'],
    ['a read-only file', 'mv theirs .kube/config; chmod 400 .kube/config; ln -s .kube/config theirs'],
    ['a link', 'ln -s ../theirs .kube/config'],
    ['a hard link', 'ln theirs .kube/config'],
  ])('%s gains and loses the entry, and stays what it was', async (_, arrange) => {
    sh(arrange);
    own();
    const before = state('.kube/config');
    await install();
    expect([state('.kube/config'), sh('cat theirs')]).toEqual([before, expect.stringContaining('slipway-k3s')]);
    await uninstall();
    expect([state('.kube/config'), sh('cat theirs'), warnings]).toEqual([before, configOf('prod'), []]);
  });

  test('a link to a file that does not exist yet stays a link', async () => {
    sh('ln -s ../later .kube/config');
    own();
    await install();
    expect(readFileSync(join(home, 'later'), 'utf8')).toContain('slipway-k3s');
    await uninstall();
    expect(sh('readlink .kube/config; grep -c slipway later || :')).toBe('../later\n0\n');
  });

  test('a mode that would show the key to others is named beforehand', async () => {
    sh('mv theirs .kube/config');
    expect(await entryFindings(site, admin)).toEqual([]);
    sh('chmod 644 .kube/config');
    expect(await entryFindings(site, admin)).toMatchObject([{ level: 'warn', fix: expect.stringContaining('chmod') }]);
  });

  test.runIf(by === 'sudo' || !isRoot)(
    'a directory that is not theirs is named beforehand, and stops nothing',
    async () => {
      sh(isRoot ? 'chown root .kube' : 'chmod 555 .kube');
      const message = expect.stringContaining(`may not write to ${home}/.kube.`);
      expect(await entryFindings(site, admin)).toMatchObject([{ id: 'kubeconfig.entry', level: 'warn', message }]);
      await install();
      expect(warnings).toEqual([message]);
    },
  );

  test('what is not a file is never replaced', async () => {
    sh('mkdir .kube/config');
    own();
    await install();
    expect([sh('stat -c %F .kube/config'), warnings.length]).toEqual(['directory\n', 1]);
  });
});
