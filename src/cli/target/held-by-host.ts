import { VERSION_SETTINGS } from '../../distros/complete.ts';
import { MADE_CLUSTER } from '../../distros/distro.ts';
import { settingsInForce } from '../../distros/k3s/in-force.ts';
import { installedRole } from '../../distros/k3s/layout.ts';
import { keyOf } from '../../distros/records.ts';
import { usageError } from '../../engine/errors.ts';
import type { Receipt } from '../../engine/receipt.ts';
import { withoutUnset } from '../../engine/values.ts';
import { type KeptSet, readKept } from '../../kept-data/kept-store.ts';
import type { Overrides } from '../../settings/overrides.ts';
import { nameOf } from '../../settings/setting.ts';
import type { DistroType } from '../../settings/table/cluster.ts';
import { SETTINGS } from '../../settings/table.ts';
import type { Session } from '../session.ts';

/** Changing one of these under a k3s that has data would orphan the node, its pods or the data. */
const FIXED_FOR_LIFE = ['dataDir', 'nodeName', 'podCidr', 'serviceCidr'] as const;

export interface HeldByHost {
  /** What was given, with the distribution's own version variable taken as the version. */
  given: Overrides;
  before: Overrides;
  /** Data that an uninstall kept, and the settings that come back with it. */
  kept?: { set: KeptSet; settings: Overrides };
}

/** The settings that this host holds for a cluster: its receipt's, and over them those that k3s runs with. */
export async function heldByHost(session: Session, type: DistroType, receipt: Receipt): Promise<HeldByHost> {
  const version = session.overrides.kubernetesVersion ?? session.overrides[VERSION_SETTINGS[type]];
  const given = { ...session.overrides, ...(version && { kubernetesVersion: version }) };
  const set = await readKept(keyOf(receipt.cluster));
  const kept = set && { set, settings: given.fresh ? {} : settingsToResume(set) };
  if (type !== 'k3s') return { given, before: receipt.settings, kept };

  const live = withoutUnset(await settingsInForce(session.signal));
  for (const key of installedRole() ? FIXED_FOR_LIFE : []) {
    if (!given[key] || !live[key] || given[key] === live[key]) continue;
    throw usageError(
      'bad-setting',
      `--${nameOf(key, SETTINGS[key])} is ${given[key]}, but k3s on this host was set up with ${live[key]}, and that cannot change.`,
      'Leave it out; or run `slipway uninstall --keep-data --uninstall-k3s` and install again with it.',
    );
  }
  const dataDir = receipt.find(MADE_CLUSTER, 'k3s')?.details?.dataDir as string | undefined;
  return {
    given,
    before: { ...receipt.settings, ...(dataDir && { dataDir }), ...live },
    kept,
  };
}

/** The host may have another name and address by now. A worker keeps its name, to which its volumes are tied. */
function settingsToResume({ settings, cluster }: KeptSet): Overrides {
  const {
    nodeName,
    nodeIp: _address,
    kubernetesVersion: _version,
    server: _server,
    ...lasting
  } = settings as Overrides;
  return cluster.role === 'worker' ? { ...lasting, nodeName } : lasting;
}
