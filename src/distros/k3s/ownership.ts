import { readlink } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { exists } from '../../host/files.ts';
import { MADE_CLUSTER, type Site } from '../distro.ts';
import { optionsInForce } from './in-force.ts';
import { binFolder, DROP_IN, installedRole, type Role } from './layout.ts';

/** k3s's uninstall script deletes links of these names, whatever they point to. */
export const TOOL_LINKS = ['kubectl', 'crictl', 'ctr'];

export const VENDORS_RESOLVER = '/etc/resolv.conf.k3s';

/** Whether Slipway set up this host's k3s. Its drop-in tells: the receipt may be lost, or be of an earlier k3s. */
export async function isOurK3s({ receipt, key }: Site): Promise<boolean> {
  return (await exists(DROP_IN)) || (!installedRole() && !!receipt.find(MADE_CLUSTER, key));
}

/** The PipeOps script, which Slipway replaces, gives every k3s that it sets up this resolver file. */
export async function isFromVendorsScript(): Promise<boolean> {
  return !!(await optionsInForce()).get('resolv-conf')?.includes(VENDORS_RESOLVER);
}

export async function notePriorState({ receipt, key, settings, facts }: Site, role: Role): Promise<void> {
  const hadPolicy = !installedRole() && !!facts.selinux?.hasK3sPolicy;
  await receipt.identify({ role });
  await receipt.record({
    kind: MADE_CLUSTER,
    id: key,
    scope: 'cluster',
    details: { dataDir: settings.dataDir, hadPolicy },
  });
}

/** Whether the package k3s-selinux was there before k3s, as on a host that was prepared for an offline install. */
export function isPolicyTheUsers({ receipt, key }: Site): boolean {
  return !!receipt.find(MADE_CLUSTER, key)?.details?.hadPolicy;
}

/** Links that are somebody else's, by path, with their targets. */
export async function foreignToolLinks(): Promise<Record<string, string>> {
  const links = await Promise.all(
    TOOL_LINKS.map((name) => join(binFolder(), name)).map(async (path) => [path, await readlink(path).catch(() => '')]),
  );
  return Object.fromEntries(links.filter(([, target]) => target && !leadsToK3s(target)));
}

export function leadsToK3s(linkTarget: string): boolean {
  return basename(linkTarget) === 'k3s';
}
