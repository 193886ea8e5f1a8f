import { SlipwayError } from '../../../engine/errors.ts';
import { RELEASE_TIMEOUT_MS, releaseStep } from '../../../kube/helm/install.ts';
import { findRelease, manifestOf, RELEASE_LABEL, type Release } from '../../../kube/helm/release.ts';
import { holdsData } from '../../../kube/prune.ts';
import { CRDS } from '../../../kube/resources.ts';
import { type AppStep, type AppStepContext, nameOfStep, type StepName } from '../app.ts';
import { entryOf, releaseEntry } from '../inventory.ts';
import { applyObjects } from './apply.ts';

/** Installs or upgrades a release with the real Helm, and waits until it runs. Values never reach a command line. */
export function helm(spec: StepName & { release: Omit<Release, 'scope'> }): AppStep {
  const release: Release = { ...spec.release, scope: 'cluster' };
  const entry = releaseEntry(spec.id, release);
  const stepFor = ({ cluster, settings }: AppStepContext) => releaseStep(release, cluster, settings);
  return {
    ...nameOfStep(spec),
    timeoutMs: spec.timeoutMs ?? RELEASE_TIMEOUT_MS,
    source: { kind: 'helm', release },
    entries: async () => [entry],
    async inspect(context) {
      const { kube, record, settings } = context;
      if (!record.lists(entry) && !settings.adopt && (await findRelease(kube, release))?.scope) {
        const message = `Slipway installed the Helm release ${release.namespace}/${release.name} for something else.`;
        throw new SlipwayError('app-object-not-ours', message, {
          fix: 'Give this one another name or namespace, or give --adopt to take that one over.',
        });
      }
      const state = await stepFor(context).inspect(context);
      return record.tracks([entry]) ? state : 'needed';
    },
    async apply(context) {
      await applyObjects(spec.id, { kind: 'objects', objects: [], namespace: release.namespace }, context);
      await context.record.track([entry]);
      await stepFor(context).apply(context);
    },
  };
}

/** Notes what an uninstall of the release will leave behind, so that a purge can find it once Helm has forgotten. */
export async function trackReleaseData(
  part: string,
  release: Pick<Release, 'name' | 'namespace'>,
  { kube, record }: Pick<AppStepContext, 'kube' | 'record'>,
): Promise<void> {
  const installed = await findRelease(kube, release);
  if (!installed?.scope) return;
  const crds = await kube.list(CRDS, { labels: `${RELEASE_LABEL}=${release.name}` });
  const live = await Promise.all(
    manifestOf(installed)
      .filter(holdsData)
      .map((object) => kube.read(object)),
  );
  const data = [...crds, ...live.filter((object) => !!object)];
  await record.track(data.map((object) => ({ ...entryOf(part, object), keep: true, release: release.name })));
}
