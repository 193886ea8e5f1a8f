import { isIPv6 } from 'node:net';
import { SlipwayError } from '../../../engine/errors.ts';
import { warn } from '../../../engine/findings.ts';
import { doneIf } from '../../../engine/plan.ts';
import { type ExecResult, exec, lastLines, run } from '../../../host/exec.ts';
import { suggest } from '../../../settings/input.ts';
import { type AppStep, type AppStepContext, defineApp, isOffline } from '../../framework/app.ts';
import { badInput } from '../../framework/inputs.ts';
import { apply } from '../../framework/parts/apply.ts';
import { check, checkClusterAdmin } from '../../framework/parts/check.ts';
import { http } from '../../framework/parts/http.ts';
import { DRY_RUN, wait } from '../../framework/parts/wait.ts';
import { notRenderable } from '../../render/gitops.ts';
import { siteFindings } from './checks.ts';
import { installClusterApi, patchClusterApi, workloadClusterFinding } from './cluster-api.ts';
import { deploy } from './deploy.ts';
import { INPUTS, type ItemValues } from './inputs.ts';
import { findKubeconfig, type NvkeSite, nodeAddresses, nvkectl, readSite, readSiteSpec } from './site.ts';
import { stageImages } from './staging.ts';

export const NVKE = defineApp({
  name: 'nvke',
  summary: "NVIDIA's NVKE management plane, on a cluster that nvkectl created",
  inputs: INPUTS,

  requires(_, purpose) {
    if (purpose === 'install') return [];
    // This fails early, so that the user is not asked for inputs that cannot be used.
    throw notRenderable(
      "nvke is installed by the vendor's scripts, so it can be neither rendered nor bundled.",
      'Run `slipway app install nvke` on the bootstrap host.',
    );
  },

  validate(values, before) {
    if (values.admit.length === 0) throw badInput('admit names no network, and an empty rule would admit everyone.');
    if (!values.spireCaCert !== !values.spireCaKey)
      throw badInput('spire-ca-cert and spire-ca-key must be set together.');
    if (values.release && values.images) {
      throw badInput('A release includes its own images.', 'Unset one of the two: --set images= or --set release=.');
    }
    checkValuesFiles(readSite(values), before.valuesFor ?? []);
  },

  parts(values) {
    const site = readSite(values);
    return [
      checkClusterAdmin,
      check((context) => siteFindings(site, context)),
      ...stageImages(site),
      ...installClusterApi(site),
      deploy(site),
      patchClusterApi(site),
      admitNetworks(site),
      ...probeApi(site),
      registerSite(site),
      verifyProviders(),
    ];
  },

  beforeRemoval: () => [
    check(async ({ kube }) => [
      await workloadClusterFinding(kube),
      warn('stays', "Cluster API with its objects, CAPNICo, SPIRE and the site's Secrets are always kept."),
    ]),
  ],

  nextSteps: () => [
    `The API is plain HTTP with no authentication, and a NodePort can hide the client's IP address. Also filter port ${NODE_PORT} in your firewall.`,
    'Next, register node images and configure the NICo provider. CONFIGURED only proves that its Secret exists.',
  ],
});

/** The vendor's script silently discards the settings from a values file that a later run omits. */
function checkValuesFiles({ values: { valuesFor }, checkout }: NvkeSite, before: ItemValues[]): void {
  const items = checkout.releases.map(({ item }) => item);
  const unknown = valuesFor.find(({ item, file }) => file && !items.includes(item));
  if (unknown) {
    const message = `values-for names ${unknown.item}, which is not a Helm item.${suggest(unknown.item, items)}`;
    throw badInput(message, `Name one of ${items.join(', ')}.`);
  }
  const dropped = before.find(({ item, file }) => file && !valuesFor.some((each) => each.item === item));
  if (!dropped) return;
  throw badInput(
    `The last run passed ${dropped.file} to ${dropped.item}, and omitting it now would turn its settings off.`,
    `Also pass --set values-for=${dropped.item}=FILE, or --set values-for=${dropped.item}=none to drop it.`,
  );
}

const POD_PORT = 8080;
const NODE_PORT = 30080;
const ANSWER_WITHIN_MS = 60_000;

/** The chart's NetworkPolicy allows only pods to reach the API. */
function admitNetworks({ checkout: { controller }, values }: NvkeSite): AppStep {
  const policy = {
    apiVersion: 'networking.k8s.io/v1',
    kind: 'NetworkPolicy',
    metadata: { name: 'nvke-api-clients', namespace: controller.namespace },
    spec: {
      podSelector: { matchLabels: { 'app.kubernetes.io/name': controller.name } },
      policyTypes: ['Ingress'],
      ingress: [
        { from: values.admit.map((cidr) => ({ ipBlock: { cidr } })), ports: [{ port: POD_PORT, protocol: 'TCP' }] },
      ],
    },
  };
  return apply({ id: 'admit', title: `Admit ${values.admit.join(', ')} to the API`, objects: [policy] });
}

async function readApiAddress(
  site: NvkeSite,
  { kube, signal }: AppStepContext,
): Promise<{ name: string; url: string }> {
  const { name, address } = await readSiteSpec(site, signal);
  const host = site.values.address ?? address ?? (await nodeAddresses(kube))[0] ?? '';
  return { name, url: `http://${isIPv6(host) ? `[${host}]` : host}:${NODE_PORT}` };
}

/** `/healthz` says that the API can be reached; `/readyz` also covers the database and Temporal. */
function probeApi(site: NvkeSite): AppStep[] {
  const probe = (id: string, title: string, json: Record<string, string>, explain?: AppStep['explain']): AppStep => {
    const built = async (context: AppStepContext): Promise<AppStep> =>
      http({ id, title, url: `${(await readApiAddress(site, context)).url}/${id}`, expect: { json } });
    return {
      ...{ id, title, explain, timeoutMs: ANSWER_WITHIN_MS },
      inspect: async (context) => (await built(context)).inspect(context),
      apply: async (context) => (await built(context)).apply(context),
    };
  };
  const unreachable: AppStep['explain'] = async ({ message, evidence }) =>
    message.includes('does not respond')
      ? new SlipwayError('nvke-api-unreachable', message, {
          evidence,
          fix: `Add this machine's network and the nodes' to --set admit. If that is not enough, add OVN's join network, 100.64.0.0/16: that admits everyone who reaches port ${NODE_PORT}, so filter the port in your firewall.`,
        })
      : undefined;
  return [
    probe('healthz', 'Reach the API from this machine', { status: 'ok' }, unreachable),
    probe('readyz', 'Wait until the API has its database and Temporal', {}),
  ];
}

const get = (what: string, signal: AbortSignal): Promise<ExecResult> => exec([nvkectl(), 'get', what], { signal });

/**
 * nvkectl's configuration is local to this user and machine, so the cluster's record alone does not show that it
 * exists.
 */
function registerSite(site: NvkeSite): AppStep {
  const command = async (context: AppStepContext): Promise<string[]> => {
    const [{ name, url }, kubeconfig] = await Promise.all([readApiAddress(site, context), findKubeconfig(context)]);
    return [nvkectl(), 'config', 'set-site', '--name', name, '--url', url, '--kubeconfig', kubeconfig];
  };
  return {
    id: 'register',
    title: 'Point nvkectl at the site',
    async inspect(context) {
      if (!context.record.isMarked('register', await command(context))) return 'needed';
      return isOffline(context.settings) ? DRY_RUN : doneIf((await get('clusters', context.signal)).code === 0);
    },
    async apply(context) {
      const argv = await command(context);
      await run(argv, { signal: context.signal });
      await context.record.mark('register', argv);
    },
  };
}

function verifyProviders(): AppStep {
  return wait({
    online: true,
    id: 'verify',
    title: 'Ask the API for its providers and clusters',
    timeoutMs: ANSWER_WITHIN_MS,
    async until({ signal }) {
      const [providers, clusters] = await Promise.all([get('providers', signal), get('clusters', signal)]);
      if (!/^.*\bnico\b.*(?<!NOT[ _])\bCONFIGURED\b/m.test(providers.stdout)) {
        return {
          code: 'nvke-provider-missing',
          message: 'nvkectl does not show the provider nico as CONFIGURED',
          evidence: lastLines(`${providers.stdout}${providers.stderr}`),
          fix: 'Check the Secret capnico-system/nico-credentials, and the log of the controller.',
        };
      }
      return clusters.code === 0
        ? undefined
        : { message: '`nvkectl get clusters` fails', evidence: lastLines(clusters.stderr) };
    },
  });
}
