// Whether this host's k3s is Slipway's, what was there before it, and what is there now.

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
  /** The package k3s-selinux was there before k3s, as on a host that was prepared for an offline install. */
  hadPolicy: z.optional(z.boolean()),
  /** What was there before. Left out where k3s was there before the note. */
  before: z.optional(z.array(z.string())),
  /** Set while a removal has taken the service away, and not yet the rest. */
  removing: z.optional(z.boolean()),
});
type Note = z.infer<typeof details>;
type Noted = Pick<LocalCluster, 'receipt' | 'settings'>;

/** A note of another data directory says nothing of this one. */
export function noteOf({ receipt, settings }: Noted): Note {
  const note = details.safeParse(receipt.find(MADE_CLUSTER, 'k3s')?.details).data ?? {};
  return note.dataDir === settings.dataDir ? note : { dataDir: note.dataDir, hadPolicy: note.hadPolicy };
}

export function writeNote({ receipt }: Noted, note: Note): Promise<void> {
  return receipt.record({ kind: MADE_CLUSTER, id: 'k3s', scope: 'cluster', details: JSON.parse(JSON.stringify(note)) });
}

/** Whether Slipway set up this host's k3s. Its drop-in tells: the receipt may be lost, or be of an earlier k3s. */
export async function isOurK3s({ receipt, key }: LocalCluster): Promise<boolean> {
  return (await isPresent(layout.DROP_IN)) || (!(await hasService()) && !!receipt.find(MADE_CLUSTER, key));
}

/** The PipeOps script, which Slipway replaces, gives every k3s that it sets up this resolver file. */
export async function isFromVendorsScript(): Promise<boolean> {
  return !!(await optionsInForce()).get('resolv-conf')?.includes(VENDORS_RESOLVER);
}

async function hasService(): Promise<boolean> {
  return (await present([layout.serviceFile('server'), layout.serviceFile('worker')])).length > 0;
}

/** What on the host shows that k3s's directories are still those of the k3s that the receipt tells of. */
export async function readMark(site: Noted): Promise<Footprint['mark']> {
  const { dataDir = site.settings.dataDir, before, removing } = noteOf(site);
  const hasDropIn = await isPresent(layout.DROP_IN);
  if (await hasService()) return hasDropIn || (await isFromVendorsScript()) ? 'installed' : 'none';
  // An earlier Slipway noted neither, and left only its step unfinished.
  const wasDeleting = !before && dataDir === site.settings.dataDir && site.receipt.isUnfinished(CLUSTER_DELETED);
  if (removing || wasDeleting) return 'removing';
  return hasDropIn && dataDir === site.settings.dataDir ? 'configured' : 'none';
}

/** Before anything of k3s is made. The note of a k3s that has gone is replaced. */
export async function notePriorState(site: LocalCluster, role: layout.Role): Promise<void> {
  const { receipt, key, settings, facts } = site;
  const isNew = (await readMark(site)) === 'none' && !(await hasService());
  if (!isNew && receipt.find(MADE_CLUSTER, key)) return;
  await receipt.identify({ role });
  await writeNote(site, {
    dataDir: settings.dataDir,
    hadPolicy: !(await hasService()) && !!facts.selinux?.hasK3sPolicy,
    before: isNew ? [...(await listPrior(settings.dataDir)), ...(await listPrograms(role, true))] : undefined,
  });
}

/** The shared directories and their entries, less empty ones that k3s will fill. `root` is where the host's `/` is. */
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

/** What k3s's install script has made. The binary is last, since the others are found by it. */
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
