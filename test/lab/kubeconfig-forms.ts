// Realistic kubeconfigs, each with the result that kubectl gives. Two tests pass them to Slipway: a unit test with its
// own server, and an e2e test that also runs the real kubectl against a real API server.
import { stringify } from 'yaml';

export interface World {
  /** The server's IPv4 address and port, a name for it, and an address in its certificate that only the proxies reach. */
  address: string;
  port: number;
  name: string;
  hidden: string;
  /** A host and port of the server that its certificate does not name. */
  alias: string;
  /** PEM. The certificate is that of `admin`, and the token that of `ops`. */
  ca: string;
  otherCa: string;
  cert: string;
  key: string;
  expiredCert: string;
  token: string;
  /**
   * Ports on loopback. `plain` and `prefixed` act as `admin`, as `kubectl proxy` does. `closed` refuses connections.
   */
  ports: Record<
    'http' | 'httpLogin' | 'https' | 'socks' | 'socksLogin' | 'plain' | 'prefixed' | 'ipv6' | 'closed',
    number
  >;
}

export const PROXY_LOGIN = 'ann:p@ss word';
const LOGIN = 'ann:p%40ss%20word';
const [V1, BETA] = ['client.authentication.k8s.io/v1', 'client.authentication.k8s.io/v1beta1'];

export interface Form {
  title: string;
  /** The user that the server authenticates. If it is not set, the kubeconfig must be refused. */
  who?: string;
  /** What Slipway's refusal must say. */
  says?: RegExp;
  /** File contents, by their paths in this case's own directory. Those that begin with `#!` are executable. */
  files: Record<string, string>;
  /** KUBECONFIG, relative to that directory. */
  list: string[];
  env?: Record<string, string>;
}

type Spec = Partial<Form> & { cluster?: object; user?: object; context?: object; text?(config: object): string };

export function kubeconfigForms(world: World): Form[] {
  const { address, port, name, hidden, alias, ca, cert, key, token, ports } = world;
  const server = `https://${address}:${port}`;
  const behind = `https://${hidden}:443`;
  const at = (scheme: string, proxy: number, login = '') => `${scheme}://${login && `${login}@`}127.0.0.1:${proxy}`;
  const trusting = { server, 'certificate-authority-data': btoa(ca) };
  const noCa = { 'certificate-authority-data': undefined };
  const certificate = { 'client-certificate-data': btoa(cert), 'client-key-data': btoa(key) };
  const configOf = ({ cluster, user = { token }, context }: Spec) => ({
    apiVersion: 'v1',
    kind: 'Config',
    'current-context': 'c',
    clusters: [{ name: 'c', cluster: { ...trusting, ...cluster } }],
    users: [{ name: 'u', user }],
    contexts: [{ name: 'c', context: { cluster: 'c', user: 'u', ...context } }],
  });
  const form = (title: string, outcome: string | RegExp, spec: Spec = {}): Form => ({
    title,
    ...(typeof outcome === 'string' ? { who: outcome } : { says: outcome }),
    files: { 'k/config': (spec.text ?? stringify)(configOf(spec)), ...spec.files },
    list: spec.list ?? ['k/config'],
    env: spec.env,
  });
  const credential = (status: object = { token }, apiVersion = BETA) =>
    `echo '${JSON.stringify({ apiVersion, kind: 'ExecCredential', status }).replaceAll('\\n', '\\\\n')}'`;
  const plugin = (script: string, exec: object = {}, more: Spec = {}): Spec => ({
    ...more,
    user: { exec: { apiVersion: BETA, command: '../bin/plugin', ...exec }, ...more.user },
    files: { 'bin/plugin': `#!/bin/sh -e\n${script}\n` },
  });
  const infoHas = (text: string) => `echo "$KUBERNETES_EXEC_INFO" | grep -qF '${text}'`;
  const only = (config: object, ...parts: string[]) =>
    stringify(Object.fromEntries(Object.entries(config).filter(([part]) => parts.includes(part))));
  const dead = at('http', ports.closed);
  const extension = { name: 'client.authentication.k8s.io/exec', extension: { audience: 'shop' } };
  const oidc = { 'idp-issuer-url': at('https', ports.closed), 'client-id': 'shop', 'id-token': token };

  return [
    form('a token', 'ops'),
    form('a client certificate', 'admin', { user: certificate }),
    form('files beside the kubeconfig', 'admin', {
      cluster: { ...noCa, 'certificate-authority': 'ca.crt' },
      user: { 'client-certificate': '../pki/both.pem', 'client-key': '../pki/both.pem' },
      files: { 'k/ca.crt': world.otherCa + ca, 'pki/both.pem': cert + key },
    }),
    form('a token file, which wins over a token', 'ops', {
      user: { token: 'stale-token', tokenFile: 'token' },
      files: { 'k/token': `${token}\n` },
    }),
    form('a missing token file', /k\/gone/, { user: { tokenFile: 'gone' } }),
    form('an empty token file', /token file token is empty/, {
      user: { tokenFile: 'token' },
      files: { 'k/token': '\n' },
    }),
    form('a token with a line break', /token of context c has a line break/, { user: { token: `${token}\n` } }),
    form('a wrong token', /401/, { user: { token: 'wrong-token' } }),
    form('a password beside a certificate', 'admin', { user: { ...certificate, username: 'a', password: 'b' } }),
    form('a password beside a token', /both a token and a password/, { user: { token, username: 'a', password: 'b' } }),
    form('a certificate with no key', /no key/, { user: { 'client-certificate-data': btoa(cert) } }),
    form('an expired certificate', /certificate in \S+ expired on/, {
      user: { ...certificate, 'client-certificate-data': btoa(world.expiredCert) },
    }),
    form('no user', /no credentials|403/, { context: { user: undefined } }),
    form('impersonation', 'José', {
      user: { ...certificate, as: 'José', 'as-uid': '7', 'as-groups': ['a', 'system:masters'] },
    }),
    form('impersonation with extras', 'bob', {
      user: { token, as: 'bob', 'as-groups': ['system:masters'], 'as-user-extra': { 'shop.test/why': ['a', 'b'] } },
    }),
    form('groups with no user to impersonate', /no `as`/, { user: { token, 'as-groups': ['system:masters'] } }),
    form('an OIDC token', 'ops', { user: { 'auth-provider': { name: 'oidc', config: oidc } } }),
    form('an auth provider that is gone', /gcp/, { user: { 'auth-provider': { name: 'gcp' } } }),

    form('a name and a final slash', 'ops', { cluster: { server: `https://${name}:${port}/` } }),
    form('an IPv6 address', 'ops', { cluster: { server: `https://[::1]:${ports.ipv6}`, 'tls-server-name': name } }),
    form('plain HTTP, which gets no token', 'admin', { cluster: { server: at('http', ports.plain), ...noCa } }),
    form('no scheme and no user', 'admin', { cluster: { server: `127.0.0.1:${ports.plain}` }, context: { user: '' } }),
    form('no scheme for a server with TLS', /https:\/\/|is unreachable/, {
      cluster: { server: `${address}:${port}` },
    }),
    form('a path prefix', 'admin', { cluster: { server: `${at('http', ports.prefixed)}/k8s/clusters/c-1/` } }),
    form('a name that the certificate lacks', /not trusted/, { cluster: { server: `https://${alias}` } }),
    form('tls-server-name as an address', 'ops', {
      cluster: { server: `https://${alias}`, 'tls-server-name': address },
    }),
    form('tls-server-name as a name', 'ops', { cluster: { 'tls-server-name': 'kubernetes.default' } }),
    form('a wrong tls-server-name', /not trusted/, { cluster: { 'tls-server-name': '192.0.2.9' } }),
    form('another authority', /not trusted/, { cluster: { 'certificate-authority-data': btoa(world.otherCa) } }),
    form('no authority', /not trusted/, { cluster: noCa }),
    form('no verification or compression', 'ops', {
      cluster: { ...noCa, 'insecure-skip-tls-verify': true, 'disable-compression': true },
    }),
    form('no verification beside an authority', /both/, { cluster: { 'insecure-skip-tls-verify': true } }),
    form('an authority as a file and as data', /both/, {
      cluster: { 'certificate-authority': 'ca.crt' },
      files: { 'k/ca.crt': ca },
    }),

    form('an HTTP proxy with a login', 'admin', {
      cluster: { server: behind, 'proxy-url': at('http', ports.httpLogin, LOGIN) },
      user: certificate,
    }),
    form('an HTTP proxy that wants a login', /proxy http:\/\/127.*407/s, {
      cluster: { 'proxy-url': at('http', ports.httpLogin) },
    }),
    form('an HTTPS proxy', 'ops', { cluster: { server: behind, 'proxy-url': at('https', ports.https) } }),
    form('plain HTTP through a proxy', 'admin', {
      cluster: { server: at('http', ports.plain), 'proxy-url': at('http', ports.httpLogin, LOGIN) },
    }),
    form('SOCKS to an address', 'ops', { cluster: { server: behind, 'proxy-url': at('socks5', ports.socks) } }),
    form('SOCKS with a login, to a name that only it knows', 'admin', {
      cluster: { server: 'https://kubernetes.default', 'proxy-url': at('socks5', ports.socksLogin, LOGIN) },
      user: certificate,
    }),
    form('a proxy does not weaken verification', /not trusted/, {
      cluster: { server: behind, 'tls-server-name': '192.0.2.9', 'proxy-url': at('socks5', ports.socks) },
    }),
    form('a proxy of another kind', /proxy-url/, { cluster: { 'proxy-url': at('socks4', ports.socks) } }),
    form('HTTPS_PROXY, which wins over https_proxy', 'ops', {
      cluster: { server: behind },
      env: { HTTPS_PROXY: `127.0.0.1:${ports.http}`, https_proxy: dead },
    }),
    form('SOCKS in https_proxy', 'ops', {
      cluster: { server: behind },
      env: { https_proxy: at('socks5h', ports.socks) },
    }),
    form('HTTPS_PROXY that is down', /proxy http:\/\/127\S+ \(from HTTPS_PROXY\)/, {
      cluster: { server: behind },
      env: { HTTPS_PROXY: dead },
    }),
    form('a range in NO_PROXY', 'ops', { env: { HTTPS_PROXY: dead, NO_PROXY: `a.test, ${address}/24` } }),
    form('loopback, which no variable sends to a proxy', 'admin', {
      cluster: { server: at('http', ports.plain) },
      env: { HTTP_PROXY: dead },
    }),
    form('a leading dot in NO_PROXY, which is for subdomains', 'ops', {
      cluster: { server: 'https://kubernetes.default' },
      env: { HTTPS_PROXY: at('http', ports.http), NO_PROXY: '.kubernetes.default' },
    }),
    form('proxy-url, which wins over the variables', 'ops', {
      cluster: { server: behind, 'proxy-url': at('http', ports.http) },
      env: { HTTPS_PROXY: dead, NO_PROXY: '*' },
    }),

    form('a plugin beside the kubeconfig', 'ops', plugin(credential(), { args: null, env: null })),
    form(
      'a v1 plugin on PATH, with arguments and variables',
      'ops',
      plugin('', {
        apiVersion: V1,
        interactiveMode: 'IfAvailable',
        command: 'sh',
        args: [
          '-ec',
          `[ "$1$A" = "x yz" ]; ${infoHas('"interactive":false')}; ${credential({ token }, V1)}`,
          '-',
          'x y',
        ],
        env: [{ name: 'A', value: 'z' }],
      }),
    ),
    form(
      'a plugin that is told of the cluster',
      'ops',
      plugin(
        [
          infoHas(`"server":"${server}"`),
          infoHas(btoa(ca)),
          infoHas('"config":{"audience":"shop"}'),
          credential(),
        ].join('\n'),
        { provideClusterInfo: true },
        { cluster: { extensions: [extension] } },
      ),
    ),
    form(
      'a plugin that gives a certificate',
      'admin',
      plugin(credential({ clientCertificateData: cert, clientKeyData: key })),
    ),
    form('a plugin that a token turns off', 'ops', plugin('exit 1', {}, { user: { token } })),
    form('a plugin that a certificate turns off', 'admin', plugin('exit 1', {}, { user: certificate })),
    form('a plugin that fails', /plugin \.\.\/bin\/plugin.*exit code 3.*Sign in/s, plugin('echo Sign in >&2; exit 3')),
    form(
      'a missing plugin',
      /was not found.*apt install it/s,
      plugin('', { command: 'gone', installHint: 'apt install it' }),
    ),
    form(
      'a plugin whose token is refused',
      /came from the credential plugin/,
      plugin(credential({ token: 'wrong-token' })),
    ),
    form('a plugin that answers in another version', /did not print/, plugin(credential({ token }, V1))),
    form('a plugin that needs a terminal', /needs a terminal/, plugin(credential(), { interactiveMode: 'Always' })),
    form(
      'a v1 plugin with no interactiveMode',
      /interactiveMode/,
      plugin(credential({ token }, V1), { apiVersion: V1 }),
    ),
    form('a v1alpha1 plugin', /apiVersion/, plugin(credential(), { apiVersion: BETA.replace('beta', 'alpha') })),

    form('JSON with tabs', 'ops', { text: (config) => JSON.stringify(config, null, '\t') }),
    form('a repeated key, a second document and CRLF', 'ops', {
      text: (config) => `current-context: old\n${stringify(config)}---\nusers: []\n`.replaceAll('\n', '\r\n'),
    }),
    form('a broken entry that is not in use', 'ops', {
      text: (config) => stringify(config).replace('users:\n', 'users:\n  - {name: x, user: {client-key: gone}}\n'),
    }),
    form('a list with a missing and an empty file, in which the first name wins', 'ops', {
      list: ['gone', 'empty', 'k/config', 'later'],
      files: { empty: '', later: stringify({ ...configOf({ user: certificate }), 'current-context': 'other' }) },
    }),
    form('a list whose files each have their own paths', 'ops', {
      list: ['k/config', 'users/config'],
      cluster: { ...noCa, 'certificate-authority': 'file' },
      text: (config) => only(config, 'clusters', 'contexts'),
      files: {
        'k/file': ca,
        'users/file': token,
        'users/config': only(configOf({ user: { tokenFile: 'file' } }), 'users', 'current-context'),
      },
    }),
    form('a list in which an empty user hides a later one', /no credentials|403/, {
      list: ['k/config', 'later'],
      user: {},
      files: { later: stringify(configOf({})) },
    }),
    form('a context whose cluster is missing', /no usable context/, { context: { cluster: 'gone' } }),
    form('a name that is given twice', /twice/, {
      text: (config) => stringify(config).replace('users:\n', 'users:\n  - {name: u, user: {}}\n'),
    }),
  ];
}
