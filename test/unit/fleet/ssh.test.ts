import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import fc from 'fast-check';
import { afterEach, beforeEach, describe, expect, onTestFinished, test, vi } from 'vitest';
import { which } from '../../../src/host/exec.ts';
import { openSsh, type Ssh } from '../../../src/host/ssh.ts';
import { SUDO_WITHIN_MS } from '../../../src/host/ssh-command.ts';

const PASSWORD = ` 'pass' "$word" \\`;
const SHELLS = ['sh', 'bash', 'dash', 'zsh', 'fish', 'tcsh', 'csh', 'ksh', 'ash', 'nu'].filter((name) => which(name));
/** As sshd does, ssh hands its last argument to the login shell, which here is the host's name. */
const PROGRAMS = {
  ssh: `[ "$1" != -G ] || exit 0; while [ "$1" != -- ]; do shift; done
    eval "$BEFORE"; "$(PATH=$SHELLS_PATH command -v "$2")" -c "$3"; status=$?; eval "$AFTER"; exit $status`,
  id: '[ "$1" = -u ] && echo 1000 || echo admin',
  doas: 'exit 127',
  sudo: `echo 'sudo: unable to resolve host web' >&2
    [ "$2" != -n ] || { echo 'sudo: a password is required' >&2; exit 1; }
    printf 'We trust you have received the usual lecture\\n[sudo] password for admin: ' >&2
    [ -n "$FORGETS_TO_ASK" ] || { IFS= read -r typed; [ "$typed" = "$RIGHT_PASSWORD" ] || exit 1; }
    while [ "$1" != -- ]; do shift; done; shift; PATH=/secure exec "$@"`,
};

let directory: string;
let ssh: Ssh;
const sudoPassword = vi.fn(async () => PASSWORD);
const program = (name: string, script: string) =>
  writeFileSync(join(directory, name), `#!/bin/sh\n${script}\n`, { mode: 0o755 });
const catAsRoot = (host = 'sh') =>
  ssh.host({ host }).run(['cat'], { asRoot: true, input: Readable.from(['one\n', 'two']) });

beforeEach(() => {
  directory = mkdtempSync(join(tmpdir(), 'slipway-ssh-test-'));
  for (const [name, script] of Object.entries(PROGRAMS)) program(name, script);
  mkdirSync(join(directory, 'home'));
  vi.stubEnv('HOME', join(directory, 'home'));
  vi.stubEnv('SHELLS_PATH', process.env.PATH);
  vi.stubEnv('PATH', `${directory}:${process.env.PATH}`);
  vi.stubEnv('RIGHT_PASSWORD', PASSWORD);
  sudoPassword.mockClear();
  ssh = openSsh({ sudoPassword });
});
afterEach(() => {
  ssh.close();
  vi.unstubAllEnvs();
  rmSync(directory, { recursive: true, force: true });
});

test.for(SHELLS)("a user's text stays text in %s, with and without sudo", { timeout: 120_000 }, async (shell) => {
  const host = ssh.host({ host: shell });
  const pieces = [
    ...`' " \\ \\\\ \\c %s $(id) \`id\` $HOME ; & | * ~ # ! !! {a,b} = - > é 🚢 a`.split(' '),
    ...' \n\t',
  ];
  const text = fc.oneof(fc.string({ unit: fc.constantFrom(...pieces) }), fc.string());
  const property = fc.asyncProperty(fc.array(text, { minLength: 1 }), fc.boolean(), async (given, asRoot) => {
    expect((await host.run(['printf', '%s\\1', ...given], { asRoot })).split('\x01')).toEqual([...given, '']);
  });
  const examples: [string[], boolean][] = [[[...pieces, pieces.join('').repeat(100)], true]];
  await fc.assert(property, { seed: 35, numRuns: 15, examples, endOnFailure: true });
});

test('the password is asked for once, and never reaches the command, even if sudo does not read it', async () => {
  expect(await Promise.all([catAsRoot('sh'), catAsRoot('bash')])).toEqual(['one\ntwo', 'one\ntwo']);
  vi.stubEnv('FORGETS_TO_ASK', '1');
  expect(await catAsRoot()).toBe('one\ntwo');
  expect(sudoPassword).toHaveBeenCalledTimes(1);
});

test('the input survives a sudo that reads more than the password', async () => {
  program('sudo', PROGRAMS.sudo.replace('IFS= read -r typed', 'typed=$(dd bs=8192 count=1 2>/dev/null | head -n 1)'));
  expect(await catAsRoot()).toBe('one\ntwo');
});

test('a sudo that asks again in the middle of a run fails with its message, and the command does not run', async () => {
  const host = ssh.host({ host: 'sh' });
  await host.run(['true'], { asRoot: true });
  const [asked, ran] = [join(directory, 'asked'), join(directory, 'ran')];
  const asksAgain = `read -r typed; echo 'Sorry, try again.' >&2; : >${asked}; read -r typed`;
  program('sudo', `${asksAgain}; shift 3; exec "$@"`);
  const timers = vi.spyOn(globalThis, 'setTimeout');
  onTestFinished(() => timers.mockRestore());
  const running = host.run(['touch', ran], { asRoot: true });
  await vi.waitUntil(() => existsSync(asked), { timeout: 20_000 });
  timers.mock.calls.find(([, ms]) => ms === SUDO_WITHIN_MS)[0]();
  await expect(running).rejects.toMatchObject({ evidence: expect.stringContaining('Sorry, try again.') });
  expect(existsSync(ran)).toBe(false);
});

test('a wrong password is tried on two hosts at most, since more tries may lock an account that they share', async () => {
  const tries = join(directory, 'tries');
  program('sudo', PROGRAMS.sudo.replace('|| exit 1; }', `|| { printf . >>${tries}; exit 1; }; }`));
  vi.stubEnv('RIGHT_PASSWORD', 'another');
  const codes = await Promise.all([1, 2, 3, 4].map(() => catAsRoot().catch(({ code }) => code)));
  expect([codes, readFileSync(tries, 'utf8')]).toEqual([Array(4).fill('ssh-sudo-password'), '..']);
});

describe('a login', () => {
  test("whose background job prints while a command runs is no part of the command's output", async () => {
    const host = ssh.host({ host: 'sh' });
    await host.run(['true']);
    const pipe = join(directory, 'pipe');
    vi.stubEnv('BEFORE', `mkfifo ${pipe}; { read -r go <${pipe}; echo 3 updates; echo >${pipe}; } & :`);
    expect(await host.run(['sh', '-c', `echo one; echo >${pipe}; read -r go <${pipe}; echo two`])).toBe('one\ntwo\n');
  });

  test('that sends both streams to one, as a session recorder does, keeps them apart for the command', async () => {
    vi.stubEnv('BEFORE', 'exec 2>&1');
    const result = await ssh.host({ host: 'sh' }).exec(['sh', '-c', 'echo out; echo err >&2'], { asRoot: true });
    expect(result).toMatchObject({ code: 0, stdout: 'out\n', stderr: expect.stringMatching(/err$/) });
  });

  test.for([true, false])("that prints is no part of the command's output (as root: %s)", async (asRoot) => {
    const noise = String.raw`printf 'Welcome {\n\033[H\033[2J'; printf 'Permission denied' >&2`;
    vi.stubEnv('BEFORE', noise);
    vi.stubEnv('AFTER', noise);
    const argv = ['sh', '-c', 'printf "\\nout"; echo err >&2; exit 255'];
    const result = await ssh.host({ host: 'sh' }).exec(argv, { asRoot });
    expect(result).toMatchObject({ code: 255, stdout: '\nout', stderr: 'err\n' });
  });

  test('that changes the directory, umask and PATH changes nothing for the command', async () => {
    vi.stubEnv('BEFORE', `cd "$HOME"; umask 777; PATH=${directory}`);
    const seen = await ssh.host({ host: 'sh' }).run(['sh', '-c', 'pwd; umask; echo ok | cat'], { asRoot: true });
    expect(seen).toBe('/\n0022\nok\n');
  });

  test.for([
    ['exec sh', 'does not run the command'],
    ['echo "open terminal failed: not a terminal" >&2; exit 1', 'does not run the command'],
    ['echo "$3"; exit 0', 'does not run the command'],
    ['echo "This account is currently not available."; exit 1', 'nologin'],
    ['echo "Password change required but no TTY available." >&2; exit 1', 'expired password'],
    ['read -r answer', 'reads the input'],
  ])('that does `%s` is named as the cause, and gets no password', async ([script, cause]) => {
    vi.stubEnv('BEFORE', script);
    const message = expect.stringContaining(cause);
    await expect(catAsRoot()).rejects.toMatchObject({ code: 'ssh-login-unusable', message });
    expect(sudoPassword).not.toHaveBeenCalled();
  });

  test('that a busy sshd drops is tried again', async () => {
    const dropped = join(directory, 'dropped');
    const drop = 'echo "kex_exchange_identification: read: Connection reset by peer" >&2; exit 255';
    vi.stubEnv('BEFORE', `[ -e ${dropped} ] || { : >${dropped}; ${drop}; }`);
    expect(await catAsRoot()).toBe('one\ntwo');
    expect(existsSync(dropped)).toBe(true);
  });
});

describe('without sudo', () => {
  beforeEach(() => program('sudo', 'exit 127'));

  test('doas is used', async () => {
    program('doas', 'shift 2; exec "$@"');
    expect(await catAsRoot()).toBe('one\ntwo');
  });

  test.for([
    ['echo "doas: Authentication required" >&2; exit 1', 'permit nopass admin'],
    ['exit 127', 'install sudo'],
  ])('a doas that does `%s` is refused with the fix', async ([script, fix]) => {
    program('doas', script);
    await expect(catAsRoot()).rejects.toMatchObject({ code: 'ssh-no-root', fix: expect.stringContaining(fix) });
  });
});
