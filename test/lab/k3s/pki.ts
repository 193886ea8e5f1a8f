import { createHash, createPrivateKey, generateKeyPairSync, X509Certificate } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { isIP } from 'node:net';
import { join } from 'node:path';
import { stringify } from 'yaml';
import { run } from './children.ts';
import { save } from './files.ts';

export const sha256 = (content) => createHash('sha256').update(content).digest('hex');
export const tlsFile = (config, name) => join(config.data, 'server/tls', name);
export const readTls = (config, name) => readFileSync(tlsFile(config, name), 'utf8');

const newCertificate = (subject, args) =>
  splitPair(
    run('openssl', [
      ...'req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout -'.split(' '),
      ...['-subj', subject, ...args],
    ]),
  );

export const splitPair = (pem) => ({
  cert: pem.match(/-----BEGIN CERTIFICATE[\s\S]*END CERTIFICATE-----\n/)[0],
  key: pem.match(/-----BEGIN PRIVATE[\s\S]*END PRIVATE KEY-----\n/)[0],
});

const extensions = (...values) => values.flatMap((value) => ['-addext', value]);

/** Returns the CA files of a new cluster, by name. */
export function newAuthorities() {
  const { privateKey } = generateKeyPairSync('ec', { namedCurve: 'P-256' });
  const files = { 'service.key': privateKey.export({ type: 'sec1', format: 'pem' }) };
  for (const name of ['server', 'client', 'request-header']) {
    const { cert, key } = newCertificate(`/CN=k3s-${name}-ca@${Math.floor(Date.now() / 1000)}`, [
      ...['-days', '3650'],
      ...extensions('basicConstraints=critical,CA:TRUE', 'keyUsage=critical,digitalSignature,keyCertSign'),
    ]);
    Object.assign(files, { [`${name}-ca.crt`]: cert, [`${name}-ca.key`]: key });
  }
  return files;
}

const issue = (config, authority, subject, added) =>
  newCertificate(subject, [
    ...[
      '-days',
      process.env.CATTLE_NEW_SIGNED_CERT_EXPIRATION_DAYS || '365',
      '-CA',
      tlsFile(config, `${authority}-ca.crt`),
    ],
    ...['-CAkey', tlsFile(config, `${authority}-ca.key`)],
    ...extensions('keyUsage=critical,digitalSignature', ...added),
  ]);

export const issueClient = (config, user, group?, authority = 'client') =>
  issue(config, authority, `${group ? `/O=${group}` : ''}/CN=${user}`, ['extendedKeyUsage=clientAuth']);

export function issueServing(config, name, addresses) {
  const names = [...new Set(['localhost', '127.0.0.1', '::1', ...addresses])].filter(Boolean);
  const alternatives = names.map((address) => `${isIP(address) ? 'IP' : 'DNS'}:${address}`);
  return issue(config, 'server', `/CN=${name}`, ['extendedKeyUsage=serverAuth', `subjectAltName=${alternatives}`]);
}

/** Every release that the lab serves is later than May 2025, when this was raised from 90. */
const RENEW_DAYS = 120;

function isStillGood(config, { cert, key }, authority, names) {
  const parsed = new X509Certificate(cert);
  return (
    Date.parse(parsed.validTo) - Date.now() > RENEW_DAYS * 86_400_000 &&
    parsed.verify(new X509Certificate(readTls(config, `${authority}-ca.crt`)).publicKey) &&
    parsed.checkPrivateKey(createPrivateKey(key)) &&
    names.every((name) => (isIP(name) ? parsed.checkIP(name) : parsed.checkHost(name)))
  );
}

/** A server's own certificate is kept between starts, until it is about to expire or its CA or names change. */
export function keptPair(config, name, authority, issueAnew, names = []) {
  try {
    const kept = { cert: readTls(config, `${name}.crt`), key: readTls(config, `${name}.key`) };
    if (isStillGood(config, kept, authority, names)) return kept;
  } catch {
    // The certificate is missing or corrupt.
  }
  const pair = issueAnew();
  save(tlsFile(config, `${name}.key`), pair.key);
  save(tlsFile(config, `${name}.crt`), pair.cert);
  return pair;
}

export function kubeconfig(server, ca, { cert, key }, serverName?) {
  const base64 = (pem) => Buffer.from(pem).toString('base64');
  const cluster = { 'certificate-authority-data': base64(ca), server, 'tls-server-name': serverName };
  const user = { 'client-certificate-data': base64(cert), 'client-key-data': base64(key) };
  return stringify(
    {
      apiVersion: 'v1',
      clusters: [{ cluster, name: 'default' }],
      contexts: [{ context: { cluster: 'default', user: 'default' }, name: 'default' }],
      'current-context': 'default',
      kind: 'Config',
      users: [{ name: 'default', user }],
    },
    { lineWidth: 0, indentSeq: false },
  );
}
