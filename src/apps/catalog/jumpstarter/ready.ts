import { SlipwayError } from '../../../engine/errors.ts';
import { doneIf } from '../../../engine/step.ts';
import type { Kube } from '../../../kube/client.ts';
import type { KubeObject } from '../../../kube/objects.ts';
import { DEPLOYMENTS, PODS } from '../../../kube/resources.ts';
import { unreadyWorkloads, waitForWorkloads } from '../../../kube/rollout.ts';
import { type AppStep, currentCondition, lastErrorIn, logsOf, type NotReady } from '../../framework/index.ts';
import { waitOut } from '../../framework/parts/wait.ts';
import type { Jumpstarter } from './inputs.ts';

const NOT_READY = 'jumpstarter-not-ready';
const OPERATOR_PODS = 'app.kubernetes.io/name=jumpstarter-operator';

/** The operator reports Ready while old pods still serve, so the rollouts of its Deployments are awaited too. */
export function awaitReady(resource: KubeObject, values: Jumpstarter): AppStep {
  return {
    id: 'ready',
    title: 'Wait until Jumpstarter is ready',
    source: 'nothing',
    async inspect({ kube }) {
      if (blockerOf(await kube.read(resource), values)) return 'needed';
      return doneIf((await unreadyWorkloads(kube, await deploymentsOf(kube, resource))).length === 0);
    },
    async apply(context) {
      const { kube } = context;
      const untilPods = async (): Promise<NotReady | undefined> => {
        const live = await kube.read(resource);
        const cause = falseCondition(live, values);
        return cause?.type.includes('Deployment') ? undefined : blockerOf(live, values);
      };
      await waitOut(untilPods, context);
      await waitForWorkloads(kube, await deploymentsOf(kube, resource), context);
      await waitOut(async () => blockerOf(await kube.read(resource), values), context);
    },
    async explain({ code, message, evidence, fix }, kube) {
      if (/^(image-|pod-|timed-out)/.test(code)) return new SlipwayError(NOT_READY, message, { evidence, fix });
      if (code !== NOT_READY || evidence) return undefined;
      // While it cannot reconcile, as when no CA is issued, the operator writes no condition.
      const log = await logsOf(kube, await kube.list(PODS, { labels: OPERATOR_PODS }));
      return new SlipwayError(code, message, { evidence: lastErrorIn(log), fix });
    },
  };
}

async function deploymentsOf(kube: Kube, { kind, metadata: { name, namespace } }: KubeObject): Promise<KubeObject[]> {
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
    [
      'CertManagerAvailable',
      'The operator does not find cert-manager',
      'Install it, or give --set cert-manager=false.',
    ],
    ['IssuerReady', 'The certificate issuer is not ready', see('issuers,clusterissuers')],
    [
      'ControllerCertificateReady',
      "The controller's certificate is not issued",
      see(`certificate ${name}-controller-tls`),
    ],
    ['RouterCertificatesReady', "A router's certificate is not issued", see('certificates')],
    ['ControllerDeploymentReady', 'The controller does not run', see('pods')],
    ['RouterDeploymentsReady', 'A router does not run', see('pods')],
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
