import ipaddr from 'ipaddr.js';
import * as parse from '../../../settings/parsers.ts';
import type { ValuesOf } from '../../../settings/setting.ts';
import { sshNode, sshUser } from '../../../settings/table/fleet.ts';
import { type Inputs, yamlFile } from '../../framework/inputs.ts';

/** A values file for one item of the deploy path, with its content. Without a file, it removes the earlier values. */
export interface ItemValues {
  item: string;
  file?: string;
  values?: object;
}

/** The vendor's templates put these between quotes, unescaped. */
export const templateSafe = parse.matching(/^[^"'\\\p{Cc}]+$/u, 'free of quotes, backslashes and control characters');

const itemValues: parse.Parser<ItemValues> = (value) => {
  const [, item, file] = /^([\w-]+)\s*=\s*(.+)$/.exec(value) ?? [];
  if (!item || !file) throw new parse.InvalidValue('must be ITEM=FILE, such as controller=values.yaml, or ITEM=none');
  const name = item.toLowerCase();
  return file.toLowerCase() === 'none'
    ? { item: name }
    : { item: name, file: parse.path(file), values: yamlFile(file) };
};

const network: parse.Parser<string> = (value) => {
  const family = ipaddr.IPv4.isValidCIDRFourPartDecimal(value) ? ipaddr.IPv4 : ipaddr.IPv6;
  if (!family.isValidCIDR(value)) throw new parse.InvalidValue('must be a network such as 10.10.0.0/16');
  const whole = `${family.networkAddressFromCIDR(value)}/${value.split('/')[1]}`;
  if (whole !== ipaddr.parseCIDR(value).join('/')) {
    throw new parse.InvalidValue(`has host bits set: write ${whole}, or the address with the longest prefix`);
  }
  return whole;
};

const credential = (variable: string) => ({ required: true, secret: true, variables: [variable] }) as const;

export const INPUTS = {
  checkout: { help: 'The nvke checkout, at the release to install', parser: parse.path, required: true },
  sitespec: { help: 'The site spec that was used for the bootstrap', parser: parse.path, required: true },
  stackConfig: { help: 'The stack config, a JSON file', parser: parse.path, required: true },
  release: { help: 'A release.json, to use instead of staged images', parser: parse.path },
  admit: {
    help: 'The networks that may call the API: those of the nodes, the tenants and the operators',
    parser: network,
    repeats: 'commas',
    required: true,
  },
  nicoToken: { help: "NICo's API token", parser: templateSafe, ...credential('NVKECTL_NICO_TOKEN') },
  nodeUser: {
    help: 'The user account to create on workload nodes',
    parser: templateSafe,
    default: 'nvke',
    variables: ['NVKECTL_NODE_USER'],
  },
  nodePassword: { help: 'The password of that account', parser: templateSafe, ...credential('NVKECTL_NODE_PASSWORD') },
  databasePassword: {
    help: "The database's password, which can never change",
    parser: parse.matching(/^\P{Cc}+$/u, 'one line'),
    ...credential('NVKECTL_DATABASE_PASSWORD'),
  },
  spireCaCert: {
    help: 'The file of the SPIRE CA that the bootstrap used, if it used one',
    parser: parse.path,
    variables: ['NVKECTL_SPIRE_CA_CERT_FILE'],
  },
  spireCaKey: { help: "The file of that CA's key", parser: parse.path, variables: ['NVKECTL_SPIRE_CA_KEY_FILE'] },
  valuesFor: {
    help: 'ITEM=FILE: Helm values for one item of the deploy path; ITEM=none drops them',
    parser: itemValues,
    repeats: true,
    confidential: true,
  },
  images: { help: 'An archive of the two images to stage, instead of building it with nerdctl', parser: parse.path },
  controllerImage: {
    help: 'The controller image that was used for the bootstrap',
    parser: parse.imageName,
    default: 'nke-controller:latest',
  },
  nodes: {
    help: "The SSH addresses of the nodes; by default each node's InternalIP",
    parser: sshNode,
    repeats: 'commas',
  },
  sshUser: { help: 'A user on the nodes with passwordless sudo', parser: sshUser },
  sshKey: { help: "That user's private key file", parser: parse.path },
  address: {
    help: "The address at which this machine reaches the API's NodePort; by default the site's address",
    parser: parse.hostOrAddress,
  },
  capiVersion: { help: "Cluster API's version; by default the one that the checkout pins", parser: parse.release },
} as const satisfies Inputs;

export type NvkeValues = ValuesOf<typeof INPUTS>;
