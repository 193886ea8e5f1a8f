// These install npm packages, so they need the registry or a warm npm cache.
import { execFile } from 'node:child_process';
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { afterAll, expect, test } from 'vitest';
import { fullRun } from '../lab/index.ts';
import { repoRoot } from '../lab/paths.ts';

const { version } = JSON.parse(readFileSync('package.json', 'utf8'));
const scratch = mkdtempSync(join(tmpdir(), 'slipway-package-'));
afterAll(() => rmSync(scratch, { recursive: true }), 120_000);

const env = { ...process.env, npm_config_prefer_offline: 'true', npm_config_audit: 'false' };
const run = async (cwd, program, ...args) => (await promisify(execFile)(program, args, { cwd, env })).stdout;

async function expectWorking(command) {
  expect(await run(scratch, command, '--version')).toBe(`${version}\n`);
  expect(await run(scratch, command, 'render')).toContain('kind: Deployment');
}

test('the package from npm pack installs globally and runs, with no install scripts', async () => {
  const tarball = (await run(repoRoot, 'npm', 'pack', '--silent', '--pack-destination', scratch)).trim();
  await run(scratch, 'npm', 'install', '--global', '--ignore-scripts', '--prefix', 'global', `./${tarball}`);
  await expectWorking(join(scratch, 'global/bin/slipway'));
});

test.runIf(fullRun)('the package installs from a git URL and runs', async () => {
  const project = join(scratch, 'project');
  mkdirSync(project);
  writeFileSync(join(project, 'package.json'), '{}');
  await run(project, 'npm', 'install', `git+file://${repoRoot}`);
  await expectWorking(join(project, 'node_modules/.bin/slipway'));
});

test.runIf(fullRun)('./install.sh in a fresh clone builds, installs and runs', async () => {
  await run(scratch, 'git', 'clone', '--quiet', repoRoot, 'clone');
  const bin = join(scratch, 'bin');
  expect(await run(scratch, 'env', `SLIPWAY_BIN_DIR=${bin}`, 'clone/install.sh', '--version')).toBe(`${version}\n`);
  await expectWorking(join(bin, 'slipway'));
});
