// Runs Vitest on steps.example.ts, in which each test logs its name when it runs.
import { execFile } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';

const blockedBy = (step: string) => expect.stringContaining(`This test depends on a step that failed: ${step}`);

async function runExample(args: string[], variables = {}) {
  const directory = mkdtempSync(join(tmpdir(), 'slipway-steps-'));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  const [config, report, log] = ['vitest.config.mjs', 'report.json', 'log'].map((name) => join(directory, name));
  writeFileSync(config, `export default { test: { include: ['test/unit/lab/steps.example.ts'] } }`);
  const options = ['--config', config, '--root', '.', '--reporter=json', `--outputFile=${report}`, ...args];
  const env = { PATH: process.env.PATH, LOG: log, ...variables };
  await new Promise((exited) =>
    execFile(process.execPath, ['node_modules/vitest/vitest.mjs', 'run', ...options], { env }, exited),
  );
  const failures = JSON.parse(readFileSync(report, 'utf8'))
    .testResults[0].assertionResults.filter(({ status }) => status === 'failed')
    .map(({ title, failureMessages }) => [title, failureMessages.join()]);
  return { ran: readFileSync(log, 'utf8').trim().split('\n'), failures: Object.fromEntries(failures) };
}

test('a filter also runs the earlier steps of the selected tests, once each, and no other test', async () => {
  expect(await runExample(['-t', 'reboot|status|uninstall'])).toEqual({
    ran: ['prepare', 'boot', 'prepare', 'reboot', 'install', 'status', 'join', 'uninstall'],
    failures: {},
  });
});

test('a step that throws fails the tests that depend on it, and a soft assertion or a plain test does not', async () => {
  expect(await runExample(['-t', 'a server|unrelated'], { SOFT: 'install', THROW: 'status,join' })).toEqual({
    ran: ['install', 'status', 'backup', 'join', 'unrelated'],
    failures: {
      install: expect.stringContaining('AssertionError'),
      status: expect.stringContaining('status broke'),
      join: expect.stringContaining('join broke'),
      uninstall: blockedBy('join'),
      purge: blockedBy('join'),
    },
  });
});

test('a step that was filtered out and fails is not tried again', async () => {
  expect(await runExample(['-t', 'status|purge'], { THROW: 'install' })).toEqual({
    ran: ['install'],
    failures: { status: blockedBy('install'), purge: blockedBy('install') },
  });
});

test('SLIPWAY_TEST_KEEP_GOING runs a test although its step failed', async () => {
  const { ran } = await runExample(['-t', 'server (install|status)'], {
    THROW: 'install',
    SLIPWAY_TEST_KEEP_GOING: '1',
  });
  expect(ran).toEqual(['install', 'status']);
});
