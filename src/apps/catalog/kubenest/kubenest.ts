import { type HttpResponse, httpRequest } from '../../../download/http.ts';
import { SlipwayError } from '../../../engine/errors.ts';
import { type Finding, fail, isWaived, pass, skip, warn } from '../../../engine/findings.ts';
import { doneIf } from '../../../engine/plan.ts';
import { secret } from '../../../engine/redact.ts';
import { parseJson, valueAt } from '../../../engine/values.ts';
import { lastLines } from '../../../host/exec.ts';
import type { Kube } from '../../../kube/client.ts';
import { findRelease, valuesOf } from '../../../kube/helm/release.ts';
import { type AppStep, defineApp } from '../../framework/app.ts';
import { badInput } from '../../framework/inputs.ts';
import { check, checkClusterAdmin } from '../../framework/parts/check.ts';
import { http } from '../../framework/parts/http.ts';
import { waitForLog } from '../../framework/parts/wait.ts';
import { argoCd, certManager } from '../../prerequisites.ts';
import { claimsOf, INPUTS, type Kubenest } from './inputs.ts';
import {
  argoCdServiceInForce,
  bundled,
  checkDeployKey,
  NEW_TOKEN,
  namespaceOf,
  operatorPods,
  releaseParts,
} from './release.ts';

const WEEK_MS = 7 * 86_400_000;
const CONNECT_MS = 120_000;
const BUNDLE_NAMES = { argocd: 'Argo CD', certManager: 'cert-manager', gitea: 'Gitea' };

export const KUBENEST = defineApp({
  name: 'kubenest',
  summary: 'The kubenest operator, which joins this cluster to a kubenest hub',
  inputs: INPUTS,

  detect: async (values, kube) => ({
    bundleArgoCd: !(await argoCd().isPresent(kube)),
    argoCdService: await argoCdServiceInForce(values, kube),
  }),

  assume: (format) => ({ bundleArgoCd: format !== 'argocd' }),

  requires({ token, apiUrl, apiToken }, purpose) {
    if (token || purpose === 'render') return ['hubUrl'];
    return apiUrl || apiToken ? ['apiUrl', 'apiToken'] : ['hubUrl', 'token'];
  },

  validate(values, before) {
    const expiry = expiryOf(values);
    if (expiry && expiry.getTime() <= Date.now()) {
      throw badInput(`The cluster's JWT expired at ${expiry.toISOString()}.`, NEW_TOKEN);
    }
    if (values.token && values.token === before.token && values.clusterId !== before.clusterId) {
      throw badInput(`The stored JWT belongs to the cluster ${before.clusterId}.`, NEW_TOKEN);
    }
  },

  prerequisites: (values) => [
    ...(bundled(values).certManager ? [] : [certManager()]),
    ...(bundled(values).argocd ? [] : [argoCd()]),
  ],

  parts: (values, purpose) => [
    checkClusterAdmin,
    check(async () => [checkHub(values), checkExpiry(values), checkDeployKey(values)]),
    check(({ kube }) => checkBundles(values, kube)),
    ...(purpose === 'install' && values.apiUrl && values.apiToken ? [fetchCredentials(values)] : []),
    ...releaseParts(values, purpose),
    verifyConnection(values),
  ],

  beforeRemoval(values) {
    const names = Object.entries(bundled(values)).flatMap(([key, on]) => (on ? BUNDLE_NAMES[key as 'gitea'] : []));
    const message = `Removing the release also removes its bundled ${names.join(', ')}, even if other workloads depend on that.`;
    return names.length > 0 ? [check(async () => warn('bundled', message))] : [];
  },

  nextSteps: ({ hubUrl, clusterId }) => [`The cluster ${clusterId} is connected to ${hubUrl}.`],
});

function expiryOf({ token = '' }: Kubenest): Date | undefined {
  const seconds = claimsOf(token)?.exp;
  return typeof seconds === 'number' ? new Date(seconds * 1000) : undefined;
}

function checkExpiry(values: Kubenest): Finding {
  const expiry = expiryOf(values);
  if (!expiry || expiry.getTime() - Date.now() > WEEK_MS || Number.isNaN(expiry.getTime())) {
    return values.token
      ? pass('token', 'The JWT is well formed and unexpired.')
      : skip('token', 'The JWT has not been fetched yet.');
  }
  return warn('token', `The JWT expires at ${expiry.toISOString()}.`, NEW_TOKEN);
}

function checkHub({ hubUrl }: Kubenest): Finding {
  const hub = URL.parse(hubUrl ?? '');
  if (!hub) return skip('hub', 'The backend will provide the hub address.');
  if (hub.protocol !== 'wss:') {
    return fail(
      'hub',
      `${hubUrl} is not encrypted, and a production hub requires encryption.`,
      'Set hub-url to a wss:// URL.',
    );
  }
  if (hub.pathname === '/') return warn('hub', `${hubUrl} has no path.`, "A hub's path is usually /ws/operator.");
  return pass('hub', `The hub is ${hubUrl}.`);
}

/** Two installations of Argo CD or of cert-manager would conflict over the same CRDs and webhooks. */
async function checkBundles(values: Kubenest, kube: Kube): Promise<Finding[]> {
  const installed = await findRelease(kube, { name: values.release, namespace: namespaceOf(values) });
  const findings: Finding[] = [];
  for (const [key, other] of [
    ['argocd', argoCd()],
    ['certManager', certManager()],
  ] as const) {
    const isOurs = !!installed && valueAt(valuesOf(installed), 'bootstrap', key, 'enabled') !== false;
    const id = `bundle-${other.name}`;
    if (bundled(values)[key] && !isOurs && (await other.isPresent(kube))) {
      findings.push(
        fail(id, `The cluster has ${other.title}, and a second one would conflict with it.`, `Pass --set ${id}=false.`),
      );
    } else if (!bundled(values)[key] && isOurs && installed.scope) {
      const message = `The cluster's ${other.title} is part of the release and would be removed, which leaves the cluster without one.`;
      findings.push(fail(id, message, 'Uninstall kubenest, then install it again with --with-prerequisites.'));
    }
  }
  return findings;
}

function verifyConnection(values: Kubenest): AppStep {
  const step = { id: 'link', title: 'Wait until the operator is connected to the hub', timeoutMs: CONNECT_MS };
  const code = 'kubenest-not-connected';
  const message = `The operator is running, but has not connected to ${values.hubUrl}`;
  const fix = 'Check that the hub is up, that pods can reach it, and that its address has wss:// and the right path.';
  if (values.apiUrl && values.apiToken) {
    return http({
      ...step,
      url: clusterUrl(values),
      headers: authorization(values),
      expect: { json: { status: 'connected' } },
      explain: async (error) =>
        /status 40[13]/.test(error.message)
          ? new SlipwayError(
              'kubenest-backend',
              'The backend rejects the API token, so the connection cannot be verified.',
              {
                fix: "Set SLIPWAY_KUBENEST_API_TOKEN to a valid token, or pass --set api-token= to check the operator's log instead.",
              },
            )
          : new SlipwayError(code, `${message}.`, { evidence: error.message, fix }),
    });
  }
  return waitForLog({
    ...step,
    namespace: namespaceOf(values),
    selector: operatorPods(values),
    texts: ['WebSocket connection established'],
    // This is the wording in the vendor's guide.
    pattern: /(?<!\b(not|never|longer) (yet )?)\bconnected to hub/i,
    diagnose: (log) => ({ code, message, evidence: lastLines(log, 3), fix: /\b40[13]\b/.test(log) ? NEW_TOKEN : fix }),
  });
}

const clusterUrl = ({ apiUrl = '', clusterId }: Kubenest): string =>
  `${apiUrl.replace(/\/api\/v1$/, '')}/api/v1/clusters/${clusterId}`;

const authorization = ({ apiToken }: Kubenest): Record<string, string> => ({
  authorization: `Bearer ${apiToken}`,
  accept: 'application/json',
});

/** Each call revokes the credentials from the previous call, so it is made only if there is no JWT. */
function fetchCredentials(values: Kubenest): AppStep {
  return {
    id: 'credentials',
    title: "Fetch the cluster's credentials from kubenest",
    inspect: async () => doneIf(!!values.token),
    async apply({ settings, signal, learn, warn }) {
      const call = (method: string, name: string): Promise<HttpResponse> =>
        httpRequest(`${clusterUrl(values)}/${name}`, { method, headers: authorization(values) }, settings, signal);
      const minted = values.api === 'install-command' ? undefined : await call('POST', 'agent-credentials');
      const isOlder = !minted || (values.api === 'auto' && [404, 405].includes(minted.status));
      const response = isOlder ? await call('GET', 'install-command') : minted;
      if (response.status < 200 || response.status > 299) throw refused(values, response.status);

      const issued = readCredentials(parseJson(response.text), values);
      await learn(issued);
      // The key and the chart are known only now. They have been stored, so a rerun does not revoke the credentials.
      const gitSshKey = issued.gitSshKey ?? values.gitSshKey;
      const { level, message, fix = '' } = checkDeployKey({ ...values, ...issued, gitSshKey });
      if (level === 'fail' && !isWaived('kubenest.deploy-key', settings))
        throw new SlipwayError('kubenest-backend', message, { fix });
      if (issued.hubUrl?.startsWith('ws:'))
        warn('kubenest.hub', `The backend returned ${issued.hubUrl}, to which the JWT is sent unencrypted.`);
    },
  };
}

/** Reads the response of either call. The user's inputs take precedence, and the response's `command` is ignored. */
function readCredentials(answer: unknown, values: Kubenest): Partial<Kubenest> {
  const field = (...paths: string[]): string | undefined =>
    paths
      .map((path) => valueAt(answer, ...path.split('.')))
      .find((found): found is string => !!found && typeof found === 'string');
  const token = field('agent_jwt.token', 'token');
  const key = field('repo_credential.private_key');
  const hubUrl = values.hubUrl ?? field('agent_jwt.hub_url', 'hub_url');
  if (!token || !hubUrl || (field('cluster_id') ?? values.clusterId).toLowerCase() !== values.clusterId) {
    throw new SlipwayError(
      'kubenest-backend',
      "The backend's response does not contain a JWT and a hub address for this cluster.",
      {
        fix: 'Check api-url, or copy both from the dashboard and set hub-url and token.',
      },
    );
  }
  const repository = field('repo_credential.repo_url', 'gitops_repo_url');
  const usesIssued = !values.gitRepository || values.gitRepository === repository;
  const [, chart, version] = /^(oci:\/\/.+?)(?::([\w.+-]+))?$/.exec(field('operator.chart_ref') ?? '') ?? [];
  return {
    token: secret(token),
    hubUrl,
    namespace: values.namespace ?? field('operator.namespace'),
    ...(usesIssued && {
      gitRepository: repository,
      gitBranch: values.gitBranch ?? field('repo_credential.branch', 'gitops_branch'),
      gitSshKey: key && secret(key),
    }),
    ...(!values.chart && { chart, version: values.version ?? version }),
  };
}

function refused(values: Kubenest, status: number): SlipwayError {
  const fixes: Record<number, string> = {
    401: 'Set SLIPWAY_KUBENEST_API_TOKEN to a valid API token.',
    403: 'Set SLIPWAY_KUBENEST_API_TOKEN to an API token that has permission to manage this cluster.',
    404: "Create the cluster's record in the dashboard first, and check cluster-id and api-url.",
  };
  return new SlipwayError('kubenest-backend', `${clusterUrl(values)} returned no credentials (status ${status}).`, {
    fix: fixes[status] ?? 'Check api-url and that the backend is up, then run the same command.',
  });
}
