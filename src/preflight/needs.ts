import type { HostFacts } from '../host/facts/types.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';
import { type Check, judge } from './check.ts';
import { init, operatingSystem, privilege } from './checks/platform.ts';
import { cpus, diskSpace, memory } from './checks/resources.ts';
import { rootless, runtime } from './checks/runtime.ts';

/** The checks that rule a distribution out, since no fix or setting of Slipway's gets round them. */
const NEEDS: Check[] = [operatingSystem, init, privilege, runtime, rootless, cpus, memory, diskSpace];

/** A sentence for each thing that this host lacks for a distribution. */
export function unmetNeeds(type: DistroType, facts: HostFacts, settings: Settings): string[] {
  const present = type === 'k3s' && facts.k3sRole !== undefined;
  return judge(NEEDS, { type, facts, settings, role: 'server', present, monitoring: false, probes: {} })
    .filter(({ level }) => level === 'fail')
    .map(({ message }) => message);
}
