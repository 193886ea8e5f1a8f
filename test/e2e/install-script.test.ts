import { createHash } from 'node:crypto';
import { existsSync, readFileSync } from 'node:fs';
import { gzipSync } from 'node:zlib';
import { afterEach, describe, expect, test } from 'vitest';
import { fullRun, type Host, useLab } from '../lab/index.ts';

// What is installed here is a small script that reports how it was started. release.test.ts installs the real binary.
const program = (version, body = '') => `#!/bin/sh
${body}
[ "$1" != --version ] || exit 0
echo "${version} from $SLIPWAY_RELEASE_URL"
printf '<%s>' "$@" "bun:$BUN_OPTIONS$BUN_BE_BUN" "stdin:$(readlink /proc/self/fd/0)"
exit 7
`;
const script = readFileSync('install.sh', 'utf8');
const sha256 = (content) => createHash('sha256').update(content).digest('hex');
const SYSTEM = '/usr/local/bin/slipway';
const RELEASE = 'http://releases.lab.test/small';

let host: Host;
const lab = useLab(async (lab) => {
  host = await lab.host('plain', { mounts: { '/opt/machine': '/usr' } });
});

function publish(content, platform = 'linux-x64', more = {}) {
  const files = { [`slipway-${platform}.gz`]: gzipSync(content), ...more };
  const listed = { ...files, [`slipway-${platform}`]: content };
  const sums = Object.entries(listed).map(([name, bytes]) => `${sha256(bytes)}  ${name}\r\n`);
  const all = Object.entries({ ...files, 'checksums.txt': sums.join('') });
  return lab.releases.publish(Object.fromEntries(all.map(([name, bytes]) => [`small/${name}`, bytes])));
}

/** Pipes the script to a shell, after `before`, in a mount namespace of its own when that mounts something. */
function pipe({ before = '', shell = 'bash', args = '', env = {}, ...options } = {}) {
  const line = `${before}\ncat /opt/install.sh | ${shell} -s -- ${args}`;
  const command = before.includes('mount') ? ['unshare', '--mount', 'sh', '-ec', line] : line;
  return host
    .write('/opt/install.sh', script)
    .then(() => host.run(command, { ...options, env: { SLIPWAY_RELEASE_URL: RELEASE, ...env } }));
}

const stub = (name, body) => `mkdir -p ~/stubs; printf '#!/bin/sh\\n%s\\n' '${body}' >~/stubs/${name}
  chmod +x ~/stubs/${name}; PATH=~/stubs:$PATH`;
const machine = (name) => stub('uname', `[ $1 = -m ] && echo ${name} || echo Linux`);
const cpuFlags = (flags) => `echo 'flags : ${flags}' >/run/cpuinfo; mount --bind /run/cpuinfo /proc/cpuinfo`;
const downloads = async () => (await lab.releases.requests()).map(({ path }) => path).filter((path) => /z$/.test(path));

afterEach(async ({ task }) => {
  if (task.result?.state === 'skip') return;
  await Promise.all([lab.releases.clearFaults(), lab.releases.clearRequests()]);
  const left = await host.must(`find /usr/local/bin /home -name '.slipway-new*'
    rm -rf ${SYSTEM} /home/*/.local/bin /root/stubs`);
  expect(left).toBe('');
});

describe('installing', () => {
  test.each(['bash', 'dash'])(
    '%s passes on the arguments, the address and the exit code, but not the pipe',
    async (shell) => {
      await publish(program('one'));
      const env = { BUN_OPTIONS: '--preload=x', BUN_BE_BUN: '1', SLIPWAY_RELEASE_URL: ` "${RELEASE}/"\r` };
      const { code, stdout } = await pipe({ shell, args: `'a b' '' '$x *'`, env });
      expect(stdout).toBe(`one from ${RELEASE}\n<a b><><$x *><bun:><stdin:/dev/null>`);
      expect(code).toBe(7);
      expect(await host.must(`stat -c %a ${SYSTEM}`)).toBe('755\n');
    },
  );

  test('on a terminal, the binary reads the terminal', async () => {
    await publish(program('one'));
    expect((await pipe({ tty: true })).stdout).toContain('<stdin:/dev/tty>');
  });

  test('an ordinary user gets it in ~/.local/bin, and Slipway learns that it is not on their PATH', async () => {
    const build = program('one', 'echo "not on PATH: $SLIPWAY_NOT_ON_PATH" >&2');
    await publish(build);
    expect((await pipe({ user: 'guest' })).stderr).toContain('not on PATH: 1');
    expect(await host.read('/home/guest/.local/bin/slipway')).toBe(build);
  });

  test('the same build is not downloaded again, by anyone; another is', async () => {
    await publish(program('one'));
    for (const user of ['root', 'root', 'guest']) expect((await pipe({ user })).stdout).toContain('one from');
    expect(await downloads()).toHaveLength(1);
    await publish(program('two'));
    expect((await pipe()).stdout).toContain('two from');
  });

  test('xz is preferred where the host has it', async () => {
    await host.write('/opt/one', program('one'));
    const packed = Buffer.from(await host.must('xz </opt/one | base64'), 'base64');
    await publish(program('one'), 'linux-x64', { 'slipway-linux-x64.xz': packed });
    expect((await pipe()).stdout).toContain('one from');
    expect(await downloads()).toEqual(['small/slipway-linux-x64.xz']);
  });

  test.each([
    ['linux-arm64', machine('aarch64')],
    ['linux-x64-musl', stub('ldd', 'echo musl libc >&2; exit 1')],
    ['darwin-x64', stub('uname', '[ $1 = -m ] && echo x86_64 || echo Darwin')],
    ['darwin-arm64', `${stub('uname', '[ $1 = -m ] && echo x86_64 || echo Darwin')}; ${stub('sysctl', 'echo 1')}`],
    ['linux-x64', cpuFlags('fpu sse4_2')],
  ])('it picks %s', async (platform, before) => {
    await publish(program(platform), platform);
    expect((await pipe({ before })).stdout).toContain(`${platform} from`);
  });

  test('a local directory works as the release, and is not passed on as an address', async () => {
    await publish(program('one'));
    await host.must(
      `curl -fsS --create-dirs --output-dir /srv/local -O ${RELEASE}/checksums.txt -O ${RELEASE}/slipway-linux-x64.gz`,
    );
    expect((await pipe({ env: { SLIPWAY_RELEASE_URL: 'file:///srv/local' } })).stdout).toContain('one from \n');
  });

  test('piped inside a checkout, it still downloads the release', async () => {
    await publish(program('one'));
    await host.write('/srv/checkout/package.json', '{ "name": "slipway" }');
    await host.write('/srv/checkout/install.sh', script);
    expect((await pipe({ cwd: '/srv/checkout' })).stdout).toContain('one from');
  });

  test('a private CA is taken from the variable or the flag, and named when it is missing', async () => {
    await publish(program('one'));
    const env = { SLIPWAY_RELEASE_URL: RELEASE.replace('http', 'https') };
    expect((await pipe({ env })).stderr).toContain('Set SLIPWAY_CA_FILE');
    expect((await pipe({ env: { ...env, SLIPWAY_CA_FILE: '/etc/hostname' } })).stderr).toContain('not a PEM');
    await host.write('/opt/my ca.crt', `\uFEFF${(await host.read('/opt/lab/ca.crt')).replaceAll('\n', '\r\n')}`);
    expect((await pipe({ env: { ...env, SLIPWAY_CA_FILE: '/opt/my ca.crt' } })).code).toBe(7);
    expect((await pipe({ env, args: '--ca-file /opt/lab/ca.crt' })).code).toBe(7);
  });

  test('an upper-case proxy variable is used', async () => {
    await publish(program('one'));
    expect((await pipe({ env: { HTTP_PROXY: lab.proxy.url } })).code).toBe(7);
    expect(JSON.stringify(await lab.proxy.requests())).toContain('releases.lab.test');
  });

  test('wget works instead of curl', async ({ skip }) => {
    skip(!existsSync('/usr/bin/wget'), 'this machine has no wget to lend the host');
    const libraries = '/opt/machine/lib/x86_64-linux-gnu';
    const wget = `exec ${libraries}/ld-linux-x86-64.so.2 --library-path ${libraries} /opt/machine/bin/wget "$@"`;
    await publish(program('one'));
    const before = `cp -rsT /usr/bin /tmp/few$$; rm /tmp/few$$/curl; PATH=/tmp/few$$; ${stub('wget', wget)}`;
    const env = { SLIPWAY_RELEASE_URL: RELEASE.replace('http', 'https') };
    expect((await pipe({ before, env })).stderr).toContain('Set SLIPWAY_CA_FILE');
    expect((await pipe({ before, env: { ...env, SLIPWAY_CA_FILE: '/opt/lab/ca.crt' } })).code).toBe(7);
  });
});

describe('refusing, with the old binary kept', () => {
  async function expectRefusal(words, options = {}, old = program('old')) {
    await host.write(SYSTEM, old, { mode: 0o755 });
    const { code, stdout, stderr } = await pipe(options);
    expect(stderr).toContain(words);
    expect({ code, stdout, kept: await host.read(SYSTEM) }).toEqual({ code: 1, stdout: '', kept: old });
  }

  test.each([
    ['.gz', { html: true }, 'probably by a login page or proxy'],
    ['checksums.txt', { html: true }, 'probably by a login page or proxy'],
    ['.gz', { status: 404 }, 'Cannot download'],
    ['.gz', { cutAfter: 60 }, 'Cannot download'],
    ['.gz', { corrupt: true }, 'does not match its checksum'],
  ])('a bad download of %s with %j is refused', async (path, fault, words) => {
    await publish(program('new'));
    await lab.releases.fault(path, fault);
    await expectRefusal(words);
  });

  test.each([
    ['a CPU without SSE4.2', cpuFlags('fpu sse2'), 'kvm64'],
    ['armv7l', machine('armv7l'), 'no 32-bit build'],
    ['a 32-bit system on a 64-bit kernel', stub('getconf', 'echo 32'), 'no 32-bit build'],
    ['riscv64', machine('riscv64'), 'no build for riscv64'],
    ['a platform that the release lacks', machine('aarch64'), 'no build for linux-arm64'],
  ])('an unsupported machine is refused before any download: %s', async (_, before, words) => {
    await publish(program('new'));
    await expectRefusal(words, { before });
    expect(await downloads()).toEqual([]);
  });

  test.each([
    ['an illegal instruction', program('new', 'kill -s ILL $$'), "CPU type 'host'"],
    ['a missing loader', '#!/lib/no-such-loader\n', 'library or loader'],
    ['a missing C++ library', program('new', 'echo Error loading libstdc++.so.6 >&2; exit 127'), 'apk add libstdc++'],
  ])('a binary that cannot run on this machine is explained: %s', async (_, content, words) => {
    await publish(content);
    await expectRefusal(words);
  });

  test('a noexec directory', async () => {
    await publish(program('new'));
    await expectRefusal('noexec', { before: 'mount --bind -o noexec /usr/local/bin /usr/local/bin' });
  });

  test('a full disk', async () => {
    await publish(program('new', `#${'x'.repeat(100_000)}`));
    const before = 'mount -t tmpfs -o size=32k none /mnt';
    await expectRefusal('Free some space', { before, env: { SLIPWAY_BIN_DIR: '/mnt' } });
  });

  test('another binary with the same name', async () => {
    await publish(program('new'));
    await expectRefusal('is not Slipway, so it was not replaced', {}, '#!/bin/sh\n');
  });

  test('no address', () => expectRefusal('Set SLIPWAY_RELEASE_URL', { env: { SLIPWAY_RELEASE_URL: undefined } }));
});

test.each(['dash', 'bash'])('a script that is truncated at any length makes %s run nothing', async (shell) => {
  await host.write('/opt/install.sh', script);
  // -x shows each command that runs. Only the whole script may run one, which proves that the trace works.
  // A full run tries every length; the usual one, the whole ending and a sample of the rest.
  const ranAt = await host.must(`LC_ALL=C; script=$(cat /opt/install.sh)
    for ((length = 0; length <= \${#script}; length++)); do
      ((length % ${fullRun ? 1 : 23} == 0 || length > \${#script} - 60)) || continue
      echo "length $length"; printf %s "\${script:0:length}" >/dev/shm/cut; ${shell} -x </dev/shm/cut 2>&1 || true
    done | awk '/^length/ { at = $2 } /^\\+/ { print at }' | uniq`);
  expect(ranAt).toBe(`${script.trimEnd().length}\n`);
});
