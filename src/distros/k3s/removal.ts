import { cp, readdir, symlink } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { SlipwayError } from '../../engine/errors.ts';
import { doneIf, type Step } from '../../engine/step.ts';
import { removeTree, requireUnmounted } from '../../host/delete.ts';
import { exec } from '../../host/exec.ts';
import { draftOf, exists, ifPresent, inScratchFolder, pathsIn, removeIfEmpty } from '../../host/files.ts';
import { clusterFolder } from '../../host/paths.ts';
import { CLUSTER_DELETED, MADE_CLUSTER, type Site } from '../distro.ts';
import { isKubectlScript, kubectlPath } from './kubectl-script.ts';
import * as layout from './layout.ts';
import {
  foreignToolLinks,
  isFromVendorsScript,
  isPolicyTheUsers,
  notePriorState,
  TOOL_LINKS,
  VENDORS_RESOLVER,
} from './ownership.ts';
import { stopPods } from './pod-processes.ts';
import { scriptEnvironment } from './script-environment.ts';
import { stopService } from './service.ts';

const RUNTIME_FOLDERS = ['/var/lib/kubelet', '/run/k3s', '/run/flannel'];
const YUM_REPOSITORIES = '/etc/yum.repos.d';
const COPY_AS_IS = { recursive: true, verbatimSymlinks: true, preserveTimestamps: true };

/** k3s's own scripts do the removing, once nothing of anyone else's is within their reach. */
export function removalSteps(site: Site): { stop: Step; delete: Step } {
  const { receipt, key, settings } = site;
  const role = layout.installedRole() ?? receipt.cluster.role ?? 'server';
  const spared = join(clusterFolder(key), 'spared');
  const withData = (dataDir: string) => ({ ...scriptEnvironment(site), K3S_DATA_DIR: dataDir });

  const stop: Step = {
    id: 'cluster.stop',
    title: 'Stop k3s and its pods',
    inspect: async () => doneIf((await leftovers(site, role)).length === 0),
    async apply(context) {
      const { signal } = context;
      // From here on the drop-in may go, and only the receipt says that what is left is ours.
      if (!receipt.find(MADE_CLUSTER, key)) await notePriorState(site, role);
      if (await isFromVendorsScript()) await receipt.record({ kind: 'file', id: VENDORS_RESOLVER, scope: 'cluster' });
      if (layout.installedRole()) await stopService(role, signal).catch(() => signal.throwIfAborted());
      await stopPods(site, context);
    },
  };

  const remove: Step = {
    id: CLUSTER_DELETED,
    title: 'Remove k3s with its own script',
    inspect: async () => doneIf((await leftovers(site, role)).length === 0 && !(await exists(spared))),
    async apply(context) {
      const { signal } = context;
      await requireUnmounted(await leftovers(site, role), context);
      for (const path of await usersOwn(site)) await cp(path, join(spared, path), { ...COPY_AS_IS, force: false });
      if (await exists(layout.uninstallScript(role))) {
        // It erases its data folder whole, so one that holds anything else is kept from it.
        const isShared = (await pathsIn(settings.dataDir)).some(
          (path) => !layout.DATA_ENTRIES.includes(basename(path)),
        );
        await inScratchFolder(async (first) => {
          // It removes k3s-selinux with yum if it finds one, and only otherwise with another package manager.
          if (isPolicyTheUsers(site)) await symlink('/bin/true', join(first, 'yum'));
          const env = withData(isShared ? join(clusterFolder(key), 'none') : settings.dataDir);
          await exec([layout.uninstallScript(role)], { signal, env: { ...env, PATH: `${first}:${process.env.PATH}` } });
        });
      }
      // What a run of either script that was cut short has left.
      for (const path of await leftovers(site, role)) await removeTree(path, { recorded: [path] });
      if (!layout.usesOpenRc()) await exec(['systemctl', 'daemon-reload'], { signal });
      for (const folder of [
        layout.DROP_IN_FOLDER,
        layout.CONFIG_FOLDER,
        settings.dataDir,
        `${layout.serviceFile(role)}.d`,
      ])
        await removeIfEmpty(folder);
      await restore(spared);
      for (const folder of ['/etc/rancher', '/var/lib/rancher']) await removeIfEmpty(folder);

      const remaining = await leftovers(site, role);
      if (remaining.length === 0) return;
      throw new SlipwayError('not-removed', 'Parts of k3s are still there.', {
        evidence: remaining.join('\n'),
        fix: 'Remove them by hand, or run the same command again.',
      });
    },
  };
  return { stop, delete: remove };
}

function isOurConfig(path: string): boolean {
  const ours = [layout.REGISTRIES, layout.REGISTRY_CA, layout.JOIN_TOKEN_FILE, layout.ADMIN_KUBECONFIG];
  // A killed run's draft ends in a number.
  const name = path.replace(/\.\d{5,}$/, '');
  return ours.includes(name) || /\.d\/\d\d-slipway(-join|-restored)?\.yaml$|\/k3s(-agent)?\.env$/.test(name);
}

async function configEntries(): Promise<string[]> {
  const entries = [...(await pathsIn(layout.CONFIG_FOLDER)), ...(await pathsIn(layout.DROP_IN_FOLDER))];
  return entries.filter((path) => path !== layout.DROP_IN_FOLDER);
}

/** What k3s's script would delete though neither it nor Slipway made it. */
async function usersOwn(site: Site): Promise<string[]> {
  const repositories = isPolicyTheUsers(site) ? await pathsIn(YUM_REPOSITORIES) : [];
  return [
    ...repositories.filter((path) => basename(path).startsWith('rancher-k3s-common')),
    ...(await configEntries()).filter((path) => !isOurConfig(path)),
    ...Object.keys(await foreignToolLinks()),
  ];
}

async function restore(spared: string): Promise<void> {
  for (const folder of [layout.CONFIG_FOLDER, YUM_REPOSITORIES, ...layout.BIN_FOLDERS]) {
    for (const copy of await pathsIn(join(spared, folder))) {
      const original = join(folder, basename(copy));
      if (original === layout.DROP_IN_FOLDER || !(await exists(original)))
        await cp(copy, original, { ...COPY_AS_IS, force: false });
    }
  }
  await removeTree(spared, 'own');
  await removeIfEmpty(dirname(spared));
}

async function leftovers({ settings }: Site, role: layout.Role): Promise<string[]> {
  const foreign = await foreignToolLinks();
  const links = (await ifPresent(readdir(layout.binFolder(), { withFileTypes: true }))) ?? [];
  const paths = [
    ...links
      .filter((entry) => entry.isSymbolicLink() && TOOL_LINKS.includes(entry.name))
      .map(({ name }) => join(layout.binFolder(), name))
      .filter((path) => !(path in foreign)),
    ...((await isKubectlScript(kubectlPath())) ? [kubectlPath()] : []),
    draftOf(kubectlPath()),
    layout.serviceFile(role),
    layout.environmentFile(role),
    layout.serviceDropIn(role),
    `/etc/systemd/system/multi-user.target.wants/${layout.serviceName(role)}.service`,
    layout.killallScript(),
    layout.uninstallScript(role),
    draftOf(layout.binary()),
    layout.binary(),
    ...layout.DATA_ENTRIES.map((name) => join(settings.dataDir, name)),
    ...(await Promise.all(RUNTIME_FOLDERS.map(pathsIn))).flat(),
    ...(await configEntries()).filter(isOurConfig),
    // A worker keeps its password, without which the server would refuse it if it came back.
    ...(role === 'server' ? [layout.NODE_IDENTITY_FOLDER] : []),
  ];
  const present = await Promise.all(paths.map(exists));
  return paths.filter((_, index) => present[index]);
}
