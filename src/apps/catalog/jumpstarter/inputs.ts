import { PINNED_APPS } from '../../../download/versions.ts';
import * as parse from '../../../settings/parsers.ts';
import type { ValuesOf } from '../../../settings/setting.ts';
import { type Inputs, location, word, yamlFile } from '../../framework/inputs.ts';

/** Kept as typed, since it must equal the `iss` of tokens to the last slash. */
const issuerUrl = parse.matching(/^https:\/\/[^\s@?#]+$/, 'an https address, just as the provider writes it');

export const INPUTS = {
  baseDomain: { help: 'The domain under which grpc., login. and router. lie', parser: parse.dnsName },
  version: { help: "Jumpstarter's release", parser: parse.release, default: PINNED_APPS.jumpstarter },
  name: { help: "The resource's name", parser: parse.dnsLabel, default: 'jumpstarter' },
  namespace: { help: 'Its namespace', parser: parse.dnsLabel, default: 'jumpstarter-lab' },
  operator: {
    help: 'How the operator is installed: manifest or olm',
    parser: parse.oneOf(['manifest', 'olm']),
    default: 'manifest',
  },
  manifest: { help: 'Another operator-installer.yaml, by address or path', parser: location },
  olmNamespace: { help: "The Subscription's namespace", parser: parse.dnsLabel, default: 'openshift-operators' },
  olmCatalog: {
    help: 'The catalog, as NAMESPACE/NAME',
    parser: parse.matching(/^[a-z0-9-]+\/[a-z0-9.-]+$/, 'NAMESPACE/NAME'),
    default: 'openshift-marketplace/community-operators',
  },
  operatorImage: { help: "The operator's image, in place of the release's", parser: parse.imageName },
  image: { help: "The image of the controller and the routers, in place of the release's", parser: parse.imageName },
  imagePullPolicy: {
    help: 'Its pull policy',
    parser: word('Always', 'IfNotPresent', 'Never'),
    default: 'IfNotPresent',
  },
  controllers: { help: 'How many controllers', parser: parse.integer(1, 100), default: 1 },
  routers: {
    help: 'How many routers; several are router-0., router-1. and so on',
    parser: parse.integer(1, 100),
    default: 1,
  },
  expose: {
    help: 'How it is reached: ingress, traefik or route; read from the cluster',
    parser: parse.oneOf(['ingress', 'traefik', 'route'], { nginx: 'ingress', openshift: 'route', routes: 'route' }),
  },
  ingressClass: { help: "The IngressClass; the cluster's default or only one", parser: parse.dnsName },
  port: {
    help: "The port on which clients reach the ingress controller's TLS",
    parser: parse.integer(1, 65535),
    default: 443,
  },
  certManager: { help: 'Have cert-manager issue the certificates', parser: parse.boolean, default: true },
  issuer: { help: 'An issuer for the gRPC certificates, which are otherwise self-signed', parser: parse.dnsName },
  issuerKind: { help: 'Its kind', parser: word('Issuer', 'ClusterIssuer'), default: 'Issuer' },
  acmeIssuer: { help: "An ACME ClusterIssuer for the login page's certificate", parser: parse.dnsName },
  loginTlsSecret: { help: "A Secret that holds the login page's certificate", parser: parse.dnsName },
  oidcIssuer: { help: "An OIDC provider's issuer address", parser: issuerUrl },
  oidcAudiences: { help: 'The audiences that its tokens may have', parser: parse.text, repeats: 'commas' },
  oidcUsernameClaim: {
    help: "The claim that holds the user's name",
    parser: parse.text,
    default: 'preferred_username',
  },
  oidcUsernamePrefix: { help: 'What goes in front of that name', parser: parse.text, default: 'oidc:' },
  spec: { help: "A YAML file that is merged over the resource's spec", parser: yamlFile, confidential: true },
} as const satisfies Inputs;

export type Jumpstarter = ValuesOf<typeof INPUTS>;
