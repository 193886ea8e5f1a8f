// k3s token create, list, delete and generate.
import { randomInt } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { parse } from 'yaml';
import { connect } from '../provisioner/kube.ts';
import { BOOTSTRAP_TOKEN } from './access.ts';
import { ADMIN_KUBECONFIG } from './config.ts';
import { flagTable, milliseconds, parseFlags } from './flags.ts';
import { sha256 } from './pki.ts';
import { decode, SECRETS } from './supervisor.ts';

const TYPE = 'bootstrap.kubernetes.io/token';
const random = (length) => Array.from({ length }, () => randomInt(36).toString(36)).join('');
const generate = () => `${random(6)}.${random(16)}`;

async function create(flags, path) {
  const [token = generate()] = flags.operands;
  const [, id, secret] = token.match(BOOTSTRAP_TOKEN) ?? [];
  if (!id) throw new Error(`the bootstrap token "${token}" was not of the form "[a-z0-9]{6}.[a-z0-9]{16}"`);
  const ttl = milliseconds(flags.ttl ?? '24h');
  const stringData = {
    'token-id': id,
    'token-secret': secret,
    description: flags.description,
    expiration: ttl ? new Date(Date.now() + ttl).toISOString().replace(/\.\d+/, '') : undefined,
    'usage-bootstrap-authentication': 'true',
    'usage-bootstrap-signing': 'true',
    'auth-extra-groups': flags.groups?.join() ?? 'system:bootstrappers:k3s:default-node-token',
  };
  await connect(path).create(SECRETS, { metadata: { name: `bootstrap-token-${id}` }, type: TYPE, stringData });
  const ca = parse(readFileSync(path, 'utf8')).clusters[0].cluster['certificate-authority-data'];
  console.log(`K10${sha256(Buffer.from(ca, 'base64'))}::${token}`);
}

export function printTable(rows) {
  const widths = rows[0].map((_, column) => Math.max(...rows.map((row) => `${row[column]}`.length)) + 3);
  for (const row of rows)
    console.log(
      row
        .map((cell, column) => `${cell}`.padEnd(widths[column]))
        .join('')
        .trimEnd(),
    );
}

async function list(flags, path) {
  const tokens = (await connect(path).get(`${SECRETS}?fieldSelector=type=${TYPE}`)).items.map(decode);
  if (flags.output === 'json') {
    const described = tokens.map((token) => ({
      token: `${token['token-id']}.${token['token-secret']}`,
      description: token.description,
      expires: token.expiration,
      usages: ['authentication', 'signing'],
      groups: token['auth-extra-groups']?.split(','),
    }));
    return console.log(JSON.stringify(described, null, 2));
  }
  const left = (expiration) => {
    const minutes = Math.floor((Date.parse(expiration) - Date.now()) / 60_000);
    return minutes < 60 ? `${minutes}m` : `${Math.floor(minutes / 60)}h`;
  };
  printTable([
    ['TOKEN', 'TTL', 'EXPIRES', 'USAGES', 'DESCRIPTION', 'EXTRA GROUPS'],
    ...tokens.map((token) => [
      token['token-id'],
      ...(token.expiration ? [left(token.expiration), token.expiration] : ['<forever>', '<never>']),
      ...['authentication,signing', token.description ?? '<none>', token['auth-extra-groups'] ?? '<none>'],
    ]),
  ]);
}

async function remove({ operands }, path) {
  if (!operands.length) throw new Error("missing argument; 'token delete' is missing token");
  for (const [id] of operands.map((token) => token.split('.'))) {
    if (!(await connect(path).remove(`${SECRETS}/bootstrap-token-${id}`))) {
      throw new Error(`failed to delete bootstrap token "${id}": secrets "bootstrap-token-${id}" not found`);
    }
    console.log(`bootstrap token "${id}" deleted`);
  }
}

const COMMANDS = {
  create: [create, 'ttl description groups* usages*'],
  list: [list, 'output'],
  delete: [remove, ''],
  generate: [() => console.log(generate()), ''],
};

export async function tokenCommand([name, ...args]) {
  if (!COMMANDS[name]) throw new Error(`No help topic for '${name}'`);
  const [command, own] = COMMANDS[name];
  const flags = parseFlags(args, flagTable(`data-dir kubeconfig debug? ${own}`));
  await command(flags, flags.kubeconfig || process.env.KUBECONFIG || ADMIN_KUBECONFIG);
}
