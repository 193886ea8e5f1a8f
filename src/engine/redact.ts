import { stripVTControlCharacters } from 'node:util';

const MASK = '[redacted]';
/** Masking a shorter text would garble ordinary words, and would reveal the secret by doing so. */
const SHORTEST_SECRET = 6;

const SECRET_SHAPES: [RegExp, string][] = [
  [/K10[0-9a-f]{64}::[^\s'"]+/g, MASK],
  [/eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*/g, MASK],
  [/-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?-----END [A-Z ]*PRIVATE KEY-----/g, MASK],
  [/(authorization["']?[:=]\s*["']?(?:bearer|basic) )[\w.~+/=-]+/gi, `$1${MASK}`],
  [/(:\/\/[^\s/:@]*:)[^\s/]+@/g, `$1${MASK}@`],
];

// There is one set for the whole process, so that all output is checked against it.
const secrets = new Set<string>();

/** Marks a value as secret, in each encoding in which tools print it, and returns it. */
export function secret(value: string): string {
  if (value.length >= SHORTEST_SECRET) {
    secrets.add(value);
    secrets.add(Buffer.from(value).toString('base64'));
    secrets.add(encodeURIComponent(value));
    secrets.add(JSON.stringify(value).slice(1, -1));
  }
  return value;
}

/** Removes the colours, cursor movements and other control bytes that some tools write even to a pipe. */
export function plainText(text: string): string {
  return stripVTControlCharacters(text)
    .replace(/\r+\n?/g, '\n')
    .replace(/[^\P{Cc}\n\t]/gu, '');
}

/** For any text that is printed or logged. Colour codes are removed first, since one may be inside a secret. */
export function redact(text: string): string {
  // A secret may itself contain a control byte.
  return maskSecrets(plainText(maskSecrets(text)));
}

/** For text that contains Slipway's own colours, or that is data. */
export function maskSecrets(text: string): string {
  const longestFirst = [...secrets].sort((a, b) => b.length - a.length);
  const masked = longestFirst.reduce((rest, value) => rest.replaceAll(value, MASK), text);
  return SECRET_SHAPES.reduce((rest, [shape, mask]) => rest.replace(shape, mask), masked);
}
