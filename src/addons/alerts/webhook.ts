// The webhook URL is stored in one Secret. The Helm values contain only the path at which that Secret is mounted.

import { digestOf } from '../../kube/apply.ts';
import { type Kube, unlessForbidden } from '../../kube/client.ts';
import { decodeSecret, encodeSecret, isOurs, type KubeObject, named, OURS, SECRETS } from '../../kube/objects.ts';
import { DISCORD, secretWebhook } from '../../settings/table/alerts.ts';
import { KEEP } from '../monitoring/names.ts';

export const WEBHOOK_SECRET = 'slipway-alert-webhook';
export const URL_KEY = 'url';
const CA_KEY = 'ca.crt';

/** What each format is called in messages. */
export const WEBHOOK_FORMATS = {
  webhook: 'the webhook',
  slack: 'Slack',
  discord: 'Discord',
  mattermost: 'Mattermost',
  teams: 'Microsoft Teams',
} as const;
export type WebhookFormat = keyof typeof WEBHOOK_FORMATS;

/** The facts about the webhook that are safe to put in Helm values. */
export interface WebhookWiring {
  format: WebhookFormat;
  /** Changes when the Secret's content changes, but does not reveal that content. */
  revision: string;
  hasCa: boolean;
}

interface StoredWebhook extends WebhookWiring {
  url: string;
  ca?: string;
}

export function formatOf(address: string): WebhookFormat {
  const { hostname = '', pathname = '' } = URL.parse(address) ?? {};
  if (/(^|\.)slack(-gov)?\.com$/.test(hostname) || /^\/services\/T\w+\/B\w+\/\w+$/.test(pathname)) return 'slack';
  if (DISCORD.test(hostname)) return 'discord';
  if (/\.(logic\.azure|api\.powerplatform)\.com$/.test(hostname)) return 'teams';
  return /\/hooks\/[a-z\d]{26}$/.test(pathname) ? 'mattermost' : 'webhook';
}

export const webhookSecret = (namespace: string): KubeObject => named(SECRETS, WEBHOOK_SECRET, namespace);

export async function readWebhook(kube: Kube, namespace: string): Promise<StoredWebhook | undefined> {
  const stored = await unlessForbidden(kube.get(SECRETS, WEBHOOK_SECRET, namespace));
  const { [URL_KEY]: text, [CA_KEY]: ca } = decodeSecret(stored);
  if (!stored || !isOurs(stored) || !text) return undefined;
  const url = secretWebhook(text.trim());
  // The digest includes the Secret's UID, so it cannot be used to guess the URL.
  return { url, ca, format: formatOf(url), hasCa: !!ca, revision: digestOf([stored.metadata.uid, url, ca]) };
}

export async function storeWebhook(kube: Kube, namespace: string, url: string, ca?: string): Promise<void> {
  await kube.apply({
    ...SECRETS,
    metadata: { name: WEBHOOK_SECRET, namespace, labels: { ...OURS, ...KEEP } },
    data: encodeSecret({ [URL_KEY]: url, ...(ca && { [CA_KEY]: ca }) }),
  });
}

/**
 * Masks the webhook in Alertmanager's log, where network errors name the webhook's host. The global redactor cannot
 * mask that host, since it may be one of the cluster's own hosts.
 */
export function withoutWebhook(text: string, address: string | undefined): string {
  const { host = '', hostname = '', pathname = '' } = URL.parse(address ?? '') ?? {};
  const parts = [address ?? '', pathname, host, hostname].filter((part) => part.length > 1);
  // Only whole words are masked, since a Service's name or a path may be part of an ordinary word.
  const masked = (rest: string, part: string): string =>
    rest.replace(new RegExp(`(?<![\\w-])${part.replace(/[^\w]/g, '\\$&')}(?![\\w-])`, 'g'), '[redacted]');
  return parts.reduce(masked, text);
}
