import { mergeValues } from '../../../engine/values.ts';
import { type KubeObject, named } from '../../../kube/objects.ts';
import type { Jumpstarter } from './inputs.ts';

const JUMPSTARTERS = { apiVersion: 'operator.jumpstarter.dev/v1alpha1', kind: 'Jumpstarter' };
export const TCP_ROUTES = { apiVersion: 'traefik.io/v1alpha1', kind: 'IngressRouteTCP' };

export const imageOf = (part: 'operator' | 'controller', { version }: Jumpstarter): string =>
  `quay.io/jumpstarter-dev/jumpstarter-${part}:${version.slice(1)}`;

export const ingressClassOf = ({ ingressClass, expose }: Jumpstarter): string =>
  ingressClass ?? (expose === 'traefik' ? 'traefik' : 'nginx');

/** The operator replaces `$(replica)` with each router's number. */
const routerLabel = ({ routers }: Jumpstarter): string => (routers > 1 ? 'router-$(replica)' : 'router');

/** The gRPC host names, each with the Service that the operator creates for it. */
function grpcBackends(values: Jumpstarter): { host: string; service: string; port: number }[] {
  const routers = Array.from({ length: values.routers }, (_, index) => ({
    host: `${routerLabel(values).replace('$(replica)', String(index))}.${values.baseDomain}`,
    service: `${values.name}-router-${index}`,
    port: 8083,
  }));
  return [{ host: `grpc.${values.baseDomain}`, service: 'controller-grpc', port: 8082 }, ...routers];
}

export function hostsOf(values: Jumpstarter): string[] {
  return values.baseDomain ? [...grpcBackends(values).map(({ host }) => host), `login.${values.baseDomain}`] : [];
}

export function resourceOf(values: Jumpstarter): KubeObject {
  const { baseDomain, expose, acmeIssuer, loginTlsSecret } = values;
  const ingress = { enabled: true, class: ingressClassOf(values) };
  const route = { enabled: true };
  // Traefik ignores the operator's passthrough annotations, so with Traefik no Ingress is created for gRPC.
  const grpc = expose === 'route' ? { route } : expose === 'traefik' ? { clusterIP: { enabled: true } } : { ingress };
  const annotations = acmeIssuer ? { 'cert-manager.io/cluster-issuer': acmeIssuer } : undefined;
  const login = expose === 'route' ? { route } : { ingress: { ...ingress, annotations } };
  const endpoints = (label: string, way: object): object[] | undefined =>
    baseDomain ? [{ address: `${label}.${baseDomain}:${values.port}`, ...way }] : undefined;
  // OLM chooses the operator's version, so the release's image might not be compatible with it.
  const image = values.image ?? (values.operator === 'olm' ? undefined : imageOf('controller', values));
  const pods = { image, imagePullPolicy: values.imagePullPolicy };

  const spec = {
    baseDomain,
    certManager: certificatesOf(values),
    controller: {
      ...pods,
      replicas: values.controllers,
      grpc: { endpoints: endpoints('grpc', grpc) },
      login: { endpoints: endpoints('login', login), tls: loginTlsSecret && { secretName: loginTlsSecret } },
    },
    routers: { ...pods, replicas: values.routers, grpc: { endpoints: endpoints(routerLabel(values), grpc) } },
    authentication: values.oidcIssuer && { jwt: [authenticatorOf(values)] },
  };
  return { ...named(JUMPSTARTERS, values.name, values.namespace), spec: mergeValues([spec, values.spec ?? {}]) };
}

/** Routes TLS connections by host name directly to the controller and the routers. */
export function passthroughOf(values: Jumpstarter): KubeObject {
  const routes = grpcBackends(values).map(({ host, service, port }) => ({
    match: `HostSNI(\`${host}\`)`,
    services: [{ name: service, port }],
  }));
  return {
    ...named(TCP_ROUTES, `${values.name}-grpc`, values.namespace),
    spec: { entryPoints: ['websecure'], routes, tls: { passthrough: true } },
  };
}

function certificatesOf({ certManager, issuer, issuerKind }: Jumpstarter): object {
  if (!certManager) return { enabled: false };
  const server = issuer ? { issuerRef: { name: issuer, kind: issuerKind } } : { selfSigned: { enabled: true } };
  return { enabled: true, server };
}

function authenticatorOf(values: Jumpstarter): object {
  const { oidcIssuer: url, oidcAudiences: audiences } = values;
  return {
    // Kubernetes' authenticator refuses several audiences without a policy.
    issuer: { url, audiences, ...(audiences.length > 1 && { audienceMatchPolicy: 'MatchAny' }) },
    claimMappings: { username: { claim: values.oidcUsernameClaim, prefix: values.oidcUsernamePrefix } },
  };
}
