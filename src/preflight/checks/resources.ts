import { fail, pass, warn } from '../../engine/findings.ts';
import { type Check, count, nodesVm, type Situation, size } from '../check.ts';
import { MINIMUM, MONITORING, SERVER_MEMORY_MB } from '../minimums.ts';

/** What the nodes get: the runtime's VM where there is one, else this host. */
function available({ type, facts }: Situation): { cpus: number; memoryMb: number; holder: string; more: string } {
  const vm = nodesVm(type, facts);
  return {
    cpus: vm?.cpus ?? facts.cpus,
    memoryMb: vm?.memoryMb ?? facts.memoryMb,
    holder: vm ? `${vm.program}'s VM` : 'this host',
    more: vm ? `Give ${vm.program}'s VM more in its settings` : 'Give the host more',
  };
}

export const cpus: Check = (situation) => {
  const { type } = situation;
  const { cpus, holder, more } = available(situation);
  const least = MINIMUM[type].cpus;
  if (cpus >= least) return pass('host.cpus', `${count(cpus, 'CPU')}.`);
  return fail('host.cpus', `${type} needs ${least} CPUs, and ${holder} has ${cpus}.`, `${more}, or use k3s or k3d.`);
};

export const memory: Check = (situation) => {
  const id = 'host.memory';
  const { type, role, monitoring } = situation;
  const { memoryMb, holder, more } = available(situation);
  const least = MINIMUM[type].memoryMb;
  if (memoryMb < least) {
    return fail(id, `${type} needs ${size(least)} of memory, and ${holder} has ${size(memoryMb)}.`, `${more}.`);
  }
  const advised = role === 'worker' ? least : SERVER_MEMORY_MB + (monitoring ? MONITORING.memoryMb : 0);
  if (memoryMb >= advised) return pass(id, `${size(memoryMb)} of memory.`);
  return warn(
    id,
    `${size(memoryMb)} of memory is tight: a server${monitoring ? ' with monitoring' : ''} should have ${size(advised)}.`,
    monitoring ? `${more}, or use --no-monitoring.` : `${more}.`,
  );
};
