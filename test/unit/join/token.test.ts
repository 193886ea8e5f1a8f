import { execFileSync } from 'node:child_process';
import { createHash, X509Certificate } from 'node:crypto';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { clusterCa, joinLine, parseJoinToken, serverUrl } from '../../../src/distros/k3s/join/token.ts';

const seeded = { seed: 28, numRuns: 300 };
const hash = fc.stringMatching(/^[0-9a-f]{64}$/);
const bootstrap = fc.stringMatching(/^[a-z0-9]{6}\.[a-z0-9]{16}$/);
const password = fc.stringMatching(/^[a-zA-Z0-9:+/=_-]{1,40}$/).filter((text) => !/^K10|::/.test(text));
const tokens = fc.oneof(
  fc
    .tuple(hash, bootstrap)
    .map(([caHash, secret]) => ({ text: `K10${caHash}::${secret}`, kind: 'bootstrap', caHash, secret })),
  fc.tuple(hash, fc.constantFrom('server', 'node'), password).map(([caHash, user, secret]) => ({
    text: `K10${caHash}::${user}:${secret}`,
    kind: 'password',
    caHash,
    user,
    secret,
  })),
  bootstrap.map((secret) => ({ text: secret, kind: 'bootstrap', secret })),
  password.map((secret) => ({ text: secret, kind: 'password', secret })),
);
const damaged = expect.objectContaining({ code: 'join-token-damaged', exitCode: 64 });

describe('a join token', () => {
  test('is read in every form, however it was pasted', () => {
    const space = fc.constantFrom('', ' ', '\n', '\r\n', '\t', '\uFEFF');
    const property = fc.property(tokens, space, fc.constantFrom('', '"', "'"), space, (token, before, quote, after) => {
      expect(parseJoinToken(`${before}${quote}${token.text}${quote}${after}`)).toEqual(token);
    });
    fc.assert(property, seeded);
  });

  test('from a join command is refused offline when it is truncated or loses any one character after K10', () => {
    const property = fc.property(hash, bootstrap, fc.integer({ min: 3, max: 91 }), (caHash, secret, at) => {
      const whole = `K10${caHash}::${secret}`;
      expect(() => parseJoinToken(whole.slice(0, at))).toThrow(damaged);
      expect(() => parseJoinToken(whole.slice(0, at) + whole.slice(at + 1))).toThrow(damaged);
    });
    fc.assert(property, seeded);
  });

  test('of any text is either fit for a header, or refused without being repeated', () => {
    const property = fc.property(
      fc.constantFrom('', 'K10', 'K10::'),
      fc.string({ unit: 'binary', minLength: 8 }),
      (start, rest) => {
        let secret: string;
        try {
          ({ secret } = parseJoinToken(start + rest));
        } catch (error) {
          expect(error).toEqual(damaged);
          expect(error.message).not.toContain(rest);
          return;
        }
        expect(secret).toMatch(/^[\x21-\x7e]+$/);
      },
    );
    fc.assert(property, seeded);
  });
});

test('a CA bundle is hashed by its root, and an unrelated certificate added to it is not trusted', () => {
  const directory = mkdtempSync(join(tmpdir(), 'slipway-ca-'));
  const script = `key() { openssl ecparam -name prime256v1 -genkey -noout -out "$1.key"; }
    printf 'basicConstraints=critical,CA:TRUE\\n' >ca.ext
    request() { key "$1"; openssl req -new -key "$1.key" -subj "/CN=$1" -out "$1.csr"; }
    for name in root stranger; do request $name; openssl x509 -req -in $name.csr -signkey $name.key -extfile ca.ext -out $name.crt; done
    request server; openssl x509 -req -in server.csr -CA root.crt -CAkey root.key -set_serial 2 -extfile ca.ext -out server.crt`;
  execFileSync('sh', ['-ec', script], { cwd: directory, stdio: 'ignore' });
  const [root, stranger, server] = ['root', 'stranger', 'server'].map((name) =>
    readFileSync(join(directory, `${name}.crt`), 'utf8'),
  );
  rmSync(directory, { recursive: true });
  const sha256 = (data) => createHash('sha256').update(data).digest('hex');

  expect(clusterCa(root)).toEqual({ hash: sha256(root), pem: root });
  expect(clusterCa(server + stranger + root)).toEqual({
    hash: sha256(new X509Certificate(root).raw),
    pem: server + root,
  });
  expect(clusterCa(stranger + root)?.hash).not.toBe(sha256(new X509Certificate(root).raw));
  expect(clusterCa('<html>')).toBeUndefined();
});

test('whatever the settings contain reaches the worker as text', () => {
  const text = fc.string({ minLength: 1 });
  const property = fc.property(text, text, (mirror, caFile) => {
    const line = joinLine(serverUrl('fd00::1'), 'token', { mirror, caFile, podCidr: '10.50.0.0/16' });
    const show = 'slipway() { printf "%s\\0" "$K3S_URL" "$SLIPWAY_MIRROR" "$SLIPWAY_CA_FILE" "$*"; }';
    const seen = execFileSync('bash', ['-c', `${show}; ${line}`], { encoding: 'utf8' }).split('\0');
    expect(seen).toEqual(['https://[fd00::1]:6443', mirror, caFile, 'join-worker --pod-cidr 10.50.0.0/16', '']);
  });
  fc.assert(property, { ...seeded, numRuns: 40 });
});
