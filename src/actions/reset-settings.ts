// Works out what --reset-settings resets in this run, what it cannot reset, and what needs confirmation.

import { isDeepStrictEqual } from 'node:util';
import { isAskedFor } from '../addons/addon.ts';
import { ADDONS } from '../addons/plan.ts';
import { rememberedValues } from '../addons/users-values.ts';
import { HOST_CONFIG } from '../agent/runtimes/runtime.ts';
import type { Caller } from '../engine/caller.ts';
import { NOTHING_CHANGED, SlipwayError } from '../engine/errors.ts';
import { exists } from '../host/files.ts';
import { isResettable, NEVER_RESET } from '../settings/reset.ts';
import type { Overrides } from '../settings/resolve.ts';
import { defaultOf, nameOf } from '../settings/setting.ts';
import { NO_VALUES } from '../settings/table/monitoring.ts';
import { keysOf, SETTINGS, type SettingKey, type Settings } from '../settings/table.ts';
import { type Target, withSettings } from '../target/target.ts';
import type { Consent, Text } from './action.ts';

/** Applies the resets for which it is not enough to delete a saved setting. */
export async function withResetAddons({ overrides, signal }: Caller, target: Target): Promise<Target> {
  const { cluster, settings, previous, apiReachable } = target;
  if (!settings.resetSettings) return target;
  const changes: Overrides = { componentValues: [...settings.componentValues] };
  for (const addon of ADDONS) {
    const { name, setting } = addon;
    if (!isAskedFor(addon, settings, cluster.capabilities)) {
      // Only an explicit "off" removes an add-on.
      if (previous[setting] !== undefined) changes[setting] = false;
    } else if (apiReachable && !settings.componentValues.some((entry) => entry.startsWith(`${name}=`))) {
      const values = await rememberedValues(await cluster.kube(signal), { name, namespace: addon.namespace(settings) });
      if (Object.keys(values).length > 0) changes.componentValues?.push(`${name}=${NO_VALUES}`);
    }
  }
  // The cluster must not get a second agent in addition to the agent on this host.
  if (overrides.agent === undefined && previous.agent === false && (await exists(HOST_CONFIG))) changes.agent = false;
  return withSettings(target, changes);
}

const removal = (what: string) => (value: unknown) => value === false && `${what} is removed`;

/** `cluster` is not set for a join, or for an agent that runs on the host. */
type Reset = { settings: Settings; previous: Overrides; cluster?: Target['cluster'] };

/** What is lost, or can break, when a setting is reset to this value. */
const RISKS: Partial<Record<SettingKey, (value: unknown, reset: Reset) => string | false>> = {
  apiUrl: (url) => `the agent sends its token to ${url}`,
  distroConfig: () => "k3s restarts without that file's options",
  publicAddress: () => 'k3s restarts without that address, and clients that use it may be refused',
  nodeExternalIp: () => 'k3s restarts without that address, and nodes in other networks may not reach this one',
  registryMirror: () => 'images are pulled without that mirror, and a k3s on this host restarts',
  caFile: () => 'that CA is no longer trusted, and a k3s on this host restarts',
  autoRenew: (_, { previous, cluster }) =>
    !!previous.autoRenew && cluster?.capabilities.ours === false && "k3s's certificates are no longer renewed",
  monitoring: removal('monitoring'),
  monitoringNamespace: () => 'monitoring moves, and starts with empty volumes',
  monitoringPersistence: () => 'monitoring starts with empty volumes',
  ingress: removal('the ingress controller'),
  metricsServer: removal('metrics-server'),
  vpa: removal('the Vertical Pod Autoscaler'),
  certManager: removal('cert-manager'),
  alertWebhook: () => 'alerts are no longer sent',
  acmeEmail: () => 'the ClusterIssuer is removed, and its certificates are no longer renewed',
};

interface ResetReview {
  overview?: Text;
  consent?: Consent;
  json?: { reset: string[] };
}

/** `keys` are the settings that the command reads. */
export function reviewReset(
  { overrides, warn }: Pick<Caller, 'overrides' | 'warn'>,
  subject: Reset,
  keys: SettingKey[] = keysOf(SETTINGS),
): ResetReview {
  if (!overrides.resetSettings) return {};
  const { settings, previous } = subject;
  const name = (key: SettingKey): string => nameOf(key, SETTINGS[key]);
  const omitted = keys.filter((key) => overrides[key] === undefined && previous[key] !== undefined);
  for (const key of omitted.filter((each) => NEVER_RESET[each] && previous[each] !== defaultOf(SETTINGS[each])))
    warn(
      `setting.${name(key)}`,
      `${name(key)} is not in the config file, but it remains ${previous[key]}. ${NEVER_RESET[key]}`,
    );

  const changed = omitted.filter((key) => isResettable(key) && !isDeepStrictEqual(previous[key], settings[key]));
  const forgotten = settings.componentValues.filter((entry) => !overrides.componentValues?.includes(entry));
  const reset = [...changed.map(name), ...(forgotten.length > 0 ? [name('componentValues')] : [])];
  const risks = [
    ...changed.flatMap((key) => {
      const risk = RISKS[key]?.(settings[key], subject);
      return risk ? `${name(key)}: ${risk}` : [];
    }),
    ...forgotten.map((entry) => `component-values: your Helm values for ${entry.split('=')[0]} are deleted`),
  ];
  const refusal = new SlipwayError(
    'not-confirmed',
    `There is no terminal to ask for confirmation. ${NOTHING_CHANGED}`,
    {
      evidence: risks.join('\n'),
      fix: 'Add those settings to the config file, or run the same command with --yes.',
    },
  );
  const heading = `These settings are not in ${overrides.config}, and return to their defaults: ${reset.join(', ')}.`;
  return {
    json: { reset },
    overview: reset.length > 0 && [heading, ...risks.map((risk) => `  - ${risk}`)].join('\n'),
    consent: risks.length > 0 ? { question: 'Reset them?', destructive: true, refusal } : undefined,
  };
}
