import { named } from '../../../kube/objects.ts';
import { SECRETS, SERVICE_ACCOUNTS } from '../../../kube/resources.ts';
import { type AppStep, apply, badInput, check, checkClusterAdmin, defineApp, wait } from '../../framework/index.ts';
import { certManager } from '../../prerequisites.ts';
import { checkDns, checkExposure, checkIssuers, detectExposure } from './checks.ts';
import { INPUTS, type Jumpstarter } from './inputs.ts';
import { operatorParts, trackOlmOperator } from './operator.ts';
import { awaitReady } from './ready.ts';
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
      awaitReady(resource, values),
    ];
  },

  beforeRemoval: ({ operator, olmNamespace }) => (operator === 'olm' ? [trackOlmOperator(olmNamespace)] : []),

  leaves: ({ name, namespace }) => [
    ...['jumpstarter-controller-secret', 'jumpstarter-router-secret'].map((each) => named(SECRETS, each, namespace)),
    named(SERVICE_ACCOUNTS, `${name}-controller-manager`, namespace),
  ],

  nextSteps: (values) =>
    values.baseDomain
      ? [`These names must lead to port ${values.port} of the ingress controller: ${hostsOf(values).join(', ')}.`]
      : [`\`oc -n ${values.namespace} get routes\` shows its addresses.`],
});

function throughTraefik(values: Jumpstarter): AppStep[] {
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
