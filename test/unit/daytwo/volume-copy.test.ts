import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync, statSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { exposeChanges } from '../../../src/backup/changes.ts';
import { copyVolumes } from '../../../src/backup/volume-copy.ts';
import { extractVolumes, packVolumes } from '../../../src/backup/volumes.ts';
import { namesIn } from '../../../src/host/files.ts';

// No pod of this machine may be frozen. The e2e tests have the real freezer.
vi.mock('../../../src/backup/freeze.ts', () => ({
  findMappedFiles: async () => [],
  whileFrozen: ({ signal }, work) => work(signal),
}));

const { signal } = new AbortController();
let top: string;
const shell = (script: string, cwd = 'live') => execFileSync('bash', ['-ec', script], { cwd: join(top, cwd) });
beforeEach(() => {
  top = mkdtempSync(join(tmpdir(), 'volume-copy-'));
  shell('mkdir live staging restored', '.');
});
afterEach(() => {
  rmSync(top, { recursive: true });
});

const DESCRIBE = `find . -mindepth 1 -printf '%p %y %m %U %n %Ts %l\\n' | sort; find . -type f -exec md5sum {} + | sort`;

test.runIf(process.platform === 'linux')('the archive has the volumes as they were at the freeze', async () => {
  shell(`mkdir -p a/{gone,one,two,to-file,moved/deep} removed; cd a
    for name in gone/file one/file two/file moved/deep/file same grows to-directory mode linked; do echo $name >$name; done
    echo odd >$'new\\nline \\xff\\\\n'; ln linked link; ln -s same to-link; truncate -s 50M sparse; mkfifo pipe
    touch -d 2020-01-01 one/file two/file same .`);
  // Only what the script below changes may count as changed.
  const later = statSync(join(top, 'live/a')).ctimeMs + 30;
  await vi.waitUntil(() => Date.now() > later + 300);
  let calls = 0;
  const find = async () => {
    if (++calls === 2) {
      shell(`rm -r removed; mkdir added; echo x >added/file; cd a
        rm -r gone; mv one three; mv two one; mv three two; mv moved elsewhere; rmdir to-file; echo file >to-file
        rm to-directory; mkdir to-directory; echo more | tee -a grows linked $'new\\nline \\xff\\\\n'; chmod 600 mode
        ln -sf grows to-link; echo SAME >same; touch -d 2020-01-01 same`);
    }
    return [{ directory: join(top, 'live'), entries: await namesIn(join(top, 'live')) }];
  };
  const activity = { signal, progress() {}, warn() {} };
  const { copies } = await copyVolumes(find, { staging: join(top, 'staging') }, activity);
  await packVolumes(copies[0].copy, join(top, '0.tar'), signal);
  await extractVolumes(join(top, '0.tar'), join(top, 'restored'), signal);

  expect(shell(DESCRIBE, 'restored').toString('latin1')).toBe(shell(DESCRIBE).toString('latin1'));
  expect(statSync(join(top, '0.tar')).size).toBeLessThan(1e6);
});

test('a file that restic could mistake for unchanged gets a new ctime, and nothing else of it changes', async () => {
  shell('echo 1 >old; echo 22 >mapped; chmod 4750 mapped');
  const status = (name: string) => statSync(join(top, 'live', name));
  const before = { old: status('old'), mapped: status('mapped') };
  await vi.waitUntil(() => Date.now() > before.mapped.ctimeMs + 20);
  // Whole seconds would pass for a coarse file system.
  const copy = { since: Date.now() + 2_000, until: Date.now() + 3_000, mapped: [before.mapped.ino] };

  expect(await exposeChanges([join(top, 'live')], copy, signal)).toMatchObject({ files: 1, bytes: 3 });
  expect(status('old').ctimeMs).toBe(before.old.ctimeMs);
  expect(status('mapped').ctimeMs).toBeGreaterThan(before.mapped.ctimeMs);
  expect(status('mapped')).toMatchObject({ mode: before.mapped.mode, mtimeMs: before.mapped.mtimeMs });
});
