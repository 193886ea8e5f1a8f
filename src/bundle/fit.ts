import { ADDONS } from '../addons/plan.ts';
import { findApp } from '../apps/list.ts';
import { cachePath, isIntact } from '../download/cache.ts';
import { usageError } from '../engine/errors.ts';
import { VERSION } from '../engine/version.ts';
import { nameOnNode } from '../host/image-name.ts';
import { chartAddress } from '../kube/helm/helm.ts';
import type { Chart } from '../kube/helm/release.ts';
import type { Overrides } from '../settings/resolve.ts';
import { nameOf } from '../settings/setting.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';
import { agentChartFor, componentsFor } from './contents.ts';
import { type Bundle, filesOf, lacking, versionOf } from './open.ts';

export function requireK3s({ clusterType, kubeconfig, context, agentVia }: Settings): void {
  const other =
    (!['auto', 'k3s'].includes(clusterType) && `the cluster type is ${clusterType}`) ||
    (clusterType === 'auto' && (kubeconfig || context) && 'a kubeconfig or a context names another cluster') ||
    (['docker', 'binary'].includes(agentVia) && `--agent-via ${agentVia} makes no cluster`);
  if (!other) return;
  throw usageError(
    'bundle-unsuitable',
    `A bundle is for k3s, and ${other}.`,
    'Leave that setting out. Without internet, other clusters need --mirror and --registry-mirror.',
  );
}

/** What was given, with the versions that the bundle holds. */
export function givenWith(bundle: Bundle, given: Overrides): Overrides {
  const { agent, helm, kubectl } = bundle;
  return {
    offline: true,
    ...(agent && { agentImage: agent.image }),
    ...(agent?.release && { agentVia: 'helm', agentRelease: agent.release }),
    ...given,
    ...versionOf(bundle, given),
    clusterType: 'k3s',
    helmVersion: helm,
    ...(kubectl && { kubectlVersion: kubectl }),
  };
}

/** Has a new cluster do without the components that the bundle was made without, and refuses all else that it lacks. */
export async function fitCluster(
  bundle: Bundle,
  settings: Settings,
  { isNew, ours }: { isNew: boolean; ours: boolean },
): Promise<Overrides> {
  const leftOut: Record<string, false> = {};
  const addresses = filesOf(bundle, 'download').map(({ address }) => address);
  // What an earlier bundle brought is still here.
  const isAtHand = async (chart: Chart): Promise<boolean> =>
    addresses.includes(chartAddress(chart)) || (!isNew && isIntact(cachePath(chartAddress(chart))));
  const wanted = componentsFor(settings, ours).map(({ name }) => name);
  for (const { name, chart, setting } of ADDONS) {
    if (!wanted.includes(name) || settings[setting] === false || setting in leftOut || (await isAtHand(chart)))
      continue;
    const what = `the chart ${name} ${chart.version}`;
    if (bundle.components.includes(name)) {
      throw lacking(`${what}, which Slipway ${VERSION} installs`, `Use the bundle's own Slipway ${bundle.slipway}`);
    }
    if (!isNew || settings[setting]) {
      throw lacking(what, `Give --no-${nameOf(setting, SETTINGS[setting])} if the cluster is to do without it`);
    }
    leftOut[setting] = false;
  }
  for (const given of settings.app) {
    const { name } = await findApp(given);
    if (!bundle.apps.includes(name)) throw lacking(`the app ${name}`, 'Leave that --app out');
  }
  if (!settings.agent) return leftOut;

  const chart = agentChartFor(settings);
  if (chart && !(await isAtHand(chart))) throw lacking("the agent's chart", 'Give --agent-via manifest');
  const held = filesOf(bundle, 'image').find(({ image }) => image === nameOnNode(settings.agentImage));
  if (!held) {
    const otherwise = bundle.agent
      ? `Leave the image and its tag out, to get ${bundle.agent.image}`
      : 'Give --no-agent';
    throw lacking(`the agent's image ${settings.agentImage}`, otherwise);
  }
  // Another build under the same tag then rolls the agent. An image that is named by digest cannot have one.
  return settings.agentImage.includes('@') ? leftOut : { ...leftOut, agentDigest: held.digest };
}
