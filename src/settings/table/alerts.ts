import { secret } from '../../engine/redact.ts';
import { dnsName, InvalidValue, type Parser } from '../parsers.ts';
import type { Setting } from '../setting.ts';

/** Passing this value instead of a URL removes the webhook. */
export const NO_WEBHOOK = 'none';

export const DISCORD = /(^|\.)discord(app)?\.com$/;

/** Masking a common word, such as `services`, would damage other output and protect nothing. */
const PLAIN_WORD = /^[/?]?[a-z-]{0,15}\/?$/;

/** Registers a webhook URL as a secret, and also each part of it that a server may repeat in an error page. */
export function secretWebhook(address: string): string {
  const { pathname = '', search = '', password = '', searchParams } = URL.parse(address) ?? {};
  const parts = [pathname + search, pathname, search, ...pathname.split('/'), ...(searchParams?.values() ?? [])];
  for (const part of parts) if (!PLAIN_WORD.test(part)) secret(part);
  secret(password);
  return secret(address);
}

const webhookAddress: Parser<string> = (value) => {
  if (/^(none|off)$/i.test(value)) return NO_WEBHOOK;
  if (/^(export )?\w+=/.test(value)) throw new InvalidValue("must be the URL alone, without a variable's name");
  if (/[\s\p{Cc}\p{Cf}]/u.test(value)) throw new InvalidValue('must be one URL on one line, with no space inside');
  if (/^["'<]|["'>]$/.test(value)) throw new InvalidValue('has an unexpected quote or angle bracket at one end');
  const parsed = /^https?:\/\/[^/]/i.test(value) && URL.parse(value);
  if (!parsed) throw new InvalidValue('must be a full URL that begins with https:// or http://');
  // Alertmanager treats the URL as a template, and its URL parser is stricter than a browser's.
  if (value.includes('{{')) throw new InvalidValue('has a {{ placeholder }} that was not filled in');
  if (/%(?![\da-f]{2})/i.test(parsed.username + parsed.password + parsed.pathname))
    throw new InvalidValue('has a % that must be written as %25');
  parsed.hash = '';
  // The Prometheus operator rejects Alertmanager's option to read a Discord URL from a file, so Discord's
  // Slack-compatible endpoint is used.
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
  if (!parsed) throw new InvalidValue('must be staging, production, or the https:// URL of an ACME directory');
  if (parsed.username || parsed.password) throw new InvalidValue('must not contain a user name or password');
  return parsed.href;
};

export const ALERT_SETTINGS = {
  alertWebhook: {
    help: 'A file that contains the webhook URL for alerts: Slack, Discord, Mattermost, Teams or any webhook',
    parser: webhookAddress,
    flag: 'alert-webhook-file',
    value: 'file',
    variables: ['SLIPWAY_ALERT_WEBHOOK'],
    otherwise: 'The URL stored in the cluster',
    secret: true,
    inSecret: true,
  },
  acmeEmail: {
    help: 'Create the ClusterIssuer letsencrypt, with this email address as the ACME contact',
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
