import { isIPv6 } from 'node:net';
import { SlipwayError } from '../../../engine/errors.ts';
import { doneIf } from '../../../engine/step.ts';
import { type ExecResult, exec, lastLines, run } from '../../../host/exec.ts';
import { type AppStep, type AppStepContext, isOffline } from '../../framework/app.ts';
import { apply } from '../../framework/parts/apply.ts';
import { http } from '../../framework/parts/http.ts';
import { DRY_RUN, wait } from '../../framework/parts/wait.ts';
import { kubeconfigOf, type NvkeSite, nodeAddresses, nvkectl, readSiteSpec } from './site.ts';

const POD_PORT = 8080;
export const NODE_PORT = 30080;
const ANSWER_WITHIN_MS = 60_000;

/** The chart admits only pods to the API. */
export function admitNetworks({ checkout: { controller }, values }: NvkeSite): AppStep {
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

async function apiOf(site: NvkeSite, { kube, signal }: AppStepContext): Promise<{ name: string; url: string }> {
  const { name, address } = await readSiteSpec(site, signal);
  const host = site.values.address ?? address ?? (await nodeAddresses(kube))[0] ?? '';
  return { name, url: `http://${isIPv6(host) ? `[${host}]` : host}:${NODE_PORT}` };
}

/** `/healthz` says that the API can be reached; `/readyz` also covers the database and Temporal. */
export function probeApi(site: NvkeSite): AppStep[] {
  const probe = (id: string, title: string, json: Record<string, string>, explain?: AppStep['explain']): AppStep => {
    const built = async (context: AppStepContext): Promise<AppStep> =>
      http({ id, title, url: `${(await apiOf(site, context)).url}/${id}`, expect: { json } });
    return {
      ...{ id, title, explain, timeoutMs: ANSWER_WITHIN_MS },
      inspect: async (context) => (await built(context)).inspect(context),
      apply: async (context) => (await built(context)).apply(context),
    };
  };
  const unreachable: AppStep['explain'] = async ({ message, evidence }) =>
    message.includes('does not answer')
      ? new SlipwayError('nvke-api-unreachable', message, {
          evidence,
          fix: `Add this machine's network and the nodes' to --set admit. If that is not enough, add OVN's join network, 100.64.0.0/16: that admits everyone who reaches port ${NODE_PORT}, so filter the port at the edge.`,
        })
      : undefined;
  return [
    probe('healthz', 'Reach the API from this machine', { status: 'ok' }, unreachable),
    probe('readyz', 'Wait until the API has its database and Temporal', {}),
  ];
}

const get = (what: string, signal: AbortSignal): Promise<ExecResult> => exec([nvkectl(), 'get', what], { signal });

/** nvkectl's configuration is this user's on this machine, so the cluster's record alone cannot tell that it is done. */
export function registerSite(site: NvkeSite): AppStep {
  const command = async (context: AppStepContext): Promise<string[]> => {
    const [{ name, url }, kubeconfig] = await Promise.all([apiOf(site, context), kubeconfigOf(context)]);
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

export function verifyProviders(): AppStep {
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
