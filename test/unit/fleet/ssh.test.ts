import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import fc from 'fast-check';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { openSsh } from '../../../src/host/ssh.ts';

const PASSWORD = ` 'pass' "$word" \\`;
/** As sshd does, ssh hands its last argument to the login shell, which here is the host's name. */
const PROGRAMS = {
  ssh: '[ "$1" != -G ] || exit 0; while [ "$1" != -- ]; do shift; done; exec "$2" -c "$3"',
  id: 'echo 1000',
  sudo: `[ "$2" != -n ] || { echo 'sudo: a password is required' >&2; exit 1; }
    [ -n "$FORGETS_TO_ASK" ] || { IFS= read -r typed; [ "$typed" = "$RIGHT_PASSWORD" ] || exit 1; }
    shift 5; exec "$@"`,
};

let folder: string;
beforeAll(() => {
  folder = mkdtempSync(join(tmpdir(), 'slipway-ssh-test-'));
  for (const [name, script] of Object.entries(PROGRAMS))
    writeFileSync(join(folder, name), `#!/bin/sh\n${script}\n`, { mode: 0o755 });
  vi.stubEnv('PATH', `${folder}:${process.env.PATH}`);
  vi.stubEnv('RIGHT_PASSWORD', PASSWORD);
});
afterAll(() => {
  vi.unstubAllEnvs();
  rmSync(folder, { recursive: true });
});

test("a user's text in a remote command stays text, with and without sudo", { timeout: 120_000 }, async () => {
  const ssh = openSsh({ sudoPassword: async () => PASSWORD });
  const hosts = ['sh', 'bash'].map((host) => ssh.host({ host }));
  const piece = fc.constantFrom(
    ...`' " \\ $(id) \`id\` $HOME ; & | * ~ # ! {a,b} = - > é`.split(' '),
    ' ',
    '\n',
    '\t',
    'a',
  );
  const words = fc.array(fc.oneof(fc.string({ unit: piece }), fc.string()), { minLength: 1, maxLength: 6 });
  const property = fc.asyncProperty(fc.constantFrom(...hosts), words, fc.boolean(), async (host, given, asRoot) => {
    expect((await host.run(['printf', '%s\\0', ...given], { asRoot })).split('\0')).toEqual([...given, '']);
  });
  await fc.assert(property, { seed: 35, numRuns: 100 }).finally(ssh.close);
});

test('the password is asked for once, and never reaches the command, even if sudo does not read it', async () => {
  const sudoPassword = vi.fn(async () => PASSWORD);
  const ssh = openSsh({ sudoPassword });
  const echo = (host: string) =>
    ssh.host({ host }).run(['cat'], { asRoot: true, input: Readable.from(['one\n', 'two']) });
  expect(await Promise.all([echo('sh'), echo('bash')])).toEqual(['one\ntwo', 'one\ntwo']);
  vi.stubEnv('FORGETS_TO_ASK', '1');
  expect(await echo('sh')).toBe('one\ntwo');
  expect(sudoPassword).toHaveBeenCalledTimes(1);
  ssh.close();
});
