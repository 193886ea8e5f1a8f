import { readdir } from 'node:fs/promises';
import { httpRequest, mirrored } from '../download/http.ts';
import { bareHost, portOf, proxyFor } from '../download/proxy.ts';
import { withTimeout } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import { canConnect } from '../host/connect.ts';
import { exec, which } from '../host/exec.ts';
import { cacheFolder } from '../host/paths.ts';
import type { Settings } from '../settings/table.ts';
import { type Contact, isFirstServer, type Probes, type Subject } from './check.ts';
import { needsContainerPolicy } from './checks/selinux.ts';

const ANSWER_MS = 10_000;
const DIRECT_MS = 4_000;
const PACKAGES_MS = 60_000;

export async function probe(subject: Subject, signal: AbortSignal): Promise<Probes> {
  const { settings } = subject;
  if (!settings.online) return {};
  const [downloads, cached, api, containerPolicyAvailable] = await Promise.all([
    contact(mirrored('https://github.com/', settings), settings, signal),
    readdir(cacheFolder()).catch(() => []),
    settings.agent && isFirstServer(subject) ? contactApi(settings, signal) : undefined,
    needsContainerPolicy(subject) ? isAvailable('container-selinux', signal) : undefined,
  ]);
  signal.throwIfAborted();
  return { downloads: { ...downloads, hasCache: cached.length > 0 }, api, containerPolicyAvailable };
}

async function contact(url: string, settings: Settings, signal: AbortSignal): Promise<Contact> {
  const { host } = new URL(url);
  const deadline = withTimeout(ANSWER_MS, signal);
  try {
    const { headers } = await httpRequest(url, { method: 'HEAD', follow: false }, settings, deadline);
    return { host, clockAheadMs: aheadOf(headers.date) };
  } catch (error) {
    if (!(error instanceof SlipwayError)) {
      const fix = 'Check the route and any firewall on the way, or set HTTPS_PROXY.';
      return { host, failure: { message: `${host} did not answer within ${ANSWER_MS / 1000} s.`, fix } };
    }
    const message = [error.message, error.evidence?.replaceAll('\n', '; ')].filter(Boolean).join(' ');
    const date = /expired|not.yet.valid/i.test(message) ? await unverifiedDate(url, deadline) : undefined;
    return { host, failure: { message, fix: error.fix }, clockAheadMs: aheadOf(date) };
  }
}

async function contactApi(settings: Settings, signal: AbortSignal): Promise<Contact> {
  const url = new URL(settings.apiUrl);
  const [answer, direct] = await Promise.all([
    contact(url.href, settings, signal),
    proxyFor(url)
      ? canConnect({ host: bareHost(url.hostname), port: portOf(url) }, withTimeout(DIRECT_MS, signal))
      : undefined,
  ]);
  return { ...answer, direct };
}

function aheadOf(date: unknown): number | undefined {
  const theirs = Date.parse(String(date));
  return Number.isNaN(theirs) ? undefined : Date.now() - theirs;
}

/** A wrong clock makes every certificate look invalid. Nothing is sent, and the answer only words a finding. */
async function unverifiedDate(url: string, signal: AbortSignal): Promise<unknown> {
  if (proxyFor(new URL(url))) return undefined;
  const { Agent, request } = await import('undici/index.js');
  const dispatcher = new Agent({ connect: { rejectUnauthorized: false, timeout: DIRECT_MS } });
  const answer = await request(url, { method: 'HEAD', dispatcher, signal }).catch(() => undefined);
  await dispatcher.destroy();
  return answer?.headers.date;
}

/** Undefined where there is no package manager to ask, or it does not answer. */
async function isAvailable(name: string, signal: AbortSignal): Promise<boolean | undefined> {
  const query = [
    ['dnf', '-q', 'list', name],
    ['yum', '-q', 'list', name],
    ['zypper', '-n', '-q', 'search', '-x', name],
  ].find(([program = '']) => which(program));
  if (!query) return undefined;
  return exec(query, { signal: withTimeout(PACKAGES_MS, signal) }).then(
    ({ code }) => code === 0,
    () => undefined,
  );
}
