import type { Site } from '../../distros/distro.ts';
import { after, type Step } from '../../engine/step.ts';
import { thisArch } from '../../host/platform.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import type { Target } from '../../target/target.ts';
import { requireRoot } from '../elevate.ts';
import type { Session } from '../session.ts';

/** The part that --bundle adds to a command. */
export interface TakenBundle {
  /** Before the cluster's plan is made: fits its settings to what the bundle holds, or refuses. */
  fit(target: Target): Promise<void>;
  into(plan: Step[], site: Site | undefined): Step[];
}

const NONE: TakenBundle = { fit: async () => {}, into: (plan) => plan };

/** Verifies the bundle, if one was given, and puts its versions in the session. Call it before the target is chosen. */
export async function takeBundle(session: Session): Promise<TakenBundle> {
  const { bundle: path, dryRun } = session.settings;
  if (!path) return NONE;
  const [{ requireArch, verifyBundle }, { fitCluster, givenWith, requireK3s }, { withBundle }] = await Promise.all([
    import('../../bundle/open.ts'),
    import('../../bundle/fit.ts'),
    import('../../bundle/steps.ts'),
  ]);
  requireK3s(session.settings);
  // First, or gigabytes would be read twice.
  if (!dryRun && session.command !== 'check' && process.platform === 'linux')
    await requireRoot(session, 'k3s needs root');
  session.note(`Verifying ${path}`);
  const bundle = await verifyBundle(path, session.signal);
  requireArch(bundle, thisArch());

  const { k3sVersion } = session.overrides;
  if (k3sVersion && !bundle.k3s.startsWith(k3sVersion))
    session.warn(`K3S_VERSION is ${k3sVersion}, but the bundle's ${bundle.k3s} counts.`);
  session.overrides = givenWith(bundle, session.overrides);
  session.settings = resolveSettings(session.overrides);
  let checks: Step[] = [];
  return {
    async fit({ settings, local, cluster }) {
      await fitCluster(bundle, settings, { isNew: local?.state === 'absent', ours: cluster.capabilities.ours });
      checks = after(
        ['agent.verify'],
        (await import('../../bundle/agent-build.ts')).agentBuildSteps(bundle, cluster, settings),
      );
    },
    into: (plan, site) => (site ? withBundle([...plan, ...checks], path, bundle, site) : plan),
  };
}
