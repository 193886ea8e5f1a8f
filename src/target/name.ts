// `--name`: a name that means no cluster is an error, and never falls back on another cluster.

import { keyOf, listRecords } from '../distros/records.ts';
import type { Caller } from '../engine/caller.ts';
import { type SlipwayError, usageError } from '../engine/errors.ts';
import { suggest } from '../settings/input.ts';
import { parseSetting } from '../settings/resolve.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';
import { givenNames, knownClusters, locate, refuseOtherAccounts } from './known.ts';
import { type ClusterRef, DEFAULT_NAME, isAmong, K3S, NAME_SETTINGS, namesOf } from './select.ts';
import { type Target, withSettings } from './target.ts';

/** As `locate`, for a command that makes no cluster. */
export async function locateKnown(settings: Settings): Promise<ClusterRef | undefined> {
  const ref = await locate(settings);
  if (await isUnknownName(settings, ref)) throw await unknownName(settings.name ?? '');
  return ref;
}

/** With a type or a context, the name may be of a cluster that has no record here. */
export async function isUnknownName(settings: Settings, ref: ClusterRef | undefined): Promise<boolean> {
  const { name, clusterType, kubeconfig, context } = settings;
  if (!name || clusterType !== 'auto' || kubeconfig || context || ref?.type === 'k3s') return false;
  return !ref || !(await listRecords()).some(({ cluster }) => keyOf(cluster) === keyOf(ref));
}

export async function unknownName(name: string): Promise<SlipwayError> {
  for (const type of Object.keys(NAME_SETTINGS)) await refuseOtherAccounts(keyOf({ type, name }));
  const names = (await knownClusters()).flatMap((ref) => namesOf(ref).slice(0, 1));
  return usageError(
    'cluster-unknown',
    `This host knows no cluster named ${name}.${suggest(name, names)}`,
    `${names.length > 0 ? `Give one of ${names.join(', ')}; \`slipway list\` shows them.` : 'Run `slipway install` to make one.'} For a cluster that Slipway has not used, give --cluster-type or --context.`,
  );
}

/** Throws unless the cluster that was opened has this name. `names` has the one to show first. */
export function requireNamed(name: string, type: string, names: (string | undefined)[]): void {
  if (isAmong(name, names)) return;
  const own = names.find(Boolean);
  throw type === 'k3s'
    ? usageError(
        'cluster-unknown',
        `This host knows no cluster named ${name}. Its k3s is named ${own}, and a host can have only one k3s.`,
        'See `slipway list`. To make a second cluster, give --cluster-type kind, k3d or minikube too. To change the name in PipeOps, give --cluster-name.',
      )
    : usageError(
        'ambiguous-cluster',
        `--name is ${name}, but the kubeconfig's context leads to the cluster ${own}.`,
        'Leave out --name, or choose another context with --context.',
      );
}

/** A new cluster takes the name, also in PipeOps. Any other must have it already. */
export function withName({ overrides, sources, intent }: Caller, target: Target, forInstall = false): Target {
  const { name } = overrides;
  // A restore brings the name of its backup.
  if (!name || (intent === 'restore' && !sources.name)) return target;
  const { cluster, local, previous, settings } = target;
  const { type } = cluster;
  const isInContainers = type !== 'k3s' && type !== 'existing';
  const own = local ? local.site.name : cluster.access.context;
  const isNew = previous.clusterName === undefined && (forInstall || intent === 'install' || local?.state === 'absent');
  if (isInContainers || !isNew) requireNamed(name, type, isInContainers ? [own] : [...givenNames(previous), own]);

  // Kept data comes back under the name that it had in PipeOps.
  const takesName = isNew && !isAmong(name, [DEFAULT_NAME, K3S.name]);
  const namesAgent = takesName ? !local?.kept || settings.fresh : previous.clusterName === name;
  const isUnnamed = !overrides.clusterName && settings.clusterName === SETTINGS.clusterName.default;
  return withSettings(target, {
    name: takesName ? name : previous.name,
    ...(isInContainers && { [NAME_SETTINGS[type]]: own }),
    ...(namesAgent && isUnnamed && { clusterName: parseSetting('clusterName', name, '--name') }),
  });
}
