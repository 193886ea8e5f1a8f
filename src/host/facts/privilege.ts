import type { Machine } from './machine.ts';
import type { HostFacts } from './types.ts';

const ADMIN_GROUP = /^(?:sudo|wheel|admin):[^:]*:(\d+):/gm;

/** Never prompts. */
export async function readPrivilege(machine: Machine): Promise<HostFacts['privilege']> {
  if (machine.isRoot) return 'root';
  if (!machine.has('sudo')) return 'none';
  const adminGroups = [...(machine.read('/etc/group') ?? '').matchAll(ADMIN_GROUP)].map(([, gid]) => Number(gid));
  if (adminGroups.some((gid) => machine.groups.includes(gid))) return 'sudo';
  // Unlike running a command, -v turns away a user without rights before it would ask for a password.
  const answer = await machine.run(['sudo', '-n', '-v'], 10_000);
  return answer?.code === 0 || /(password|authentication) is required/.test(answer?.stderr ?? '') ? 'sudo' : 'none';
}
