import { createSecureContext } from 'node:tls';
import { messageOf, SlipwayError, usageError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { unwrap } from '../settings/input.ts';
import { type Context, invalidEntry, readNamedFile } from './context.ts';
import type { Credential } from './credential-plugin.ts';

/** client-go rereads a token file at the same interval. */
const TOKEN_FILE_MS = 60_000;
/** A credential is renewed in the last tenth of its lifetime, but at most this long before it expires. */
const LONGEST_MARGIN_MS = 10_000;

/**
 * The whole process shares this cache, so a plugin prompts the user only once for all connections and child processes.
 */
const shared = new Map<string, CredentialCache>();

/** The credentials of a context's user, cached until they expire or are rejected. */
export class CredentialCache {
  private held?: Credential;
  private renewAt = 0;
  private obtaining?: Promise<Credential>;
  private isSecondTry = false;

  private constructor(
    private readonly context: Context,
    private readonly source: Source | undefined,
  ) {}

  static of(context: Context): CredentialCache {
    // An OIDC refresh rewrites the tokens in the kubeconfig, so they are not part of the cache key.
    const key = JSON.stringify([context.cluster, context.user, context.cert], (field, value) =>
      /^(id|refresh)-token$/.test(field) ? undefined : value,
    );
    const credentials = shared.get(key) ?? new CredentialCache(context, sourceOf(context));
    shared.set(key, credentials);
    return credentials;
  }

  /** The source of the credentials, for messages. It is undefined for static credentials in the kubeconfig. */
  get origin(): string | undefined {
    return this.source?.name;
  }

  async current(): Promise<Credential> {
    if (this.held && Date.now() < this.renewAt) return this.held;
    this.obtaining ??= this.obtain().finally(() => {
      this.obtaining = undefined;
    });
    return this.obtaining;
  }

  recordAccepted(): void {
    this.isSecondTry = false;
  }

  /**
   * Returns whether to retry with a new credential. If the replacement is also rejected, there is no retry until one is
   * accepted.
   */
  recordRejected(refused: Credential): boolean {
    if (refused !== this.held) return true;
    if (!this.source || this.isSecondTry) return false;
    [this.held, this.isSecondTry] = [undefined, true];
    return true;
  }

  private async obtain(): Promise<Credential> {
    const { name, cert, key, user } = this.context;
    const credential = { cert, key, token: user.fields.token, ...(await this.source?.obtain()) };
    if (/[^ -~]/.test(secret(credential.token ?? ''))) {
      const message = `The token of context ${name} has a line break, or another character that is not valid in a token.`;
      throw new SlipwayError('cluster-unauthorized', message, {
        fix: `Provide only the token, as one line of plain text. It came from ${this.origin ?? user.file}.`,
      });
    }
    try {
      // Only the pair is checked. Without a `ca`, all of the system's authorities would be loaded for that.
      if (credential.cert) createSecureContext({ cert: credential.cert, key: credential.key, ca: credential.cert });
    } catch (error) {
      throw new SlipwayError('cluster-unauthorized', `The client certificate of context ${name} cannot be used.`, {
        evidence: messageOf(error),
        fix: 'Provide it with its matching key, in PEM and without a passphrase.',
      });
    }
    // A credential that appears to be expired already, perhaps because the clock is wrong, is used until the server
    // rejects it.
    const life = (credential.expires ?? 0) - Date.now();
    this.renewAt = life > 0 ? Date.now() + life - Math.min(life / 10, LONGEST_MARGIN_MS) : Number.POSITIVE_INFINITY;
    this.held = credential;
    return credential;
  }
}

interface Source {
  name: string;
  obtain(): Promise<Credential>;
}

/**
 * This follows client-go's precedence: a token or a password disables a provider, and a certificate also disables a
 * plugin.
 */
function sourceOf(context: Context): Source | undefined {
  const { user, cert } = context;
  const { token, tokenFile, username, exec, 'auth-provider': provider } = user.fields;
  if (provider && provider.name !== 'oidc') {
    const fix = 'Use the credential plugin that replaced it, such as gke-gcloud-auth-plugin or kubelogin.';
    throw invalidEntry(user, `has the auth provider ${provider.name}, which kubectl no longer supports`, fix);
  }
  if (tokenFile) {
    const obtain = async (): Promise<Credential> => {
      try {
        const read = unwrap(readNamedFile(user, tokenFile).toString());
        if (!read) throw usageError('file-invalid', `The token file ${tokenFile} is empty.`, 'Write the token to it.');
        return { token: read, expires: Date.now() + TOKEN_FILE_MS };
      } catch (error) {
        if (token) return {};
        throw error;
      }
    };
    return { name: `the token file ${tokenFile}`, obtain };
  }
  if (token || username) return undefined;
  if (provider)
    return { name: 'the OIDC provider', obtain: async () => (await import('./oidc.ts')).oidcToken(context) };
  if (!exec || cert) return undefined;
  const obtain = async (): Promise<Credential> => (await import('./credential-plugin.ts')).runPlugin(context, exec);
  return { name: `the credential plugin ${exec.command}`, obtain };
}

/** Returns the authentication and impersonation headers of a request. */
export function identityHeaders({ user, server }: Context, { token }: Credential): Record<string, string | string[]> {
  const { username, password = '', as, 'as-uid': uid, 'as-groups': groups = [], 'as-user-extra': extra } = user.fields;
  const inAddress = new URL(server);
  const login = username
    ? `${username}:${password}`
    : inAddress.username && decodeURIComponent(`${inAddress.username}:${inAddress.password}`);
  const headers = {
    authorization: token ? `Bearer ${token}` : login && `Basic ${secret(Buffer.from(login).toString('base64'))}`,
    'impersonate-user': as,
    'impersonate-uid': uid,
    'impersonate-group': groups,
    ...Object.fromEntries(
      Object.entries(extra ?? {}).map(([name, values]) => [`impersonate-extra-${encodeURIComponent(name)}`, values]),
    ),
  };
  // undici writes a header as Latin-1, and the server reads it as UTF-8.
  const bytesOf = (value: string): string => Buffer.from(value).toString('latin1');
  return Object.fromEntries(
    Object.entries(headers).flatMap(([name, value]) => (value?.length ? [[name, [value].flat().map(bytesOf)]] : [])),
  );
}
