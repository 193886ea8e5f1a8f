import { SlipwayError } from '../../../engine/errors.ts';
import { type Finding, fail, pass, skip, warn } from '../../../engine/findings.ts';
import { valueAt } from '../../../engine/values.ts';
import { lastLines } from '../../../host/exec.ts';
import type { Kube } from '../../../kube/client.ts';
import { findRelease, valuesOf } from '../../../kube/helm/release.ts';
import { type AppStep, defineApp } from '../../framework/app.ts';
import { check } from '../../framework/index.ts';
import { badInput } from '../../framework/inputs.ts';
import { checkClusterAdmin } from '../../framework/parts/check.ts';
import { http } from '../../framework/parts/http.ts';
import { waitForLog } from '../../framework/parts/wait.ts';
import { argoCd, certManager } from '../../prerequisites.ts';
import { authorization, clusterUrl, fetchCredentials } from './backend.ts';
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
const LINK_MS = 120_000;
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
      throw badInput(`The remembered JWT is that of the cluster ${before.clusterId}.`, NEW_TOKEN);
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
    verifyLink(values),
  ],

  beforeRemoval(values) {
    const names = Object.entries(bundled(values)).flatMap(([key, on]) => (on ? BUNDLE_NAMES[key as 'gitea'] : []));
    const message = `${names.join(', ')} came with the release and will go with it, whatever else uses that.`;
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
      : skip('token', 'It is yet to be fetched.');
  }
  return warn('token', `The JWT expires at ${expiry.toISOString()}.`, NEW_TOKEN);
}

function checkHub({ hubUrl }: Kubenest): Finding {
  const hub = URL.parse(hubUrl ?? '');
  if (!hub) return skip('hub', 'The backend will name the hub.');
  if (hub.protocol !== 'wss:') {
    return fail('hub', `${hubUrl} is not encrypted, and a production hub refuses that.`, 'Give hub-url with wss://.');
  }
  if (hub.pathname === '/') return warn('hub', `${hubUrl} has no path.`, "A hub's is usually /ws/operator.");
  return pass('hub', `The hub is ${hubUrl}.`);
}

/** Two of either fight over the same CRDs and webhooks. */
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
      findings.push(fail(id, `The cluster has ${other.title}, and a second would clash.`, `Give --set ${id}=false.`));
    } else if (!bundled(values)[key] && isOurs && installed.scope) {
      const message = `The cluster's ${other.title} came with the release, and would go, leaving none.`;
      findings.push(fail(id, message, 'Uninstall kubenest, then install it again with --with-prerequisites.'));
    }
  }
  return findings;
}

function verifyLink(values: Kubenest): AppStep {
  const step = { id: 'link', title: 'Wait until the operator is connected to the hub', timeoutMs: LINK_MS };
  const code = 'kubenest-not-connected';
  const message = `The operator runs, but has not connected to ${values.hubUrl}`;
  const fix = 'Check that the hub is up, that pods can reach it, and that its address has wss:// and the right path.';
  if (values.apiUrl && values.apiToken) {
    return http({
      ...step,
      url: clusterUrl(values),
      headers: authorization(values),
      expect: { json: { status: 'connected' } },
      explain: async (error) =>
        /status 40[13]/.test(error.message)
          ? new SlipwayError('kubenest-backend', 'The backend refuses the API token, so the link is not verified.', {
              fix: "Give a valid one in SLIPWAY_KUBENEST_API_TOKEN, or go by the operator's log with --set api-token=.",
            })
          : new SlipwayError(code, `${message}.`, { evidence: error.message, fix }),
    });
  }
  return waitForLog({
    ...step,
    namespace: namespaceOf(values),
    selector: operatorPods(values),
    texts: ['WebSocket connection established'],
    // The guide's wording.
    pattern: /(?<!\b(not|never|longer) (yet )?)\bconnected to hub/i,
    diagnose: (log) => ({ code, message, evidence: lastLines(log, 3), fix: /\b40[13]\b/.test(log) ? NEW_TOKEN : fix }),
  });
}
