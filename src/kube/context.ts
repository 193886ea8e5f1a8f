// Reads one kubeconfig context by the rules of client-go, because Helm would later reject whatever kubectl rejects.
import { dirname, resolve } from 'node:path';
import * as z from 'zod/mini';
import { type SlipwayError, usageError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import type { Values } from '../engine/values.ts';
import { UsersFile } from '../host/users-files.ts';
import { readUserBytes } from '../settings/input.ts';

const PLUGIN_V1 = 'client.authentication.k8s.io/v1';
export const PLUGIN_V1BETA1 = 'client.authentication.k8s.io/v1beta1';

const text = z.optional(z.string());
const flag = z.optional(z.boolean());

const CLUSTER = z.object({
  server: z.string(),
  'tls-server-name': text,
  'insecure-skip-tls-verify': flag,
  'certificate-authority': text,
  'certificate-authority-data': text,
  'proxy-url': text,
  'disable-compression': flag,
  extensions: z.optional(z.array(z.object({ name: text, extension: z.optional(z.unknown()) }))),
});

const USER = z.object({
  'client-certificate': text,
  'client-certificate-data': text,
  'client-key': text,
  'client-key-data': text,
  token: text,
  tokenFile: text,
  username: text,
  password: text,
  as: text,
  'as-uid': text,
  'as-groups': z.optional(z.array(z.string())),
  'as-user-extra': z.optional(z.record(z.string(), z.array(z.string()))),
  'auth-provider': z.optional(z.object({ name: z.string(), config: z.optional(z.record(z.string(), text)) })),
  exec: z.optional(
    z.object({
      command: z.string().check(z.minLength(1)),
      args: z.optional(z.array(z.string())),
      env: z.optional(z.array(z.object({ name: z.string().check(z.minLength(1)), value: text }))),
      apiVersion: z.enum([PLUGIN_V1, PLUGIN_V1BETA1]),
      installHint: text,
      provideClusterInfo: flag,
      interactiveMode: z.optional(z.enum(['', 'Never', 'IfAvailable', 'Always'])),
    }),
  ),
});

/** A cluster, a user or a context, with the file that defines it. */
export interface Entry<Fields = Values> {
  name: string;
  fields: Fields;
  file: string;
}

export type UserFields = z.infer<typeof USER>;

export interface Context {
  name: string;
  namespace?: string;
  /** With its scheme, and without a final slash. */
  server: string;
  cluster: Entry<z.infer<typeof CLUSTER>>;
  /** With a plain HTTP server, this contains no credentials. */
  user: Entry<UserFields>;
  /** These are PEM texts, whether they were inline in the kubeconfig or in a file that it refers to. */
  ca?: string;
  cert?: string;
  key?: string;
}

export function invalidEntry({ name, file }: Entry<unknown>, problem: string, fix?: string): SlipwayError {
  const message = `In the kubeconfig ${file}, the entry ${name} ${problem}.`;
  return usageError('file-invalid', message, fix ?? 'Correct that entry, which kubectl also rejects.');
}

export function readContext(context: Entry, clusterEntry: Entry, userEntry: Entry): Context {
  const [cluster, user] = [typed(CLUSTER, clusterEntry), typed(USER, userEntry)];
  const { server: given, 'proxy-url': proxy } = cluster.fields;
  const server = (given.includes('://') ? given : `http://${given}`).replace(/\/*([?#].*)?$/, '');
  if (!/^https?:$/.test(URL.parse(server)?.protocol ?? ''))
    throw invalidEntry(cluster, 'has a server that is not an http or https URL');
  if (proxy && !/^(https?|socks5):$/.test(URL.parse(proxy)?.protocol ?? ''))
    throw invalidEntry(cluster, 'has a proxy-url that is not an http, https or socks5 URL');
  const conflict = conflictIn(user.fields);
  if (conflict) throw invalidEntry(user, conflict);

  const ca = readPem(cluster, 'certificate-authority');
  const cert = readPem(user, 'client-certificate');
  const key = cert && readPem(user, 'client-key');
  if (cert && !key) throw invalidEntry(user, 'has a client certificate, but no key');
  const namespace = context.fields.namespace ? String(context.fields.namespace) : undefined;
  const common = { name: context.name, namespace, server, cluster };
  if (/^http:/i.test(server)) return { ...common, user: { ...user, fields: impersonationOf(user.fields) } };

  if (ca && cluster.fields['insecure-skip-tls-verify'])
    throw invalidEntry(cluster, 'has both a certificate authority and insecure-skip-tls-verify');
  secret(user.fields.password ?? '');
  return { ...common, user, ca, cert, key };
}

export function impersonationOf(fields: UserFields): UserFields {
  return Object.fromEntries(Object.entries(fields).filter(([name]) => /^as(-|$)/.test(name)));
}

/** kubectl writes `null` for a list that is not set. */
function typed<Fields>(schema: z.ZodMiniType<Fields>, entry: Entry): Entry<Fields> {
  const { data, error } = schema.safeParse(JSON.parse(JSON.stringify(entry.fields, (_, value) => value ?? undefined)));
  if (data) return { ...entry, fields: data };
  const [issue] = error?.issues ?? [];
  const values = issue?.code === 'invalid_value' ? `: it must be ${issue.values.filter(Boolean).join(' or ')}` : '';
  throw invalidEntry(entry, `has no valid ${issue?.path.join('.')}${values}`);
}

function conflictIn(user: UserFields): string | undefined {
  const { token, tokenFile, username, password, exec, 'auth-provider': provider } = user;
  if ((token && password) || ((token || tokenFile) && username)) return 'has both a token and a password';
  if (exec && provider) return 'has both exec and auth-provider';
  if (exec?.apiVersion === PLUGIN_V1 && !exec.interactiveMode) return `has no exec.interactiveMode, which v1 requires`;
  const hasDetails = user['as-uid'] || user['as-groups']?.length || Object.keys(user['as-user-extra'] ?? {}).length;
  return hasDetails && !user.as ? 'has as-uid, as-groups or as-user-extra, but no `as`' : undefined;
}

/** Reads PEM from the file that `field` names, or from the inline `-data` field. */
export function readPem(entry: Entry<Values>, field: string): string | undefined {
  const [path, data] = [entry.fields[field], entry.fields[`${field}-data`]] as (string | undefined)[];
  if (path && data) throw invalidEntry(entry, `has both ${field} and ${field}-data`);
  const pem = (path ? readNamedFile(entry, path) : Buffer.from(data ?? '', 'base64')).toString('latin1');
  if (pem && !pem.includes('-----BEGIN ')) throw invalidEntry(entry, `has a ${field} that is not PEM`);
  return pem || undefined;
}

/**
 * A relative path is resolved from the kubeconfig's directory. Under sudo, files in a user's kubeconfig are read as
 * that user.
 */
export function readNamedFile({ file }: Entry<unknown>, name: string): Buffer {
  const path = resolve(dirname(file), name);
  const user = UsersFile.at(file)?.user;
  if (!user) return readUserBytes(path, `file that ${file} names,`);
  const content = new UsersFile(path, user).read();
  if (content) return content;
  const message = `The kubeconfig ${file} names ${path}, which does not exist or cannot be read by ${user.name}.`;
  throw usageError('file-unreadable', message, 'Check the path and its permissions.');
}
