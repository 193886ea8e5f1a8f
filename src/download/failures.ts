import { codeOf, messageOf, SlipwayError } from '../engine/errors.ts';

const WAY_OUT = 'Behind a proxy, set HTTPS_PROXY; with no way out, give --mirror.';

/** An address as it may be shown: a query or a user's part can hold a secret. */
export function shown(url: string | URL): string {
  const { origin, pathname } = new URL(url);
  return `${origin}${pathname}`;
}

/** Whether the same request may well succeed in a moment. */
export function isTransient(error: unknown): boolean {
  return ['download-unreachable', 'download-server-error'].includes(codeOf(error) ?? '');
}

export function isCertificateFault(error: unknown): boolean {
  return /CERT|UNABLE_TO_VERIFY|SELF_SIGNED|INVALID_CA|HOSTNAME_MISMATCH/.test(codeOf(error) ?? '');
}

export function unreachable(url: string | URL, error: unknown, proxy?: URL): SlipwayError {
  const stalled = /^UND_ERR_(BODY|HEADERS)_TIMEOUT$/.test(codeOf(error) ?? '');
  const through = proxy ? ` through the proxy ${proxy.host}` : '';
  return new SlipwayError('download-unreachable', `Cannot fetch ${shown(url)}${through}.`, {
    evidence: stalled ? 'The server stopped sending.' : messageOf(error) || codeOf(error),
    fix: `Check the network and DNS, then run the same command. ${proxy ? 'To go round the proxy, add the host to NO_PROXY.' : WAY_OUT}`,
    cause: error,
  });
}

export function untrusted(url: URL, error: unknown, certificate: string | undefined): SlipwayError {
  return new SlipwayError('certificate-untrusted', `The certificate of ${url.host} is not trusted.`, {
    evidence: [messageOf(error), certificate].filter(Boolean).join('\n'),
    fix: /EXPIRED|NOT_YET_VALID/.test(codeOf(error) ?? '')
      ? "Check this machine's clock. If it is right, the server needs a new certificate."
      : "If the issuer is your company's CA or proxy, give its certificate with --ca-file. Else check the address.",
  });
}

export function proxyRefused(proxy: URL, url: URL, status: number): SlipwayError {
  return new SlipwayError('proxy-refused', `The proxy ${proxy.host} answered ${status} when asked for ${url.host}.`, {
    fix:
      status === 407
        ? 'Give the right user and password in the variable, as http://USER:PASSWORD@HOST:PORT.'
        : "Have the proxy's owner allow that host, add it to NO_PROXY, or give --mirror.",
  });
}

export function badRedirect(url: string, why: string): SlipwayError {
  return new SlipwayError('download-refused', `${shown(url)} redirects ${why}.`, {
    fix: 'Check the address, and whether this network wants you to sign in first.',
  });
}

export function badStatus(name: string, url: string, status: number): SlipwayError {
  const evidence = `${shown(url)} answered ${status}`;
  if (status === 404 || status === 410) {
    return new SlipwayError('download-not-found', `There is no ${name} to download at that address.`, {
      evidence,
      fix: 'Check the version that you asked for. If you use --mirror, check that it has this file.',
    });
  }
  if (status >= 500 || status === 408 || status === 429) {
    return new SlipwayError('download-server-error', `The server of ${name} is failing or busy.`, {
      evidence,
      fix: 'Run the same command in a few minutes, or give --mirror.',
    });
  }
  return new SlipwayError('download-refused', `The server refused to send ${name}.`, {
    evidence,
    fix: 'Check that your proxy, firewall or mirror allows this address.',
  });
}

/** No file that Slipway fetches is markup, so markup means that something else answered. */
export function refuseWebPage(name: string, url: string, start: string): void {
  if (!/^\s*</.test(start)) return;
  const title = /<title[^>]*>([^<]{1,100})/i.exec(start)?.[1]?.replace(/\p{Cc}+/gu, ' ');
  const message = `A web page came in place of ${name}: a login page or proxy answered.`;
  throw new SlipwayError('download-login-page', message, {
    evidence: `${shown(url)}${title ? ` gave "${title.trim()}"` : ''}`,
    fix: `Sign in to the network, then run the same command. ${WAY_OUT}`,
  });
}

export function mismatch(name: string, source: string, expected: string, actual: string): SlipwayError {
  return new SlipwayError('checksum-mismatch', `${name} does not match its checksum, and was not used.`, {
    evidence: `${source}\nexpected ${expected}\nreceived ${actual}`,
    fix: 'Run the same command. If it happens again, a mirror or proxy holds a damaged or altered copy.',
  });
}
