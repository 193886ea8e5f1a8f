import { STATUS_CODES } from 'node:http';
import { setTimeout as delay } from 'node:timers/promises';
import type { Dispatcher } from 'undici/index.js';
import { once } from '../engine/async.ts';
import { codeOf, messageOf, SlipwayError } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { RecentAnswers } from '../engine/recent-answers.ts';
import { parseJson } from '../engine/values.ts';
import { VERSION } from '../engine/version.ts';
import type { Context } from './context.ts';
import type { Credential } from './credential-plugin.ts';
import { CredentialCache, identityHeaders } from './credentials.ts';
import { DirectReads, type ReadOptions, type TextResponse } from './direct-reads.ts';
import { describeEnd, endOf, renewalOf } from './expiry.ts';
import { type ClusterAccess, isLocalKubeconfig, loadKubeconfig } from './kubeconfig.ts';
import { describeProxy, proxyFromEnvironment } from './proxy.ts';
import type { ServerRoute } from './route.ts';

/** These retries last long enough for an API server to restart. */
const RETRY_PAUSES_MS = [200, 500, 1_000, 2_000, 4_000, 4_000];

export interface RequestSpec {
  method?: Dispatcher.HttpMethod;
  path: string;
  query?: Record<string, string | undefined>;
  body?: unknown;
  contentType?: string;
  signal?: AbortSignal;
  /** Set this for a request whose failure is the information that the caller needs. */
  noRetry?: boolean;
  /** For a dry run or a review, which may be sent twice although it is not a GET. */
  changesNothing?: boolean;
}

/** The HTTP clients for the server that use one client certificate. */
interface Routes {
  cert?: string;
  direct?: DirectReads;
  general(): Promise<ServerRoute>;
}

type Body = Dispatcher.ResponseData['body'];
/** The status of a response, with its body or with the text of a refusal. */
type HttpOutcome<T> = { status: number; body: T } | TextResponse;
type Transport<T> = (routes: Routes, url: URL, options: ReadOptions) => Promise<HttpOutcome<T>>;

const asStream: Transport<Body> = async (routes, url, options) => {
  const { statusCode: status, body } = await (await routes.general()).request(url, options);
  return status < 300 ? { status, body } : { status, text: await body.text() };
};

const asRead: Transport<Body | string> = async (routes, url, options) => {
  const response = await routes.direct?.read(url, options);
  if (!response) return asStream(routes, url, options);
  return response.status < 300 ? { status: response.status, body: response.text } : response;
};

/** An error response from the API server. */
export class ApiError extends SlipwayError {
  constructor(
    readonly status: number,
    readonly detail: string,
    request: string,
    cause?: { message: string; fix?: string },
  ) {
    const [code, fix] =
      status === 401
        ? ['cluster-unauthorized', 'Renew the credentials in the kubeconfig, then run the same command.']
        : status === 403
          ? [
              'cluster-forbidden',
              'Use a kubeconfig with cluster-admin permissions, or fix the policy that is named above.',
            ]
          : ['cluster-refused', 'Fix the error that the cluster reports, then run the same command.'];
    const refusal = `The cluster refused ${request} (${status} ${STATUS_CODES[status]}).`;
    super(code, cause ? `${cause.message} ${refusal}` : refusal, { evidence: detail, fix: cause?.fix ?? fix });
  }
}

export function hasStatus(error: unknown, ...statuses: number[]): boolean {
  return error instanceof ApiError && statuses.includes(error.status);
}

/** Authenticated HTTP to one API server. */
export class Connection {
  /** The Lease sets this hook, and throws from it to block a write. */
  beforeWrite?: (request: RequestSpec) => Promise<void>;
  private hasAnswered = false;
  private lastFailure?: unknown;
  private recent?: RecentAnswers;

  private routes?: Routes;
  readonly server: string;
  readonly context: string;

  private constructor(
    private readonly config: Context,
    private readonly credentials: CredentialCache,
    private readonly openRoutes: (credential: Credential) => Routes,
    /** The description of the proxy for messages. */
    private readonly proxy?: string,
  ) {
    [this.server, this.context] = [config.server, config.name];
  }

  static async open(access: ClusterAccess): Promise<Connection> {
    const config = await loadKubeconfig(access);
    const { fields, file } = config.cluster;
    const server = new URL(config.server);
    // A cluster on this host is never reached through the host's proxy, whatever its address.
    const ofHost = isLocalKubeconfig(file) ? undefined : proxyFromEnvironment(server);
    const proxy = fields['proxy-url'] ? { url: new URL(fields['proxy-url']), source: 'proxy-url' } : ofHost;
    const trust = {
      ca: config.ca,
      serverName: fields['tls-server-name'],
      insecure: fields['insecure-skip-tls-verify'],
    };
    const credentials = CredentialCache.of(config);
    // Credentials are obtained first, because a request's timeout would run while the user signs in.
    await credentials.current();
    const isDirect = !proxy && !trust.serverName && !trust.insecure;
    const openRoutes = ({ cert, key }: Credential): Routes => ({
      cert,
      direct: isDirect ? new DirectReads({ ca: trust.ca, cert, key }) : undefined,
      general: once(
        async () => new (await import('./route.ts')).ServerRoute(server, { ...trust, cert, key }, proxy?.url),
      ),
    });
    return new Connection(config, credentials, openRoutes, proxy && describeProxy(proxy));
  }

  /** Caches recent GET responses until the signal aborts. */
  reuseAnswersUntil(firstChange: AbortSignal): void {
    this.recent ??= new RecentAnswers(firstChange, (error) => hasStatus(error, 404));
  }

  /** The error for a timeout that expired while requests were pending or being retried. */
  tooSlow(deadlineMs: number): SlipwayError {
    const seen = this.lastFailure instanceof ApiError ? this.lastFailure.detail : this.lastFailure;
    return this.unreachable(seen ?? `There was no response within ${deadlineMs / 1000} s.`);
  }

  /** Returns the body of a successful response as a stream. */
  send(request: RequestSpec): Promise<Body> {
    return this.sendBy(asStream, request);
  }

  private async sendBy<T>(transport: Transport<T>, request: RequestSpec): Promise<T> {
    for (let attempt = 0; ; attempt++) {
      try {
        if (request.method && request.method !== 'GET') await this.beforeWrite?.(request);
        return await this.sendOnce(transport, request);
      } catch (error) {
        request.signal?.throwIfAborted();
        const passing = error instanceof SlipwayError ? hasStatus(error, 429, 500, 502, 503, 504) : this.hasAnswered;
        const pause = passing && !request.noRetry ? RETRY_PAUSES_MS[attempt] : undefined;
        if (pause === undefined) throw error instanceof SlipwayError ? error : this.unreachable(error);
        this.lastFailure = error;
        log(`retrying ${request.path}: ${messageOf(error)}`);
        await delay(pause, undefined, { signal: request.signal });
      }
    }
  }

  text(request: RequestSpec): Promise<string> {
    const { method = 'GET', path, query, noRetry, changesNothing, signal } = request;
    const ask = async (): Promise<string> => {
      const body = await this.sendBy(method === 'GET' || changesNothing ? asRead : asStream, request);
      if (typeof body === 'string') return body;
      return body.text().catch((error) => {
        signal?.throwIfAborted();
        throw this.unreachable(error);
      });
    };
    if (!this.recent || method !== 'GET' || noRetry) return ask();
    return this.recent.answer(JSON.stringify([path, query]), ask, signal);
  }

  async json<T>(request: RequestSpec): Promise<T> {
    const answer = parseJson<T>(await this.text(request));
    if (answer === undefined) throw this.noApi(`The response to ${request.path} is not JSON.`);
    return answer;
  }

  /** The error for a response that cannot come from a Kubernetes API, such as a sign-in page or a dashboard. */
  noApi(evidence: string): SlipwayError {
    return new SlipwayError('cluster-unreachable', `${this.server} does not respond like a Kubernetes API server.`, {
      evidence,
      fix: `Check the server's address, port and path in ${this.config.cluster.file}.`,
    });
  }

  private async sendOnce<T>(transport: Transport<T>, request: RequestSpec, mayRenew = true): Promise<T> {
    const { method = 'GET', path, query = {}, body, contentType, signal } = request;
    const url = new URL(`${this.server}${path}`);
    for (const [name, value] of Object.entries(query)) if (value !== undefined) url.searchParams.set(name, value);
    const credential = await this.credentials.current();
    // A new certificate needs new connections.
    if (!this.routes || this.routes.cert !== credential.cert) this.routes = this.openRoutes(credential);
    const outcome = await transport(this.routes, url, {
      method,
      signal,
      headers: {
        'user-agent': `slipway/${VERSION}`,
        ...(body !== undefined && { 'content-type': contentType ?? 'application/json' }),
        ...identityHeaders(this.config, credential),
      },
      body: body === undefined ? undefined : JSON.stringify(body),
    });
    const { status: statusCode } = outcome;
    this.hasAnswered = true;
    if (method !== 'GET') log(`${method} ${url.pathname}${url.search}: ${statusCode}`);
    if (statusCode !== 401) this.credentials.recordAccepted();
    if ('body' in outcome) return outcome.body;
    const said = outcome.text;
    if (statusCode === 401 && mayRenew && this.credentials.recordRejected(credential))
      return this.sendOnce(transport, request, false);
    const status = parseJson<{ message?: string } | null>(said)?.message;
    const cause = this.causeOf(statusCode, status ?? said, credential, !!status);
    throw new ApiError(statusCode, status ?? said.slice(0, 500), `${method} ${path}`, cause);
  }

  /** Adds what the client knows about a rejected request, because the server says only "Unauthorized". */
  private causeOf(status: number, said: string, credential: Credential, isFromApi: boolean) {
    const { name, user, cluster } = this.config;
    const { origin } = this.credentials;
    if (/HTTP request to an HTTPS server/.test(said))
      return {
        message: `${this.server} accepts only HTTPS.`,
        fix: `Start the server URL with https:// in ${cluster.file}.`,
      };
    if (this.proxy && !isFromApi) return { message: `The request went through ${this.proxy}.` };
    if (status !== 401) return undefined;
    if (origin) return { message: `The credentials of context ${name} came from ${origin}.` };
    const end = endOf(credential.cert);
    if (end && end.getTime() < Date.now())
      return {
        message: `The client certificate in ${user.file} ${describeEnd(end)}.`,
        fix: renewalOf(user.file, name),
      };
    const hasNone = !credential.cert && !identityHeaders(this.config, credential).authorization;
    return hasNone ? { message: `Context ${name} has no credentials for ${this.server}.` } : undefined;
  }

  private unreachable(error: unknown): SlipwayError {
    const { name, cluster } = this.config;
    const code = codeOf(error) ?? '';
    const renewal = isLocalKubeconfig(cluster.file)
      ? renewalOf(cluster.file, name)
      : 'k3s renews it when it is restarted.';
    const [what, fix] =
      code === 'CERT_HAS_EXPIRED'
        ? ['presents a certificate that has expired', `Check this host's clock, or renew the certificate. ${renewal}`]
        : /CERT|SIGNATURE/.test(code)
          ? [
              'presents a certificate that is not trusted',
              `Check the server and its certificate authority in ${cluster.file}.`,
            ]
          : [
              this.hasAnswered ? 'stopped responding' : 'is unreachable',
              `Check that the cluster is running and can be reached from ${this.proxy ? 'that proxy' : 'here'}, then run the same command.`,
            ];
    const through = this.proxy ? ` through ${this.proxy}` : '';
    const bypass = this.proxy && !cluster.fields['proxy-url'] ? ' To bypass the proxy, add the host to NO_PROXY.' : '';
    return new SlipwayError('cluster-unreachable', `The Kubernetes API at ${this.server} ${what}${through}.`, {
      evidence: messageOf(error) || code,
      fix: `${fix}${bypass}`,
    });
  }
}
