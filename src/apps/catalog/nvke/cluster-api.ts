import { join } from 'node:path';
import { SlipwayError } from '../../../engine/errors.ts';
import { type Finding, fail, pass } from '../../../engine/findings.ts';
import { doneIf } from '../../../engine/plan.ts';
import type { Kube } from '../../../kube/client.ts';
import { DEPLOYMENTS, type Deployment, named } from '../../../kube/objects.ts';
import { unreadyWorkloads } from '../../../kube/rollout.ts';
import type { AppStep } from '../../framework/app.ts';
import { hasRolledOut, wait } from '../../framework/parts/wait.ts';
import { findKubeconfig, type NvkeSite, PATCH_SCRIPT, runVendor } from './site.ts';

const CONTROLLERS = ['capi', 'capi-kubeadm-bootstrap', 'capi-kubeadm-control-plane'].map((provider) =>
  named(DEPLOYMENTS, `${provider}-controller-manager`, `${provider}-system`),
);
const INIT_WITHIN_MS = 20 * 60_000;
const PATCH_WITHIN_MS = 12 * 60_000;

function liveControllers(kube: Kube): Promise<(Deployment | undefined)[]> {
  return Promise.all(CONTROLLERS.map(({ metadata }) => kube.get(DEPLOYMENTS, metadata.name, metadata.namespace)));
}

const providerFlags = (version: string): string[] => [
  ...['--core', `cluster-api:${version}`],
  ...['--bootstrap', `kubeadm:${version}`, '--control-plane', `kubeadm:${version}`],
];

/** `clusterctl init` never upgrades, so any other version blocks the install. */
export async function clusterApiFinding(kube: Kube, { capiVersion }: NvkeSite): Promise<Finding> {
  const [core, ...providers] = await liveControllers(kube);
  if (!core) return pass('cluster-api', `Cluster API ${capiVersion} is not installed yet.`);
  const image = core.spec?.template.spec?.containers[0]?.image ?? '';
  const version = /:([^/:]+)$/.exec(image.replace(/@.*/, ''))?.[1];
  const flags = providerFlags(capiVersion).join(' ');
  if (version !== capiVersion) {
    const message = `The cluster has Cluster API ${version ?? 'of an unknown version'}, and NVKE needs ${capiVersion}.`;
    return fail('cluster-api', message, `Run \`clusterctl upgrade apply ${flags}\` on the cluster.`);
  }
  return providers.every(Boolean)
    ? pass('cluster-api', `The cluster has Cluster API ${capiVersion}.`)
    : fail(
        'cluster-api',
        'Cluster API is missing a kubeadm provider.',
        `Run \`clusterctl init ${flags}\` on the cluster.`,
      );
}

export function installClusterApi(site: NvkeSite): AppStep[] {
  const init: AppStep = {
    id: 'cluster-api',
    title: `Install Cluster API ${site.capiVersion}`,
    timeoutMs: INIT_WITHIN_MS,
    inspect: async ({ kube }) => doneIf((await liveControllers(kube)).every(Boolean)),
    async apply(context) {
      const where = ['--kubeconfig', await findKubeconfig(context)];
      const argv = ['clusterctl', 'init', ...where, ...providerFlags(site.capiVersion), '--wait-providers'];
      await runVendor(site, argv, context);
    },
    explain: explainInit,
  };
  const webhook = wait({
    id: 'cert-manager',
    title: "Wait for cert-manager's webhook",
    until: hasRolledOut(named(DEPLOYMENTS, 'cert-manager-webhook', 'cert-manager')),
  });
  return [init, webhook];
}

async function explainInit({ evidence = '' }: SlipwayError): Promise<SlipwayError | undefined> {
  if (/rate limit/i.test(evidence)) {
    return new SlipwayError(
      'nvke-github-rate-limit',
      "clusterctl reached GitHub's rate limit for anonymous requests.",
      {
        evidence,
        fix: 'Export a token in GITHUB_TOKEN, or wait an hour, then run the same command.',
      },
    );
  }
  if (!/cert-manager/i.test(evidence) || !/timed out|deadline|waiting for/i.test(evidence)) return undefined;
  return new SlipwayError('nvke-cert-manager-stuck', 'clusterctl timed out waiting for cert-manager.', {
    evidence,
    fix: 'See `kubectl -n cert-manager get pods`. A control-plane taint keeps the pods Pending: remove it, then run the same command.',
  });
}

/**
 * The live controllers are checked instead of a record, since any later init or upgrade of Cluster API removes the
 * patch.
 */
export function patchClusterApi(site: NvkeSite): AppStep {
  const isPatched = (live: Deployment | undefined): boolean =>
    !!live?.spec?.template.spec?.volumes?.some(({ csi }) => csi?.driver === 'csi.spiffe.io');
  return {
    id: 'patch',
    title: "Give Cluster API's controllers a SPIRE identity",
    timeoutMs: PATCH_WITHIN_MS,
    inspect: async ({ kube }) =>
      doneIf(
        (await liveControllers(kube)).every(isPatched) && (await unreadyWorkloads(kube, CONTROLLERS)).length === 0,
      ),
    async apply(context) {
      const script = join(site.values.checkout, PATCH_SCRIPT);
      await runVendor(site, [script, '--kubeconfig', await findKubeconfig(context)], context);
    },
  };
}

/** NVKE's controller manages the workload clusters, so it is not removed while any exist. */
export async function workloadClusterFinding(kube: Kube): Promise<Finding> {
  const served = await Promise.all(
    ['v1beta2', 'v1beta1'].map((version) => kube.list({ apiVersion: `cluster.x-k8s.io/${version}`, kind: 'Cluster' })),
  );
  const names = [...new Set(served.flat().map((cluster) => (cluster as Deployment).metadata.name))];
  if (names.length === 0) return pass('workload-clusters', 'There is no workload cluster.');
  return fail(
    'workload-clusters',
    `NVKE manages workload clusters: ${names.join(', ')}.`,
    'Delete them with nvkectl. Or pass --skip-check nvke.workload-clusters: they keep running, with no API to manage them.',
  );
}
