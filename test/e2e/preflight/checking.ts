import type { Finding } from '../../../src/engine/findings.ts';
import { type Host, type RunOptions, waitFor } from '../../lab/index.ts';
import { slipwayJson } from '../support/slipway.ts';

/** A command's document, with its findings by id. */
export async function slipway(host: Host, args: string[], options?: RunOptions) {
  const document = await slipwayJson(host, args, options);
  const findings: Finding[] = document.findings;
  if (document.error && findings.length === 0) throw new Error(document.stderr);
  return {
    ...document,
    finding: Object.fromEntries(findings.map((finding) => [finding.id, finding])),
    failed: findings.filter(({ level }) => level === 'fail').map(({ id }) => id),
  };
}

/** Runs a Node script as a service, until it listens on `port`. */
export async function serve(host: Host, unit: string, port: number, script: string) {
  await host.write(`/srv/${unit}.js`, `process.title = '${unit}'; ${script}`);
  await host.must(['systemd-run', '--collect', `--unit=${unit}`, 'node', `/srv/${unit}.js`]);
  await waitFor(() => host.must(`ss -Hltn sport = :${port}`), { what: `${unit} to listen` });
}

/** Shows the host a private file in place of one of the shared kernel's. */
export async function shadow(host: Host, path: string, text: string) {
  const copy = `/run/shadow${path}`;
  await host.write(copy, text);
  await host.must(['mount', '--bind', copy, path]);
}

export const script = (host: Host, name: string, body: string) =>
  host.write(`/usr/local/bin/${name}`, `#!/bin/sh\n${body}\n`, { mode: 0o755 });
