import { PINNED_APPS } from '../../../download/versions.ts';
import * as parse from '../../../settings/parsers.ts';
import type { ValuesOf } from '../../../settings/setting.ts';
import { type Inputs, location, word, yamlFile } from '../../framework/inputs.ts';

/** The URL is not normalised, since it must exactly match the `iss` claim of tokens, including any trailing slash. */
const issuerUrl = parse.matching(/^https:\/\/[^\s@?#]+$/, 'an https URL, exactly as the provider writes it');

export const INPUTS = {
  baseDomain: { help: 'The parent domain of the grpc., login. and router. host names', parser: parse.dnsName },
  version: { help: "Jumpstarter's release", parser: parse.release, default: PINNED_APPS.jumpstarter },
  name: { help: 'The name of the Jumpstarter resource', parser: parse.dnsLabel, default: 'jumpstarter' },
  namespace: { help: 'The namespace of that resource', parser: parse.dnsLabel, default: 'jumpstarter-lab' },
  operator: {
    help: 'How the operator is installed: manifest or olm',
    parser: parse.oneOf(['manifest', 'olm']),
    default: 'manifest',
  },
  manifest: { help: 'The URL or path of a custom operator-installer.yaml', parser: location },
  olmNamespace: { help: "The Subscription's namespace", parser: parse.dnsLabel, default: 'openshift-operators' },
  olmCatalog: {
    help: 'The catalog, as NAMESPACE/NAME',
    parser: parse.matching(/^[a-z0-9-]+\/[a-z0-9.-]+$/, 'NAMESPACE/NAME'),
    default: 'openshift-marketplace/community-operators',
  },
  operatorImage: { help: "The operator's image, instead of the release's", parser: parse.imageName },
  image: { help: "The image of the controller and the routers, instead of the release's", parser: parse.imageName },
  imagePullPolicy: {
    help: 'The pull policy of that image',
    parser: word('Always', 'IfNotPresent', 'Never'),
    default: 'IfNotPresent',
  },
  controllers: { help: 'The number of controllers', parser: parse.integer(1, 100), default: 1 },
  routers: {
    help: 'The number of routers; several are named router-0., router-1. and so on',
    parser: parse.integer(1, 100),
    default: 1,
  },
  expose: {
    help: 'How Jumpstarter is exposed: ingress, traefik or route; detected from the cluster',
    parser: parse.oneOf(['ingress', 'traefik', 'route'], { nginx: 'ingress', openshift: 'route', routes: 'route' }),
  },
  ingressClass: { help: "The IngressClass; by default the cluster's default or only one", parser: parse.dnsName },
  port: {
    help: "The ingress controller's TLS port, as clients reach it",
    parser: parse.integer(1, 65535),
    default: 443,
  },
  certManager: { help: 'Use cert-manager to issue the certificates', parser: parse.boolean, default: true },
  issuer: { help: 'An issuer for the gRPC certificates, which are otherwise self-signed', parser: parse.dnsName },
  issuerKind: { help: 'The kind of that issuer', parser: word('Issuer', 'ClusterIssuer'), default: 'Issuer' },
  acmeIssuer: { help: "An ACME ClusterIssuer for the login page's certificate", parser: parse.dnsName },
  loginTlsSecret: { help: "A Secret that contains the login page's certificate", parser: parse.dnsName },
  oidcIssuer: { help: "An OIDC provider's issuer URL", parser: issuerUrl },
  oidcAudiences: { help: 'The audiences that OIDC tokens may have', parser: parse.text, repeats: 'commas' },
  oidcUsernameClaim: {
    help: "The token claim that contains the user's name",
    parser: parse.text,
    default: 'preferred_username',
  },
  oidcUsernamePrefix: { help: 'The prefix for that user name', parser: parse.text, default: 'oidc:' },
  spec: { help: "A YAML file that is merged over the resource's spec", parser: yamlFile, confidential: true },
} as const satisfies Inputs;

export type Jumpstarter = ValuesOf<typeof INPUTS>;
