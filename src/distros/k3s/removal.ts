import { cp } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { SlipwayError } from '../../engine/errors.ts';
import { doneIf, type Step } from '../../engine/plan.ts';
import { mountsIn, removeTree, requireUnmounted } from '../../host/delete.ts';
import { exec, which } from '../../host/exec.ts';
import { isWithin } from '../../host/facts/disks.ts';
import { draftOf, isPresent, pathsIn, removeIfEmpty, resolveLinks } from '../../host/files.ts';
import { clusterDirectory, volumeDirectory } from '../../host/paths.ts';
import { CLUSTER_DELETED, type ClusterDeletion, type LocalCluster } from '../distro.ts';
import { isKubectlScript, kubectlPath } from '../user-kubectl.ts';
import { type DeletionSet, deletionSet, describePaths, RUNTIME_DIRECTORIES } from './deletion-set.ts';
import { datastoreAtRemoval } from './external-datastore.ts';
import * as layout from './layout.ts';
import {
  isFromVendorsScript,
  k3sEntryOf,
  listPrograms,
  listShared,
  present,
  readMark,
  recordK3sEntry,
  recordPriorState,
  VENDORS_RESOLVER,
} from './ownership.ts';
import { stopService } from './service.ts';
import { hasOtherKubelet, killShims, runWithoutDeleting, standInDirectory, stopPods } from './stop.ts';

/** The temporary file that a killed run leaves has a numeric suffix. */
const OWN_CONFIG = /^(slipway-(registries\.yaml|ca\.crt|join-token)|\d\d-slipway(-join|-restored)?\.yaml)(\.\d{5,})?$/;

const roleOf = ({ receipt }: LocalCluster): layout.Role => layout.installedRole() ?? receipt.cluster.role ?? 'server';

/** The steps delete exactly the set of paths that is shown to the user. */
export async function planRemoval(site: LocalCluster, signal: AbortSignal): Promise<ClusterDeletion> {
  const set = await readDeletionSet(site);
  const effects = set.ownsNode ? await uninstallSideEffects(site, set, signal) : { removes: [], keeps: [] };
  const datastore = datastoreAtRemoval(site.settings);
  // A path may be specified through a symlink, or by the symlink's target.
  const real = await Promise.all(
    set.removes.map(async (path) => join(await resolveLinks(dirname(path)), basename(path))),
  );
  const doomed = [volumeDirectory(site.key), ...set.removes, ...real];
  // Paths that have their own entry in the receipt are listed with the rest of the receipt.
  const paths = [...set.removes, ...((await isFromVendorsScript()) ? await present([VENDORS_RESOLVER]) : [])];
  const unlisted = paths.filter((path) => !site.receipt.made().some(({ id }) => id === path));
  return {
    removes: [...describePaths(unlisted), ...effects.removes, ...datastore.removes],
    keeps: [...describePaths(set.keeps), ...effects.keeps, ...datastore.keeps],
    erases: (path) => doomed.some((removed) => isWithin(path, removed)),
    hasVolumesOnHost: true,
    ...removalSteps(site, async () => set),
  };
}

export async function readDeletionSet(site: LocalCluster): Promise<DeletionSet> {
  const { dataDir } = site.settings;
  const { before, hadPolicy } = k3sEntryOf(site);
  const role = roleOf(site);
  const config = [...(await pathsIn(layout.CONFIG_DIRECTORY)), ...(await pathsIn(layout.DROP_IN_DIRECTORY))];
  const footprint = {
    dataDir,
    role,
    mark: await readMark(site),
    hasOtherKubelet: await hasOtherKubelet(),
    listings: await listShared(dataDir),
    programs: await listPrograms(role, !hadPolicy),
    own: await present([
      ...((await isKubectlScript(kubectlPath())) ? [kubectlPath()] : []),
      draftOf(kubectlPath()),
      draftOf(layout.binary()),
      standInDirectory(),
      layout.serviceDropIn(role),
      draftOf(layout.serviceDropIn(role)),
      ...config.filter((path) => OWN_CONFIG.test(basename(path)) && path !== layout.DROP_IN),
      layout.DROP_IN,
    ]),
  };
  return deletionSet(footprint, before);
}

export function removalSteps(site: LocalCluster, readSet: () => Promise<DeletionSet>): { stop: Step; delete: Step } {
  const { receipt, key, settings } = site;
  const role = roleOf(site);
  const spared = join(clusterDirectory(key), 'spared');

  const stop: Step = {
    id: 'cluster.stop',
    title: 'Stop k3s and its pods',
    inspect: async () => doneIf(!['installed', 'removing'].includes(await readMark(site))),
    async apply(context) {
      const { signal } = context;
      // After this point the drop-in may be deleted, and only the receipt shows that the remaining files are Slipway's.
      await recordPriorState(site, role);
      if (await isFromVendorsScript()) await receipt.record({ kind: 'file', id: VENDORS_RESOLVER, scope: 'cluster' });
      if (layout.installedRole()) await stopService(role, signal).catch(() => signal.throwIfAborted());
      if (!(await readSet()).ownsNode) return killShims(settings.dataDir, signal);
      await stopPods(site, context);
      await runWithoutDeleting(layout.killallScript(), site, signal);
    },
  };

  const remove: Step = {
    id: CLUSTER_DELETED,
    title: 'Remove k3s',
    inspect: async () => doneIf((await readSet()).removes.length === 0 && !receipt.isUnfinished(CLUSTER_DELETED)),
    async apply(context) {
      const { signal } = context;
      const { removes, prunes, ownsNode } = await readSet();
      const evidence = { recorded: removes };
      const trees = (): Promise<string[]> => treesOf(removes);
      await requireUnmounted(await trees(), context);
      if ((await readMark(site)) === 'installed') {
        await recordK3sEntry(site, { ...k3sEntryOf(site), removing: true });
        // k3s's uninstall script exits early if it finds a k3s service.
        await removeTree(layout.serviceFile(role), evidence);
      }
      const keepPackages = k3sEntryOf(site).hadPolicy;
      if (ownsNode) await runWithoutDeleting(layout.uninstallScript(role), site, signal, { keepPackages });
      for (const path of await trees()) await removeTree(path, evidence);
      if (!layout.usesOpenRc()) await exec(['systemctl', 'daemon-reload'], { signal });
      await restoreSpared(spared);
      for (const path of [...prunes, `${layout.serviceFile(role)}.d`, '/etc/rancher', '/var/lib/rancher'])
        await removeIfEmpty(path);

      const remaining = await present(await trees());
      if (remaining.length > 0) {
        throw new SlipwayError('not-removed', 'Some files of k3s were not removed.', {
          evidence: remaining.join('\n'),
          fix: 'Remove them by hand, or run the same command again.',
        });
      }
      if (k3sEntryOf(site).removing) await recordK3sEntry(site, { ...k3sEntryOf(site), removing: undefined });
    },
  };
  return { stop, delete: remove };
}

/**
 * The kubelet may turn its directory into a mount point, so the runtime directories are emptied first and pruned later.
 */
async function treesOf(paths: string[]): Promise<string[]> {
  return (await Promise.all(paths.map((path) => (RUNTIME_DIRECTORIES.includes(path) ? pathsIn(path) : path)))).flat();
}

/**
 * An earlier Slipway copied the user's files here before k3s's script deleted them, and may have been killed before it
 * restored them.
 */
async function restoreSpared(spared: string): Promise<void> {
  const asItIs = { recursive: true, verbatimSymlinks: true, preserveTimestamps: true, force: false };
  for (const directory of [layout.CONFIG_DIRECTORY, '/etc/yum.repos.d', ...layout.BIN_DIRECTORIES]) {
    for (const copy of await pathsIn(join(spared, directory))) {
      const original = join(directory, basename(copy));
      if (original === layout.DROP_IN_DIRECTORY || !(await isPresent(original))) await cp(copy, original, asItIs);
    }
  }
  await removeTree(spared, 'own');
  await removeIfEmpty(dirname(spared));
}

/** Lists how removing k3s affects other software on the host, and what is protected. */
async function uninstallSideEffects(
  site: LocalCluster,
  set: DeletionSet,
  signal: AbortSignal,
): Promise<{ removes: string[]; keeps: string[] }> {
  const { settings, facts } = site;
  const { hadPolicy } = k3sEntryOf(site);
  const policy = facts.selinux?.hasK3sPolicy ? ['the package k3s-selinux'] : [];
  const save = which('iptables-save');
  const rules = save ? (await exec([save], { signal })).stdout.split('\n') : [];
  // A CNI network's name appears in its iptables rules. k3s's network is cbr0.
  const networks = new Set(
    rules.filter((rule) => rule.includes('CNI-')).flatMap((rule) => /name: \\?"([^"\\]+)/.exec(rule)?.[1] ?? []),
  );
  networks.delete('cbr0');
  const mounts = await mountsIn(set.removes.filter((path) => isWithin(path, settings.dataDir)));
  const kubectl = which('kubectl');
  return {
    removes: [
      ...[...networks].map(
        (name) =>
          `the firewall rules of the container network ${name}, which k3s's script deletes together with k3s's rules`,
      ),
      ...(hadPolicy ? [] : policy),
      ...(which('tailscale') ? ["Tailscale's advertised routes, which k3s's script clears"] : []),
    ],
    keeps: [
      ...mounts.filter((point) => !point.includes('/agent/')).map((point) => `the contents of the mount ${point}`),
      ...(hadPolicy ? policy : []),
      ...(kubectl && !set.removes.includes(kubectl) ? [`your own ${kubectl}`] : []),
    ],
  };
}
