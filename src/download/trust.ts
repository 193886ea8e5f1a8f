import { X509Certificate } from 'node:crypto';
import { once } from 'node:events';
import { writeFile } from 'node:fs/promises';
import { isIP, type Socket } from 'node:net';
import { join } from 'node:path';
import tls from 'node:tls';
import { withTimeout } from '../engine/async.ts';
import { usageError } from '../engine/errors.ts';
import { readUserBytes } from '../settings/input.ts';
import { bareHost, portOf, proxyCredentials } from './proxy.ts';

const PEM_CERTIFICATE = /-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----/g;
const LOOK_MS = 5_000;

export interface Trust {
  ca?: string[];
  rejectUnauthorized: true;
}

/** The certificates in a PEM text; none if any of them is damaged. */
export function certificatesIn(pem: string): X509Certificate[] {
  try {
    return (pem.match(PEM_CERTIFICATE) ?? []).map((block) => new X509Certificate(block));
  } catch {
    return [];
  }
}

/** The certificates of a CA file as clean PEM, and nothing else that it holds, such as a key. */
export function readCaFile(path: string): string {
  // PEM is ASCII, whatever stands around it.
  const certificates = certificatesIn(readUserBytes(path, 'CA file').toString('latin1').replace(/\r\n?/g, '\n'));
  if (certificates.length > 0) return certificates.map(String).join('');
  throw usageError(
    'ca-file-invalid',
    `The CA file ${path} is not a PEM certificate.`,
    'Give a UTF-8 file with "-----BEGIN CERTIFICATE-----" and the whole certificate after it. `openssl x509 -inform der -in FILE` prints that for a binary one.',
  );
}

/** Verification is asked for by name, since NODE_TLS_REJECT_UNAUTHORIZED=0 would otherwise turn it off. */
export function trustWith(caFile: string | undefined): Trust {
  if (!caFile) return { rejectUnauthorized: true };
  const roots = (['default', 'system', 'extra'] as const).flatMap((store) => tls.getCACertificates(store));
  return { ca: [...new Set(roots), readCaFile(caFile)], rejectUnauthorized: true };
}

/** Writes the system's CAs and the user's to one file, for a tool that trusts only the file that it is given. */
export async function writeCaBundle(caFile: string, directory: string): Promise<string> {
  const path = join(directory, 'roots.pem');
  await writeFile(path, trustWith(caFile).ca?.join('\n') ?? '');
  return path;
}

/** Who signed the certificate that `url` shows, and for when. It shakes hands to see, and sends no request. */
export async function describeCertificate(url: URL, proxy: URL | undefined, trust: Trust): Promise<string | undefined> {
  const signal = withTimeout(LOOK_MS);
  const host = bareHost(url.hostname);
  let connection: tls.TLSSocket | undefined;
  try {
    const socket = proxy && (await tunnel(url, proxy, trust, signal));
    const servername = isIP(host) ? undefined : host;
    connection = tls.connect({ socket, host, port: portOf(url), servername, rejectUnauthorized: false });
    await once(connection, 'secureConnect', { signal });
    const { issuer, validFrom, validTo } = new X509Certificate(connection.getPeerCertificate().raw);
    return `Issued by ${issuer.replaceAll('\n', ', ')}; valid from ${validFrom} to ${validTo}`;
  } catch {
    return undefined;
  } finally {
    connection?.on('error', () => {}).destroy();
  }
}

async function tunnel(url: URL, proxy: URL, trust: Trust, signal: AbortSignal): Promise<Socket> {
  const { Client } = await import('undici/index.js');
  const target = `${url.hostname}:${portOf(url)}`;
  const headers = { host: target, 'proxy-authorization': proxyCredentials(proxy) };
  const { socket } = await new Client(proxy.origin, { connect: trust }).connect({ path: target, headers, signal });
  return socket as Socket;
}
