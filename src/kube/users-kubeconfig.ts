import { dirname, resolve } from 'node:path';
import type { Context } from '@kubernetes/client-node';
import { usageError } from '../engine/errors.ts';
import { isMap, type Values } from '../engine/values.ts';
import { asUser } from '../host/user.ts';
import { UsersFile } from '../host/users-files.ts';
import { userText } from '../settings/input.ts';
import { parseUserYaml } from '../settings/yaml-file.ts';

/** Each field that names a file, and the one that holds the same in place. */
const IN_PLACE = {
  'certificate-authority': 'certificate-authority-data',
  'idp-certificate-authority': 'idp-certificate-authority-data',
  'client-certificate': 'client-certificate-data',
  'client-key': 'client-key-data',
  tokenFile: 'token',
  'token-file': 'token',
};

interface Plugin {
  command?: string;
  args?: string[] | null;
  env?: { name: string; value: string }[] | null;
}

/**
 * A user's kubeconfig in a form that root may use: it names no file, and its credential plugin runs as that user.
 * Only the cluster and the user of the context in use get anything in place of those.
 */
export function readUsersKubeconfig(file: UsersFile, inUse?: Context): string {
  const text = userText(file.read() ?? Buffer.alloc(0), file.path, 'kubeconfig');
  const config: unknown = parseUserYaml(text, `kubeconfig ${file.path}`).document.toJS();
  if (!isMap(config)) return '';
  const confined = (section: 'cluster' | 'user'): Values[] =>
    [config[`${section}s`]]
      .flat()
      .filter(isMap)
      .map(({ name, [section]: fields }) => ({
        name,
        [section]: confine(fields, inUse && name === inUse[section] ? file : undefined),
      }));
  const { contexts, 'current-context': current } = config;
  const rest = { clusters: confined('cluster'), users: confined('user'), contexts, 'current-context': current };
  return JSON.stringify({ apiVersion: 'v1', kind: 'Config', ...rest });
}

function confine(fields: unknown, file?: UsersFile): Values {
  // Only auth providers that kubectl has dropped have a cmd-path.
  const { exec, 'cmd-path': _command, 'auth-provider': provider, ...kept } = isMap(fields) ? fields : ({} as Values);
  for (const [field, inPlace] of Object.entries(IN_PLACE)) {
    const path = kept[field];
    delete kept[field];
    if (!file || !path || kept[inPlace]) continue;
    const content = readNamedFile(file, String(path));
    kept[inPlace] = inPlace === 'token' ? content.toString().trim() : content.toString('base64');
  }
  if (file && isMap(exec)) kept.exec = pluginAsUser(exec, file);
  if (isMap(provider)) kept['auth-provider'] = { name: provider.name, config: confine(provider.config, file) };
  return kept;
}

function readNamedFile({ path: kubeconfig, user }: UsersFile, name: string): Buffer {
  const path = resolve(dirname(kubeconfig), name);
  const content = new UsersFile(path, user).read();
  if (content) return content;
  const message = `The kubeconfig ${kubeconfig} names ${path}, which is missing or hidden from ${user.name}.`;
  throw usageError('file-unreadable', message, 'Check the path and its permissions.');
}

function pluginAsUser({ command = '', args, env, ...rest }: Plugin, { path, user }: UsersFile): Plugin {
  // As in kubectl, a relative path starts at the kubeconfig.
  const binary = command.includes('/') ? resolve(dirname(path), command) : command;
  const variables = { KUBECONFIG: path, ...Object.fromEntries((env ?? []).map(({ name, value }) => [name, value])) };
  const wrapped = asUser(user, [binary, ...(args ?? [])], variables);
  return { ...rest, ...wrapped, env: Object.entries(wrapped.env).map(([name, value]) => ({ name, value })) };
}
