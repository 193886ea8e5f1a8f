import { lookup } from 'node:dns/promises';
import { type Finding, fail, pass, skip, warn } from '../../../engine/findings.ts';
import type { Kube } from '../../../kube/client.ts';
import {
  DAEMON_SETS,
  DEPLOYMENTS,
  describe,
  INGRESS_CLASSES,
  named,
  SECRETS,
  SERVICE_ACCOUNTS,
} from '../../../kube/objects.ts';
import { type AppStep, type CheckContext, defineApp, isOffline } from '../../framework/app.ts';
import { badInput } from '../../framework/inputs.ts';
import { apply } from '../../framework/parts/apply.ts';
import { check, checkClusterAdmin } from '../../framework/parts/check.ts';
import { wait } from '../../framework/parts/wait.ts';
import { certManager } from '../../prerequisites.ts';
import { INPUTS, type Jumpstarter } from './inputs.ts';
import { awaitReady, operatorParts, trackOlmOperator } from './operator.ts';
import { hostsOf, ingressClassOf, passthroughOf, resourceOf, TCP_ROUTES } from './resource.ts';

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
        'For a Route, specify a certificate with login-tls-secret.',
      );
    }
    if (!oidcIssuer !== (oidcAudiences.length === 0))
      throw badInput('oidc-issuer and oidc-audiences must be set together.');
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
      ? [`These names must point to port ${values.port} of the ingress controller: ${hostsOf(values).join(', ')}.`]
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

const ROUTES = { apiVersion: 'route.openshift.io/v1', kind: 'Route' };
const TRAEFIK = 'traefik.io/ingress-controller';
const NGINX = 'k8s.io/ingress-nginx';
const PASSTHROUGH = '--enable-ssl-passthrough';

async function detectExposure(values: Partial<Jumpstarter>, kube: Kube): Promise<Partial<Jumpstarter>> {
  if (values.expose === 'route') return {};
  if (!values.expose && !values.ingressClass && (await kube.endpoint(ROUTES))) return { expose: 'route' };
  const classes = await kube.list(INGRESS_CLASSES);
  const fitting = classes.filter(
    ({ spec }) => !values.expose || (spec?.controller === TRAEFIK) === (values.expose === 'traefik'),
  );
  const chosen = values.ingressClass
    ? classes.find(({ metadata }) => metadata.name === values.ingressClass)
    : (fitting.find(
        ({ metadata }) => metadata.annotations?.['ingressclass.kubernetes.io/is-default-class'] === 'true',
      ) ?? (fitting.length === 1 ? fitting[0] : undefined));
  if (chosen)
    return { ingressClass: chosen.metadata.name, expose: chosen.spec?.controller === TRAEFIK ? 'traefik' : 'ingress' };
  // In a new cluster, the bundled Traefik may not be installed yet.
  return classes.length === 0 && (values.ingressClass ?? 'traefik') === 'traefik' ? { expose: 'traefik' } : {};
}

async function checkExposure(values: Jumpstarter, { kube, cluster, settings }: CheckContext): Promise<Finding> {
  const id = 'passthrough';
  if (values.expose === 'route') {
    return (await kube.endpoint(ROUTES))
      ? pass(id, 'OpenShift Routes pass TLS through.')
      : fail('ingress', 'The cluster has no OpenShift Routes.', 'Pass --set expose=ingress or expose=traefik.');
  }
  const name = ingressClassOf(values);
  const classes = await kube.list(INGRESS_CLASSES);
  const found = classes.find(({ metadata }) => metadata.name === name);
  const bringsTraefik = cluster.capabilities.ours && cluster.capabilities.ingress && settings.ingress !== false;
  if (!found && values.expose === 'traefik' && bringsTraefik) {
    return pass(id, "The cluster's own Traefik, which is still starting, will pass TLS through.");
  }
  if (!found) {
    const names = classes.map(({ metadata }) => metadata.name).join(', ');
    return names
      ? fail('ingress', `There is no IngressClass ${name}.`, `Pass --set ingress-class with one of ${names}.`)
      : fail(
          'ingress',
          'The cluster has no ingress controller.',
          'Install one, for example with `slipway install --ingress`.',
        );
  }

  const controller = found.spec?.controller;
  if ((controller === TRAEFIK) !== (values.expose === 'traefik')) {
    const message = `The class ${name} is served by ${controller}, so gRPC connections would fail.`;
    return fail(id, message, `Pass --set expose=${controller === TRAEFIK ? 'traefik' : 'ingress'}.`);
  }
  if (controller === NGINX) return checkNginx(id, kube);
  if (controller !== TRAEFIK) {
    const message = `Slipway does not know whether ${controller} supports TLS passthrough.`;
    return warn(id, message, 'Enable TLS passthrough for the grpc. and router hosts.');
  }
  if (await kube.endpoint(TCP_ROUTES)) return pass(id, 'Traefik passes TLS through with an IngressRouteTCP.');
  const message = 'Traefik has no IngressRouteTCP CRD, which passthrough needs.';
  return fail(id, message, "Turn on Traefik's kubernetesCRD provider.");
}

async function checkNginx(id: string, kube: Kube): Promise<Finding> {
  const selection = { labels: 'app.kubernetes.io/name in (ingress-nginx,rke2-ingress-nginx)' };
  const workloads = [...(await kube.list(DEPLOYMENTS, selection)), ...(await kube.list(DAEMON_SETS, selection))];
  const args = workloads.flatMap(
    ({ spec }) => spec?.template.spec?.containers.flatMap((each) => each.args ?? []) ?? [],
  );
  if (args.some((arg) => arg === PASSTHROUGH || arg === `${PASSTHROUGH}=true`)) {
    return pass(id, 'ingress-nginx passes TLS through.');
  }
  if (!workloads[0]) {
    return warn(id, 'The ingress-nginx controller was not found.', `Make sure that it runs with ${PASSTHROUGH}.`);
  }
  const fix = `Add ${PASSTHROUGH} to the arguments of ${describe(workloads[0])}.`;
  return fail(id, 'ingress-nginx does not pass TLS through, so gRPC would fail.', fix);
}

/** This is only a warning, since clients may use a different resolver and the DNS records may be created later. */
async function checkDns(values: Jumpstarter, { settings }: CheckContext): Promise<Finding> {
  const hosts = hostsOf(values);
  if (hosts.length === 0) return skip('dns', "The operator takes the host names from OpenShift's own domain.");
  if (isOffline(settings)) return skip('dns', 'A dry run looks up names only with --online.');
  const answers = await Promise.allSettled(hosts.map((host) => lookup(host)));
  const unknown = hosts.filter((_, index) => answers[index]?.status === 'rejected');
  if (unknown.length === 0) return pass('dns', `${hosts.join(', ')} resolve.`);
  const fix = `Point *.${values.baseDomain} at the ingress controller.`;
  return warn('dns', `This machine cannot resolve ${unknown.join(', ')}.`, fix);
}

async function checkIssuers(values: Jumpstarter, { kube }: CheckContext): Promise<Finding[]> {
  const checkIssuer = async (
    id: string,
    kind: string,
    name: string | undefined,
    inputs: string,
  ): Promise<Finding[]> => {
    if (!name) return [];
    const namespace = kind === 'Issuer' ? values.namespace : undefined;
    const issuer = named({ apiVersion: 'cert-manager.io/v1', kind }, name, namespace);
    if (await kube.read(issuer)) return [pass(id, `${describe(issuer)} exists.`)];
    return [fail(id, `${describe(issuer)} does not exist.`, `Create it, or correct ${inputs}.`)];
  };
  return [
    ...(await checkIssuer('issuer', values.issuerKind, values.issuer, 'issuer and issuer-kind')),
    ...(await checkIssuer('acme-issuer', 'ClusterIssuer', values.acmeIssuer, 'acme-issuer')),
  ];
}
