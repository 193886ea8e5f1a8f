import { createSecureContext } from 'node:tls';
import { messageOf, SlipwayError, usageError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { unwrap } from '../settings/input.ts';
import { type Context, invalidEntry, readNamedFile } from './context.ts';
import type { Credential } from './credential-plugin.ts';

/** As often as client-go reads it. */
const TOKEN_FILE_MS = 60_000;
/** A credential is renewed in the last tenth of its life, and at most this long before its end. */
const LONGEST_MARGIN_MS = 10_000;

/** One for each process, so that a plugin asks the user once however many connections and children there are. */
const shared = new Map<string, CredentialCache>();

/** What proves who a context's user is, kept until it expires or is refused. */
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
    // An OIDC renewal rewrites the kubeconfig, and the user is still the same.
    const key = JSON.stringify([context.cluster, context.user, context.cert], (field, value) =>
      /^(id|refresh)-token$/.test(field) ? undefined : value,
    );
    const credentials = shared.get(key) ?? new CredentialCache(context, sourceOf(context));
    shared.set(key, credentials);
    return credentials;
  }

  /** Where they come from, for a message. Undefined for those that stand in the kubeconfig, and never change. */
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

  noteAccepted(): void {
    this.isSecondTry = false;
  }

  /** Says whether another may be had. One that came in place of a refused one is the last, until one is accepted. */
  noteRefused(refused: Credential): boolean {
    if (refused !== this.held) return true;
    if (!this.source || this.isSecondTry) return false;
    [this.held, this.isSecondTry] = [undefined, true];
    return true;
  }

  private async obtain(): Promise<Credential> {
    const { name, cert, key, user } = this.context;
    const credential = { cert, key, token: user.fields.token, ...(await this.source?.obtain()) };
    if (/[^ -~]/.test(secret(credential.token ?? ''))) {
      const message = `The token of context ${name} has a line break, or another character that no token has.`;
      throw new SlipwayError('cluster-unauthorized', message, {
        fix: `Give the token alone, as one line of plain text. It came from ${this.origin ?? user.file}.`,
      });
    }
    try {
      if (credential.cert) createSecureContext({ cert: credential.cert, key: credential.key });
    } catch (error) {
      throw new SlipwayError('cluster-unauthorized', `The client certificate of context ${name} cannot be used.`, {
        evidence: messageOf(error),
        fix: 'Give it with its own key, in PEM and without a passphrase.',
      });
    }
    // One that seems to have expired already, as under a wrong clock, is used until the server refuses it.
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

/** In client-go's order. A token or a password turns a provider off, and a certificate turns a plugin off too. */
function sourceOf(context: Context): Source | undefined {
  const { user, cert } = context;
  const { token, tokenFile, username, exec, 'auth-provider': provider } = user.fields;
  if (provider && provider.name !== 'oidc') {
    const fix = 'Use the credential plugin that took its place, such as gke-gcloud-auth-plugin or kubelogin.';
    throw invalidEntry(user, `has the auth provider ${provider.name}, which kubectl no longer has`, fix);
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

/** Who the request is from, and for whom it acts. */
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
