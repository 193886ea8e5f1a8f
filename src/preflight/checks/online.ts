import { fail, pass, skip, warn } from '../../engine/findings.ts';
import { type Check, count, isFirstServer } from '../check.ts';

const NOT_ASKED = 'is tested only with --online.';
const MINUTE_MS = 60_000;
/** Past this, other machines refuse this one's tokens and new certificates. */
const CLOCK_LIMIT_MS = 5 * MINUTE_MS;

function span(ms: number): string {
  const minutes = Math.round(ms / MINUTE_MS);
  if (minutes < 120) return count(minutes, 'minute');
  return minutes < 48 * 60 ? count(Math.round(minutes / 60), 'hour') : count(Math.round(minutes / 1440), 'day');
}

export const clock: Check = ({ facts, settings, probes }) => {
  const id = 'host.clock';
  if (!settings.online) return skip(id, `The clock ${NOT_ASKED}`);
  // One server that agrees is enough: the other's clock is then the wrong one.
  const [nearest] = [probes.downloads, probes.api]
    .flatMap((each) => (each?.clockAheadMs === undefined ? [] : [{ host: each.host, aheadMs: each.clockAheadMs }]))
    .sort((a, b) => Math.abs(a.aheadMs) - Math.abs(b.aheadMs));
  if (!nearest) return skip(id, 'No server told the time.');
  const { host, aheadMs } = nearest;
  const gapMs = Math.abs(aheadMs);
  if (gapMs < MINUTE_MS) return pass(id, `The clock agrees with ${host}.`);
  const fix = facts.container
    ? "Ask the owner of this container's host to set its clock."
    : facts.init === 'systemd'
      ? 'Run `sudo timedatectl set-ntp true`, and wait until `timedatectl` says that it is synchronized.'
      : 'Set the clock, and turn on time synchronization.';
  const message = `The clock is ${span(gapMs)} ${aheadMs > 0 ? 'ahead of' : 'behind'} ${host}, so certificates made now would carry the wrong dates.`;
  return (gapMs < CLOCK_LIMIT_MS ? warn : fail)(id, message, fix);
};

export const downloads: Check = ({ probes: { downloads }, present }) => {
  const id = 'online.downloads';
  if (!downloads) return skip(id, `The way to the downloads ${NOT_ASKED}`);
  const { host, failure, hasCache } = downloads;
  if (!failure) return pass(id, `${host} answers.`);
  // What is installed or cached may be all that is needed.
  return (present || hasCache ? warn : fail)(id, failure.message, failure.fix);
};

export const agentLink: Check = ({ role, settings, probes: { api } }) => {
  const id = 'online.agent';
  if (!settings.agent || !isFirstServer({ role, settings })) return undefined;
  if (!api) return skip(id, `The agent's way out ${NOT_ASKED}`);
  if (api.failure) return warn(id, `The agent may not be able to register. ${api.failure.message}`, api.failure.fix);
  if (api.direct !== false) return pass(id, `${api.host} answers.`);
  return warn(
    id,
    `${api.host} can be reached only through the proxy, which the agent's link ignores, so it will not connect.`,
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
    `${message} The agent's link ignores it, and needs a direct way out.`,
    'Test that with `slipway check --online`.',
  );
};
