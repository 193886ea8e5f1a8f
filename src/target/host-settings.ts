import { VERSION_SETTINGS } from '../distros/complete.ts';
import { MADE_CLUSTER } from '../distros/distro.ts';
import { FIXED_SETTINGS } from '../distros/k3s/drop-in.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { isSameNetwork } from '../distros/k3s/network-options.ts';
import { settingsInForce } from '../distros/k3s/own-settings.ts';
import { keyOf } from '../distros/records.ts';
import type { Caller } from '../engine/caller.ts';
import { usageError } from '../engine/errors.ts';
import type { Receipt } from '../engine/receipt.ts';
import { type KeptSet, readKept } from '../kept-data/kept-store.ts';
import { type Overrides, resolveSettings } from '../settings/resolve.ts';
import { nameOf } from '../settings/setting.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';

/** The settings that this host has for one cluster. */
export interface HostSettings {
  /** If the distribution's own version variable is set, it is used as the Kubernetes version. */
  overrides: Overrides;
  /** The settings in the receipt. The settings that k3s runs with take precedence over them. */
  previous: Overrides;
  /** Data that an uninstall kept. */
  kept?: KeptSet;
}

export async function readHostSettings(caller: Caller, type: DistroType, receipt: Receipt): Promise<HostSettings> {
  const version = caller.overrides.kubernetesVersion ?? caller.overrides[VERSION_SETTINGS[type]];
  const overrides = { ...caller.overrides, ...(version && { kubernetesVersion: version }) };
  const kept = await readKept(keyOf(receipt.cluster));
  if (type !== 'k3s') return { overrides, previous: receipt.settings, kept };

  const dataDir = receipt.find(MADE_CLUSTER, 'k3s')?.details?.dataDir as string | undefined;
  const remembered = { ...receipt.settings, ...(dataDir && { dataDir }) };
  const given = layerSettings({ overrides, previous: remembered, kept });
  const {
    settings: live,
    nameOfNode,
    faults,
  } = await settingsInForce(receipt.cluster.role, { given, remembered }, caller.signal);
  // An invalid configuration file must not prevent the user from inspecting or removing k3s.
  const fault = faults.find(({ code }) => code === 'file-invalid');
  if (fault && ['install', 'upgrade', 'restore'].includes(caller.intent)) throw fault;
  if (overrides.nodeName) overrides.nodeName = nameOfNode(overrides.nodeName);
  for (const key of installedRole() ? FIXED_SETTINGS : []) {
    if (!overrides[key] || !live[key] || isSameNetwork(overrides[key], live[key])) continue;
    throw usageError(
      'bad-setting',
      `--${nameOf(key, SETTINGS[key])} is ${overrides[key]}, but k3s on this host was set up with ${live[key]}, and that cannot change.`,
      'Remove that flag. Or run `slipway uninstall --keep-data --uninstall-k3s`, and install again with the new value.',
    );
  }
  return { overrides, previous: { ...remembered, ...live }, kept };
}

/** Returns the host's settings, merged over the settings that were saved with kept data. */
export function rememberedOnHost({ overrides, previous, kept }: HostSettings): Overrides {
  if (!kept || overrides.fresh) return previous;
  // The host's name and address may have changed. A worker keeps its node name, because its volumes are bound to it.
  const {
    nodeName,
    nodeIp: _ip,
    kubernetesVersion: _version,
    server: _server,
    ...lasting
  } = kept.settings as Overrides;
  return { ...lasting, ...(kept.cluster.role === 'worker' && { nodeName }), ...previous };
}

/**
 * Merges the settings in this order of precedence: overrides, the cluster's settings, the host's settings, defaults.
 */
export function layerSettings(onHost: HostSettings, inCluster: Overrides = {}): Settings {
  return resolveSettings(onHost.overrides, { ...rememberedOnHost(onHost), ...inCluster });
}
