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
const HANDSHAKE_TIMEOUT_MS = 5_000;

export interface Trust {
  ca?: string[];
  rejectUnauthorized: true;
}

/** Returns the certificates in a PEM text, or an empty list if any of them is corrupt. */
export function certificatesIn(pem: string): X509Certificate[] {
  try {
    return (pem.match(PEM_CERTIFICATE) ?? []).map((block) => new X509Certificate(block));
  } catch {
    return [];
  }
}

/** Returns the certificates of a CA file as normalized PEM, without other content such as a private key. */
export function readCaFile(path: string): string {
  // PEM blocks are ASCII, whatever the encoding of the text around them.
  const certificates = certificatesIn(readUserBytes(path, 'CA file').toString('latin1').replace(/\r\n?/g, '\n'));
  if (certificates.length > 0) return certificates.map(String).join('');
  throw usageError(
    'ca-file-invalid',
    `The CA file ${path} is not a PEM certificate.`,
    'Use a UTF-8 file with "-----BEGIN CERTIFICATE-----" and the whole certificate after it. `openssl x509 -inform der -in FILE` converts a DER certificate to PEM.',
  );
}

/**
 * `rejectUnauthorized` is set explicitly, because NODE_TLS_REJECT_UNAUTHORIZED=0 would otherwise disable verification.
 */
export function trustWith(caFile: string | undefined): Trust {
  if (!caFile) return { rejectUnauthorized: true };
  const roots = (['default', 'system', 'extra'] as const).flatMap((store) => tls.getCACertificates(store));
  return { ca: [...new Set(roots), readCaFile(caFile)], rejectUnauthorized: true };
}

/**
 * Writes the system's CAs and the user's CAs to one file, for tools that trust only the CA file that is passed to them.
 */
export async function writeCaBundle(caFile: string, directory: string): Promise<string> {
  const path = join(directory, 'roots.pem');
  await writeFile(path, trustWith(caFile).ca?.join('\n') ?? '');
  return path;
}

/**
 * Describes the issuer and validity period of the certificate at `url`. It does a TLS handshake, and sends no request.
 */
export async function describeCertificate(url: URL, proxy: URL | undefined, trust: Trust): Promise<string | undefined> {
  const signal = withTimeout(HANDSHAKE_TIMEOUT_MS);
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
