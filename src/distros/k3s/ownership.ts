// Detects whether Slipway installed this host's k3s, which paths existed before it, and which exist now.

import { readlink } from 'node:fs/promises';
import { basename, join } from 'node:path';
import * as z from 'zod/mini';
import { holdsFiles, isPresent, pathsIn } from '../../host/files.ts';
import { CLUSTER_DELETED, type LocalCluster, MADE_CLUSTER } from '../distro.ts';
import { type Footprint, sharedDirectories } from './deletion-set.ts';
import { optionsInForce } from './in-force.ts';
import * as layout from './layout.ts';

export const VENDORS_RESOLVER = '/etc/resolv.conf.k3s';
const TOOL_LINKS = ['kubectl', 'crictl', 'ctr'];
const REPOSITORIES = ['/etc/yum.repos.d', '/etc/zypp/repos.d'];

/** The details of k3s's entry in the receipt. */
const details = z.object({
  dataDir: z.optional(z.string()),
  /**
   * The package k3s-selinux was installed before k3s, for example on a host that was prepared for an offline install.
   */
  hadPolicy: z.optional(z.boolean()),
  /** The paths that existed before k3s. This is not set if k3s was installed before this entry was recorded. */
  before: z.optional(z.array(z.string())),
  /** Set while an uninstall has removed the service, but not yet the other files. */
  removing: z.optional(z.boolean()),
});
type Note = z.infer<typeof details>;
type Noted = Pick<LocalCluster, 'receipt' | 'settings'>;

/** The paths that were recorded for a different data directory are ignored. */
export function k3sEntryOf({ receipt, settings }: Noted): Note {
  const note = details.safeParse(receipt.find(MADE_CLUSTER, 'k3s')?.details).data ?? {};
  return note.dataDir === settings.dataDir ? note : { dataDir: note.dataDir, hadPolicy: note.hadPolicy };
}

export function recordK3sEntry({ receipt }: Noted, note: Note): Promise<void> {
  return receipt.record({ kind: MADE_CLUSTER, id: 'k3s', scope: 'cluster', details: JSON.parse(JSON.stringify(note)) });
}

/**
 * Whether Slipway installed this host's k3s. The drop-in decides, because the receipt may be lost or be for an earlier
 * k3s.
 */
export async function isOurK3s({ receipt, key }: LocalCluster): Promise<boolean> {
  return (await isPresent(layout.DROP_IN)) || (!(await hasService()) && !!receipt.find(MADE_CLUSTER, key));
}

/** The PipeOps script, which Slipway replaces, configures this resolver file for every k3s that it installs. */
export async function isFromVendorsScript(): Promise<boolean> {
  return !!(await optionsInForce()).get('resolv-conf')?.includes(VENDORS_RESOLVER);
}

async function hasService(): Promise<boolean> {
  return (await present([layout.serviceFile('server'), layout.serviceFile('worker')])).length > 0;
}

/** Looks for evidence on the host that k3s's directories still belong to the k3s in the receipt. */
export async function readMark(site: Noted): Promise<Footprint['mark']> {
  const { dataDir = site.settings.dataDir, before, removing } = k3sEntryOf(site);
  const hasDropIn = await isPresent(layout.DROP_IN);
  if (await hasService()) return hasDropIn || (await isFromVendorsScript()) ? 'installed' : 'none';
  // An earlier Slipway recorded neither `before` nor `removing`, and left only its step unfinished.
  const wasDeleting = !before && dataDir === site.settings.dataDir && site.receipt.isUnfinished(CLUSTER_DELETED);
  if (removing || wasDeleting) return 'removing';
  return hasDropIn && dataDir === site.settings.dataDir ? 'configured' : 'none';
}

/** Call this before any k3s file is created. It replaces the entry of a k3s that no longer exists. */
export async function recordPriorState(site: LocalCluster, role: layout.Role): Promise<void> {
  const { receipt, key, settings, facts } = site;
  const isNew = (await readMark(site)) === 'none' && !(await hasService());
  if (!isNew && receipt.find(MADE_CLUSTER, key)) return;
  await receipt.identify({ role });
  await recordK3sEntry(site, {
    dataDir: settings.dataDir,
    hadPolicy: !(await hasService()) && !!facts.selinux?.hasK3sPolicy,
    before: isNew ? [...(await listPrior(settings.dataDir)), ...(await listPrograms(role, true))] : undefined,
  });
}

/**
 * Lists the shared directories and their entries, except empty ones that k3s will fill. `root` is the path of the
 * host's `/`.
 */
export async function listPrior(dataDir: string, root = ''): Promise<string[]> {
  const shared = sharedDirectories(dataDir);
  const prior = new Set<string>();
  for (const [directory, paths] of Object.entries(await listShared(dataDir, root))) {
    prior.add(directory);
    for (const path of paths)
      if (!shared[directory]?.test(basename(path)) || (await holdsFiles(root + path))) prior.add(path);
  }
  return [...prior];
}

export async function listShared(dataDir: string, root = ''): Promise<Footprint['listings']> {
  const listings: Footprint['listings'] = {};
  for (const directory of Object.keys(sharedDirectories(dataDir))) {
    if (!(await isPresent(root + directory))) continue;
    listings[directory] = (await pathsIn(root + directory)).map((path) => path.slice(root.length)).sort();
  }
  return listings;
}

/**
 * Lists the files that k3s's install script created. The binary is last, because its location is used to find the
 * others.
 */
export async function listPrograms(role: layout.Role, withRepository: boolean): Promise<string[]> {
  const links: string[] = [];
  for (const path of TOOL_LINKS.map((name) => join(layout.binDirectory(), name)))
    if (await leadsToK3s(path)) links.push(path);
  const repositories = withRepository ? (await Promise.all(REPOSITORIES.map(pathsIn))).flat() : [];
  return present([
    layout.serviceFile(role),
    layout.environmentFile(role),
    `/etc/systemd/system/multi-user.target.wants/${layout.serviceName(role)}.service`,
    `/etc/runlevels/default/${layout.serviceName(role)}`,
    ...(layout.usesOpenRc() ? [`/etc/logrotate.d/${layout.serviceName(role)}`] : []),
    ...repositories.filter((path) => /^rancher-k3s-common.*\.repo$/.test(basename(path))),
    ...links,
    layout.killallScript(),
    layout.uninstallScript(role),
    layout.binary(),
  ]);
}

export async function present(paths: string[]): Promise<string[]> {
  const found = await Promise.all(paths.map(isPresent));
  return paths.filter((_, index) => found[index]);
}

export async function leadsToK3s(path: string): Promise<boolean> {
  return basename(await readlink(path).catch(() => '')) === 'k3s';
}
