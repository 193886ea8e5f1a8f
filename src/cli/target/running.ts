import { SlipwayError } from '../../engine/errors.ts';
import type { Target } from '../../target/target.ts';

/** For commands that work on the nodes themselves. */
export function requireRunning({ distro, site, state }: NonNullable<Target['local']>): void {
  if (state === 'running') return;
  const cluster = distro.type === 'k3s' ? 'k3s' : `The ${distro.type} cluster ${site.name}`;
  const [problem, remedy] = state === 'stopped' ? ['is not running', 'start'] : ['is not on this host', 'make'];
  throw new SlipwayError('cluster-not-running', `${cluster} ${problem}.`, {
    fix: `Run \`slipway install\` to ${remedy} it, then the same command.`,
  });
}
