import { readdir } from 'node:fs/promises';
import { httpRequest, mirrored } from '../../download/http.ts';
import { bareHost, portOf, proxyFor } from '../../download/proxy.ts';
import { withTimeout } from '../../engine/async.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { fail, pass, skip, warn } from '../../engine/findings.ts';
import { canConnect } from '../../host/connect.ts';
import { exec, which } from '../../host/exec.ts';
import { cacheDirectory } from '../../host/paths.ts';
import { parseSetting } from '../../settings/resolve.ts';
import type { Settings } from '../../settings/table.ts';
import { type Check, type Contact, count, isFirstServer, type Probes, type Subject } from '../check.ts';
import { findWildcard } from './names.ts';
import { needsContainerPolicy } from './platform.ts';

const NOT_ASKED = 'is tested only with --online.';

export const clock: Check = ({ facts, settings, probes }) => {
  const id = 'host.clock';
  if (!settings.online) return skip(id, `The clock ${NOT_ASKED}`);
  // One server that agrees is enough, because then the other server's clock is wrong.
  const [nearest] = [probes.downloads, probes.api]
    .flatMap((each) => (each?.clockAheadMs === undefined ? [] : [{ host: each.host, aheadMs: each.clockAheadMs }]))
    .sort((a, b) => Math.abs(a.aheadMs) - Math.abs(b.aheadMs));
  if (!nearest) return skip(id, 'No server reported its time.');
  const { host, aheadMs } = nearest;
  const gap = clockGap(aheadMs);
  if (!gap) return pass(id, `The clock agrees with ${host}.`);
  const fix = facts.container
    ? "Ask the owner of this container's host to set its clock."
    : facts.init === 'systemd'
      ? 'Run `sudo timedatectl set-ntp true`, and wait until `timedatectl` says that it is synchronized.'
      : 'Set the clock, and turn on time synchronization.';
  const message = `The clock is ${gap.words} ${host}, so certificates issued now would have the wrong dates.`;
  return (gap.isTooWide ? fail : warn)(id, message, fix);
};

export const downloads: Check = ({ probes: { downloads }, present }) => {
  const id = 'online.downloads';
  if (!downloads) return skip(id, `Access to the download server ${NOT_ASKED}`);
  const { host, failure, hasCache } = downloads;
  if (!failure) return pass(id, `${host} is reachable.`);
  // What is installed or cached may be all that is needed.
  return (present || hasCache ? warn : fail)(id, failure.message, failure.fix);
};

export const agentConnectivity: Check = ({ role, settings, probes: { api } }) => {
  const id = 'online.agent';
  if (!settings.agent || !isFirstServer({ role, settings })) return undefined;
  if (!api) return skip(id, `The agent's outbound connectivity ${NOT_ASKED}`);
  if (api.failure) return warn(id, `The agent may not be able to register. ${api.failure.message}`, api.failure.fix);
  if (api.direct !== false) return pass(id, `${api.host} is reachable.`);
  return warn(
    id,
    `${api.host} can be reached only through the proxy, which the agent does not use for its connection to PipeOps, so it will not connect.`,
    `Let this host reach ${api.host}, and PipeOps' gateway, directly.`,
  );
};

export const proxy: Check = ({ type, role, facts: { network }, settings, probes }) => {
  if (!network.proxy) return undefined;
  const exempt = type === 'k3s' ? ' The node, pod and service addresses are added to NO_PROXY for k3s.' : '';
  const message = `Downloads go through the proxy ${network.proxy}.${exempt}`;
  if (probes.api || !settings.agent || !isFirstServer({ role, settings })) return pass('network.proxy', message);
  return warn(
    'network.proxy',
    `${message} The agent's connection to PipeOps ignores the proxy, and needs direct outbound connectivity.`,
    'Test that with `slipway check --online`.',
  );
};

const ANSWER_MS = 10_000;
const DIRECT_MS = 4_000;
const PACKAGES_MS = 60_000;

export async function probe(subject: Subject, signal: AbortSignal): Promise<Probes> {
  const { settings } = subject;
  if (!settings.online) return {};
  const [downloads, cached, api, containerPolicyAvailable, wildcardDomain] = await Promise.all([
    contact(mirrored('https://github.com/', settings), settings, signal),
    readdir(cacheDirectory()).catch(() => []),
    settings.agent && isFirstServer(subject) ? contactApi(settings, signal) : undefined,
    needsContainerPolicy(subject) ? isAvailable('container-selinux', signal) : undefined,
    subject.type === 'k3s' ? findWildcard(subject.facts.names?.search ?? []) : undefined,
  ]);
  signal.throwIfAborted();
  return { downloads: { ...downloads, hasCache: cached.length > 0 }, api, containerPolicyAvailable, wildcardDomain };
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
      return { host, failure: { message: `${host} did not respond within ${ANSWER_MS / 1000} s.`, fix } };
    }
    const message = [error.message, error.evidence?.replaceAll('\n', '; ')].filter(Boolean).join(' ');
    const date = /expired|not.yet.valid/i.test(message) ? await unverifiedDate(url, deadline) : undefined;
    return { host, failure: { message, fix: error.fix }, clockAheadMs: aheadOf(date) };
  }
}

async function contactApi(settings: Settings, signal: AbortSignal): Promise<Contact> {
  // An agent that someone else deployed may have an address with no scheme.
  const url = new URL(parseSetting('apiUrl', settings.apiUrl, "The agent's API address"));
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

/**
 * A wrong clock makes every certificate appear invalid, so the date is read without TLS verification. No data is sent,
 * and the response is used only for the text of a finding.
 */
async function unverifiedDate(url: string, signal: AbortSignal): Promise<unknown> {
  if (proxyFor(new URL(url))) return undefined;
  const { Agent, request } = await import('undici/index.js');
  const dispatcher = new Agent({ connect: { rejectUnauthorized: false, timeout: DIRECT_MS } });
  const answer = await request(url, { method: 'HEAD', dispatcher, signal }).catch(() => undefined);
  await dispatcher.destroy();
  return answer?.headers.date;
}

/** Returns undefined if there is no supported package manager, or if it does not respond. */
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

const MINUTE_MS = 60_000;
/** With a larger clock skew, machines reject each other's tokens and new certificates. */
const LIMIT_MS = 5 * MINUTE_MS;

export const SET_EITHER_CLOCK =
  'On the host whose clock is wrong, run `sudo timedatectl set-ntp true` and wait until it is synchronized.';

interface ClockGap {
  isTooWide: boolean;
  /** For example, "10 minutes behind". */
  words: string;
}

/** Describes the skew between two clocks. Returns undefined if they agree. */
export function clockGap(aheadMs: number): ClockGap | undefined {
  const gapMs = Math.abs(aheadMs);
  if (!(gapMs >= MINUTE_MS)) return undefined;
  return { isTooWide: gapMs >= LIMIT_MS, words: `${span(gapMs)} ${aheadMs > 0 ? 'ahead of' : 'behind'}` };
}

function span(ms: number): string {
  const minutes = Math.round(ms / MINUTE_MS);
  if (minutes < 120) return count(minutes, 'minute');
  return minutes < 48 * 60 ? count(Math.round(minutes / 60), 'hour') : count(Math.round(minutes / 1440), 'day');
}
