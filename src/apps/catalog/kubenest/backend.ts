import { type HttpResponse, httpRequest } from '../../../download/http.ts';
import { SlipwayError } from '../../../engine/errors.ts';
import { isWaived } from '../../../engine/findings.ts';
import { secret } from '../../../engine/redact.ts';
import { doneIf } from '../../../engine/step.ts';
import { valueAt } from '../../../engine/values.ts';
import { type AppStep, jsonOf } from '../../framework/index.ts';
import type { Kubenest } from './inputs.ts';
import { checkDeployKey } from './release.ts';

export const clusterUrl = ({ apiUrl = '', clusterId }: Kubenest): string =>
  `${apiUrl.replace(/\/api\/v1$/, '')}/api/v1/clusters/${clusterId}`;

export const authorization = ({ apiToken }: Kubenest): Record<string, string> => ({
  authorization: `Bearer ${apiToken}`,
  accept: 'application/json',
});

/** Each call revokes the credentials that the last one gave, so it is made only while there is no JWT at all. */
export function fetchCredentials(values: Kubenest): AppStep {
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

      const issued = readCredentials(jsonOf(response), values);
      await learn(issued);
      // Only now are the key and the chart known. They are stored, so the rerun revokes nothing.
      const gitSshKey = issued.gitSshKey ?? values.gitSshKey;
      const { level, message, fix = '' } = checkDeployKey({ ...values, ...issued, gitSshKey });
      if (level === 'fail' && !isWaived('kubenest.deploy-key', settings))
        throw new SlipwayError('kubenest-backend', message, { fix });
      if (issued.hubUrl?.startsWith('ws:'))
        warn(`The backend gave ${issued.hubUrl}, over which the JWT travels unencrypted.`);
    },
  };
}

/** From either call's answer. What the user gave wins, and the `command` in an answer is never looked at. */
function readCredentials(answer: unknown, values: Kubenest): Partial<Kubenest> {
  const field = (...paths: string[]): string | undefined =>
    paths
      .map((path) => valueAt(answer, ...path.split('.')))
      .find((found): found is string => !!found && typeof found === 'string');
  const token = field('agent_jwt.token', 'token');
  const key = field('repo_credential.private_key');
  const hubUrl = values.hubUrl ?? field('agent_jwt.hub_url', 'hub_url');
  if (!token || !hubUrl || (field('cluster_id') ?? values.clusterId).toLowerCase() !== values.clusterId) {
    throw new SlipwayError('kubenest-backend', "The backend's answer holds no JWT and hub for this cluster.", {
      fix: 'Check api-url, or copy both from the dashboard and give hub-url and token.',
    });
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
    401: 'Give a valid API token in SLIPWAY_KUBENEST_API_TOKEN.',
    403: 'Give an API token that may manage this cluster in SLIPWAY_KUBENEST_API_TOKEN.',
    404: "Create the cluster's record in the dashboard first, and check cluster-id and api-url.",
  };
  return new SlipwayError('kubenest-backend', `${clusterUrl(values)} gave no credentials (status ${status}).`, {
    fix: fixes[status] ?? 'Check api-url and that the backend is up, then run the same command.',
  });
}
