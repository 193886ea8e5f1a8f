import { parseJson } from '../../../engine/values.ts';
import * as parse from '../../../settings/parsers.ts';
import type { ValuesOf } from '../../../settings/setting.ts';
import { chartLocation, gitRef, type Inputs, lines, word, yamlFile } from '../../framework/inputs.ts';

/** The chart adds 55 characters to the release name to build a Service name, which is limited to 63. */
const LONGEST_RELEASE = 8;

/** The claims of a JWT. Only the hub can check its signature. */
export function claimsOf(jwt: string): { exp?: unknown } | undefined {
  const [, payload] = /^[\w-]+\.([\w-]+)\.[\w-]+$/.exec(jwt) ?? [];
  const claims = parseJson(Buffer.from(payload ?? '', 'base64url').toString());
  return typeof claims === 'object' && claims ? claims : undefined;
}

const withoutBearer = (value: string): string => value.replace(/^bearer\s+/i, '');

const jwt: parse.Parser<string> = (value) => {
  if (!claimsOf(withoutBearer(value)))
    throw new parse.InvalidValue('must be a complete JWT: three parts joined by dots');
  return withoutBearer(value);
};

const hubUrl: parse.Parser<string> = (value) => {
  const parsed = /\s/.test(value) ? null : URL.parse(value);
  if (!parsed || !['ws:', 'wss:'].includes(parsed.protocol) || parsed.username || parsed.password) {
    throw new parse.InvalidValue('must be an address such as wss://hub.example.com/ws/operator');
  }
  return parsed.href;
};

const uuid = parse.lowerCase(parse.matching(/^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/, 'a UUID'));

const release: parse.Parser<string> = (value) => {
  if (value.length <= LONGEST_RELEASE) return parse.dnsLabel(value);
  throw new parse.InvalidValue(
    `may have ${LONGEST_RELEASE} characters at most, or the name of the chart's Service is too long`,
  );
};

const gitRepository: parse.Parser<string> = (value) => {
  const parsed = URL.parse(value);
  if (parsed?.password || (parsed?.username && parsed.protocol.startsWith('http'))) {
    throw new parse.InvalidValue('must not contain credentials: set git-token instead');
  }
  return parse.matching(/^(https?:\/\/|ssh:\/\/|[\w.-]+@)\S+$/, 'an https or SSH address of a Git repository')(value);
};

export const INPUTS = {
  clusterId: { help: "The cluster's ID in kubenest", parser: uuid, required: true },
  hubUrl: { help: "The hub's address, with its path", parser: hubUrl },
  token: { help: "The cluster's JWT", parser: jwt, secret: true },
  apiUrl: { help: 'The URL of the backend that provides the hub address and the JWT', parser: parse.url },
  apiToken: { help: 'A token for the backend', parser: (value) => parse.token(withoutBearer(value)), secret: true },
  api: {
    help: 'Which backend API call to use: auto, agent-credentials or install-command',
    parser: parse.oneOf(['auto', 'agent-credentials', 'install-command']),
    default: 'auto',
  },
  gitRepository: { help: 'The GitOps repository', parser: gitRepository },
  gitBranch: { help: 'The branch of that repository; main unless the backend specifies another', parser: gitRef },
  gitToken: { help: 'A token for a private repository', parser: parse.token, secret: true },
  gitSshKey: { help: 'An SSH key for a private repository', parser: lines, secret: true },
  gitKnownHosts: { help: "The Git server's entries for known_hosts", parser: lines },
  bundleArgoCd: { help: 'Install Argo CD with the release; on unless the cluster has it', parser: parse.boolean },
  argoCdService: {
    help: "The type of the bundled Argo CD's Service",
    parser: word('ClusterIP', 'NodePort', 'LoadBalancer'),
    default: 'ClusterIP',
  },
  bundleCertManager: {
    help: 'Install cert-manager as part of the release, not shared with other apps',
    parser: parse.boolean,
    default: false,
  },
  bundleGitea: { help: 'Install Gitea with the release; on unless there is a repository', parser: parse.boolean },
  chart: { help: 'Another chart: oci://HOST/PATH/NAME, https://REPOSITORY/NAME or a path', parser: chartLocation },
  version: { help: "The chart's version", parser: parse.text },
  chartValues: { help: 'A file of additional Helm values', parser: yamlFile, confidential: true },
  release: { help: "The Helm release's name", parser: release, default: 'operator' },
  namespace: {
    help: 'The namespace of the release; kubenest-system unless the backend specifies another',
    parser: parse.dnsLabel,
  },
} as const satisfies Inputs;

export type Kubenest = ValuesOf<typeof INPUTS>;
