import { codeOf, messageOf, SlipwayError } from '../engine/errors.ts';

const PROXY_OR_MIRROR_HINT = 'Behind a proxy, set HTTPS_PROXY; without internet access, pass --mirror.';

/** Returns a URL that is safe to show, without the query and the user info, which can contain secrets. */
export function shown(url: string | URL): string {
  const { origin, pathname } = new URL(url);
  return `${origin}${pathname}`;
}

/** Whether a retry of the same request is likely to succeed. */
export function isTransient(error: unknown): boolean {
  return ['download-unreachable', 'download-server-error'].includes(codeOf(error) ?? '');
}

export function isCertificateError(error: unknown): boolean {
  return /CERT|UNABLE_TO_VERIFY|SELF_SIGNED|INVALID_CA|HOSTNAME_MISMATCH/.test(codeOf(error) ?? '');
}

export function unreachable(url: string | URL, error: unknown, proxy?: URL): SlipwayError {
  const stalled = /^UND_ERR_(BODY|HEADERS)_TIMEOUT$/.test(codeOf(error) ?? '');
  const through = proxy ? ` through the proxy ${proxy.host}` : '';
  return new SlipwayError('download-unreachable', `Cannot fetch ${shown(url)}${through}.`, {
    evidence: stalled ? 'The server stopped sending.' : messageOf(error) || codeOf(error),
    fix: `Check the network and DNS, then run the same command. ${proxy ? 'To bypass the proxy, add the host to NO_PROXY.' : PROXY_OR_MIRROR_HINT}`,
    cause: error,
  });
}

export function untrusted(url: URL, error: unknown, certificate: string | undefined): SlipwayError {
  return new SlipwayError('certificate-untrusted', `The certificate of ${url.host} is not trusted.`, {
    evidence: [messageOf(error), certificate].filter(Boolean).join('\n'),
    fix: /EXPIRED|NOT_YET_VALID/.test(codeOf(error) ?? '')
      ? "Check this machine's clock. If it is right, the server needs a new certificate."
      : "If the issuer is your company's CA or proxy, pass its certificate with --ca-file. Otherwise, check the URL.",
  });
}

export function proxyRefused(proxy: URL, url: URL, status: number): SlipwayError {
  return new SlipwayError('proxy-refused', `The proxy ${proxy.host} returned HTTP ${status} for ${url.host}.`, {
    fix:
      status === 407
        ? 'Set the correct user name and password in the proxy variable, as http://USER:PASSWORD@HOST:PORT.'
        : "Ask the proxy's administrator to allow that host, add the host to NO_PROXY, or pass --mirror.",
  });
}

export function badRedirect(url: string, why: string): SlipwayError {
  return new SlipwayError('download-refused', `${shown(url)} redirects ${why}.`, {
    fix: 'Check the URL, and whether this network requires you to sign in first.',
  });
}

export function badStatus(name: string, url: string, status: number): SlipwayError {
  const evidence = `${shown(url)} returned HTTP ${status}`;
  if (status === 404 || status === 410) {
    return new SlipwayError('download-not-found', `Cannot download ${name}: the file was not found.`, {
      evidence,
      fix: 'Check the version that you asked for. If you use --mirror, check that it has this file.',
    });
  }
  if (status >= 500 || status === 408 || status === 429) {
    return new SlipwayError('download-server-error', `Cannot download ${name}: the server has an error or is busy.`, {
      evidence,
      fix: 'Run the same command in a few minutes, or pass --mirror.',
    });
  }
  return new SlipwayError('download-refused', `The server refused to send ${name}.`, {
    evidence,
    fix: 'Check that your proxy, firewall or mirror allows this URL.',
  });
}

/** Slipway never downloads HTML or XML, so such a response came from something else, such as a captive portal. */
export function refuseWebPage(name: string, url: string, start: string): void {
  if (!/^\s*</.test(start)) return;
  const title = /<title[^>]*>([^<]{1,100})/i.exec(start)?.[1]?.replace(/\p{Cc}+/gu, ' ');
  const message = `Received a web page instead of ${name}, probably from a login page or a proxy.`;
  throw new SlipwayError('download-login-page', message, {
    evidence: `${shown(url)}${title ? ` returned "${title.trim()}"` : ''}`,
    fix: `Sign in to the network, then run the same command. ${PROXY_OR_MIRROR_HINT}`,
  });
}

export function mismatch(name: string, source: string, expected: string, actual: string): SlipwayError {
  return new SlipwayError('checksum-mismatch', `${name} does not match its checksum, and was not used.`, {
    evidence: `${source}\nexpected ${expected}\nreceived ${actual}`,
    fix: 'Run the same command. If it happens again, a mirror or proxy has a corrupt or modified copy.',
  });
}
