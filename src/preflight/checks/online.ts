import { fail, pass, skip, warn } from '../../engine/findings.ts';
import { type Check, isFirstServer } from '../check.ts';
import { clockGap } from '../clock.ts';

const NOT_ASKED = 'is tested only with --online.';

export const clock: Check = ({ facts, settings, probes }) => {
  const id = 'host.clock';
  if (!settings.online) return skip(id, `The clock ${NOT_ASKED}`);
  // One server that agrees is enough: the other's clock is then the wrong one.
  const [nearest] = [probes.downloads, probes.api]
    .flatMap((each) => (each?.clockAheadMs === undefined ? [] : [{ host: each.host, aheadMs: each.clockAheadMs }]))
    .sort((a, b) => Math.abs(a.aheadMs) - Math.abs(b.aheadMs));
  if (!nearest) return skip(id, 'No server told the time.');
  const { host, aheadMs } = nearest;
  const gap = clockGap(aheadMs);
  if (!gap) return pass(id, `The clock agrees with ${host}.`);
  const fix = facts.container
    ? "Ask the owner of this container's host to set its clock."
    : facts.init === 'systemd'
      ? 'Run `sudo timedatectl set-ntp true`, and wait until `timedatectl` says that it is synchronized.'
      : 'Set the clock, and turn on time synchronization.';
  const message = `The clock is ${gap.words} ${host}, so certificates made now would carry the wrong dates.`;
  return (gap.isTooWide ? fail : warn)(id, message, fix);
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
