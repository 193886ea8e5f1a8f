import { withTimeout } from '../../engine/async.ts';
import { log } from '../../engine/log.ts';
import { Kube } from '../../kube/client.ts';
import { CRDS, type KubeObject } from '../../kube/objects.ts';
import type { Settings } from '../../settings/table.ts';
import type { LocalCluster } from '../distro.ts';
import { optionsInForce } from './in-force.ts';
import { ADMIN_KUBECONFIG, installedRole } from './layout.ts';

const ANSWER_WITHIN_MS = 20_000;

/** The agent's auto-install replaces k3s's Traefik with its own, and k3s would put it back at each upgrade. */
export function agentBringsTraefik({ agent, autoInstall }: Settings): boolean {
  return agent && autoInstall;
}

/** Why a k3s that is there already must keep its Traefik all the same: disabling it also deletes its CRDs. */
export async function whyTraefikStays(
  { settings, receipt }: LocalCluster,
  signal: AbortSignal,
): Promise<string | undefined> {
  if (!agentBringsTraefik(settings) || installedRole() !== 'server') return undefined;
  const disabled = (await optionsInForce()).get('disable')?.flatMap((names) => names.split(','));
  if (disabled?.includes('traefik')) return undefined;
  try {
    const kube = (await Kube.connect({ files: [ADMIN_KUBECONFIG] })).until(withTimeout(ANSWER_WITHIN_MS, signal));
    const crds = (await kube.list(CRDS)).filter(
      ({ metadata }) => metadata.annotations?.['meta.helm.sh/release-name'] === 'traefik-crd',
    );
    if (crds.length > 0 && receipt.settings.autoInstall)
      return "the agent's Traefik uses its CRDs, which would go with it";
    for (const { spec } of crds) {
      const version = spec.versions.find(({ served }) => served)?.name;
      const [object] = await kube.list<KubeObject>({ apiVersion: `${spec.group}/${version}`, kind: spec.names.kind });
      if (object) return `its CRDs would go with it, and so would the ${spec.names.kind} ${object.metadata.name}`;
    }
    return undefined;
  } catch (error) {
    signal.throwIfAborted();
    log(`Traefik's CRDs could not be read: ${error}`);
    return 'the cluster cannot be asked whether its CRDs, which would go with it, are in use';
  }
}
