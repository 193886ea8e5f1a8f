import { createHash, type X509Certificate } from 'node:crypto';
import { certificatesIn } from '../../../download/trust.ts';
import { usageError } from '../../../engine/errors.ts';
import { secret } from '../../../engine/redact.ts';
import { unwrap } from '../../../settings/input.ts';

const BOOTSTRAP_TOKEN = /^([a-z0-9]{6})\.([a-z0-9]{16})$/;
export const NEW_JOIN_LINE = 'Get a new join line with `slipway cluster-info` on the server.';

export interface JoinToken {
  /** As k3s takes it. */
  text: string;
  /** A bootstrap token expires and admits only workers. A password never expires. */
  kind: 'bootstrap' | 'password';
  secret: string;
  /** The role that a password says it is for: `server` or `node`. */
  user?: string;
  caHash?: string;
}

/** Any form that k3s accepts, as it was pasted. Damage that shows without asking the server is refused. */
export function parseJoinToken(pasted: string): JoinToken {
  const text = unwrap(pasted);
  if (!/^[\x21-\x7e]+$/.test(text)) throw damaged(text ? 'it has a space or line break inside' : 'it is empty');
  if (/^(10)?[0-9a-f]{62,65}::/.test(text)) throw damaged('its beginning, K10, is missing');
  if (!text.startsWith('K10')) {
    return { text, kind: BOOTSTRAP_TOKEN.test(text) ? 'bootstrap' : 'password', secret: secret(text) };
  }

  const [, hash, credentials = ''] = /^K10(?:(.*?)::)?(.*)$/.exec(text) ?? [];
  if (hash && !/^[0-9a-f]{64}$/.test(hash)) {
    throw damaged(`the part before "::" should be K10 and 64 hexadecimal digits, and has ${hash.length} characters`);
  }
  if (hash === undefined && /^[0-9a-f]{60}/.test(credentials)) throw damaged('it has no "::" with a secret after it');
  const caHash = hash || undefined;
  if (BOOTSTRAP_TOKEN.test(credentials)) return { text, kind: 'bootstrap', secret: secret(credentials), caHash };
  const [, user, password] = /^([^:]*):(.+)$/.exec(credentials) ?? [];
  if (password) return { text, kind: 'password', secret: secret(password), user, caHash };
  throw damaged(credentials.length > 23 && hash ? 'it has extra characters at its end' : 'its end is cut off');
}

export function authorization(token: JoinToken, user: 'node' | 'server'): string {
  if (token.kind === 'bootstrap') return `Bearer ${token.secret}`;
  return `Basic ${secret(Buffer.from(`${user}:${token.secret}`).toString('base64'))}`;
}

export interface ClusterCa {
  /** As a token carries it. */
  hash: string;
  /** The certificates that this hash vouches for. */
  pem: string;
}

/**
 * One certificate is hashed as the bytes that were served, and several by the root to which the first one chains.
 * The hash then says nothing of the bundle's other members, so they are dropped.
 */
export function clusterCa(bundle: string): ClusterCa | undefined {
  const certificates = certificatesIn(bundle);
  if (certificates.length === 0) return undefined;
  const chain = certificates.length > 1 ? chainToRoot(certificates) : undefined;
  const root = chain?.at(-1);
  return {
    hash: createHash('sha256')
      .update(root?.raw ?? bundle)
      .digest('hex'),
    pem: chain?.map(String).join('') ?? bundle,
  };
}

function chainToRoot(certificates: X509Certificate[]): X509Certificate[] | undefined {
  const signs = (issuer: X509Certificate, subject: X509Certificate): boolean =>
    issuer.ca && issuer.subject === subject.issuer && subject.verify(issuer.publicKey);
  const chain = certificates.slice(0, 1);
  for (const link of chain) {
    if (signs(link, link)) return chain;
    const issuer = certificates.find((each) => !chain.includes(each) && signs(each, link));
    if (issuer) chain.push(issuer);
  }
  return undefined;
}

function damaged(how: string): Error {
  return usageError(
    'join-token-damaged',
    `The join token is damaged: ${how}.`,
    `Copy it again, whole. ${NEW_JOIN_LINE}`,
  );
}
