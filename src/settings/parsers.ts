import { isIP } from 'node:net';
import { homedir } from 'node:os';
import { resolve } from 'node:path';
import { suggest, workingDirectory } from './input.ts';

/** What is wrong with a value, as the end of a sentence: "must be a whole number". */
export class InvalidValue extends Error {}

/** Turns text that has been trimmed and unquoted into a setting's value. */
export type Parser<T> = (text: string) => T;

export const text: Parser<string> = (value) => {
  if (/\p{Cc}/u.test(value)) throw new InvalidValue('must be one line, with no control characters');
  return value;
};

export function matching(shape: RegExp, rule: string): Parser<string> {
  return (value) => {
    if (!shape.test(value)) throw new InvalidValue(`must be ${rule}`);
    return value;
  };
}

export const lowerCase =
  <T>(kind: Parser<T>): Parser<T> =>
  (value) =>
    kind(value.toLowerCase());

export const boolean: Parser<boolean> = lowerCase((value) => {
  if (['true', 'yes', 'y', 'on', '1'].includes(value)) return true;
  if (['false', 'no', 'n', 'off', '0'].includes(value)) return false;
  throw new InvalidValue('must be true or false');
});

export function oneOf<const T extends string>(choices: readonly T[], aliases: Record<string, T> = {}): Parser<T> {
  return lowerCase((value) => {
    const choice = choices.find((known) => known === value) ?? new Map(Object.entries(aliases)).get(value);
    if (!choice) throw new InvalidValue(`must be one of ${choices.join(', ')}.${suggest(value, choices)}`);
    return choice;
  });
}

export function integer(least: number, most: number): Parser<number> {
  return (value) => {
    if (!/^\d+$/.test(value) || Number(value) < least || Number(value) > most) {
      throw new InvalidValue(`must be a whole number from ${least} to ${most}`);
    }
    return Number(value);
  };
}

const UNIT_MS: Record<string, number> = { ms: 1, s: 1_000, m: 60_000, h: 3_600_000, d: 86_400_000 };
/** JavaScript timers overflow after about 24 days. */
const LONGEST_MS = 24 * 86_400_000;

/** `90s`, `5m` or `1h30m`, in milliseconds. A bare number is seconds. */
export const duration: Parser<number> = lowerCase((value) => {
  const written = /^\d+$/.test(value) ? `${value}s` : value.replaceAll(' ', '');
  const parts = [...written.matchAll(/(\d+(?:\.\d+)?)(ms|s|m|h|d)/gy)];
  const ms = Math.round(parts.reduce((sum, [, count, unit]) => sum + Number(count) * (UNIT_MS[unit ?? ''] ?? 0), 0));
  if (parts.map(([part]) => part).join('') !== written || ms <= 0 || ms > LONGEST_MS) {
    throw new InvalidValue('must be a duration such as 90s, 10m or 2h, up to 24d');
  }
  return ms;
});

/** `4096`, `4096mb` or `4g`, in MiB. */
export const mebibytes: Parser<number> = lowerCase((value) => {
  const [, count, unit] = /^(\d+(?:\.\d+)?) ?(?:([mg])i?b?)?$/.exec(value) ?? [];
  if (!count) throw new InvalidValue('must be an amount of memory such as 4096 (MiB) or 4g');
  return Math.round(Number(count) * (unit === 'g' ? 1024 : 1));
});

/** An HTTP or HTTPS URL, returned without a trailing slash. A host without a scheme means HTTPS. */
export const url: Parser<string> = (value) => {
  // `https:/host` would otherwise be accepted as a host named https.
  const parsed = /\s|^https?(:?\/[^/]|\/)/i.test(value)
    ? null
    : URL.parse(value.includes('://') ? value : `https://${value}`);
  if (!parsed || !['http:', 'https:'].includes(parsed.protocol) || parsed.search || parsed.hash) {
    throw new InvalidValue('must be a URL such as https://example.com');
  }
  if (parsed.username || parsed.password) throw new InvalidValue('must not contain a user name or password');
  return `${parsed.origin}${parsed.pathname}`.replace(/\/+$/, '');
};

/** The path is made absolute, so that it is still correct under sudo and in a later run. */
export const path: Parser<string> = (value) =>
  resolve(workingDirectory(), text(value).replace(/^~(?=\/|$)/, homedir()));

/** As a file name, this means standard input or standard output. */
export const PIPE = '-';
/** `s3://bucket/file`, `sftp:host:/path` or `user@host:path`. */
export const REMOTE_PLACE =
  /^([a-z][\w+.-]*:\/\/|(s3|sftp|rest|b2|azure|gs|swift|rclone):|[^\s/:]+@[^\s/:]+:|[\w.-]+:[/~])/i;

/** Like `path`, but `-` and remote locations are unchanged, and a trailing slash, which marks a directory, is kept. */
export const outputPath: Parser<string> = (value) => {
  if (value === PIPE || REMOTE_PLACE.test(text(value))) return value;
  const absolute = path(value);
  return value.endsWith('/') && absolute !== '/' ? `${absolute}/` : absolute;
};

export const dnsLabel: Parser<string> = lowerCase(
  matching(/^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$/, 'at most 63 letters, digits and inner hyphens'),
);

export const dnsName: Parser<string> = lowerCase(
  matching(
    /^(?=.{1,253}$)[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?(\.[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)*$/,
    'a host name: letters, digits, hyphens and dots',
  ),
);

/** k3s accepts one address or CIDR, or one for each IP family, separated by a comma. */
function oneOfEachFamily(item: Parser<string>): Parser<string> {
  return (value) => {
    const items = value.split(',').map((each) => item(each.trim()));
    if (new Set(items.map((each) => each.includes(':'))).size < items.length) {
      throw new InvalidValue('must have at most one for IPv4 and one for IPv6');
    }
    return items.join();
  };
}

export const ipAddresses: Parser<string> = oneOfEachFamily((value) => {
  if (!isIP(value) || value.includes('%')) throw new InvalidValue('must be an IP address');
  return value;
});

export const hostOrAddress: Parser<string> = (value) => (isIP(value) ? value : dnsName(value));

export const cidrs: Parser<string> = oneOfEachFamily((value) => {
  const [, address = '', bits] = /^([\da-f.:]+)\/([1-9]\d{0,2})$/i.exec(value) ?? [];
  const isIpv6 = value.includes(':');
  if (isIP(address) && Number(bits) >= (isIpv6 ? 16 : 8) && Number(bits) <= (isIpv6 ? 124 : 24)) return value;
  throw new InvalidValue(
    isIpv6
      ? 'must be an IPv6 range from /16 to /124, such as fd00:42::/56'
      : 'must be an IPv4 range from /8 to /24, such as 10.42.0.0/16',
  );
});

export const imageName: Parser<string> = matching(
  /^[a-z0-9][\w.-]*(:\d+)?(\/[a-z0-9][a-z0-9._-]*)*(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?$/,
  'an image name such as registry.example.com/team/image:1.2',
);

/** A version as a binary reports it. A custom build may report `v1.34.3+k3s-1a2b3c4d`. */
export const REPORTED_VERSION =
  /^v[1-9]\d?(\.(0|[1-9]\d{0,5})){2}(-[a-z][a-z\d-]*(\.[1-9]\d*|\.0)?)?(\+[a-zA-Z\d-]+(\.[a-zA-Z\d-]+)*)?$/;

/** A tool's release, with its leading v. */
export const release: Parser<string> = lowerCase(
  (value) => `v${matching(/^v?\d+\.\d+\.\d+(-[\w.]+)?$/, 'a version such as v1.2.3')(value).replace(/^v/, '')}`,
);

/** `v1.34`, `v1.34.3`, `v1.34.3+k3s1`, `stable` or `latest`. */
export const kubernetesVersion: Parser<string> = lowerCase((value) => {
  if (value === 'stable' || value === 'latest') return value;
  const version = value.replace(/^v/, '').replace(/(-|%2b)k3s/, '+k3s');
  return `v${matching(/^1\.\d+(\.\d+(-rc\d+)?(\+k3s\d+)?)?$/, 'a version such as v1.34.3, v1.34 or stable')(version)}`;
});

/** A token can have any format that is valid in an HTTP header. */
export const token: Parser<string> = (value) => {
  if (/^(export )?[A-Z0-9_]+_TOKEN=/.test(value))
    throw new InvalidValue("must be the token alone, without a variable's name");
  if (/^["']|["']$/.test(value)) throw new InvalidValue('has a quote at only one end, so part of it may be missing');
  return matching(/^[\x21-\x7e]+$/, 'one word of printable ASCII, with no space inside')(value);
};
