import { secret } from '../../engine/redact.ts';
import { readText } from '../../host/files.ts';
import type { K3sOptions } from './in-force.ts';
import { environmentFile, installedRole } from './layout.ts';

/** The tokens that k3s on this host is told to use, by option, file or variable. */
export async function configuredTokens(options: K3sOptions): Promise<string[]> {
  const role = installedRole();
  const variables = role && (await readText(environmentFile(role)));
  const file = options.get('token-file')?.at(-1);
  const tokens = [
    options.get('token')?.at(-1),
    file && (await readText(file)),
    /^K3S_TOKEN=["']?([^"'\n]+)/m.exec(variables ?? '')?.[1],
  ];
  return tokens.flatMap((token) => (token?.trim() ? secret(token.trim()) : []));
}
