import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, expect, test, vi } from 'vitest';
import { runWithoutDeleting } from '../../../src/distros/k3s/stop.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const root = mkdtempSync(join(tmpdir(), 'k3s-scripts-'));
vi.mock('../../../src/distros/k3s/layout.ts', async (original) => ({
  ...(await original()),
  binDirectory: () => root,
}));
afterAll(() => {
  vi.unstubAllEnvs();
  rmSync(root, { recursive: true });
});

const MANAGERS = ['dnf', 'yum', 'rpm-ostree', 'zypper', 'transactional-update'];

test.each([
  [true, []],
  [false, MANAGERS],
])('with keepPackages %s, a script of k3s reaches %o, and never rm', async (keepPackages, reached) => {
  const [bin, log, script] = ['bin', 'log', 'uninstall.sh'].map((name) => join(root, name));
  const programs = ['rm', ...MANAGERS, 'ip'];
  mkdirSync(bin, { recursive: true });
  for (const name of programs) writeFileSync(join(bin, name), `#!/bin/sh\necho ${name} >>"${log}"\n`, { mode: 0o755 });
  writeFileSync(script, `#!/bin/sh\n${programs.join('\n')}\n`, { mode: 0o755 });
  writeFileSync(log, '');
  vi.stubEnv('PATH', bin);

  await runWithoutDeleting(script, { settings: resolveSettings({}) }, AbortSignal.timeout(20_000), { keepPackages });
  expect(readFileSync(log, 'utf8').trim().split('\n')).toEqual([...reached, 'ip']);
});
