import type { LocalCluster } from '../distros/distro.ts';
import { type Caller, withOverrides } from '../engine/caller.ts';
import type { Plan, Step } from '../engine/plan.ts';
import { thisArch } from '../host/platform.ts';
import { type Target, withSettings } from '../target/target.ts';

/** The part that --bundle adds to a command. */
export interface OpenBundle {
  /** Adjusts the target's settings to the contents of the bundle, or throws if that is not possible. */
  fit(target: Target): Promise<Target>;
  /** `unpack` must run before any download. `images` must run after k3s is configured and before it starts. */
  steps(site: LocalCluster): { unpack: Step; images: Step };
  verifyAgent(target: Target): Plan;
}

/** Verifies the bundle, if one was given, and adds its versions to the overrides. Call it before the target is chosen. */
export async function takeBundle(
  caller: Caller,
  { changes }: { changes: boolean },
): Promise<{ caller: Caller; bundle?: OpenBundle }> {
  const { bundle: path, dryRun, k3sVersion } = caller.settings;
  if (!path) return { caller };
  const [
    { requireArch, verifyBundle },
    { fitCluster, withBundleVersions, requireK3s },
    { agentBuildSteps, bundleSteps },
  ] = await Promise.all([import('./open.ts'), import('./contents.ts'), import('./steps.ts')]);
  requireK3s(caller.settings);
  // Root is required first, because the restart under sudo would otherwise read gigabytes a second time.
  if (changes && !dryRun && process.platform === 'linux') await caller.requireRoot('k3s needs root');
  caller.note(`Verifying ${path}`);
  const bundle = await verifyBundle(path, caller.signal);
  requireArch(bundle, thisArch());
  if (k3sVersion && !bundle.k3s.startsWith(k3sVersion))
    caller.warn('setting.k3s-version', `K3S_VERSION is ${k3sVersion}, but the bundle's ${bundle.k3s} is used.`);
  return {
    caller: withOverrides(caller, withBundleVersions(bundle, caller.overrides)),
    bundle: {
      async fit(target) {
        const situation = { isNew: target.local?.state === 'absent', ours: target.cluster.capabilities.ours };
        return withSettings(target, await fitCluster(bundle, target.settings, situation));
      },
      steps: (site) => bundleSteps(path, bundle, site),
      verifyAgent: ({ cluster, settings }) => agentBuildSteps(bundle, cluster, settings),
    },
  };
}
