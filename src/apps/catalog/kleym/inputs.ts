import { lt, valid } from 'semver';
import { PINNED_APPS } from '../../../download/versions.ts';
import { boolean, dnsName, InvalidValue, imageName, matching, type Parser, url } from '../../../settings/parsers.ts';
import { gitRef, type Inputs, type ValuesOf } from '../../framework/index.ts';

/** The first whose trust domain can be set. */
const OLDEST = 'v0.7.2';

export const isOlderThan = (ref: string, version: string): boolean => !!valid(ref) && lt(ref, version);

const ref: Parser<string> = (value) => {
  const written = gitRef(value).replace(/^v?(?=\d+\.\d+\.\d+)/i, 'v');
  if (isOlderThan(written, OLDEST))
    throw new InvalidValue(`must be ${OLDEST} or later: earlier ones have a fixed trust domain`);
  return written;
};

const trustDomain: Parser<string> = (value) =>
  matching(
    /^[a-z0-9._-]{1,255}$/,
    'a bare name such as example.org, with no spiffe:// and no slash',
  )(value.toLowerCase());

export const INPUTS = {
  trustDomain: { help: "SPIRE's trust domain; read from SPIRE where it runs", parser: trustDomain, required: true },
  className: { help: "The class of SPIRE's controller manager, if it has one", parser: dnsName },
  ref: { help: 'The branch, tag or commit', parser: ref, default: PINNED_APPS.kleym },
  image: { help: "The operator's image, in place of the one that matches the ref", parser: imageName },
  repository: { help: 'The Git repository', parser: url, default: 'https://github.com/sonda-red/kleym' },
  serviceMonitor: { help: 'Have Prometheus scrape the operator', parser: boolean, default: false },
  prometheusAccount: {
    help: "Prometheus's ServiceAccount, as NAMESPACE/NAME; read from the cluster, else monitoring/prometheus",
    parser: matching(/^[a-z0-9-]+\/[a-z0-9.-]+$/, 'NAMESPACE/NAME'),
  },
} as const satisfies Inputs;

export type Kleym = ValuesOf<typeof INPUTS>;
