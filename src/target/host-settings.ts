import { VERSION_SETTINGS } from '../distros/complete.ts';
import { MADE_CLUSTER } from '../distros/distro.ts';
import { settingsInForce } from '../distros/k3s/in-force.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { keyOf } from '../distros/records.ts';
import type { Caller } from '../engine/caller.ts';
import { usageError } from '../engine/errors.ts';
import type { Receipt } from '../engine/receipt.ts';
import { withoutUnset } from '../engine/values.ts';
import { type KeptSet, readKept } from '../kept-data/kept-store.ts';
import { type Overrides, resolveSettings } from '../settings/resolve.ts';
import { nameOf } from '../settings/setting.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';

/** Changing one of these under a k3s that has data would orphan the node, its pods or the data. */
const FIXED_FOR_LIFE = ['dataDir', 'nodeName', 'podCidr', 'serviceCidr'] as const;

/** What this host holds for one cluster. */
export interface HostSettings {
  /** With the distribution's own version variable taken as the version. */
  overrides: Overrides;
  /** The receipt's, and over them those that k3s runs with. */
  previous: Overrides;
  /** Data that an uninstall kept. */
  kept?: KeptSet;
}

export async function readHostSettings(caller: Caller, type: DistroType, receipt: Receipt): Promise<HostSettings> {
  const version = caller.overrides.kubernetesVersion ?? caller.overrides[VERSION_SETTINGS[type]];
  const overrides = { ...caller.overrides, ...(version && { kubernetesVersion: version }) };
  const kept = await readKept(keyOf(receipt.cluster));
  if (type !== 'k3s') return { overrides, previous: receipt.settings, kept };

  const live = withoutUnset(await settingsInForce(caller.signal));
  for (const key of installedRole() ? FIXED_FOR_LIFE : []) {
    if (!overrides[key] || !live[key] || overrides[key] === live[key]) continue;
    throw usageError(
      'bad-setting',
      `--${nameOf(key, SETTINGS[key])} is ${overrides[key]}, but k3s on this host was set up with ${live[key]}, and that cannot change.`,
      'Leave it out; or run `slipway uninstall --keep-data --uninstall-k3s` and install again with it.',
    );
  }
  const dataDir = receipt.find(MADE_CLUSTER, 'k3s')?.details?.dataDir as string | undefined;
  return { overrides, previous: { ...receipt.settings, ...(dataDir && { dataDir }), ...live }, kept };
}

/** The settings that come back with kept data, under those that the host holds. */
export function rememberedOnHost({ overrides, previous, kept }: HostSettings): Overrides {
  if (!kept || overrides.fresh) return previous;
  // The host may have another name and address by now. A worker keeps its name, to which its volumes are tied.
  const {
    nodeName,
    nodeIp: _ip,
    kubernetesVersion: _version,
    server: _server,
    ...lasting
  } = kept.settings as Overrides;
  return { ...lasting, ...(kept.cluster.role === 'worker' && { nodeName }), ...previous };
}

/** The overrides, over the cluster's own settings, over the host's, over the defaults. */
export function layerSettings(onHost: HostSettings, inCluster: Overrides = {}): Settings {
  return resolveSettings(onHost.overrides, { ...rememberedOnHost(onHost), ...inCluster });
}
