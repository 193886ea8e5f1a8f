// Handles `--name`. A name that matches no cluster is an error, and never falls back to another cluster.

import { keyOf, listRecords } from '../distros/records.ts';
import type { Caller } from '../engine/caller.ts';
import { type SlipwayError, usageError } from '../engine/errors.ts';
import { suggest } from '../settings/input.ts';
import { parseSetting } from '../settings/resolve.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';
import { givenNames, knownClusters, locate, refuseOtherAccounts } from './known.ts';
import { type ClusterRef, DEFAULT_NAME, isAmong, K3S, NAME_SETTINGS, namesOf } from './select.ts';
import { type Target, withSettings } from './target.ts';

/** Like `locate`, but for a command that does not create a cluster, so an unknown name is an error. */
export async function locateKnown(settings: Settings): Promise<ClusterRef | undefined> {
  const ref = await locate(settings);
  if (await isUnknownName(settings, ref)) throw await unknownName(settings.name ?? '');
  return ref;
}

/** If a type or a context is also set, the name may belong to a cluster that has no receipt on this host. */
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
    `${names.length > 0 ? `Pass one of ${names.join(', ')}; \`slipway list\` shows them.` : 'Run `slipway install` to create one.'} For a cluster that Slipway has not used, pass --cluster-type or --context.`,
  );
}

/** Throws unless the opened cluster has this name. The first of `names` is shown in the error. */
export function requireNamed(name: string, type: string, names: (string | undefined)[]): void {
  if (isAmong(name, names)) return;
  const own = names.find(Boolean);
  throw type === 'k3s'
    ? usageError(
        'cluster-unknown',
        `This host knows no cluster named ${name}. Its k3s is named ${own}, and a host can have only one k3s.`,
        'See `slipway list`. To create a second cluster, also pass --cluster-type kind, k3d or minikube. To change the name in PipeOps, pass --cluster-name.',
      )
    : usageError(
        'ambiguous-cluster',
        `--name is ${name}, but the kubeconfig's context points to the cluster ${own}.`,
        'Remove --name, or choose another context with --context.',
      );
}

/** A new cluster gets the name, also in PipeOps. An existing cluster must already have it. */
export function withName({ overrides, sources, intent }: Caller, target: Target, forInstall = false): Target {
  const { name } = overrides;
  // A restore uses the name that is stored in its backup.
  if (!name || (intent === 'restore' && !sources.name)) return target;
  const { cluster, local, previous, settings } = target;
  const { type } = cluster;
  const isInContainers = type !== 'k3s' && type !== 'existing';
  const own = local ? local.site.name : cluster.access.context;
  const isNew = previous.clusterName === undefined && (forInstall || intent === 'install' || local?.state === 'absent');
  if (isInContainers || !isNew) requireNamed(name, type, isInContainers ? [own] : [...givenNames(previous), own]);

  // A cluster that reattaches kept data keeps the name that it had in PipeOps.
  const takesName = isNew && !isAmong(name, [DEFAULT_NAME, K3S.name]);
  const namesAgent = takesName ? !local?.kept || settings.fresh : previous.clusterName === name;
  const isUnnamed = !overrides.clusterName && settings.clusterName === SETTINGS.clusterName.default;
  return withSettings(target, {
    name: takesName ? name : previous.name,
    ...(isInContainers && { [NAME_SETTINGS[type]]: own }),
    ...(namesAgent && isUnnamed && { clusterName: parseSetting('clusterName', name, '--name') }),
  });
}
