import { realpath } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import type { Activity } from '../../engine/plan.ts';
import { run } from '../../host/exec.ts';
import { readSelinux } from '../../host/facts/kernel.ts';
import { thisMachine } from '../../host/facts/machine.ts';
import { ifPresent, makeDirectory } from '../../host/files.ts';
import { METRICS_DIRECTORY } from '../../host/metrics.ts';
import { volumeDirectory } from '../../host/paths.ts';
import { addEquivalence, hasEquivalence, haveTheirLabels, relabel } from '../../host/selinux.ts';
import { hasNoK3sPolicyPackage } from '../../preflight/checks/platform.ts';
import { EQUIVALENCE } from '../../preflight/undo.ts';
import type { LocalCluster } from '../distro.ts';
import { binary, DATA_ENTRIES, type Role } from './layout.ts';
import { isOurK3s } from './ownership.ts';
import { serviceState } from './service.ts';

/** k3s's SELinux policy has rules only for these paths. */
const POLICY = { data: '/var/lib/rancher/k3s', binary: '/usr/local/bin/k3s' };
const VOLUME_TYPE = 'container_file_t';
/**
 * No SELinux rule labels this directory when k3s creates it. k3s's policy package creates it in advance, but only in
 * the default data directory.
 */
const SNAPSHOTS = 'agent/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots';

export function mayNeedLabels({ facts }: LocalCluster): boolean {
  return !!facts.selinux && !hasNoK3sPolicyPackage(facts);
}

/** SELinux's state is read again, because k3s's script may just have installed the policy. */
function needsLabels(site: LocalCluster): boolean {
  const selinux = mayNeedLabels(site) ? readSelinux(thisMachine()) : undefined;
  return selinux?.mode === 'enforcing' || !!selinux?.hasK3sPolicy;
}

/**
 * Pairs each k3s path on this host with its equivalent path in the policy. The rest of the data directory is the
 * user's.
 */
async function places({ settings, key }: LocalCluster): Promise<[path: string, like: string][]> {
  const wanted: [string, string][] = [
    [binary(), POLICY.binary],
    [volumeDirectory(key), join(POLICY.data, 'storage')],
    // node-exporter reads it from a pod.
    [METRICS_DIRECTORY, join(POLICY.data, 'storage')],
    ...DATA_ENTRIES.map((name): [string, string] => [join(settings.dataDir, name), join(POLICY.data, name)]),
  ];
  return Promise.all(wanted.map(async ([path, like]) => [await resolved(path), like]));
}

/** SELinux labels depend on a file's real path. */
async function resolved(path: string): Promise<string> {
  return (await ifPresent(realpath(path))) ?? join(await resolved(dirname(path)), basename(path));
}

async function missingRules(site: LocalCluster): Promise<[string, string][]> {
  const missing: [string, string][] = [];
  for (const [path, like] of await places(site)) {
    // An SELinux equivalence rule cannot contain white space. The preflight checks have already reported that.
    if (path !== like && !/\s/.test(path) && !(await hasEquivalence(path))) missing.push([path, like]);
  }
  return missing;
}

/** Also returns true if there is nothing to label, or if Slipway did not install this k3s. */
export async function isLabelled(site: LocalCluster, signal: AbortSignal): Promise<boolean> {
  if (!needsLabels(site) || !(await isOurK3s(site))) return true;
  const paths = (await places(site)).map(([path]) => path);
  return (await missingRules(site)).length === 0 && haveTheirLabels(paths, signal);
}

/** This runs before each start, because every step that adds a binary, images or volumes is followed by a start. */
export async function label(site: LocalCluster, role: Role, { signal, progress, warn }: Activity): Promise<void> {
  if (!needsLabels(site)) return;
  if (!(await isOurK3s(site))) return relabel([binary()], {}, signal);
  const { receipt, settings, key } = site;
  progress('Labelling files for SELinux');
  await makeDirectory(join(settings.dataDir, 'data'));
  for (const name of role === 'server' ? [SNAPSHOTS, 'server'] : [SNAPSHOTS])
    await makeDirectory(join(settings.dataDir, name), { mode: 0o700 });
  await makeDirectory(volumeDirectory(key), { mode: 0o700 });
  await makeDirectory(METRICS_DIRECTORY);
  for (const [path, like] of await missingRules(site)) {
    await receipt.record({ kind: EQUIVALENCE, id: path, scope: 'cluster', details: { like } });
    await addEquivalence(path, like);
  }

  const volumes = await resolved(volumeDirectory(key));
  const others = (await places(site)).flatMap(([path]) => (path === volumes ? [] : path));
  await relabel(others, {}, signal);
  // Restored and reattached volumes have the MCS categories of deleted pods, which would deny access to new pods.
  await relabel([volumes], { reset: !(await serviceState(role, signal)).active }, signal);
  const context = (await run(['stat', '--format=%C', volumes], { signal })).trim();
  if (!context.includes(`:${VOLUME_TYPE}:`))
    warn(
      'volumes.selinux',
      `The SELinux label of ${volumes} is ${context}, not ${VOLUME_TYPE}, so pods may be denied access to their volumes. Check that k3s-selinux is installed.`,
    );
}
