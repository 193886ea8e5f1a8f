import { execFileSync } from 'node:child_process';
import { mkdtempSync, realpathSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { afterEach, beforeEach, expect, test } from 'vitest';
import { exec } from '../../../src/host/exec.ts';

const SOURCE = join(import.meta.dirname, '../../../src');

let directory: string;
beforeEach(() => {
  directory = realpathSync(mkdtempSync(join(tmpdir(), 'exec-')));
});
afterEach(() => rmSync(directory, { recursive: true, force: true }));

/** Where a child starts and what a relative path means, in a process of its own that was started in `directory`. */
function seenAfter({ before = ':', within = '' }) {
  const script = `
    const { exec } = await import(${JSON.stringify(`${SOURCE}/host/exec.ts`)});
    const { path } = await import(${JSON.stringify(`${SOURCE}/settings/parsers.ts`)});
    ${within};
    console.log(JSON.stringify({ ...(await exec(['pwd'])), typed: path('a.yaml') }));`;
  const file = `${directory}.mjs`;
  const shell = `cd "$1"; cat >"$3"; ${before}; "$2" "$3"; rm "$3"`;
  return JSON.parse(
    String(execFileSync('sh', ['-c', shell, 'sh', directory, process.execPath, file], { input: script })),
  );
}

test('a child starts in the working directory', () => {
  expect(seenAfter({})).toEqual({ code: 0, stdout: `${directory}\n`, stderr: '', typed: `${directory}/a.yaml` });
});

test.each([
  ['was deleted before the run', { before: 'rmdir "$1"' }],
  ['is deleted during the run', { within: `require('node:fs').rmdirSync(process.cwd())` }],
  [
    'may not be entered',
    { within: `await exec(['true']); process.getuid() ? require('node:fs').chmodSync('.', 0) : process.setuid(65534)` },
  ],
])('a child runs, and a relative path leads nowhere else, when the working directory %s', (_, how) => {
  expect(seenAfter(how)).toEqual({ code: 0, stdout: '/\n', stderr: '', typed: expect.stringContaining(directory) });
});

test('a child that cannot be started says why', async () => {
  expect((await exec(['true'], { cwd: join(directory, 'gone') })).stderr).toContain('ENOENT');
});

test('a missing binary has the exit code 127, and a killed one does not have 0', async () => {
  expect((await exec(['slipway-has-no-such-binary'])).code).toBe(127);
  expect((await exec(['sh', '-c', 'kill -9 $$'])).code).toBe(1);
});

test('arguments reach the child as they are', async () => {
  const words = ['a b', "it's", '$HOME', '', '*', 'two\nlines'];
  expect((await exec(['printf', '%s|', ...words])).stdout).toBe(`${words.join('|')}|`);
});

test.each([
  ['text', (text: string) => text],
  ['a buffer', (text: string) => Buffer.from(text)],
  ['a stream', (text: string) => Readable.from([text])],
])('input that is %s comes back whole, as output and as lines', async (_, inputOf) => {
  const line = '€'.repeat(100_000);
  const lines: string[] = [];
  const { stdout } = await exec(['cat'], { input: inputOf(`${line}\nlast`), onLine: (each) => lines.push(each) });
  expect([stdout, lines]).toEqual([`${line}\nlast`, [line, 'last']]);
});

test('a child may get empty input, or exit without reading its input', async () => {
  expect(await exec(['cat'], { input: '' })).toEqual({ code: 0, stdout: '', stderr: '' });
  expect((await exec(['sh', '-c', 'exit 3'], { input: Buffer.alloc(5_000_000) })).code).toBe(3);
});
