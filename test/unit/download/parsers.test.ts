import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { checksumIn } from '../../../src/download/cache.ts';
import { mirrored } from '../../../src/download/http.ts';
import { bypassesProxy, proxyFor } from '../../../src/download/proxy.ts';
import { redact } from '../../../src/engine/redact.ts';
import { proxyEnvironment } from '../../../src/host/proxy.ts';

const seeded = { seed: 2026, numRuns: 300 };
const digest = fc.stringMatching(/^[0-9a-f]{64}$/);
const bypasses = (url, noProxy) => bypassesProxy(new URL(url), noProxy);

describe('checksum files', () => {
  test('give each name its own digest, however the file was saved', () => {
    const entry = fc.tuple(fc.stringMatching(/^k3s[a-c.-]{0,3}$/), digest);
    const style = fc.record({
      start: fc.constantFrom('', '\uFEFF', '\n'),
      gap: fc.constantFrom('  ', ' *', '\t', '  _dist/', '  ./'),
      end: fc.constantFrom('\n', '\r\n', ' \n\n'),
      upper: fc.boolean(),
    });
    const entries = fc.uniqueArray(entry, { selector: ([name]) => name, minLength: 1 });
    const property = fc.property(entries, style, (listed, { start, gap, end, upper }) => {
      const text =
        start + listed.map(([name, hex]) => `${upper ? hex.toUpperCase() : hex}${gap}${name}${end}`).join('');
      for (const [name, hex] of listed) expect(checksumIn(text, name)).toBe(hex);
      expect(checksumIn(text, 'k3')).toBeUndefined();
      expect(checksumIn(text, '3s')).toBeUndefined();
    });
    fc.assert(property, seeded);
  });

  test('may be one bare digest, but not a truncated one', () => {
    const property = fc.property(digest, fc.nat(63), (hex, length) => {
      expect(checksumIn(`${hex}\r\n`, 'kubectl')).toBe(hex);
      expect(checksumIn(hex.slice(0, length), 'kubectl')).toBeUndefined();
      expect(checksumIn(`${hex.slice(0, length)}  kubectl`, 'kubectl')).toBeUndefined();
    });
    fc.assert(property, seeded);
  });

  test('give nothing when they disagree with themselves', () => {
    expect(checksumIn(`${'a'.repeat(64)}  x/k3s\n${'b'.repeat(64)}  y/k3s\n`, 'k3s')).toBeUndefined();
  });
});

describe('NO_PROXY', () => {
  test('a range matches exactly the addresses that share its prefix', () => {
    const address = fc.integer({ min: 0x01000000, max: 0x7effffff });
    const dotted = (number) => [24, 16, 8, 0].map((shift) => (number >>> shift) & 255).join('.');
    const property = fc.property(address, fc.nat(23), fc.integer({ min: 1, max: 32 }), (network, flipped, bits) => {
      const host = network ^ (1 << flipped);
      expect(bypasses(`https://${dotted(host)}`, `a.test, ${dotted(network)}/${bits}`)).toBe(flipped < 32 - bits);
    });
    fc.assert(property, seeded);
  });

  test('a domain matches itself and its subdomains, and no name that merely has the same ending', () => {
    const label = fc.stringMatching(/^[a-w]{1,8}$/);
    const property = fc.property(label, label, fc.constantFrom('', '.', '*.'), (sub, name, prefix) => {
      const noProxy = ` ${prefix}${name.toUpperCase()}.test ,,`;
      expect(bypasses(`https://${name}.test`, noProxy)).toBe(true);
      expect(bypasses(`https://${sub}.${name}.test`, noProxy)).toBe(true);
      expect(bypasses(`https://${sub}${name}.test`, noProxy)).toBe(false);
    });
    fc.assert(property, seeded);
  });

  test('no text makes it throw, or sends loopback to the proxy', () => {
    const property = fc.property(fc.stringMatching(/^[0-9a-f:./[\]%, -]*$/), (noProxy) => {
      expect(bypasses('https://files.test', noProxy)).toBe(false);
      expect(bypasses('https://[fd00::1]', `${noProxy},fd00::1`)).toBe(true);
      for (const host of ['localhost', '127.0.0.9', '[::1]']) expect(bypasses(`http://${host}`, noProxy)).toBe(true);
    });
    fc.assert(property, seeded);
  });

  test.each([
    ['https://a.test', 'a.test:443', true],
    ['https://a.test:8443', 'a.test:443', false],
    ['https://10.0.0.1:6443', '10.0.0.1:6443', true],
    ['https://10.0.0.1', '0.0.1', false],
    ['https://[fd00::1]:6443', '[fd00::1]:6443', true],
    ['https://[fd00::1]', '10.0.0.0/8,fd00::/8', true],
    ['https://a.test', '*', true],
  ])('%s with %s: %s', (url, noProxy, expected) => expect(bypasses(url, noProxy)).toBe(expected));
});

describe('proxy variables', () => {
  test('are read in either case, and the password becomes a secret', () => {
    const environment = { https_proxy: ' "ana:p%40ssword@p.test:3128"\r', NO_PROXY: 'a, b', no_proxy: 'b,c' };
    expect(proxyEnvironment(environment)).toEqual({
      HTTPS_PROXY: 'http://ana:p%40ssword@p.test:3128',
      NO_PROXY: 'b,c,a',
    });
    expect(redact('p@ssword p%40ssword')).toBe('[redacted] [redacted]');
  });

  test('a proxy that cannot be used is refused, never ignored', () => {
    expect(() => proxyFor(new URL('https://a.test'), { HTTPS_PROXY: 'socks5://p.test' })).toThrow(/HTTPS_PROXY is not/);
  });
});

test('a mirror serves https://HOST/PATH as MIRROR/HOST/PATH', () => {
  const settings = { mirror: 'https://m.test/$&' };
  const address = mirrored('https://a.test/x%2By', settings);
  expect(address).toBe('https://m.test/$&/a.test/x%2By');
  expect(mirrored(address, settings)).toBe(address);
  expect(mirrored('https://a.test/x', {})).toBe('https://a.test/x');
});
