// OIDC is the only built-in auth provider that kubectl still has.
import { messageOf, SlipwayError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { parseJson } from '../engine/values.ts';
import { type Context, invalidEntry, readPem, type UserFields } from './context.ts';
import type { Credential } from './credential-plugin.ts';
import { mergeKubeconfigs } from './kubeconfig.ts';
import { KubeconfigFile } from './kubeconfig-entry.ts';
import { proxyFromEnvironment } from './proxy.ts';
import { ServerRoute } from './route.ts';

const MARGIN_MS = 10_000;

type ProviderConfig = Record<string, string | undefined>;

/**
 * Returns the ID token, and refreshes it if it has expired. Many providers accept a refresh token only once, and end
 * the session if it is reused. So the kubeconfig is read again, because kubectl may have used the token, and the token
 * is used only if its replacement can be saved.
 */
export async function oidcToken({ name, user }: Context): Promise<Credential> {
  const now = (await mergeKubeconfigs([user.file])).users.find((each) => each.name === user.name) ?? user;
  const config: ProviderConfig = { ...(now.fields as UserFields)['auth-provider']?.config };
  for (const field of ['idp-issuer-url', 'client-id'])
    if (!config[field]) throw invalidEntry(user, `has no ${field} for its auth provider`);
  for (const field of ['client-secret', 'refresh-token']) secret(config[field] ?? '');
  if (expiryOf(config['id-token']) < Date.now() + MARGIN_MS) {
    const ca = readPem({ ...user, fields: config }, 'idp-certificate-authority');
    const file = await KubeconfigFile.open(user.file);
    await file.requireEditable();
    const renewed = await refresh(config, ca).catch((error) => {
      const message = `The OIDC token of context ${name} has expired, and ${config['idp-issuer-url']} did not renew it.`;
      const fix = 'Sign in to that provider again, then run the same command.';
      throw new SlipwayError('cluster-unauthorized', message, { evidence: messageOf(error), fix });
    });
    Object.assign(config, renewed);
    file.putProviderConfig(user.name, renewed);
    await file.save({ backUp: false });
  }
  return { token: config['id-token'], expires: expiryOf(config['id-token']) };
}

function expiryOf(token: string | undefined): number {
  const claims = parseJson<{ exp?: number } | null>(Buffer.from(token?.split('.')[1] ?? '', 'base64url').toString());
  return (claims?.exp ?? 0) * 1000;
}

async function refresh(config: ProviderConfig, ca?: string): Promise<ProviderConfig> {
  const { 'client-id': id = '', 'client-secret': password = '', 'refresh-token': token } = config;
  if (!token) throw new Error('The kubeconfig has no refresh-token.');
  const ask = async (
    address: string,
    form?: Record<string, string>,
    authorization?: string,
  ): Promise<ProviderConfig> => {
    const url = new URL(address);
    const { statusCode, body } = await new ServerRoute(url, { ca }, proxyFromEnvironment(url)?.url).request(url, {
      method: form ? 'POST' : 'GET',
      headers: form && { authorization, 'content-type': 'application/x-www-form-urlencoded' },
      body: form && new URLSearchParams(form).toString(),
    });
    const answer = parseJson<ProviderConfig | null>(await body.text());
    if (statusCode === 200 && answer) return answer;
    throw new Error(
      `${address} returned HTTP ${statusCode} ${answer?.error_description ?? answer?.error ?? ''}`.trim(),
    );
  };
  const issuer = config['idp-issuer-url']?.replace(/\/$/, '');
  const { token_endpoint: endpoint = '' } = await ask(`${issuer}/.well-known/openid-configuration`);
  const form = { grant_type: 'refresh_token', refresh_token: token };
  const basic = `Basic ${secret(btoa([id, password].map(encodeURIComponent).join(':')))}`;
  // Providers expect the client ID either in the header or in the form, so both are tried, as kubectl does.
  const answer = await ask(endpoint, form, basic).catch(() =>
    ask(endpoint, { ...form, client_id: id, ...(password && { client_secret: password }) }),
  );
  if (!answer.id_token) throw new Error('The response has no id_token.');
  return { 'id-token': secret(answer.id_token), 'refresh-token': secret(answer.refresh_token || token) };
}
