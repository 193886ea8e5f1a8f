// Finds reasons to postpone the restart that renews k3s's certificates.

import { stat } from 'node:fs/promises';
import { NOTHING_CHANGED, SlipwayError } from '../../../engine/errors.ts';
import { listed } from '../../../preflight/check.ts';
import { CLUSTER_STARTED, type LocalCluster } from '../../distro.ts';
import { k3sQuirks } from '../config.ts';
import { configuredTokens, optionsInForce } from '../in-force.ts';
import { askAsKubelet } from '../join/membership.ts';
import { reach } from '../join/reach.ts';
import { parseJoinToken } from '../join/token.ts';
import { binary, DROP_IN, type Role, serviceName } from '../layout.ts';
import { checkOptions } from '../option-checks.ts';
import { isOurK3s } from '../ownership.ts';
import { serviceState } from '../service.ts';
import { unappliedFiles } from '../unapplied.ts';
import { daysLeft } from './dates.ts';

/** In these last days, the expiry is a greater risk than the restart. */
const LAST_DAYS = 7;

export const isUrgent = (end: Date): boolean => daysLeft(end) <= LAST_DAYS;

export interface RenewalObstacle {
  /** A whole sentence. */
  reason: string;
  fix: string;
  /** The restart would fail, so it is not tried even in the last days. */
  isFinal?: boolean;
}

export function postponed({ reason, fix, isFinal }: RenewalObstacle): SlipwayError {
  const later = isFinal ? '' : ` In their last ${LAST_DAYS} days, k3s is restarted anyway.`;
  const message = `k3s was not restarted to renew its certificates. ${reason}${later} ${NOTHING_CHANGED}`;
  return new SlipwayError('renewal-postponed', message, { fix });
}

/** A restart would also apply every change that was made since k3s started. */
export async function unappliedChange(
  site: LocalCluster,
  role: Role,
  signal: AbortSignal,
): Promise<RenewalObstacle | undefined> {
  const [files, { startedAt }, program] = await Promise.all([
    unappliedFiles(signal),
    serviceState(role, signal),
    stat(binary()).catch(() => undefined),
  ]);
  const isReplaced = !!startedAt && !!program && program.mtimeMs > startedAt + 1_000 && program.mtimeMs < Date.now();
  const changed = [
    ...files,
    ...(isReplaced ? [binary()] : []),
    ...(site.receipt.isUnfinished(CLUSTER_STARTED) && !isReplaced ? [DROP_IN] : []),
  ];
  if (changed.length === 0) return undefined;

  const node = { role, ...k3sQuirks(site.facts, site.settings, role) };
  // The checks can fail because the --distro-config file no longer exists. That is ignored, as k3s does not read it.
  const checks = await checkOptions(site, node, { online: false, monitoring: false }, signal).catch(() => []);
  const fault = checks.find(({ level }) => level === 'fail');
  const reason = `${listed(changed)} changed after k3s started`;
  if (fault)
    return { reason: `${reason}, and k3s may not start now: ${fault.message}`, fix: fault.fix ?? '', isFinal: true };
  const again = role === 'worker' ? 'slipway join-worker' : 'slipway install';
  const command = (await isOurK3s(site)) && !isReplaced ? again : `sudo systemctl restart ${serviceName(role)}`;
  return {
    reason: `${reason}, and a restart would apply that change.`,
    fix: `Review the change, then run \`${command}\`, which applies it and renews the certificates.`,
  };
}

/**
 * Unlike a join command's token, k3s's own token never expires, so a worker can always get new certificates with it.
 */
export async function hasPermanentToken(): Promise<boolean> {
  try {
    const tokens = await configuredTokens(await optionsInForce());
    return tokens.some((token) => parseJoinToken(token).kind !== 'bootstrap');
  } catch {
    return false;
  }
}

/** A worker gets its certificates from a server, and runs no kubelet until it has them. */
export async function checkServerReachable(
  { settings }: LocalCluster,
  hasExpired: boolean,
  signal: AbortSignal,
): Promise<RenewalObstacle | undefined> {
  const isServed = hasExpired
    ? await reach(String(settings.server), signal).catch(() => signal.throwIfAborted())
    : (await askAsKubelet('worker', settings, `/api/v1/nodes/${settings.nodeName}`, signal))?.status === 200;
  if (isServed) return undefined;
  return {
    reason: 'No server responds for this Node, so the worker would get no new certificates.',
    fix: 'Run `slipway status` here, fix the errors that it reports, and run `slipway renew` again.',
    isFinal: true,
  };
}
