import type { HostFacts } from '../host/facts/types.ts';
import type { Probes } from '../preflight/probes.ts';
import type { Overrides } from '../settings/overrides.ts';

/** What Slipway on a host says of it. Plain data, from which the whole fleet is checked and planned in one place. */
export interface HostReport {
  slipway: string;
  facts: HostFacts;
  probes: Probes;
  /** The settings in force there, or else those that come back with kept data. */
  held: Overrides;
  /** Whether anything of a k3s, or of Slipway's record of one, is there. */
  hasK3s: boolean;
  /** The hash of the CA of the cluster that it belongs to, if it belongs to one. */
  cluster?: string;
  running: boolean;
  /** Whether an uninstall has kept data there for the next install. */
  hasKept: boolean;
}
