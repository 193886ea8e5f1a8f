// An API server on loopback that only says who is asking, with certificates from openssl.
import { execFileSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import type { RequestListener } from 'node:http';
import https from 'node:https';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { afterAll } from 'vitest';
import { listen } from '../../lab/kubeconfig-servers.ts';

export const jwt = (claims: object) => `e30.${Buffer.from(JSON.stringify(claims)).toString('base64url')}.c2ln`;

export async function startApi() {
  const top = mkdtempSync(join(tmpdir(), 'slipway-api-'));
  const script = `key() { openssl ecparam -name prime256v1 -genkey -noout -out $1.key; }
    for ca in ca other; do key $ca; openssl req -x509 -new -key $ca.key -subj /CN=$ca -days 9 -out $ca.crt; done
    sign() { openssl req -new -key $1.key -subj /CN=$1 | openssl x509 -req -CA ca.crt -CAkey ca.key -days $2 -extfile ext; }
    echo subjectAltName=IP:127.0.0.1,IP:192.0.2.1,DNS:localhost,DNS:kubernetes.default >ext
    key server; key admin; sign server 9 >server.crt; sign admin 9 >admin.crt
    : >index; printf '[ca]\\ndefault_ca=d\\n[d]\\ndatabase=index\\nrand_serial=yes\\nserial=s\\npolicy=p\\n[p]\\ncommonName=supplied\\n' >conf
    openssl req -new -key admin.key -subj /CN=admin -out csr
    openssl ca -batch -notext -config conf -md sha256 -outdir . -cert ca.crt -keyfile ca.key -in csr -startdate 20200101000000Z -enddate 20210101000000Z >expired.crt`;
  execFileSync('sh', ['-ec', script], { cwd: top, stdio: 'pipe' });
  const read = (name: string) => readFileSync(join(top, name), 'utf8');
  const tls = { ca: read('ca.crt'), cert: read('server.crt'), key: read('server.key') };
  const token = jwt({ exp: Math.floor(Date.now() / 1000) + 3600 });
  const tokens = new Map([[token, 'ops']]);

  const answer: RequestListener = ({ socket, headers }, response) => {
    const shown = socket.authorized && socket.getPeerCertificate().subject?.CN;
    const real = shown || tokens.get(headers.authorization?.replace('Bearer ', ''));
    const username = Buffer.from(headers['impersonate-user'] ?? real ?? '', 'latin1').toString();
    response
      .writeHead(real ? 200 : 401)
      .end(JSON.stringify(real ? { username, headers } : { message: 'Unauthorized' }));
  };
  const serve = (host?: string) =>
    listen(https.createServer({ ...tls, requestCert: true, rejectUnauthorized: false }, answer), host);
  const { port } = await serve();
  afterAll(() => rmSync(top, { recursive: true }));

  /** Writes files into a new directory, and returns that. */
  const directoryWith = (files: Record<string, string>) => {
    const directory = mkdtempSync(join(top, 'form-'));
    for (const [name, text] of Object.entries(files)) {
      mkdirSync(dirname(join(directory, name)), { recursive: true });
      writeFileSync(join(directory, name), text, { mode: text.startsWith('#!') ? 0o755 : 0o600 });
    }
    return directory;
  };
  const kubeconfig = (user: object, cluster: object = {}) =>
    JSON.stringify({
      clusters: [
        {
          name: 'c',
          cluster: { server: `https://127.0.0.1:${port}`, 'certificate-authority-data': btoa(tls.ca), ...cluster },
        },
      ],
      users: [{ name: 'u', user }],
      contexts: [{ name: 'c', context: { cluster: 'c', user: 'u' } }],
      'current-context': 'c',
    });
  return { port, tls, token, tokens, read, serve, directoryWith, kubeconfig };
}
