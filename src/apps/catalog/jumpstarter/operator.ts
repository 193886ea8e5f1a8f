import { SlipwayError } from '../../../engine/errors.ts';
import { fail, pass } from '../../../engine/findings.ts';
import { doneIf } from '../../../engine/plan.ts';
import { valueAt } from '../../../engine/values.ts';
import { parseImage } from '../../../host/image-name.ts';
import type { Kube } from '../../../kube/client.ts';
import { DEPLOYMENTS, type KubeObject, named, PODS } from '../../../kube/objects.ts';
import { unreadyWorkloads, waitForWorkloads } from '../../../kube/rollout.ts';
import type { AppPart, AppStep } from '../../framework/app.ts';
import { APP_LABEL, entryOf, isOwned } from '../../framework/inventory.ts';
import { apply } from '../../framework/parts/apply.ts';
import { check } from '../../framework/parts/check.ts';
import {
  currentCondition,
  lastErrorIn,
  type NotReady,
  readLogs,
  wait,
  waitForProbe,
} from '../../framework/parts/wait.ts';
import type { Jumpstarter } from './inputs.ts';
import { imageOf } from './resource.ts';

const REPOSITORY = 'https://github.com/jumpstarter-dev/jumpstarter';
const PACKAGE = 'jumpstarter-operator';
const SUBSCRIPTIONS = { apiVersion: 'operators.coreos.com/v1alpha1', kind: 'Subscription' };
const VERSIONS = { ...SUBSCRIPTIONS, kind: 'ClusterServiceVersion' };

export function operatorParts(values: Jumpstarter): AppPart[] {
  return values.operator === 'olm' ? byOlm(values) : [byManifest(values)];
}

function byManifest(values: Jumpstarter): AppStep {
  const { version, manifest } = values;
  const released = imageOf('operator', values);
  // The installer of v0.8.1 would use the `latest` tag.
  const images = { [parseImage(released).name]: values.operatorImage ?? released };
  const step = { id: 'operator', title: 'Install the Jumpstarter operator', images };
  if (manifest) return apply({ ...step, from: manifest.includes('://') ? { url: manifest } : manifest });
  return apply({
    ...step,
    from: { url: `${REPOSITORY}/releases/download/${version}/operator-installer.yaml`, pinned: true },
    inGit: { git: { repository: REPOSITORY, ref: version }, path: 'controller/deploy/operator/config/default', images },
  });
}

function byOlm({ olmNamespace, olmCatalog }: Jumpstarter): AppPart[] {
  const [sourceNamespace, source] = olmCatalog.split('/');
  const subscription = {
    ...named(SUBSCRIPTIONS, PACKAGE, olmNamespace),
    spec: { name: PACKAGE, channel: 'alpha', source, sourceNamespace, installPlanApproval: 'Automatic' },
  };
  return [
    check(async ({ kube }) =>
      (await kube.endpoint(SUBSCRIPTIONS))
        ? pass('olm', 'The cluster has OLM.')
        : fail('olm', 'The cluster has no Operator Lifecycle Manager.', 'Install it, or pass --set operator=manifest.'),
    ),
    apply({ id: 'operator', title: 'Subscribe to the Jumpstarter operator', objects: [subscription] }),
    wait({
      id: 'olm',
      title: 'Wait until OLM has installed the operator',
      async until({ kube }) {
        const live = await kube.read(subscription);
        const version = await installedVersion(kube, live);
        if (valueAt(version, 'status', 'phase') === 'Succeeded') return undefined;
        const conditions = (valueAt(live, 'status', 'conditions') ?? []) as { status: string; message?: string }[];
        return {
          code: 'jumpstarter-olm',
          message: version
            ? `${version.metadata.name} has not succeeded`
            : 'OLM has not created a ClusterServiceVersion',
          evidence:
            (valueAt(version, 'status', 'message') as string) ??
            conditions.find(({ status }) => status === 'True')?.message,
          fix: `Check that the catalog ${olmCatalog} offers ${PACKAGE}, and that ${olmNamespace} has an OperatorGroup.`,
        };
      },
    }),
  ];
}

/**
 * Deleting the Subscription does not remove the operator. OLM may have upgraded it, so it is looked up at uninstall.
 */
export function trackOlmOperator(namespace: string | undefined): AppStep {
  const id = 'olm-version';
  const find = async (kube: Kube, owner: string): Promise<KubeObject | undefined> => {
    const subscription = await kube.read(named(SUBSCRIPTIONS, PACKAGE, namespace));
    return subscription && isOwned(subscription, owner) ? installedVersion(kube, subscription) : undefined;
  };
  return {
    id,
    title: 'Find the operator that OLM installed',
    inspect: async ({ kube, record }) => doneIf(!(await find(kube, record.owner))),
    async apply({ kube, record }) {
      const version = await find(kube, record.owner);
      if (!version) return;
      // It is listed first so that it is removed last, since OLM reinstalls the operator while the Subscription exists.
      await record.update({ parts: [...new Set([id, ...record.details.parts])] });
      await record.track([entryOf(id, version)]);
      await kube.patch(version, { metadata: { labels: { [APP_LABEL]: record.owner } } });
    },
  };
}

async function installedVersion(kube: Kube, subscription: KubeObject | undefined): Promise<KubeObject | undefined> {
  const name = valueAt(subscription, 'status', 'installedCSV');
  return typeof name === 'string' ? kube.read(named(VERSIONS, name, subscription?.metadata.namespace)) : undefined;
}

const NOT_READY = 'jumpstarter-not-ready';
const OPERATOR_PODS = 'app.kubernetes.io/name=jumpstarter-operator';

/** The operator reports Ready while old pods are still serving, so this also waits for its Deployments to roll out. */
export function awaitReady(resource: KubeObject, values: Jumpstarter): AppStep {
  return {
    id: 'ready',
    title: 'Wait until Jumpstarter is ready',
    source: 'nothing',
    async inspect({ kube }) {
      if (blockerOf(await kube.read(resource), values)) return 'needed';
      return doneIf((await unreadyWorkloads(kube, await listDeployments(kube, resource))).length === 0);
    },
    async apply(context) {
      const { kube } = context;
      const untilPods = async (): Promise<NotReady | undefined> => {
        const live = await kube.read(resource);
        const cause = falseCondition(live, values);
        return cause?.type.includes('Deployment') ? undefined : blockerOf(live, values);
      };
      await waitForProbe(untilPods, context);
      await waitForWorkloads(kube, await listDeployments(kube, resource), context);
      await waitForProbe(async () => blockerOf(await kube.read(resource), values), context);
    },
    async explain({ code, message, evidence, fix }, kube) {
      if (/^(image-|pod-|timed-out)/.test(code)) return new SlipwayError(NOT_READY, message, { evidence, fix });
      if (code !== NOT_READY || evidence) return undefined;
      // The operator writes no condition while it cannot reconcile, for example when no CA has been issued.
      const log = await readLogs(kube, await kube.list(PODS, { labels: OPERATOR_PODS }));
      return new SlipwayError(code, message, { evidence: lastErrorIn(log), fix });
    },
  };
}

async function listDeployments(kube: Kube, { kind, metadata: { name, namespace } }: KubeObject): Promise<KubeObject[]> {
  return (await kube.list(DEPLOYMENTS, { namespace })).filter(({ metadata }) =>
    metadata.ownerReferences?.some((owner) => owner.kind === kind && owner.name === name),
  );
}

/** The first false condition is the cause of those after it. */
function falseCondition(
  live: KubeObject | undefined,
  { name, namespace }: Jumpstarter,
): (NotReady & { type: string }) | undefined {
  const see = (what: string): string => `See \`kubectl -n ${namespace} describe ${what}\`.`;
  const causes = [
    ['CertManagerAvailable', 'The operator cannot find cert-manager', 'Install it, or pass --set cert-manager=false.'],
    ['IssuerReady', 'The certificate issuer is not ready', see('issuers,clusterissuers')],
    [
      'ControllerCertificateReady',
      "The controller's certificate is not issued",
      see(`certificate ${name}-controller-tls`),
    ],
    ['RouterCertificatesReady', "A router's certificate is not issued", see('certificates')],
    ['ControllerDeploymentReady', 'The controller is not running', see('pods')],
    ['RouterDeploymentsReady', 'A router is not running', see('pods')],
  ] as const;
  for (const [type, message, fix] of causes) {
    const found = currentCondition(live, type);
    if (found?.status === 'False')
      return { type, code: NOT_READY, message: `${message} (${type})`, evidence: found.message, fix };
  }
  return undefined;
}

export function blockerOf(live: KubeObject | undefined, values: Jumpstarter): NotReady | undefined {
  const ready = currentCondition(live, 'Ready');
  if (ready?.status === 'True') return undefined;
  return (
    falseCondition(live, values) ?? {
      code: NOT_READY,
      message: 'The operator has not reported Jumpstarter ready',
      evidence: ready?.message,
      fix: "See the operator's log.",
    }
  );
}
