import { secret } from '../../engine/redact.ts';
import { dnsName, InvalidValue, type Parser } from '../parsers.ts';
import type { Setting } from '../setting.ts';

/** In place of an address, it removes the webhook. */
export const NO_WEBHOOK = 'none';

export const DISCORD = /(^|\.)discord(app)?\.com$/;

/** Masking a plain word, such as `services`, would garble other output and hide nothing. */
const PLAIN_WORD = /^[/?]?[a-z-]{0,15}\/?$/;

/** Marks a webhook's address as secret, and each part of it that a server may echo in an error page. */
export function secretWebhook(address: string): string {
  const { pathname = '', search = '', password = '', searchParams } = URL.parse(address) ?? {};
  const parts = [pathname + search, pathname, search, ...pathname.split('/'), ...(searchParams?.values() ?? [])];
  for (const part of parts) if (!PLAIN_WORD.test(part)) secret(part);
  secret(password);
  return secret(address);
}

const webhookAddress: Parser<string> = (value) => {
  if (/^(none|off)$/i.test(value)) return NO_WEBHOOK;
  if (/^(export )?\w+=/.test(value)) throw new InvalidValue("must be the address alone, without a variable's name");
  if (/[\s\p{Cc}\p{Cf}]/u.test(value)) throw new InvalidValue('must be one address on one line, with no space inside');
  if (/^["'<]|["'>]$/.test(value)) throw new InvalidValue('has a stray quote or angle bracket at one end');
  const parsed = /^https?:\/\/[^/]/i.test(value) && URL.parse(value);
  if (!parsed) throw new InvalidValue('must be a whole address that begins with https:// or http://');
  // Alertmanager reads the address as a template, and its parser is stricter than a browser's.
  if (value.includes('{{')) throw new InvalidValue('has a {{ placeholder }} that was not filled in');
  if (/%(?![\da-f]{2})/i.test(parsed.username + parsed.password + parsed.pathname))
    throw new InvalidValue('has a % that must be written as %25');
  parsed.hash = '';
  // The operator refuses Alertmanager's own way to read Discord's address from a file, so Discord gets Slack's format.
  if (DISCORD.test(parsed.hostname)) parsed.pathname = parsed.pathname.replace(/(\/slack)?\/?$/, '/slack');
  return secretWebhook(parsed.href);
};

const emailAddress: Parser<string> = (value) => {
  const [, user, domain] = /^(?:mailto:)?([\w.!#$%&'*+/=?^`{|}~-]{1,64})@([^@]+\.[^@]+)$/i.exec(value) ?? [];
  const refusal = new InvalidValue('must be one email address, such as ops@your-company.com');
  if (!domain) throw refusal;
  try {
    return `${user}@${dnsName(domain)}`;
  } catch {
    throw refusal;
  }
};

export const LETS_ENCRYPT = {
  production: 'https://acme-v02.api.letsencrypt.org/directory',
  staging: 'https://acme-staging-v02.api.letsencrypt.org/directory',
} as const;

const acmeDirectory: Parser<string> = (value) => {
  const known = Object.entries(LETS_ENCRYPT).find(([name]) => name === value.toLowerCase());
  if (known) return known[1];
  const parsed = /^https:\/\/[^/\s]\S*$/i.test(value) && URL.parse(value);
  if (!parsed) throw new InvalidValue('must be staging, production, or the https:// address of an ACME directory');
  if (parsed.username || parsed.password) throw new InvalidValue('must not hold a user name or password');
  return parsed.href;
};

export const ALERT_SETTINGS = {
  alertWebhook: {
    help: 'A file that holds the address to which alerts go: Slack, Discord, Mattermost, Teams or any webhook',
    parser: webhookAddress,
    flag: 'alert-webhook-file',
    value: 'file',
    variables: ['SLIPWAY_ALERT_WEBHOOK'],
    otherwise: 'The one in the cluster',
    secret: true,
    inSecret: true,
  },
  acmeEmail: {
    help: "Make the ClusterIssuer letsencrypt, with this address as its account's contact",
    parser: emailAddress,
    value: 'email',
    variables: ['SLIPWAY_ACME_EMAIL'],
    remember: 'cluster',
  },
  acmeServer: {
    help: "The ClusterIssuer's ACME directory, or staging for Let's Encrypt's test service",
    parser: acmeDirectory,
    value: 'url',
    variables: ['SLIPWAY_ACME_SERVER'],
    otherwise: "Let's Encrypt",
    remember: 'cluster',
  },
} as const satisfies Record<string, Setting>;
