import { type KubeObject, named } from '../../kube/objects.ts';
import { SECRETS } from '../../kube/resources.ts';
import {
  type Action,
  apply,
  type Blocker,
  badInput,
  check,
  checkClusterAdmin,
  currentCondition,
  defineApp,
  wait,
} from '../framework/index.ts';
import { certManager } from '../prerequisites.ts';
import { checkDns, checkExposure, checkIssuers, detectExposure } from './checks.ts';
import { INPUTS, type Jumpstarter } from './inputs.ts';
import { operatorParts, trackOlmOperator } from './operator.ts';
import { hostsOf, passthroughOf, resourceOf, TCP_ROUTES } from './resource.ts';

export const JUMPSTARTER = defineApp({
  name: 'jumpstarter',
  summary: "Jumpstarter's operator, controller and routers, for sharing test hardware",
  inputs: INPUTS,

  detect: detectExposure,

  requires: ({ expose }) => (expose === 'route' ? [] : ['baseDomain']),

  validate({ certManager, issuer, acmeIssuer, expose, oidcIssuer, oidcAudiences }) {
    if (!certManager && (issuer || acmeIssuer)) throw badInput('issuer and acme-issuer need cert-manager=true.');
    if (acmeIssuer && expose === 'route') {
      throw badInput(
        'acme-issuer works only with an Ingress.',
        'For a Route, name a certificate with login-tls-secret.',
      );
    }
    if (!oidcIssuer !== (oidcAudiences.length === 0)) throw badInput('oidc-issuer and oidc-audiences go together.');
  },

  prerequisites: (values) => (values.certManager ? [certManager()] : []),

  parts(values) {
    const resource = resourceOf(values);
    return [
      checkClusterAdmin,
      ...[checkExposure, checkDns, checkIssuers].map((look) => check((context) => look(values, context))),
      ...operatorParts(values),
      apply({
        id: 'resource',
        title: 'Create the Jumpstarter resource',
        objects: [resource],
        namespace: values.namespace,
      }),
      ...(values.expose === 'traefik' ? throughTraefik(values) : []),
      wait({
        id: 'ready',
        title: 'Wait until Jumpstarter is ready',
        until: async ({ kube }) => blockerOf(await kube.read(resource), values),
      }),
    ];
  },

  beforeRemoval: ({ operator, olmNamespace }) => (operator === 'olm' ? [trackOlmOperator(olmNamespace)] : []),

  leaves: ({ namespace }) =>
    ['jumpstarter-controller-secret', 'jumpstarter-router-secret'].map((name) => named(SECRETS, name, namespace)),

  nextSteps: (values) =>
    values.baseDomain
      ? [`These names must lead to port ${values.port} of the ingress controller: ${hostsOf(values).join(', ')}.`]
      : [`\`oc -n ${values.namespace} get routes\` shows its addresses.`],
});

function throughTraefik(values: Jumpstarter): Action[] {
  return [
    wait({
      id: 'traefik',
      title: "Wait for Traefik's CRDs",
      until: async ({ kube }) =>
        (await kube.endpoint(TCP_ROUTES)) ? undefined : { message: 'Traefik has no IngressRouteTCP CRD' },
    }),
    apply({ id: 'passthrough', title: 'Pass gRPC through Traefik', objects: [passthroughOf(values)] }),
  ];
}

/** The first false condition is the cause of those after it. */
export function blockerOf(live: KubeObject | undefined, { name, namespace }: Jumpstarter): Blocker | undefined {
  if (currentCondition(live, 'Ready')?.status === 'True') return undefined;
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
  const code = 'jumpstarter-not-ready';
  for (const [type, message, fix] of causes) {
    const found = currentCondition(live, type);
    if (found?.status === 'False') return { code, message: `${message} (${type})`, evidence: found.message, fix };
  }
  return {
    code,
    message: 'The operator has not reported Jumpstarter ready',
    evidence: currentCondition(live, 'Ready')?.message,
    fix: "See the operator's log.",
  };
}
