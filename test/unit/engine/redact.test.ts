import { expect, test } from 'vitest';
import { redact, secret } from '../../../src/engine/redact.ts';

test('a secret is masked as it is, in base64, in a URL and in JSON', () => {
  const value = secret('p@ss/"word"+1');
  const text = [value, btoa(value), encodeURIComponent(value), JSON.stringify(value)].join(' ');
  expect(redact(text)).toBe('[redacted] [redacted] [redacted] "[redacted]"');
});

test.each([
  [`token K10${'a'.repeat(64)}::server:hunter22 was used`, 'token [redacted] was used'],
  ['Authorization: Bearer abc.def-ghi', 'Authorization: Bearer [redacted]'],
  ['via http://me:s3cr@t@proxy.example.com:3128/x', 'via http://me:[redacted]@proxy.example.com:3128/x'],
  ['-----BEGIN EC PRIVATE KEY-----\nabc\n-----END EC PRIVATE KEY-----', '[redacted]'],
  ['pull oci://example.com:5000/a@sha256:00', 'pull oci://example.com:5000/a@sha256:00'],
])('secrets that were never registered are recognised by their shape: %s', (text, shown) => {
  expect(redact(text)).toBe(shown);
});
