import { lt, valid } from 'semver';
import { PINNED_APPS } from '../../../download/versions.ts';
import { SlipwayError } from '../../../engine/errors.ts';
import { type Finding, fail, pass } from '../../../engine/findings.ts';
import { lastLines } from '../../../host/exec.ts';
import { digestOf } from '../../../kube/apply.ts';
import type { Kube } from '../../../kube/client.ts';
import { named, SECRETS, SERVICES } from '../../../kube/objects.ts';
import { troubleOf } from '../../../kube/pod-trouble.ts';
import type { AppStep, Purpose } from '../../framework/app.ts';
import { chartAt } from '../../framework/inputs.ts';
import { apply, helm } from '../../framework/parts/apply.ts';
import { livePods, readLogs } from '../../framework/parts/wait.ts';
import type { Kubenest } from './inputs.ts';

const CHART = 'oci://ghcr.io/kubenesthq/charts/kubenest-operator-2';
const FIRST_WITH_DEPLOY_KEY = '2.3.5';
const CREDENTIALS = 'kubenest-credentials';

export const NEW_TOKEN = 'Set SLIPWAY_KUBENEST_TOKEN to a new JWT, or pass --set token= and set api-url to fetch one.';

export const namespaceOf = ({ namespace }: Partial<Kubenest>): string => namespace ?? 'kubenest-system';

/** The bundled components also have the release's instance label, so a second label is needed. */
export const operatorPods = ({ release }: Kubenest): string =>
  `app.kubernetes.io/instance=${release},control-plane=controller-manager`;

export function bundled(values: Partial<Kubenest>): Record<'argocd' | 'certManager' | 'gitea', boolean> {
  return {
    argocd: values.bundleArgoCd ?? true,
    certManager: !!values.bundleCertManager,
    gitea: values.bundleGitea ?? !values.gitRepository,
  };
}

/** An Argo CD Service that is already exposed keeps its type. */
export async function argoCdServiceInForce(
  values: Partial<Kubenest>,
  kube: Kube,
): Promise<Kubenest['argoCdService'] | undefined> {
  const labels = `app.kubernetes.io/instance=${values.release},app.kubernetes.io/name=argocd-server`;
  const [service] = await kube.list(SERVICES, { namespace: namespaceOf(values), labels });
  const type = service?.spec?.type;
  return type === 'LoadBalancer' || type === 'NodePort' ? type : undefined;
}

/** An older chart silently ignores the key, and its operator then connects without access to Git. */
export function checkDeployKey({ gitSshKey, chart = CHART, version = '' }: Partial<Kubenest>): Finding {
  const isTooOld = chart.endsWith('/kubenest-operator-2') && valid(version) && lt(version, FIRST_WITH_DEPLOY_KEY);
  if (!gitSshKey || !isTooOld) return pass('deploy-key', 'No SSH key is passed to a chart that would ignore it.');
  return fail(
    'deploy-key',
    `Chart ${version} ignores the Git repository's SSH key, so the operator could not reach the repository.`,
    `Pass --set version=${PINNED_APPS.kubenest}, or any version from ${FIRST_WITH_DEPLOY_KEY}.`,
  );
}

export function releaseParts(values: Kubenest, purpose: Purpose): AppStep[] {
  const namespace = namespaceOf(values);
  const isRendering = purpose === 'render';
  const ours = {
    kubenest: {
      backendURL: values.hubUrl,
      clusterID: values.clusterId,
      ...(isRendering ? { operatorTokenSecret: CREDENTIALS } : { jwtSecret: values.token }),
      bootstrapController: {
        gitRepoURL: values.gitRepository,
        gitRepoBranch: values.gitBranch ?? 'main',
        gitToken: values.gitToken,
        // OpenSSH rejects a key that does not end with a newline.
        gitSSHPrivateKey: values.gitSshKey && (isRendering ? values.gitSshKey : `${values.gitSshKey.trimEnd()}\n`),
        gitSSHKnownHosts: values.gitKnownHosts,
      },
    },
    bootstrap: {
      ...Object.fromEntries(Object.entries(bundled(values)).map(([name, enabled]) => [name, { enabled }])),
      // Chart 2.0.0 would install a second ingress controller.
      ingressNginx: { enabled: false },
    },
    'argo-cd': {
      // The chart's default LoadBalancer would expose the login page, and on k3s it would conflict with Traefik's
      // ports.
      server: { service: { type: values.argoCdService } },
      // The chart's default values contain a public password. Without one, Argo CD generates its own.
      configs: { secret: { argocdServerAdminPassword: '' } },
    },
    // The operator reads its JWT only when it starts.
    podAnnotations: isRendering ? undefined : { 'slipway/credentials': digestOf(values.token ?? '') },
  };
  const where = values.chart ?? CHART;
  const chart = chartAt(where, values.version ?? (where === CHART ? PINNED_APPS.kubenest : undefined));
  const release = helm({
    id: 'release',
    title: 'Install the kubenest operator',
    release: { name: values.release, namespace, chart, values: [ours, values.chartValues ?? {}] },
    explain: (error, kube) => explainPods(values, error, kube),
  });
  if (!isRendering) return [release];
  const secret = { ...named(SECRETS, CREDENTIALS), stringData: { token: 'the JWT', 'cluster-id': values.clusterId } };
  return [apply({ id: 'secret', title: "Store the cluster's JWT", objects: [secret], namespace }), release];
}

async function explainPods(values: Kubenest, error: SlipwayError, kube: Kube): Promise<SlipwayError | undefined> {
  if (!['pod-crashing', 'pod-cannot-start', 'timed-out'].includes(error.code)) return undefined;
  const pods = await livePods(kube, namespaceOf(values), operatorPods(values));
  const stuck = pods.map(troubleOf).find((trouble) => trouble?.error.code === 'pod-cannot-start');
  if (stuck && /secret/i.test(stuck.text)) {
    return new SlipwayError(
      'kubenest-secret-incomplete',
      "The operator's Secret is missing the key token or cluster-id.",
      {
        evidence: stuck.error.evidence,
        fix: 'Add both keys to that Secret, or remove kubenest.operatorTokenSecret from chart-values.',
      },
    );
  }
  const crashing = pods.filter(({ status }) =>
    status?.containerStatuses?.some((each) => each.restartCount > 0 && !each.ready),
  );
  if (crashing.length === 0) return undefined;
  const message = 'The operator keeps crashing, which usually means an invalid or expired JWT.';
  const evidence = lastLines(await readLogs(kube, crashing), 3);
  return new SlipwayError('kubenest-operator-crashing', message, { evidence, fix: NEW_TOKEN });
}
