import { PINNED } from '../../download/versions.ts';
import type { Settings } from '../../settings/table.ts';

/** The vendor's release that the chart comes from: `v0.0.238`, or `latest`. */
export function releaseOf({ agentRelease }: Settings): string {
  return agentRelease ?? PINNED.agent;
}
